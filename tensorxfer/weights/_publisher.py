"""`Publisher`, with which each trainer rank publishes its shards."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from tensorxfer.endpoint import Endpoint
from tensorxfer.transfer import Timeout
from tensorxfer.weights import _libraries, _runtime
from tensorxfer.weights import _messages as m
from tensorxfer.weights._arguments import integer, parse_device, parse_dtype
from tensorxfer.weights._buffer import Place
from tensorxfer.weights._client import Client
from tensorxfer.weights._leader import Leader
from tensorxfer.weights._rank import Rank
from tensorxfer.weights._runtime import Deadline
from tensorxfer.weights._snapshots import Format, Storage, busiest_place
from tensorxfer.weights._state import State


class Publisher:
    """Publishes one trainer rank's part of each version of the weights, for `Subscriber`s.

    It needs no process group, and does not wait for the leader. Every method is thread-safe.

    Args:
        ep: The endpoint that serves the snapshots. It stays free for other work.
        name: Tells these weights from others that have the same leader.
        rank: This rank's number. Rank 0 is the leader.
        world_size: How many ranks have to publish a version before it is complete.
        leader: Rank 0's address, or its "host:port" if the endpoints share a token.
        dtype: What floating tensors are cast to: one dtype for all, or a dict by name.
        device: Where the snapshots live. The default is where most of the state is.
        keep: How many versions to keep. One more may be kept while it is needed.
        deltas: Whether a subscriber that has a kept version gets only what has changed: True,
            False, or "auto" for those whose links are slow.
    """

    def __init__(
        self,
        ep: Endpoint,
        *,
        name: str = "weights",
        rank: int = 0,
        world_size: int = 1,
        leader: str | None = None,
        dtype: Any = None,
        device: Any = None,
        keep: int = 2,
        deltas: m.Deltas = "auto",
    ) -> None:
        rank, world_size = integer("rank", rank, 0), integer("world_size", world_size, 1)
        if rank >= world_size:
            raise ValueError(f"rank is {rank}, but world_size is {world_size}.")
        if rank and leader is None:
            raise ValueError(f"Rank {rank} needs leader=, which is the address of rank 0.")
        if deltas not in (True, False, "auto"):
            raise ValueError(f'deltas is {deltas!r}; it can be True, False or "auto".')
        keep, deltas = integer("keep", keep, 1), "auto" if deltas == "auto" else bool(deltas)
        self._ep, self._name = ep, name
        self._casts, self._device = parse_dtype(dtype), parse_device(device)
        self._format: Format | None = None
        self._version: int | None = None
        self._lock = _runtime.Condition()
        client = Client(ep, leader if rank else None, name)
        self._parts: list[Leader | Rank] = []
        self._stop = weakref.finalize(self, _stop, self._parts)
        self._stop.atexit = False
        if rank == 0:
            self._parts.append(Leader(ep, name, client.id, world_size, deltas))
        self._rank = Rank(ep, client, rank, world_size, keep, deltas)
        self._parts.append(self._rank)

    def publish(self, state: Mapping[str, Any], version: int, *, timeout: Timeout = ...) -> None:
        """Takes a snapshot of this rank's tensors, which may change once this has returned.

        `state` maps names to tensors, `Shard`s or `DTensor`s. Versions have to rise. It never waits
        for a subscriber. The timeout matters only if this rank is more than `keep` versions ahead
        of another, and the leader does not answer.
        """
        version = integer("version", version)
        began, deadline = _runtime.now(), Deadline(self._ep, timeout, self._rank.check)
        self._rank.check()
        with self._lock:
            if self._version is not None and version <= self._version:
                raise ValueError(
                    f"version is {version}, but versions have to rise, and this Publisher has "
                    f"published {self._version}."
                )
            flat = State(state, self._casts)
            if not (self._format and self._format.fits(flat)):
                self._format = Format(flat, self._place_for(flat))
            storage = self._rank.make_room(deadline)
            if not (storage and storage.format is self._format):
                del storage  # it is freed first
                with _runtime.garbage_collection_paused():
                    storage = Storage(self._format)
            storage.fill(flat.tensors)
            self._version = version
            self._rank.add(version, storage, began, deadline)

    def subscribers(self) -> dict[str, int | None]:
        """The version that each living subscriber has applied, by its address without the secret.

        It is None until the subscriber has applied one of this run's. Only the leader can tell.
        """
        self._rank.check()
        if not isinstance(self._parts[0], Leader):
            raise ValueError("Only the leader, which is rank 0, knows the subscribers.")
        deadline = Deadline(self._ep, ..., self._rank.check)
        deadline.waiting_for = "the leader's thread"
        census = Client(self._ep, None, self._name).ask(m.Census(), deadline)
        assert isinstance(census, m.Census)
        return census.versions or {}

    def close(self) -> None:
        """Withdraws this rank's snapshots, even if they are being read. The endpoint stays open."""
        self._stop()
        for part in self._parts:
            part.thread.join()  # in a forked child, the thread counts as ended

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A Publisher stays in its process. Pass its endpoint's .address.")

    def _place_for(self, state: State) -> Place:
        place = busiest_place(state) or Place(_libraries.NUMPY, None)
        if self._device is not None:
            place = Place(place.library, None) if self._device == "cpu" else self._on_gpu(place)
        # Other libraries' tensors are copied through NumPy, which lacks some of torch's dtypes.
        is_torch = (isinstance(one.library, _libraries.Torch) for one in state.places)
        return Place(_libraries.torch(), place.device) if any(is_torch) else place

    def _on_gpu(self, busiest: Place) -> Place:
        is_cupy = isinstance(busiest.library, _libraries.CuPy)
        uses_torch = not is_cupy and _libraries.class_named("torch", "Tensor")
        library = _libraries.torch() if uses_torch else _libraries.cupy()
        _, _, ordinal = str(self._device).partition(":")
        return Place(library, int(ordinal) if ordinal else library.current_device())


def _stop(parts: list[Leader | Rank]) -> None:
    for part in parts:
        part.stop()
