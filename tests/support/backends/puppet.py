"""A backend that does what the test says: it fails on cue, and its reads land when told to."""

import ctypes
import threading
import weakref
from collections import Counter, deque
from dataclasses import dataclass

from tests.support.backends.plain import Plain, copy
from tests.support.traffic import eventually


@dataclass(eq=False)
class Batch:
    connection: str
    reads: list
    landed: bool = False
    polls: int = 0


@dataclass(eq=False)
class Attached:
    key: bytes


class Strings:
    """What the test pulls, for every Puppet of the process."""

    def __init__(self):
        self.calls = Counter()
        self.registered = {}  # sizes, by address
        self.attached = weakref.WeakSet()
        self.breaches = []  # of the interface's promises to a backend
        self.in_flight = set()
        self.corrupts = False
        self.heaviest = None
        self._failures = {}
        self._holding = False
        self._held = deque()
        self._lock = threading.Lock()

    def fail(self, method, times=float("inf")):
        self._failures[method] = times

    def fail_above(self, size):
        """Fails large reads only, so that the trial of each new connection still passes."""
        self.heaviest = size

    def corrupt(self):
        self.corrupts = True

    def count(self, method):
        return self.calls[method]

    def hold(self, holding=True):
        """From now on, new batches wait for `land`."""
        with self._lock:
            self._holding = holding

    def await_read(self):
        """Returns once a batch is held, and the engine has had turns in which to give up on it."""
        assert eventually(lambda: self._held), "no read was started"
        batch = self._held[0]
        polls = batch.polls
        assert eventually(lambda: batch.polls > polls + 3), "a live batch is no longer polled"

    def land(self):
        """Carries out the oldest batch, on the owner's memory as it is now. Gives its bytes."""
        assert eventually(lambda: self._held), "no read was started"
        batch = self._held.popleft()
        try:
            copy(batch.connection, batch.reads)
            return b"".join(ctypes.string_at(r.local_address, r.size) for r in batch.reads)
        finally:
            batch.landed = True

    def let_go(self):
        self.hold(False)
        while self._held:
            self.land()

    def on_call(self, method):
        self.calls[method] += 1
        if self._failures.get(method):
            self._failures[method] -= 1
            raise RuntimeError(f"the string of {method} snapped")

    def on_batch(self, batch):
        with self._lock:
            if self._holding:
                self._held.append(batch)
            else:
                copy(batch.connection, batch.reads)
                batch.landed = True


strings = Strings()


class Puppet(Plain):
    """Nothing stops a read that has started: not `disconnect`, nor the owner's `close`."""

    def __init__(self, host):
        self._strings = strings
        strings.on_call("start")
        super().__init__(host)

    def register(self, address, size):
        self._strings.on_call("register")
        self._strings.registered[address] = size
        return super().register(address, size)

    def deregister(self, handle):
        if any(read.local == handle for batch in self._strings.in_flight for read in batch.reads):
            self._strings.breaches.append("memory was deregistered under a read")
        del self._strings.registered[handle]

    def connect(self, address):
        self._strings.on_call("connect")
        return super().connect(address)

    def attach(self, connection, key):
        self._strings.on_call("attach")
        self._strings.attached.add(attached := Attached(key))
        return attached

    def read(self, connection, reads):
        self._strings.on_call("read")
        self._strings.on_batch(batch := Batch(connection, list(reads)))
        self._strings.in_flight.add(batch)
        return batch

    def poll(self, batch):
        batch.polls += 1
        if not batch.landed:
            return False
        self._strings.in_flight.remove(batch)
        self._strings.on_call("poll")
        if self._strings.heaviest and max(r.size for r in batch.reads) > self._strings.heaviest:
            raise RuntimeError("the read is too heavy")
        if self._strings.corrupts:
            ctypes.c_ubyte.from_address(batch.reads[-1].local_address).value ^= 1
        return True

    def disconnect(self, connection):
        self._strings.on_call("disconnect")

    def close(self):
        if self._strings.in_flight or self._strings.registered:
            self._strings.breaches.append("it was closed with a batch or a registration left")
        self._strings.on_call("close")
