"""Whatever can be sent arrives as it was, and whatever cannot is refused by its path."""

import collections
import dataclasses
import enum
import re
import subprocess
import sys
import warnings
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorxfer as tx
from tests.support import remote
from tests.support.values import (
    LAYOUTS,
    WAYS,
    Array,
    GiB,
    KiB,
    Layout,
    MiB,
    Rollout,
    Step,
    address_of,
    assert_equal,
    assert_same,
    bytes_received,
    complex_counting,
    counting,
    deliver,
    model,
    nested,
    noise,
)

MAX_DEPTH = 256
TRANSPOSED = Layout(order=(1, 0))


def cases(**named):
    return pytest.mark.parametrize("make", named.values(), ids=named)


def deliver_all(a, b, recipes, way="posted"):
    deliver(a, b, lambda: {repr(recipe): recipe() for recipe in recipes}, way=way)


# Dtypes

NUMBERS = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
]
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


# torch


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("count", [6, 150_000])
def test_lazy_views_arrive_with_their_visible_values(a, b, count, way):
    def views():
        value = [counting(count)._neg_view(), counting(count).bfloat16()._neg_view()]
        for dtype in (torch.complex32, torch.complex64, torch.complex128):
            z = complex_counting(count, dtype)
            value += [z, z.conj(), z.conj().imag, z._neg_view(), z.view(2, -1).mH]
        return [*value, z.conj()._neg_view()]

    def check(got):
        assert not any(tensor.is_conj() or tensor.is_neg() for tensor in got)
        assert_same(got, views())

    deliver(a, b, views, check, way=way)


class Tagged(torch.Tensor):
    """A subclass that holds its own data."""


def test_parameters_and_subclasses_arrive_as_detached_tensors(a, b):
    def make():
        weight = torch.nn.Parameter(counting(6))
        return [weight, weight * 2, counting(6).as_subclass(Tagged).requires_grad_()]

    def check(got):
        assert {(type(one), one.requires_grad) for one in got} == {(torch.Tensor, False)}
        assert_same(got, [counting(6), counting(6) * 2, counting(6)])

    deliver(a, b, make, check)


def test_a_default_device_does_not_capture_received_tensors(a, b):
    def make():
        return [counting(3), torch.empty(0, 2), noise("torch", 3, dtype="bits16")]

    def receive(ep):
        with torch.device("meta"):
            got = ep.recv()
        assert_same(got, make())

    a.run(lambda ep: ep.send(make(), b.address))
    b.run(receive)


# Leaves and containers


def long_leaves():
    sizes = (64 * KiB - 1, 64 * KiB, 64 * KiB + 1, 3 * MiB)
    blobs = [noise("numpy", size, dtype="uint8").tobytes() for size in sizes]
    texts = [blob.hex()[: len(blob)] for blob in blobs]
    return [*blobs, *texts, blobs[-1], blobs[2].decode("latin-1") + "\ud800", {texts[2]: blobs[2]}]


def numpy_scalars():
    dtypes = [*NUMBERS, "bfloat16", "M8[ms]", "m8[h]", "V5", [("a", "i2"), ("b", "f4", (2,))]]
    return [noise("numpy", 1, dtype=dtype)[0] for dtype in dtypes]


def odd_keys():
    keys = [None, True, 2, -(2**70), 0.5, "", "2", b"2", "\0\ud800", (), (1, ("a", None))]
    return {key: counting(2, i) for i, key in enumerate([*keys, np.int8(7), np.str_("s")])}


def reordered():
    ordered = OrderedDict(first=counting(2), second=1, third=OrderedDict())
    ordered.move_to_end("first")
    return ordered


@cases(
    none=lambda: None,
    ints=lambda: [True, False, 0, -1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, -(7**3000)],
    floats=lambda: [0.0, -0.0, 5e-324, 1 / 3, float("inf"), float("nan")],
    text=lambda: ["", "a\0b", "naïve 🙂", "\udc80", "\ud83d\ude42", b"", b"\0\xff"],
    long_leaves=long_leaves,
    numpy_scalars=numpy_scalars,
    numpy_strings=lambda: [np.str_(""), np.str_("é\0"), np.bytes_(b""), np.bytes_(b"a\0")],
    empty_containers=lambda: [[], (), {}, [()], {"": {}}],
    odd_keys=odd_keys,
    reordered=reordered,
    state_dict=lambda: model(0).state_dict(),
    registered=lambda: Rollout([Step(counting(3), 0.5), Step({"x": counting(99_999)}, None)]),
    deepest=lambda: nested(MAX_DEPTH, counting(3)),
)
@pytest.mark.parametrize("way", ["posted", "fetch"])
def test_leaves_and_containers(a, b, make, way):
    deliver(a, b, make, way=way)


def batch():
    from tensordict import NonTensorStack, TensorDict

    inner = TensorDict({"obs": noise("torch", 2, 3, 9000)}, [2, 3], device="cpu")
    outer = TensorDict({"reward": counting(2), "next": inner}, [2], names=["env"])
    outer["task"] = "stack the blocks"
    outer["prompts"] = NonTensorStack("left", "right")
    outer["nothing"] = TensorDict({}, [2])
    return outer


@pytest.mark.parametrize("in_place", [False, True], ids=["new", "into"])
def test_tensordict(a, b, in_place):
    def into():
        return batch().apply(torch.zeros_like, filter_empty=False) if in_place else None

    def describe(td):
        return type(td), td.batch_size, td.names, td.device, set(td.keys(True))

    def check(got):
        expected = batch()
        assert_equal(describe(got), describe(expected))
        assert_equal(describe(got["next"]), describe(expected["next"]))
        assert_equal((got["task"], list(got["prompts"])), ("stack the blocks", ["left", "right"]))
        for key in ("reward", ("next", "obs")):
            assert_same(got[key], expected[key])
            assert not in_place or got[key] is remote.kept.into[key]

    deliver(a, b, batch, check, into=into)


@tx.register_type
@dataclasses.dataclass
class Scaled:
    values: torch.Tensor
    note: str = dataclasses.field(init=False)

    def __post_init__(self):
        self.values = self.values * 2
        self.note = "doubled"
        self.total = self.values.sum()


def test_a_dataclass_keeps_what_post_init_did_and_does_not_repeat_it(a, b):
    def make():
        return Scaled(counting(3))

    deliver(a, b, make, lambda got: assert_same(vars(got), vars(make())))


def test_a_type_that_the_receiver_has_not_registered_can_be_received_once_it_has(a, b, route):
    name = f"Late_{route.backend}_{route.direct_copy}"

    def register():
        return tx.register_type(collections.namedtuple(name, "x"))

    def receive(ep):
        with pytest.raises(tx.TransferError, match=rf"register_type\({name}\)") as caught:
            ep.recv()
        cls = register()
        assert_same(caught.value.transfer.wait(), cls(counting(3)))

    a.run(lambda ep: ep.send(register()(counting(3)), b.address))
    b.run(receive)


def test_a_type_with_other_fields_at_the_receiver_is_an_error(a, b):
    def register(fields):
        return tx.register_type(collections.namedtuple("Drifted", fields))

    a.run(lambda ep: ep.send(register("x y")(1, 2), b.address))
    with pytest.raises(tx.TransferError, match="Drifted has the fields"):
        b.run(lambda ep: (register("x z"), ep.recv()))


@pytest.mark.parametrize("wrong", [dict, tuple, Step(1, 2), Rollout(1), "Step"], ids=repr)
def test_register_type_takes_only_namedtuples_and_dataclasses(wrong):
    with pytest.raises(TypeError, match="namedtuple or dataclass"):
        tx.register_type(wrong)


# Tied tensors


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("count", [5, 50_000])
def test_tied_tensors_cross_once_and_share_memory(a, b, library, count):
    def make():
        tensors = [noise(library, count, seed=seed) for seed in range(20)]
        return tensors + [one if library == "jax" else one[:] for one in tensors]

    def check(got):
        assert_same(got, make())
        addresses = [address_of(one) for one in got]
        assert addresses[:20] == addresses[20:]
        assert len(set(addresses)) == 20

    deliver(a, b, make, check)
    assert bytes_received(b) == 20 * count * 4


@pytest.mark.parametrize("before", [0, 20])
def test_other_views_of_one_memory_are_not_taken_for_tied(a, b, before):
    def make():
        x = noise("torch", 6, 6)
        views = [x, x.T, x[:3], x.flatten(), x[None], x.view(torch.int32), x[0].expand(6, 6)]
        return [counting(1, i) for i in range(before)] + views

    deliver(a, b, make)


# Refusals

Unregistered = collections.namedtuple("Unregistered", "x")
Colour = enum.IntEnum("Colour", "RED")


def jax_key():
    import jax

    return jax.random.key(0)


def deleted_jax_array():
    array = noise("jax", 3)
    array.delete()
    return array


def lazy_stack():
    import tensordict

    return tensordict.lazy_stack([tensordict.TensorDict({"x": counting(2)})] * 2)


def unfinished_dataclass():
    scaled = Scaled(counting(2))
    del scaled.note
    return scaled


REFUSED = {
    "object": object,
    "set": set,
    "complex": complex,
    "bytearray": bytearray,
    "function": lambda: deliver,
    "defaultdict": collections.defaultdict,
    "Colour": lambda: Colour.RED,
    "Size": lambda: torch.Size([2]),
    "Linear": lambda: torch.nn.Linear(1, 1),
    "register_type(Unregistered)": lambda: Unregistered(1),
    "frozenset": lambda: {frozenset(): 1},
    "Tensor": lambda: {(1, counting(2)): 1},
    "dtype object": lambda: np.array([None]),
    "'O'": lambda: np.zeros(2, [("x", "O")]),
    "MaskedArray": lambda: np.ma.array([1, 2], mask=[0, 1]),
    "sparse_coo": lambda: torch.eye(3).to_sparse(),
    "sparse_csr": lambda: torch.eye(3).to_sparse_csr(),
    "mkldnn": lambda: torch.eye(3).to_mkldnn(),
    "nested tensor": lambda: torch.nested.nested_tensor([counting(2), counting(3)]),
    "quantized": lambda: torch.quantize_per_tensor(counting(3), 0.1, 0, torch.qint8),
    "meta": lambda: torch.empty(3, device="meta"),
    "UninitializedParameter": torch.nn.UninitializedParameter,
    "resolve_neg": lambda: torch.arange(3)._neg_view(),
    "65 dimensions": lambda: torch.ones([1] * 65),
    "random key": jax_key,
    "deleted": deleted_jax_array,
    "LazyStackedTensorDict": lazy_stack,
    "note": unfinished_dataclass,
}


@pytest.mark.parametrize(("named", "make"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_names_the_path_and_the_type_and_sends_nothing(spawn, named, make):
    a, b = spawn().open(), spawn().open()

    def attempt(ep):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = {"fine": counting(99_999), "extra": [0, (), make()]}
        complaint = re.escape('["extra"][2] ') + ".*" + re.escape(named)
        for call in (ep.send, ep.isend, lambda value, _: ep.publish(value)):
            with pytest.raises(TypeError, match=complaint):
                call(value, b.address)
        ep.send("next", b.address)

    a.run(attempt)
    assert b.run(lambda ep: ep.recv()) == "next"


@pytest.fixture
def ep():
    """For what is refused before anything leaves the process."""
    with tx.Endpoint(timeout=10) as endpoint:
        yield endpoint


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (set(), "value is"),
        ({"a": {"b": 1}, 3: {None: set()}}, "value[3][None] is"),
        ({("x", 1): [[], [1, set()]]}, 'value[("x", 1)][1][1] is'),
        (OrderedDict(a=1, b=Rollout([Step(1, set())])), 'value["b"]["steps"][0]["reward"] is'),
    ],
)
def test_paths(ep, value, path):
    with pytest.raises(TypeError, match=re.escape(path)):
        ep.send(value, ep.address)


def test_a_jax_tracer_is_refused(spawn):
    def send_while_tracing(ep):
        import jax

        jax.jit(lambda x: ep.send([x], ep.address))(1.0)

    with pytest.raises(TypeError, match=r"\[0\] is a JAX tracer"):
        spawn().open().run(send_while_tracing)


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000])
def test_nesting_has_a_limit_on_both_sides(ep, depth):
    with pytest.raises(tx.LimitExceeded, match="nested"):
        ep.send(nested(depth, 1), ep.address)
    with pytest.raises(tx.LimitExceeded, match="nested"):
        ep.recv(into=nested(depth, 1))


@pytest.mark.parametrize("container", [dict, OrderedDict])
def test_a_value_that_contains_itself_is_refused(ep, container):
    value = container()
    value["self"] = [value]
    with pytest.raises(TypeError, match="contains itself"):
        ep.send(value, ep.address)


def test_the_limit_on_a_structure_is_where_the_reference_says(ep):
    leaf = "x" * (1024 - 16)  # each leaf takes 16 bytes, and its text
    ep.send([leaf] * (2**18 - 1), ep.address)
    assert len(ep.recv()) == 2**18 - 1
    with pytest.raises(tx.LimitExceeded, match="256 MiB"):
        ep.send([leaf] * 2**18, ep.address)


def test_a_value_may_have_a_million_leaves(ep):
    value = {"tensors": list(np.arange(200_000).reshape(-1, 1)), "plain": list(range(800_000))}
    ep.send(value, ep.address)
    received = ep.recv()
    assert received["plain"] == value["plain"]
    assert np.array_equal(np.concatenate(received["tensors"]), np.arange(200_000))


def test_a_structure_that_doubles_at_each_level_is_refused(ep):
    value = "x" * 1000
    for _ in range(60):
        value = [value, value]
    with pytest.raises(tx.LimitExceeded, match="Send it in parts"):
        ep.send(value, ep.address)


# Imports


def test_numpy_values_need_no_other_library():
    script = """
import collections, sys, numpy as np, tensorxfer as tx
with tx.Endpoint() as ep:
    ep.send(collections.OrderedDict(a=np.ones(3), b=np.ones(2, ">f4"), c=np.int8(1)), ep.address)
    ep.recv()
print(*sorted({"torch", "jax", "tensordict", "ml_dtypes"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_a_receiver_imports_a_library_when_its_first_array_arrives(spawn):
    a, b = spawn().open(), spawn(fresh=True).open()
    a.run(lambda ep: ep.send([noise("numpy", 3, dtype="bfloat16"), counting(3)], b.address))
    assert b.run(lambda _: "torch" not in sys.modules)
    assert b.run(lambda ep: [str(one.dtype) for one in ep.recv()]) == ["bfloat16", "torch.float32"]
