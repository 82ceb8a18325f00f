"""A layout says which boxes of which tensors a process has. It is plain data."""

from __future__ import annotations

import hashlib
import json
import math
import zlib
from typing import NamedTuple

from tensorxfer.weights._boxes import Box, Shape

ALIGNMENT = 64
_SMALLEST_ALIGNED = 4096  # smaller blocks are packed closely, so that their spans merge


class Block(NamedTuple):
    """One box of the tensor `name`, whose whole has this `shape`."""

    name: str
    dtype: str
    itemsize: int
    shape: Shape
    start: Shape
    extents: Shape
    slot: int
    """The number of its memory, in order of first use. Tied blocks have the same slot."""

    @property
    def box(self) -> Box:
        return Box(self.start, self.extents)


Layout = list[Block]


def encode(layout: Layout) -> bytes:
    return zlib.compress(json.dumps(layout).encode(), 1)


def decode(data: bytes) -> Layout:
    return [
        Block(name, dtype, itemsize, tuple(shape), tuple(start), tuple(extents), slot)
        for name, dtype, itemsize, shape, start, extents, slot in json.loads(zlib.decompress(data))
    ]


def digest(data: bytes) -> str:
    """A name for the data, by which two processes know that they have the same."""
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def positions(layout: Layout) -> list[int]:
    """Where each slot starts in a snapshot, and then the snapshot's size."""
    starts: list[int] = []
    end = 0
    for block in layout:
        if block.slot == len(starts):
            size = math.prod(block.extents) * block.itemsize
            alignment = ALIGNMENT if size >= _SMALLEST_ALIGNED else alignment_of(block.itemsize)
            starts.append(round_up(end, alignment))
            end = starts[-1] + size
    return [*starts, end]


def alignment_of(itemsize: int) -> int:
    return min(itemsize & -itemsize, ALIGNMENT) or 1


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple
