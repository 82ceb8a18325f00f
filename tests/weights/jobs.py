"""Weights whose values identify their version, and trainers and workers in one process."""

import itertools
import math
import zlib

import numpy as np

import tensorxfer as tx
from tensorxfer.address import redact
from tensorxfer.weights import _directory, _download, _rank, _runtime, _staging
from tests.support.processes import eventually

SHAPES = {"embed": (101, 48), "up": (64, 130), "norm": (48,), "scale": ()}
SIZE = 4 * sum(map(math.prod, SHAPES.values()))


def be_patient(setattr=setattr):
    """On a loaded machine any peer may be silent for seconds, which would change the routes."""
    setattr(_runtime, "SILENCE", 60.0)
    setattr(_rank, "_ACKNOWLEDGEMENT", 60.0)
    setattr(_download, "_CANCEL_SECONDS", 60.0)
    setattr(_directory, "_SILENT_READER", 600.0)


def weights(version, shapes=SHAPES, dtype=np.float32):
    """Every element differs from one version to the next."""
    return {
        name: np.array(
            np.random.default_rng([version, zlib.crc32(name.encode())]).normal(size=shape), dtype
        )
        for name, shape in shapes.items()
    }


def stepped(state, seed=0, share=0.01):
    """A copy in which one bit has changed in about that share of the elements."""
    rng, state = np.random.default_rng(seed), {name: one.copy() for name, one in state.items()}
    for array in state.values():
        as_bytes = array.reshape(-1).view(np.uint8).reshape(array.size, array.itemsize)
        as_bytes[rng.random(array.size) < share, 0] ^= 1
    return state


def zeros(state=None):
    return {name: np.zeros_like(one) for name, one in (state or weights(0)).items()}


def sharded(state, rank, ranks, axis=0):
    """One rank's part of each tensor, as views. Tensors without that axis are replicated."""
    shards = {}
    for name, whole in state.items():
        if whole.ndim <= axis:
            shards[name] = whole
            continue
        low, high = (whole.shape[axis] * n // ranks for n in (rank, rank + 1))
        offset = [low if n == axis else 0 for n in range(whole.ndim)]
        shards[name] = tx.Shard(
            whole[(slice(None),) * axis + (slice(low, high),)], whole.shape, offset
        )
    return shards


def bits(state):
    """What makes two states equal, bit for bit."""
    tensors = {name: getattr(one, "tensor", one) for name, one in state.items()}
    return {name: (str(one.dtype), one.shape, one.tobytes()) for name, one in tensors.items()}


def differing(a, b):
    """The names whose tensors differ in a bit, or are in only one of the states."""
    a, b = bits(a), bits(b)
    return sorted(name for name in a.keys() | b.keys() if a.get(name) != b.get(name))


def name_of(ep):
    """How `subscribers` and `history` name an endpoint."""
    return redact(str(ep.address))


def sources(subscriber):
    return subscriber.history[-1]["sources"]


def after_chunks(ep, count, action):
    """Calls `action` once, when the subscriber there has this many chunks and asks for more."""
    counter, number = itertools.count(1), count + _staging.WINDOW if count else 1

    def fetch(*arguments):
        if next(counter) == number:
            del ep._ifetch_after
            action()
        return tx.Endpoint._ifetch_after(ep, *arguments)

    ep._ifetch_after = fetch


def fail():
    raise tx.LimitExceeded("The test has made this fetch fail.")


class Job:
    """Each publisher and subscriber has an endpoint of its own, which is its attribute `ep`."""

    def __init__(self, endpoints):
        self._endpoints, self._opened, self.ranks = endpoints, [], []

    def endpoint(self, **options):
        return self._endpoints(1, **options)[0]

    def _open(self, kind, ep, *arguments, **options):
        ep = ep or self.endpoint()
        self._opened.append(opened := kind(ep, *arguments, **options))
        opened.ep = ep
        return opened

    def publisher(self, ep=None, **options):
        return self._open(tx.Publisher, ep, **options)

    def trainer(self, world_size=1, **options):
        """Makes the `ranks`, and returns the leader."""
        self.ranks = [leader := self.publisher(world_size=world_size, **options)]
        options |= {"world_size": world_size, "leader": leader.ep.address}
        self.ranks += [self.publisher(rank=rank, **options) for rank in range(1, world_size)]
        return leader

    def publish(self, version, state=None, axis=0):
        """Has each rank publish its part of the state."""
        state = weights(version) if state is None else state
        for rank, publisher in enumerate(self.ranks):
            publisher.publish(sharded(state, rank, len(self.ranks), axis), version)

    def worker(self, into=None, ep=None, leader=None, **options):
        """A subscriber, with the attribute `into`."""
        into = zeros() if into is None else into
        subscriber = self._open(
            tx.Subscriber, ep, leader or self.ranks[0].ep.address, into, **options
        )
        subscriber.into = into
        return subscriber

    def settle(self, worker):
        """Waits until the leader knows that the worker's update has ended."""
        leader, name = self.ranks[0], name_of(worker.ep)
        assert eventually(lambda: leader.subscribers().get(name) == worker.version)

    def close(self):
        while self._opened:
            self._opened.pop().close()
