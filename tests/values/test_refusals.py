"""What cannot be sent is refused with its path and a remedy, and a value's structure has limits."""

import collections
import dataclasses
import enum
import re
import warnings
from collections import OrderedDict
from datetime import datetime, timedelta, tzinfo
from operator import attrgetter

import numpy as np
import pytest
import torch

import tensorxfer as tx
from tests.support.codec_values import TorchNode, assert_arrived
from tests.support.values import MAX_DEPTH, Rollout, Scaled, Step, counting, nested, noise


def deleted_jax_array():
    array = noise("jax", 3)
    array.delete()
    return array


def tensordict_view():
    from tensordict import TensorDict

    return TensorDict(x=counting(2), batch_size=[2])._get_sub_tensordict(0)


def unfinished_dataclass():
    scaled = Scaled(counting(2))
    del scaled.note
    return scaled


def zoned_time():
    zone = type("Zone", (tzinfo,), {"utcoffset": lambda *_: timedelta(0)})
    return datetime(2000, 1, 1, tzinfo=zone())


def wrapper():
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(counting(2), counting(2))


def pytree_with_a_function():
    cls = type("Hooked", (TorchNode,), {})
    torch.utils._pytree.register_pytree_node(cls, lambda _: ([], print), lambda *_: None)
    return cls(1, 2)


def static_pytree():
    import jax

    return jax.tree_util.register_static(type("Options", (), {}))()


def freed():
    (tensor := counting(3)).untyped_storage().resize_(0)
    return tensor


def with_memory_again(tensor):
    tensor.untyped_storage().resize_(12)
    return tensor.zero_()


def rationals():
    from numpy._core._rational_tests import rational

    return np.ones(2, rational)


def packed():
    return torch.quantize_per_tensor(counting(8), 1, 0, torch.quint4x2)


def call(method):
    """The remedy "Pass its .method()"."""
    return f".{method}()", lambda value: getattr(value, method)()


def register(name):
    return f"register_type({name})", lambda value: (tx.register_type(type(value)), value)[1]


def register_functions(name, culprit_in=lambda value: value):
    def follow(value):
        tx.register_type(type(culprit := culprit_in(value)), vars, lambda _: culprit)
        return value

    return f"register_type({name}, flatten=..., unflatten=...)", follow


# For each name that the error must have: the value, the remedy's words, and how to follow it.
REFUSED = {
    "Opaque": (lambda: type("Opaque", (), {})(), *register_functions("Opaque")),
    "Text": (lambda: type("Text", (str,), {})("a"), *register_functions("Text")),
    "Pair": (lambda: collections.namedtuple("Pair", "x")(1), *register("Pair")),
    "Point": (lambda: dataclasses.make_dataclass("Point", "x")(1), *register("Point")),
    "Shade": (lambda: enum.IntEnum("Shade", "RED").RED, *register("Shade")),
    "Config": (lambda: type("Config", (dict,), {})(a=1), *register("Config")),
    "which is a list": (
        lambda: tx.register_type(dataclasses.make_dataclass("Rows", [], bases=(list,)))(),
        *register_functions("Rows"),
    ),
    "attributes of a Hooked": (pytree_with_a_function, *register_functions("Hooked")),
    "Zone": (zoned_time, *register_functions("Zone", attrgetter("tzinfo"))),
    "function print": (lambda: print, "its name", attrgetter("__name__")),
    "static Options": (static_pytree, *register_functions("Options")),
    "Linear": (lambda: torch.nn.Linear(1, 1), *call("state_dict")),
    "factory": (lambda: collections.defaultdict(lambda: 0, a=1), "dict() of it", dict),
    "key that is a Tensor": (lambda: {counting(2): 1}, "a name", lambda value: {"name": 1}),
    "matrix": (lambda: np.matrix([[1]]), "np.asarray()", np.asarray),
    "holds objects": (lambda: np.zeros(1, [("x", "O")])[0], *call("tolist")),
    "mkldnn": (lambda: torch.eye(3).to_mkldnn(), *call("to_dense")),
    "TwoTensor": (wrapper, *register_functions("TwoTensor")),
    "view of a torch.quint4x2": (lambda: packed()[::2], "whole tensor", lambda _: packed()),
    "UninitializedParameter": (
        lambda: torch.nn.LazyLinear(1).weight,
        "Run the lazy module",
        lambda _: ((module := torch.nn.LazyLinear(1))(counting(2)), module.weight)[1],
    ),
    "freed": (freed, "while it has its memory", with_memory_again),
    "rational": (rationals, ".astype()", lambda value: value.astype(float)),
    "negated": (lambda: torch.arange(3)._neg_view(), *call("resolve_neg")),
    "65 dimensions": (lambda: torch.ones([1] * 65), "Reshape", lambda value: value.reshape(-1)),
    "deleted": (deleted_jax_array, "before that", lambda _: noise("jax", 3)),
    "_SubTensorDict": (tensordict_view, *call("to_tensordict")),
    "note": (
        unfinished_dataclass,
        "Set it",
        lambda value: (setattr(value, "note", None), value)[1],
    ),
}


@pytest.mark.parametrize("named", REFUSED)
def test_a_refusal_sends_nothing_and_names_the_path_the_type_and_a_remedy_that_works(spawn, named):
    make, remedy, follow = REFUSED[named]

    def attempt(ep):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = {"fine": counting(99_999), "extra": [0, (), refused := make()]}
        for call in (ep.send, ep.isend, lambda value, _: ep.publish(value)):
            with pytest.raises(TypeError, match=re.escape('value["extra"][2]')) as caught:
                call(value, ep.address)
            assert named in str(caught.value), caught.value
            assert remedy in str(caught.value), caught.value

        ep.send([mended := follow(refused)], ep.address)
        (got,) = ep.recv()
        if got is not mended:
            assert_arrived(got, mended)

    spawn().open().run(attempt)


@pytest.mark.slow
def test_the_remedies_for_a_dtensor_work(spawn):
    def attempt(ep):
        from torch import distributed
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        tensor = distribute_tensor(counting(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        with pytest.raises(TypeError, match=re.escape(".to_local() or .full_tensor()")):
            ep.send(tensor, ep.address)
        ep.send([tensor.to_local(), tensor.full_tensor()], ep.address)
        assert_arrived(ep.recv(), [counting(4)] * 2)

    spawn(env={"GLOO_SOCKET_IFNAME": "lo"}).open().run(attempt)


@pytest.fixture
def ep():
    """An endpoint in this process, for values that are refused before anything is sent."""
    with tx.Endpoint(timeout=10) as endpoint:
        yield endpoint


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (object(), "value is"),
        ({"a": {"b": 1}, 3: {None: object()}}, "value[3][None] is"),
        ({("x", 1): [[], [1, object()]]}, 'value[("x", 1)][1][1] is'),
        (OrderedDict(a=1, b=Rollout([Step(1, object())])), 'value["b"]["steps"][0]["reward"] is'),
    ],
)
def test_paths(ep, value, path):
    with pytest.raises(TypeError, match=re.escape(path)):
        ep.send(value, ep.address)


def test_a_tensor_in_a_transform_is_refused_until_it_is_outside(ep):
    def double(x):
        with pytest.raises(TypeError, match=r"\[0\] is a tensor with no storage. Send outside"):
            ep.send([x], ep.address)
        return 2 * x

    ep.send(torch.vmap(double)(counting(2)), ep.address)
    assert ep.recv().tolist() == [2, 4]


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
