"""`weights`: the weight sync of an RL job, from sharded trainer ranks to tensor-parallel workers.

`model` says what the weights are, `member` is a trainer rank or a worker, and `command` drives and
times them. The soak of weight sync uses the same `model`.
"""
