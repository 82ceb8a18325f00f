"""The side that sends the tensors and times the rounds."""

import contextlib
import itertools
import math
import time
from array import array
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

import tensorxfer as tx
from tensorxfer.bench import _tensors
from tensorxfer.bench._array_ops import array_ops
from tensorxfer.bench._cases import Case
from tensorxfer.bench._errors import BenchError
from tensorxfer.bench._machine import Machine
from tensorxfer.bench._pages import SENDER, Pool
from tensorxfer.bench._protocol import ERROR_TAG, GREETING_TAG, REPLY, VERSION

_CONNECT_SECONDS = 10.0
_PROGRESS_SECONDS = 0.1


@dataclass(frozen=True)
class Rounds:
    """Run at least `count` rounds, and go on until `seconds` have passed."""

    count: int
    seconds: float = 0.0


@dataclass(frozen=True)
class Result:
    """One row of the table. The fields are those of the JSON format."""

    name: str
    bytes: int
    tensors: int
    into: bool
    rounds: int
    cold_us: float
    p50_us: float
    p99_us: float
    gbps: float
    route: str
    direct_copy: bool
    checked_rounds: int
    wrong_bytes: int


class Sender:
    """Measures cases against the receiver at `peer`, which it greets at once."""

    def __init__(
        self, endpoint: tx.Endpoint, peer: str, library: str, device: str, peer_device: str
    ) -> None:
        self._endpoint, self._peer = endpoint, peer
        self._seed = 0  # differs between cases, since new tensors may reuse an earlier one's memory
        greeting = {
            "version": VERSION,
            "address": str(endpoint.address),
            "library": library,
            "devices": [device, peer_device],
        }
        try:
            endpoint.send(greeting, peer, tag=GREETING_TAG, timeout=_CONNECT_SECONDS)
        except (tx.PeerLost, tx.TransferTimeout) as error:
            raise BenchError(f"no receiver answers. {error}") from None
        # Meanwhile the receiver does the same.
        self._ops, self._host_ops = array_ops(library, device), array_ops(library)
        with self._explaining_failures():
            endpoint.send(None, peer)  # `explain` covers only the GPUs that are in use
            answer = endpoint.recv(peer)
        self.receiver = Machine(**answer["machine"])
        self.explanation: list[str] = answer["account"]
        """The receiver's `explain` of the route, line by line."""

    def measure(
        self,
        case: Case,
        warm_up: Rounds,
        timed: Rounds,
        checks: int,
        progress: Callable[[float], None] = lambda fraction: None,
    ) -> Result:
        endpoint, peer, seed = self._endpoint, self._peer, self._seed
        self._seed += 1 + checks
        ops, host_ops = self._ops, self._host_ops
        value, reply = _tensors.allocate(case, ops), _tensors.allocate(REPLY, host_ops)
        _tensors.fill(value, ops, seed)  # untouched pages share the zero page, which copies fast
        pool = Pool(_tensors.as_list(value), case, SENDER) if case.pages else None
        messages = iter(pool.draw, None) if pool else itertools.repeat(value)

        with self._explaining_failures():
            endpoint.send({"case": asdict(case), "seed": seed, "checks": checks}, peer)
            endpoint.recv(peer)
            warming = self._run_rounds(messages, reply, warm_up, lambda fraction: progress(0))
            seconds = self._run_rounds(messages, reply, timed, progress)
            endpoint.send(None, peer)
            endpoint.recv(peer)

            wrong = 0
            for checked in range(seed + 1, seed + 1 + checks):
                message = next(messages)
                _tensors.fill(pool.drawn() if pool else message, ops, checked)
                endpoint.send(message, peer)
                wrong += _tensors.count_wrong(
                    endpoint.recv(peer, into=reply), host_ops, REPLY, checked
                )
            summary = endpoint.recv(peer)

        p50, p99 = map(float, np.percentile(seconds, [50, 99], method="inverted_cdf"))
        return Result(
            name=case.name,
            bytes=case.nbytes,
            tensors=len(case.shapes),
            into=case.into,
            rounds=len(seconds),
            cold_us=(warming or seconds)[0] * 1e6,
            p50_us=p50 * 1e6,
            p99_us=p99 * 1e6,
            gbps=case.nbytes / p50 / 1e9,
            route=summary["route"],
            direct_copy=summary["direct_copy"],
            checked_rounds=checks,
            wrong_bytes=wrong + summary["wrong_bytes"],
        )

    def finish(self) -> None:
        """Tells the receiver that the run is complete."""
        self._endpoint.send(None, self._peer)

    def _run_rounds(
        self, messages: Iterator[Any], reply: Any, rounds: Rounds, progress: Callable[[float], None]
    ) -> "array[float]":
        """Returns the seconds that each round took."""
        send, recv, peer = self._endpoint.send, self._endpoint.recv, self._peer
        clock, seconds = time.perf_counter, array("d")
        began = end = shown = clock()
        while len(seconds) < rounds.count or end - began < rounds.seconds:
            start = clock()
            send(next(messages), peer)
            recv(peer, into=reply)
            end = clock()
            seconds.append(end - start)
            if end - shown > _PROGRESS_SECONDS:
                shown = end
                by_time = (end - began) / rounds.seconds if rounds.seconds else math.inf
                progress(min(len(seconds) / rounds.count, by_time, 1))
        return seconds

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except tx.TransferTimeout as error:
            raise BenchError(f"the receiver is stopped or busy (see --timeout). {error}") from None
        except tx.PeerLost as error:
            try:
                reason = self._endpoint.recv(tag=ERROR_TAG, timeout=0)
            except tx.TransferError:
                raise BenchError(f"lost the receiver. {error}") from None
            raise BenchError(f"the receiver stopped: {reason}") from None
