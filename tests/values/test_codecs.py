"""Every type that has a codec arrives as it was, in new memory or in `into`."""

import re
import sys
from collections import defaultdict, deque
from datetime import date

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorxfer as tx
from tests.conftest import ROUTES
from tests.support import codec_values as values
from tests.support import remote
from tests.support.codec_values import FILLABLE, RECIPES, assert_arrived, assert_filled
from tests.support.values import WAYS, assert_equal, assert_same, counting, deliver

on_one_route = pytest.mark.parametrize("route", [ROUTES["shm"]], ids=["shm"])
# The other route needs processes of its own, which would import every library again.
DIRECT = {name: route for name, route in ROUTES.items() if route.direct_copy}


def each(recipes):
    return pytest.mark.parametrize("recipe", recipes, ids=lambda recipe: recipe.__name__)


def all_of(recipes, seed):
    values.define_late_classes()
    return [recipe(seed) for recipe in recipes]


def echo(ep, value, **options):
    ep.send(value, ep.address)
    return ep.recv(**options)


@pytest.mark.slow
@pytest.mark.parametrize("route", DIRECT.values(), ids=DIRECT)
def test_all_of_them_in_one_value(a, b):
    def check_filled(got):
        assert_filled(got, remote.kept.into, remote.kept.memory, all_of(FILLABLE, 1))

    def into():
        remote.kept.memory = values.memory_of(value := all_of(FILLABLE, 0))
        return value

    for way in WAYS:
        deliver(a, b, lambda: all_of(FILLABLE, 1), check_filled, into=into, way=way)
    deliver(a, b, lambda: all_of(RECIPES, 1), lambda got: assert_arrived(got, all_of(RECIPES, 1)))


@on_one_route
@each(RECIPES)
def test_each_alone(a, recipe):
    def run(ep):
        for value in recipe(1).values() if type(recipe(1)) is dict else recipe(1):
            assert_arrived(echo(ep, value), value)

    a.run(run)


@on_one_route
@each(FILLABLE)
def test_each_fills_into(a, recipe):
    def run(ep):
        memory = values.memory_of(into := recipe(0))
        assert_filled(echo(ep, recipe(1), into=into), into, memory, recipe(1))

    a.run(run)


@on_one_route
@each([values.jagged, values.sparse, values.quantized, values.numpy_arrays, values.tensordicts])
@pytest.mark.parametrize("ending", ["wait", "done"])
def test_into_itself_becomes_the_value(a, recipe, ending):
    def run(ep):
        receive = ep.irecv(into=(into := recipe(0)))
        ep.send(recipe(1), ep.address)
        if ending == "done":
            tx.wait_any([receive])
        elif recipe is not values.tensordicts:
            assert all(one is target for one, target in zip(receive.wait(), into, strict=True))
        else:
            receive.wait()
        assert_arrived(into, recipe(1))

    a.run(run)


@pytest.fixture
def ep(endpoints):
    return endpoints(1)[0]


HASHABLE = st.one_of(
    st.datetimes(timezones=st.none() | st.timezones()),
    *(st.dates(), st.times(), st.timedeltas(), st.uuids(), st.text(), st.integers()),
    st.complex_numbers(allow_nan=False),
    st.frozensets(st.integers(0, 7)),
)
NESTED = st.recursive(
    HASHABLE | st.sets(HASHABLE) | st.slices(9) | st.binary().map(bytearray),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).map(deque),
        st.lists(inner, max_size=3).map(lambda items: values.objects(*items)),
        st.dictionaries(HASHABLE, inner, max_size=3).map(lambda items: defaultdict(list, items)),
    ),
    max_leaves=8,
)


@given(NESTED)
def test_any_nesting_of_pythons_types(ep, value):
    assert_arrived(echo(ep, value), value)
    assert_arrived(echo(ep, [value, counting(2)], into=[value, torch.zeros(2)])[0], value)


def test_a_value_with_no_tensor_fits_any_such_part_of_into(ep):
    value = {"w": counting(2), "leaves": [{1}, deque([1, 2]), date.max, values.objects("a", [1])]}
    for leaves in ([None] * 4, [[], {}, deque(), "old"]):
        assert_arrived(echo(ep, value, into={"w": torch.zeros(2), "leaves": leaves}), value)


def test_a_model_its_optimizer_and_its_scheduler_load_what_arrives(ep):
    model = torch.nn.Linear(200, 200)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [99])
    parts = model, optimizer, scheduler
    for part, state in zip(parts, echo(ep, values.checkpoint(1)), strict=False):
        part.load_state_dict(state)
    assert_arrived([part.state_dict() for part in parts], values.checkpoint(1)[:3])


def test_jagged_tensors_that_shared_their_offsets_can_still_be_combined(ep):
    def pair(seed):
        return [first := values.jagged(seed)[4], first * 2]

    template = pair(0)[0]
    for into in (None, [torch.zeros_like(template), torch.zeros_like(template)]):
        first, second = echo(ep, pair(1), into=into)
        assert_same(list((first + second).unbind()), list((pair(1)[0] * 3).unbind()))


WITH_ATTRIBUTES = {
    "jagged": lambda seed: values.jagged(seed)[4],
    "coo": lambda seed: values.sparse(seed)[0],
    "csr": lambda seed: values.sparse(seed)[4],
    "per channel": lambda seed: values.quantized(seed)[3],
    "masked": lambda seed: np.ma.array([seed, 5, 6], mask=np.arange(3) == seed),
}


@pytest.mark.parametrize("make", WITH_ATTRIBUTES.values(), ids=WITH_ATTRIBUTES)
@pytest.mark.parametrize("inference", [False, True], ids=["", "inference"])
def test_the_tensor_behind_an_alias_gets_all_of_the_value(ep, make, inference):
    buffer, value = make(0), make(1)
    alias = buffer.detach() if torch.is_tensor(buffer) else buffer[:]
    with torch.inference_mode(inference):
        echo(ep, value, into=alias)
    assert_arrived([buffer, alias], [value, value])
    assert not (torch.is_tensor(alias) and alias.is_inference())


SHARING_ATTRIBUTES = {
    "jagged": torch.zeros_like,
    "coo": lambda one: torch.sparse_coo_tensor(one.indices(), -one.values(), one.shape),
    "csr": lambda one: torch.sparse_csr_tensor(
        one.crow_indices(), one.col_indices(), -one.values(), one.shape
    ),
    "masked": lambda one: np.ma.array(-one.data, mask=one.mask),
}


@pytest.mark.parametrize("kind", SHARING_ATTRIBUTES)
def test_targets_that_share_their_indices_each_get_their_own_value(ep, kind):
    make = WITH_ATTRIBUTES[kind]
    for seeds in ([0, 1], [1, 2]):
        into = [first := make(0), SHARING_ATTRIBUTES[kind](first)]
        echo(ep, list(map(make, seeds)), into=into)
        assert_arrived(into, list(map(make, seeds)))


def test_a_quantized_target_gets_its_scale_in_inference_mode(ep):
    into = values.quantized(0)
    with torch.inference_mode():
        echo(ep, values.quantized(1), into=into)
    assert_arrived(into, values.quantized(1))


def test_the_children_of_a_pytree_match_by_name(ep):
    from torch.fx.immutable_collections import immutable_dict

    into = immutable_dict(b=torch.zeros(1), a=torch.zeros(1))
    echo(ep, immutable_dict(a=counting(1, 1), b=counting(1, 2)), into=into)
    assert (into["a"], into["b"]) == (1, 2)


@on_one_route
def test_stacks_that_do_not_fit_are_a_mismatch(a):
    def run(ep):
        from tensordict import NonTensorStack, TensorDict, lazy_stack

        rows = [TensorDict(x=counting(2), batch_size=[2]) for _ in range(2)]
        texts = [TensorDict(text=text, batch_size=[2]) for text in (NonTensorStack("a", "b"), "")]
        for value, into in ([lazy_stack(rows, 0), lazy_stack(rows, 1)], texts):
            with pytest.raises(tx.Mismatch):
                echo(ep, value, into=into)
            assert_arrived(ep.recv(), value)

    a.run(run)


MISMATCHES = {
    "a sparse_coo tensor of [4]": (
        lambda: torch.sparse_coo_tensor([[1]], [1.0], [3]),
        lambda: torch.sparse_coo_tensor([[0]], [0.0], [4]),
    ),
    "float32[2], but the message has float32[3]": (
        lambda: torch.ones(3).to_sparse(),
        lambda: torch.tensor([2.0, 0, 2]).to_sparse(),
    ),
    "the message has a jagged tensor": (lambda: values.jagged(1)[4], lambda: torch.zeros(7)),
    "a meta tensor": (lambda: counting(3), lambda: torch.empty(3, device="meta")),
    "the message has a masked array": (
        lambda: np.ma.array([1], mask=[1]),
        lambda: np.zeros(1, int),
    ),
    "object[2], but the message has object[1]": (
        lambda: values.objects("a"),
        lambda: values.objects("b", "c"),
    ),
    "quint8[2], but the message has qint8[2]": (
        lambda: torch.quantize_per_tensor(counting(2), 1, 0, torch.qint8),
        lambda: torch.quantize_per_tensor(counting(2), 2, 0, torch.quint8),
    ),
}


@pytest.mark.parametrize("complaint", MISMATCHES)
def test_a_mismatch_says_what_each_side_has_and_writes_nothing(ep, complaint):
    make, make_into = MISMATCHES[complaint]
    with pytest.raises(tx.Mismatch, match=re.escape(complaint)):
        echo(ep, make(), into=(into := make_into()))
    assert_arrived(into, make_into())
    assert_arrived(ep.recv(), make())


def test_a_read_only_array_of_objects_is_no_target(ep):
    (target := values.objects("a")).flags.writeable = False
    with pytest.raises(ValueError, match=r"into\[0\] is read-only"):
        ep.irecv(into=[target])


def test_describe_and_select_keep_leaves_and_keys_whole(ep):
    leaves = [date.max, {1}, values.objects("a"), torch.float16]
    ticket = ep.publish({values.Colour.RED: leaves, date.min: values.jagged(1)[4]})
    described = ep.describe(ticket)
    assert_arrived(described[values.Colour.RED], leaves)
    with pytest.raises(tx.Mismatch):
        ep.fetch(ticket, select={values.Colour.RED: {2: {0: ...}}})
    assert described[date.min]["values"].shape == (7,)
    assert_arrived(ep.fetch(ticket, select={date.min: ...}), {date.min: values.jagged(1)[4]})


# What a peer may send


def bad_jagged(offsets, lengths=None):
    tensor = torch.nested.nested_tensor_from_jagged(counting(6), torch.tensor([0, 2, 6]))
    tensor._offsets = torch.tensor(offsets)
    tensor._lengths = lengths and torch.tensor(lengths)
    return tensor


def bad_coo(indices, **options):
    return torch.sparse_coo_tensor([indices], counting(2), [3], check_invariants=False, **options)


def bad_csr(rows, columns):
    return torch.sparse_csr_tensor(rows, columns, counting(2), [2, 2], check_invariants=False)


def good(kind):
    return {
        "jagged": lambda: bad_jagged([0, 2, 6]),
        "lengths": lambda: bad_jagged([0, 2, 6], [1, 1]),
        "coo": lambda: bad_coo([0, 1]),
        "csr": lambda: bad_csr([0, 1, 2], [0, 1]),
    }[kind]()


INVALID = {
    "jagged past the end": lambda: bad_jagged([0, 2, 7]),
    "jagged negative": lambda: bad_jagged([-1, 2, 6]),
    "jagged backwards": lambda: bad_jagged([0, 2**62, 6]),
    "jagged floats": lambda: bad_jagged([0.0, 2.0, 6.0]),
    "jagged empty": lambda: bad_jagged([]),
    "lengths too long": lambda: bad_jagged([0, 2, 6], [1, 2**63 - 1]),
    "lengths negative": lambda: bad_jagged([0, 2, 6], [1, -1]),
    "coo past the end": lambda: bad_coo([0, 2**40]),
    "coo negative": lambda: bad_coo([-1, 0]),
    "coo not coalesced": lambda: bad_coo([1, 1], is_coalesced=True),
    "csr column": lambda: bad_csr([0, 2, 2], [2**40, 0]),
    "csr rows": lambda: bad_csr([0, 2**40, 2], [0, 1]),
}


@pytest.mark.parametrize("case", INVALID)
def test_invalid_indices_never_reach_a_tensor(ep, case):
    kind = case.split()[0]
    for into in (None, good(kind)):
        with pytest.raises(tx.TransferError, match="cannot be rebuilt"):
            echo(ep, INVALID[case](), into=into)
    assert_arrived(into, good(kind))


def test_a_wrong_bound_on_the_lengths_of_a_jagged_tensor_is_dropped(ep):
    offsets = torch.tensor([0, 2, 6])
    sent = torch.nested.nested_tensor_from_jagged(counting(6), offsets, min_seqlen=3, max_seqlen=3)
    got = echo(ep, sent)
    assert (got._get_min_seqlen(), got._get_max_seqlen()) == (2, 4)


@pytest.mark.parametrize(
    "name",
    [
        "this:x",
        "registered:this.x",
        "pytrees:torch:this.x",
        "pytrees:this:x",
        "python:eval",
        "this",
    ],
)
def test_a_name_from_a_peer_is_never_imported(spawn, name):
    def send(ep):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tensorxfer._values.codecs.split", lambda *_: (name, "1 + 1"))
            ep.send(object(), b.address)

    def receive(ep):
        with pytest.raises(tx.TransferError, match="cannot be rebuilt"):
            ep.recv()
        assert "this" not in sys.modules

    a, b = spawn().open(), spawn().open()
    a.run(send)
    b.run(receive)


# register_type


def test_a_class_that_only_the_sender_has_in_its_pytrees_arrives_once_the_receiver_has(spawn):
    def define(module="late"):
        cls = type("LateNode", (values.Box,), {"__module__": module})
        torch.utils._pytree.register_pytree_node(
            cls, lambda node: ([node.content], None), lambda one, _: cls(*one, None)
        )
        return cls

    def receive(ep):
        define("another")
        with pytest.raises(tx.TransferError, match=r"late\.LateNode; import") as caught:
            ep.recv()
        cls = define()
        assert_equal(type(caught.value.transfer.wait()), cls)

    a, b = spawn().open(), spawn().open()
    a.run(lambda ep: ep.send(define()(counting(2), None), b.address))
    b.run(receive)


def test_functions_may_serve_a_tensor_subclass(ep):
    class Tagged(torch.Tensor):
        pass

    def unflatten(parts):
        tensor = parts["data"].as_subclass(Tagged)
        tensor.tag = parts["tag"]
        return tensor

    tx.register_type(
        Tagged, lambda t: {"data": t.as_subclass(torch.Tensor), "tag": t.tag}, unflatten
    )
    got = echo(ep, unflatten({"data": counting(2), "tag": "x"}))
    assert (type(got), got.tag, got.tolist()) == (Tagged, "x", [1, 2])


def test_a_registered_mapping_keeps_its_slots_and_its_items_as_attributes(ep):
    @tx.register_type
    class Slotted(dict):
        __slots__ = ("note", "unset")
        __getattr__ = dict.get

    @tx.register_type
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    (slotted := Slotted(a=1)).note = "kept"
    slotted, attributes = echo(ep, [slotted, Attributes(a=1)])
    attributes["a"] += 1
    assert (slotted, slotted.note, attributes.a) == ({"a": 1}, "kept", 2)


def test_errors_of_flatten_and_unflatten_lose_nothing(ep):
    class Fragile:
        pass

    tx.register_type(Fragile, lambda _: int("x"), lambda _: 1 / 0)
    with pytest.raises(ValueError, match=r'value\["a"\] is a Fragile, whose flatten raised'):
        ep.send({"a": Fragile()}, ep.address)
    tx.register_type(Fragile, lambda _: 7, lambda _: 1 / 0)
    with pytest.raises(tx.TransferError, match="division by zero") as caught:
        echo(ep, Fragile())
    tx.register_type(Fragile, lambda _: 7, lambda value: value)
    assert caught.value.transfer.wait() == 7


@pytest.mark.parametrize(
    "arguments",
    [(values.Box, vars), (values.Box, None, vars), (1, vars, vars), (list, tuple, list)],
)
def test_register_type_needs_a_class_of_ones_own_and_both_functions(arguments):
    with pytest.raises(TypeError, match=r"flatten=|as it is"):
        tx.register_type(*arguments)
