"""publish, fetch and release."""

import ctypes
import os
import pickle
import random
import time
import weakref

import numpy as np
import pytest

import tensorxfer as tx
from tests.conftest import ROUTES, on_links
from tests.support.messaging import await_stats, isend, recv, take_turns
from tests.support.processes import await_idle
from tests.support.stepping import SteppedTransfer
from tests.support.tensors import (
    HUGE,
    LARGE,
    MARK,
    SMALL,
    is_marked,
    marked,
    number_of,
    numbered,
    small_and_large,
)


def fetch(reader, ticket, **options):
    return reader.run(lambda ep: number_of(ep.fetch(ticket, **options)))


@small_and_large
@pytest.mark.parametrize(("copy", "expected"), [(False, [1, 2]), (True, [1, 1])])
def test_a_fetch_reads_the_memory_as_it_is_then_unless_it_was_copied(a, b, size, copy, expected):
    tensor = a.keep(lambda _: numbered(1, size))
    ticket = a.ep.publish(tensor, copy=copy)
    first = fetch(b, ticket)
    a.run(lambda _: np.copyto(tensor, numbered(2, size)))
    assert [first, fetch(b, ticket)] == expected


@small_and_large
def test_a_fetch_fills_into_and_a_mismatch_writes_nothing(a, b, size):
    ticket = a.run(lambda ep: ep.publish({"w": numbered(1, size), "step": 7}))

    def fetch_into(ep):
        wrong, right = marked(size + 8), marked(size)
        with pytest.raises(tx.Mismatch):
            ep.fetch(ticket, into={"w": wrong, "step": 0})
        result = ep.fetch(ticket, into={"w": right, "step": 0})
        return is_marked(wrong), result["w"] is right, number_of(right), result["step"]

    assert b.run(fetch_into) == (True, True, 1, 7)


def test_many_readers_fetch_many_tickets_at_once(a, peer):
    tickets = a.run(lambda ep: [ep.publish(numbered(n, [SMALL, LARGE][n % 2])) for n in range(4)])
    readers = [a, peer(), peer(), peer()]
    for reader in readers:
        reader.start(lambda ep: [number_of(f.wait()) for f in list(map(ep.ifetch, tickets * 5))])
    assert [reader.result() for reader in readers] == [[0, 1, 2, 3] * 5] * 4


@small_and_large
def test_an_owner_that_fetches_its_own_ticket_gets_a_copy(a, size):
    def fetch_own(ep):
        tensor = numbered(1, size)
        fetched = ep.fetch(ep.publish(tensor))
        tensor[:] = 0
        return number_of(fetched)

    assert a.run(fetch_own) == 1


@on_links  # a backend may need the GIL
def test_an_owner_that_holds_the_gil_still_serves(a, b, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    ticket = a.run(lambda ep: ep.publish([numbered(1), numbered(2, LARGE)]))

    def hold_the_gil(_):
        with open(fifo, "rb") as pipe:
            ctypes.PyDLL(None).read(pipe.fileno(), ctypes.create_string_buffer(1), 1)

    a.start(hold_the_gil)
    with open(fifo, "wb"):
        assert b.run(lambda ep: list(map(number_of, ep.fetch(ticket)))) == [1, 2]
    a.result()


@pytest.mark.parametrize("connected", [False, True], ids=["unconnected", "connected"])
def test_a_released_ticket_has_expired_and_the_others_have_not(a, b, connected):
    released, other = a.ep.publish(numbered(1)), a.ep.publish(numbered(2))
    if connected:
        assert fetch(b, released) == 1
    a.ep.release(released)
    a.ep.release(released)
    for reader in a, b:
        with pytest.raises(tx.TicketExpired):
            fetch(reader, released)
        assert fetch(reader, other) == 2


def test_only_the_owner_releases(a, b):
    ticket = a.ep.publish(numbered(1))
    with pytest.raises((ValueError, tx.Unauthorized), match="owner"):
        b.ep.release(ticket)
    assert fetch(b, ticket) == 1


@small_and_large
def test_a_publication_holds_its_tensor_until_release_though_the_ticket_is_dropped(a, b, size):
    def publish(ep):
        tensor = numbered(1, size)
        return str(ep.publish(tensor)), weakref.ref(tensor)

    published = a.keep(publish)
    text = a.run(lambda _: published[0])
    assert fetch(b, text) == 1
    a.ep.release(text)
    assert a.run(lambda _: published[1]() is None)


def test_a_snapshot_does_not_hold_the_original(a):
    def publish(ep):
        tensor = numbered(1, LARGE)
        ep.publish(tensor, copy=True)
        return weakref.ref(tensor)

    assert a.run(lambda ep: publish(ep)() is None)


@pytest.mark.parametrize("turns", [0, 1, 3, 5], ids=["asked", "offered", "pulled", "streaming"])
def test_a_fetch_that_is_overtaken_by_release_is_right_or_expired(a, b, route, turns):
    """The owner commits a direct copy in the third turn. Every other route needs more than five."""
    tensor = a.keep(lambda _: numbered(1, HUGE))
    ticket = a.ep.publish(tensor)
    assert fetch(b, a.run(lambda ep: ep.publish(numbered(0, LARGE)))) == 0
    a.pause()
    transfer = b.keep(lambda ep: ep.ifetch(ticket))
    take_turns(b, a, turns)
    b.pause()
    a.start(lambda ep: ep.release(ticket))
    a.resume()
    a.result()
    tensor.fill(MARK)
    b.resume()
    committed = route == ROUTES["shm"] and turns >= 3
    assert b.run(lambda _: number_unless_expired(transfer)) == (1 if committed else None)


def number_unless_expired(transfer):
    try:
        return number_of(transfer.wait())
    except tx.TicketExpired:
        return None


def test_releasing_and_overwriting_at_random_never_tears_a_fetch(a, b):
    """Chance may give only one outcome, so the last two rounds force one each."""

    def publish_versions(ep):
        rng, tensor = random.Random(3), marked(LARGE)
        for n in range(100):
            tensor[:] = numbered(n, LARGE)
            ticket = ep.publish(tensor)
            ep.send(str(ticket), b.address)
            fetched = ep.irecv()
            time.sleep(rng.random() * 0.004) if n < 99 else fetched.wait()
            ep.release(ticket)
            tensor[:] = 0
            fetched.wait()

    def fetch_versions(ep):
        for n in range(100):
            number = number_unless_expired(ep.ifetch(ep.recv()))
            assert number in (n, None)
            ep.send("next", a.address)
        return number

    a.start(publish_versions)
    assert b.run(fetch_versions) == 99
    a.result()
    SteppedTransfer(a, b, "fetch").assert_release_overtakes()


def test_a_fetch_from_a_stopped_owner_times_out_and_can_be_repeated(a, b):
    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE)))
    for _ in "dialling", "connected":
        a.pause()
        with pytest.raises(tx.TransferTimeout):
            fetch(b, ticket, timeout=0.05)
        a.resume()
        assert fetch(b, ticket) == 1


def test_a_ticket_ends_with_its_owner(a, b):
    ticket = a.ep.publish(numbered(1))
    assert fetch(b, ticket) == 1
    a.ep.close()
    await_stats(b, connections=0)
    with pytest.raises(tx.PeerLost):
        fetch(b, ticket)


def test_an_owner_that_closes_in_mid_fetch_is_lost(a, b):
    stepped = SteppedTransfer(a, b, "fetch")
    stepped.reach("offered")
    a.ep.close()
    b.resume()
    with pytest.raises(tx.PeerLost, match="closed its endpoint"):
        stepped.assert_arrives()


def test_a_fetch_from_an_owner_that_is_closing_is_lost(a, b, peer):
    ticket, idle = a.ep.publish(numbered(1)), peer(recv_budget=0)
    assert fetch(b, ticket) == 1
    isend(a, idle, 2, LARGE)
    await_stats(idle, queued_messages=1)
    a.start(lambda ep: ep.close())
    await_idle(a)
    with pytest.raises(tx.PeerLost, match="closed its endpoint"):
        fetch(b, ticket)
    assert recv(idle) == 2
    a.result()


def test_a_release_in_mid_fetch_says_that_the_target_is_partly_written(a, b):
    stepped = SteppedTransfer(a, b, "fetch")
    stepped.reach("offered")
    a.ep.release(stepped.ticket)
    b.resume()
    with pytest.raises(tx.TicketExpired, match="a mixture of old and new bytes"):
        stepped.assert_arrives()


def test_a_ticket_survives_pickling_and_printing():
    with tx.Endpoint() as ep:
        ticket = ep.publish("value")
        copies = [pickle.loads(pickle.dumps(ticket)), tx.Ticket.parse(f"{ticket}\n")]
        assert {ticket, *copies} == {ticket}
        assert [ep.fetch(copy) for copy in copies] == ["value", "value"]
        assert ticket != ep.publish("value")


def test_a_ticket_that_is_cut_short_or_of_another_version_does_not_parse():
    with tx.Endpoint() as ep:
        text = str(ep.publish("value"))
    for damaged in [text + "0", *(text[:length] for length in range(len(text)))]:
        with pytest.raises(ValueError, match="not a ticket"):
            tx.Ticket.parse(damaged)
    with pytest.raises(ValueError, match="version"):
        tx.Ticket.parse(text.replace("tx1:", "tx2:"))
