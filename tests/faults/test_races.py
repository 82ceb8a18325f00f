"""Timeouts, releases, closes and dropped references, against a transfer in flight.

The source is overwritten as soon as the call allows it, and the destination is marked once it is
done. No torn value may be reported as received, and the mark has to stay. Cancelling is in
test_transfers.py.

A delay lets both sides run at once, but the transfer may win that race. A Flight fixes the order.
"""

import contextlib
import gc
import time
from unittest import mock

import pytest

import tensorxfer as tx
from tests.support import remote, traffic
from tests.support.flights import SIZE, Flight, exchange, on_every_route
from tests.support.traffic import MARK, await_idle, await_stats


class Races:
    """tests/gpu runs them on its routes too."""

    kit = traffic

    def delays(self, a, b):
        """Seconds from the start of a transfer, spread over the time that one takes."""
        kit = self.kit

        def timed_send(ep):
            source, began = kit.numbered(0, SIZE), time.monotonic()
            ep.send(source, b.address)
            return time.monotonic() - began

        exchange(a, b, kit)
        receive = b.keep(lambda ep: ep.irecv())
        whole = a.run(timed_send)
        b.run(lambda _: receive.wait() is None)
        return [whole * part for part in (0.05, 0.3, 0.7)]

    def test_a_send_times_out(self, a, b):
        kit = self.kit

        def send(ep, delay):
            source = kit.numbered(1, SIZE)
            delivered = ends_well(lambda: ep.send(source, b.address, timeout=delay))
            source.fill(MARK)
            ep.send(kit.numbered(2), b.address)
            return [1, 2] if delivered else [2]

        def receive(ep):
            numbers = []
            while 2 not in numbers:
                numbers.append(kit.number_of(ep.recv()))
            return numbers

        for delay in self.delays(a, b):
            b.start(receive)
            assert a.run(send, delay) == b.result()

    def test_a_receive_and_a_fetch_time_out(self, a, b):
        kit = self.kit

        def read(ep, delay, ticket):
            call = (lambda **how: ep.fetch(ticket, **how)) if ticket else ep.recv
            target = kit.marked(SIZE)
            arrived = ends_well(lambda: call(into=target, timeout=delay))
            assert not arrived or kit.number_of(target) == 1
            target.fill(MARK)
            assert arrived or kit.number_of(call()) == 1
            assert kit.is_marked(target)

        ticket = a.run(lambda ep: ep.publish(kit.numbered(1, SIZE)))
        b.run(lambda ep: ep.fetch(ticket) is None)
        for delay in self.delays(a, b):
            b.run(read, delay, ticket)
            sent = a.keep(lambda ep: ep.isend(kit.numbered(1, SIZE), b.address))
            b.run(read, delay, None)
            sent.wait()

    def test_a_ticket_is_released(self, a, b):
        kit = self.kit

        def publish_and_release(ep, delay):
            source = kit.numbered(1, SIZE)
            ep.send(str(ticket := ep.publish(source)), b.address)
            ep.recv()
            time.sleep(delay)
            ep.release(ticket)
            source.fill(MARK)

        def fetch(ep):
            transfer = ep.ifetch(tx.Ticket.parse(ep.recv()))
            ep.send("begun", a.address)
            with contextlib.suppress(tx.TicketExpired):
                assert kit.number_of(transfer.wait()) == 1

        for delay in self.delays(a, b):
            a.start(publish_and_release, delay)
            b.run(fetch)
            a.result()
        Flight(a, b, "fetch", kit).assert_release_overtakes()

    @pytest.mark.parametrize("ending", ["closed", "dropped"])
    def test_the_owner_goes(self, a, b, route, ending):
        kit = self.kit

        def connect(_):
            ep, source = tx.Endpoint(route.backend), kit.numbered(1, SIZE)
            ep.send(source, b.address, tag="first")
            remote.kept.owned = ep, source
            return ep.address

        def send_and_go(_, delay):
            """True if the message must arrive."""
            ep, source = vars(remote.kept).pop("owned")
            transfer = ep.isend(source, b.address)
            time.sleep(delay)
            if ending == "closed":
                close_now(ep)
                delivered = ends_well(transfer.wait, tx.Closed)
                source.fill(MARK)
                return delivered
            with delivering_patiently():
                del ep, source, transfer
                gc.collect()
            kit.marked(SIZE)  # where the source was, if that has been freed
            return True

        def number_unless_lost(_):
            with contextlib.suppress(tx.PeerLost):
                return kit.number_of(receive.wait())

        _, delay, _ = self.delays(a, b)
        b.start(lambda ep: ep.recv(tag="first") is None)
        owner = a.run(connect)
        b.result()
        receive = b.keep(lambda ep: ep.irecv(owner))
        if ending == "dropped":
            b.pause()
            await_idle(a.start(send_and_go, 0))
            assert not a.finished(within=0.15)  # longer than a close that has no time to deliver
            b.resume()
        else:
            a.start(send_and_go, delay)
        # An owner that closes between its commit and the acknowledgement cannot know the outcome.
        assert b.run(number_unless_lost) in ([1] if a.result() else [1, None])

        if ending == "closed":
            flight = Flight(a, b, "send", kit)
            flight.reach("offered")
            a.run(close_now)
            with pytest.raises(tx.Closed):
                flight.sending.wait()
            flight.overwrite_source()
            b.resume()
            with pytest.raises(tx.PeerLost):
                flight.assert_arrives()

    @pytest.mark.parametrize("ending", ["closed", "dropped"])
    def test_the_reader_goes(self, a, b, route, ending):
        kit = self.kit

        def fetch(other, delay):
            ep, target = tx.Endpoint(route.backend), kit.marked(SIZE)
            ep.fetch(ticket, into=target)
            target.fill(MARK)
            transfer = ep.ifetch(ticket, into=target)
            time.sleep(delay)
            if ending == "closed":
                ep.close(timeout=0)
                assert not ends_well(transfer.wait, tx.Closed) or kit.number_of(target) == 1
                target.fill(MARK)
            else:
                del ep, target, transfer
                gc.collect()
                target = kit.marked(SIZE)  # where the last was, if that has been freed
            assert kit.number_of(other.fetch(ticket)) == 1
            assert kit.is_marked(target)

        ticket = a.run(lambda ep: ep.publish(kit.numbered(1, SIZE)))
        _, delay, _ = self.delays(a, b)
        b.run(fetch, delay)
        await_stats(a, pending_transfers=0)


def close_now(ep):
    with contextlib.suppress(tx.TransferTimeout):
        ep.close(timeout=0)


def delivering_patiently():
    """A dropped endpoint delivers for two seconds, which a busy machine could use up."""
    return mock.patch("tensorxfer.endpoint._PARTING_SECONDS", remote.PATIENCE)


def ends_well(call, *failures):
    """Follows a call that times out to the end of its transfer."""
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
