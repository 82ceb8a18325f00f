"""What cannot be sent is refused with its path, and a value's structure has limits."""

import collections
import enum
import re
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch

import tensorxfer as tx
from tests.support.values import MAX_DEPTH, Rollout, Scaled, Step, counting, deliver, nested, noise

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
    """An endpoint in this process, for values that are refused before anything is sent."""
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
