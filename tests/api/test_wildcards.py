"""recv_from, ANY_TAG, and a list as the source."""

import asyncio
import pickle

import pytest

import tensorxfer as tx
from tests.conftest import on_links
from tests.support.messaging import await_stats, connect, isend, port_of, recv, secret_of, send
from tests.support.processes import eventually
from tests.support.tensors import LARGE, SMALL, marked, number_of, numbered, small_and_large

TAGS = [0, "0", -5, 2**80, "", "*", '"', "é\0"]


def await_queued(ep, count):
    assert eventually(lambda: ep.stats()["queued_messages"] == count)


@small_and_large
@pytest.mark.parametrize("in_place", [False, True], ids=["new", "into"])
def test_a_server_learns_who_asked_and_with_which_tag(a, b, size, in_place):
    def serve(ep):
        seen = []
        for _ in TAGS:
            message = ep.recv_from(tag=tx.ANY_TAG, into=marked(size) if in_place else None)
            assert (type(message), type(message.peer)) == (tx.Message, tx.Address)
            ep.send(message.value, message.peer, tag=message.tag)
            seen.append((message.peer, message.tag))
        return seen

    def ask(ep):
        for number, tag in enumerate(TAGS):
            ep.send(numbered(number, size), b.address, tag=tag)
            value, *rest = ep.recv_from(b.address, tag=tag)
            assert [number_of(value), *rest] == [number, b.address, tag]

    b.start(serve)
    a.run(ask)
    assert b.result() == [(a.address, tag) for tag in TAGS]


@pytest.mark.parametrize("budget", [0, 2**30])
def test_any_tag_keeps_the_order_of_a_sender_and_skips_the_library(a, peer, budget):
    b, count = peer(recv_budget=budget), 200

    def send_all(ep):
        own = [ep.isend("own", b.address, tag="tensorxfer.x") for _ in range(30)]
        sizes = [SMALL, LARGE // 16, SMALL]
        sends = [ep.isend(numbered(n, sizes[n % 3]), b.address, tag=n % 7) for n in range(count)]
        for one in sends + own:
            one.wait()

    def receive_all(ep):
        receives = [ep.irecv(tag=tx.ANY_TAG) for _ in range(count // 2)]
        receives += [ep.irecv(a.address, tag=tx.ANY_TAG) for _ in range(count // 2)]
        got = [(number_of(one.wait()), one.tag) for one in receives]
        with pytest.raises(tx.TransferTimeout, match="any tag"):
            ep.recv(tag=tx.ANY_TAG, timeout=0.01)
        return got, {ep.recv(tag="tensorxfer.x") for _ in range(30)}

    a.start(send_all)
    assert b.run(receive_all) == ([(n, n % 7) for n in range(count)], {"own"})
    a.result()


@on_links
def test_a_later_receive_does_not_take_what_an_earlier_one_for_any_tag_is_due(a, b):
    def post(ep):
        return [
            ep.irecv(tag=tx.ANY_TAG),
            ep.irecv([a.address, b.address], tag=tx.ANY_TAG),
            ep.irecv(),
        ]

    connect(a, b)
    receives = b.keep(post)
    b.pause()  # so that the small messages arrive while the large one is still moving
    for number, (size, tag) in enumerate([(4 * LARGE, 1), (SMALL, 0), (SMALL, 0)]):
        isend(a, b, number, size, tag=tag)
    b.resume()
    assert b.run(lambda _: [number_of(one.wait()) for one in receives]) == [0, 1, 2]


def test_a_dropped_receive_for_any_tag_puts_its_message_back_ahead_of_other_tags(endpoints):
    (ep,) = endpoints(1)
    first, second = ep.irecv(tag=tx.ANY_TAG), ep.irecv(tag=tx.ANY_TAG)
    assert (first.tag, first.peer) == (None, None)
    for tag in "ab":
        ep.send(tag, ep.address, tag=tag)
    assert eventually(lambda: not ep.pending())
    del first
    assert (second.wait(), second.tag) == ("a", "a")
    assert ep.recv_from(tag=tx.ANY_TAG) == ("b", ep.address, "b")


def test_wildcards_can_be_awaited(endpoints):
    async def receive():
        transfer = server.irecv([client.address, server.address], tag=tx.ANY_TAG)
        asyncio.get_running_loop().call_soon(lambda: client.send(1, server.address, tag="x"))
        return await transfer, transfer.peer, transfer.tag

    server, client = endpoints(2)
    assert asyncio.run(receive()) == (1, client.address, "x")


@pytest.mark.parametrize("tag", [0, tx.ANY_TAG])
def test_the_members_of_a_list_take_turns_and_others_are_left_alone(endpoints, tag):
    server, stranger, *workers = endpoints(5)
    for count, sender in enumerate([stranger, *workers], 1):
        for number in range(50):
            sender.send(number, server.address)
        await_queued(server, 50 * count)
    addresses = [worker.address for worker in workers]
    got = [server.recv_from(addresses, tag=tag)[:2] for _ in range(150)]
    assert got == [(number, address) for number in range(50) for address in addresses]
    with pytest.raises(tx.TransferTimeout, match="any of 3 peers"):
        server.recv(set(addresses), timeout=0)


@pytest.mark.parametrize("tag", [0, tx.ANY_TAG])
def test_a_list_names_a_dead_member_after_its_last_message(a, b, peer, tag):
    doomed = peer(fresh=True)
    send(doomed, b, 1, LARGE)
    send(doomed, b, 2)
    await_stats(b, queued_messages=2)
    doomed.kill()
    members = [a.address, str(doomed.address)]
    assert [recv(b, members, tag=tag) for _ in range(2)] == [1, 2]

    def receive(ep):
        with pytest.raises(tx.PeerLost) as caught:
            ep.recv(members, tag=tag)
        error = caught.value
        assert error.peer is members[1]
        return str(error) + repr(error), pickle.dumps(error)

    for _ in range(2):
        text, pickled = b.run(receive)
        assert secret_of(doomed.address) not in text + str(pickled)
        assert pickle.loads(pickled).peer in text
    send(a, b, 3)
    assert recv(b, members[:1]) == 3


def test_a_member_that_keeps_sending_does_not_hide_the_death_of_another(endpoints):
    server, busy, dead = endpoints(3)
    dead.close()

    def receive_one_that_is_waiting():
        busy.send(None, server.address)
        await_queued(server, 1)
        server.recv([busy.address, dead.address])

    with pytest.raises(tx.PeerLost) as caught:
        eventually(receive_one_that_is_waiting)
    assert caught.value.peer is dead.address


def test_members_may_be_named_by_host_and_port_and_a_stopped_one_delays_nobody(spawn, endpoints):
    stopped = spawn().open(token="shared")
    stopped.pause()
    server, worker = endpoints(2, token="shared")
    members = [f"localhost:{port_of(one.address)}" for one in (stopped, worker)]
    receive = server.irecv(members)
    worker.send("hello", server.address)
    assert (receive.wait(), receive.peer) == ("hello", worker.address)
    worker.close()
    with pytest.raises(tx.PeerLost) as caught:
        server.recv(members)
    assert caught.value.peer == members[1]


def test_a_lost_peer_is_named_for_every_kind_of_call(endpoints):
    ep, gone = endpoints(2)
    gone.close()
    for call in (ep.recv, ep.connect, lambda peer: ep.isend(1, peer).wait()):
        with pytest.raises(tx.PeerLost) as caught:
            call(gone.address)
        assert caught.value.peer is gone.address


def test_wrong_wildcards(endpoints):
    (ep,) = endpoints(1)
    with pytest.raises(TypeError, match="ANY_TAG is only for receives"):
        ep.send(1, ep.address, tag=tx.ANY_TAG)
    with pytest.raises(ValueError, match="empty list"):
        ep.recv([])
    with pytest.raises(TypeError, match="An address is a str, not a NoneType"):
        ep.recv([ep.address, None])
    with pytest.raises(ValueError, match="not an address"):
        ep.recv([ep.address, "nonsense"])
    assert ep.pending() == []
    assert pickle.loads(pickle.dumps(tx.ANY_TAG)) is tx.ANY_TAG
