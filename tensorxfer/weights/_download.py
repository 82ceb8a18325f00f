"""`Download`, which brings one section to one version, from one source after another."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorxfer.address import owner_of
from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import Closed
from tensorxfer.transfer import Transfer
from tensorxfer.weights import _deltas, _runtime
from tensorxfer.weights._runtime import Deadline
from tensorxfer.weights._sources import DeltaPart, Ranks, Relay, Upstream, silence_of
from tensorxfer.weights._staging import WINDOW, Staging

_CHUNKS_PER_DELTA_FETCH = 8  # their entries are few, so the cost of a fetch would dominate
_CANCEL_SECONDS = 0.5

Parts = Sequence[DeltaPart | None]
"""For each chunk, where its delta is, unless it is to be read in full."""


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
        self._counts = [part.entries if part else _deltas.DENSE for part in parts]
        self._checksums = [part.checksum if part else 0 for part in parts]
        self.starts = list(itertools.accumulate((max(n, 0) for n in self._counts), initial=0))
        self.entries = np.zeros(self.starts[-1], _deltas.ENTRY)

    def published(self) -> dict[str, object]:
        counts, checksums = np.array(self._counts, np.int64), np.array(self._checksums, np.uint64)
        return {"counts": counts, "checksums": checksums, "entries": self.entries}

    def matching(self, parts: Parts) -> Parts:
        """Another source may have another delta, if replicas differ or a rank has made none."""
        return [
            part if part and (part.entries, part.checksum) == ours else None
            for part, ours in zip(
                parts, zip(self._counts, self._checksums, strict=True), strict=True
            )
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
        if not self.relay:
            self.relay = Relay(self._ep, self.staging)
            self.relay.complete(slice(self.done))
        return self.relay.ticket

    def stop_relay(self) -> None:
        if relay := self.relay:
            relay.close()
            self.relay = None

    def run(self, source: Ranks | Upstream, parts: Parts | None, deadline: Deadline) -> None:
        """Reads the rest of the section. Raises SourceFailed if another source is needed."""
        count, fetches = len(self.staging.chunks), self._fetches
        if parts and not self._delta:
            self._delta = _Delta(parts)
        parts = self._delta.matching(parts) if parts and self._delta else [None] * count
        if self.relay:
            self.relay.offer_delta(self._delta.published() if self._delta else None)
        source.heard, moved = _runtime.now(), 0
        try:
            while self.done < count:
                started = fetches[-1].chunks.stop if fetches else self.done
                if started < source.available and len(fetches) < WINDOW:
                    fetches.append(self._start(source, parts, started))
                elif fetches and (not fetches[0].transfer or fetches[0].transfer.done()):
                    self._finish(source, parts, deadline)
                    source.heard, moved = _runtime.now(), 0
                else:
                    wants_more = len(fetches) < WINDOW and started < count
                    source.wait(fetches[0].transfer if fetches else None, wants_more, deadline)
                    moved = self._check_progress(source, moved, deadline)
        except BaseException:
            self._cancel()
            raise
        self.staging.check_ties()
        self.staging.version = self.version

    def _start(self, source: Ranks | Upstream, parts: Parts, index: int) -> _Fetch:
        if not (first := parts[index]):
            return self._start_full(source, index)
        assert self._delta
        # The fetch takes in later chunks whose entries follow these in the same publication.
        stop, end = index + 1, first.start + first.entries
        limit = min(
            index + (_CHUNKS_PER_DELTA_FETCH if self.staging.whole else 1), source.available
        )
        while stop < limit and (part := parts[stop]) and part[:2] == (first.ticket, end):
            stop, end = stop + 1, end + part.entries
        entries = self._delta.entries[self._delta.starts[index] : self._delta.starts[stop]]
        transfer = None
        if entries.size:
            select, into = {"entries": slice(first.start, end)}, {"entries": entries}
            transfer = self._ep.ifetch(first.ticket, select=select, into=into)
        return _Fetch(range(index, stop), True, first.ticket, transfer, entries.nbytes)

    def _start_full(self, source: Ranks | Upstream, index: int) -> _Fetch:
        if self.staging.whole:
            self.staging.version = None
        size = self.staging.chunks[index].size
        return _Fetch(range(index, index + 1), False, *source.fetch(index), size)

    def _finish(self, source: Ranks | Upstream, parts: Parts, deadline: Deadline) -> None:
        """Completes the first chunk of the oldest fetch, which has ended."""
        fetch, index = self._fetches.popleft(), self.done
        if fetch.transfer:
            source.result(fetch.ticket, fetch.transfer)
            self.received[owner_of(fetch.ticket)] += fetch.size
            self.used_tcp = self.used_tcp or "tcp" in fetch.transfer.routes
        if rest := fetch.chunks[1:]:
            self._fetches.appendleft(fetch._replace(chunks=rest, transfer=None))
        if fetch.is_delta and not self._patch(index, parts[index]):
            self._fetches.appendleft(self._start_full(source, index))
            return
        if not self.staging.whole:
            self.staging.version = None
            self.staging.store([index])
        self.done += 1
        if self.relay:
            self.relay.complete(index)
        self._most_moved = 0
        deadline.progress()

    def _patch(self, index: int, part: DeltaPart | None) -> bool:
        """An unstaged subscriber patches a copy, so it writes `into` only if its base was right."""
        assert part
        assert self._delta
        if self.staging.whole:
            self.staging.version = None
        else:
            self.staging.load(index)
        entries = self._delta.entries[self._delta.starts[index] : self._delta.starts[index + 1]]
        with self.staging.editing(index) as chunk:
            is_right = _deltas.patch(chunk, entries, part.checksum)
        self.used_delta |= is_right
        return is_right

    def _check_progress(self, source: Ranks | Upstream, before: int, deadline: Deadline) -> int:
        """Returns how many bytes of the fetches in flight have moved."""
        moved = sum(fetch.transfer.progress[0] for fetch in self._fetches if fetch.transfer)
        if moved > self._most_moved:  # bytes that move again after a failure are no progress
            self._most_moved = moved
            deadline.progress()
        if moved != before:
            source.heard = _runtime.now()
        elif _runtime.now() - source.heard > source.patience:
            raise silence_of(
                source.ticket if isinstance(source, Upstream) else self._fetches[0].ticket
            )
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
