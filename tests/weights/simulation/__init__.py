"""A seeded simulation of weight sync, which runs the real `Publisher` and `Subscriber`.

scheduler   Virtual time, and the processes, threads and locks that live in it.
network     An endpoint that promises what docs/api.md does, and no more.
model       The weights of each version, and the ways to shard them.
oracle      The promises that are checked.
job         The trainer, the workers and the faults that one seed gives.

`python -m tests.weights.simulation FIRST [COUNT]` runs seeds. A single one prints its steps.
"""
