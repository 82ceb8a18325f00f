"""A tensorxfer backend that serves reads of registered memory over TCP and IPv4.

A request is a key, an address and a size. The owner answers with those bytes, or closes the
connection if the key does not cover them.
"""

import contextlib
import ctypes
import json
import secrets
import socket
import struct
import threading
from concurrent import futures

import tensorxfer as tx

REQUEST = struct.Struct("<16sQQ")
CHUNK = 2**20


class SocketBackend(tx.Backend):
    def __init__(self, host):
        self._ranges = {}  # the start and end of each registration, by its key
        # Held while registered memory is read: it may be freed as soon as `deregister` returns.
        self._lock = threading.Lock()
        self._listener = socket.create_server((host, 0))
        self.address = json.dumps(self._listener.getsockname()).encode()
        threading.Thread(target=self._accept, daemon=True).start()

    def register(self, address, size):
        key = secrets.token_bytes(16)  # anybody can connect, so the key must be unguessable
        self._ranges[key] = address, address + size
        return key, key

    def deregister(self, handle):
        with self._lock:
            del self._ranges[handle]

    def connect(self, address):
        # No call may wait for the peer, so each connection has a thread for blocking I/O.
        sock, thread = socket.socket(), futures.ThreadPoolExecutor(1)
        thread.submit(sock.connect, tuple(json.loads(address)))  # a failure shows in the first read
        return sock, thread

    def read(self, connection, reads):
        sock, thread = connection
        return thread.submit(_pull, sock, reads)

    def poll(self, batch):
        if not futures.wait([batch], timeout=0.001).done:
            return False
        batch.result()  # raises if it failed
        return True

    def disconnect(self, connection):
        sock, thread = connection
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)  # makes the unfinished batches fail
        thread.submit(sock.close)
        thread.shutdown(wait=False)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)  # wakes `_accept`

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[sock], daemon=True).start()

    def _serve(self, sock):
        with sock, contextlib.suppress(OSError, struct.error):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while True:
                key, address, size = REQUEST.unpack(sock.recv(REQUEST.size, socket.MSG_WAITALL))
                for offset in range(0, size, CHUNK):
                    sock.sendall(self._copy(key, address + offset, min(CHUNK, size - offset)))

    def _copy(self, key, address, size):
        """Copies registered memory. Sending it in place would hold the lock while a peer stalls."""
        with self._lock:
            start, end = self._ranges.get(key, (0, 0))
            if not start <= address <= end - size:
                raise PermissionError
            return ctypes.string_at(address, size)


def _pull(sock, reads):
    for read in reads:
        sock.sendall(REQUEST.pack(read.remote, read.remote_address, read.size))
        rest = memoryview((ctypes.c_char * read.size).from_address(read.local_address))
        while rest:
            if not (received := sock.recv_into(rest)):
                raise ConnectionError("the peer has gone, or has refused the key")
            rest = rest[received:]
