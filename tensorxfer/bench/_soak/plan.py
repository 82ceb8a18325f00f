"""Generates an exchange's messages. Both sides derive them from the seed and its number."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tensorxfer as tx

Array = NDArray[Any]

OPENER, TAGS = "opener", (0, 1, "1")
NOISE_BYTES = 17 * 2**20  # every tensor is a piece of one random string, from anywhere in it

_DTYPES = tuple(
    np.dtype(name)
    for name in ("?", "u1", "i2", "f2", "f4", ">f4", "i8", "f8", "M8[s]", "c16", "S3", "i4,f8")
)
# Sizes as ranges of powers of two, and how often each comes up. Up to 2**16 travels inline.
_POWERS = {(0, 10): 700, (10, 16): 246, (16, 20): 50, (20, 24): 4}
_LONGEST_MIX, _LONGEST_STREAM, _BATCH = 48, 600, 40
# A peer's shared pages count as this process's memory, so large ones would look like a leak.
_LARGEST_SHARED = 2**18

# From the shape of a tensor to that of the memory under it, and from that memory to the tensor.
_Layout = tuple[Callable[..., tuple[int, ...]], Callable[[Array], Array]]
LAYOUTS: dict[str, _Layout] = {
    "contiguous": (lambda *shape: shape, lambda memory: memory),
    "transposed": (lambda *shape: shape[::-1], np.transpose),
    "reversed": (lambda *shape: shape, np.flip),
    "strided": (lambda *shape: (*shape, 2), lambda memory: memory[..., 1]),
    "padded": (lambda *shape: (*shape[:-1], shape[-1] + 3), lambda memory: memory[..., 1:-2]),
}
_LAYOUT_ODDS = ("contiguous",) * 3 + tuple(LAYOUTS)


@dataclass(frozen=True)
class Buffer:
    """One side's memory for a tensor, whose elements are `view[index]`."""

    memory: Array
    view: Array
    index: Any

    @property
    def argument(self) -> Any:
        """What stands for the tensor in a value or in `into`."""
        return self.view if self.index is ... else tx.at(self.view, self.index)


class Tensor(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int  # in the noise
    source_layout: str
    target_layout: str
    indexed: bool = False  # each side gives it to tx.at, with the first axis in a random order

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def source(self, noise: bytes, shared: bool = False) -> Buffer:
        buffer = self._allocate(self.source_layout, tx.empty if shared else np.zeros, side=0)
        buffer.view[buffer.index] = self.contents(noise)
        return buffer

    def target(self) -> Buffer:
        """Its memory is zeroed."""
        return self._allocate(self.target_layout, np.zeros, side=1)

    def _allocate(self, layout: str, make: Callable[..., Array], side: int) -> Buffer:
        base_shape, view = LAYOUTS[layout]
        memory = make(base_shape(*self.shape), self.dtype)
        if not self.indexed:
            return Buffer(memory, view(memory), ...)
        order = np.random.default_rng([self.start, side]).permutation(self.shape[0])
        return Buffer(memory, view(memory), order)

    def contents(self, noise: bytes) -> Array:
        return np.ndarray(self.shape, self.dtype, noise, self.start)


@dataclass
class Message:
    index: int
    tag: int | str
    tensors: list[Tensor]
    into: bool = False
    published: bool = False  # a ticket is sent in its place
    snapshot: bool = False  # with copy=True, if it is published
    written: bool = False  # if it is published, the ticket is writable and the receiver fills it
    shared: bool = False  # its tensors are from tx.empty, and it is sent with share=True


@dataclass(frozen=True)
class Plan:
    number: int
    opener: Message  # the first message, which is received from any source
    messages: list[Message]
    sends_block: bool
    receives_block: bool
    tag_by_tag: bool  # the receiver takes them in another order than they are sent in
    receives_poll: bool  # in an event loop, one at a time


def make_noise(seed: int) -> bytes:
    return np.random.default_rng(seed).bytes(NOISE_BYTES)


def make_plan(seed: int, number: int) -> Plan:
    random = Random(f"{seed} {number}")
    opener = Message(0, OPENER, _tensors(random))
    messages = _stream(random) if random.random() < 0.15 else _mix(random)
    modes = (random.random() < odds for odds in (0.5, 0.5, 0.25, 0.2))
    return Plan(number, opener, messages, *modes)


def _mix(random: Random) -> list[Message]:
    return [_mixed_message(random, index) for index in range(1, random.randint(2, _LONGEST_MIX))]


def _mixed_message(random: Random, index: int) -> Message:
    tensors = [
        tensor._replace(indexed=bool(tensor.shape) and random.random() < 0.1)
        for tensor in _tensors(random)
    ]
    may_share = sum(tensor.nbytes for tensor in tensors) <= _LARGEST_SHARED
    published = random.random() < 0.15
    written = published and random.random() < 1 / 3
    return Message(
        index,
        random.choice(TAGS),
        tensors,
        into=random.random() < 0.5,
        published=published,
        snapshot=not written and random.random() < 0.3,
        written=written,
        shared=may_share and not published and random.random() < 0.1,
    )


def _stream(random: Random) -> list[Message]:
    """Small messages that differ only in their bytes, and enough of them to make a backlog."""
    like, into = _tensor(random, random.uniform(0, 14)), random.random() < 0.5
    tags = random.choices(TAGS, k=random.randint(1, _LONGEST_STREAM))
    return [
        Message(index, tag, [like._replace(start=like.start // 2 + index)], into)
        for index, tag in enumerate(tags, 1)
    ]


def _tensors(random: Random) -> list[Tensor]:
    if random.random() < 0.01:
        return [_tensor(random, random.uniform(0, 14)) for _ in range(_BATCH)]
    ranges = random.choices(list(_POWERS), list(_POWERS.values()), k=random.choice((1, 1, 2, 3)))
    return [_tensor(random, random.uniform(*powers)) for powers in ranges]


def _tensor(random: Random, power: float) -> Tensor:
    dtype = random.choice(_DTYPES)
    shape = _shape(random, power, dtype.itemsize)
    start = random.randrange(NOISE_BYTES - math.prod(shape) * dtype.itemsize)
    source, target = random.choices(_LAYOUT_ODDS if shape else ["contiguous"], k=2)
    return Tensor(dtype, shape, start, source, target)


def _shape(random: Random, power: float, itemsize: int) -> tuple[int, ...]:
    if random.random() < 0.1:  # the library's thresholds are powers of two
        return (max(2 ** round(power) // itemsize + random.randint(-1, 1), 0),)
    items = int(2**power) // itemsize
    if items == 1:
        return ()
    shape = []
    for _ in range(random.randrange(4)):
        shape.append(int(max(items, 1) ** random.random()))
        items //= shape[-1]
    return (*shape, items)
