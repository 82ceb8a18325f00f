"""The layouts, dtypes and containers of tests/support/values.py, in GPU memory."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gpu.conftest import on_routes
from tests.gpu.delivery import WAYS, deliver, each_way_and
from tests.support import gpu, remote, values
from tests.support.gpu import CUPY, NUMPY, TORCH, TORCH_HOST
from tests.support.values import (
    LAYOUTS,
    WRITABLE_LAYOUTS,
    Layout,
    Rollout,
    Step,
    assert_bytes,
    assert_same,
)

on_each_route = each_way_and("nccl", "shm", "tcp", "ucx")
SHAPES = [(2, 3, 5, 7), (2, 3, 72, 88)]
COMMON_DTYPES = ["bool", "uint8", "int16", "float16", "float32", "int64", "complex64", "complex128"]


@dataclasses.dataclass(frozen=True)
class Array:
    """A recipe of tests/support/values.py, and the place in which to build it."""

    place: str
    dtype: str
    shape: tuple
    layout: Layout = dataclasses.field(default_factory=Layout)
    seed: int = 0

    @property
    def recipe(self):
        library = "torch" if self.place.startswith("torch") else "numpy"
        return values.Array(library, self.dtype, self.shape, self.layout, self.seed)

    def memory(self):
        return gpu.make(self.recipe.memory(), self.place)

    def over(self, memory):
        if self.place == NUMPY:
            return self.recipe.over(memory)
        offset, strides, _ = self.layout.place(self.shape)
        if self.recipe.library == "torch":
            return memory.view(getattr(torch, self.dtype)).as_strided(self.shape, strides, offset)
        size = self.recipe.itemsize
        start = memory.data + (self.layout.skew + offset * size)
        return type(memory)(self.shape, self.dtype, start, [size * one for one in strides])

    def __call__(self):
        return self.over(self.memory())


def fits(place, layout):
    return not (place.startswith("torch") and layout.numpy_only)


def on_host(array):
    return array.cpu() if isinstance(array, torch.Tensor) else gpu.read(array)


def deliver_new(a, b, sources, way):
    def check(got):
        for array, source in zip(got, sources, strict=True):
            values.assert_equal(gpu.place_of(array), source.place, f"the place of {source}")
            assert_same(on_host(array), source.recipe(), str(source))

    deliver(a, b, lambda: [source() for source in sources], check, way=way)


def deliver_into(a, b, sources, targets, way):
    """Checks the memory around the elements too."""

    def into():
        remote.kept.memories = [target.memory() for target in targets]
        return list(map(Array.over, targets, remote.kept.memories))

    def check(got):
        assert all(one is other for one, other in zip(got, remote.kept.into, strict=True))
        for memory, source, target in zip(remote.kept.memories, sources, targets, strict=True):
            expected = target.recipe.memory()
            target.recipe.elements(expected)[...] = source.recipe.elements(source.recipe.memory())
            assert_bytes(gpu.read(memory).tobytes(), expected.tobytes(), f"{target} after {source}")

    deliver(a, b, lambda: [source() for source in sources], check, into=into, way=way)


def seeded(arrays):
    return [dataclasses.replace(array, seed=seed) for seed, array in enumerate(arrays, 1)]


@on_each_route
def test_every_layout(a, b, way):
    cases = itertools.product([CUPY, TORCH], SHAPES, LAYOUTS.values())
    sources = [Array(place, "float32", *rest) for place, *rest in cases if fits(place, rest[1])]
    deliver_new(a, b, seeded(sources), way)


@on_each_route
def test_every_layout_into_every_layout(a, b, way):
    cases = list(itertools.product(SHAPES, LAYOUTS.values(), WRITABLE_LAYOUTS.values()))
    sources = seeded(Array(CUPY, "float32", shape, layout) for shape, layout, _ in cases)
    targets = [Array(CUPY, "float32", shape, layout) for shape, _, layout in cases]
    deliver_into(a, b, sources, targets, way)


@on_each_route
def test_every_dtype_with_no_elements_no_dimensions_and_some(a, b, way):
    kinds = [*itertools.product([CUPY, TORCH], COMMON_DTYPES)]
    kinds += [(TORCH, "bfloat16"), (TORCH, "float8_e4m3fn")]
    shapes = [(), (0,), (3, 0, 2), (3, 5)]
    deliver_new(a, b, seeded(Array(*kind, shape) for kind in kinds for shape in shapes), way)


@on_each_route
def test_nothing_but_empty_tensors(a, b, way):
    deliver_new(a, b, [Array(CUPY, "int64", (0, 3)), Array(TORCH, "float32", (0,))], way)


@on_each_route
def test_into_crosses_libraries_and_devices(a, b, way):
    places = [NUMPY, TORCH_HOST, CUPY, TORCH]
    cases = list(itertools.product(places, places, [(), (0, 2), (3, 5), (300, 301)]))
    sources = seeded(Array(place, "int16", shape) for place, _, shape in cases)
    targets = [Array(place, "int16", shape, Layout(margin=1)) for _, place, shape in cases]
    deliver_into(a, b, sources, targets, way)


@on_routes("auto")
def test_containers(a, b):
    def make(device="cuda"):
        small, large = values.counting(3).to(device), values.counting(50_000).to(device)
        return Rollout([Step(small, 0.5), {(1, None): (large, b"leaf")}])

    def check(got):
        (small, reward), rest = got.steps
        assert small.is_cuda
        assert rest[1, None][0].is_cuda
        large = {(1, None): (rest[1, None][0].cpu(), rest[1, None][1])}
        assert_same(dataclasses.replace(got, steps=[Step(small.cpu(), reward), large]), make("cpu"))

    deliver(a, b, make, check)
    deliver(a, b, make, lambda got: assert_same(got, make("cpu")), device="cpu")


@on_routes("auto")
@pytest.mark.parametrize("place", [CUPY, TORCH])
def test_an_expanded_target_is_refused(a, place):
    target = Array(place, "float32", SHAPES[0], LAYOUTS["expanded-inside"])
    with pytest.raises(ValueError, match="into"):
        a.run(lambda ep: ep.irecv(into=target()))


@on_routes("auto")
def test_a_view_costs_its_own_bytes(a, b):
    got = deliver(a, b, lambda: gpu.make(np.ones((1000, 1000)))[::10, 7], lambda got: got.shape)
    assert got == ((100,), {"cuda_ipc": 800})


@st.composite
def arrays(draw, dtype, shape, *, writable=False):
    place = draw(st.sampled_from([CUPY, CUPY, TORCH, NUMPY]))
    steps = [1, 1, 2] + ([] if place == TORCH else [-1, -2]) + ([] if writable else [0])
    layout = Layout(
        order=tuple(draw(st.permutations(range(len(shape))))),
        steps=tuple(draw(st.sampled_from(steps)) for _ in shape),
        margin=draw(st.sampled_from([0, 1, 8])),
        skew=0 if place == TORCH else draw(st.integers(0, 1)),
    )
    return Array(place, dtype, shape, layout, draw(st.integers(0, 2**32)))


shapes = st.lists(st.integers(0, 6), max_size=5) | st.lists(st.integers(30, 65), max_size=3)
kinds = st.tuples(st.sampled_from(COMMON_DTYPES), shapes.map(tuple))


@on_routes("auto", "nccl", "tcp")
@settings(max_examples=15)
@given(kinds=st.lists(kinds, min_size=1, max_size=4), way=st.sampled_from(WAYS), data=st.data())
def test_any_layout_writes_its_elements_and_nothing_else(a, b, kinds, way, data):
    sources = [data.draw(arrays(*kind)) for kind in kinds]
    deliver_into(a, b, sources, [data.draw(arrays(*kind, writable=True)) for kind in kinds], way)
