"""Values to send, and checks that they arrived intact.

A value does not travel through the test harness. Both processes build it from one recipe, so the
receiver compares what it got with a copy that tensorxfer has never touched.
"""

import ctypes
import dataclasses
import struct
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and its kin)
import numpy as np
import pytest
import torch

import tensorxfer as tx
from tests.support import remote
from tests.support.tensors import KiB

MAX_DEPTH = 256  # of nested containers

torch.set_num_threads(1)  # or each process's idle threads would spin on the others' cores


@dataclasses.dataclass(frozen=True)
class Layout:
    order: tuple = ()
    """The axes from outermost in memory to innermost; C order if empty."""
    steps: tuple = ()
    """For each axis, as in a slice, except that 0 expands."""
    margin: int = 0
    """Unused elements after each innermost row, and before the first."""
    skew: int = 0
    """Bytes by which the elements miss their alignment."""

    @property
    def numpy_only(self):
        return self.skew > 0 or any(step < 0 for step in self.steps)

    def place(self, shape):
        """The offset, the strides and the size of the memory, all in elements."""
        offset, strides, span = self.margin, [0] * len(shape), 1
        for depth, axis in enumerate(reversed(self.order or range(len(shape)))):
            step = self.steps[axis] if self.steps else 1
            strides[axis] = step * span
            offset += max(shape[axis] - 1, 0) * span * max(-step, 0)
            span = span * max(shape[axis] * abs(step), 1) + (0 if depth else self.margin)
        return offset, strides, self.margin + span


WRITABLE_LAYOUTS = {
    "contiguous": Layout(),
    "transposed": Layout(order=(0, 1, 3, 2)),
    "fortran": Layout(order=(3, 2, 1, 0)),
    "channels-last": Layout(order=(0, 2, 3, 1)),
    "every-other": Layout(steps=(1, 1, 1, 2)),
    "cropped": Layout(margin=3),
    "reversed": Layout(steps=(1, 1, 1, -1)),
    "flipped": Layout(order=(0, 1, 3, 2), steps=(-1, 1, -3, 1)),
    "misaligned": Layout(skew=1),
}
LAYOUTS = {
    **WRITABLE_LAYOUTS,
    "expanded-outside": Layout(steps=(0, 1, 1, 1)),
    "expanded-inside": Layout(steps=(1, 1, 1, 0)),
}
"""These layouts are for arrays of four dimensions."""


@dataclasses.dataclass(frozen=True)
class Array:
    """The recipe for an array of random bits, in which no misplaced byte goes unnoticed."""

    library: str
    dtype: Any
    shape: tuple
    layout: Layout = Layout()
    seed: int = 0

    @property
    def itemsize(self):
        if self.library == "torch":
            return getattr(torch, self.dtype).itemsize
        return np.dtype(self.dtype).itemsize

    def memory(self):
        size = self.layout.skew + self.layout.place(self.shape)[2] * self.itemsize
        noise = np.random.PCG64(self.seed).random_raw(size // 8 + 1).view(np.uint8)[:size]
        return noise & 1 if self.dtype == "bool" else noise

    def elements(self, memory):
        """The array as NumPy sees it, with opaque elements."""
        offset, strides, _ = self.layout.place(self.shape)
        size = self.itemsize
        start = self.layout.skew + offset * size
        return np.ndarray(self.shape, f"V{size}", memory, start, [size * one for one in strides])

    def over(self, memory):
        if self.library == "torch":
            offset, strides, _ = self.layout.place(self.shape)
            flat = torch.from_numpy(memory).view(getattr(torch, self.dtype))
            return flat.as_strided(self.shape, strides, offset)
        array = self.elements(memory).view(self.dtype)
        if self.library == "jax":
            import jax

            with jax.enable_x64(True):
                return jax.device_put(array.copy())
        return array

    def __call__(self):
        return self.over(self.memory())


def noise(library, *shape, dtype="float32", seed=0):
    return Array(library, dtype, shape, seed=seed)()


def counting(count, start=1):
    """An ordinary tensor: torch owns its storage, and can resize it."""
    return torch.arange(start, start + count, dtype=torch.float32)


def complex_counting(count, dtype=torch.complex64):
    return torch.complex(counting(count) % 2039 + 1, -counting(count, 7) % 2029 + 1).to(dtype)


@tx.register_type
class Step(NamedTuple):
    observation: Any
    reward: Any


@tx.register_type
@dataclasses.dataclass(frozen=True, slots=True)
class Rollout:
    steps: Any
    policy: str = "greedy"


def model(seed):
    """Has parameters, buffers, a 0-d counter, and tied weights too large to go inline."""
    torch.manual_seed(seed)
    nn = torch.nn
    layers = nn.Sequential(nn.Embedding(900, 64), nn.BatchNorm1d(64), nn.Linear(64, 900))
    layers[2].weight = layers[0].weight
    layers(torch.randint(900, (8,)))
    return layers.eval()


def nested(depth, leaf):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


def library_of(value):
    if isinstance(value, np.ndarray):
        return "numpy"
    if isinstance(value, torch.Tensor):
        return "torch"
    return "jax" if type(value).__module__.startswith("jax") else None


def address_of(array):
    if library_of(array) == "jax":
        return array.unsafe_buffer_pointer()
    return array.data_ptr() if library_of(array) == "torch" else array.ctypes.data


def bytes_of(array):
    """The visible values, in C order."""
    if library_of(array) == "torch":
        array = array.detach().resolve_conj().resolve_neg()
        opaque = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        array = array.view(opaque.get(array.itemsize, array.dtype))
        array = array.clone().numpy()  # without the clone, the storage could never resize again
    array = np.asarray(array)
    return array.view(f"V{array.itemsize}").tobytes() if array.itemsize else b""


def assert_equal(got, expected, what="value"):
    """Other processes run without pytest's assertion rewriting, and this shows both sides."""
    assert got == expected, f"{what} is {got!r:.200}, not {expected!r:.200}"


def assert_bytes(got, expected, what):
    assert_equal(len(got), len(expected), f"the size of {what}")
    if got != expected:
        wrong = np.flatnonzero(np.frombuffer(got, np.uint8) != np.frombuffer(expected, np.uint8))
        raise AssertionError(f"{what} has {len(wrong)} wrong bytes, from {wrong[0]} to {wrong[-1]}")


def assert_same(got, expected, path="value"):
    """Equal in type, order, dtype and shape, and bit for bit."""
    if library := library_of(expected):
        assert_equal(library_of(got), library, f"the library of {path}")
        assert_equal((got.dtype, got.shape), (expected.dtype, expected.shape), path)
        return assert_bytes(bytes_of(got), bytes_of(expected), path)

    assert_equal(type(got), type(expected), f"the type of {path}")
    if isinstance(expected, Mapping):
        assert_same(list(got.keys()), list(expected.keys()), f"{path}.keys()")
        for (key, one), other in zip(got.items(), expected.values(), strict=True):
            assert_same(one, other, f"{path}[{key!r:.40}]")
        if isinstance(expected, OrderedDict):
            assert_same(vars(got), vars(expected), f"vars({path})")
    elif isinstance(expected, list | tuple):
        assert_equal(len(got), len(expected), f"the length of {path}")
        for index, (one, other) in enumerate(zip(got, expected, strict=True)):
            assert_same(one, other, f"{path}[{index}]")
    elif dataclasses.is_dataclass(type(expected)):
        for field in dataclasses.fields(expected):
            name = field.name
            assert_same(getattr(got, name), getattr(expected, name), f"{path}.{name}")
    elif isinstance(expected, np.generic) and not isinstance(expected, str | bytes):
        assert_same(np.asarray(got), np.asarray(expected), path)
    elif isinstance(expected, float):
        assert_equal(struct.pack("d", got), struct.pack("d", expected), f"the bits of {path}")
    else:
        assert_equal(got, expected, path)
    return None


class Target:
    """An array to receive into, which knows what all of its memory should hold afterwards."""

    def __init__(self, recipe):
        self.recipe = recipe
        self.memory = recipe.memory()
        self.array = recipe.over(self.memory)

    def assert_holds(self, source):
        expected = self.recipe.memory()
        self.recipe.elements(expected)[...] = source.elements(source.memory())
        assert_bytes(self.memory.tobytes(), expected.tobytes(), f"{self.recipe} after {source}")


WAYS = ("posted", "early", "fetch")
"""A receive that waits for its message, a message that waits for its receive, and a ticket."""


def deliver(a, b, make, check=None, *, into=lambda: None, way="posted"):
    """Moves `make()` from a to b, where `check` gets the result.

    With no `check`, the result must be the same as `make()`. `into()` stays in `remote.kept.into`.
    """

    def prepare(ep):
        remote.kept.into = into()
        if way == "posted":
            remote.kept.receive = ep.irecv(into=remote.kept.into)

    def finish(ep, ticket):
        if way == "posted":
            got = vars(remote.kept).pop("receive").wait()
        else:
            got = (
                ep.fetch(ticket, into=remote.kept.into)
                if ticket
                else ep.recv(into=remote.kept.into)
            )
        return check(got) if check else assert_same(got, make())

    b.run(prepare)
    ticket = a.run(lambda ep: ep.publish(make()) if way == "fetch" else ep.send(make(), b.address))
    try:
        return b.run(finish, ticket)
    finally:
        if ticket:
            a.run(lambda ep: ep.release(ticket))


def deliver_into(a, b, sources, targets, way):
    """Moves a list of Arrays into another, and checks the memory around the elements too."""

    def into():
        remote.kept.targets = [Target(recipe) for recipe in targets]
        return [target.array for target in remote.kept.targets]

    def check(got):
        for result, target, source in zip(got, remote.kept.targets, sources, strict=True):
            assert result is target.array, f"the result does not hold {target.recipe}"
            target.assert_holds(source)

    deliver(a, b, lambda: [source() for source in sources], check, into=into, way=way)


def bytes_received(process):
    return sum(process.run(lambda ep: ep.stats())["bytes_received"].values())


def resident():
    """The bytes of this process that are in memory."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * KiB for line in status if line.startswith("VmRSS"))


def allocated():
    """The bytes that malloc has handed out. Freed memory may well stay resident."""

    class Totals(ctypes.Structure):
        _fields_ = (("_", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t),
                    ("__", ctypes.c_size_t * 2), ("in_heap", ctypes.c_size_t),
                    ("___", ctypes.c_size_t * 2))  # fmt: skip

    totals = ctypes.CFUNCTYPE(Totals)(("mallinfo2", ctypes.CDLL(None)))()
    return totals.mapped + totals.in_heap


NUMBERS = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
]


def cases(**named):
    return pytest.mark.parametrize("make", named.values(), ids=named)


@tx.register_type
@dataclasses.dataclass
class Scaled:
    values: torch.Tensor
    note: str = dataclasses.field(init=False)

    def __post_init__(self):
        self.values = self.values * 2
        self.note = "doubled"
        self.total = self.values.sum()
