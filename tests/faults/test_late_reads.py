"""The guarantees hold when a backend's read cannot be cancelled, and completes late."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import tensorxfer as tx
from tests.support import remote, scripted_peers
from tests.support.backends import scripted
from tests.support.messaging import close_now, isend, recv
from tests.support.processes import eventually
from tests.support.scripted_peers import flush, number_in, publish, routes_taken
from tests.support.tensors import LARGE, MARK, SMALL, is_marked, marked, number_of, numbered

host, a, b = scripted_peers.host, scripted_peers.a, scripted_peers.b


@pytest.mark.parametrize("call", ["recv", "fetch"])
def test_a_timeout_gives_the_live_transfer(a, b, call):
    ticket = publish(a, b, 1)[1]
    b.controls.hold()
    isend(a, b, 1, LARGE)
    flush(a, b)

    def time_out(ep):
        into, args = marked(LARGE), [ticket] if call == "fetch" else []
        while True:  # on a busy machine, the time may be up before the read has started
            with pytest.raises(tx.TransferTimeout) as caught:
                getattr(ep, call)(*args, into=into, timeout=0.1)
            transfer = caught.value.transfer
            assert eventually(lambda t=transfer: scripted.controls.in_flight or not t or t.done())
            if scripted.controls.in_flight:
                break
        scripted.controls.await_read()
        assert not transfer.done()
        assert is_marked(into)

        scripted.controls.complete()
        with pytest.raises(tx.TransferTimeout):
            transfer.wait()
        assert transfer.done()
        scripted.controls.complete_all()

    b.run(time_out)
    assert recv(b) == 1


@pytest.mark.parametrize("step", [1, 2], ids=["in place", "staged"])
def test_a_cancelled_receive_is_done_after_its_last_write_and_loses_no_message(a, b, step):
    b.controls.hold()
    into = b.keep(lambda _: marked(step * LARGE)[::step])
    receive = b.keep(lambda ep: ep.irecv(into=into))
    sending = isend(a, b, 1, LARGE)
    b.controls.await_read()
    receive.cancel()
    b.controls.await_read()
    assert not receive.done()

    b.controls.complete()
    with pytest.raises(tx.Cancelled):
        receive.wait()
    into.fill(MARK)
    assert not sending.done()
    b.controls.complete_all()
    assert recv(b) == 1
    sending.wait()
    assert b.run(lambda _: is_marked(into))


def test_a_receive_outlasts_the_read_of_a_withdrawn_message(a, b):
    b.controls.hold()
    receive = b.keep(lambda ep: ep.irecv(into=marked(LARGE)))
    source = a.keep(lambda _: numbered(1, LARGE))
    sending = a.keep(lambda ep: ep.isend(source, b.address))
    b.controls.await_read()
    sending.cancel()
    with pytest.raises(tx.Cancelled):
        sending.wait()
    source.fill(MARK)

    # If this message were read before the first read completes, that read would overwrite it.
    reads = b.controls.count("read")
    isend(a, b, 2, LARGE)
    flush(a, b)
    b.controls.await_read()
    assert b.controls.count("read") == reads
    assert is_marked(np.frombuffer(b.controls.complete(), np.int64))
    b.controls.await_read()
    assert not receive.done()
    b.controls.complete()
    assert number_in(b, receive) == 2


def test_a_target_is_not_filled_while_a_cancelled_receive_may_still_write_to_it(a, b):
    async def give_up(receive):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(receive, 0)

    target = b.keep(lambda _: marked(LARGE))
    first = b.keep(lambda ep: ep.irecv(into=target))
    b.controls.hold()
    isend(a, b, 1, LARGE)
    b.controls.await_read()
    b.run(lambda _: asyncio.run(give_up(first)))
    second = b.keep(lambda ep: ep.irecv(into=target[:10], tag="small"))
    a.ep.send(numbered(2), b.address, tag="small")
    flush(a, b)
    assert not second.done()
    b.controls.complete()
    assert number_in(b, second) == 2


@pytest.mark.parametrize("ending", ["release", "close"])
def test_a_publication_that_ends_under_a_read_is_not_received(a, b, ending):
    source, ticket = publish(a, b, 1)
    b.controls.hold()
    fetch = b.keep(lambda ep: ep.ifetch(ticket))
    b.controls.await_read()
    a.ep.release(ticket) if ending == "release" else a.run(close_now)
    source.fill(MARK)
    b.controls.await_read()
    assert not fetch.done()
    assert is_marked(np.frombuffer(b.controls.complete(), np.int64))
    with pytest.raises(tx.TicketExpired if ending == "release" else tx.PeerLost):
        fetch.wait()


def test_a_send_whose_endpoint_closes_under_a_read_is_not_received(a, b):
    b.controls.hold()
    receive = b.keep(lambda ep: ep.irecv(a.address))
    source = a.keep(lambda _: numbered(1, LARGE))
    sending = a.keep(lambda ep: ep.isend(source, b.address))
    b.controls.await_read()
    with pytest.raises(tx.TransferTimeout):
        a.ep.close(timeout=0)
    assert sending.done()
    source.fill(MARK)
    b.controls.await_read()
    assert not receive.done()
    assert is_marked(np.frombuffer(b.controls.complete(), np.int64))
    with pytest.raises(tx.PeerLost):
        receive.wait()


@pytest.mark.parametrize("ending", ["cancel", "release"])
def test_leased_memory_outlives_every_reference_to_it(a, b, ending):
    def offer(ep):
        tensor = numbered(1, LARGE)
        remote.kept.tensor, remote.kept.address = weakref.ref(tensor), tensor.ctypes.data
        if ending == "release":
            return ep.publish(tensor)
        remote.kept.sending = ep.isend(tensor, b.address)
        return None

    def withdraw(ep):
        if ending == "release":
            ep.release(ticket)
        else:
            remote.kept.sending.cancel()
            assert eventually(remote.kept.sending.done)
            del remote.kept.sending
        gc.collect()

    def is_held(_):
        return remote.kept.tensor() is not None, remote.kept.address in scripted.controls.registered

    publish(a, b, 0)
    b.controls.hold()
    ticket = a.run(offer)
    b.keep(lambda ep: ep.ifetch(ticket) if ticket else ep.irecv())
    b.controls.await_read()
    a.run(withdraw)
    flush(b, a)
    assert a.run(is_held) == (True, True)
    assert number_of(np.frombuffer(b.controls.complete(), np.int64)) == 1
    assert eventually(lambda: a.run(is_held) == (False, False))


def test_a_target_outlives_every_reference_to_it(a, b):
    def abandon(ep):
        into = marked(LARGE)
        target, receive = weakref.ref(into), ep.irecv(into=into)
        scripted.controls.await_read()
        receive.cancel()
        del into, receive
        gc.collect()
        scripted.controls.await_read()
        assert target() is not None
        scripted.controls.complete()
        assert eventually(lambda: target() is None)

    b.controls.hold()
    isend(a, b, 1, LARGE)
    b.run(abandon)


def test_order_is_kept_through_cancels_on_both_sides(a, b):
    b.controls.hold()
    receives = [b.keep(lambda ep: ep.irecv(into=marked(LARGE)))]
    receives += [b.keep(lambda ep: ep.irecv()) for _ in range(4)]
    sizes = [LARGE, SMALL, LARGE, LARGE, SMALL, LARGE]
    sends = [isend(a, b, number, size) for number, size in enumerate(sizes)]
    flush(a, b)
    b.controls.await_read()
    assert not any(receive.done() for receive in receives)  # a small one may not overtake

    receives[0].cancel()
    sends[3].cancel()  # this one is still queued
    b.controls.complete()  # for the cancelled receive
    b.controls.complete()  # the same message, for the next receive
    assert [number_in(b, receive) for receive in receives[1:3]] == [0, 1]
    b.controls.await_read()
    sends[2].cancel()  # this one is being read
    assert eventually(sends[2].done)
    b.controls.complete_all()
    assert [number_in(b, receive) for receive in receives[3:]] == [4, 5]


def test_a_late_read_holds_up_no_other_tag(a, b):
    b.controls.hold()
    late = b.keep(lambda ep: ep.irecv(tag="late"))
    isend(a, b, 1, LARGE, tag="late")
    b.controls.await_read()
    b.controls.hold(False)
    assert routes_taken(a, b) == {"scripted": LARGE}
    assert not late.done()
    b.controls.complete()
    assert number_in(b, late) == 1


def test_closing_under_a_read_keeps_the_target_and_the_backend_until_it_completes(a, b):
    def close_under_a_read(ep):
        into = marked(LARGE)
        target, receive = weakref.ref(into), ep.irecv(into=into)
        del into
        scripted.controls.await_read()
        closing = threading.Thread(target=close_now, args=[ep])
        closing.start()
        assert eventually(lambda: scripted.controls.count("disconnect"))
        scripted.controls.await_read()
        assert not receive.done()
        assert target() is not None
        assert scripted.controls.count("close") == 0

        scripted.controls.complete()
        with pytest.raises(tx.Closed):
            receive.wait()
        assert eventually(lambda: scripted.controls.count("close") == 1)
        closing.join()

    b.controls.hold()
    sending = isend(a, b, 1, LARGE)
    b.run(close_under_a_read)
    with pytest.raises(tx.PeerLost):
        sending.wait()


def test_a_late_read_does_not_keep_close_past_its_deadline(a, b):
    def closes_within_four_seconds(ep):
        """Counts the seconds in short waits, so that a stall does not use them up."""
        with ThreadPoolExecutor() as threads:
            closing = threads.submit(close_now, ep)
            assert eventually(lambda: scripted.controls.count("disconnect"))
            if any(wait([closing], 0.05).done for _ in range(80)):
                return closing.result() is None
            scripted.controls.complete_all()
            return False

    b.controls.hold()
    receive = b.keep(lambda ep: ep.irecv())
    isend(a, b, 1, LARGE)
    b.controls.await_read()
    assert b.run(closes_within_four_seconds)  # with time left, it would wait five for the read
    assert not receive.done()


def test_closing_ends_no_blocked_receive_under_its_read(a, b):
    def close_under_a_receive(ep):
        with ThreadPoolExecutor(2) as threads:
            receive = threads.submit(ep.recv, into=marked(LARGE))
            scripted.controls.await_read()
            threads.submit(close_now, ep)
            assert eventually(lambda: scripted.controls.count("disconnect"))
            scripted.controls.await_read()
            error = receive.exception() if receive.done() else None
            assert not receive.done() or (error.transfer and not error.transfer.done())
            scripted.controls.complete()
        assert isinstance(receive.exception(), tx.Closed)

    b.controls.hold()
    isend(a, b, 1, LARGE)
    b.run(close_under_a_receive)
