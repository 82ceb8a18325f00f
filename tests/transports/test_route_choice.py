"""Which route two peers take, given the `backend=` setting of each."""

import pytest

import tensorxfer as tx
from tests.support import scripted_peers
from tests.support.messaging import await_stats, recv, route_between, send
from tests.support.scripted_peers import fails_on_both_sides, number_in, routes_taken
from tests.support.tensors import LARGE, SMALL, numbered

host = scripted_peers.host


@pytest.mark.parametrize(
    ("at_a", "at_b", "route"),
    [
        ("auto", "auto", "shm"),
        ("auto", "ucx", "ucx"),
        ("auto", "nixl", "nixl"),
        ("auto", "scripted,shm", "shm"),
        ("scripted,tcp", "tcp", "tcp"),
        ("plain,scripted", "scripted", "scripted"),
        ("scripted,shm", "shm,scripted", "scripted"),
    ],
)
def test_peers_take_a_route_that_both_allow(host, at_a, at_b, route):
    a, b = host().open(at_a), host().open(at_b)
    assert routes_taken(a, b) == routes_taken(b, a) == {route: LARGE}
    assert f"host memory: {route}" in a.ep.explain(b.address)
    assert f"host memory: {route}" in b.ep.explain(a.address)


@pytest.mark.parametrize("other", ["tcp", "auto", "plain"])
def test_a_named_backend_is_never_replaced_in_silence(host, other):
    a, b = host().open("scripted"), host().open(other)
    fails_on_both_sides(a, b, "scripted: this endpoint's backend setting rules it out")
    fails_on_both_sides(b, a, "scripted: the peer's backend setting rules it out")
    assert "host memory: no route" in a.ep.explain(b.address)
    send(a, b, 2)
    assert recv(b) == 2  # an inline tensor needs no backend


@pytest.mark.parametrize(
    ("owner", "holder", "route"),
    [("auto", "auto", "shm"), ("auto", "ucx,shm", "shm"), ("ucx", "auto", "ucx")],
)
def test_a_ticket_is_served_by_a_backend_only_if_its_owner_names_it(host, owner, holder, route):
    a, b = host().open(owner), host().open(holder)
    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE)))
    fetch = b.keep(lambda ep: ep.ifetch(ticket))
    assert number_in(b, fetch) == 1
    assert b.run(lambda _: fetch.routes) == {route: LARGE}


def test_a_ticket_cannot_make_its_owner_start_a_backend(host):
    a, b = host().open("auto"), host().open("ucx")
    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE)))
    with pytest.raises(tx.BackendUnavailable, match=r"ucx: at the peer, .*only over RDMA; name it"):
        b.ep.fetch(ticket)
    await_stats(a, arena_bytes=0)


@pytest.mark.parametrize(
    ("at_a", "at_b", "expected"),
    [
        ("auto", "auto", "shm"),
        ("auto", "tcp", "tcp"),
        ("tcp", "auto", "tcp"),
        ("auto", "shm", "shm"),
        (["tcp", "shm"], "auto", "tcp"),
        (("tcp", "shm"), "shm", "shm"),
        (["not-installed", "tcp"], "auto", "tcp"),
    ],
)
@pytest.mark.filterwarnings("ignore:The backend 'not-installed' is skipped")
def test_the_route_is_the_senders_first_choice_that_both_allow(at_a, at_b, expected):
    with tx.Endpoint(at_a) as a, tx.Endpoint(at_b) as b:
        assert route_between(a, b) == expected
        fetch = a.ifetch(b.publish(numbered(1)))
        fetch.wait()
        assert fetch.routes == {expected: SMALL}
        explanation = a.explain(b.address)
        assert f"host memory: {expected}" in explanation
        assert ("not shm" in explanation) == (expected == "tcp")


@pytest.mark.parametrize(("at_a", "at_b"), [("shm", "tcp"), ("tcp", "shm")])
def test_a_backend_that_is_asked_for_by_name_does_not_fall_back(at_a, at_b):
    with tx.Endpoint(at_a) as a, tx.Endpoint(at_b) as b:
        with pytest.raises(tx.BackendUnavailable, match=at_a):
            a.send("hello", b.address)
        with pytest.raises(tx.BackendUnavailable, match=at_a):
            a.fetch(b.publish("hello"))
        assert "no route" in a.explain(b.address)


def test_explain_agrees_with_the_way_that_the_bytes_took(a, b, route):
    explanation = b.ep.explain(a.address)
    send(a, b, 1, LARGE)
    direct = b.ep.stats()["direct_copy_bytes"] == LARGE
    assert ("one direct copy" in explanation) == direct
    if route.backend == "shm" and not route.direct_copy:
        assert "process_vm_readv" in explanation
        assert not direct
