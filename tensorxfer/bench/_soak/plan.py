"""Generates an exchange's messages. Both sides derive them from the seed and its number."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


class Tensor(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int  # in the noise
    source_layout: str
    target_layout: str

    def allocate(self, layout: str) -> tuple[Array, Array]:
        """Returns zeroed memory, and a view of it that has this dtype and shape."""
        base_shape, view = LAYOUTS[layout]
        memory = np.zeros(base_shape(*self.shape), self.dtype)
        return memory, view(memory)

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
    return [
        Message(
            index,
            random.choice(TAGS),
            _tensors(random),
            into=random.random() < 0.5,
            published=random.random() < 0.1,
            snapshot=random.random() < 0.3,
        )
        for index in range(1, random.randint(2, _LONGEST_MIX))
    ]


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
    layouts = random.choices(_LAYOUT_ODDS if shape else ["contiguous"], k=2)
    return Tensor(dtype, shape, start, *layouts)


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
