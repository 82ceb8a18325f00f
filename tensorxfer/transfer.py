"""`Transfer`, the handle of a transfer in the background, and `wait_any`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Coroutine, Generator, Iterable
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, cast

from tensorxfer import _core
from tensorxfer.address import Address
from tensorxfer.errors import TransferError

if TYPE_CHECKING:
    from asyncio import Future

Timeout = float | EllipsisType | None


class _Endpoint(Protocol):
    """What a transfer needs of its `Endpoint`, whose module imports this one."""

    def _require_worker(self) -> None: ...
    def _try_worker(self) -> None: ...


class Transfer:
    """What `isend`, `irecv`, `ifetch` or `iwrite` has started.

    Leave its tensors alone until it is done. It can be awaited; cancelling the task that awaits it
    cancels it too.

    A receive consumes its message only when `wait` or `await` has returned it, or `done` has said
    so. Until then, a cancelled await or dropping the receive leaves the message for the next one.
    The exception is a receive with `into` that nobody has waited for: like a send or a fetch, it
    goes on when it is dropped.
    """

    __slots__ = ("__weakref__", "_endpoint", "_operation", "_started")

    def __init__(self, endpoint: _Endpoint, started: _core.Operation | _core.DropGuard) -> None:
        self._started = started
        self._operation = started.operation if isinstance(started, _core.DropGuard) else started
        self._endpoint = endpoint  # an endpoint closes when its last reference goes
        endpoint._try_worker()

    def wait(self, timeout: Timeout = ...) -> Any:
        """Returns the result, or raises the transfer's error. A timeout cancels nothing."""
        try:
            return self._operation.wait(timeout)
        except TransferError as error:
            if error.transfer is not None:
                error.transfer = self
            raise

    def done(self) -> bool:
        """Whether it has succeeded or failed. After that, the caller may use its tensors."""
        return self._operation.done()

    def cancel(self) -> None:
        """Asks the transfer to stop. It may still succeed; `wait` gives the outcome."""
        self._operation.cancel()

    @property
    def peer(self) -> Address | None:
        """The other side's address; None while a receive from several has no message.

        For a fetch or a write it comes without the owner's secret, which a ticket does not grant.
        """
        return cast("Address | None", self._operation.peer())

    @property
    def tag(self) -> int | str | None:
        """The message's tag; None for a ticket, and while a receive of ANY_TAG has no message."""
        return cast("int | str | None", self._operation.tag())

    @property
    def progress(self) -> tuple[int, int | None]:
        """The tensor bytes that have moved, and how many there are; None until that is known."""
        return self._operation.progress()

    @property
    def routes(self) -> dict[str, int]:
        """The tensor bytes that each route carried, once the transfer has succeeded."""
        return self._operation.routes()

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio  # slow to import, but already imported if anything awaits

        try:
            while not self._operation.poll():
                self._endpoint._require_worker()
                future = asyncio.get_running_loop().create_future()
                self._operation.add_done_callback(functools.partial(_wake, future))
                yield from future
        except GeneratorExit:
            raise
        except BaseException:
            self._operation.abandon()
            raise
        return self.wait(None)

    def __repr__(self) -> str:
        state = "done" if self._operation.has_ended else "pending"
        return f"<Transfer {state}, peer={self.peer!r}>"


def wait_any(transfers: Iterable[Transfer], timeout: Timeout = ...) -> Transfer:
    """Returns the first of the transfers that is done, with success or not, as soon as one is.

    Only that one is collected. A timeout cancels nothing; the default is the timeout of the first
    transfer's endpoint.
    """
    transfers = list(transfers)
    if not transfers:
        raise ValueError("transfers is empty, so none of them could end.")
    for one in transfers:
        if not isinstance(one, Transfer):
            raise TypeError(f"wait_any takes Transfers, not a {type(one).__name__}.")
    return transfers[_core.wait_any([one._operation for one in transfers], timeout)]


class _Receive(Transfer, Coroutine[Any, None, Any]):
    """A receive that is also a coroutine, so that asyncio runs it as a task without wrapping it.

    It then sees a cancellation that comes before its first step, as from `asyncio.wait_for` with a
    timeout of 0.
    """

    __slots__ = ()

    def send(self, value: None) -> Any:
        return next(self.__await__())

    def throw(self, error: Any, *_: Any) -> NoReturn:
        self._operation.abandon()
        try:
            raise error
        finally:
            del error  # its traceback holds this frame

    def close(self) -> None:
        self._operation.abandon()


def _wake(future: Future[None]) -> None:
    with contextlib.suppress(RuntimeError):  # its loop has closed
        future.get_loop().call_soon_threadsafe(_resolve, future)


def _resolve(future: Future[None]) -> None:
    if not future.done():
        future.set_result(None)
