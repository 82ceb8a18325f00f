"""A backend that a test controls: chosen calls fail, and reads complete only when told to."""

import ctypes
import threading
import weakref
from collections import Counter, deque
from dataclasses import dataclass

from tests.support.backends.plain import Plain, copy
from tests.support.processes import eventually


@dataclass(eq=False)
class Batch:
    connection: str
    reads: list
    completed: bool = False
    polls: int = 0


@dataclass(eq=False)
class Attached:
    key: bytes


class Controls:
    """Controls and observes every `Scripted` backend in this process."""

    def __init__(self):
        self.calls = Counter()
        self.registered = {}  # sizes, by address
        self.attached = weakref.WeakSet()
        self.violations = []  # calls that broke the Backend interface's guarantees
        self.in_flight = set()
        self.corrupts = False
        self.max_read_size = None
        self._failures = {}
        self._holding = False
        self._held = deque()
        self._lock = threading.Lock()

    def fail(self, method, times=float("inf")):
        self._failures[method] = times

    def fail_above(self, size):
        """Fails large reads only, so that the trial read of each new connection still passes."""
        self.max_read_size = size

    def corrupt(self):
        self.corrupts = True

    def count(self, method):
        return self.calls[method]

    def hold(self, holding=True):
        """While holding, each new batch stays in flight until `complete` is called for it."""
        with self._lock:
            self._holding = holding

    def await_read(self):
        """Returns once a batch is held and the engine has polled it a few more times.

        By then the engine has had the chance to abandon the batch.
        """
        assert eventually(lambda: self._held), "no read was started"
        batch = self._held[0]
        polls = batch.polls
        assert eventually(lambda: batch.polls > polls + 3), "a live batch is no longer polled"

    def complete(self):
        """Performs the oldest held batch on the owner's current memory. Returns the bytes read."""
        assert eventually(lambda: self._held), "no read was started"
        batch = self._held.popleft()
        try:
            copy(batch.connection, batch.reads)
            return b"".join(ctypes.string_at(r.local_address, r.size) for r in batch.reads)
        finally:
            batch.completed = True

    def complete_all(self):
        self.hold(False)
        while self._held:
            self.complete()

    def on_call(self, method):
        self.calls[method] += 1
        if self._failures.get(method):
            self._failures[method] -= 1
            raise RuntimeError(f"injected failure in {method}")

    def on_batch(self, batch):
        with self._lock:
            if self._holding:
                self._held.append(batch)
            else:
                copy(batch.connection, batch.reads)
                batch.completed = True


controls = Controls()


class Scripted(Plain):
    """A read that has started cannot be stopped, by `disconnect` or by the owner's `close`."""

    def __init__(self, host):
        self._controls = controls
        controls.on_call("start")
        super().__init__(host)

    def register(self, address, size):
        self._controls.on_call("register")
        self._controls.registered[address] = size
        return super().register(address, size)

    def deregister(self, handle):
        if any(read.local == handle for batch in self._controls.in_flight for read in batch.reads):
            self._controls.violations.append("memory was deregistered under a read")
        del self._controls.registered[handle]

    def connect(self, address):
        self._controls.on_call("connect")
        return super().connect(address)

    def attach(self, connection, key):
        self._controls.on_call("attach")
        self._controls.attached.add(attached := Attached(key))
        return attached

    def read(self, connection, reads):
        self._controls.on_call("read")
        self._controls.on_batch(batch := Batch(connection, list(reads)))
        self._controls.in_flight.add(batch)
        return batch

    def poll(self, batch):
        batch.polls += 1
        if not batch.completed:
            return False
        self._controls.in_flight.remove(batch)
        self._controls.on_call("poll")
        if (
            self._controls.max_read_size
            and max(r.size for r in batch.reads) > self._controls.max_read_size
        ):
            raise RuntimeError("the read is too large")
        if self._controls.corrupts:
            ctypes.c_ubyte.from_address(batch.reads[-1].local_address).value ^= 1
        return True

    def disconnect(self, connection):
        self._controls.on_call("disconnect")

    def close(self):
        if self._controls.in_flight or self._controls.registered:
            self._controls.violations.append("it was closed with a batch or a registration left")
        self._controls.on_call("close")
