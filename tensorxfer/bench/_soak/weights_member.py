"""Runs a trainer rank or a worker of `soak --weights`, and checks what the worker holds."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import tensorxfer as tx
from tensorxfer.bench._array_ops import array_ops
from tensorxfer.bench._child import LOOPBACK
from tensorxfer.bench._errors import BenchError
from tensorxfer.bench._listen import location_in
from tensorxfer.bench._soak.growth import Usage
from tensorxfer.bench._soak.member import CLOSE, SETTLING_SECONDS, START, Done, Member
from tensorxfer.bench._weights.model import WORKER_DTYPE, Shards

_DENSE_EVERY = 4  # one version in this many changes every element


@dataclass(frozen=True)
class Job:
    backend: str | None
    seed: int
    size: int
    changed: float
    trainers: int
    workers: int
    tp: int
    port: int  # the leader's


class Version(NamedTuple):
    """Runs count from 1, and each has weights of its own. A new worker holds run 0."""

    run: int
    number: int

    def __str__(self) -> str:
        return f"version {self.number} of run {self.run}" if self.run else "its initial weights"


@dataclass(frozen=True)
class Publish:
    version: Version

    def __str__(self) -> str:
        return f"publishing {self.version}"


@dataclass(frozen=True)
class Update:
    at_least: int | None
    timeout: float
    prefetch: bool = False  # a staged worker calls prefetch and apply in place of update
    required: Version | None = None  # once faults have stopped, any other outcome is a failure
    relays: frozenset[str] = field(default=frozenset(), repr=False)  # each worker's "host:port"

    def __str__(self) -> str:
        return f"in update(at_least={self.at_least}, timeout={self.timeout:g})"


def trainer(job: dict[str, Any], rank: int) -> None:
    _Trainer(Job(**job), rank).run()


def worker(job: dict[str, Any], rank: int) -> None:
    _Worker(Job(**job), rank).run()


class _Weights:
    """Shards of the model, and a tensor that says which run they are from."""

    def __init__(self, job: Job, rank: int, ranks: int, is_trainer: bool) -> None:
        self._job, self._shards = job, Shards(array_ops("numpy"), job.size, rank, ranks, is_trainer)
        self.run = np.zeros(1, np.int64)
        self.state = {**self._shards.state, "run": self.run}

    def fill(self, version: Version) -> None:
        self.run[0] = version.run
        self._shards.fill(*self._contents(version))

    def require(self, version: Version, when: str) -> None:
        wrong = self._shards.count_wrong(*self._contents(version)) + (self.run[0] != version.run)
        if wrong:
            raise BenchError(f"wrong weights: {when}, {wrong} elements differ from {version}.")

    def _contents(self, version: Version) -> tuple[int, float]:
        changes = version.number * self._job.changed + version.number // _DENSE_EVERY
        return (self._job.seed << 32) + version.run % 2**32, changes


class _Trainer(Member):
    def __init__(self, job: Job, rank: int) -> None:
        super().__init__(job.backend, 0 if rank else job.port)
        self._job, self._rank = job, rank

    def run(self) -> None:
        job, newest = self._job, 0
        with self._reporting_failure(), self._endpoint:
            weights = _Weights(job, self._rank, job.trainers, is_trainer=True)
            with tx.Publisher(
                self._endpoint,
                rank=self._rank,
                world_size=job.trainers,
                leader=f"{LOOPBACK}:{job.port}",
                dtype=WORKER_DTYPE,
                deltas=True,
            ) as publisher:
                self._report(Done(START, str(self._endpoint.address)))
                while (command := self._commands.get()) != CLOSE:
                    if isinstance(command, Publish):
                        weights.fill(command.version)
                        publisher.publish(weights.state, newest := command.version.number)
                        self._report(Done(command))
                    else:
                        if self._rank == 0:
                            self._await_subscribers(publisher, newest)
                        self._report(Done(command, Usage.here(self._endpoint)))

    def _await_subscribers(self, publisher: tx.Publisher, newest: int) -> None:
        """Waits until the leader has forgotten dead workers, and has heard from the others."""
        deadline, expected = time.monotonic() + SETTLING_SECONDS, [newest] * self._job.workers
        while (found := list(publisher.subscribers().values())) != expected:
            if time.monotonic() > deadline:
                raise BenchError(f"leak: at rest, subscribers() has {found}, not {expected}.")
            time.sleep(0.01)


class _Worker(Member):
    def __init__(self, job: Job, rank: int) -> None:
        super().__init__(job.backend)
        self._staged = rank % 3 != 1  # so that one survivor is staged and the other is not
        self._held: Version | None = Version(0, 0)  # None if `into` may hold anything
        with self._reporting_failure():
            self._weights = _Weights(job, rank % job.tp, job.tp, is_trainer=False)
            self._weights.fill(self._held)
            self._subscriber = tx.Subscriber(
                self._endpoint, f"{LOOPBACK}:{job.port}", self._weights.state, staged=self._staged
            )

    def run(self) -> None:
        with self._reporting_failure(), self._endpoint, self._subscriber:
            self._report(Done(START, str(self._endpoint.address)))
            while (command := self._commands.get()) != CLOSE:
                if isinstance(command, Update):
                    self._report(Done(command, self._update(command)))
                else:
                    self._report(Done(command, Usage.here(self._endpoint)))

    def _update(self, command: Update) -> Counter[str]:
        subscriber, before = self._subscriber, self._held
        try:
            if command.prefetch and self._staged:
                number = subscriber.prefetch(command.at_least, timeout=command.timeout)
                self._require_unchanged("after prefetch")
                subscriber.apply()
            else:
                number = subscriber.update(command.at_least, timeout=command.timeout)
        except tx.TransferError as error:
            if command.required:
                raise BenchError(f"stuck: with no fault, {command.required}: {error}") from None
            if subscriber.version is None and not self._staged:
                self._held = None
            self._require_unchanged(f"after {type(error).__name__}")
            return Counter(errors=1)
        if number != subscriber.version or number < (command.at_least or 0):
            raise BenchError(
                f"wrong version: {command}, it returned {number}, and version is "
                f"{subscriber.version}."
            )
        self._held = Version(int(self._weights.run[0]), number)
        self._weights.require(self._held, "after update")
        if command.required not in (None, self._held):
            raise BenchError(f"stuck: update gave {self._held}, not {command.required}.")
        if self._held == before:
            return Counter()
        record = subscriber.history[-1]
        relayed = not command.relays.isdisjoint(map(location_in, record["sources"]))
        return Counter(updates=1, deltas=int(record["delta"]), relayed=int(relayed))

    def _require_unchanged(self, when: str) -> None:
        held, number = self._held, self._subscriber.version
        if number != (held.number if held and held.run else None):
            raise BenchError(f"wrong version: {when}, version is {number}, but it held {held}.")
        if held:
            self._weights.require(held, when)
