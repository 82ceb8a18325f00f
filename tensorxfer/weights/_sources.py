"""The two kinds of source from which a section is read: the trainer's ranks, and a relay.

A relay publishes all of its staging copy at once, and raises the publication's watermark as each
chunk is completed. Its readers post their fetches ahead, and its engine answers each when the
watermark has reached that chunk. So no news of chunks passes through the leader or through Python.
The relay releases the publication before it overwrites a chunk that is below the watermark.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorxfer.address import owner_of
from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import Closed, LimitExceeded, PeerLost, TicketExpired, TransferError
from tensorxfer.transfer import Transfer
from tensorxfer.weights import _deltas, _runtime
from tensorxfer.weights._runtime import Deadline
from tensorxfer.weights._staging import Staging

_LONGEST_TICKET = 512
_FINISHED = 255  # the heartbeat of a relay that has every chunk, and needs no thread any more
_POLL_INTERVAL = 2 * _runtime.TICK


def _watermark(chunks: int) -> int:
    """A relay's watermark is 0 until it knows whether it has a delta."""
    return 1 + chunks


class SourceFailed(Exception):
    def __init__(self, ticket: str | None, reason: str, is_silence: bool = False) -> None:
        super().__init__(reason)
        self.ticket, self.is_silence = ticket, is_silence


class DeltaPart(NamedTuple):
    """Where the entries of one chunk are published."""

    ticket: str
    start: int
    entries: int
    checksum: int


Parts = Sequence[DeltaPart | None]
"""For each chunk, where its delta is, unless it is to be read in full."""


def parts_of(ticket: str, table: Mapping[str, Any]) -> Iterator[DeltaPart | None]:
    start = 0
    for count, checksum in zip(table["counts"].tolist(), table["checksums"].tolist(), strict=True):
        yield None if count == _deltas.DENSE else DeltaPart(ticket, start, count, checksum)
        start += max(count, 0)


class Relay:
    """What a subscriber publishes of one version of one section."""

    def __init__(self, ep: Endpoint, staging: Staging) -> None:
        self._ep, self._chunks = ep, len(staging.chunks)
        self._heartbeat = np.zeros(1, np.uint8)
        # The size of the entries is not known yet, so they get a publication of their own.
        self._delta: dict[str, Any] = {
            "ticket": np.zeros(_LONGEST_TICKET, np.uint8),
            "counts": np.full(self._chunks, _deltas.DENSE, np.int64),
            "checksums": np.zeros(self._chunks, np.uint64),
        }
        value = {"bytes": staging.buffer.flat, "heartbeat": self._heartbeat, "delta": self._delta}
        self.ticket = str(ep.publish(value))
        self._tickets = [self.ticket]
        self._has_begun = False

    def beat(self) -> None:
        if self._heartbeat[0] != _FINISHED:
            self._heartbeat[0] = int(_runtime.now() / _runtime.TICK) % _FINISHED

    def offer_delta(self, counts: Sequence[int], checksums: Sequence[int], entries: Any) -> None:
        """It has no effect once a reader may have seen that there is no delta."""
        if not self._has_begun:
            self._tickets.append(ticket := str(self._ep.publish({"entries": entries})))
            self._delta["ticket"][: len(ticket)] = list(ticket.encode())
            self._delta["counts"][:] = counts
            self._delta["checksums"][:] = np.array(checksums, np.uint64)

    def complete(self, chunks: int) -> None:
        """Lets readers have this many of the first chunks."""
        self._has_begun = True
        for ticket in self._tickets:
            self._ep._raise_watermark(ticket, _watermark(chunks))
        if chunks == self._chunks:
            self._heartbeat[0] = _FINISHED

    def close(self) -> None:
        with contextlib.suppress(Closed):
            for ticket in self._tickets:
                self._ep.release(ticket)


class Source:
    """Starts the fetches of a section, and notices when their owner fails or falls silent."""

    def __init__(self, ep: Endpoint, staging: Staging, patience: float, deadline: Deadline) -> None:
        self._ep, self._staging, self._patience, self._deadline = ep, staging, patience, deadline

    def fetch_chunk(self, index: int) -> tuple[str, Transfer]:
        """Returns the ticket that it uses, and the fetch."""
        raise NotImplementedError

    def fetch_entries(self, ticket: str, start: int, into: Any, chunks: range) -> Transfer:
        select = {"entries": slice(start, start + into.size)}
        return self._ep._ifetch_after(ticket, self._needed(chunks.stop), select, {"entries": into})

    def wait(self, ticket: str, fetch: Transfer, moved: Callable[[], int]) -> Any:
        """Returns the fetch's result. `moved` gives the progress of all the fetches in flight."""
        heard, before = _runtime.now(), 0
        while not self._deadline.wait([fetch]):
            if before != (before := moved()) or self._is_alive():
                heard = _runtime.now()
            elif _runtime.now() - heard > self._patience:
                raise SourceFailed(ticket, f"{owner_of(ticket)} does not answer", is_silence=True)
        return self._result(ticket, fetch)

    def _result(self, ticket: str, fetch: Transfer) -> Any:
        try:
            return fetch.wait()
        except TransferError as error:
            if not self._is_its_fault(error):
                raise
            raise SourceFailed(ticket, str(error).splitlines()[0].rstrip(".")) from None

    def _needed(self, chunks: int) -> int:
        """The watermark at which the source has this many of the first chunks."""
        return 0

    def _is_alive(self) -> bool:
        """Whether it has shown since the last call that it is working, other than by its bytes."""
        return False

    def _is_its_fault(self, error: TransferError) -> bool:
        return isinstance(error, PeerLost | TicketExpired)


class Ranks(Source):
    """The trainer. `tickets` says which rank is read for each set of replicas, and its ticket."""

    def __init__(
        self,
        ep: Endpoint,
        staging: Staging,
        tickets: Mapping[tuple[int, ...], tuple[int, str]],
        patience: float,
        deadline: Deadline,
    ) -> None:
        super().__init__(ep, staging, patience, deadline)
        self._tickets = tickets

    def fetch_chunk(self, index: int) -> tuple[str, Transfer]:
        ranks = self._staging.chunks[index].ranks
        rank, ticket = self._tickets[ranks]
        select, into = self._staging.as_reads(index, ranks.index(rank))
        return ticket, self._ep._ifetch_after(ticket, 0, select, into)


class Upstream(Source):
    """Another subscriber's `Relay`."""

    def __init__(self, ep: Endpoint, staging: Staging, ticket: str, deadline: Deadline) -> None:
        super().__init__(ep, staging, _runtime.SILENCE, deadline)
        self._ticket = ticket
        self._heartbeat: int | None = None
        self._poll: Transfer | None = None
        self._polled = _runtime.now()
        self._lookup: Transfer | None = None

    def close(self) -> None:
        with contextlib.suppress(Closed):
            for fetch in filter(None, (self._poll, self._lookup)):
                fetch.cancel()

    def delta(self) -> Parts | None:
        """Waits until the relay knows whether it has a delta, and returns that."""
        self._lookup = self._ep._ifetch_after(self._ticket, _watermark(0), {"delta": ...})
        delta = self.wait(self._ticket, self._lookup, lambda: 0)["delta"]
        ticket = delta["ticket"].tobytes().rstrip(b"\0").decode()
        return list(parts_of(ticket, delta)) if ticket else None

    def fetch_chunk(self, index: int) -> tuple[str, Transfer]:
        chunk = self._staging.chunks[index]
        select = {"bytes": slice(chunk.position, chunk.position + chunk.size)}
        into = {"bytes": self._staging.as_bytes(index)}
        return self._ticket, self._ep._ifetch_after(
            self._ticket, _watermark(index + 1), select, into
        )

    def _needed(self, chunks: int) -> int:
        return _watermark(chunks)

    def _is_alive(self) -> bool:
        """A relay's engine answers even while its thread is stuck, so the heartbeat has to move."""
        is_alive = False
        if self._poll and self._poll.done():
            poll, self._poll = self._poll, None
            heartbeat = int(self._result(self._ticket, poll)["heartbeat"][0])
            is_alive = heartbeat == _FINISHED or self._heartbeat not in (None, heartbeat)
            self._heartbeat = heartbeat
        if not self._poll and _runtime.now() - self._polled >= _POLL_INTERVAL:
            self._poll = self._ep.ifetch(self._ticket, select={"heartbeat": ...})
            self._polled = _runtime.now()
        return is_alive

    def _is_its_fault(self, error: TransferError) -> bool:
        """A relay may also be on a route that this endpoint does not allow."""
        return not isinstance(error, Closed | LimitExceeded)
