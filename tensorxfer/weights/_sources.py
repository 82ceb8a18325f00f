"""The two kinds of source from which a section is read: the trainer's ranks, and a relay.

A relay publishes its staging copy as `bytes`, along with a `status` that its readers poll. So no
news of chunks passes through the leader, and a relay that has finished needs no thread. A reader
fetches a chunk only once its flag is set, and the relay releases the publication before it
overwrites a chunk whose flag is set.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorxfer.address import owner_of
from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import (
    Closed,
    LimitExceeded,
    PeerLost,
    TicketExpired,
    TransferError,
)
from tensorxfer.transfer import Transfer
from tensorxfer.weights import _deltas, _runtime
from tensorxfer.weights._runtime import Deadline
from tensorxfer.weights._staging import Staging

# The status has a heartbeat, what the relay has of a delta, and then a flag for each chunk. Each is
# one byte, so a fetch that overlaps a change sees either the old value or the new one.
_BEAT, _DELTA, _FLAGS = range(3)
_UNKNOWN, _NONE, _PUBLISHED = range(3)
_LONGEST_TICKET = 512
_POLLS_PER_CHUNK = 3
_SHORTEST_POLL, _LONGEST_POLL = 0.0003, 0.05  # seconds


class SourceFailed(Exception):
    def __init__(self, ticket: str | None, reason: str, is_silence: bool = False) -> None:
        super().__init__(reason)
        self.ticket, self.is_silence = ticket, is_silence


def silence_of(ticket: str) -> SourceFailed:
    return SourceFailed(ticket, f"{owner_of(ticket)} does not answer", is_silence=True)


class DeltaPart(NamedTuple):
    """Where the entries of one chunk are published."""

    ticket: str
    start: int
    entries: int
    checksum: int


def parts_of(ticket: str, table: Mapping[str, Any]) -> Iterator[DeltaPart | None]:
    start = 0
    for count, checksum in zip(table["counts"].tolist(), table["checksums"].tolist(), strict=True):
        yield None if count == _deltas.DENSE else DeltaPart(ticket, start, count, checksum)
        start += max(count, 0)


class Relay:
    """What a subscriber publishes of one version of one section."""

    def __init__(self, ep: Endpoint, staging: Staging) -> None:
        self._ep = ep
        self._status = np.zeros(_FLAGS + len(staging.chunks), np.uint8)
        self._delta = np.zeros(_LONGEST_TICKET, np.uint8)
        value = {"status": self._status, "delta": self._delta, "bytes": staging.buffer.flat}
        self.ticket = str(ep.publish(value))
        self._tickets = [self.ticket]

    def beat(self) -> None:
        self._status[_BEAT] = int(_runtime.now() / _runtime.TICK) % 256

    def complete(self, chunks: int | slice) -> None:
        self._status[_FLAGS:][chunks] = 1

    def offer_delta(self, delta: Mapping[str, Any] | None) -> None:
        if self._status[_DELTA] != _UNKNOWN:
            return
        if delta:
            self._tickets.append(ticket := str(self._ep.publish(delta)))
            self._delta[: len(ticket)] = list(ticket.encode())
        self._status[_DELTA] = _PUBLISHED if delta else _NONE

    def close(self) -> None:
        with contextlib.suppress(Closed):
            for ticket in self._tickets:
                self._ep.release(ticket)


class Ranks:
    """The trainer, of which one rank is read for each set of replicas."""

    def __init__(
        self,
        ep: Endpoint,
        staging: Staging,
        tickets: Mapping[tuple[int, ...], tuple[int, str]],
        patience: float,
    ) -> None:
        self._ep, self._staging, self.tickets, self.patience = ep, staging, tickets, patience
        self.available = len(staging.chunks)
        self.heard = _runtime.now()

    def fetch(self, index: int) -> tuple[str, Transfer]:
        ranks = self._staging.chunks[index].ranks
        rank, ticket = self.tickets[ranks]
        select, into = self._staging.as_reads(index, ranks.index(rank))
        return ticket, self._ep.ifetch(ticket, select=select, into=into)

    def wait(self, transfer: Transfer | None, wants_more: bool, deadline: Deadline) -> None:
        deadline.wait([transfer] if transfer else [])

    def result(self, ticket: str, transfer: Transfer) -> Any:
        try:
            return transfer.wait()
        except (PeerLost, TicketExpired) as error:
            raise SourceFailed(ticket, str(error).splitlines()[0]) from None


class Upstream:
    """Another subscriber's `Relay`."""

    patience = _runtime.SILENCE

    def __init__(self, ep: Endpoint, staging: Staging, ticket: str) -> None:
        self._ep, self._staging, self.ticket = ep, staging, ticket
        self.available = 0
        self.heard = self._polled = self._advanced = _runtime.now()
        self._chunk_seconds = 0.0
        self._beat, self._delta = -1, _UNKNOWN
        self._poll: Transfer | None = None
        self._lookup: Transfer | None = None

    def close(self) -> None:
        with contextlib.suppress(Closed):
            for transfer in filter(None, (self._poll, self._lookup)):
                transfer.cancel()

    def fetch(self, index: int) -> tuple[str, Transfer]:
        chunk = self._staging.chunks[index]
        select = {"bytes": slice(chunk.position, chunk.position + chunk.size)}
        into = {"bytes": self._staging.as_bytes(index)}
        return self.ticket, self._ep.ifetch(self.ticket, select=select, into=into)

    def wait(self, transfer: Transfer | None, wants_more: bool, deadline: Deadline) -> None:
        """Waits once for the transfer, and meanwhile polls the relay when that is due."""
        now = _runtime.now()
        due = self._polled + self._interval(now) if wants_more else self.heard + _runtime.TICK
        if not self._poll and (now >= due or self._beat < 0):
            self._poll, self._polled = self._ep.ifetch(self.ticket, select={"status": ...}), now
        waits = [one for one in (self._poll, transfer) if one]
        done = deadline.wait(waits, _runtime.TICK if self._poll else max(due - now, _SHORTEST_POLL))
        if self._poll and done is self._poll:
            poll, self._poll = self._poll, None
            self._read_status(self.result(self.ticket, poll)["status"])

    def _interval(self, now: float) -> float:
        seconds = max(self._chunk_seconds, now - self._advanced) / _POLLS_PER_CHUNK
        return min(max(seconds, _SHORTEST_POLL), _LONGEST_POLL)

    def _read_status(self, status: Any) -> None:
        now, flags = _runtime.now(), status[_FLAGS:]
        available = len(flags) if flags.all() else int(flags.argmin())
        if available == len(flags) or status[_BEAT] != self._beat:
            self.heard = now
        if available > self.available:
            seconds = (now - self._advanced) / (available - self.available)
            self._chunk_seconds += (seconds - self._chunk_seconds) / 4 if self.available else 0
            self.available, self._advanced = available, now
        self._beat, self._delta = int(status[_BEAT]), status[_DELTA]

    def delta(self, deadline: Deadline) -> list[DeltaPart | None] | None:
        """Waits until the relay knows whether it has a delta, and returns that."""
        while self._delta == _UNKNOWN:
            self._wait_or_give_up(None, deadline)
        if self._delta == _NONE:
            return None
        text = self._get(self.ticket, {"delta": ...}, deadline)["delta"]
        ticket = text.tobytes().rstrip(b"\0").decode()
        return list(parts_of(ticket, self._get(ticket, _deltas.TABLE, deadline)))

    def _get(self, ticket: str, select: Any, deadline: Deadline) -> Any:
        fetch = self._lookup = self._ep.ifetch(ticket, select=select)
        while not fetch.done():
            self._wait_or_give_up(fetch, deadline)
        return self.result(ticket, fetch)

    def _wait_or_give_up(self, transfer: Transfer | None, deadline: Deadline) -> None:
        self.wait(transfer, not transfer, deadline)
        if _runtime.now() - self.heard > self.patience:
            raise silence_of(self.ticket)

    def result(self, ticket: str, transfer: Transfer) -> Any:
        try:
            return transfer.wait()
        except (Closed, LimitExceeded):
            raise
        except TransferError as error:
            raise SourceFailed(ticket, str(error).splitlines()[0]) from None
