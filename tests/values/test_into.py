"""`into=` fills the tensors that it is given, whole and nothing else, or else writes nothing."""

import gc
import itertools
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch

import tensorxfer as tx
from tests.conftest import ROUTES
from tests.support import remote
from tests.support.processes import eventually
from tests.support.tensors import MiB
from tests.support.values import (
    LAYOUTS,
    WAYS,
    WRITABLE_LAYOUTS,
    Array,
    Layout,
    Rollout,
    Step,
    assert_equal,
    assert_same,
    bytes_received,
    complex_counting,
    counting,
    deliver,
    deliver_into,
    model,
    nested,
    noise,
)

SMALL, LARGE = 6, 150_000
each_way = pytest.mark.parametrize("way", WAYS)
each_size = pytest.mark.parametrize("count", [SMALL, LARGE], ids=["inline", "offered"])


@each_way
@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS.values(), ids=WRITABLE_LAYOUTS)
def test_every_layout_into_every_layout(a, b, layout, way):
    library = "numpy" if layout.numpy_only else "torch"
    sources, targets = [], []
    for source, shape in itertools.product(LAYOUTS.values(), [(2, 3, 5, 7), (2, 3, 136, 168)]):
        sources.append(Array("numpy", "float32", shape, source, seed=len(sources)))
        targets.append(Array(library, "float32", shape, layout, seed=99))
    deliver_into(a, b, sources, targets, way)


@each_way
def test_across_libraries(a, b, way):
    dtypes = ["bool", "uint8", "int64", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "complex64"]
    shapes = [(), (0, 2), (3, 5), (300, 301)]
    sources, targets = [], []
    for source, target, dtype, shape in itertools.product(
        ["numpy", "torch", "jax"], ["numpy", "torch"], dtypes, shapes
    ):
        sources.append(Array(source, dtype, shape, seed=len(sources)))
        targets.append(Array(target, dtype, shape, Layout(margin=1), seed=999))
    deliver_into(a, b, sources, targets, way)


def test_a_message_that_was_pulled_early_is_not_pulled_again(a, b):
    deliver(a, b, lambda: counting(LARGE), into=lambda: torch.zeros(LARGE), way="early")
    assert b.run(lambda ep: ep.stats())["pulled_early_bytes"] == bytes_received(b) == LARGE * 4


def test_a_memory_mapped_target(a, b, tmp_path):
    path = tmp_path / "array"
    source = Array("numpy", "float32", (LARGE,))
    deliver(a, b, source, into=lambda: np.memmap(path, "float32", "w+", shape=LARGE))
    assert_same(np.fromfile(path, "float32"), source())


# Structure


@each_way
def test_the_result_holds_the_targets_and_the_leaves_of_the_message(a, b, way):
    def make():
        steps = [Step(counting(LARGE), 0.5)]
        return {"x": counting(3), (1, None): "long" * LARGE, 2: np.int8(7), "r": Rollout(steps)}

    def into():
        steps = [Step(torch.zeros(LARGE), None)]
        return {"r": Rollout(steps, "old"), 2: None, (1, None): "", "x": torch.zeros(3)}

    def check(got):
        assert_same(got, make())
        assert got["x"] is remote.kept.into["x"]
        assert got["r"].steps[0].observation is remote.kept.into["r"].steps[0].observation
        assert remote.kept.into[2] is None

    deliver(a, b, make, check, into=into, way=way)


def test_keys_match_as_they_do_in_a_dict(a, b):
    def into():
        return {np.str_("name"): torch.zeros(2), np.int64(3): torch.zeros(2)}

    deliver(a, b, lambda: {"name": counting(2), 3: counting(2, 5)}, into=into)


def test_the_deepest_value(a, b):
    deliver(a, b, lambda: nested(256, counting(3)), into=lambda: nested(256, torch.zeros(3)))


def test_a_hundred_thousand_targets_in_another_order(a, b):
    def into():
        remote.kept.rows = np.zeros((100_000, 3))
        return {i: remote.kept.rows[i] for i in reversed(range(100_000))}

    def rows():
        return np.arange(300_000.0).reshape(-1, 3)

    def check(_):
        assert_same(remote.kept.rows, rows())

    deliver(a, b, lambda: dict(enumerate(rows())), check, into=into)


@each_way
def test_a_model_takes_on_the_weights_of_another(a, b, way):
    def into():
        remote.kept.model = model(1)
        return remote.kept.model.state_dict()

    def check(got):
        assert_same(got, model(0).state_dict())
        assert_same(remote.kept.model(torch.arange(9)), model(0)(torch.arange(9)))

    deliver(a, b, lambda: model(0).state_dict(), check, into=into, way=way)


@each_way
def test_an_array_over_a_bytes_leaf_of_the_same_value(a, b, way):
    def make():
        blob = noise("numpy", LARGE).tobytes()
        return [blob, np.frombuffer(blob, "uint8")]

    deliver(a, b, make, into=lambda: [None, np.zeros(LARGE * 4, "uint8")], way=way)


@each_way
def test_a_target_that_is_also_an_attribute_of_its_container(a, b, way):
    def make():
        value = OrderedDict(weight=counting(3))
        value._metadata = {"initial": value["weight"]}
        return value

    deliver(a, b, make, into=lambda: {"weight": torch.zeros(3)}, way=way)


def batch(text, *, repeated=False):
    from tensordict import NonTensorData, NonTensorStack, TensorDict

    prompts = [NonTensorData(data=f"{text} {row}", batch_size=[]) for row in range(2)]
    entries = {
        "tokens": counting(2, len(text)),
        "task": NonTensorData(data=text, batch_size=[2]),
        "prompts": NonTensorStack(*([prompts[0]] * 2 if repeated else prompts)),
    }
    return TensorDict({"inner": TensorDict(entries, [2])}, [2])


@pytest.mark.parametrize("route", [ROUTES["shm"]], ids=["shm"])
@pytest.mark.parametrize("ending", ["wait", "done", "dropped", "dropped fetch"])
def test_a_tensordict_gets_the_non_tensor_entries_too(a, b, ending):
    def entries(tensordict):
        inner = tensordict["inner"]
        return inner["tokens"].tolist(), inner["task"], list(inner["prompts"])

    def receive(ep):
        targets = [batch("old"), batch("old").lock_(), batch("old", repeated=True)]
        into, is_dropped = {"batches": targets}, ending.startswith("dropped")
        transfer = ep.ifetch(ticket, into=into) if "fetch" in ending else ep.irecv(into=into)
        if is_dropped:
            del transfer
        else:
            assert eventually(lambda: getattr(transfer, ending)() is not False)
        expected = [entries(batch("newer"))] * 3
        assert eventually(lambda: list(map(entries, targets)) == expected, 30 * is_dropped)

    def offer(ep):
        value = {"batches": [batch("newer") for _ in range(3)]}
        ep.send(value, b.address)
        return ep.publish(value)

    ticket = a.run(offer)
    b.run(receive)


# Tied tensors


def pair(count, start, *, tied):
    first = counting(count, start)
    return {"embed": first, "head": first.detach() if tied else first.clone()}


@each_way
@each_size
@pytest.mark.parametrize("tied", ["both", "sender", "receiver"])
def test_tied_weights(a, b, tied, count, way):
    deliver(
        a,
        b,
        lambda: pair(count, 1, tied=tied != "receiver"),
        into=lambda: pair(count, -9, tied=tied != "sender"),
        way=way,
    )
    assert bytes_received(b) == count * 4 * (2 if tied == "receiver" else 1)


@pytest.mark.parametrize("way", ["posted", "fetch"])
def test_tied_targets_of_an_untied_message_need_memory_for_one_tensor(peer, way):
    count = 2 * MiB

    def make(start, tied):
        value = pair(count, start, tied=tied)
        layers = {n: pair(count // 2, start + n, tied=tied) for n in range(4)}
        return value | {"layers": layers, "rest": counting(4 * count, start)}

    def into():
        value = make(-9, True)
        gc.collect()  # earlier results would go back to the pool meanwhile
        remote.kept.pooled = tx.Endpoint().stats()["pool_bytes"]
        return value

    def check(got):
        # Each temporary has come from the pool, and is back there.
        assert tx.Endpoint().stats()["pool_bytes"] - remote.kept.pooled < 1.25 * 4 * count
        assert_same(got, make(1, False))

    deliver(peer(), peer(), lambda: make(1, False), check, into=into, way=way)


# Mismatch


def assert_mismatch(a, b, make, into, complaint, way):
    """The receive fails and writes nothing, and the message is still there for the next."""

    def prepare(ep):
        remote.kept.into = into()
        if way == "posted":
            remote.kept.receive = ep.irecv(into=remote.kept.into)

    def finish(ep, ticket):
        def take(**options):
            return ep.fetch(ticket, **options) if ticket else ep.recv(**options)

        with pytest.raises(tx.Mismatch, match=".*".join(map(re.escape, complaint))):
            remote.kept.receive.wait() if way == "posted" else take(into=remote.kept.into)
        assert_same(remote.kept.into, into(), "into")
        assert_same(take(), make())

    b.run(prepare)
    ticket = a.run(lambda ep: ep.publish(make()) if way == "fetch" else ep.send(make(), b.address))
    b.run(finish, ticket)


MISMATCHES = {
    "dtype": (lambda: [np.ones((2, 3), "i4")], ['["last"][0]', "int32[2, 3]", "float32[2, 3]"]),
    "byte-order": (lambda: [np.ones((2, 3), ">f4")], ['["last"][0]', ">f4", "float32"]),
    "shape": (lambda: [torch.ones(3, 2)], ['["last"][0]', "float32[3, 2]", "float32[2, 3]"]),
    "broadcast": (lambda: [torch.ones(1, 2, 3)], ['["last"][0]', "[1, 2, 3]", "[2, 3]"]),
    "leaf": (lambda: [None], ['["last"][0]', "None", "float32[2, 3]"]),
    "length": (lambda: [torch.ones(2, 3), 1], ['["last"]', "list of 2", "list of 1"]),
    "container": (lambda: {0: torch.ones(2, 3)}, ['["last"]', "dict", "list of 1"]),
    "tensor": (lambda: torch.ones(2, 3), ['["last"]', "float32[2, 3]", "list of 1"]),
}


@each_way
@pytest.mark.parametrize(("last", "complaint"), MISMATCHES.values(), ids=MISMATCHES)
def test_a_mismatch_names_both_sides_and_writes_nothing(a, b, last, complaint, way):
    def make():
        return {"small": counting(SMALL), "large": counting(LARGE), "last": [noise("torch", 2, 3)]}

    def into():
        return {"small": torch.zeros(SMALL), "large": torch.zeros(LARGE), "last": last()}

    assert_mismatch(a, b, make, into, complaint, way)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [(["x"], ["[1]", "missing"]), (["x", 1, "y"], ['["y"]', "no such"]), (["x", "1"], ["[1]"])],
    ids=["missing", "extra", "str-for-int"],
)
def test_mismatched_keys(a, b, keys, complaint):
    def make():
        return {"x": counting(3), 1: counting(3, 4)}

    assert_mismatch(a, b, make, lambda: {key: torch.zeros(3) for key in keys}, complaint, "early")


@each_way
@each_size
def test_different_values_for_tied_targets_are_a_mismatch(a, b, count, way):
    def make():
        value = pair(count, 1, tied=False)
        value["head"][-1] = 0
        return {"before": counting(LARGE), **value}

    def into():
        return {"before": torch.zeros(LARGE), **pair(count, -9, tied=True)}

    assert_mismatch(a, b, make, into, ["embed", "head"], way)


UNWRITABLE = {
    "read-only": lambda: np.frombuffer(bytes(24), "float32"),
    "expanded": lambda: torch.zeros(1).expand(6),
    "share memory": lambda: torch.zeros(6).unfold(0, 3, 1),
    "JAX": lambda: noise("jax", 6),
}


@pytest.mark.parametrize(("reason", "target"), UNWRITABLE.items(), ids=UNWRITABLE)
def test_an_unwritable_target_is_a_value_error(a, b, reason, target):
    def receive(ep, ticket):
        for call in (ep.recv, ep.irecv, lambda into: ep.fetch(ticket, into=into)):
            with pytest.raises(ValueError, match=rf'into\["x"\] .*{reason}'):
                call(into={"x": target()})
        assert_same(ep.recv(), {"x": counting(6)})

    a.run(lambda ep: ep.send({"x": counting(6)}, b.address))
    b.run(receive, a.run(lambda ep: ep.publish({"x": counting(6)})))


# torch


@each_way
@each_size
def test_autograd_sees_the_write(a, b, count, way):
    def into():
        weight = torch.nn.Parameter(torch.ones(count))
        remote.kept.loss = (weight * weight).sum()
        return weight

    def check(got):
        assert got is remote.kept.into
        assert got.requires_grad
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            remote.kept.loss.backward()

    deliver(a, b, lambda: counting(count), check, into=into, way=way)


def test_autograd_sees_no_write_after_a_mismatch(a, b):
    def receive(ep):
        target = torch.zeros(2)
        with pytest.raises(tx.Mismatch):
            ep.recv(into=target)
        assert_equal(target._version, 0)

    a.run(lambda ep: ep.send(counting(3), b.address))
    b.run(receive)


VIEWS = [lambda z: z, torch.conj, torch._neg_view, lambda z: z.conj()._neg_view()]


@each_way
@each_size
def test_lazy_views_on_either_side(a, b, count, way):
    def make():
        values = [view(complex_counting(count)) for view in VIEWS for _ in VIEWS]
        return [*values, counting(count), complex_counting(count).view(2, -1)]

    def into():
        def zeros(*shape):
            return torch.zeros(shape, dtype=torch.complex64)

        targets = [view(zeros(count)) for _ in VIEWS for view in VIEWS]
        return [*targets, zeros(count).conj().imag, zeros(count // 2, 2).mH]

    deliver(a, b, make, into=into, way=way)


@each_way
@each_size
def test_a_tied_source_fills_targets_with_different_signs(a, b, count, way):
    def into():
        return [view(torch.zeros(count, dtype=torch.complex64)) for view in VIEWS]

    deliver(a, b, lambda: [complex_counting(count).conj()] * len(VIEWS), into=into, way=way)


@each_way
@each_size
def test_a_tensor_and_its_own_conjugate_as_targets(a, b, count, way):
    def into():
        z = torch.zeros(count, dtype=torch.complex64)
        return [z.conj(), z]

    def make():
        return [complex_counting(count).conj_physical(), complex_counting(count)]

    deliver(a, b, make, into=into, way=way)
