"""Flow control: the receive budget bounds memory, and a backlog blocks nothing else."""

import pytest

import tensorxfer as tx
from tests.support.messaging import await_stats, connect, isend, recv, send, succeeded
from tests.support.processes import await_idle, eventually
from tests.support.relay import Relay
from tests.support.tensors import HUGE, LARGE, SMALL, KiB, MiB, number_of, numbered, small_and_large


@pytest.mark.parametrize(("size", "count"), [(SMALL, 5000), (LARGE, 5), (HUGE, 1)])
def test_two_endpoints_that_both_send_before_they_receive_finish(a, b, size, count):
    def send_then_receive(ep, other):
        for n in range(count):
            ep.send(numbered(n, size), other)
        return [number_of(ep.recv()) for _ in range(count)]

    a.start(send_then_receive, b.address)
    b.start(send_then_receive, a.address)
    assert a.result() == b.result() == list(range(count))


def test_unmatched_offers_are_pulled_as_far_as_the_budget_goes(a, peer):
    b = peer(recv_budget=2 * LARGE + MiB)
    sends = [isend(a, b, n, LARGE) for n in range(4)]
    sends[1].wait()
    with pytest.raises(tx.TransferTimeout):
        sends[2].wait(0.2)
    assert b.ep.stats()["queued_bytes"] <= 2 * LARGE + MiB
    assert recv(b) == 0
    sends[2].wait()
    assert [recv(b) for _ in range(3)] == [1, 2, 3]
    await_stats(b, queued_bytes=0)


@pytest.mark.parametrize("count", [2, 100])
def test_an_offer_that_fits_the_budget_is_pulled_past_those_that_do_not(a, peer, count):
    b = peer(recv_budget=2 * LARGE)
    big = a.keep(lambda _: numbered(0, LARGE))
    a.keep(lambda ep: [ep.isend(big, b.address, tag="big") for _ in range(count)])
    await_stats(b, pulled_early_bytes=LARGE, queued_messages=count)
    send(a, b, 1, 2 * MiB, timeout=10)
    assert recv(b) == 1


def test_a_value_of_many_small_tensors_is_held_to_the_budget_too(a, peer):
    b = peer(recv_budget=MiB)
    a.keep(lambda ep: ep.isend([numbered(n, 60 * KiB) for n in range(1000)], b.address))
    await_stats(b, queued_messages=1)
    assert b.ep.stats()["queued_bytes"] < 16 * MiB
    assert b.run(lambda ep: list(map(number_of, ep.recv()))) == list(range(1000))


@small_and_large
def test_a_posted_receive_bypasses_the_budget(a, peer, size):
    b = peer(recv_budget=0)
    a.start(lambda ep: [ep.send(numbered(n, size), b.address) for n in range(50)])
    assert b.run(lambda ep: [number_of(ep.recv()) for _ in range(50)]) == list(range(50))
    a.result()


@pytest.mark.parametrize("size", [SMALL, 32 * KiB, 256 * KiB])
def test_a_slow_receiver_slows_its_sender_and_loses_nothing(a, peer, size):
    budget = MiB
    b = peer(recv_budget=budget)
    connect(a, b)

    count = 2 * budget // max(size, KiB)  # a queued message costs at least a KiB
    sends = a.keep(lambda ep: [ep.isend(numbered(n, size), b.address) for n in range(count)])
    assert eventually(lambda: b.ep.stats()["queued_bytes"] > budget - size)
    with pytest.raises(tx.TransferTimeout):
        send(a, b, count + 1, size, timeout=0.05)
    await_idle(a, b)
    assert not a.run(lambda _: sends[-1].done())
    assert b.ep.stats()["queued_bytes"] < 2 * budget
    isend(a, b, count)
    numbers = b.run(lambda ep: [number_of(ep.recv()) for _ in range(count + 1)])
    assert numbers == list(range(count + 1))


@small_and_large
@pytest.mark.parametrize("backlog_size", [32 * KiB, 128 * KiB], ids=["inline", "offered"])
def test_a_backlog_on_one_tag_does_not_block_another(a, peer, size, backlog_size):
    b = peer(recv_budget=256 * KiB)
    backlog = a.keep(
        lambda ep: [ep.isend(numbered(n, backlog_size), b.address, tag="x") for n in range(400)]
    )
    assert eventually(lambda: b.ep.stats()["queued_bytes"] > 256 * KiB)
    for n in range(3):
        isend(a, b, n, size)
    assert [recv(b), recv(b, a.address), recv(b)] == [0, 1, 2]
    assert not a.run(lambda _: backlog[-1].done())
    assert b.run(lambda ep: [number_of(ep.recv(tag="x")) for _ in range(400)]) == list(range(400))


def test_a_backlog_blocks_neither_another_sender_nor_a_fetch_nor_a_cancel(a, peer):
    b, c = peer(recv_budget=0), peer()
    last = a.keep(lambda ep: [ep.isend(n, b.address, tag="x") for n in range(1000)][-1])
    assert eventually(lambda: b.ep.stats()["queued_messages"] > 0)
    isend(c, b, 1, LARGE)
    assert recv(b) == 1
    assert b.ep.fetch(a.ep.publish("published")) == "published"
    last.cancel()
    assert not succeeded(last)


@pytest.mark.parametrize("budget", [0, 64 * KiB, 2**30])
def test_the_frames_for_waiting_receives_grow_only_with_their_number(budget):
    count = 5000
    with (
        tx.Endpoint("tcp") as sender,
        tx.Endpoint("tcp", recv_budget=budget) as receiver,
        Relay(sender.address) as relay,
    ):
        receiver.send(None, relay.address)  # both directions then pass through the relay
        sender.recv()
        receives = [receiver.irecv(tag=tag) for tag in range(count)]
        for _ in range(count):
            sender.isend(None, receiver.address, tag="backlog")
        for _ in range(count // 2):
            receiver.recv(tag="backlog")
        for tag in reversed(range(count)):
            sender.isend(tag, receiver.address, tag=tag)
        assert [receive.wait() for receive in receives] == list(range(count))
        for _ in range(count // 2):
            receiver.recv(tag="backlog")
        assert 2 * count * 50 < len(relay.seen) < 2 * count * 150  # a message has about 70 bytes
