"""Plans what a subscriber reads from which trainer rank. It does no I/O, and has no tensors.

1. Each block of `into` is covered with its intersections with the ranks' blocks. These are reads.
2. The reads are sorted into sections. Subscribers with an equal section need the same bytes in the
   same order, so they can relay it to each other.
3. Each section is cut into chunks. A chunk is what one fetch reads from one rank, what a relay
   passes on, and what one checksum covers.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorxfer.errors import Mismatch
from tensorxfer.weights import _boxes, _layout
from tensorxfer.weights._boxes import Box, Shape, Span
from tensorxfer.weights._layout import Block, Layout

# Each relay delays a section by a chunk or two, so a section has many. The bounds keep the cost of
# a fetch small beside its bytes, and the memory of an unstaged subscriber small.
_CHUNKS_PER_SECTION = 256
_SMALLEST_CHUNK, _LARGEST_CHUNK = 2**17, 2**22
# Whole tensors get a section of their own if they are this share of the bytes, because workers of
# every tensor-parallel rank need them.
_SMALLEST_SHARE = 1 / 16


class Source(NamedTuple):
    """A block of the trainer's, with the ranks that have a replica of it and its slot at each."""

    ranks: tuple[int, ...]
    slots: tuple[int, ...]
    extents: Shape
    itemsize: int


class Read(NamedTuple):
    source: Source
    box: Box
    """In the source."""
    targets: list[tuple[Block, Box]]
    """The blocks of `into` that get these elements, and where in each."""

    @property
    def size(self) -> int:
        return math.prod(self.box.extents) * self.source.itemsize


@dataclass
class Chunk:
    """Its bytes are those of its reads, in order and with no padding."""

    ranks: tuple[int, ...]
    reads: list[Read] = field(default_factory=list)
    size: int = 0
    position: int = 0
    """Where it starts in its section."""

    def placed(self, position: int) -> Iterator[tuple[Read, int]]:
        """Each read with its position, if the chunk starts at `position`."""
        for read in self.reads:
            yield read, position
            position += read.size

    def spans(self, rank: int, positions: Sequence[int]) -> list[Span]:
        """Its bytes in a rank's snapshot, whose slots start at `positions`."""
        replica, spans = self.ranks.index(rank), list[Span]()
        for (_, slots, extents, itemsize), box, _ in self.reads:
            for span in _boxes.spans(box, extents, itemsize, positions[slots[replica]]):
                last = spans[-1] if spans else None
                if last and last.rows == span.rows == 1 and last.start + last.width == span.start:
                    width = spans.pop().width + span.width
                    span = Span(last.start, width, 1, width)
                spans.append(span)
        return spans


class Section(NamedTuple):
    signature: str
    place: object
    chunks: list[Chunk]
    size: int
    has_ties: bool
    """Whether it has reads for the same memory of `into`, which have to be compared."""


def make_plan(layouts: Sequence[Layout], into: Layout, places: Sequence[object]) -> list[Section]:
    """`layouts` has each rank's layout. `places` says where each slot of `into` is, such as on
    which GPU; a section has the slots of only one place."""
    sources = _sources(layouts, into)
    by_slot: dict[int, list[list[Read]]] = defaultdict(list)
    for block in into:
        reads = _cover(block, sources[block.name])
        if not any(_same_bytes(reads, other) for other in by_slot[block.slot]):
            by_slot[block.slot].append(reads)

    tied, whole, partial = (defaultdict[object, list[Read]](list) for _ in range(3))
    for slot, covers in by_slot.items():
        for read in itertools.chain(*covers):
            block = read.targets[0][0]
            kind = tied if len(covers) > 1 else whole if block.extents == block.shape else partial
            kind[places[slot]].append(read)
    for place, reads in partial.items():
        if _size(whole[place]) < _SMALLEST_SHARE * (_size(whole[place]) + _size(reads)):
            reads += whole.pop(place)
    return [
        _section(place, reads, kind is tied)
        for kind in (tied, whole, partial)
        for place, reads in kind.items()
    ]


def _sources(layouts: Sequence[Layout], into: Layout) -> dict[str, dict[Box, Source]]:
    """The distinct boxes that the trainer has of each tensor of `into`."""
    wanted: dict[str, Block] = {}
    for block in into:
        _check_alike(block, wanted.setdefault(block.name, block), "another of its shards")
    holders: dict[str, dict[Box, dict[int, int]]] = {name: {} for name in wanted}
    for rank, layout in enumerate(layouts):
        for block in layout:
            if target := wanted.get(block.name):
                _check_alike(target, block, f"trainer rank {rank}")
                holders[block.name].setdefault(block.box, {}).setdefault(rank, block.slot)
    if missing := [name for name, boxes in holders.items() if not boxes]:
        raise _missing(missing, {block.name for layout in layouts for block in layout})
    return {
        name: {
            box: Source(tuple(slots), tuple(slots.values()), box.extents, wanted[name].itemsize)
            for box, slots in boxes.items()
        }
        for name, boxes in holders.items()
    }


def _cover(block: Block, sources: dict[Box, Source]) -> list[Read]:
    """Reads that give each element of the block once. The sources may overlap."""
    target = block.box
    if 0 in target.extents:
        return []
    if source := sources.get(target):
        box = target.within(target)
        return [Read(source, box, [(block, box)])]
    reads, holes = [], [target]
    for held, source in sources.items():
        holes, earlier = [], holes
        for hole in earlier:
            if common := _boxes.intersect(hole, held):
                reads.append(Read(source, common.within(held), [(block, common.within(target))]))
                holes += _boxes.subtract(hole, common)
            else:
                holes.append(hole)
        if not holes:
            return reads
    index = ", ".join(f"{axis.start}:{axis.stop}" for axis in holes[0].slices)
    raise _mismatch(block.name, f"needs [{index}] of the whole, which no trainer rank has")


def _same_bytes(a: list[Read], b: list[Read]) -> bool:
    def ends(reads: list[Read]) -> set[tuple[Source, Box, Box]]:
        return {(source, box, targets[0][1]) for source, box, targets in reads}

    return ends(a) == ends(b)


def _size(reads: Iterable[Read]) -> int:
    return sum(read.size for read in reads)


def _section(place: object, reads: list[Read], has_ties: bool) -> Section:
    reads = _ordered(reads)
    limit = min(max(_size(reads) // _CHUNKS_PER_SECTION, _SMALLEST_CHUNK), _LARGEST_CHUNK)
    signature = _layout.digest(
        repr([(source.ranks, source.slots[0], *box) for source, box, _ in reads]).encode()
    )
    queues = [
        list(_chunks(ranks, same, limit))
        for ranks, same in itertools.groupby(reads, lambda read: read.source.ranks)
    ]
    # The ranks take turns, and sections start at different ones, so all their links are in use.
    first = int(signature, 16) % len(queues)
    turns = itertools.zip_longest(*queues[first:], *queues[:first])
    chunks, end = [chunk for turn in turns for chunk in turn if chunk], 0
    for chunk in chunks:
        chunk.position, end = end, end + _layout.round_up(chunk.size)
    return Section(signature, place, chunks, end, has_ties)


def _ordered(reads: list[Read]) -> list[Read]:
    """Merges reads of the same bytes, and puts them in an order that depends on nothing else."""
    distinct: dict[tuple[Source, Box], Read] = {}
    for read in reads:
        if (known := distinct.setdefault((read.source, read.box), read)) is not read:
            known.targets.extend(read.targets)
    earlier: Counter[Source] = Counter()

    def key(read: Read) -> tuple[object, ...]:
        # Wider elements come first, so every read is aligned. A fetch takes only one box of a
        # source, so second boxes come after all first ones.
        earlier[read.source] += 1
        return read.source.ranks, -_layout.alignment_of(read.source.itemsize), earlier[read.source]

    return sorted((distinct[where] for where in sorted(distinct)), key=key)


def _chunks(ranks: tuple[int, ...], reads: Iterable[Read], limit: int) -> Iterator[Chunk]:
    chunk, sources = Chunk(ranks), set[Source]()
    for read in (slab for whole in reads for slab in _slabs(whole, limit)):
        size = read.size
        if chunk.reads and (chunk.size + size > limit or read.source in sources):
            yield chunk
            chunk, sources = Chunk(ranks), set()
        chunk.reads.append(read)
        chunk.size += size
        sources.add(read.source)
    yield chunk


def _slabs(read: Read, limit: int) -> list[Read]:
    if read.size <= limit:
        return [read]
    source, whole, targets = read
    return [
        Read(source, box, [(block, box.moved(whole.start, at.start)) for block, at in targets])
        for box in _boxes.slabs(whole, max(limit // source.itemsize, 1))
    ]


class Overlap(NamedTuple):
    """One side of two reads that fill the same elements of `into`."""

    name: str
    read: Read
    position: int
    box: Box
    """In the read."""


def overlaps(section: Section) -> list[tuple[Overlap, Overlap]]:
    """What has to be equal, for tensors that are tied in `into` but not at the trainer."""
    by_slot = defaultdict(list)
    for chunk in section.chunks:
        for read, position in chunk.placed(chunk.position):
            for block, box in read.targets:
                by_slot[block.slot].append(Overlap(block.name, read, position, box))
    return [
        (a._replace(box=common.within(a.box)), b._replace(box=common.within(b.box)))
        for targets in by_slot.values()
        for a, b in itertools.combinations(targets, 2)
        if (common := _boxes.intersect(a.box, b.box))
    ]


def _check_alike(target: Block, other: Block, holder: str) -> None:
    if target.dtype != other.dtype or target.shape != other.shape:
        ours, theirs = (f"{block.dtype}{list(block.shape)}" for block in (target, other))
        raise _mismatch(target.name, f"is {ours} as a whole, but {holder} has {theirs}")


def _missing(missing: list[str], published: set[str]) -> Mismatch:
    name = missing[0]
    problem = "is not among the trainer's tensors"
    if len(missing) > 1:
        problem += f", nor are {len(missing) - 1} more"
    # Wrappers such as DDP and torch.compile put a prefix before each name.
    if similar := [
        one for one in published if one.endswith(f".{name}") or name.endswith(f".{one}")
    ]:
        problem += f'. The trainer has "{min(similar)}"'
    return _mismatch(name, problem)


def _mismatch(name: str, problem: str) -> Mismatch:
    return Mismatch(f'into["{name}"] {problem}. Nothing was written.')
