"""No byte of a write lands once `release` has returned, whatever becomes of its writer."""

import contextlib
import gc
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorxfer as tx
from tests.conftest import ROUTES
from tests.support import messaging, remote, scripted_peers, stepping, tensors
from tests.support.backends import scripted
from tests.support.messaging import await_stats, finish_turn
from tests.support.processes import eventually
from tests.support.relay import Relay
from tests.support.stepping import SIZE
from tests.support.tensors import LARGE, MARK, SMALL, is_marked, marked, number_of, numbered

host = scripted_peers.host

# A link's three ways to move bytes, a backend that reads, and one that pushes.
on_each_kind_of_route = stepping.on_routes("shm", "shm-ring", "tcp", "ucx", "nixl", "ucx-pushed")


class SteppedWrite:
    """A write of tensor 1, after some turns. Turn 0 is the writer's, and turn 1 the owner's."""

    def __init__(self, owner, writer, turns, size=SIZE, tensors=tensors):
        self.owner, self.writer, self._tensors, self._size = owner, writer, tensors, size
        self.target = target = owner.keep(lambda _: tensors.marked(size))
        self.source = source = writer.keep(lambda _: tensors.numbered(1, size))
        self.ticket = ticket = owner.ep.publish(target, writable=True)
        writer.ep.write(ticket, source)
        stepping.await_connected(owner, writer)
        self.mark_target()
        owner.pause()
        self.writing = writer.keep(lambda ep: ep.iwrite(ticket, source))
        messaging.take_turns(writer, owner, turns)

    def mark_target(self):
        self.target.fill(MARK)
        assert self.target_is_marked()

    def target_is_marked(self):
        tensors, target = self._tensors, self.target
        return self.owner.run(lambda _: tensors.is_marked(target))

    def release(self):
        """Releases the ticket while the writer is stopped or dead, and reuses the target.

        A read that needs the writer cannot end until the writer runs again.
        """
        self.owner.resume()
        try:
            self.owner.ep.release(self.ticket, timeout=0.2)
        except tx.TransferTimeout:
            if self.writer.reusable:
                self.writer.resume()
            self.owner.ep.release(self.ticket)
        self.mark_target()

    def outcome(self):
        """Waits for the write, and returns the type of its error, if any."""
        try:
            return self.writing.wait()
        except tx.TransferError as error:
            return type(error)

    def assert_nothing_lands(self, writer):
        """A later write of the same size follows whatever is left of this one."""
        tensors, size = self._tensors, self._size
        other = self.owner.keep(lambda _: tensors.marked(size))
        ticket = self.owner.ep.publish(other, writable=True)
        writer.run(lambda ep: ep.write(ticket, tensors.numbered(2, size)))
        assert self.owner.run(lambda _: tensors.number_of(other)) == 2
        assert self.target_is_marked()


@stepping.on_routes(*ROUTES, "ucx-pushed")
@pytest.mark.parametrize("turns", range(5))
def test_nothing_lands_after_release_when_a_stopped_writer_continues(a, b, turns):
    write = SteppedWrite(a, b, turns)
    b.pause()
    write.release()
    b.resume()
    assert write.outcome() in (None, tx.TicketExpired)
    write.assert_nothing_lands(b)


@on_each_kind_of_route
@pytest.mark.parametrize("turns", range(4))
def test_nothing_lands_after_release_when_the_writer_has_cancelled(a, b, turns):
    write = SteppedWrite(a, b, turns)
    a.pause()
    b.resume()
    write.writing.cancel()
    b.pause()
    write.release()
    b.resume()
    assert write.outcome() in (None, tx.Cancelled, tx.TicketExpired)
    write.assert_nothing_lands(b)


@stepping.on_routes("shm", "shm-ring", "tcp", "ucx")
@pytest.mark.parametrize("turns", range(4))
def test_nothing_lands_after_release_when_the_writer_is_killed(a, b, peer, turns):
    write = SteppedWrite(a, b, turns)
    b.kill()
    write.release()
    await_stats(a, connections=0, pending_transfers=0)
    write.assert_nothing_lands(peer())


@on_each_kind_of_route
@pytest.mark.parametrize("turns", range(4))
def test_a_cancelled_write_does_not_land_on_the_next_one(a, b, turns):
    write = SteppedWrite(a, b, turns)
    ticket, target = write.ticket, write.target
    a.pause()
    b.resume()
    write.writing.cancel()
    small = b.keep(lambda ep: ep.iwrite(ticket, numbered(2), select=np.s_[-SMALL // 8 :]))
    a.resume()
    small.wait()
    assert write.outcome() in (None, tx.Cancelled)
    a.ep.release(ticket)
    assert a.run(lambda _: number_of(target[-SMALL // 8 :])) == 2


@stepping.on_routes("shm", "shm-ring", "tcp")
@pytest.mark.parametrize("turns", range(3))
def test_release_does_not_wait_for_a_stopped_writer_on_a_link(a, b, turns):
    write = SteppedWrite(a, b, turns)
    b.pause()
    a.resume()
    a.ep.release(write.ticket)


@stepping.on_routes("shm", "tcp")
def test_an_inline_write_that_arrives_after_release_has_expired(a, b):
    target = a.keep(lambda _: marked(SMALL))
    ticket = a.ep.publish(target, writable=True)
    b.ep.describe(ticket)
    a.ep.release(ticket)
    with pytest.raises(tx.TicketExpired):
        b.ep.write(ticket, numbered(1))
    assert a.run(lambda _: is_marked(target))


@stepping.on_routes("shm", "tcp", "ucx")
@pytest.mark.parametrize("turns", range(3))
def test_nothing_lands_after_the_owner_has_closed(a, b, turns):
    write = SteppedWrite(a, b, turns)
    a.resume()
    b.resume()
    a.ep.close()
    write.mark_target()
    assert write.outcome() in (None, tx.PeerLost)
    finish_turn(b)
    assert write.target_is_marked()


@stepping.on_routes("shm", "tcp")
@pytest.mark.parametrize("size", [SMALL, SIZE], ids=["small", "large"])
def test_a_write_to_an_owner_that_dies_fails(a, b, size):
    write = SteppedWrite(a, b, 0, size)
    a.kill()
    assert write.outcome() is tx.PeerLost
    await_stats(b, pending_transfers=0)


@stepping.on_routes("shm", "tcp")
@pytest.mark.parametrize("size", [SMALL, SIZE], ids=["small", "large"])
def test_close_raises_for_a_write_that_it_cannot_deliver(a, b, size):
    write = SteppedWrite(a, b, 0, size)
    with pytest.raises(tx.TransferTimeout):
        b.ep.close(timeout=0)
    assert write.outcome() is not None


@stepping.on_routes("shm-ring", "tcp")
def test_a_stopped_writer_holds_up_no_other_writer(a, b, peer):
    write = SteppedWrite(a, b, 1)
    ticket = write.ticket
    peer().run(lambda ep: ep.write(ticket, numbered(2), select=np.s_[-SMALL // 8 :]))
    b.resume()
    assert write.outcome() is None


def test_a_write_on_a_lost_link_does_not_land_on_a_later_one(endpoints):
    """The writer sees its link end while the first write is still on its way to the owner."""
    owner, writer = endpoints(2, backend="tcp")
    delayed, go_on = threading.Event(), threading.Event()

    def delay_once(chunk):
        if not delayed.is_set():
            delayed.set()
            go_on.wait(30)
        return chunk

    target = marked(SMALL)
    with Relay(owner.address) as relay:
        ticket = relay.reroute(owner.publish(target, writable=True))
        writer.write(ticket, numbered(0))
        relay.tamper = lambda chunk: delay_once(chunk) if numbered(1).tobytes() in chunk else chunk
        first = writer.iwrite(ticket, numbered(1))
        assert delayed.wait(30)
        relay.flows[0]._source.shutdown(socket.SHUT_RDWR)  # only the writer's side
        with pytest.raises(tx.PeerLost):
            first.wait()
        writer.write(ticket, numbered(2))
        go_on.set()
        assert eventually(lambda: owner.stats()["connections"] == 1)
    assert number_of(target) == 2


# A backend whose reads cannot be stopped


class HeldWrite:
    """A write of tensor 1, whose read the owner's backend has started and not completed."""

    def __init__(self, host):
        self.owner = owner = host().open("scripted", timeout=30)
        self.writer = writer = host().open("scripted", timeout=30)
        self.target = target = owner.keep(lambda _: marked(LARGE))
        self.source = source = writer.keep(lambda _: numbered(1, LARGE))
        self.ticket = ticket = owner.ep.publish(target, writable=True)
        writer.ep.write(ticket, source)
        target.fill(MARK)
        owner.controls.hold()
        self.writing = writer.keep(lambda ep: ep.iwrite(ticket, source))
        owner.controls.await_read()


@pytest.fixture
def held(host):
    write = HeldWrite(host)
    yield write
    write.writer.resume()
    write.owner.controls.complete_all()
    assert eventually(write.writing.done)  # or else the writer's close may raise its error


@pytest.mark.parametrize("writer", ["waits", "cancels", "is stopped", "closes"])
def test_release_times_out_until_a_late_read_has_ended(held, writer):
    owner, ticket = held.owner, held.ticket
    if writer == "cancels":
        held.writing.cancel()
    elif writer == "is stopped":
        held.writer.pause()
    elif writer == "closes":
        held.writer.run(messaging.close_now)
    for timeout in 0, 0.05:
        with pytest.raises(tx.TransferTimeout, match="release again"):
            owner.ep.release(ticket, timeout=timeout)
    owner.controls.complete()
    owner.ep.release(ticket)
    assert not owner.run(lambda _: scripted.controls.in_flight)
    held.writer.resume()
    errors = {"cancels": tx.Cancelled, "closes": tx.Closed}
    with pytest.raises(errors.get(writer, tx.TicketExpired)):
        held.writing.wait()
    assert owner.ep.stats()["writes_served"] == 1


@pytest.mark.parametrize("call", ["release", "close"])
def test_after_a_timeout_another_release_or_close_waits_for_the_read(held, call):
    ticket = held.ticket

    def wait_again(ep):
        with pytest.raises(tx.TransferTimeout):
            ep.release(ticket, timeout=0)
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(ep.close if call == "close" else lambda: ep.release(ticket))
            for _ in range(2):
                scripted.controls.await_read()
            returned_early = waiting.done()
            scripted.controls.complete()
        assert not returned_early
        waiting.result()

    held.owner.run(wait_again)


def test_no_call_says_that_the_pages_are_safe_after_close_has_timed_out(held):
    owner = held.owner
    with pytest.raises(tx.TransferTimeout, match="still writing"):
        owner.ep.close(timeout=0)
    with pytest.raises((tx.TransferTimeout, tx.Closed)):
        owner.ep.release(held.ticket, timeout=0)
    with pytest.raises(tx.TransferTimeout):
        owner.ep.close(timeout=0)


def test_a_released_ticket_takes_no_new_write_while_a_late_read_goes_on(held):
    owner, writer, ticket, target = held.owner, held.writer, held.ticket, held.target
    queued = writer.keep(lambda ep: ep.iwrite(ticket, numbered(2), select=np.s_[: SMALL // 8]))
    writer.ep.describe(ticket)
    with pytest.raises(tx.TransferTimeout):
        owner.ep.release(ticket, timeout=0)
    with pytest.raises(tx.TicketExpired):
        queued.wait()
    with pytest.raises(tx.TicketExpired):
        writer.ep.write(ticket, numbered(3), select=np.s_[: SMALL // 8])
    assert owner.run(lambda _: is_marked(target))


def test_a_late_read_holds_up_no_other_ticket(held):
    owner, writer = held.owner, held.writer
    other = owner.keep(lambda _: marked(SMALL))
    ticket = owner.ep.publish(other, writable=True)
    writer.ep.write(ticket, numbered(2))
    owner.ep.release(ticket, timeout=0)
    assert owner.run(lambda _: number_of(other)) == 2
    assert not held.writing.done()


@pytest.mark.parametrize("next_writer", ["the same", "another"])
def test_a_write_waits_for_the_late_read_of_a_cancelled_one(held, host, next_writer):
    owner, ticket, target = held.owner, held.ticket, held.target
    held.writing.cancel()
    with pytest.raises(tx.Cancelled):
        held.writing.wait()
    held.writer.ep.describe(ticket)
    writer = held.writer if next_writer == "the same" else host().open("scripted", timeout=30)
    writer.ep.describe(ticket)
    second = writer.keep(lambda ep: ep.iwrite(ticket, numbered(2), select=np.s_[: SMALL // 8]))
    writer.ep.describe(ticket)
    owner.controls.await_read()
    assert not second.done()
    owner.controls.complete()
    second.wait()
    assert owner.run(lambda _: number_of(target[: SMALL // 8])) == 2


def test_a_target_outlives_a_release_that_times_out(host):
    def publish(ep):
        target = marked(LARGE)
        remote.kept.target = weakref.ref(target)
        return ep.publish(target, writable=True)

    def release(ep):
        scripted.controls.await_read()
        with contextlib.suppress(tx.TransferTimeout):
            ep.release(ticket, timeout=0)
        gc.collect()
        scripted.controls.await_read()
        assert remote.kept.target() is not None
        scripted.controls.complete()
        ep.release(ticket)
        assert eventually(lambda: remote.kept.target() is None)

    owner, writer = (host().open("scripted", timeout=30) for _ in range(2))
    ticket = owner.run(publish)
    writer.run(lambda ep: ep.write(ticket, numbered(1, LARGE)))
    owner.controls.hold()
    writing = writer.keep(lambda ep: ep.iwrite(ticket, numbered(2, LARGE)))
    owner.run(release)
    with pytest.raises(tx.TicketExpired):
        writing.wait()
