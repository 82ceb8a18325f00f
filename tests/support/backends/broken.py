"""Backends with one mistake each, for the conformance suite to find."""

import ctypes
import os

from tests.support.backends.plain import Plain, copy


class IgnoresOffsets(Plain):
    def read(self, connection, reads):
        return connection, [r._replace(remote_address=int(r.remote.split()[0])) for r in reads]


class Overruns(Plain):
    def read(self, connection, reads):
        return connection, [read._replace(size=-(-read.size // 8) * 8) for read in reads]


class DoneEarly(Plain):
    """Reports a batch as complete one byte early. The last byte arrives with the next call."""

    def __init__(self, host):
        super().__init__(host)
        self._late = []

    def poll(self, batch):
        self._catch_up()
        connection, (*reads, last) = batch
        copy(connection, [*reads, last._replace(size=last.size - 1)])
        self._late.append((connection, [last]))
        return True

    def disconnect(self, connection):
        self._catch_up()

    def _catch_up(self):
        while self._late:
            copy(*self._late.pop())


class Stale(Plain):
    """Caches bytes by their address, and so returns old bytes after an address is reused."""

    def __init__(self, host):
        super().__init__(host)
        self._pages = {}

    def poll(self, batch):
        copy(*batch)
        for read in batch[1]:
            now = ctypes.string_at(read.local_address, read.size)
            first = self._pages.setdefault((read.remote_address, read.size), now)
            ctypes.memmove(read.local_address, first, read.size)
        return True


class Leaky(Plain):
    def connect(self, address):
        os.open(os.devnull, os.O_RDONLY)
        return super().connect(address)
