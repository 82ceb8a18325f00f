"""Sends and receives one exchange, and checks everything that arrives.

    sender                              receiver
    the opener, with a blocking send -> from anyone
    messages and tickets, on TAGS    -> from that sender, and it fetches each ticket
                                     <- the answer, after which the tickets are released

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
from tensorxfer.bench._soak.plan import TAGS, Array, Message, Plan, Tensor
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
        with contextlib.ExitStack() as publications:
            with self._noting_loss(), contextlib.ExitStack() as sends:
                self._send(self._plan.opener, None, publications)
                for message in self._plan.messages:
                    self._send(message, None if self._plan.sends_block else sends, publications)
            with self._noting_loss():
                self._endpoint.recv(self._peer, tag=_ANSWER)

    def _send(
        self,
        message: Message,
        sends: contextlib.ExitStack | None,
        publications: contextlib.ExitStack,
    ) -> None:
        sources, views = zip(*map(self._source, message.tensors), strict=True)
        value = self._value(message, tensors=views)
        if message.published:
            ticket = self._endpoint.publish(value, copy=message.snapshot)
            if not message.snapshot:
                publications.callback(_erase, sources)
                sources = ()
            publications.callback(self._endpoint.release, ticket)
            value = self._value(message, ticket=str(ticket))
        if sends is None:
            self._endpoint.send(value, self._peer, tag=message.tag)
            _erase(sources)
        else:
            sends.callback(_erase, sources)
            sends.callback(self._endpoint.isend(value, self._peer, tag=message.tag).wait)

    def _source(self, tensor: Tensor) -> tuple[Array, Array]:
        memory, view = tensor.allocate(tensor.source_layout)
        view[...] = tensor.contents(self._noise)
        return memory, view


class Receiving(_Side):
    def run(self, opener: dict[str, Any]) -> Counter[str]:
        """Returns how many messages, fetches and bytes it has checked."""
        self._checked = Counter[str]()
        self._latest = dict.fromkeys(TAGS, 0)
        self._check(self._plan.opener, opener)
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
        into, memories = (None, []) if message.published else self._into(message)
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
            arrived = self._accept(message.tag, get(), into, memories)
            if arrived is not message:
                self._note_loss(f"{self._name(arrived)} came in place of message {message.index}.")

        return finish

    def _drain(self) -> None:
        for tag in TAGS:
            with contextlib.suppress(tx.PeerLost):
                while True:
                    self._accept(tag, self._endpoint.recv(self._peer, tag=tag), None, [])

    def _accept(self, tag: int | str, value: Any, into: Any, memories: list[Array]) -> Message:
        message = self._identify(tag, value)
        with self._noting_loss():
            if message.published:
                into, memories = self._into(message)
                value = self._endpoint.fetch(value["ticket"], into=into)
                self._checked["fetches"] += 1
            self._check(message, into or value)
            if into and any(map(_written_outside, into["tensors"], memories)):
                raise BenchError(f"wrong bytes: {self._name(message)} was written outside `into`.")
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

    def _into(self, message: Message) -> tuple[Any, list[Array]]:
        """Returns the `into` argument, and the base array of each of its tensors."""
        if not message.into:
            return None, []
        memories, views = zip(*(t.allocate(t.target_layout) for t in message.tensors), strict=True)
        return self._value(message, tensors=views), list(memories)

    def _check(self, message: Message, value: dict[str, Any]) -> None:
        for position, (tensor, got) in enumerate(
            zip(message.tensors, value["tensors"], strict=True)
        ):
            if difference := _difference(got, tensor, self._noise):
                action = "fetched" if message.published else "sent"
                target = tensor.target_layout if message.into else "new"
                raise BenchError(
                    f"wrong bytes: tensor {position} of {self._name(message)} {difference}. It is "
                    f"{tensor.dtype}{list(tensor.shape)}, {action} "
                    f"from {tensor.source_layout} into {target} memory."
                )
            self._checked["bytes"] += got.nbytes
        self._checked["messages"] += 1

    def _name(self, message: Message) -> str:
        return f"message {message.index} of exchange {self._plan.number}"


def _difference(got: Array, tensor: Tensor, noise: bytes) -> str | None:
    if (got.dtype, got.shape) != (tensor.dtype, tensor.shape):
        return f"came as {got.dtype}{list(got.shape)}"
    if noise.startswith(_bytes_of(got).data, tensor.start):  # a memcmp, with no copy
        return None
    wrong = np.flatnonzero(_bytes_of(got) != _bytes_of(tensor.contents(noise)))
    return f"differs in {wrong.size} of its {got.nbytes} bytes, first at {wrong[0]}"


def _written_outside(view: Array, memory: Array) -> bool:
    if view.size == memory.size:
        return False
    view[...] = np.zeros((), view.dtype)
    return bool(np.count_nonzero(_bytes_of(memory)))


def _bytes_of(array: Array) -> Array:
    return array.ravel().view(np.uint8)


def _erase(memories: Iterable[Array]) -> None:
    for memory in memories:
        _bytes_of(memory).fill(0)
