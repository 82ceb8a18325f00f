"""Wraps a built-in transport as a `Backend`, so that the suite can call it directly."""

from __future__ import annotations

from collections.abc import Sequence

from tensorxfer import _core
from tensorxfer.backends import Backend, Read, _registry

Handle = list[_core.Registration]  # emptying it ends the registration


class NativeBackend(Backend):
    def __init__(self, host: str, name: str = "ucx") -> None:
        self._transport, _ = _registry.start_built_in(name, host, rdma_only=False)
        self.address = self._transport.address()

    def register(self, address: int, size: int) -> tuple[Handle, bytes]:
        registration = self._transport.register(address, size)
        return [registration], registration.key

    def deregister(self, handle: Handle) -> None:
        handle.clear()

    def connect(self, address: bytes) -> _core.Connection:
        return self._transport.connect(address)

    def attach(self, connection: _core.Connection, key: bytes) -> _core.RemoteKey:
        return connection.attach(key)

    def read(
        self, connection: _core.Connection, reads: Sequence[Read]
    ) -> tuple[_core.Batch, Sequence[Read]]:
        """The batch keeps its keys alive."""
        return connection.read([(read.local[0], *read[1:]) for read in reads]), reads

    def poll(self, batch: tuple[_core.Batch, Sequence[Read]]) -> bool:
        return batch[0].poll()

    def disconnect(self, connection: _core.Connection) -> None:
        connection.disconnect()

    def close(self) -> None:
        self._transport.close()


def start(name: str, host: str) -> Backend:
    """Starts a built-in or third-party backend by its name."""
    return (
        NativeBackend(host, name)
        if name in _registry.BUILT_IN
        else _registry.start_third_party(name, host)
    )
