"""`Download`, which brings one section to one version, from one source after another."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorxfer.address import owner_of
from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import Closed
from tensorxfer.transfer import Transfer
from tensorxfer.weights import _deltas, _runtime
from tensorxfer.weights._runtime import Deadline
from tensorxfer.weights._sources import Parts, Relay, Source
from tensorxfer.weights._staging import WINDOW, Staging

# A chunk has few entries, so one fetch takes those of several, until it has reached either bound.
_DELTA_FETCH_CHUNKS, _DELTA_FETCH_ENTRIES = 16, 2**14
_CANCEL_SECONDS = 0.5


class _Fetch(NamedTuple):
    """Of one chunk's bytes, or of the entries of some chunks."""

    chunks: range
    is_delta: bool
    ticket: str
    transfer: Transfer | None
    size: int


class _Delta:
    """The entries that a subscriber receives, laid out as it passes them on."""

    def __init__(self, parts: Parts) -> None:
        self.counts = [part.entries if part else _deltas.DENSE for part in parts]
        self.checksums = [part.checksum if part else 0 for part in parts]
        self._starts = list(itertools.accumulate((max(n, 0) for n in self.counts), initial=0))
        self.entries = np.zeros(self._starts[-1], _deltas.ENTRY)

    def of(self, chunks: range) -> NDArray[np.uint32]:
        return self.entries[self._starts[chunks.start] : self._starts[chunks.stop]]

    def matching(self, parts: Parts) -> Parts:
        """Another source may have another delta, if replicas differ or a rank has made none."""
        return [
            part if part and (part.entries, part.checksum) == (count, checksum) else None
            for part, count, checksum in zip(parts, self.counts, self.checksums, strict=True)
        ]


class Download:
    """Chunks are completed in order. What is complete stays when a source fails, or a call ends."""

    def __init__(self, ep: Endpoint, staging: Staging, version: str, base: str | None) -> None:
        self._ep, self.staging, self.version = ep, staging, version
        self.base = base
        """The version that the chunks from `done` on still have, if a delta is wanted."""
        self.done = 0
        self.received: Counter[str] = Counter()
        """The bytes from each source."""
        self.used_delta = False
        self.used_tcp = False
        self.relay: Relay | None = None
        self._delta: _Delta | None = None
        self._fetches: deque[_Fetch] = deque()
        self._most_moved = 0

    def start_relay(self) -> str:
        self.relay = self.relay or Relay(self._ep, self.staging)
        return self.relay.ticket

    def stop_relay(self) -> None:
        if relay := self.relay:
            relay.close()
            self.relay = None

    def run(self, source: Source, parts: Parts | None, deadline: Deadline) -> None:
        """Reads the rest of the section. Raises SourceFailed if another source is needed."""
        count, fetches = len(self.staging.chunks), self._fetches
        if parts and not self._delta:
            self._delta = _Delta(parts)
        parts = self._delta.matching(parts) if parts and self._delta else [None] * count
        if self.relay:
            if delta := self._delta:
                self.relay.offer_delta(delta.counts, delta.checksums, delta.entries)
            self.relay.complete(self.done)
        try:
            while self.done < count:
                started = fetches[-1].chunks.stop if fetches else self.done
                if started < count and len(fetches) < WINDOW:
                    fetches.append(self._start(source, parts, started))
                else:
                    self._finish(source, deadline)
        except BaseException:
            self._cancel()
            raise
        self.staging.check_ties()
        self.staging.version = self.version

    def _start(self, source: Source, parts: Parts, index: int) -> _Fetch:
        if not (first := parts[index]):
            return self._start_full(source, index)
        assert self._delta
        stop, end = index + 1, first.start + first.entries
        for part in parts[stop : index + _DELTA_FETCH_CHUNKS] if self.staging.whole else ():
            follows = part and (part.ticket, part.start) == (first.ticket, end)
            if not (part and follows) or end - first.start >= _DELTA_FETCH_ENTRIES:
                break
            stop, end = stop + 1, end + part.entries
        chunks = range(index, stop)
        entries = self._delta.of(chunks)
        fetch = (
            source.fetch_entries(first.ticket, first.start, entries, chunks)
            if entries.size
            else None
        )
        return _Fetch(chunks, True, first.ticket, fetch, entries.nbytes)

    def _start_full(self, source: Source, index: int) -> _Fetch:
        if self.staging.whole:
            self.staging.version = None
        size = self.staging.chunks[index].size
        return _Fetch(range(index, index + 1), False, *source.fetch_chunk(index), size)

    def _finish(self, source: Source, deadline: Deadline) -> None:
        """Waits for the oldest fetch, and completes its first chunk."""
        fetch, index = self._fetches[0], self.done
        if fetch.transfer:
            source.wait(fetch.ticket, fetch.transfer, lambda: self._moved(deadline))
            self.received[owner_of(fetch.ticket)] += fetch.size
            self.used_tcp = self.used_tcp or "tcp" in fetch.transfer.routes
        else:
            deadline.next_wait()
        self._fetches.popleft()
        if rest := fetch.chunks[1:]:
            self._fetches.appendleft(fetch._replace(chunks=rest, transfer=None))
        if fetch.is_delta and not self._patch(index):
            self._fetches.appendleft(self._start_full(source, index))
            return
        if not self.staging.whole:
            self.staging.version = None
            self.staging.store([index])
        self.done, self._most_moved = index + 1, 0
        if self.relay:
            self.relay.complete(self.done)
        deadline.progress()

    def _patch(self, index: int) -> bool:
        """An unstaged subscriber patches a copy, so it writes `into` only if its base was right."""
        assert self._delta
        if self.staging.whole:
            self.staging.version = None
        else:
            self.staging.load(index)
        entries, expected = self._delta.of(range(index, index + 1)), self._delta.checksums[index]
        with self.staging.editing(index) as chunk:
            is_right = _deltas.patch(chunk, entries, expected)
        self.used_delta |= is_right
        return is_right

    def _moved(self, deadline: Deadline) -> int:
        moved = sum(fetch.transfer.progress[0] for fetch in self._fetches if fetch.transfer)
        if moved > self._most_moved:  # bytes that move again after a failure are no progress
            self._most_moved = moved
            deadline.progress()
        return moved

    def _cancel(self) -> None:
        """A backend's read may be impossible to stop. The buffer is then left to that read."""
        transfers = [fetch.transfer for fetch in self._fetches if fetch.transfer]
        self._fetches.clear()
        have_ended = False
        try:
            with contextlib.suppress(Closed):
                for transfer in transfers:
                    transfer.cancel()
                have_ended = all(_runtime.first_done([one], _CANCEL_SECONDS) for one in transfers)
        finally:
            if not have_ended:
                self.stop_relay()
                self.done, self.base, self._delta = 0, None, None
                self.staging.abandon_buffer()
