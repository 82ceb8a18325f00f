"""describe, and fetching a part."""

from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import tensorxfer as tx
from tests.support import remote, stepping


def weights():
    wte = np.arange(2000 * 300, dtype=np.float32).reshape(2000, 300)
    blocks = [{"w": wte[:400].T + number, "b": np.full(7, number)} for number in range(3)]
    return OrderedDict(wte=wte, head=wte, blocks=blocks, step=3, name="gpt" * 30_000)


def bytes_received(ep):
    return sum(ep.stats()["bytes_received"].values())


@pytest.fixture(scope="module")
def ep():
    with tx.Endpoint() as ep:
        yield ep


@pytest.mark.parametrize("into", [False, True], ids=["new", "into"])
def test_only_the_selected_bytes_cross(a, b, into):
    select = {
        "wte": np.s_[:1000],
        "head": np.s_[::-3, 5:95],
        "blocks": {2: {"w": np.s_[..., 7], "b": ...}},
        "step": ...,
    }

    def part_of(whole):
        block = whole["blocks"][2]
        return {
            "wte": whole["wte"][:1000],
            "head": whole["head"][::-3, 5:95],
            "blocks": {2: {"w": block["w"][..., 7], "b": block["b"]}},
            "step": 3,
        }

    def fetch(ep):
        expected, targets = part_of(weights()), part_of(weights())
        targets["head"] = np.zeros((90, 667), np.float32).T
        for target in targets["wte"], *targets["blocks"][2].values():
            target[...] = -1
        got = ep.fetch(ticket, select=select, into=targets if into else None)
        np.testing.assert_equal(got, expected)
        assert (got["head"] is targets["head"]) == into
        return bytes_received(ep)

    ticket = a.run(lambda ep: ep.publish(weights()))
    assert b.run(fetch) == 4 * (1000 * 300 + 667 * 90 + 300) + 7 * 8


def test_describe_moves_no_tensor(a, b):
    ticket = a.run(lambda ep: ep.publish(weights() | {"name": "gpt"}))
    wte = tx.TensorInfo((2000, 300), "float32", "cpu")
    block = {
        "w": tx.TensorInfo((300, 400), "float32", "cpu"),
        "b": tx.TensorInfo((7,), "int64", "cpu"),
    }
    expected = {"wte": wte, "head": wte, "blocks": [block] * 3, "step": 3, "name": "gpt"}
    assert b.ep.describe(ticket) == expected
    assert b.run(bytes_received) == 0
    a.ep.release(ticket)
    with pytest.raises(tx.TicketExpired):
        b.ep.describe(ticket)


@settings(max_examples=150)
@given(st.data())
def test_any_basic_index_of_any_layout_is_numpys(ep, data):
    shape = data.draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6))
    whole = np.arange(np.prod(shape, dtype=int), dtype=np.int16).reshape(shape)
    whole = whole.transpose(data.draw(st.permutations(range(whole.ndim))))
    steps = [slice(None, None, data.draw(st.sampled_from([1, 1, 2, -1]))) for _ in shape]
    source = whole[(*steps, ...)]
    index = data.draw(basic_indices(source.shape, allow_newaxis=True))
    ticket = ep.publish(source)
    got = ep.fetch(ticket, select=index if index is not None else (None,))
    ep.release(ticket)
    np.testing.assert_array_equal(got, source[index], strict=True)


@pytest.mark.parametrize(
    "index",
    [np.s_[-(10**30) : 10**30], np.s_[:: 10**30], np.s_[:: -(10**30)], np.s_[9:2], np.int8(2)],
)
def test_slices_are_clamped_as_in_python(ep, index):
    source = np.arange(5)
    np.testing.assert_array_equal(
        ep.fetch(ep.publish(source), select=index), source[index], strict=True
    )


SEQUENCES = {
    "tensors": [np.full(2, number) for number in range(37_000)],
    "mixed": ({"a": [np.ones(2), 1]}, np.arange(3), [], "text", (np.zeros(1),), np.int8(5)),
}


@pytest.mark.parametrize("kind", SEQUENCES)
def test_entries_of_a_sequence_are_selected_by_position(ep, kind):
    entries = SEQUENCES[kind]
    ticket = ep.publish({"before": [1, 2], "entries": entries, "after": np.ones(1)})
    positions = [len(entries) - 1, 0, np.int64(4), True, 2]
    got = ep.fetch(ticket, select={"entries": dict.fromkeys(positions, ...)})["entries"]
    assert list(got) == positions
    np.testing.assert_equal(got, {position: entries[position] for position in positions})
    for absent in (len(entries), -1, 2**32, 2**64, -(2**63), "0", 1.0, None, (0,)):
        with pytest.raises(tx.Mismatch, match=f"is not in the value, .* of {len(entries)} there"):
            ep.fetch(ticket, select={"entries": {0: ..., absent: ...}})
    ep.release(ticket)


def test_what_is_taken_whole_keeps_its_type_and_its_ties(ep):
    ticket = ep.publish({"model": weights(), "optimizer": np.ones(9)})
    got = ep.ifetch(ticket, select={"model": ...}).wait()
    assert list(got) == ["model"]
    assert type(got["model"]) is OrderedDict
    np.testing.assert_equal(got["model"], weights())

    got = ep.fetch(ticket, select={"model": {"head": np.s_[:9], "wte": np.s_[:9]}})["model"]
    assert list(got) == ["head", "wte"]
    assert np.shares_memory(got["head"], got["wte"])
    assert ep.fetch(ticket, select={}) == {}


@stepping.on_routes("shm", "tcp", "ucx", "nixl")
def test_a_slice_follows_a_torch_view_with_its_signs(a, b):
    def publish(ep):
        import torch

        remote.kept.z = (torch.arange(60_000.0) * (1 + 1j)).reshape(200, 300)
        return ep.publish({"z": remote.kept.z.conj().T})

    ticket = a.run(publish)
    a.run(lambda _: remote.kept.z.untyped_storage().resize_(10**6) is None)  # it moves
    got = b.run(lambda ep: ep.fetch(ticket, select={"z": np.s_[100:, 3::2]})["z"].numpy())
    np.testing.assert_equal(got, (np.arange(60_000.0) * (1 - 1j)).reshape(200, 300).T[100:, 3::2])


def test_a_selection_of_a_hundred_thousand_entries(ep):
    rows = {f"experts.{number}.weight": row for number, row in enumerate(np.eye(100_000, 2))}
    got = ep.fetch(ep.publish(rows), select=dict.fromkeys(rows, np.s_[1:]))
    assert list(got) == list(rows)
    assert [number for number, row in enumerate(got.values()) if row.tolist() != [0]] == [1]


@pytest.mark.parametrize(
    ("select", "error", "text"),
    [
        ({"wpe": ...}, tx.Mismatch, 'select["wpe"] is not in the value'),
        (
            {"blocks": {3: ...}},
            tx.Mismatch,
            'select["blocks"][3] is not in the value, which has a list of 3',
        ),
        (
            {"blocks": [...]},
            tx.Mismatch,
            'select["blocks"] is a list of 1, but the value has a list of 3',
        ),
        (
            {"blocks": np.s_[:2]},
            tx.Mismatch,
            'select["blocks"] is an index, but the value has a list',
        ),
        ({"wte": {"a": ...}}, tx.Mismatch, "is a dict, but the value has float32[2000, 300]"),
        (
            {"wte": np.s_[:, 300]},
            tx.Mismatch,
            'select["wte"] has the index 300, but axis 1 has 300',
        ),
        (
            {"wte": np.s_[0, 0, 0]},
            tx.Mismatch,
            'select["wte"] indexes 3 axes, but the tensor has 2',
        ),
        ({"wte": (None,) * 63}, tx.Mismatch, "over 64 axes"),
        (
            {"wte": np.s_[::0]},
            ValueError,
            'select["wte"] is slice(None, None, 0), which has a step of 0',
        ),
        ({"wte": np.s_[..., ...]}, ValueError, "more than one ..."),
        ({"wte": [1, 2000]}, tx.Mismatch, 'select["wte"] has the index 2000, but axis 0 has 2000'),
        ({"blocks": [0, 2]}, tx.Mismatch, "or a dict of the entries to take"),
        ({"wte": [1, 0.5]}, TypeError, 'select["wte"] is [1, 0.5], which is no array of integers'),
        ({"wte": True}, TypeError, 'select["wte"] is True, which is no index'),
        ({"blocks": {0: {"w": np.s_[:0.5]}}}, TypeError, 'select["blocks"][0]["w"] is slice'),
        (["wte"], TypeError, "give a dict of keys"),
        ({object(): ...}, TypeError, "select has a key that is a object"),
    ],
)
def test_a_bad_selection_names_itself(ep, select, error, text):
    ticket = ep.publish(weights())
    with pytest.raises(error) as raised:
        ep.fetch(ticket, select=select)
    assert text in str(raised.value)
    assert ep.fetch(ticket, select={"step": ...}) == {"step": 3}


def test_into_is_checked_against_the_part(ep):
    with pytest.raises(
        tx.Mismatch, match=r"float32\[9, 300\], but the message has float32\[8, 300"
    ):
        ep.fetch(
            ep.publish(weights()), select={"wte": np.s_[:8]}, into={"wte": weights()["wte"][:9]}
        )
