"""An endpoint that promises what docs/api.md does, and no more.

Messages keep their order only for one sender and tag. A fetch moves a piece at a time, and each
piece has what the owner's memory holds when it leaves. Each end of a connection notices its loss at
a time of its own, and a stopped process neither answers nor notices anything.
"""

import copy
import itertools
import pickle
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field

import tensorxfer as tx
from tensorxfer.address import redact
from tests.weights.simulation.scheduler import wake_all

PARTITION_TIMEOUT = 30.0
_GARBAGE = 0xA5
_PIECE_SECONDS = 0.05  # so that a slow link is not a silent one


@dataclass(eq=False)
class Host:
    number: int
    offset: float = 0.0
    drift: float = 0.0

    def clock(self, time):
        return self.offset + time * (1 + self.drift)


class Network:
    def __init__(self, scheduler, rng, observer, latency, uncancellable):
        """`uncancellable` is the share of the fetches that go on writing after `cancel`."""
        self.scheduler, self.rng, self.observer = scheduler, rng, observer
        self.latency, self.uncancellable = latency, uncancellable
        self.endpoints, self.listening = [], {}
        self.unreachable = {}
        """For a pair of endpoints, after how many seconds an attempt to connect them fails."""

    def delay(self):
        return self.latency * (0.05 + 0.95 * self.rng.random() ** 3)

    def wait_any(self, transfers, timeout):
        scheduler, waiters = self.scheduler, transfers[0].ep.waiters
        scheduler.preempt()
        done = scheduler.wait_until(
            lambda: next((one for one in transfers if one.done()), None), waiters, timeout
        )
        if not done:
            raise tx.TransferTimeout("No transfer has ended.")
        return done


class Connection:
    """`far` is None if nothing listens where it leads."""

    def __init__(self, near, far, place):
        self._network, self.near, self.far, self.place = near.network, near, far, place
        self.open_at, self.broken, self.established = {near}, False, False
        self._transfers, self._when_established = {near: [], far: []}, []
        self._lanes = defaultdict(deque)
        failure = self._network.unreachable.get(frozenset((near, far)))
        if far is None or failure is not None:
            self._notice(near, failure or self._network.delay())
        else:
            self.post(far, self._accept)

    def other(self, ep):
        return self.far if ep is self.near else self.near

    def _accept(self):
        if not self.broken:
            self.open_at.add(self.far)
            if self.far is not self.near:
                self.far.connections.append(self)
            self.post(self.near, self._establish)

    def _establish(self):
        self.established = True
        while self._when_established:
            self._when_established.pop(0)()
        wake_all(self.near.waiters)

    def post(self, to, action, delay=0.0):
        """Runs the action at one end after the network's delay, if it is still open there."""

        def arrive():
            if not to.closed and (to in self.open_at or not self.established):
                action()

        if not self.broken:
            self._network.scheduler.after(delay + self._network.delay(), arrive, to.process)

    def start(self, transfer, action):
        """The transfer fails if the connection is lost before it has ended."""
        transfers = self._transfers[transfer.ep]
        transfers[:] = [*(one for one in transfers if not one.ended), transfer]
        action() if self.established else self._when_established.append(action)

    def deliver(self, sender, tag, data):
        to, lane = self.other(sender), self._lanes[sender, tag]
        if not self.broken:
            lane.append(data)
            self.post(to, lambda: to.on_message(sender, tag, lane.popleft()))

    def cut(self, silence=0.0):
        """Each end may take up to `silence` seconds longer to notice, and its messages are lost."""
        network = self._network
        if not self.broken:
            for ep in self.near, self.far:
                if ep:
                    self._notice(ep, network.delay() + network.rng.random() * silence)
        self.broken = True

    def _notice(self, ep, delay):
        def notice():
            if ep in self.open_at:
                self.open_at.remove(ep)
                self.broken = True
                ep.connections.remove(self)
                for transfer in self._transfers[ep]:
                    transfer.fail(tx.PeerLost)
                ep.on_loss(self)

        self._network.scheduler.after(delay, notice, ep.process)


class Transfer:
    peer = None

    def __init__(self, ep):
        self.ep, self.ended, self._value, self._error = ep, False, None, None
        self.progress, self.routes = (0, None), {}

    def succeed(self, value=None):
        if not self.ended:
            self.ended, self._value = True, value
            wake_all(self.ep.waiters)

    def fail(self, error):
        if not self.ended:
            self.ended, self._error = True, error
            wake_all(self.ep.waiters)

    def done(self):
        return self.ended

    def cancel(self):
        self.fail(tx.Cancelled)

    def wait(self, timeout=...):
        if not self.done():
            self.ep.network.wait_any([self], self.ep.timeout if timeout is ... else timeout)
        if self._error:
            raise self._error(f"A simulated {self._error.__name__}.")
        return self._value


class Receive(Transfer):
    """It takes its message only when it is collected, so dropping it puts the message back."""

    def __init__(self, ep, connection, tag):
        super().__init__(ep)
        self.connection, self.tag = connection, tag

    def matches(self, message):
        sender, tag, _ = message
        return tag == self.tag and (not self.connection or self.connection.other(self.ep) is sender)

    def done(self):
        if not self.ended and self.ep.inbox and (message := self.ep.match_for(self)):
            self.ep.inbox.remove(message)
            self.peer = message[0].address
            self.succeed(pickle.loads(message[2]))
        return self.ended

    def __del__(self):
        if not self.ended and self.ep.inbox:
            wake_all(self.ep.waiters)


@dataclass(eq=False)
class Publication:
    value: object
    watermark: int = 0
    released: bool = False
    held: list = field(default_factory=list)


def _select(value, select):
    if isinstance(select, dict):
        return {key: _select(value[key], part) for key, part in select.items()}
    return value if select is ... else value[select]


def _leaves(value, path=()):
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves(child, (*path, key))
    else:
        yield path, value


class Fetch(Transfer):
    def __init__(self, ep, ticket, watermark, select, into):
        super().__init__(ep)
        self._network, self._ticket, self.watermark = ep.network, ticket, watermark
        self._select, self._into = select, into
        self._connection = ep.connection_to(ticket.rpartition("/")[0])
        self._owner = self._connection.other(ep)
        self._is_reading = False
        self._connection.start(self, lambda: self._connection.post(self._owner, self._find))

    def cancel(self):
        if not (self._is_reading and self._network.rng.random() < self._network.uncancellable):
            scheduler = self._network.scheduler
            scheduler.after(scheduler.jitter(), lambda: self.fail(tx.Cancelled), self.ep.process)

    def fail(self, error):
        if not self.ended and self._is_reading and self._network.rng.random() < 0.5:
            for target in self._targets.values():
                target[...] = _GARBAGE
        super().fail(error)

    def _find(self):
        self._publication = self._owner.publications.get(self._ticket)
        if self._publication and self._publication.watermark < self.watermark:
            self._publication.held.append(self)
        else:
            self.serve()

    def serve(self):
        if not self._publication or self._publication.released:
            self._connection.post(self.ep, lambda: self.fail(tx.TicketExpired))
            return
        selected = _select(self._publication.value, self._select or ...)
        self._result = self._into or copy.deepcopy(selected)
        self._sources, self._targets = dict(_leaves(selected)), dict(_leaves(self._result))
        for key, source in self._sources.items():
            target = self._targets[key]
            assert (source.shape, source.dtype) == (target.shape, target.dtype), "a Mismatch"
        self._size = sum(source.nbytes for source in self._sources.values())
        self._pieces = []
        for key, source in self._sources.items():
            step = max(min(source.size // 2, self.ep.largest_piece // source.itemsize), 1)
            self._pieces += [(key, slice(n, n + step)) for n in range(0, source.size, step)]
        self._network.rng.shuffle(self._pieces)
        self._read()

    def _read(self):
        if self._publication.released:
            self._connection.post(self.ep, lambda: self.fail(tx.TicketExpired))
        elif not self.ended:
            data, size = [], 0
            limit = self._network.rng.random() * min(2 * self._size, self.ep.largest_piece)
            while self._pieces and size <= limit:
                key, part = self._pieces.pop()
                data.append((key, part, values := self._sources[key].flat[part]))
                size += values.nbytes
            self._is_reading = True
            if self._into:
                self._network.observer.on_served(self._owner, self._ticket, size)
            self._connection.post(self.ep, lambda: self._write(data, size), self.ep.reserve(size))

    def _write(self, data, size):
        if self.ended:
            return
        for key, part, values in data:
            self._targets[key].flat[part] = values
        self.progress = self.progress[0] + size, self._size
        if self._pieces:
            self._network.scheduler.after(0, self._read, self._owner.process)
        else:
            is_local = self._owner.process.host is self.ep.process.host
            self.routes = {"shm" if is_local else "tcp": self._size}
            self.succeed(self._result)


class Endpoint:
    __class__ = tx.Endpoint  # for `isinstance`
    timeout = 10.0

    def __init__(self, network, process, *, port=None, loopback=False, rate=1e7):
        """`rate` is how many bytes it receives in a second."""
        self.network, self.process, self._rate, self._busy_until = network, process, rate, 0.0
        self.largest_piece = int(rate * _PIECE_SECONDS)
        host, number = process.host.number, len(network.endpoints)
        ip = "127.0.0.1" if loopback else f"192.0.2.{host + 1}"
        self.place = f"{ip}:{port or 40000 + number}"
        self.address = f"tx1://{number:032x}@{self.place}/{host:08x}{number:016x}"
        self.connections, self.inbox, self.waiters, self.publications = [], [], [], {}
        self._receives, self._numbers, self.closed = [], itertools.count(1), False
        network.endpoints.append(self)
        network.listening[self.place] = self

    def __repr__(self):
        return self.process.name

    def kill(self):
        self.closed = True
        del self.network.listening[self.place]
        for ep in self.network.endpoints:
            for connection in ep.connections:
                if self in (connection.near, connection.far):
                    connection.cut()

    def reserve(self, size):
        """Returns the seconds until these bytes have crossed its link."""
        now = self.network.scheduler.time
        self._busy_until = max(self._busy_until, now) + size / self._rate
        return self._busy_until - now

    def _enter(self):
        if self.closed or self.network.scheduler.ended:
            raise tx.Closed("The endpoint is closed.")
        self.network.scheduler.preempt()

    def connection_to(self, peer):
        place = peer.split("/")[2].partition("@")[2] if "://" in peer else peer
        for connection in reversed(self.connections):
            other = connection.other(self)
            if peer in ((other.address, other.place) if other else (connection.place,)):
                return connection
        far = self.network.listening.get(place)
        is_apart = far and place.startswith("127.") and far.process.host is not self.process.host
        if is_apart or (far and peer not in (far.address, far.place)):
            far = None
        self.connections.append(connection := Connection(self, far, peer))
        return connection

    def on_message(self, sender, tag, data):
        self.inbox.append((sender, tag, data))
        wake_all(self.waiters)

    def on_loss(self, connection):
        for receive in self._posted():
            if receive.connection is connection and not self.match_for(receive):
                receive.fail(tx.PeerLost)
        self.network.observer.on_loss(self, connection.other(self))
        wake_all(self.waiters)

    def _posted(self):
        receives = [one for reference in self._receives if (one := reference()) and not one.ended]
        self._receives = list(map(weakref.ref, receives))
        return receives

    def match_for(self, receive):
        """The message that is left for a receive once the earlier receives have theirs."""
        messages = list(self.inbox)
        for posted in self._posted():
            message = next(filter(posted.matches, messages), None)
            if posted is receive:
                return message
            if message:
                messages.remove(message)
        return None

    # The calls of the real endpoint

    def connect(self, peer, *, timeout):
        self._enter()
        scheduler = self.network.scheduler
        end = scheduler.time + timeout
        while not (connection := self.connection_to(peer)).established:
            scheduler.wait_until(
                lambda one=connection: one.established or self not in one.open_at,
                self.waiters,
                end - scheduler.time,
            )
            if self not in connection.open_at and "://" in peer:
                raise tx.PeerLost("The peer has ended.")
            if not connection.established:
                scheduler.sleep(min(0.1, end - scheduler.time))
                if scheduler.time >= end:
                    raise tx.TransferTimeout("Nothing listens there.")

    def isend(self, value, to, *, tag):
        self._enter()
        connection, send, data = self.connection_to(to), Transfer(self), pickle.dumps(value)
        self.network.observer.on_send(self, connection.other(self), value)

        def start():
            if not send.ended:
                connection.deliver(self, tag, data)
                send.succeed()

        connection.start(send, start)
        return send

    def irecv(self, source=None, *, tag):
        self._enter()
        receive = Receive(self, source and self.connection_to(source), tag)
        self._receives.append(weakref.ref(receive))
        return receive

    def recv(self, source=None, *, tag, timeout):
        return self.irecv(source, tag=tag).wait(timeout)

    def publish(self, value):
        self._enter()
        ticket = f"{self.address}/{next(self._numbers):016x}"
        self.publications[ticket] = Publication(value)
        self.network.observer.on_publish(self, ticket, value)
        return ticket

    def release(self, ticket):
        self._enter()
        if publication := self.publications.pop(ticket, None):
            publication.released = True
            self.network.observer.on_release(self, ticket)
            for fetch in publication.held:
                fetch.serve()

    def ifetch(self, ticket, *, select=None, into=None):
        return self._ifetch_after(ticket, 0, select, into)

    def _ifetch_after(self, ticket, watermark, select, into=None):
        self._enter()
        return Fetch(self, ticket, watermark, select, into)

    def _raise_watermark(self, ticket, watermark):
        self._enter()
        if publication := self.publications.get(ticket):
            publication.watermark = max(publication.watermark, watermark)
            held, publication.held = publication.held, []
            for fetch in held:
                if fetch.watermark <= publication.watermark:
                    fetch.serve()
                else:
                    publication.held.append(fetch)

    def stats(self):
        self._enter()
        peers = [one.other(self) for one in self.connections if one.established or one.far is self]
        return {
            "queued_messages": len(self.inbox),
            "peers": {redact(peer.address): {"connections": 1} for peer in peers},
        }
