"""`Client`, through which a trainer rank or a subscriber exchanges messages with the leader."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator

from tensorxfer.address import redact
from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import Closed, PeerLost, TransferError, TransferTimeout
from tensorxfer.transfer import Transfer
from tensorxfer.weights import _messages as m
from tensorxfer.weights import _runtime
from tensorxfer.weights._runtime import Deadline

ASK_AGAIN = 5.0  # seconds; a message is lost if its connection is cut
_PAUSE = 0.02  # between attempts to connect


class Client:
    def __init__(self, ep: Endpoint, leader: str | None, name: str) -> None:
        """Without `leader`, that is on this endpoint."""
        if not isinstance(ep, Endpoint):
            raise TypeError(f"ep is an Endpoint, not a {type(ep).__name__}.")
        if leader is not None:
            with contextlib.suppress(TransferTimeout, PeerLost):
                ep.connect(leader, timeout=0)  # this checks the address, and starts to dial
        self.id = os.urandom(8).hex()
        self._ep, self._leader = ep, ep.address if leader is None else leader
        self._leader_tag, self._tag = m.tag_of(name), m.tag_of(name, self.id)
        self._serials = itertools.count(1)
        self._has_sent = False
        self._process = os.getpid()
        self.description = f'the leader of "{name}" at {redact(self._leader.strip())}'

    @property
    def is_inherited(self) -> bool:
        """In a forked child, a lock may be held for ever by one of the parent's threads."""
        return os.getpid() != self._process

    def check_process(self) -> None:
        if self.is_inherited:
            raise Closed("This was inherited through a fork. Make a new one, on a new Endpoint.")

    def next_serial(self) -> int:
        return next(self._serials)

    def send(self, message: m.Message, serial: int = 0) -> Transfer:
        self._has_sent = True
        return self._ep.isend(m.pack(self.id, serial, message), self._leader, tag=self._leader_tag)

    def tell(self, message: m.Message, serial: int = 0) -> Transfer | None:
        """Sends a message whose loss a later one makes up for."""
        with contextlib.suppress(TransferError):
            return self.send(message, serial)
        return None

    def receive(self) -> Transfer:
        return self._ep.irecv(self._leader, tag=self._tag)

    def connect(self, seconds: float) -> bool:
        """Raises PeerLost only for a whole address, whose endpoint cannot come back."""
        try:
            self._ep.connect(self._leader, timeout=seconds)
        except TransferTimeout:
            return False
        except PeerLost:
            if "://" in self._leader:
                raise
            _runtime.sleep(min(_PAUSE, seconds))
            return False
        return True

    def ask(self, question: m.Message, deadline: Deadline) -> m.Message:
        """Returns the answer. Meanwhile it connects and asks again as often as need be."""
        serial, waiting_for = self.next_serial(), deadline.waiting_for
        while True:
            try:
                for answer in self.answers(question, serial, ASK_AGAIN, deadline):
                    return answer
            except PeerLost:
                deadline.waiting_for = f"{self.description}, which cannot be reached"
                deadline.wait([], _PAUSE)
                while not self.connect(deadline.next_wait()):
                    pass
                deadline.waiting_for = waiting_for

    def answers(
        self, question: m.Message, serial: int, seconds: float, deadline: Deadline
    ) -> Iterator[m.Message]:
        """Asks once, and yields the answers that begin to arrive within these seconds."""
        send, receive = self.send(question, serial), self.receive()
        end = _runtime.now() + seconds
        try:
            while _runtime.now() < end or receive.progress[0] or not send.done():
                if deadline.wait([receive]):
                    _, answered, answer = m.unpack(receive.wait())
                    if isinstance(answer, m.Leave):
                        return
                    if answered == serial:
                        yield answer
                    receive = self.receive()
                elif send.done():
                    send.wait()
        finally:  # an exception's traceback would keep it posted, to take a later call's answer
            with contextlib.suppress(Closed):
                receive.cancel()

    def close(self) -> None:
        if self._has_sent:
            self.tell(m.Leave())
        with contextlib.suppress(Closed, TransferTimeout):
            while self._ep.stats()["queued_messages"]:  # answers that came too late
                self._ep.recv(tag=self._tag, timeout=0)
