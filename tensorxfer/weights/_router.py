"""`Router`, which asks the leader where a download is to read, and again when that source fails."""

from __future__ import annotations

import contextlib
import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tensorxfer.address import host_id
from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import PeerLost, TicketExpired, TransferTimeout
from tensorxfer.weights import _deltas, _runtime
from tensorxfer.weights import _messages as m
from tensorxfer.weights._client import Client
from tensorxfer.weights._download import Download
from tensorxfer.weights._runtime import Deadline
from tensorxfer.weights._sources import DeltaPart, Parts, Ranks, SourceFailed, Upstream, parts_of

_MOST_SILENT_RELAYS = 4  # after these, the fault is probably on this side
_SMALLEST_DELTA = 1 / 8  # the share of the chunks that a delta has to cover
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5  # seconds, after a rank has failed


class VersionGone(Exception):
    """The trainer has dropped the version, so the subscriber moves on to the newest."""


class Router:
    def __init__(
        self,
        ep: Endpoint,
        client: Client,
        download: Download,
        positions: Sequence[Sequence[int]],
        delta_seconds: float,
        deadline: Deadline,
    ) -> None:
        """`positions` are those of each rank's slots. Making a delta may take `delta_seconds`."""
        self._ep, self._client, self._download, self._deadline = ep, client, download, deadline
        self._positions, self._delta_seconds = positions, delta_seconds
        self._staging = download.staging
        self._failed_relays: list[str] = []
        self._silent_relays = self._silent_ranks = 0
        self._rank_failures: dict[str | None, int] = defaultdict(int)  # by their tickets
        self._failed_at: int | None = None

    def beat(self) -> None:
        """A subscriber that cannot read from the trainer falls silent, so its readers try that."""
        if self._download.relay and self._failed_at != self._download.done:
            self._download.relay.beat()

    def run(self, relays: bool) -> None:
        download, deadline, pause = self._download, self._deadline, _SHORTEST_PAUSE
        while self._staging.version != download.version:
            route = self._join(relays)
            try:
                if route.relay:
                    self._read_from_relay(route.relay, route.base)
                else:
                    self._read_from_ranks(route)
            except SourceFailed as failure:
                _runtime.log(logging.INFO, "A source of weights has failed: %s", failure)
                deadline.waiting_for = f"the weights, whose last source failed: {failure}"
                if route.relay:
                    self._failed_relays.append(route.relay)
                    self._silent_relays += failure.is_silence
                else:
                    self._rank_failures[failure.ticket] += 1
                    self._silent_ranks += failure.is_silence
                    self._failed_relays, self._silent_relays = [], 0
                    self._failed_at = download.done
                    deadline.wait([], pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
        self._client.tell(m.Finished(download.version, self._staging.section.signature))

    def _join(self, relays: bool) -> m.Route:
        download, section = self._download, self._staging.section
        join = m.Join(
            download.version,
            section.signature,
            len(section.chunks),
            download.start_relay() if relays and self._staging.whole else None,
            download.base,
            self._failed_relays if self._silent_relays < _MOST_SILENT_RELAYS else None,
        )
        route = self._client.ask(join, self._deadline)
        if not isinstance(route, m.Route):
            raise VersionGone
        return route

    def _read_from_relay(self, ticket: str, base: str | None) -> None:
        upstream = Upstream(self._ep, self._staging, ticket, self._deadline)
        with contextlib.closing(upstream):
            self._download.run(upstream, upstream.delta() if base else None, self._deadline)

    def _read_from_ranks(self, route: m.Route) -> None:
        chunks = self._staging.chunks[self._download.done :]
        tickets = {ranks: self._choose(ranks, route) for ranks in {one.ranks for one in chunks}}
        parts = self._order_delta(tickets, route.base) if route.base else None
        if parts and sum(map(bool, parts)) < _SMALLEST_DELTA * len(chunks):
            # Nearly all is to be read in full, which a relay without the base can give too.
            self._download.base = None
            return
        # A rank that is slow to answer, as when a route is being set up, gets longer each time.
        patience = _runtime.SILENCE * (1 + self._silent_ranks)
        ranks = Ranks(self._ep, self._staging, tickets, patience, self._deadline)
        self._download.run(ranks, parts, self._deadline)

    def _choose(self, replicas: tuple[int, ...], route: m.Route) -> tuple[int, str]:
        """Takes a rank that has not failed, then one on this host, and then the one in turn."""
        turn, here = route.turn % len(replicas), host_id(self._ep.address)
        ranks = (*replicas[turn:], *replicas[:turn])
        if not (usable := [(rank, ticket) for rank in ranks if (ticket := route.ranks[rank])]):
            raise SourceFailed(None, f"trainer rank {replicas[0]} has ended, or lost its snapshot")
        return min(usable, key=lambda one: (self._rank_failures[one[1]], host_id(one[1]) != here))

    def _order_delta(self, tickets: dict[tuple[int, ...], tuple[int, str]], base: str) -> Parts:
        """Has the ranks make deltas. The chunks of a rank that makes none in time have None."""
        chunks, indices = self._staging.chunks, defaultdict[int, list[int]](list)
        for index in range(self._download.done, len(chunks)):
            indices[tickets[chunks[index].ranks][0]].append(index)
        request = m.DeltaRequest(self._download.version, base, {})
        for rank, its_indices in indices.items():
            spans = [
                self._staging.spans(index, rank, self._positions[rank]) for index in its_indices
            ]
            request.chunks[rank] = np.concatenate(spans), list(map(len, spans))

        tables, parts = {}, list[DeltaPart | None]([None] * len(chunks))
        answered, serial = set(), self._client.next_serial()
        try:
            for ready in self._client.answers(request, serial, self._delta_seconds, self._deadline):
                assert isinstance(ready, m.DeltaReady)
                answered.add(ready.rank)
                if ready.ticket:
                    fetch = self._ep.ifetch(ready.ticket, select=_deltas.TABLE)
                    tables[ready.rank] = ready.ticket, fetch
                if len(answered) == len(indices):
                    break
        except PeerLost:
            pass
        end = _runtime.now() + _runtime.SILENCE
        for rank, (ticket, fetch) in tables.items():
            while not fetch.done() and _runtime.now() < end:
                self._deadline.wait([fetch])
            try:
                table = fetch.wait(0)
            except (PeerLost, TicketExpired, TransferTimeout):
                fetch.cancel()
                continue
            for index, part in zip(indices[rank], parts_of(ticket, table), strict=True):
                parts[index] = part
        return parts
