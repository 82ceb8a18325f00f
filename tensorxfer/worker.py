"""The one Python thread of an endpoint.

The core's threads never take the GIL. When a transfer ends with nobody waiting for it, this thread
drops its tensors and wakes the event loops that await it. It also writes the log. An endpoint that
only makes blocking calls, in a program that keeps no log, never starts it.
"""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING

from tensorxfer import _core, log
from tensorxfer.errors import LimitExceeded

if TYPE_CHECKING:
    from asyncio import Future

_STARTING = "start the thread that wakes event loops"
_THREAD_BYTES = 2**24


class Worker:
    def __init__(self, core: _core.Endpoint) -> None:
        self._core = core
        self._starting = threading.Lock()
        self._running = False
        self._futures: dict[int, list[Future[None]]] = {}

    def start(self) -> None:
        """Starts it if it can. Without it, a dropped transfer keeps its tensors until `close`."""
        if not self._running:
            with contextlib.suppress(LimitExceeded):
                self._require_thread()

    async def end_of(self, operation: _core.Operation) -> None:
        import asyncio  # slow to import, and already there if anything awaits

        if operation.done():
            return
        if not self._running:
            self._require_thread()
        future = asyncio.get_running_loop().create_future()
        self._futures.setdefault(operation.id, []).append(future)
        operation.watch()
        if operation.done():  # perhaps before it was watched, and then nothing reports it
            self._wake(operation.id)
        await future

    def _require_thread(self) -> None:
        with self._starting:
            if self._running:
                return
            # Thread.start() waits for ever if the new thread runs out of memory.
            _core.require_room(_STARTING, threads=0, descriptors=0, memory=_THREAD_BYTES)
            try:
                threading.Thread(target=self._run, name="tensorxfer", daemon=True).start()
            except RuntimeError as error:  # which does not tell the two limits apart
                raise LimitExceeded(
                    f"Could not {_STARTING}. Raise the limit on threads (ulimit -u, or the "
                    "container's pids.max), or on memory (ulimit -v)."
                ) from error
            self._running = True

    def _run(self) -> None:
        while (ended := self._core.settle_unclaimed()) is not None:
            for operation_id in ended:
                self._wake(operation_id)
            with contextlib.suppress(Exception):  # a handler's fault must not end this thread
                log.pass_on(self._core)

    def _wake(self, operation_id: int) -> None:
        for future in self._futures.pop(operation_id, ()):
            with contextlib.suppress(RuntimeError):  # its loop has closed
                future.get_loop().call_soon_threadsafe(_resolve, future)


def _resolve(future: Future[None]) -> None:
    if not future.done():
        future.set_result(None)
