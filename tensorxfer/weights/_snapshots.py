"""A trainer rank's copies of its state, and the rule for which one the next copy overwrites."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import Closed
from tensorxfer.weights import _layout
from tensorxfer.weights._buffer import Buffer, Place
from tensorxfer.weights._libraries import Bytes, Library
from tensorxfer.weights._state import State


def choose_victim(
    held: Sequence[int], keep: int, complete: int | None, protected: int | None
) -> int | None:
    """The version that the next snapshot overwrites, or None if it gets memory of its own.

    `held` is in rising order. A victim that is newer than `complete` may have become complete
    meanwhile, so the leader has to agree to it.
    """
    beyond_keep = held[: max(len(held) + 1 - keep, 0)]
    for version in beyond_keep:
        if complete is not None and version < complete and version != protected:
            return version
    return next(one for one in held if one != complete) if len(held) > keep else None


class Format:
    """What the snapshots of one layout have in common."""

    def __init__(self, state: State, place: Place) -> None:
        self.layout, self.places, self.place = state.layout, state.places, place
        self._outline = state.outline
        self.encoded = _layout.encode(self.layout)
        self.id = _layout.digest(self.encoded)
        *self.positions, self.size = _layout.positions(self.layout)
        self.slots = list({block.slot: block for block in self.layout}.values())
        self.byte_shapes = [(*block.extents, block.itemsize) for block in self.slots]
        self.groups: dict[tuple[Library, str], list[int]] = defaultdict(list)
        """The slots of each library and dtype."""
        for block, (library, _) in zip(self.slots, self.places, strict=True):
            self.groups[library, block.dtype].append(block.slot)

    def fits(self, state: State) -> bool:
        if state.outline != self._outline:  # perhaps only the strides have changed
            return state.layout == self.layout and state.places == self.places
        return True


def busiest_place(state: State) -> Place | None:
    """Where most of the state's bytes are."""
    sizes: Counter[Place] = Counter()
    for place, tensor in zip(state.places, state.tensors, strict=True):
        sizes[place] += tensor.nbytes
    return max(sizes, key=sizes.__getitem__, default=None)


class Storage:
    """The memory of one snapshot at a time, with a view of each slot."""

    def __init__(self, format: Format) -> None:
        self.format = format
        self.buffer = buffer = Buffer(format.place, format.size)
        self.published = list(map(buffer.bytes, format.positions, format.byte_shapes))
        """Each slot as bytes, with one more axis for those of an element."""
        self._views: list[tuple[Library, list[int], list[Any]]] = []
        self._foreign: list[int] = []  # slots of a library that cannot view the buffer
        for (library, dtype), slots in format.groups.items():
            if buffer.has_views_for(library):
                view = buffer.viewer(library, dtype)
                views = [view(format.positions[n], format.slots[n].extents) for n in slots]
                self._views.append((library, slots, views))
            else:
                self._foreign += slots

    def fill(self, tensors: Sequence[Any]) -> None:
        self.buffer.wait()
        for library, slots, views in self._views:
            library.copy(views, [tensors[slot] for slot in slots])
        for slot in self._foreign:
            library, dtype = self.format.places[slot].library, self.format.slots[slot].dtype
            values = np.ascontiguousarray(library.to_numpy(tensors[slot]), library.dtype(dtype))
            self.buffer.write(self.format.positions[slot], values.reshape(-1).view(np.uint8))
        self.buffer.record()


@dataclass(eq=False)
class Snapshot:
    version: int
    storage: Storage
    ticket: str
    time: float
    released: bool = False
    changes: dict[str, Bytes] = field(default_factory=dict)
    """By an earlier snapshot's ticket, the mask of what differs from it."""
    deltas: dict[tuple[str, str], str] = field(default_factory=dict)
    """By an earlier snapshot's ticket and the digest of some spans, the delta of those."""

    def release(self, ep: Endpoint) -> None:
        """Once this has returned, no reader gets a byte that is written to the storage."""
        self.released = True
        with contextlib.suppress(Closed):
            for ticket in self.ticket, *self.deltas.values():
                ep.release(ticket)
