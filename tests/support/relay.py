"""A TCP relay on loopback, to stand between two endpoints."""

import contextlib
import socket
import threading

from tests.support.messaging import port_of


class Flow:
    """One direction of a relayed connection. It has a thread of its own, which may block."""

    def __init__(self, number, inward, source, sink):
        self.number = number  # of the connection, in the order of accepting
        self.inward = inward  # whether it goes to the endpoint
        self.carried = 0
        self._source, self._sink = source, sink

    def send(self, chunk):
        self.carried += len(chunk)
        self._sink.sendall(chunk)

    def cut(self):
        """Breaks the connection, in both directions."""
        _shut(self._source, self._sink)


class Relay:
    """Forwards connections to an endpoint. `address` reaches that endpoint through the relay.

    A test can replace `forward(flow, chunk)`, to delay, change or drop what a flow has read.
    """

    def __init__(self, address, *, record=True):
        """Without `record`, `seen` stays empty."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target = port_of(address)
        self._record = record
        self._closed = threading.Event()
        self.flows = []
        self.address = self.reroute(address)
        self.seen = bytearray()
        self.tamper = lambda chunk: chunk  # applied to what goes to the endpoint
        self.forward = Flow.send
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def reroute(self, address_or_ticket):
        port = self._listener.getsockname()[1]
        return str(address_or_ticket).replace(f":{self._target}/", f":{port}/")

    def cut(self):
        """Breaks the open connections. New ones are still accepted."""
        for flow in self.flows.copy():
            flow.cut()

    def hold_until(self, condition):
        """Blocks a flow's thread until the condition is true, or the relay closes."""
        while not condition() and not self._closed.wait(0.002):
            pass

    def stop_listening(self):
        """Refuses new connections, and keeps the open ones."""
        _shut(self._listener)
        self._acceptor.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop_listening()
        self._listener.close()
        self.cut()
        self._closed.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._target))
                number = len(self.flows) // 2
                flows = [Flow(number, True, near, far), Flow(number, False, far, near)]
                self.flows += flows
                for args in zip(flows, (near, far), strict=True):
                    threading.Thread(target=self._pump, args=args, daemon=True).start()

    def _pump(self, flow, source):
        with source:
            with contextlib.suppress(OSError):
                while chunk := source.recv(2**16):
                    if self._record:
                        self.seen += chunk
                    self.forward(flow, self.tamper(chunk) if flow.inward else chunk)
            flow.cut()


def _shut(*sockets):
    for one in sockets:
        with contextlib.suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
