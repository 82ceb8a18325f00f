"""`Subscriber`, with which a worker keeps its weights up to date."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorxfer.address import host_id
from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import Closed
from tensorxfer.transfer import Timeout
from tensorxfer.weights import _layout, _runtime
from tensorxfer.weights import _messages as m
from tensorxfer.weights._arguments import integer
from tensorxfer.weights._client import Client
from tensorxfer.weights._download import Download
from tensorxfer.weights._plan import make_plan
from tensorxfer.weights._router import Router, VersionGone
from tensorxfer.weights._runtime import Deadline
from tensorxfer.weights._staging import Staging
from tensorxfer.weights._target import Target

_HISTORY = 64
# About what finding, checking and applying a delta costs. It pays if a full transfer takes longer.
_DELTA_RATE, _DELTA_LATENCY = 1e9, 0.02
_LONGEST_WAIT_FOR_DELTA = 30.0


@dataclass
class _Totals:
    """What one call has received."""

    began: float
    received: Counter[str] = field(default_factory=Counter)
    used_delta: bool = False
    used_tcp: bool = False


class Subscriber:
    """Keeps `into` at one whole version of the weights that `Publisher`s publish.

    It starts no thread, and does not wait for the leader. Every method is thread-safe.

    Args:
        ep: The endpoint that fetches the weights and relays them. It stays free for other work.
        leader: The address of the trainer's rank 0. If the endpoints share a token it may be
            "host:port", and then a trainer that restarts there is followed.
        into: Maps names to tensors, `Shard`s or `DTensor`s, in any layout. It may leave names out.
        name: The `Publisher`'s.
        staged: Whether a version first arrives in a copy of `into`. Without that copy, a failure
            can leave `into` partly written, and then `version` is None.
        relay: Whether other subscribers may read from that copy.
    """

    def __init__(
        self,
        ep: Endpoint,
        leader: str,
        into: Mapping[str, Any],
        *,
        name: str = "weights",
        staged: bool = True,
        relay: bool = True,
    ) -> None:
        if not isinstance(leader, str):
            raise TypeError(f"leader is rank 0's address, not a {type(leader).__name__}.")
        self._ep, self._staged, self._relays = ep, bool(staged), bool(relay)
        self._target = Target(into)
        self._client = Client(ep, leader, name)

        self._layout_id: str | None = None
        self._positions: list[list[int]] = []
        self._stagings: list[Staging] = []
        self._downloads: dict[Staging, Download] = {}
        self._fetched: m.Offer | None = None
        self._is_fetching = False
        self._reading: str | None = None
        self._router: Router | None = None
        self._noted = 0.0
        self._full_seconds = 0.0  # of the last full transfer
        self._history: deque[dict[str, Any]] = deque(maxlen=_HISTORY)
        # The first is held for all of a prefetch, and the second while the staging copy is in use.
        self._fetching, self._copying = _runtime.Condition(), _runtime.Condition()
        self._leave = weakref.finalize(self, _leave, self._client, self._downloads)
        self._leave.atexit = False
        self._closed = False

    @property
    def version(self) -> int | None:
        """The version that `into` holds, or None."""
        applied = self._target.applied
        return applied.number if applied else None

    @property
    def history(self) -> list[dict[str, Any]]:
        """A record of each of the latest updates and prefetches, the oldest first."""
        return list(self._history)

    def update(self, at_least: int | None = None, *, timeout: Timeout = ...) -> int:
        """Brings `into` to the newest complete version, and returns its number.

        It waits until there is a version, of `at_least` or more. If it raises, `into` still has
        the whole of `version`.
        """
        return self._fetch(at_least, timeout, and_apply=True)

    def prefetch(self, at_least: int | None = None, *, timeout: Timeout = ...) -> int:
        """The first half of `update`. It leaves `into` alone, so it can run beside generation."""
        self._require_staged("prefetch")
        return self._fetch(at_least, timeout, and_apply=False)

    def apply(self) -> int:
        """The second half of `update`: copies the prefetched version to `into`, and returns its
        number. On a GPU the copy is queued on the caller's current stream."""
        self._require_staged("apply")
        self._check_open()
        try:
            with self._copying:
                self._check_open()
                return self._apply()
        finally:
            self._note()

    def close(self) -> None:
        """Stops relaying, and frees the staging copy. The endpoint stays open."""
        self._closed = True
        if self._client.is_inherited:
            return
        with self._fetching, self._copying:
            self._leave()
            self._stagings, self._fetched = [], None

    def __enter__(self) -> Subscriber:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A Subscriber stays in its process. Make a new one in the other.")

    def _require_staged(self, method: str) -> None:
        if not self._staged:
            raise ValueError(f"{method} needs a staging copy, but staged is False. Call update.")

    def _check_open(self) -> None:
        self._client.check_process()
        if self._closed:
            raise Closed("This Subscriber is closed.")

    def _fetch(self, at_least: int | None, timeout: Timeout, and_apply: bool) -> int:
        at_least = None if at_least is None else integer("at_least", at_least)
        deadline = Deadline(self._ep, timeout, self._check_open)
        deadline.waiting_for = "another thread's update"
        self._check_open()
        with contextlib.ExitStack() as at_end:
            while not self._fetching.acquire(timeout=min(deadline.left(), _runtime.TICK)):
                deadline.next_wait()
            at_end.callback(self._fetching.release)
            at_end.callback(self._end_fetch)
            self._is_fetching, deadline.on_tick = True, self._on_tick
            offer = self._ask(at_least, deadline)
            totals = _Totals(_runtime.now())
            at_end.enter_context(self._copying)
            while not self._stage(offer, totals, deadline):
                offer = self._ask(at_least, deadline)
            at_end.callback(self._record, offer, totals)
            return self._apply() if and_apply else offer.number

    def _end_fetch(self) -> None:
        self._is_fetching, self._reading = False, None
        self._note()

    def _stage(self, offer: m.Offer, totals: _Totals, deadline: Deadline) -> bool:
        """Returns False if the trainer has dropped the version meanwhile."""
        self._plan_for(offer)
        if not self._staged:
            self._refresh_target()
        try:
            for staging in self._stagings:
                if staging.version != offer.version:
                    self._download(staging, offer, totals, deadline)
        except VersionGone:
            return False
        self._fetched = offer
        return True

    def _ask(self, at_least: int | None, deadline: Deadline) -> m.Offer:
        self._check_open()
        self._reading = None
        wanted = "a complete version" if at_least is None else f"version {at_least} or later"
        deadline.waiting_for = f"{wanted} from {self._client.description}"
        ask = m.Ask(at_least, self._layout_id, self._target.version_id)
        offer = self._client.ask(ask, deadline)
        assert isinstance(offer, m.Offer)
        self._reading, self._noted = offer.version, _runtime.now()
        deadline.waiting_for = f"the bytes of version {offer.number}"
        return offer

    def _plan_for(self, offer: m.Offer) -> None:
        if offer.layouts is None:
            return
        with _runtime.garbage_collection_paused():
            layouts = list(map(_layout.decode, offer.layouts))
            offer.layouts.clear()
            sections = make_plan(layouts, self._target.state.layout, self._target.state.places)
        _stop_relays(self._downloads)
        self._layout_id, self._fetched, self._stagings = None, None, []
        self._stagings = [Staging(one, self._staged, self._target) for one in sections]
        self._layout_id, self._positions = offer.layout_id, list(map(_layout.positions, layouts))

    def _download(
        self, staging: Staging, offer: m.Offer, totals: _Totals, deadline: Deadline
    ) -> None:
        download = self._downloads.get(staging)
        if not download or download.version != offer.version:
            if download:
                download.stop_relay()
            base = staging.version if offer.use_deltas else None
            download = self._downloads[staging] = Download(self._ep, staging, offer.version, base)
        patience = min(_runtime.SILENCE + self._full_seconds, _LONGEST_WAIT_FOR_DELTA)
        self._router = Router(self._ep, self._client, download, self._positions, patience, deadline)
        try:
            with staging.streams():
                self._router.run(self._relays)
        except BaseException:
            download.stop_relay()
            raise
        finally:
            self._router = None
            totals.received += download.received
            totals.used_delta |= download.used_delta
            totals.used_tcp |= download.used_tcp
            download.received.clear()

    def _on_tick(self) -> None:
        self._check_open()
        if self._router:
            self._router.beat()
        if self._reading and _runtime.now() - self._noted > _runtime.SILENCE:
            self._note()

    def _note(self, is_slow: bool | None = None) -> None:
        self._noted = _runtime.now()
        if not self._closed:
            note = m.Note(self._target.version_id, self._reading, self._is_fetching, is_slow)
            self._client.tell(note)

    def _record(self, offer: m.Offer, totals: _Totals) -> None:
        seconds, size = _runtime.now() - totals.began, totals.received.total()
        record = {"version": offer.number, "seconds": seconds, "bytes": size}
        self._history.append(
            {**record, "delta": totals.used_delta, "sources": dict(totals.received)}
        )
        if size:
            _runtime.log(logging.INFO, "Fetched weights: %s", self._history[-1])
        if size and not totals.used_delta:
            whole = sum(staging.section.size for staging in self._stagings)
            self._full_seconds = seconds * whole / size
            hosts = set(map(host_id, totals.received))
            if totals.used_tcp or hosts != {host_id(self._ep.address)}:
                self._note(self._full_seconds > _DELTA_LATENCY + whole / _DELTA_RATE)

    def _refresh_target(self) -> None:
        if self._target.refresh():
            for staging in self._stagings:
                staging.forget_target()
                if not staging.whole:
                    self._downloads.pop(staging, None)

    def _apply(self) -> int:
        offer = self._fetched
        if not offer or any(staging.version != offer.version for staging in self._stagings):
            raise ValueError("No whole version is staged. Call prefetch first, and let it succeed.")
        self._refresh_target()
        with _interrupts_deferred():
            for staging in self._stagings:
                if staging.whole:
                    staging.store(range(len(staging.chunks)))
            self._target.applied = offer
        return offer.number


def _stop_relays(downloads: dict[Staging, Download]) -> None:
    while downloads:
        downloads.popitem()[1].stop_relay()


def _leave(client: Client, downloads: dict[Staging, Download]) -> None:
    _stop_relays(downloads)
    client.close()


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Runs the handler of a Ctrl-C only after the block. Only the main thread runs handlers."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    interrupts = []
    signal.signal(signal.SIGINT, lambda *arguments: interrupts.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupts:
            handler(*interrupts[0])
