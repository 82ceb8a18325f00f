"""Arrays of every dtype, layout and size arrive as they were sent."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.support.tensors import GiB, KiB, MiB
from tests.support.values import (
    LAYOUTS,
    NUMBERS,
    Array,
    Layout,
    assert_equal,
    assert_same,
    bytes_received,
    cases,
    counting,
    deliver,
    noise,
)

TRANSPOSED = Layout(order=(1, 0))


def deliver_all(a, b, recipes):
    deliver(a, b, lambda: {repr(recipe): recipe() for recipe in recipes})


# Dtypes

RECORD = [("id", "u1"), ("position", ">f8", (2, 3)), ("inner", [("é", "U2"), ("at", "M8[s]")])]
ML_DTYPES = [name for name in ml_dtypes.__all__ if re.search(r"\d", name)]
TORCH_DTYPES = [
    name
    for name, value in vars(torch).items()
    if isinstance(value, torch.dtype) and str(value) == f"torch.{name}" and name[0] != "q"
]
DTYPES = {
    "numpy": ("numpy", [*NUMBERS, "longlong", "longdouble", "clongdouble"]),
    "big-endian": ("numpy", [">i2", ">u8", ">f4", ">c16", ">U3", ">M8[ns]"]),
    "times": ("numpy", ["M8[ns]", "M8[D]", "m8[25us]", "m8[Y]"]),
    "strings": ("numpy", ["S1", "S7", "U5", "V3", "V100"]),
    "records": (
        "numpy",
        [
            np.dtype(RECORD),
            np.dtype(RECORD, align=True),
            np.dtype([(("a title", "name"), "i4"), ("half", ml_dtypes.bfloat16)]),
            np.dtype({"names": ["b", "a"], "formats": ["i2", "i4"], "offsets": [9, 1]}),
        ],
    ),
    "ml_dtypes": ("numpy", ML_DTYPES),
    "torch": ("torch", TORCH_DTYPES),
    "jax": ("jax", [*NUMBERS, "bfloat16", "float8_e4m3fn", "float8_e5m2"]),
}


@pytest.mark.parametrize(("library", "dtypes"), DTYPES.values(), ids=DTYPES)
def test_every_dtype(a, b, library, dtypes):
    recipes = [
        Array(library, dtype, shape, layout)
        for dtype in dtypes
        for shape, layout in [
            ((), Layout()),
            ((0, 3), Layout()),
            ((5, 7), TRANSPOSED),
            ((264, 256), Layout()),
            ((264, 256), TRANSPOSED),
        ]
    ]
    deliver_all(a, b, recipes)


def jax_arrays():
    import jax.numpy as jnp

    return [jnp.arange(-8, 8).astype("int4"), jnp.arange(24.0).reshape(4, 6).T, jnp.float32(3)]


@cases(
    mixed=lambda: [noise(one, n, seed=n) for one in ("numpy", "torch", "jax") for n in (9, 99_999)],
    computed_by_jax=jax_arrays,
    swapped_bfloat16=lambda: noise("numpy", 9, dtype=np.dtype("bfloat16").newbyteorder()),
    bare_tensor=lambda: noise("torch", 20),
    empty=lambda: [np.empty((3, 0, 2**40)), torch.empty(0), torch.ones(4, 3)[:, 3:]],
    no_itemsize=lambda: [np.empty(3, np.dtype([])), np.empty((2, 2), "V0")],
    many_axes=lambda: noise("numpy", *[2] * 15, *[1] * 17).T,
    sliding_window=lambda: np.lib.stride_tricks.sliding_window_view(noise("numpy", 9000), 40),
    unfolded=lambda: noise("torch", 9000).unfold(0, 40, 3),
    diagonal=lambda: noise("torch", 300, 300).diagonal(5),
    record_field=lambda: noise("numpy", 9000, dtype=RECORD)["position"],
    read_only=lambda: [np.frombuffer(noise("numpy", n).tobytes(), "f4") for n in (9, 99_999)],
    shared_memory=lambda: counting(99_999).share_memory_(),
)
def test_arrays(a, b, make):
    deliver(a, b, make)


# Layouts and sizes


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout(a, b, layout):
    recipes = [
        Array(library, dtype, shape, layout)
        for library in (["numpy"] if layout.numpy_only else ["numpy", "torch"])
        for dtype in ("uint8", "float16", "float32", "complex128")
        for shape in [(2, 3, 5, 7), (2, 3, 200, 264)]
    ]
    deliver_all(a, b, recipes)


def test_memory_mapped_files(a, b, tmp_path):
    path, values = tmp_path / "array", noise("numpy", 500, 600)
    values.tofile(path)

    def mapped():
        array = np.memmap(path, "float32", "r", shape=values.shape)
        return array, array[::3].T, torch.from_file(str(path), size=values.size)

    expected = values, values[::3].T, torch.from_numpy(values).flatten()
    deliver(a, b, mapped, lambda got: assert_same(got, expected))


THRESHOLDS = {
    "bounce buffer": 16 * KiB,
    "direct read": 32 * KiB,
    "inline_bytes": 64 * KiB,
    "pool mapping": 128 * KiB,
    "smallest slice, inline per message": 256 * KiB,
    "scratch": 512 * KiB,
    "ring, frame": MiB,
    "huge page": 2 * MiB,
    "largest slice": 16 * MiB,
}


@pytest.mark.parametrize(
    ("inline_bytes", "way"),
    [(0, "posted"), (64 * KiB, "early"), (64 * KiB, "fetch"), (4 * MiB, "posted")],
)
def test_sizes_around_each_threshold(peer, inline_bytes, way):
    a, b = peer(inline_bytes=inline_bytes), peer()
    for size in [1, *THRESHOLDS.values()]:
        layouts = [Layout(), Layout(steps=(-1,))] if size <= MiB else [Layout()]
        for layout in layouts:
            for near in (size - 1, size, size + 1):
                deliver(a, b, Array("numpy", "uint8", (near,), layout, seed=near), way=way)


def test_a_head_that_ends_anywhere_near_a_frame_boundary(peer):
    a, b = peer(inline_bytes=2 * MiB), peer()
    sizes = range(MiB - 160, MiB - 40)

    def send(ep):
        data = noise("numpy", MiB, dtype="uint8")
        for size in sizes:
            ep.send(data[:size], b.address)

    def receive(ep):
        data = noise("numpy", MiB, dtype="uint8")
        for size in sizes:
            assert_same(ep.recv(), data[:size])

    b.start(receive)
    a.run(send)
    b.result()


@pytest.mark.parametrize(
    "sizes",
    [[64 * KiB] * 4, [64 * KiB] * 4 + [1], [40 * KiB + 1, 3, 0] * 40, [600] * 2000],
    ids=["all-inline", "one-byte-over", "direct-and-streamed", "more-than-an-iovec"],
)
def test_small_tensors_past_what_one_message_inlines(a, b, sizes):
    deliver_all(a, b, [Array("numpy", "uint8", (n,), seed=i) for i, n in enumerate(sizes)])


@pytest.mark.slow
def test_over_four_gibibytes(peer):
    count, chunk = GiB + 1021, MiB
    a, b = peer(timeout=100), peer(timeout=100)

    def receive(ep):
        got = ep.recv()
        assert_equal(got.shape, (count,))
        expected = np.arange(chunk, dtype="uint32")
        for start in range(0, count, chunk):
            assert np.array_equal(got[start : start + chunk], expected[: count - start]), start
            expected += chunk

    b.start(receive)
    a.run(lambda ep: ep.send(np.arange(count, dtype="uint32"), b.address))
    b.result()


def test_a_hundred_thousand_tensors(a, b):
    def rows():
        return counting(300_000).reshape(-1, 3)

    def check(got):
        assert list(got) == list(range(100_000))
        assert_same(torch.stack(list(got.values())), rows())

    deliver(a, b, lambda: dict(enumerate(rows())), check)


def test_a_view_costs_its_own_bytes(a, b):
    deliver(a, b, lambda: [counting(MiB)[5:25], counting(MiB)[::KiB]])
    assert bytes_received(b) == (20 + KiB) * 4
