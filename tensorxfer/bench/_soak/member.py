"""One process of a soak, and what it and the supervisor say to each other.

Its main thread follows orders, one at a time. Two more threads receive, from whoever sends.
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
from collections.abc import Iterator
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
_AT_REST = {
    "pending_transfers": _RECEIVERS,
    "queued_messages": 0,
    "queued_bytes": 0,
    "publications": 0,
}
_SETTLING_SECONDS = 30.0

START, REST, CLOSE = "starting", "coming to rest", "closing"


@dataclass(frozen=True)
class Send:
    """An order, as REST and CLOSE are."""

    exchange: int
    to: str = field(repr=False)

    def __str__(self) -> str:
        return f"sending exchange {self.exchange}"


Task = Send | str


@dataclass(frozen=True)
class Begun:
    """A task that was no order: the receiving of an exchange."""

    task: Task


@dataclass(frozen=True)
class Done:
    task: Task
    result: str | Usage | Counter[str] | None = None


@dataclass(frozen=True)
class Lost:
    """Something that only the death of that peer would excuse."""

    peer: str | None
    what: str


def main(backend: str | None, seed: int) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # how the supervisor asks where it hangs
    _Member(backend, seed).run()


class _Member:
    def __init__(self, backend: str | None, seed: int) -> None:
        self._pipe, self._telling = Connection(os.dup(0)), threading.Lock()
        self._orders: queue.SimpleQueue[Task] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        self._seed, self._noise = seed, make_noise(seed)
        with self._reporting_failure():
            try:
                self._endpoint = tx.Endpoint(backend, host=LOOPBACK, timeout=None)
            except ValueError as error:
                raise UsageError(describe(error)) from None

    def run(self) -> None:
        with self._reporting_failure():
            for _ in range(_RECEIVERS):
                threading.Thread(target=self._receive).start()
            self._tell(Done(START, str(self._endpoint.address)))
            while (order := self._orders.get()) != CLOSE:
                if isinstance(order, Send):
                    plan = make_plan(self._seed, order.exchange)
                    report_loss = partial(self._tell_of_loss, order.to)
                    Sending(self._endpoint, self._noise, plan, order.to, report_loss).run()
                    self._tell(Done(order))
                else:
                    self._tell(Done(order, self._rest()))
            self._endpoint.close()

    def _receive(self) -> None:
        with self._reporting_failure(), contextlib.suppress(tx.Closed):
            while True:
                self._receive_exchange(self._endpoint.irecv(tag=OPENER))

    def _receive_exchange(self, opening: tx.Transfer) -> None:
        try:
            opener = opening.wait()
        except tx.PeerLost as error:
            self._tell_of_loss(opening.peer, f"PeerLost: {error}")
            return
        peer, task = str(opening.peer), f"receiving exchange {opener['exchange']}"
        self._tell(Begun(task))
        plan = make_plan(self._seed, opener["exchange"])
        side = Receiving(self._endpoint, self._noise, plan, peer, partial(self._tell_of_loss, peer))
        self._tell(Done(task, side.run(opener)))

    def _rest(self) -> Usage:
        """Waits, since what a killed peer had sent may still be on its way through."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        while (held := {name: self._endpoint.stats()[name] for name in _AT_REST}) != _AT_REST:
            if time.monotonic() > deadline:
                raise BenchError(f"leak: at rest, stats() has {held} in place of {_AT_REST}.")
            time.sleep(0.01)
        return Usage.here(self._endpoint)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._orders.put(self._pipe.recv())
        os._exit(1)  # the supervisor has gone, perhaps killed

    def _tell_of_loss(self, peer: str | None, what: str) -> None:
        self._tell(Lost(peer and str(peer), what))

    def _tell(self, news: Begun | Done | Lost | BenchError) -> None:
        with self._telling, contextlib.suppress(OSError):
            self._pipe.send(news)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """It then waits to be killed. If it left, the peers' errors might be heard first."""
        try:
            yield
            return
        except BenchError as error:
            self._tell(error)
        except Exception as error:
            if not isinstance(error, tx.TransferError):
                traceback.print_exc()
            self._tell(BenchError(f"unexpected {type(error).__name__}: {error}"))
        threading.Event().wait()
