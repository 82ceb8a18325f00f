"""The leader's state: which versions are complete, and who reads them. It does no I/O.

A version is complete when every rank has reported it. It stays in the directory for as long as it
is the newest or every rank keeps it. The ranks learn which version is the newest and which older
one is being read, and overwrite neither if they have a choice.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorxfer.address import host_id, redact
from tensorxfer.weights import _layout
from tensorxfer.weights import _messages as m
from tensorxfer.weights._relays import Relays

_SILENT_READER = 10.0  # after this many seconds, a reader no longer protects its version
_CLOCK_ERROR = 0.05  # by how many seconds a snapshot may seem newer than it is
_CLOCK_DRIFT = 1e-3  # how fast two hosts' clocks may move apart


class Client(NamedTuple):
    id: str
    address: str


Outgoing = tuple[Client, int, m.Message]


class _Held(NamedTuple):
    ticket: str
    layout_id: str
    time: float
    """On the rank's clock."""


@dataclass
class _Rank:
    """Times are on the leader's clock."""

    client: Client
    is_restart: bool
    started: float = math.inf
    offset: float = math.inf
    """From the rank's clock to the leader's. It is too large by the delay of a report."""
    least_offset: float = -math.inf
    """The same, but too small by the delay of a Status."""
    heard: float = 0.0
    serial: int = 0
    held: dict[int, _Held] = field(default_factory=dict)
    layouts: dict[str, bytes] = field(default_factory=dict)
    alive: bool = True

    def time_of(self, version: int) -> float:
        """It errs towards earlier times if messages have been delayed, as by a stopped process."""
        return self.held[version].time + min(self.offset, self.least_offset + _CLOCK_ERROR)


@dataclass
class _Version:
    id: str
    number: int
    tickets: list[str]
    layout_id: str
    layouts: list[bytes]
    lost_by: set[int] = field(default_factory=set)
    readers: set[str] = field(default_factory=set)
    sections: dict[str, Relays] = field(default_factory=dict)
    turns: Iterator[int] = field(default_factory=itertools.count)


@dataclass
class _Subscriber:
    client: Client
    applied: str | None = None
    heard: float = 0.0


class Directory:
    """Each method that changes it leaves the messages to send in `outbox`."""

    def __init__(self, run: str, address: str, world_size: int, deltas: m.Deltas, now: float):
        """`run` is the id of rank 0's client, and `address` that of its endpoint."""
        self.outbox: list[Outgoing] = []
        self._run, self._host, self._world_size = run, host_id(address), world_size
        self._deltas = deltas
        self._started = now
        self._is_restart = False
        self._ranks: dict[int, _Rank] = {}
        self._versions: dict[str, _Version] = {}  # the oldest first
        self._newest: _Version | None = None
        self._subscribers: dict[str, _Subscriber] = {}
        self._waiting: dict[str, tuple[int, m.Ask]] = {}
        # By host, since a subscriber that has read only from its neighbours has not seen the link.
        self._is_slow: dict[str, bool] = {}
        self._status = m.Status(run, None, None)

    def handle(self, client: Client, serial: int, message: m.Message, now: float) -> None:
        match message:
            case m.Report():
                self._on_report(client, serial, message, now)
            case m.Ask():
                self._subscriber(client, now).applied = message.applied
                self._set_reading(client.id, None)
                self._waiting[client.id] = serial, message
                self._offer(client.id, now)
            case m.Join():
                self._subscriber(client, now)
                self.outbox.append((client, serial, self._route(client, message)))
            case m.Finished(version, section):
                if (known := self._versions.get(version)) and section in known.sections:
                    known.sections[section].finish(client.id)
            case m.Note(applied, reading, is_fetching, is_slow):
                if is_slow is not None:
                    self._is_slow[host_id(client.address)] = is_slow
                if not is_fetching:
                    self._waiting.pop(client.id, None)
                self._subscriber(client, now).applied = applied
                self._set_reading(client.id, reading)
            case m.DeltaRequest():
                self._order_deltas(client, serial, message)
            case m.DeltaReady((asker, its_serial)):
                if subscriber := self._subscribers.get(asker):
                    self.outbox.append((subscriber.client, its_serial, message))
            case m.Leave():
                self._forget(client.id)
        self._update_status(now)

    def sweep(self, connected: Container[str], now: float) -> None:
        """Forgets the clients whose addresses, without the secret, are not among `connected`."""
        for client in self.clients():
            if redact(client.address) not in connected:
                self._forget(client.id)
        for client_id in {one for version in self._versions.values() for one in version.readers}:
            if now - self._subscribers[client_id].heard > _SILENT_READER:
                self._set_reading(client_id, None)
        self._update_status(now)

    def clients(self) -> list[Client]:
        ranks = [rank.client for rank in self._ranks.values() if rank.alive]
        return ranks + [subscriber.client for subscriber in self._subscribers.values()]

    def applied(self) -> dict[str, int | None]:
        """The lowest version at each address, or None if one there has none of this run's."""
        by_address = defaultdict(list)
        for subscriber in self._subscribers.values():
            run, _, number = (subscriber.applied or "").partition("/")
            by_address[redact(subscriber.client.address)].append(
                int(number) if run == self._run else -math.inf
            )
        lowest = {address: min(versions) for address, versions in by_address.items()}
        return {address: n if isinstance(n, int) else None for address, n in lowest.items()}

    # Trainer ranks

    def _on_report(self, client: Client, serial: int, report: m.Report, now: float) -> None:
        if not (rank := self._admit(client, serial, report, now)):
            return
        layouts = rank.layouts | report.layouts
        complete = self._newest and self._newest.number
        rank.held = {
            number: _Held(ticket, layout_id, time)
            for number, ticket, layout_id, time in report.held
            if layout_id in layouts and (number != report.dropping or number == complete)
        }
        rank.layouts = {one: layouts[one] for _, _, one, _ in report.held if one in layouts}
        self._note_losses(report.rank)
        for number in sorted(rank.held):
            if self._is_complete(number):
                self._complete(number, now)
        self._update_status(now)
        self.outbox.append((client, serial, self._status._replace(time=now)))

    def _admit(self, client: Client, serial: int, report: m.Report, now: float) -> _Rank | None:
        """The sender's entry, with its times brought up to date, unless it is refused."""
        if report.rank == 0 and client.id != self._run:  # it was for an earlier leader
            return None
        if report.world_size != self._world_size:
            reason = f"world_size is {report.world_size}, but the leader has {self._world_size}."
            self.outbox.append((client, serial, m.Refusal(reason)))
            return None
        is_local = host_id(client.address) == self._host
        offset = 0.0 if is_local else now - report.sent
        rank = self._ranks.get(report.rank)
        if rank and rank.client.id != client.id:
            is_newer = report.started + offset > rank.started
            refusal = m.Refusal(f"A newer Publisher has taken the place of rank {report.rank}.")
            self.outbox.append((rank.client if is_newer else client, serial, refusal))
            if not is_newer:
                return None
        if not rank or rank.client.id != client.id:
            rank = self._ranks[report.rank] = _Rank(client, is_restart=rank is not None)
        if serial < rank.serial:  # it was sent over a connection that has since been replaced
            return None
        drift = _CLOCK_DRIFT * (now - rank.heard)
        rank.offset = min(offset, rank.offset + drift)
        if is_local or self._run in report.leaders[-1:]:
            least_offset = 0.0 if is_local else report.least_offset
            rank.least_offset = max(least_offset, rank.least_offset - drift)
        rank.started = min(rank.started, report.started + rank.offset)
        rank.heard, rank.serial, rank.alive = now, serial, True
        self._is_restart |= any(run != self._run for run in report.leaders)
        return rank

    def _is_complete(self, number: int) -> bool:
        if len(self._ranks) < self._world_size or (self._newest and number <= self._newest.number):
            return False
        ranks = self._ranks.values()
        if not all(number in rank.held for rank in ranks):
            return False
        # Times are compared because reports arrive in any order. What was published before a rank
        # restarted belongs to the run before.
        restarts = [rank.started for rank in ranks if rank.is_restart]
        restarted = max([*restarts, self._started if self._is_restart else -math.inf])
        return all(rank.time_of(number) >= restarted for rank in ranks)

    def _complete(self, number: int, now: float) -> None:
        ranks = [self._ranks[rank] for rank in range(self._world_size)]
        held = [rank.held[number] for rank in ranks]
        version = _Version(
            f"{self._run}/{number}",
            number,
            [one.ticket for one in held],
            _layout.digest("".join(one.layout_id for one in held).encode()),
            [rank.layouts[one.layout_id] for rank, one in zip(ranks, held, strict=True)],
        )
        self._newest = self._versions[version.id] = version
        self._drop_lost_versions()
        for client_id in list(self._waiting):
            self._offer(client_id, now)

    def _note_losses(self, number: int) -> None:
        tickets = {held.ticket for held in self._ranks[number].held.values()}
        for version in self._versions.values():
            is_held = version.tickets[number] in tickets
            (version.lost_by.discard if is_held else version.lost_by.add)(number)
        self._drop_lost_versions()

    def _drop_lost_versions(self) -> None:
        """The newest version stays, since replicas and relays may still have all of it."""
        for version in list(self._versions.values()):
            if version.lost_by and version is not self._newest:
                del self._versions[version.id]

    def _update_status(self, now: float) -> None:
        read = (one for one in self._versions.values() if one.readers and one is not self._newest)
        protected = next((version.number for version in read), None)
        status = m.Status(self._run, self._newest.number if self._newest else None, protected)
        if status != self._status:
            self._status, status = status, status._replace(time=now)
            self.outbox += [(rank.client, 0, status) for rank in self._ranks.values() if rank.alive]

    # Subscribers

    def _subscriber(self, client: Client, now: float) -> _Subscriber:
        subscriber = self._subscribers.setdefault(client.id, _Subscriber(client))
        subscriber.heard = now
        return subscriber

    def _offer(self, client_id: str, now: float) -> None:
        (serial, ask), newest = self._waiting[client_id], self._newest
        if not newest or (ask.at_least is not None and newest.number < ask.at_least):
            return
        del self._waiting[client_id]
        client = self._subscriber(self._subscribers[client_id].client, now).client
        newest.readers.add(client_id)
        layouts = None if ask.layout_id == newest.layout_id else newest.layouts
        is_slow = self._is_slow.get(host_id(client.address), False)
        use_deltas = is_slow if self._deltas == "auto" else bool(self._deltas)
        offer = m.Offer(newest.id, newest.number, use_deltas, newest.layout_id, layouts)
        self.outbox.append((client, serial, offer))

    def _set_reading(self, client_id: str, reading: str | None) -> None:
        for version in self._versions.values():
            if version.id == reading:
                version.readers.add(client_id)
            elif client_id in version.readers:
                version.readers.remove(client_id)
                for relays in version.sections.values():
                    relays.interrupt(client_id)

    def _route(self, client: Client, join: m.Join) -> m.Route | m.Gone:
        self._set_reading(client.id, join.version)
        if not (version := self._versions.get(join.version)):
            return m.Gone()
        for other in self._versions.values():
            if other is not version and join.section in other.sections:
                other.sections[join.section].remove(client.id)
        base = self._versions.get(join.base or "")
        base_id = base.id if base and base.layout_id == version.layout_id else None
        relays = version.sections.setdefault(join.section, Relays(join.chunks))
        if relay := relays.join(client.id, client.address, join.ticket, base_id, join.avoid):
            return m.Route(relay, [], 0, base_id)
        tickets = [None if n in version.lost_by else one for n, one in enumerate(version.tickets)]
        return m.Route(None, tickets, next(version.turns), base_id)

    def _order_deltas(self, client: Client, serial: int, request: m.DeltaRequest) -> None:
        version, base = self._versions.get(request.version), self._versions.get(request.base)
        asker = client.id, serial
        for rank, (spans, counts) in request.chunks.items():
            if version and base and rank not in version.lost_by:
                order = m.DeltaOrder(
                    asker, version.tickets[rank], base.tickets[rank], spans, counts
                )
                self.outbox.append((self._ranks[rank].client, 0, order))
            else:
                self.outbox.append((client, serial, m.DeltaReady(asker, rank, None)))

    def _forget(self, client_id: str) -> None:
        if self._subscribers.pop(client_id, None):
            self._waiting.pop(client_id, None)
            for version in self._versions.values():
                version.readers.discard(client_id)
                for relays in version.sections.values():
                    relays.remove(client_id)
            return
        for number, rank in self._ranks.items():
            if rank.client.id == client_id:
                rank.alive, rank.held = False, {}
                self._note_losses(number)
