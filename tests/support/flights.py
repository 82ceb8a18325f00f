"""A large transfer to interfere with, on every way that its bytes can move."""

import contextlib

import pytest

import tensorxfer as tx
from tests import conftest
from tests.support import traffic
from tests.support.traffic import LARGE, MARK, MiB

SIZE = 17 * MiB  # more than a ring, a socket's buffers or a staging slot

# With the direct copy forbidden, a backend cannot read, and its owner pushes.
ROUTES = conftest.ROUTES | {
    f"{backend}-pushed": conftest.Route(backend, direct_copy=False) for backend in ("ucx", "nixl")
}


def on_routes(*names):
    return pytest.mark.parametrize("route", [ROUTES[name] for name in names], ids=names)


on_every_route = on_routes(*ROUTES)


def exchange(one, other, kit=traffic):
    """A large tensor goes each way, so that all is connected, and known to work."""
    for sender, receiver in (one, other), (other, one):
        to = receiver.address
        sender.start(lambda ep, to: ep.send(kit.numbered(7, LARGE), to, tag="exchange"), to)
        assert receiver.run(lambda ep: kit.number_of(ep.recv(tag="exchange"))) == 7
        sender.result()


class Flight:
    """Tensor 1 on its way, over connections that work. One side is paused, and the other runs.

    `kit` makes and reads the tensors: it is tests.support.traffic or tests.gpu.kit.
    """

    def __init__(self, owner, reader, verb, kit=traffic, in_place=True):
        self.owner, self.reader, self._verb, self._kit = owner, reader, verb, kit
        self.source = source = owner.keep(lambda _: kit.numbered(1, SIZE))
        self.target = reader.keep(lambda _: kit.marked(SIZE) if in_place else None)
        self.sending = None
        if verb == "send":
            exchange(owner, reader, kit)
        else:
            self.ticket = ticket = owner.ep.publish(source)
            reader.run(lambda ep: ep.fetch(ticket) is None)
        self._start()

    def _start(self):
        owner, reader, source, target = self.owner, self.reader, self.source, self.target
        if self._verb == "send":
            self.reading = reader.keep(lambda ep: ep.irecv(owner.address, into=target))
            reader.pause()
            self.sending = owner.keep(lambda ep: ep.isend(source, reader.address))
            self.running, self.paused = owner, reader
        else:
            ticket = self.ticket
            owner.pause()
            self.reading = reader.keep(lambda ep: ep.ifetch(ticket, into=target))
            self.running, self.paused = reader, owner

    def take_turns(self, turns):
        traffic.take_turns(self.running, self.paused, turns)
        if turns % 2:
            self.running, self.paused = self.paused, self.running

    def reach(self, stage):
        """Takes a new flight to a stage, at which the side that runs has not seen it end.

        offered    The owner has written the head, and the reader has not read it.
        pulled     The reader has acted on the head.
        answered   The owner has acted on what the reader asked for.
        reading    The reader has acted on the answer. Not for a direct copy, which that ends.
        streaming  Some or all bytes are in the target, and the owner has not committed them.
        """
        if stage == "streaming":
            assert traffic.eventually(self._stream, patience=60), "it never stops in mid-transfer"
            return
        turns = ["offered", "pulled", "answered", "reading"].index(stage)
        self.take_turns(turns + (self._verb == "fetch"))
        if self.running is self.reader:
            assert not self.reading.done()
            assert not self.sending or self.reader.ep.stats()["queued_messages"] == 1
        else:
            assert not (self.sending and self.sending.done())

    def _stream(self):
        """Gives the reader its next turn. True if that leaves the flight streaming."""
        self.take_turns(1 if self.running is self.owner else 2)
        if not self.reading.done():
            return self.has_begun()
        # A GPU made the whole copy just after the target was last checked, so it starts again.
        self.owner.resume()
        self.assert_arrives()
        self.target.fill(MARK)
        assert not self.has_begun()
        self._start()
        return False

    def has_begun(self):
        """Whether the target has its first bytes. The reader must be running."""
        kit, target = self._kit, self.target
        return not self.reader.run(lambda _: kit.is_marked(target[:1]))

    def overwrite_source(self):
        """Returns once the marks are in memory, which on a GPU takes a read."""
        kit, source = self._kit, self.source
        source.fill(MARK)
        assert self.owner.run(lambda _: kit.is_marked(source[:1]))

    def assert_arrives(self):
        kit, reading = self._kit, self.reading
        assert self.reader.run(lambda _: kit.number_of(reading.wait())) == 1

    def assert_death_is_noticed(self, survivor):
        survivor.resume()
        if transfer := self.reading if survivor is self.reader else self.sending:
            assert survivor.run(lambda _: _ends_within_a_second(transfer))
            with pytest.raises(tx.PeerLost):
                survivor.run(lambda _: transfer.wait() is None)
        traffic.await_stats(survivor, connections=0, pending_transfers=0)

    def assert_release_overtakes(self):
        """For a new fetch. The reader gets to the offer only after its memory is overwritten."""
        self.reach("offered")
        self.owner.ep.release(self.ticket)
        self.overwrite_source()
        self.reader.resume()
        with pytest.raises(tx.TicketExpired):
            self.assert_arrives()

    def assert_no_stop_holds_up(self, other):
        """The side that runs exchanges tensors with `other` after each turn, into the stream."""
        turns, streamed = 0, False
        while turns < 6 or not streamed:
            exchange(self.running, other, self._kit)
            streamed = streamed or (self.running is self.reader and self.has_begun())
            self.take_turns(1)
            turns += 1
        self.paused.resume()
        self.assert_arrives()

    @contextlib.contextmanager
    def mark_staying(self):
        """For a read that is done."""
        kit, target = self._kit, self.target
        target.fill(MARK)
        yield
        assert self.reader.run(lambda _: kit.is_marked(target))


def _ends_within_a_second(transfer):
    """The second is counted in short waits, so that a stall of this process does not use it up."""
    for _ in range(100):
        with contextlib.suppress(tx.TransferError):
            transfer.wait(0.01)
        if transfer.done():
            return True
    return False
