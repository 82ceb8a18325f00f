"""Calls one backend directly, on a block of memory whose every byte is checked after a read."""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorxfer.backends import Read
from tensorxfer.testing import _native
from tensorxfer.testing._process import TIMEOUT

HOST = "127.0.0.1"
BLOCK = 2**23

Bytes = NDArray[np.uint8]


def random_bytes(size: int, seed: int = 0) -> Bytes:
    return np.random.PCG64(seed).random_raw(-(-size // 8)).view(np.uint8)[:size]


def expect_equal(actual: NDArray[Any], expected: NDArray[Any], when: str) -> None:
    assert actual.shape == expected.shape, f"{when}, {expected.shape} has become {actual.shape}"
    wrong = np.flatnonzero(actual != expected)
    assert not wrong.size, f"{when}, {wrong.size} bytes are wrong, from {wrong[0]} to {wrong[-1]}"


def eventually(condition: Callable[[], object], timeout: float = TIMEOUT) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0002)
    return True


class Range(NamedTuple):
    """A registration. `start` is its offset in the block, which was filled from `seed`."""

    start: int
    size: int
    address: int
    key: bytes
    seed: int


class Copy(NamedTuple):
    """The offsets are from the start of each range."""

    source: Range
    target: Range
    size: int
    source_offset: int = 0
    target_offset: int = 0


class Side:
    def __init__(self, name: str, seed: int) -> None:
        self._backend = _native.start(name, HOST)
        self.address = self._backend.address
        self._pages = mmap.mmap(-1, BLOCK, mmap.MAP_PRIVATE)
        self._block = np.frombuffer(self._pages, np.uint8)
        self._handles: dict[Range, Any] = {}
        self._connections: dict[int, tuple[Any, dict[Range, Any]]] = {}
        self._batches: list[Any] = []
        self.refill(seed)

    def refill(self, seed: int) -> None:
        """Maps new pages at the old address, as after a free and an allocation."""
        self._pages.madvise(mmap.MADV_DONTNEED)
        self._seed, self._expected = seed, random_bytes(BLOCK, seed)
        self._block[:] = self._expected

    def register(self, start: int = 0, size: int = BLOCK) -> Range:
        address = self._block.ctypes.data + start
        handle, key = self._backend.register(address, size)
        assert isinstance(key, bytes), f"a key is bytes, not {key!r}"
        registered = Range(start, size, address, key, self._seed)
        self._handles[registered] = handle
        return registered

    def deregister(self, registered: Range) -> None:
        self._backend.deregister(self._handles.pop(registered))

    def connect(self, address: bytes) -> int:
        assert isinstance(address, bytes), f"an address is bytes, not {address!r}"
        number = max(self._connections, default=0) + 1
        self._connections[number] = self._backend.connect(address), {}
        return number

    def disconnect(self, number: int) -> None:
        connection, attached = self._connections.pop(number)
        attached.clear()
        self._backend.disconnect(connection)

    def start(self, number: int, copies: Iterable[Copy]) -> None:
        """Starts a batch."""
        connection, attached = self._connections[number]
        reads, blocks = [], {}
        for source, target, size, skip, offset in copies:
            if source not in attached:
                attached[source] = self._backend.attach(connection, source.key)
            if source.seed not in blocks:
                blocks[source.seed] = random_bytes(BLOCK, source.seed)
            local = self._handles[target], target.address + offset
            reads.append(Read(*local, attached[source], source.address + skip, size))
            content = blocks[source.seed][source.start + skip :]
            self._expected[target.start + offset :][:size] = content[:size]
        self._batches.append(self._backend.read(connection, reads))

    def poll(self) -> bool:
        """Whether every batch has ended. The moment they have, the whole block must be right."""
        for _ in range(len(self._batches)):
            batch = self._batches.pop(0)  # one that raises has ended too
            if not self._backend.poll(batch):
                self._batches.append(batch)
        if not self._batches:
            expect_equal(self._block, self._expected, "when poll returns True")
        return not self._batches

    def finish(self) -> None:
        assert eventually(self.poll), "a batch does not end"

    def read(self, number: int, copies: Iterable[Copy]) -> None:
        self.start(number, copies)
        self.finish()

    def finish_or_fail(self) -> None:
        """Waits for a batch that may fail. It must not hang, or succeed with wrong bytes."""
        try:
            self.finish()
        except AssertionError:
            raise
        except Exception:
            self._expected = self._block.copy()

    def close(self) -> None:
        while self._connections:
            self.disconnect(next(iter(self._connections)))
        if self._batches:  # the test has failed, and the batches may still write to the block
            _abandoned.append(self)
            return
        while self._handles:
            self.deregister(next(iter(self._handles)))
        self._backend.close()


_abandoned: list[Side] = []
