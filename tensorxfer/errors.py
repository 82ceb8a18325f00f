"""Defines every error of a transfer. A wrong argument raises TypeError or ValueError instead."""

from __future__ import annotations

from collections.abc import Generator
from types import EllipsisType
from typing import Any, Protocol

from tensorxfer.address import redact


class _Transfer(Protocol):
    """The interface of `tensorxfer.Transfer`, whose module imports this one."""

    def wait(self, timeout: float | EllipsisType | None = ...) -> Any: ...
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    @property
    def peer(self) -> str | None: ...
    @property
    def tag(self) -> int | str | None: ...
    @property
    def progress(self) -> tuple[int, int | None]: ...
    @property
    def routes(self) -> dict[str, int]: ...
    def __await__(self) -> Generator[Any, None, Any]: ...


class TransferError(Exception):
    """The base of all of tensorxfer's errors."""

    transfer: _Transfer | None = None
    """The `Transfer`, if it can still be waited for. Pickling the error leaves it out."""

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "transfer"}
        return type(self), self.args, state


class TransferTimeout(TransferError, TimeoutError):
    """The deadline passed."""


class PeerLost(TransferError, ConnectionError):
    """The peer has ended, has closed its endpoint, or cannot be reached."""

    peer: str | None = None
    """Which peer, as the call named it, if it did. Pickling the error leaves out the secret."""

    def __reduce__(self) -> tuple[Any, ...]:
        cls, args, state = super().__reduce__()
        return cls, args, state if self.peer is None else {**state, "peer": redact(self.peer)}


class Mismatch(TransferError, ValueError):
    """`into` does not fit the value. Nothing was written, and the value can still be received."""


class TicketExpired(TransferError):
    """The owner has released the ticket."""


class Cancelled(TransferError):
    """The transfer was cancelled before it ended."""


class Closed(TransferError):
    """The endpoint is closed, or was inherited through a fork."""


class Unauthorized(TransferError):
    """The peer did not accept the address's secret, the token or the ticket."""


class LimitExceeded(TransferError):
    """One of the system's limits, or one of tensorxfer's, has been reached."""


class BackendUnavailable(TransferError):
    """None of the backends that were asked for can be used."""


class UnknownBackend(BackendUnavailable, ValueError):
    """There is no backend of that name: it is either misspelt or not installed."""


# In the order of ErrorCode, in csrc/base/error.h.
_BY_CODE: tuple[type[Exception], ...] = (
    TransferError,
    TransferTimeout,
    PeerLost,
    Mismatch,
    TicketExpired,
    Cancelled,
    Closed,
    Unauthorized,
    LimitExceeded,
    BackendUnavailable,
    ValueError,
    TypeError,
)


def from_code(code: int, message: str) -> Exception:
    """The core calls this to turn one of its errors into an exception."""
    return _BY_CODE[code - 1](message)


def code_of(error: BaseException) -> int:
    """The core calls this to turn an exception from Python code into an ErrorCode."""
    kind = type(error) if type(error) in (BackendUnavailable, LimitExceeded) else TransferError
    return 1 + _BY_CODE.index(kind)
