"""Where the chunks of one section arrive, and how they get from there to `into`."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tensorxfer.errors import Mismatch
from tensorxfer.weights import _layout, _plan
from tensorxfer.weights._buffer import Buffer, Place
from tensorxfer.weights._libraries import Bytes
from tensorxfer.weights._plan import Section
from tensorxfer.weights._target import Target

WINDOW = 8
"""How many fetches a subscriber has in flight."""


class Staging:
    """If it is `whole`, the buffer holds all of the section. Otherwise it holds only the chunks in
    flight, and each goes on to `into` as soon as it has arrived."""

    def __init__(self, section: Section, whole: bool, target: Target) -> None:
        self.section, self.chunks = section, section.chunks
        self.whole = whole or section.has_ties
        self.version: str | None = None
        """The version that all of the section has: in the buffer if it is whole, else in `into`."""
        self._place, self._target = cast("Place", section.place), target
        self._overlaps = _plan.overlaps(section) if section.has_ties else []
        self._largest = _layout.round_up(max(chunk.size for chunk in self.chunks))
        self._spans: dict[tuple[int, int], NDArray[np.int64]] = {}
        self._reads: dict[tuple[int, int], tuple[dict[int, Any], dict[int, Any]]] = {}
        self._pairs: dict[int, tuple[list[Any], list[Any]]] = {}
        # A fetch encodes an index once, if it is the same object for many tensors.
        self._index_of = functools.cache(operator.attrgetter("slices"))

    @functools.cached_property
    def buffer(self) -> Buffer:
        return Buffer(self._place, self.section.size if self.whole else WINDOW * self._largest)

    def abandon_buffer(self) -> None:
        """Leaves the buffer to a read that may still write to it."""
        vars(self).pop("buffer", None)
        self._reads, self._pairs = {}, {}
        if self.whole:
            self.version = None

    def position(self, index: int) -> int:
        return self.chunks[index].position if self.whole else index % WINDOW * self._largest

    def as_bytes(self, index: int) -> Any:
        """Where a fetch from a relay puts the chunk."""
        return self.buffer.bytes(self.position(index), (self.chunks[index].size,))

    def as_reads(self, index: int, replica: int) -> tuple[dict[int, Any], dict[int, Any]]:
        """The `select` and the `into` of a fetch of the chunk from one of its ranks."""
        if (index, replica) not in self._reads:
            select, into = self._reads[index, replica] = {}, {}
            for (source, box, _), position in self.chunks[index].placed(self.position(index)):
                slot = source.slots[replica]
                select[slot] = ... if box.extents == source.extents else self._index_of(box)
                into[slot] = self.buffer.bytes(position, (*box.extents, source.itemsize))
        return self._reads[index, replica]

    def spans(self, index: int, rank: int, positions: Sequence[int]) -> NDArray[np.int64]:
        if (index, rank) not in self._spans:
            self._spans[index, rank] = np.array(self.chunks[index].spans(rank, positions), np.int64)
        return self._spans[index, rank]

    def editing(self, index: int) -> contextlib.AbstractContextManager[Bytes]:
        return self.buffer.editing(self.position(index), self.chunks[index].size)

    def streams(self) -> contextlib.AbstractContextManager[object]:
        """The context for filling the buffer. Writes to `into` follow the caller's stream."""
        return self.buffer.own_stream() if self.whole else contextlib.nullcontext()

    def forget_target(self) -> None:
        """The tensors of `into` have other memory now."""
        self._pairs = {}
        if not self.whole:
            self.version = None

    def store(self, indices: Iterable[int]) -> None:
        """Copies chunks to `into`."""
        targets, sources = [], []
        for index in indices:
            in_into, in_buffer = self._pairs_of(index)
            targets += in_into
            sources += in_buffer
        self._target.applied = None
        self._place.library.copy(targets, sources)
        self.buffer.record()

    def load(self, index: int) -> None:
        """Copies a chunk from `into`."""
        in_into, in_buffer = self._pairs_of(index)
        self._place.library.copy(in_buffer, in_into)

    def _pairs_of(self, index: int) -> tuple[list[Any], list[Any]]:
        if index not in self._pairs:
            library, in_into, in_buffer = self._place.library, [], []
            for read, position in self.chunks[index].placed(self.position(index)):
                for block, box in read.targets:
                    tensor = self._target.state.tensors[block.slot]
                    is_all = box.extents == block.extents
                    in_into.append(tensor if is_all else library.part(tensor, box.slices))
                    in_buffer.append(
                        self.buffer.viewer(library, block.dtype)(position, box.extents)
                    )
            self._pairs[index] = in_into, in_buffer
        return self._pairs[index]

    def check_ties(self) -> None:
        for pair in self._overlaps:
            a, b = (
                self.buffer.read(position, (*read.box.extents, read.source.itemsize))[box.slices]
                for _, read, position, box in pair
            )
            if not np.array_equal(a, b):
                raise Mismatch(
                    f'into["{pair[0].name}"] and into["{pair[1].name}"] are the same memory, but '
                    "the trainer has different values for them. Nothing was written."
                )
