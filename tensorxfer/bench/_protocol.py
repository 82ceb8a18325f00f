"""Defines the messages between the two sides of a run, which the sender drives.

    sender                                receiver
    greeting                      ->
    None, when its device is open ->
                                  <-      its machine, and its `explain` of the route
    for each case:
        the case                  ->
                                  <-      None, when it is ready
        tensors                   <->     REPLY, for as many rounds as the sender likes
        None                      ->
                                  <-      None, when it is ready
        tensors                   <->     REPLY, for each checked round
                                  <-      the count of wrong bytes, and the route they took
    None                          ->

REPLY is always in host memory. A receiver that fails sends the reason under ERROR_TAG, and leaves.
"""

from tensorxfer.bench._cases import Case

VERSION = 3
GREETING_TAG = "tensorxfer-bench"
ERROR_TAG = "tensorxfer-bench error"
REPLY = Case.of_size(80)
