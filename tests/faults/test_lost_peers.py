"""Peers that die, restart or are cut off."""

import pytest

import tensorxfer as tx
from tests.support import sandbox
from tests.support.messaging import await_stats, connect, finish_turn, isend, port_of, recv, send
from tests.support.processes import eventually
from tests.support.relay import Relay
from tests.support.tensors import HUGE, LARGE, SMALL, MiB, marked, number_of, numbered

either_ending = pytest.mark.parametrize("ending", ["killed", "closed"])


def end(process, ending):
    process.kill() if ending == "killed" else process.ep.close()


@either_ending
def test_complete_messages_outlast_their_sender(peer, b, ending):
    a = peer(fresh=ending == "killed")
    send(a, b, 0, LARGE)
    b.pause()  # so that it learns of the messages and of the sender's end together
    a.run(lambda ep: [ep.send(numbered(n), b.address) for n in range(1, 301)])
    end(a, ending)
    b.resume()
    with pytest.raises(tx.PeerLost):
        b.ep.recv(a.address, tag="other")
    assert b.run(lambda ep: [number_of(ep.recv(a.address)) for _ in range(301)]) == [*range(301)]
    with pytest.raises(tx.PeerLost):
        b.ep.recv(a.address)


@either_ending
def test_a_lost_peer_fails_the_transfers_that_name_it_and_no_others(a, peer, ending):
    b, c = peer(fresh=ending == "killed", recv_budget=0), peer()
    ticket = b.ep.publish("value")
    connect(a, b)
    failing = [isend(a, b, 1, LARGE), a.keep(lambda ep: ep.irecv(b.address))]
    from_anyone = a.keep(lambda ep: ep.irecv())
    end(b, ending)
    for transfer in failing:
        with pytest.raises(tx.PeerLost, match=str(port_of(b.address))):
            transfer.wait()
    for call in lambda: send(a, b, 2), lambda: a.ep.fetch(ticket):
        with pytest.raises(tx.PeerLost):
            call()
    send(c, a, 3)
    assert number_of(from_anyone.wait()) == 3


def test_a_receive_notices_the_end_of_a_peer_that_never_sent(a, b):
    receive = b.keep(lambda ep: ep.irecv(a.address))
    a.ep.close()
    with pytest.raises(tx.PeerLost):
        receive.wait()


@pytest.mark.parametrize("matched", [False, True], ids=["unmatched", "matched"])
def test_a_receive_from_anyone_fails_only_if_its_own_message_broke(peer, matched):
    a, b, c = peer(fresh=True), peer(recv_budget=MiB), peer()
    isend(a, b, 1, HUGE)
    await_stats(b, queued_messages=1)
    a.pause()
    if matched:
        receive = b.keep(lambda ep: ep.irecv(into=marked(HUGE)))
        finish_turn(b)
        assert not receive.done()
    a.kill()
    if matched:
        with pytest.raises(tx.PeerLost):
            b.run(lambda _: number_of(receive.wait()))
    await_stats(b, queued_messages=0, queued_bytes=0, pending_transfers=0)
    send(c, b, 2)
    assert recv(b) == 2


@pytest.mark.parametrize("kind", ["irecv", "ifetch"])
def test_bytes_that_their_owner_died_before_confirming_are_an_error(peer, kind):
    a, b = peer(fresh=True), peer(recv_budget=MiB)
    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE)))
    b.ep.fetch(ticket)
    isend(a, b, 1, LARGE)
    await_stats(b, queued_messages=1)
    a.pause()
    transfer = b.keep(lambda ep: ep.irecv() if kind == "irecv" else ep.ifetch(ticket))
    with pytest.raises(tx.TransferTimeout):
        transfer.wait(0.1)
    a.kill()
    with pytest.raises(tx.PeerLost):
        transfer.wait()


def test_a_restart_on_the_same_port_is_a_new_peer(peer, route):
    a, b = peer(token="shared"), peer(token="shared")
    old, port = b.address, port_of(b.address)
    stale = b.ep.publish("old")
    a.ep.send("first", f"127.0.0.1:{port}")
    b.open(route.backend, token="shared", port=port)
    b.ep.publish("new")
    await_stats(a, connections=0)
    assert b.address != old
    for call in (
        lambda: a.ep.send("undeliverable", old),
        lambda: a.ep.recv(old),
        lambda: a.ep.fetch(stale),
    ):
        with pytest.raises(tx.PeerLost):
            call()
    a.ep.send("second", f"127.0.0.1:{port}")
    assert b.ep.recv() == "second"


def test_a_cut_connection_is_made_again():
    with tx.Endpoint("tcp") as a, tx.Endpoint("tcp") as b, Relay(b.address) as relay:
        ticket = relay.reroute(b.publish(numbered(9, LARGE)))
        for n, size in enumerate([SMALL, LARGE, SMALL]):
            a.send(numbered(n, size), relay.address)
            assert number_of(b.recv(a.address)) == n
            assert number_of(a.fetch(ticket)) == 9
            relay.cut()
            assert eventually(lambda: a.stats()["connections"] == b.stats()["connections"] == 0)


def test_a_cut_in_mid_transfer_fails_both_sides_and_repeats_nothing():
    with tx.Endpoint("tcp") as a, tx.Endpoint("tcp") as b, Relay(b.address) as relay:

        def cut_after_a_while(chunk):
            if len(relay.seen) > MiB:
                relay.cut()
            return chunk

        relay.tamper = cut_after_a_while
        for transfer in b.irecv(), a.isend(numbered(1, LARGE), relay.address):
            with pytest.raises(tx.PeerLost):
                transfer.wait()
        relay.tamper = bytes
        a.send(numbered(2, LARGE), relay.address)
        assert number_of(b.recv()) == 2


def test_a_direct_copy_that_is_forbidden_after_connecting_falls_back(spawn):
    a, b = spawn().open("shm"), spawn(fresh=True).open("shm")
    ticket = a.run(lambda ep: ep.publish(numbered(9, LARGE)))
    send(a, b, 1, LARGE)
    b.ep.fetch(ticket)
    b.run(lambda _: sandbox.forbid_direct_copy())
    send(a, b, 2, LARGE)
    assert [recv(b), recv(b), number_of(b.ep.fetch(ticket))] == [1, 2, 9]
    assert "process_vm_readv" in b.ep.explain(a.address)
