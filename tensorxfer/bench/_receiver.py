"""The side that receives the tensors, answers each round, and checks the bytes."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import tensorxfer as tx
from tensorxfer.bench import _tensors
from tensorxfer.bench._array_ops import array_ops
from tensorxfer.bench._cases import Case
from tensorxfer.bench._devices import CPU
from tensorxfer.bench._errors import EXPECTED, BenchError, describe
from tensorxfer.bench._machine import Machine
from tensorxfer.bench._pages import RECEIVER, Pool
from tensorxfer.bench._protocol import ERROR_TAG, GREETING_TAG, REPLY, VERSION

_ERROR_SEND_SECONDS = 1.0

# Prepares a receive, and returns the call that waits for it.
_Post = Callable[[], Callable[[], Any]]


def serve(endpoint: tx.Endpoint) -> int:
    """Waits for a sender and serves its run. Returns how many bytes arrived wrong."""
    greeting = endpoint.recv(tag=GREETING_TAG)
    sender, wrong = greeting["address"], 0
    try:
        if greeting["version"] != VERSION:
            raise BenchError("the two sides differ. Install the same tensorxfer on both.")
        receiver = _Receiver(endpoint, sender, greeting["library"], *greeting["devices"])
        endpoint.recv(sender)
        endpoint.send(receiver.machine_and_route(), sender)
        while command := endpoint.recv(sender):
            wrong += receiver.serve(Case(**command.pop("case")), **command)
    except tx.PeerLost:
        raise BenchError("the sender left before its run ended.") from None
    except EXPECTED as error:
        with contextlib.suppress(tx.TransferError):
            endpoint.send(describe(error), sender, tag=ERROR_TAG, timeout=_ERROR_SEND_SECONDS)
        raise
    return wrong


class _Receiver:
    def __init__(
        self, endpoint: tx.Endpoint, sender: str, library: str, source: str, device: str
    ) -> None:
        self._endpoint, self._sender, self._devices = endpoint, sender, {source, device}
        self._ops, self._host_ops = array_ops(library, device), array_ops(library)

    def machine_and_route(self) -> dict[str, Any]:
        # Only the side that copies knows whether it may copy directly.
        explanation = self._endpoint.explain(self._sender).splitlines()[1:]
        if CPU in self._devices:
            explanation = list(
                itertools.takewhile(lambda line: not line.startswith("GPU"), explanation)
            )
        return {"machine": asdict(Machine.here(self._ops.device)), "account": explanation}

    def serve(self, case: Case, seed: int, checks: int) -> int:
        endpoint, sender = self._endpoint, self._sender
        into = _tensors.allocate(case, self._ops) if case.into else None
        post, pool = self._make_post(into), None
        if case.pages:
            # A round touches only some pages, so the warm-up would leave page faults for later.
            _tensors.fill(into, self._ops, seed)
            pool = Pool(_tensors.as_list(into), case, RECEIVER)
            post = functools.partial(self._post_pages, pool)
        reply = _tensors.allocate(REPLY, self._host_ops)
        _tensors.fill(reply, self._host_ops, seed)
        before = endpoint.stats()

        self._answer_rounds(post, reply)

        wrong, answer = 0, None
        for checked in range(seed + 1, seed + 1 + checks):
            receive = post()
            endpoint.send(answer, sender)
            if pool:
                receive()
                wrong += _tensors.count_differing(pool.drawn(), self._ops, checked)
            else:
                wrong += _tensors.count_wrong(receive(), self._ops, case, checked)
            _tensors.fill(answer := reply, self._host_ops, checked)
        endpoint.send(answer, sender)
        endpoint.send({"wrong_bytes": wrong, **_route_between(before, endpoint.stats())}, sender)
        return wrong

    def _make_post(self, into: Any) -> _Post:
        """A GPU tensor that arrives before its receive may be buffered in host memory, which the
        round would measure. So with a GPU, each receive is posted before the sender may go on."""
        endpoint, sender = self._endpoint, self._sender
        if self._devices == {CPU}:
            receive = functools.partial(endpoint.recv, sender, into=into)
            return lambda: receive
        device = self._ops.device if into is None else None
        return lambda: endpoint.irecv(sender, into=into, device=device).wait

    def _post_pages(self, pool: Pool) -> Callable[[], Any]:
        return self._make_post(pool.draw())()

    def _answer_rounds(self, post: _Post, reply: Any) -> None:
        """Ends at a None, so the sender can stop at any round, and rounds carry nothing extra."""
        endpoint, sender, receive = self._endpoint, self._sender, post()
        endpoint.send(None, sender)
        try:
            while (_held := receive()) is not None:
                receive = post()
                endpoint.send(reply, sender)
        except tx.Mismatch:  # the None does not fit `into`, and stays receivable
            if endpoint.recv(sender) is not None:
                raise


def _route_between(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    earlier = before["bytes_received"]
    used = [name for name, size in after["bytes_received"].items() if size > earlier.get(name, 0)]
    direct_copy = after["direct_copy_bytes"] > before["direct_copy_bytes"]
    return {"route": "+".join(used), "direct_copy": direct_copy}
