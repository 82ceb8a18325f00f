"""`Rank`, which holds one trainer rank's snapshots, and keeps the leader informed of them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import Closed, TransferError, Unauthorized
from tensorxfer.transfer import Transfer
from tensorxfer.weights import _messages as m
from tensorxfer.weights import _runtime
from tensorxfer.weights._client import ASK_AGAIN, Client
from tensorxfer.weights._deltas import DeltaMaker
from tensorxfer.weights._runtime import Deadline
from tensorxfer.weights._snapshots import Snapshot, Storage, choose_victim

# `publish` waits for the leader to acknowledge it, so that an `update` that begins afterwards sees
# the version. It waits no longer than this, and not at all for a leader that has been silent.
_ACKNOWLEDGEMENT = 0.5
_PAUSE = 0.05  # between attempts to reach the leader


class Rank:
    """Its thread receives the leader's messages, and connects again when the leader is lost."""

    def __init__(
        self, ep: Endpoint, client: Client, rank: int, world_size: int, keep: int, deltas: m.Deltas
    ) -> None:
        self._ep, self._client = ep, client
        self._rank, self._world_size, self._keep, self._deltas = rank, world_size, keep, deltas
        self._started = _runtime.now()
        self._lock = _runtime.Condition()
        self._held: dict[int, Snapshot] = {}  # the oldest first
        self._dropping: int | None = None
        self._maker = DeltaMaker(ep, self._lock, self._answer)

        self._status = m.Status("", None, None)
        self._leaders: list[str] = []
        self._least_offset = 0.0
        self._connected = False
        self._silent = False
        self._reported = self._acknowledged = 0  # serial numbers
        self._known_layouts: set[str] = set()
        self._error: Exception | None = None
        self._stopping = False
        self._send: Transfer | None = None
        self._receive: Transfer | None = None
        self.thread = _runtime.start_thread("tx-rank", self._run)

    def stop(self) -> None:
        """It takes no lock and does not wait, so a finalizer can call it."""
        self._stopping = True
        if receive := self._receive:
            with contextlib.suppress(Closed):
                receive.cancel()

    def check(self) -> None:
        self._client.check_process()
        if self._stopping:
            raise Closed("This Publisher is closed.")
        if self._error:
            raise type(self._error)(*self._error.args)

    def make_room(self, deadline: Deadline) -> Storage | None:
        """Releases a snapshot if there are enough of them, and returns its memory."""
        with self._lock:
            try:
                while (victim := self._victim()) is not None and not self._may_drop(victim):
                    self._dropping = victim
                    deadline.waiting_for = (
                        f"{self._client.description} to say whether version {victim} is complete"
                    )
                    self._report()
                    while self._connected and self._acknowledged < self._reported:
                        self._lock.wait(deadline.next_wait())
            except BaseException:
                self._dropping = None
                self._report()
                raise
            self._dropping = None
            if victim is None:
                return None
            snapshot = self._held.pop(victim)
            snapshot.release(self._ep)
            return snapshot.storage

    def _victim(self) -> int | None:
        complete, protected = self._status.complete, self._status.protected
        return choose_victim(list(self._held), self._keep, complete, protected)

    def _may_drop(self, version: int) -> bool:
        complete = self._status.complete
        is_old = complete is not None and version < complete
        return is_old or version == self._dropping or not self._connected

    def add(self, version: int, storage: Storage, began: float, deadline: Deadline) -> None:
        """The snapshot dates from when `publish` began, since its values are as old as that."""
        with self._lock:
            self.check()
            ticket = str(self._ep.publish(storage.published))
            self._held[version] = Snapshot(version, storage, ticket, began)
            serial = self._report()
            patience = _runtime.SILENCE if self._rank == 0 else _ACKNOWLEDGEMENT
            self._silent = not self._lock.wait_for(
                lambda: self._acknowledged >= serial or self._error,
                0 if self._silent else min(patience, deadline.left()),
            )
            self.check()

    def _report(self) -> int:
        """Returns its serial number. Without a connection, the report that follows one counts."""
        self._reported = self._client.next_serial()
        formats = {one.storage.format.id: one.storage.format for one in self._held.values()}
        self._known_layouts &= formats.keys()
        if self._connected:
            report = m.Report(
                self._rank,
                self._world_size,
                self._started,
                _runtime.now(),
                self._leaders,
                self._least_offset,
                [(n, one.ticket, one.storage.format.id, one.time) for n, one in self._held.items()],
                {
                    key: one.encoded
                    for key, one in formats.items()
                    if key not in self._known_layouts
                },
                self._dropping,
            )
            self._send = self._client.tell(report, self._reported)
        return self._reported

    # The thread

    def _run(self) -> None:
        try:
            while not self._stopping and not self._error:
                try:
                    if self._client.connect(_runtime.TICK):
                        self._follow_leader()
                except (Closed, Unauthorized) as error:
                    self._error = error
                except TransferError as error:
                    if self._connected and not self._stopping:
                        _runtime.log(
                            logging.WARNING, "Rank %d has no leader: %s", self._rank, error
                        )
                finally:
                    self._locked(self._disconnect)
                if not self._stopping:
                    _runtime.sleep(_PAUSE)
        finally:
            self._locked(self._release_all)
            self._client.close()

    def _locked(self, change: Callable[[], object]) -> None:
        with self._lock:
            change()
            self._lock.notify_all()

    def _follow_leader(self) -> None:
        with self._lock:
            self._connected = True
            self._start_again()
        while not self._error:
            self._receive = self._client.receive()
            while not self._stopping and not _runtime.first_done([self._receive], ASK_AGAIN):
                if not self._send or self._send.done():
                    self._locked(self._report)
            if self._stopping:
                return
            _, serial, message = m.unpack(self._receive.wait())
            with self._lock:
                self._handle(serial, message)
                self._lock.notify_all()

    def _start_again(self) -> None:
        self._known_layouts = set()
        self._report()

    def _handle(self, serial: int, message: m.Message) -> None:
        match message:
            case m.Status(run):
                is_new = run != self._status.run
                self._status, self._silent = message, False
                self._least_offset = message.time - _runtime.now()
                if is_new:
                    self._connected, self._leaders = True, [*self._leaders[:1], run]
                    self._start_again()
                elif serial > self._acknowledged:
                    self._acknowledged = serial
                    if serial == self._reported:
                        self._known_layouts = {one.storage.format.id for one in self._held.values()}
            case m.Leave():
                # The report waits at the leader's endpoint for the next Publisher there.
                self._start_again()
                self._connected = False
            case m.Refusal(reason):
                self._error = ValueError(reason)
            case m.DeltaOrder():
                self._order_delta(message)

    def _order_delta(self, order: m.DeltaOrder) -> None:
        by_ticket = {snapshot.ticket: snapshot for snapshot in self._held.values()}
        new, base = by_ticket.get(order.version), by_ticket.get(order.base)
        if (
            self._deltas
            and new
            and base
            and new.storage.buffer.device == base.storage.buffer.device
        ):
            with contextlib.suppress(TransferError):  # no thread could be started
                return self._maker.submit(order, new, base)
        return self._answer(order, None)

    def _answer(self, order: m.DeltaOrder, ticket: str | None) -> None:
        self._client.tell(m.DeltaReady(order.asker, self._rank, ticket))

    def _disconnect(self) -> None:
        self._connected, self._receive = False, None

    def _release_all(self) -> None:
        while self._held:
            self._held.popitem()[1].release(self._ep)
