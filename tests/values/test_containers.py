"""Containers, plain leaves, registered types and tied tensors arrive as they were sent."""

import collections
from collections import OrderedDict

import numpy as np
import pytest
import torch

import tensorxfer as tx
from tests.support import remote
from tests.support.tensors import KiB, MiB
from tests.support.values import (
    MAX_DEPTH,
    NUMBERS,
    Rollout,
    Scaled,
    Step,
    address_of,
    assert_equal,
    assert_same,
    bytes_received,
    cases,
    counting,
    deliver,
    model,
    nested,
    noise,
)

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
