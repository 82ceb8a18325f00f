"""What a codec or a wildcard adds to a transfer. The two cases of each take turns in one run."""

import pickle

import numpy as np
import pytest
import torch

import tensorxfer as tx
from benchmarks.libraries import connected_pair
from benchmarks.report import VALUES_AND_SERVERS, duration
from benchmarks.rounds import take_turns
from benchmarks.test_costs import ROUTES


def one_way(side, value, into=None):
    """A round in which the value crosses, and an empty reply comes back."""
    endpoint, peer = side.adapter.endpoint, side.adapter.peer

    def run_round():
        if side.sends:
            endpoint.send(value, peer)
            return endpoint.recv(peer)
        received = endpoint.recv(peer, into=into)
        endpoint.send(None, peer)
        return received

    return run_round


def add_ratio(results, title, setting, function, *args, against):
    with connected_pair("tensorxfer", setting) as pair:
        ours, base = pair.run(function, *args)[0]
    results.add_cost(
        f"{title}, {ROUTES[setting]}",
        f"{duration(ours)}, or {ours / base:.2f} times {against}",
        table=VALUES_AND_SERVERS,
    )


def jagged_times(side, count, width, in_place):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    offsets = torch.cat([torch.zeros(1, dtype=int), torch.randint(1, 512, [count]).cumsum(0)])
    values = torch.rand(offsets[-1], width)
    batch = torch.nested.nested_tensor_from_jagged(values, offsets)
    rounds = [one_way(side, one, one if in_place else None) for one in (batch, values)]
    if (received := rounds[0]()) is not None:
        assert torch.equal(received.values(), values)
        assert torch.equal(received.offsets(), offsets)
    return take_turns(side, *rounds)


@pytest.mark.parametrize(
    ("count", "width", "in_place"),
    [(1000, 2, False), (10_000, 2, False), (1000, 64, False), (1000, 64, True)],
)
def test_jagged(results, count, width, in_place):
    title = f"{count:,} jagged sequences, {4 * width} B a token{' with `into=`' * in_place}"
    arguments = jagged_times, count, width, in_place
    add_ratio(results, title, "same_host", *arguments, against="their flat values")


def string_times(side, count, length):
    random = np.random.default_rng(0)
    strings = np.array([random.bytes(n).hex() for n in random.integers(1, length, count)], object)
    ours = one_way(side, strings)
    assert side.sends == ((received := ours()) is None)
    assert side.sends or np.array_equal(received, strings)

    def pickled():
        return side.sends and pickle.loads(pickle.dumps(strings, pickle.HIGHEST_PROTOCOL))

    return take_turns(side, ours, pickled)


@pytest.mark.parametrize(
    ("count", "length"), [(10_000, 10), (10_000, 50), (10_000, 1000), (100_000, 50)]
)
def test_strings(results, count, length):
    title = f"{count:,} strings of about {length:,} characters in an object array"
    arguments = string_times, count, length
    add_ratio(results, title, "same_host", *arguments, against="pickling and unpickling them")


def request_times(side, tag, in_place):
    endpoint, peer = side.adapter.endpoint, side.adapter.peer
    value, into = torch.ones(20), torch.zeros(20) if in_place else None

    def request():
        endpoint.send(value, peer)
        endpoint.recv(peer, into=into)

    def serve_by_recv():
        endpoint.send(endpoint.recv(into=into), peer)

    def serve_by_recv_from():
        received, client, its_tag = endpoint.recv_from(tag=tag, into=into)
        endpoint.send(received, client, tag=its_tag)

    rounds = (request, request) if side.sends else (serve_by_recv_from, serve_by_recv)
    return take_turns(side, *rounds, repeat=1000)


@pytest.mark.parametrize("setting", ["same_host", "tcp"])
@pytest.mark.parametrize(("tag", "in_place"), [(0, False), (0, True), (tx.ANY_TAG, True)])
def test_recv_from(results, setting, tag, in_place):
    options = "tag=ANY_TAG, " * (tag is tx.ANY_TAG) + "into=" * in_place
    title = f"80 B and a reply through `recv_from({options})`"
    add_ratio(results, title, setting, request_times, tag, in_place, against="through `recv`")
