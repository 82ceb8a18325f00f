"""The promises that are checked. The oracle sees every call of every endpoint."""

from collections import Counter
from typing import NamedTuple

from tensorxfer.weights import _messages as m
from tests.weights.simulation.model import bits


class Version(NamedTuple):
    epoch: int
    number: int


class Oracle:
    def __init__(self, scheduler, model, keep, verbose):
        self._scheduler, self._model, self._keep, self._verbose = scheduler, model, keep, verbose
        self.complete = []
        """The versions that leaders have called complete, in that order."""
        self.served = 0
        """The bytes of weights and deltas that trainer ranks have sent."""
        self.ranks = {}
        """By its endpoint, the latest `TrainerRank` there."""
        self.answers = Counter()
        """How often each question of each worker has been answered."""
        self.seen = Counter()
        """The kinds of message and of outcome that the run has had."""
        self._snapshots = {}  # by their tickets, each one's rank and version
        self._leader, self._newest = None, None  # of the last complete version

    def check(self, holds, promise):
        if not holds:
            self._scheduler.fail(promise)

    # Events of the network

    def on_send(self, ep, to, value):
        _, serial, message = m.unpack(value)
        if self._verbose:
            text = repr(message).replace("0" * 12, "")
            print(f"{self._scheduler.time:9.4f}      {ep} to {to}, {serial}: {text:.420}")
        self.seen[type(message).__name__] += 1
        if isinstance(message, m.Offer | m.Route):
            self.answers[to, serial] += 1
        match message:
            case m.Status() if message.complete is not None:
                self._on_complete(self.ranks[ep], message.complete)
                self._on_known(to, self.ranks[ep], serial)
            case m.Status():
                self._on_known(to, self.ranks[ep], serial)
            case m.Offer():
                self._on_complete(self.ranks[ep], message.number)
            case m.Route():
                versions = {self._snapshots[ticket][1] for ticket in message.ranks if ticket}
                self.check(len(versions) < 2, f"One version joins the shards {sorted(versions)}.")

    def _on_known(self, ep, leader, serial):
        if serial and (rank := self.ranks.get(ep)):
            rank.known_to = leader

    def _on_complete(self, leader, number):
        if leader is not self._leader or number > self._newest.number:
            self._leader, self._newest = leader, leader.published[number]
            self.complete.append(self._newest)
            self._scheduler.log(f"{self._newest} is complete")

    def on_publish(self, ep, ticket, value):
        if isinstance(value, list):
            rank = self.ranks[ep]
            self._snapshots[ticket] = rank, rank.latest
            count = sum(one in self._snapshots for one in ep.publications)
            self.check(count <= self._keep + 1, f"{ep} has {count} snapshots.")

    def on_release(self, ep, ticket):
        rank, version = self._snapshots.get(ticket, (None, None))
        if rank and version == self._newest and rank.running and self._leader.running:
            # A rank that has lost its connection cannot learn that a version has become complete.
            is_excused = version.number <= rank.unconfirmed
            self.check(is_excused, f"{ep} has dropped {version}, the newest complete version.")

    def on_served(self, ep, ticket, size):
        self.served += size if ep in self.ranks else 0

    def on_loss(self, ep, peer):
        if (rank := self.ranks.get(ep)) and (peer is None or peer in self.ranks) and rank.latest:
            rank.unconfirmed = rank.latest.number

    # The results of calls

    def check_into(self, worker, since=0):
        """`into` must be a version that was complete, from that place in `complete` on."""
        number = worker.subscriber.version
        if number is None:
            return
        versions = [one for one in self.complete[since:] if one.number == number]
        self.check(versions, f"{worker.ep} has version {number}, not {self.complete[since:]}.")
        held = bits(worker.into)
        expected = (bits(worker.sharding.of(self._model.weights(*one))) for one in versions)
        self.check(held in expected, f"The into of {worker.ep} is not version {number}.")
