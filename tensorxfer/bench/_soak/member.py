"""Runs one process of a soak, and defines the messages between it and the supervisor.

The main thread runs the supervisor's commands, one at a time. Two more threads receive exchanges.
"""

import contextlib
import faulthandler
import os
import queue
import signal
import threading
import time
import traceback
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection

import tensorxfer as tx
from tensorxfer.bench._child import LOOPBACK
from tensorxfer.bench._errors import BenchError, UsageError, describe
from tensorxfer.bench._soak.exchange import Receiving, Sending
from tensorxfer.bench._soak.growth import Usage
from tensorxfer.bench._soak.plan import OPENER, make_noise, make_plan

_RECEIVERS = 2
_IDLE_STATS = {
    "pending_transfers": _RECEIVERS,
    "queued_messages": 0,
    "queued_bytes": 0,
    "publications": 0,
}
SETTLING_SECONDS = 30.0

START, QUIESCE, CLOSE = "starting", "coming to rest", "closing"


@dataclass(frozen=True)
class Send:
    """The command to send an exchange. The other commands are QUIESCE and CLOSE."""

    exchange: int
    to: str = field(repr=False)

    def __str__(self) -> str:
        return f"sending exchange {self.exchange}"


Task = Hashable  # its text says what the process is doing


@dataclass(frozen=True)
class Begun:
    """Reports a task that no command started: the receiving of an exchange."""

    task: Task


@dataclass(frozen=True)
class Done:
    task: Task
    result: str | Usage | Counter[str] | None = None


@dataclass(frozen=True)
class Lost:
    """Reports a loss, which is a failure unless the supervisor has killed that peer."""

    peer: str | None
    what: str


def main(backend: str | None, seed: int) -> None:
    _Exchanger(backend, seed).run()


class Member:
    """A process's endpoint, and its pipe to the supervisor."""

    def __init__(self, backend: str | None, port: int = 0) -> None:
        faulthandler.enable()
        faulthandler.register(signal.SIGTERM, chain=True)  # how the supervisor asks where it hangs
        self._pipe, self._reporting = Connection(os.dup(0)), threading.Lock()
        self._commands: queue.SimpleQueue[Task] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        with self._reporting_failure():
            try:
                self._endpoint = tx.Endpoint(backend, host=LOOPBACK, port=port, timeout=None)
            except ValueError as error:
                raise UsageError(describe(error)) from None

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._commands.put(self._pipe.recv())
        os._exit(1)  # the supervisor has gone, perhaps killed

    def _report(self, event: Begun | Done | Lost | BenchError) -> None:
        with self._reporting, contextlib.suppress(OSError):
            self._pipe.send(event)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """Reports a failure, then waits to be killed, so that no peer reports a loss first."""
        try:
            yield
            return
        except BenchError as error:
            self._report(error)
        except Exception as error:
            if not isinstance(error, tx.TransferError):
                traceback.print_exc()
            self._report(BenchError(f"unexpected {type(error).__name__}: {error}"))
        threading.Event().wait()


class _Exchanger(Member):
    def __init__(self, backend: str | None, seed: int) -> None:
        super().__init__(backend)
        self._seed, self._noise = seed, make_noise(seed)

    def run(self) -> None:
        with self._reporting_failure():
            for _ in range(_RECEIVERS):
                threading.Thread(target=self._receive).start()
            self._report(Done(START, str(self._endpoint.address)))
            while (command := self._commands.get()) != CLOSE:
                if isinstance(command, Send):
                    plan = make_plan(self._seed, command.exchange)
                    report_loss = partial(self._report_loss, command.to)
                    Sending(self._endpoint, self._noise, plan, command.to, report_loss).run()
                    self._report(Done(command))
                else:
                    self._report(Done(command, self._quiesce()))
            self._endpoint.close()

    def _receive(self) -> None:
        with self._reporting_failure(), contextlib.suppress(tx.Closed):
            while True:
                self._receive_exchange(self._endpoint.irecv(tag=OPENER))

    def _receive_exchange(self, opening: tx.Transfer) -> None:
        try:
            opener = opening.wait()
        except tx.PeerLost as error:
            self._report_loss(opening.peer, f"PeerLost: {error}")
            return
        peer, task = str(opening.peer), f"receiving exchange {opener['exchange']}"
        self._report(Begun(task))
        plan = make_plan(self._seed, opener["exchange"])
        side = Receiving(self._endpoint, self._noise, plan, peer, partial(self._report_loss, peer))
        self._report(Done(task, side.run(opener)))

    def _quiesce(self) -> Usage:
        """Waits until the endpoint is idle, since a killed peer's messages may be in flight."""
        deadline = time.monotonic() + SETTLING_SECONDS
        while (held := {name: self._endpoint.stats()[name] for name in _IDLE_STATS}) != _IDLE_STATS:
            if time.monotonic() > deadline:
                raise BenchError(f"leak: at rest, stats() has {held} in place of {_IDLE_STATS}.")
            time.sleep(0.01)
        return Usage.here(self._endpoint)

    def _report_loss(self, peer: str | None, what: str) -> None:
        self._report(Lost(peer and str(peer), what))
