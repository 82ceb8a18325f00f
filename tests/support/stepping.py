"""A large transfer that a test advances step by step, to interfere with it at a known stage."""

import contextlib

import pytest

import tensorxfer as tx
from tests import conftest
from tests.support import messaging, tensors
from tests.support.messaging import await_stats
from tests.support.processes import await_idle, eventually
from tests.support.tensors import LARGE, MARK, MiB

SIZE = 17 * MiB  # more than a ring, a socket's buffers or a bounce buffer

# With the direct copy forbidden, a backend cannot read, and its owner pushes.
ROUTES = conftest.ROUTES | {
    f"{backend}-pushed": conftest.Route(backend, direct_copy=False) for backend in ("ucx", "nixl")
}


def on_routes(*names):
    return pytest.mark.parametrize("route", [ROUTES[name] for name in names], ids=names)


on_every_route = on_routes(*ROUTES)


def await_connected(one, other):
    """Waits for a backend's other workers, which may still be connecting after a first transfer.

    NIXL's thread spins for as long as a peer is stopped in the middle of UCX's TCP handshake.
    """
    await_idle(one, other)


def exchange(one, other, tensors=tensors):
    """Sends a large tensor each way, so that every connection exists and is known to work."""
    for sender, receiver in (one, other), (other, one):
        to = receiver.address
        sender.start(lambda ep, to: ep.send(tensors.numbered(7, LARGE), to, tag="exchange"), to)
        assert receiver.run(lambda ep: tensors.number_of(ep.recv(tag="exchange"))) == 7
        sender.result()


class SteppedTransfer:
    """A transfer of tensor 1, during which one side runs and the other is paused.

    `kind` is "send" or "fetch". `tensors` is the module that makes and reads the tensors:
    tests.support.tensors or tests.support.gpu.
    """

    def __init__(self, owner, reader, kind, tensors=tensors, in_place=True):
        self.owner, self.reader, self._kind, self._tensors = owner, reader, kind, tensors
        self.source = source = owner.keep(lambda _: tensors.numbered(1, SIZE))
        self.target = reader.keep(lambda _: tensors.marked(SIZE) if in_place else None)
        self.sending = None
        if kind == "send":
            exchange(owner, reader, tensors)
        else:
            self.ticket = ticket = owner.ep.publish(source)
            reader.run(lambda ep: ep.fetch(ticket) is None)
        await_connected(owner, reader)
        self._start()

    def _start(self):
        owner, reader, source, target = self.owner, self.reader, self.source, self.target
        if self._kind == "send":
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
        messaging.take_turns(self.running, self.paused, turns)
        if turns % 2:
            self.running, self.paused = self.paused, self.running

    def reach(self, stage):
        """Advances a new transfer to a stage, at which the running side has not seen it end.

        offered    The owner has written the head, and the reader has not read it.
        pulled     The reader has acted on the head.
        answered   The owner has acted on what the reader asked for.
        reading    The reader has acted on the answer. A direct copy has no such stage.
        streaming  Some or all bytes are in the target, and the owner has not committed them.
        """
        if stage == "streaming":
            assert eventually(self._stream, timeout=60), "it never stops in mid-transfer"
            return
        turns = ["offered", "pulled", "answered", "reading"].index(stage)
        self.take_turns(turns + (self._kind == "fetch"))
        if self.running is self.reader:
            assert not self.reading.done()
            assert not self.sending or self.reader.ep.stats()["queued_messages"] == 1
        else:
            assert not (self.sending and self.sending.done())

    def _stream(self):
        """Gives the reader its next turn. Returns True if the transfer is then streaming."""
        self.take_turns(1 if self.running is self.owner else 2)
        if not self.reading.done():
            return self.has_begun()
        # A GPU made the whole copy just after the target was last checked, so start a new transfer.
        self.owner.resume()
        self.assert_arrives()
        self.target.fill(MARK)
        assert not self.has_begun()
        self._start()
        return False

    def has_begun(self):
        """Whether the target has its first bytes. The reader must be running."""
        tensors, target = self._tensors, self.target
        return not self.reader.run(lambda _: tensors.is_marked(target[:1]))

    def overwrite_source(self):
        """Fills the source with MARK, and reads it back, so that a GPU has finished the fill."""
        tensors, source = self._tensors, self.source
        source.fill(MARK)
        assert self.owner.run(lambda _: tensors.is_marked(source[:1]))

    def assert_arrives(self):
        tensors, reading = self._tensors, self.reading
        assert self.reader.run(lambda _: tensors.number_of(reading.wait())) == 1

    def assert_death_is_noticed(self, survivor):
        survivor.resume()
        if transfer := self.reading if survivor is self.reader else self.sending:
            assert survivor.run(lambda _: _ends_within_a_second(transfer))
            with pytest.raises(tx.PeerLost):
                survivor.run(lambda _: transfer.wait() is None)
        await_stats(survivor, connections=0, pending_transfers=0)

    def assert_release_overtakes(self):
        """Checks that a new fetch expires if its ticket is released before it reads the offer."""
        self.reach("offered")
        self.owner.ep.release(self.ticket)
        self.overwrite_source()
        self.reader.resume()
        with pytest.raises(tx.TicketExpired):
            self.assert_arrives()

    def assert_pause_blocks_no_other_peer(self, other):
        """Checks that after each turn the running side can exchange tensors with `other`.

        It goes on until the transfer is streaming.
        """
        turns, streamed = 0, False
        while turns < 6 or not streamed:
            exchange(self.running, other, self._tensors)
            streamed = streamed or (self.running is self.reader and self.has_begun())
            self.take_turns(1)
            turns += 1
        self.paused.resume()
        self.assert_arrives()

    @contextlib.contextmanager
    def target_stays_marked(self):
        """Checks that nothing writes to the target of a finished read during the block."""
        tensors, target = self._tensors, self.target
        target.fill(MARK)
        yield
        assert self.reader.run(lambda _: tensors.is_marked(target))


def _ends_within_a_second(transfer):
    """Counts the second in short waits, so that a stall of this process does not use it up."""
    for _ in range(100):
        with contextlib.suppress(tx.TransferError):
            transfer.wait(0.01)
        if transfer.done():
            return True
    return False
