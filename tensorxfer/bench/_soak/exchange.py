"""Sends and receives one exchange, and checks everything that arrives.

    sender                              receiver
    the opener, with a blocking send -> from anyone
    messages and tickets, on TAGS    -> from that sender, and it fetches or writes each ticket
                                     <- the answer, after which the writes are checked, and the
                                        tickets are released

A sender that is killed may lose any of its unfinished messages. Only the supervisor knows who has
been killed, so a loss is reported to it. Wrong bytes or a wrong order always fail the soak.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from random import Random
from typing import Any

import numpy as np

import tensorxfer as tx
from tensorxfer.bench._errors import BenchError
from tensorxfer.bench._soak.plan import TAGS, Array, Buffer, Message, Plan, Tensor
from tensorxfer.bench._soak.polling import poll

_ANSWER = "answer"


class _Side:
    def __init__(
        self,
        endpoint: tx.Endpoint,
        noise: bytes,
        plan: Plan,
        peer: str,
        report_loss: Callable[[str], None],
    ) -> None:
        self._endpoint, self._noise, self._plan, self._peer = endpoint, noise, plan, peer
        self._report_loss = report_loss
        self._lost = False

    def _value(self, message: Message, **contents: object) -> dict[str, Any]:
        return {"exchange": self._plan.number, "index": message.index, **contents}

    def _value_of(self, message: Message, buffers: list[Buffer]) -> dict[str, Any]:
        return self._value(message, tensors=tuple(buffer.argument for buffer in buffers))

    def _check(self, message: Message, tensors: Iterable[Array], in_targets: bool) -> None:
        for position, (tensor, got) in enumerate(zip(message.tensors, tensors, strict=True)):
            if difference := _difference(got, tensor, self._noise):
                target = tensor.target_layout if in_targets else "new"
                raise BenchError(
                    f"wrong bytes: tensor {position} of {self._name(message)} {difference}. It is "
                    f"{tensor.dtype}{list(tensor.shape)}, {_action(message)} "
                    f"{'by index ' * tensor.indexed}"
                    f"from {tensor.source_layout} into {target} memory."
                )

    def _check_targets(self, message: Message, targets: list[Buffer]) -> None:
        self._check(message, (target.view[target.index] for target in targets), in_targets=True)
        if any(map(_written_outside, targets)):
            raise BenchError(f"wrong bytes: {self._name(message)} was written outside its target.")

    def _name(self, message: Message) -> str:
        return f"message {message.index} of exchange {self._plan.number}"

    def _note_loss(self, what: str) -> None:
        if not self._lost:
            self._lost = True
            self._report_loss(what)

    @contextlib.contextmanager
    def _noting_loss(self) -> Iterator[None]:
        try:
            yield
        except (tx.PeerLost, tx.Mismatch) as error:  # after a lost message, `into` may not fit
            self._note_loss(f"{type(error).__name__}: {error}")


class Sending(_Side):
    """Every source is overwritten as soon as the library allows it."""

    def run(self) -> None:
        self._granted: list[tuple[Message, list[Buffer]]] = []
        with contextlib.ExitStack() as publications:
            with self._noting_loss(), contextlib.ExitStack() as sends:
                self._send(self._plan.opener, None, publications)
                for message in self._plan.messages:
                    self._send(message, None if self._plan.sends_block else sends, publications)
            with self._noting_loss():
                self._endpoint.recv(self._peer, tag=_ANSWER)
                for message, targets in self._granted:
                    self._check_targets(message, targets)

    def _send(
        self,
        message: Message,
        sends: contextlib.ExitStack | None,
        publications: contextlib.ExitStack,
    ) -> None:
        if message.written:
            buffers = [tensor.target() for tensor in message.tensors]
            self._granted.append((message, buffers))
        else:
            buffers = [tensor.source(self._noise, message.shared) for tensor in message.tensors]
        value = self._value_of(message, buffers)
        if message.shared or (message.published and not message.snapshot):
            publications.callback(_erase, buffers)  # the peer uses this memory until it answers
            buffers = []
        if message.published:
            ticket = self._endpoint.publish(value, copy=message.snapshot, writable=message.written)
            publications.callback(self._endpoint.release, ticket)
            value = self._value(message, ticket=str(ticket))
        if sends is None:
            self._endpoint.send(value, self._peer, tag=message.tag, share=message.shared)
            _erase(buffers)
        else:
            sends.callback(_erase, buffers)
            send = self._endpoint.isend(value, self._peer, tag=message.tag, share=message.shared)
            sends.callback(send.wait)


class Receiving(_Side):
    def run(self, opener: dict[str, Any]) -> Counter[str]:
        """Returns how many messages, fetches, writes and bytes it has checked."""
        self._checked = Counter[str]()
        self._latest = dict.fromkeys(TAGS, 0)
        self._check(self._plan.opener, opener["tensors"], in_targets=False)
        self._count(self._plan.opener)
        messages = self._plan.messages
        if self._plan.tag_by_tag:
            messages = sorted(messages, key=lambda message: TAGS.index(message.tag))
        receives = map(self._begin, messages)
        one_at_a_time = self._plan.receives_block or self._plan.receives_poll
        with contextlib.closing(asyncio.new_event_loop()) as self._loop:
            for finish in receives if one_at_a_time else list(receives):
                with self._noting_loss():
                    finish()
        if self._lost:
            self._drain()
        with self._noting_loss():
            self._endpoint.send(None, self._peer, tag=_ANSWER)
        return self._checked

    def _begin(self, message: Message) -> Callable[[], None]:
        """Posts a receive, unless they block or poll. Returns what completes and checks it."""
        into, targets = (None, []) if message.published else self._into(message)
        irecv = partial(self._endpoint.irecv, self._peer, tag=message.tag, into=into)
        get: Callable[[], Any]
        if self._plan.receives_poll:
            random = Random(f"{self._plan.number} {message.index}")
            get = partial(self._loop.run_until_complete, poll(irecv, random))
        elif self._plan.receives_block:
            get = partial(self._endpoint.recv, self._peer, tag=message.tag, into=into)
        else:
            get = irecv().wait

        def finish() -> None:
            arrived = self._accept(message.tag, get(), targets)
            if arrived is not message:
                self._note_loss(f"{self._name(arrived)} came in place of message {message.index}.")

        return finish

    def _drain(self) -> None:
        for tag in TAGS:
            with contextlib.suppress(tx.PeerLost):
                while True:
                    self._accept(tag, self._endpoint.recv(self._peer, tag=tag), [])

    def _accept(self, tag: int | str, value: Any, targets: list[Buffer]) -> Message:
        message = self._identify(tag, value)
        with self._noting_loss():
            if message.written:
                sources = [tensor.source(self._noise) for tensor in message.tensors]
                self._endpoint.write(value["ticket"], self._value_of(message, sources))
                _erase(sources)
                self._count(message)  # its sender checks it
                return message
            if message.published:
                into, targets = self._into(message)
                value = self._endpoint.fetch(value["ticket"], into=into)
            if targets:
                self._check_targets(message, targets)
            else:
                self._check(message, value["tensors"], in_targets=False)
            self._count(message)
        return message

    def _identify(self, tag: int | str, value: Any) -> Message:
        number, index, latest = value["exchange"], value["index"], self._latest[tag]
        arrival = f"message {index} of exchange {number} came on tag {tag!r}"
        if number != self._plan.number or index <= latest:
            raise BenchError(
                f"out of order: {arrival} after message {latest} of exchange {self._plan.number}."
            )
        self._latest[tag] = index
        message: Message = self._plan.messages[index - 1]
        if message.tag != tag:
            raise BenchError(f"out of order: {arrival}, but was sent on {message.tag!r}.")
        return message

    def _into(self, message: Message) -> tuple[Any, list[Buffer]]:
        """Returns the `into` argument, and the memory of each of its tensors."""
        if not message.into:
            return None, []
        targets = [tensor.target() for tensor in message.tensors]
        return self._value_of(message, targets), targets

    def _count(self, message: Message) -> None:
        self._checked["messages"] += 1
        self._checked["bytes"] += sum(tensor.nbytes for tensor in message.tensors)
        if message.published:
            self._checked["writes" if message.written else "fetches"] += 1


def _action(message: Message) -> str:
    if message.published:
        return "written" if message.written else "fetched"
    return "shared" if message.shared else "sent"


def _difference(got: Array, tensor: Tensor, noise: bytes) -> str | None:
    if (got.dtype, got.shape) != (tensor.dtype, tensor.shape):
        return f"came as {got.dtype}{list(got.shape)}"
    if noise.startswith(_bytes_of(got).data, tensor.start):  # a memcmp, with no copy
        return None
    wrong = np.flatnonzero(_bytes_of(got) != _bytes_of(tensor.contents(noise)))
    return f"differs in {wrong.size} of its {got.nbytes} bytes, first at {wrong[0]}"


def _written_outside(target: Buffer) -> bool:
    view, memory = target.view, target.memory
    if view.size == memory.size:
        return False
    view[...] = np.zeros((), view.dtype)
    return bool(np.count_nonzero(_bytes_of(memory)))


def _bytes_of(array: Array) -> Array:
    return array.ravel().view(np.uint8)


def _erase(buffers: Iterable[Buffer]) -> None:
    for buffer in buffers:
        _bytes_of(buffer.memory).fill(0)
