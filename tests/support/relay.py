"""A TCP relay on loopback, to stand between two endpoints."""

import contextlib
import socket
import threading

from tests.support.messaging import port_of


class Relay:
    """Forwards connections to an endpoint. `address` reaches that endpoint through the relay."""

    def __init__(self, address):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target = port_of(address)
        self._sockets = []
        self.address = self.reroute(address)
        self.seen = bytearray()
        self.tamper = lambda chunk: chunk  # applied to what goes to the endpoint
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def reroute(self, address_or_ticket):
        port = self._listener.getsockname()[1]
        return str(address_or_ticket).replace(f":{self._target}/", f":{port}/")

    def cut(self):
        """Breaks the open connections. New ones are still accepted."""
        sockets, self._sockets = self._sockets, []
        _shut(*sockets)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._target))
                self._sockets += [near, far]
                for args in (near, far, True), (far, near, False):
                    threading.Thread(target=self._forward, args=args, daemon=True).start()

    def _forward(self, source, sink, inward):
        with source:
            with contextlib.suppress(OSError):
                while chunk := source.recv(2**16):
                    self.seen += chunk
                    sink.sendall(self.tamper(chunk) if inward else chunk)
            _shut(source, sink)


def _shut(*sockets):
    for one in sockets:
        with contextlib.suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
