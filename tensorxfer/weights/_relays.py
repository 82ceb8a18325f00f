"""Chooses the relay from which each subscriber reads a section. It does no I/O.

Subscribers form a chain, in which each host's link carries the section once in each direction. A
subscriber reads only from one that joined before it or has finished, so there is never a cycle.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from tensorxfer.address import host_id, is_loopback

_CHUNKS_PER_HOP = 2  # how far a subscriber lags behind its relay


@dataclass(eq=False)
class _Member:
    host: str
    ticket: str | None
    order: int
    serves_other_hosts: bool
    base: str | None = None
    depth: int = 0
    uplink: str | None = None
    """The other host that it is reading from."""
    finished: bool = False
    failed: bool = False


class Relays:
    """The subscribers that read one section of one version, or have read it."""

    def __init__(self, chunks: int) -> None:
        self._chunks = chunks
        self._members: dict[str, _Member] = {}
        self._readers: Counter[str] = Counter()  # how many use each host's link
        self._order = itertools.count()

    def join(
        self,
        client: str,
        address: str,
        ticket: str | None,
        base: str | None,
        avoid: Collection[str] | None,
    ) -> str | None:
        """Returns the ticket of the client's relay, or None if it is to read from the trainer."""
        member = self._members.get(client)
        if not member or member.ticket != ticket:
            self.remove(client)
            member = _Member(host_id(address), ticket, next(self._order), not is_loopback(address))
            self._members[client] = member
        self._detach(member)
        member.base, member.depth, member.failed, member.finished = base, 0, False, False
        if avoid is None:
            return None
        for other in self._members.values() if avoid else ():
            if other.ticket in avoid:
                other.failed = True
                self._detach(other)
        if not (relay := self._choose(member)):
            return None
        member.depth = relay.depth + 1
        if relay.host != member.host:
            member.uplink = relay.host
            self._readers[relay.host] += 1
        return relay.ticket

    def _choose(self, member: _Member) -> _Member | None:
        relays = [
            other
            for other in self._members.values()
            if other.ticket and not other.failed and (other.finished or other.order < member.order)
        ]
        if neighbours := [other for other in relays if other.host == member.host]:
            return min(neighbours, key=lambda other: other.depth)
        # The cost is in units of one chunk's time. A second reader of a link doubles the time of
        # the whole section, so the chain branches only once its delay has grown to that much.
        return min(
            (one for one in relays if one.serves_other_hosts and member.base in (None, one.base)),
            key=lambda one: self._readers[one.host] * self._chunks + one.depth * _CHUNKS_PER_HOP,
            default=None,
        )

    def finish(self, client: str) -> None:
        if member := self._members.get(client):
            self._detach(member)
            member.finished, member.failed, member.depth = True, False, 0

    def interrupt(self, client: str) -> None:
        """The client has stopped reading. If it has the whole section, it is still a relay."""
        if (member := self._members.get(client)) and not member.finished:
            self.remove(client)

    def remove(self, client: str) -> None:
        if member := self._members.pop(client, None):
            self._detach(member)

    def _detach(self, member: _Member) -> None:
        if member.uplink:
            self._readers[member.uplink] -= 1
            member.uplink = None
