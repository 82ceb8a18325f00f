"""The clock, the threads and the waits of this package. The simulation replaces them here."""

from __future__ import annotations

import contextlib
import gc
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from tensorxfer import _core, transfer
from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import LimitExceeded, TransferTimeout
from tensorxfer.transfer import Timeout, Transfer

SILENCE = 2.0
"""After this many seconds without an answer, a peer is asked again or passed by."""
TICK = 0.2
"""No wait is longer, so that heartbeats go on and `close` is noticed."""

now = time.monotonic
sleep = time.sleep
wait_any = transfer.wait_any
Condition = threading.Condition


def start_thread(name: str, function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise LimitExceeded(
            f"Could not start the thread {name}: {error}. Raise the limit on threads (ulimit -u)."
        ) from None
    return thread


def log(level: int, text: str, *arguments: object, exc_info: bool = False) -> None:
    """Logs only if the application has set logging up, as the endpoint does."""
    if (logger := logging.getLogger("tensorxfer")).hasHandlers():
        logger.log(level, text, *arguments, exc_info=exc_info)


@contextlib.contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """For making a great many objects that have no cycle. Collections would double that time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Deadline:
    """The time that is left of one call. The endpoint's timeout restarts at each `progress`."""

    def __init__(self, ep: Endpoint, timeout: Timeout, on_tick: Callable[[], None]) -> None:
        seconds = ep.timeout if timeout is ... else timeout
        _core.check_timeout(seconds)
        self._seconds = math.inf if seconds is None else float(seconds)
        self._restarts = timeout is ...
        self.on_tick = on_tick
        self._end = now() + self._seconds
        self.waiting_for = ""

    def progress(self) -> None:
        if self._restarts:
            self._end = now() + self._seconds

    def left(self) -> float:
        return max(self._end - now(), 0)

    def next_wait(self, at_most: float = TICK) -> float:
        """How long the caller may wait before it calls again. Raises at the deadline."""
        self.on_tick()
        if not (left := self.left()):
            raise TransferTimeout(
                f"Timed out after {self._seconds:g} s, waiting for {self.waiting_for}."
            )
        return max(min(at_most, left, TICK), 0)

    def wait(self, transfers: Sequence[Transfer], at_most: float = TICK) -> Transfer | None:
        """Waits once, and returns the first of the transfers that is done."""
        seconds = self.next_wait(at_most)
        if not transfers:
            sleep(seconds)
        return first_done(transfers, seconds) if transfers else None


def first_done(transfers: Sequence[Transfer], seconds: float | None) -> Transfer | None:
    try:
        return wait_any(transfers, seconds)
    except TransferTimeout:
        return None
