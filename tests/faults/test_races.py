"""Timeouts, releases, closes and dropped references that race a transfer in flight.

The source is overwritten as soon as the call allows it, and the destination is filled with MARK
once the transfer is done. No torn value may be reported as received, and MARK must not be
overwritten. tests/api/test_transfers.py covers cancelling.

A delay lets both sides run at once, but the transfer may win that race. A SteppedTransfer fixes the
order.
"""

import contextlib
import gc
import time
from unittest import mock

import pytest

import tensorxfer as tx
from tests.support import remote, tensors
from tests.support.messaging import await_stats, close_now
from tests.support.processes import await_idle
from tests.support.stepping import SIZE, SteppedTransfer, exchange, on_every_route
from tests.support.tensors import MARK


class Races:
    """Tests that tests/gpu also runs, with GPU tensors."""

    tensors = tensors

    def delays(self, a, b):
        """Seconds from the start of a transfer, spread over the time that one takes."""
        tensors = self.tensors

        def timed_send(ep):
            source, began = tensors.numbered(0, SIZE), time.monotonic()
            ep.send(source, b.address)
            return time.monotonic() - began

        exchange(a, b, tensors)
        receive = b.keep(lambda ep: ep.irecv())
        whole = a.run(timed_send)
        b.run(lambda _: receive.wait() is None)
        return [whole * part for part in (0.05, 0.3, 0.7)]

    def test_a_send_times_out(self, a, b):
        tensors = self.tensors

        def send(ep, delay):
            source = tensors.numbered(1, SIZE)
            delivered = succeeds(lambda: ep.send(source, b.address, timeout=delay))
            source.fill(MARK)
            ep.send(tensors.numbered(2), b.address)
            return [1, 2] if delivered else [2]

        def receive(ep):
            numbers = []
            while 2 not in numbers:
                numbers.append(tensors.number_of(ep.recv()))
            return numbers

        for delay in self.delays(a, b):
            b.start(receive)
            assert a.run(send, delay) == b.result()

    def test_a_receive_and_a_fetch_time_out(self, a, b):
        tensors = self.tensors

        def read(ep, delay, ticket):
            call = (lambda **how: ep.fetch(ticket, **how)) if ticket else ep.recv
            target = tensors.marked(SIZE)
            arrived = succeeds(lambda: call(into=target, timeout=delay))
            assert not arrived or tensors.number_of(target) == 1
            target.fill(MARK)
            assert arrived or tensors.number_of(call()) == 1
            assert tensors.is_marked(target)

        ticket = a.run(lambda ep: ep.publish(tensors.numbered(1, SIZE)))
        b.run(lambda ep: ep.fetch(ticket) is None)
        for delay in self.delays(a, b):
            b.run(read, delay, ticket)
            sent = a.keep(lambda ep: ep.isend(tensors.numbered(1, SIZE), b.address))
            b.run(read, delay, None)
            sent.wait()

    def test_a_ticket_is_released(self, a, b):
        tensors = self.tensors

        def publish_and_release(ep, delay):
            source = tensors.numbered(1, SIZE)
            ep.send(str(ticket := ep.publish(source)), b.address)
            ep.recv()
            time.sleep(delay)
            ep.release(ticket)
            source.fill(MARK)

        def fetch(ep):
            transfer = ep.ifetch(tx.Ticket.parse(ep.recv()))
            ep.send("begun", a.address)
            with contextlib.suppress(tx.TicketExpired):
                assert tensors.number_of(transfer.wait()) == 1

        for delay in self.delays(a, b):
            a.start(publish_and_release, delay)
            b.run(fetch)
            a.result()
        SteppedTransfer(a, b, "fetch", tensors).assert_release_overtakes()

    @pytest.mark.parametrize("ending", ["closed", "dropped"])
    def test_the_owner_is_closed_or_dropped(self, a, b, route, ending):
        tensors = self.tensors

        def connect(_):
            ep, source = tx.Endpoint(route.backend), tensors.numbered(1, SIZE)
            ep.send(source, b.address, tag="first")
            remote.kept.owned = ep, source
            return ep.address

        def send_and_end(_, delay):
            """True if the message must arrive."""
            ep, source = vars(remote.kept).pop("owned")
            transfer = ep.isend(source, b.address)
            time.sleep(delay)
            if ending == "closed":
                close_now(ep)
                delivered = succeeds(transfer.wait, tx.Closed)
                source.fill(MARK)
                return delivered
            with long_delivery_on_drop():
                del ep, source, transfer
                gc.collect()
            tensors.marked(SIZE)  # reuses the source's memory, if that has been freed
            return True

        def number_unless_lost(_):
            with contextlib.suppress(tx.PeerLost):
                return tensors.number_of(receive.wait())

        _, delay, _ = self.delays(a, b)
        b.start(lambda ep: ep.recv(tag="first") is None)
        owner = a.run(connect)
        b.result()
        receive = b.keep(lambda ep: ep.irecv(owner))
        if ending == "dropped":
            b.pause()
            await_idle(a.start(send_and_end, 0))
            assert not a.finished(within=0.15)  # longer than a close that has no time to deliver
            b.resume()
        else:
            a.start(send_and_end, delay)
        # An owner that closes between its commit and the acknowledgement cannot know the outcome.
        assert b.run(number_unless_lost) in ([1] if a.result() else [1, None])

        if ending == "closed":
            stepped = SteppedTransfer(a, b, "send", tensors)
            stepped.reach("offered")
            a.run(close_now)
            with pytest.raises(tx.Closed):
                stepped.sending.wait()
            stepped.overwrite_source()
            b.resume()
            with pytest.raises(tx.PeerLost):
                stepped.assert_arrives()

    @pytest.mark.parametrize("ending", ["closed", "dropped"])
    def test_the_reader_is_closed_or_dropped(self, a, b, route, ending):
        tensors = self.tensors

        def fetch(other, delay):
            ep, target = tx.Endpoint(route.backend), tensors.marked(SIZE)
            ep.fetch(ticket, into=target)
            target.fill(MARK)
            transfer = ep.ifetch(ticket, into=target)
            time.sleep(delay)
            if ending == "closed":
                ep.close(timeout=0)
                assert not succeeds(transfer.wait, tx.Closed) or tensors.number_of(target) == 1
                target.fill(MARK)
            else:
                del ep, target, transfer
                gc.collect()
                target = tensors.marked(SIZE)  # reuses the old target's memory, if freed
            assert tensors.number_of(other.fetch(ticket)) == 1
            assert tensors.is_marked(target)

        ticket = a.run(lambda ep: ep.publish(tensors.numbered(1, SIZE)))
        _, delay, _ = self.delays(a, b)
        b.run(fetch, delay)
        await_stats(a, pending_transfers=0)


def long_delivery_on_drop():
    """Extends the two seconds that a dropped endpoint has to deliver, for a busy machine."""
    return mock.patch("tensorxfer.endpoint._IMPLICIT_CLOSE_SECONDS", remote.HANG_TIMEOUT)


def succeeds(call, *failures):
    """Returns whether the call's transfer succeeded. After a timeout, it waits for the transfer."""
    with contextlib.suppress(tx.TransferTimeout, *failures):
        try:
            call()
        except tx.TransferTimeout as error:
            if not error.transfer:
                return False
            error.transfer.wait(None)
        return True
    return False


@on_every_route
class TestOnTheHost(Races):
    pass
