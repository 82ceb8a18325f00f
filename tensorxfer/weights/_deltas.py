"""Deltas: the words of each chunk that differ between two versions, and the chunk's checksum.

A rank compares two snapshots once, which gives a mask. From that it makes one delta for each
distinct section that subscribers read. csrc/memory/delta.h has the loops and the encoding.

A delta is published as a dict: its `entries`, and for each chunk its number of entries (`counts`)
and the checksum of its new bytes (`checksums`).
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorxfer import _core
from tensorxfer.endpoint import Endpoint
from tensorxfer.weights import _layout, _runtime
from tensorxfer.weights import _messages as m
from tensorxfer.weights._buffer import Buffer
from tensorxfer.weights._libraries import Bytes
from tensorxfer.weights._snapshots import Snapshot

DENSE = -1
"""The count of a chunk that is to be read in full."""
ENTRY = np.dtype(np.uint32)
TABLE = {"counts": ..., "checksums": ...}
"""Selects all of a delta but its entries."""
_LARGEST_SHARE = 1 / 2  # of a chunk's bytes that its entries may take


def checksum(data: Bytes) -> int:
    import xxhash  # only deltas need it

    return xxhash.xxh3_64_intdigest(data.data)


def make_delta(
    new: Buffer, mask: Bytes, spans: NDArray[np.int64], spans_per_chunk: list[int]
) -> dict[str, NDArray[Any]]:
    counts, checksums, entries = [], [], [np.empty(0, ENTRY)]
    for chunk in np.split(spans, np.cumsum(spans_per_chunk)[:-1]):
        packed = _pack(new, chunk)
        room = np.empty(int(packed.size * _LARGEST_SHARE) // ENTRY.itemsize, ENTRY)
        counts.append(count := _core.encode_delta(mask, chunk, packed, room))
        checksums.append(0 if count == DENSE else checksum(packed))
        entries.append(room[: max(count, 0)].copy())
    return {
        "counts": np.array(counts, np.int64),
        "checksums": np.array(checksums, np.uint64),
        "entries": np.concatenate(entries),
    }


def _pack(buffer: Buffer, spans: NDArray[np.int64]) -> Bytes:
    parts = [
        buffer.read(start, (rows, width), (pitch, 1)).ravel()
        for start, pitch, rows, width in spans.tolist()
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def patch(chunk: Bytes, entries: NDArray[np.uint32], expected: int) -> bool:
    """Returns whether the result is the trainer's."""
    return _core.apply_delta(entries, chunk) and checksum(chunk) == expected


class _Job(NamedTuple):
    order: m.DeltaOrder
    new: Snapshot
    base: Snapshot


class DeltaMaker:
    """Makes a rank's deltas on a thread of its own, so that `publish` never waits for one.

    `publish` may overwrite a snapshot meanwhile. So a result counts only if both snapshots are
    still unreleased afterwards, which is checked under the rank's `lock`.
    """

    def __init__(self, ep: Endpoint, lock: Any, answer: Callable[[m.DeltaOrder, str | None], None]):
        self._ep, self._lock, self._answer = ep, lock, answer
        self._jobs: deque[_Job] = deque()
        self._working = False

    def submit(self, order: m.DeltaOrder, new: Snapshot, base: Snapshot) -> None:
        with self._lock:
            if not self._working:
                _runtime.start_thread("tx-deltas", self._run)
            self._working = True
            self._jobs.append(_Job(order, new, base))

    def _run(self) -> None:
        while True:
            with self._lock:
                self._working = bool(self._jobs)
                if not self._working:
                    return
                job = self._jobs.popleft()
            ticket = None
            try:
                ticket = self._make(*job)
            except Exception:
                _runtime.log(logging.WARNING, "A delta failed, so all is sent.", exc_info=True)
            self._answer(job.order, ticket)

    def _make(self, order: m.DeltaOrder, new: Snapshot, base: Snapshot) -> str | None:
        key = base.ticket, _layout.digest(order.spans.tobytes() + repr(order.counts).encode())
        if key not in new.deltas and not (new.released or base.released):
            buffer, mask = new.storage.buffer, new.changes.get(base.ticket)
            with buffer.own_stream():
                if mask is None:
                    mask = buffer.changes_since(base.storage.buffer)
                    if base.released:
                        return None
                    new.changes[base.ticket] = mask
                delta = make_delta(buffer, mask, order.spans, order.counts)
            with self._lock:
                if not new.released:
                    new.deltas[key] = str(self._ep.publish(delta))
        return new.deltas.get(key)
