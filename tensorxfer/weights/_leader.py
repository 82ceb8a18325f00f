"""`Leader`, the thread of rank 0 that runs the directory on an endpoint."""

from __future__ import annotations

import contextlib
import logging
import threading

from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import Closed, TransferError
from tensorxfer.transfer import Transfer
from tensorxfer.weights import _messages as m
from tensorxfer.weights import _runtime
from tensorxfer.weights._directory import Client, Directory

_SWEEP_INTERVAL = 1.0  # seconds

_running: dict[tuple[str, str], Leader] = {}  # by their endpoints' addresses and their tags


class Leader:
    def __init__(self, ep: Endpoint, name: str, run: str, world_size: int, deltas: m.Deltas):
        self._ep, self._name, self._key = ep, name, (ep.address, m.tag_of(name))
        if earlier := _running.get(self._key):
            if not earlier._stopping:
                raise ValueError(
                    f'This endpoint already has the leader of "{name}". Close that Publisher, or '
                    "give this one another name."
                )
            earlier.thread.join()
        self._directory = Directory(run, ep.address, world_size, deltas, _runtime.now())
        self._stopping: bool = False
        self._receive = self._post()
        self.thread: threading.Thread = _runtime.start_thread("tx-leader", self._run)
        _running[self._key] = self

    def stop(self) -> None:
        """It takes no lock and does not wait, so a finalizer can call it."""
        self._stopping = True
        with contextlib.suppress(Closed):
            self._receive.cancel()

    def _post(self) -> Transfer:
        return self._ep.irecv(tag=self._key[1])

    def _run(self) -> None:
        swept = _runtime.now()
        try:
            while not self._stopping:
                try:
                    if _runtime.first_done([self._receive], _SWEEP_INTERVAL):
                        receive, self._receive = self._receive, self._post()
                        self._handle(receive)
                    if _runtime.now() - swept >= _SWEEP_INTERVAL:
                        self._sweep()
                        swept = _runtime.now()
                except Closed:
                    return
                except Exception:  # whoever sent the message asks again
                    if not self._stopping:
                        _runtime.log(logging.WARNING, "The leader lost a message.", exc_info=True)
                self._flush()
            self._directory.outbox += [(one, 0, m.Leave()) for one in self._directory.clients()]
            self._flush()
        finally:
            self.stop()
            _running.pop(self._key, None)

    def _handle(self, receive: Transfer) -> None:
        client_id, serial, message = m.unpack(receive.wait())
        client = Client(client_id, str(receive.peer))
        if isinstance(message, m.Census):
            self._sweep()
            self._directory.outbox.append((client, serial, m.Census(self._directory.applied())))
        else:
            self._directory.handle(client, serial, message, _runtime.now())

    def _sweep(self) -> None:
        peers = self._ep.stats()["peers"]
        connected = {address for address, peer in peers.items() if peer["connections"]}
        self._directory.sweep(connected, _runtime.now())

    def _flush(self) -> None:
        outbox, self._directory.outbox = self._directory.outbox, []
        for client, serial, message in outbox:
            with contextlib.suppress(TransferError):
                tag = m.tag_of(self._name, client.id)
                self._ep.isend(m.pack("", serial, message), client.address, tag=tag)
