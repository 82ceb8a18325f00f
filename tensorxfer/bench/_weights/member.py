"""Runs a trainer rank or a worker, and defines the messages between it and the coordinator.

    member                                coordinator
    a greeting, with its machine  ->
                                  <-      the Job, and the member's rank
    {}, when it is ready          ->
                                  <-      the name of a method of its role, and a step
    the method's result           ->
    ...
                                  <-      None

A member that fails sends {"error": the reason} in place of an answer, and leaves.
"""

import contextlib
import sys
import time
from dataclasses import asdict, dataclass
from typing import Any

import tensorxfer as tx
from tensorxfer.bench._array_ops import ArrayOps, array_ops
from tensorxfer.bench._child import exit_with_parent
from tensorxfer.bench._errors import EXPECTED, BenchError, describe
from tensorxfer.bench._machine import Machine
from tensorxfer.bench._weights.model import WORKER_DTYPE, Shards

VERSION = 1
TRAINER_TAG, WORKER_TAG = "tensorxfer-bench trainer", "tensorxfer-bench worker"
DELTAS: dict[str, Any] = {"auto": "auto", "on": True, "off": False}
_CONNECT_SECONDS = 60.0  # a job's script may start the workers first
_ERROR_SEND_SECONDS = 1.0
_SEED = 0


@dataclass(frozen=True)
class Job:
    size: int
    trainers: int
    tp: int
    changed: float
    deltas: str
    timeout: float
    leader: str


class _Trainer:
    def __init__(self, endpoint: tx.Endpoint, ops: ArrayOps, job: Job, rank: int) -> None:
        self._job, self._shards = job, Shards(ops, job.size, rank, job.trainers, is_trainer=True)
        self._publisher = tx.Publisher(
            endpoint,
            rank=rank,
            world_size=job.trainers,
            leader=job.leader,
            dtype=WORKER_DTYPE,
            deltas=DELTAS[job.deltas],
        )
        self.close = self._publisher.close

    def train(self, step: int) -> dict[str, Any]:
        self._shards.fill(_SEED, step * self._job.changed)
        return {}

    def sync(self, step: int) -> dict[str, Any]:
        began = time.perf_counter()
        self._publisher.publish(self._shards.state, step, timeout=self._job.timeout)
        self._shards.synchronize()
        return {"pause": time.perf_counter() - began}


class _Worker:
    def __init__(self, endpoint: tx.Endpoint, ops: ArrayOps, job: Job, rank: int) -> None:
        self._job = job
        self._shards = Shards(ops, job.size, rank % job.tp, job.tp, is_trainer=False)
        self._shards.fill(_SEED + 1, 0)  # a real worker's weights cause no page faults
        self._subscriber = tx.Subscriber(endpoint, job.leader, self._shards.state)
        self.close = self._subscriber.close

    def sync(self, step: int) -> dict[str, Any]:
        self._subscriber.update(at_least=step, timeout=self._job.timeout)
        self._shards.synchronize()
        return {name: self._subscriber.history[-1][name] for name in ("delta", "sources")}

    def check(self, step: int) -> dict[str, Any]:
        return {"wrong": self._shards.count_wrong(_SEED, step * self._job.changed)}


def main(*arguments: Any) -> None:
    """Runs `serve` in a child process. The coordinator reports its failures."""
    coordinator = sys.stdin.readline().strip()
    exit_with_parent()
    with contextlib.suppress(*EXPECTED):
        serve(coordinator, *arguments)


def serve(
    coordinator: str, tag: str, backend: str | None, host: str | None, library: str, device: str
) -> None:
    """Joins a run in the role that `tag` names, and serves it to its end."""
    with tx.Endpoint(backend, host=host, timeout=None) as endpoint:
        greeting = {"version": VERSION, "machine": asdict(Machine.here(device))}
        try:
            endpoint.connect(coordinator, timeout=_CONNECT_SECONDS)
            endpoint.send(greeting, coordinator, tag=tag, timeout=_CONNECT_SECONDS)
        except (tx.PeerLost, tx.TransferTimeout) as error:
            raise BenchError(f"the trainer side does not answer. {error}") from None
        try:
            ops = array_ops(library, device)
            job, rank = _receive(endpoint, coordinator)
            role = (_Trainer if tag == TRAINER_TAG else _Worker)(endpoint, ops, Job(**job), rank)
            with contextlib.closing(role):
                endpoint.send({}, coordinator)
                while command := _receive(endpoint, coordinator):
                    method, step = command
                    endpoint.send(getattr(role, method)(step), coordinator)
        except EXPECTED as error:
            with contextlib.suppress(tx.TransferError):
                endpoint.send({"error": describe(error)}, coordinator, timeout=_ERROR_SEND_SECONDS)
            raise


def _receive(endpoint: tx.Endpoint, coordinator: str) -> Any:
    try:
        return endpoint.recv(coordinator)
    except tx.PeerLost:
        raise BenchError("the trainer side left before this worker's run ended.") from None
