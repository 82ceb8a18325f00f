"""What the benchmarks of weight sync share: a trainer rank, a worker, and a timed, checked sync."""

import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed import FileStore, ProcessGroupGloo

import tensorxfer as tx
from benchmarks.actors import Actor, results_of, run_all, start_all
from benchmarks.pair import TIMEOUT
from tests.support import hosts

LINK_MBIT = 200
SETTLE_SECONDS = 0.1  # for the workers to begin waiting before the trainer publishes


def link_seconds(size: int) -> float:
    """The time that a link takes for so many bytes, with no headers and no delay."""
    return size * 8 / (LINK_MBIT * 1e6)


def megabytes(size: float) -> str:
    return f"{size / 1e6:.{0 if size >= 1e8 else 1 if size >= 1e7 else 2}f} MB"


def shapes(scale: int = 1) -> dict[str, tuple[int, ...]]:
    """The tensors of a decoder like Llama, which take 50 MB in bfloat16 for each unit of scale."""
    width, hidden = 512, 1408
    layer = {f"{name}_proj": (width, width) for name in "qkvo"}
    layer |= {"gate_proj": (hidden, width), "up_proj": (hidden, width)}
    layer |= {"down_proj": (width, hidden), "attention_norm": (width,), "mlp_norm": (width,)}
    return {"embedding": (11_200 * scale, width)} | {
        f"layers.{number}.{name}": shape
        for number in range(6 * scale)
        for name, shape in layer.items()
    }


def size_of(scale: int = 1) -> int:
    return 2 * sum(int(np.prod(shape)) for shape in shapes(scale).values())


def zeros(scale: int = 1) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """A flat bfloat16 buffer, and the decoder's tensors as views of it."""
    flat = torch.zeros(size_of(scale) // 2, dtype=torch.bfloat16)
    parts = flat.split([int(np.prod(shape)) for shape in shapes(scale).values()])
    named = zip(shapes(scale).items(), parts, strict=True)
    return flat, {name: part.view(shape) for (name, shape), part in named}


def change(flat: torch.Tensor, share: float, random: np.random.Generator) -> None:
    """Give this share of the elements, chosen at random, other random bits."""
    for piece in flat.view(torch.int16).split(2**22):
        bits, count = piece.numpy().view(np.uint16), round(share * len(piece))
        chosen = slice(None) if share == 1 else random.choice(len(bits), count, replace=False)
        bits[chosen] ^= random.integers(1, 2**16, count, dtype=np.uint16)


def digest(tensors) -> str:
    """A hash of the tensors' bits."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.contiguous().view(-1).view(torch.uint8).numpy())
    return total.hexdigest()


class Node:
    """A process of a job. Its timed methods return `time.monotonic`, which processes share."""

    state: dict[str, Any]

    def __init__(self, ip: str, backend: str | None = None):
        torch.set_num_threads(1)  # `torchrun` does the same for its ranks.
        self.ip = ip
        self.endpoint = tx.Endpoint(backend, host=ip, timeout=TIMEOUT)

    def address(self) -> str:
        return str(self.endpoint.address)

    def digest(self) -> str:
        return digest(self.state.values())

    def cpu_seconds(self) -> float:
        return time.process_time()

    def join_gloo(self, store: str, rank: int, size: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if self.ip == "127.0.0.1" else "eth0"
        self.group = ProcessGroupGloo(FileStore(store, size), rank, size)


class Trainer(Node):
    def open(self, **options: Any) -> None:
        self.publisher, self.version = tx.Publisher(self.endpoint, **options), 0

    def next_version(self) -> int:
        return self.version + 1

    def publish(self) -> tuple[float, float]:
        self.version += 1
        start = time.monotonic()
        self.publisher.publish(self.state, self.version)
        return start, time.monotonic()


class Worker(Node):
    subscriber = None

    def open(self, leader: str, **options: Any) -> None:
        if self.subscriber:
            self.subscriber.close()
        self.subscriber = tx.Subscriber(self.endpoint, leader, self.state, **options)

    def update(self, version: int) -> tuple[float, dict]:
        applied = self.subscriber.update(at_least=version)
        end = time.monotonic()
        assert applied == version
        return end, self.subscriber.history[-1]


def connect(trainers: list[Actor], workers: list[Actor], **options: Any) -> str:
    """Open publishers with these options, and default subscribers. Return the leader's address."""
    leader = trainers[0].run("address")
    for rank, trainer in enumerate(trainers):
        trainer.run("open", rank=rank, world_size=len(trainers), leader=leader, **options)
    run_all(workers, "open", leader)
    return leader


@dataclass(frozen=True)
class Sync:
    seconds: float  # from the first call of `publish` until the last worker has the weights
    pause: float  # the longest call of `publish`
    records: list[dict]  # each worker's entry in `history`


def sync(
    trainers: list[Actor],
    workers: list[Actor],
    meanwhile: Callable[[], list[Actor]] | None = None,
) -> Sync:
    """Publish a version to waiting workers. `meanwhile` returns those that it has left alive."""
    start_all(workers, "update", trainers[0].run("next_version"))
    time.sleep(SETTLE_SECONDS)
    calls = run_all(trainers, "publish")
    ends, records = zip(*results_of(meanwhile() if meanwhile else workers), strict=True)
    first = min(start for start, _ in calls)
    return Sync(max(ends) - first, max(end - start for start, end in calls), list(records))


def check(trainers: list[Actor], workers: list[Actor]) -> None:
    assert len(set(run_all([*trainers, *workers], "digest"))) == 1, "wrong bits"


class Meter:
    """Counts the bytes that cross the interface of an actor's host from now on."""

    def __init__(self, actor: Actor):
        self._host, self._before = actor.host, hosts.traffic(actor.host)

    def sent(self) -> int:
        return hosts.traffic(self._host).sent - self._before.sent

    def received(self) -> int:
        return hosts.traffic(self._host).received - self._before.received
