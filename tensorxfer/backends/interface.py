"""The interface that a third party's backend implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple


class Read(NamedTuple):
    """Copy `size` bytes of a peer's memory to local memory. Each range is in one registration."""

    local: Any
    """The handle that `register` returned."""
    local_address: int
    remote: Any
    """What `attach` returned for the peer's key."""
    remote_address: int
    size: int


class Backend(ABC):
    """A way to read a peer's memory. Provisional: this interface may still change.

    A backend only moves bytes. Matching, staging, caching, deadlines and counters are done for it.
    Each endpoint that uses it makes one instance, and one thread of the process makes every call,
    so no call may wait for a peer. Any exception is a failure, and its text reaches the user.

    Peers read at any time, with no call on this side: a backend that has to serve them needs a
    thread of its own.
    """

    address: bytes
    """What a peer passes to `connect`."""

    @abstractmethod
    def __init__(self, host: str) -> None:
        """Starts the backend. It should listen only on `host`, as the endpoint does."""

    @abstractmethod
    def register(self, address: int, size: int) -> tuple[Any, bytes]:
        """Registers memory as a source or target of reads. Returns a handle and a remote key.

        Registrations never overlap, and end before their memory is freed. If this raises, the
        bytes are staged through registered bounce buffers.
        """

    def register_cuda(self, address: int, size: int, device: int) -> tuple[Any, bytes]:
        """As `register`, for an allocation on that GPU. Optional.

        The registration may end shortly after the memory is freed. With this method, either side of
        any read may be on a GPU; without it, GPU tensors are staged through pinned host memory.
        """
        raise NotImplementedError("it does not reach GPU memory")

    @abstractmethod
    def deregister(self, handle: Any) -> None:
        """Ends a registration."""

    @abstractmethod
    def connect(self, address: bytes) -> Any:
        """Returns a connection on which to read from the peer's backend, which may be this one."""

    def attach(self, connection: Any, key: bytes) -> Any:
        """Prepares a peer's key for use. The result is kept for as long as the key is valid."""
        return key

    @abstractmethod
    def read(self, connection: Any, reads: Sequence[Read]) -> Any:
        """Starts a batch of reads, and returns what `poll` needs.

        If this raises, no read of the batch may remain in progress.
        """

    @abstractmethod
    def poll(self, batch: Any) -> bool:
        """Whether the batch has ended. It may wait for about a millisecond.

        If a read failed, it raises. Once it has raised or returned True, nothing more may be
        written. There is no cancelling: every batch is polled to its end, though less and less
        often, so reads have to make progress between polls.
        """

    @abstractmethod
    def disconnect(self, connection: Any) -> None:
        """Ends a connection. Its batches are still polled, and should fail soon if they can."""

    @abstractmethod
    def close(self) -> None:
        """Stops serving peers. No connection, batch or registration is left by then."""
