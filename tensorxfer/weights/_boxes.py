"""Index arithmetic on boxes, which are the parts of a tensor that slices of step 1 select."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    start: Shape
    extents: Shape

    @property
    def stop(self) -> Shape:
        return tuple(map(operator.add, self.start, self.extents))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def moved(self, origin: Shape, to: Shape) -> Box:
        """The same elements, in coordinates in which `origin` is at `to`."""
        start = (n - old + new for n, old, new in zip(self.start, origin, to, strict=True))
        return Box(tuple(start), self.extents)

    def within(self, outer: Box) -> Box:
        """The same elements, counted from the start of `outer`."""
        return Box(tuple(map(operator.sub, self.start, outer.start)), self.extents)

    def along(self, axis: int, start: int, stop: int) -> Box:
        return Box(
            (*self.start[:axis], start, *self.start[axis + 1 :]),
            (*self.extents[:axis], stop - start, *self.extents[axis + 1 :]),
        )


def intersect(a: Box, b: Box) -> Box | None:
    start = tuple(map(max, a.start, b.start))
    extents = tuple(map(operator.sub, map(min, a.stop, b.stop), start))
    return Box(start, extents) if min(extents, default=1) > 0 else None


def subtract(box: Box, inner: Box) -> Iterator[Box]:
    """Disjoint boxes that cover what `inner`, which lies in `box`, leaves of it."""
    bounds = zip(box.start, inner.start, inner.stop, box.stop, strict=True)
    for axis, (low, start, stop, high) in enumerate(bounds):
        if low < start:
            yield box.along(axis, low, start)
        if stop < high:
            yield box.along(axis, stop, high)
        box = box.along(axis, start, stop)


def slabs(box: Box, limit: int, axis: int = 0) -> Iterator[Box]:
    """Cuts a box along its leading axes, into boxes of at most `limit` elements (1 or more)."""
    if math.prod(box.extents) <= limit:
        yield box
        return
    start, extent = box.start[axis], box.extents[axis]
    count = -(-extent // max(limit // math.prod(box.extents[axis + 1 :]), 1))
    for low, high in itertools.pairwise(start + extent * n // count for n in range(count + 1)):
        yield from slabs(box.along(axis, low, high), limit, axis + 1)


class Span(NamedTuple):
    """`rows` runs of `width` bytes, which start `pitch` bytes apart."""

    start: int
    pitch: int
    rows: int
    width: int


def spans(box: Box, shape: Shape, itemsize: int, position: int) -> Iterator[Span]:
    """The bytes of a box in row-major order, in a contiguous tensor that starts at `position`."""
    strides = strides_of(shape, itemsize)
    position += sum(map(operator.mul, box.start, strides))
    # The run covers the last axis that the box cuts, and all later ones.
    axis = max((n for n, extent in enumerate(shape) if box.extents[n] < extent), default=0)
    width = math.prod(box.extents[axis:]) * itemsize
    pitch, rows = (strides[axis - 1], box.extents[axis - 1]) if axis else (width, 1)
    for outer in itertools.product(*map(range, box.extents[: max(axis - 1, 0)])):
        yield Span(position + sum(map(operator.mul, outer, strides)), pitch, rows, width)


def strides_of(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Split(NamedTuple):
    """What one dimension of a device mesh does to an axis, as `torch.chunk` would.

    With several `groups` it is a strided shard: the axis is first cut into that many groups, and
    the rank holds its part of each.
    """

    axis: int
    rank: int
    ranks: int
    groups: int = 1


def shard_boxes(shape: Shape, splits: Iterable[Split]) -> tuple[Shape, list[tuple[Box, Box]]]:
    """The shape of a rank's local tensor, and its boxes: each in the whole, and in that tensor."""
    held = [[range(extent)] for extent in shape]
    for axis, rank, ranks, groups in splits:
        parts = (_chunk(_chunk(held[axis], n, groups), rank, ranks) for n in range(groups))
        held[axis] = [indices for part in parts for indices in part if indices]
    runs = []
    for ranges in held:
        starts = itertools.accumulate(map(len, ranges), initial=0)
        runs.append(list(zip(ranges, starts, strict=False)) or [(range(0), 0)])
    boxes = []
    for run in itertools.product(*runs):
        extents = tuple(len(indices) for indices, _ in run)
        whole, local = tuple(indices.start for indices, _ in run), tuple(at for _, at in run)
        boxes.append((Box(whole, extents), Box(local, extents)))
    return tuple(sum(map(len, ranges)) for ranges in held), boxes


def _chunk(ranges: list[range], number: int, count: int) -> list[range]:
    """One of `count` chunks of the indices that the ranges have together."""
    size = -(-sum(map(len, ranges)) // count)
    start, chunk = number * size, []
    for indices in ranges:
        chunk.append(indices[max(start, 0) : max(start + size, 0)])
        start -= len(indices)
    return chunk
