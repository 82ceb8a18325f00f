"""The seeded simulation of weight sync, and proof that its checks can fail."""

import pytest

from tensorxfer.weights import _deltas, _directory, _rank, _relays, _sources
from tests.weights.simulation.job import simulate
from tests.weights.simulation.scheduler import ViolationError

SEEDS = range(80)


def test_the_promises_hold_for_every_seed():
    seen = set()
    for seed in SEEDS:
        seen |= (+simulate(seed).oracle.seen).keys()
    assert seen >= {"full", "delta", "TransferTimeout", "Closed", "Gone", "Refusal", "Leave"}


def test_a_seed_gives_the_same_run_each_time():
    assert simulate(2).scheduler.steps == simulate(2).scheduler.steps


def ignore_restarts(patch):
    def is_complete(self, number):
        is_new = not self._newest or number > self._newest.number
        holders = [rank for rank in self._ranks.values() if number in rank.held]
        return is_new and len(holders) == self._world_size

    patch(_directory.Directory, "_is_complete", is_complete)


def leave_relays_published(patch):
    patch(_sources.Relay, "close", lambda _: None)


def overwrite_the_oldest_snapshot(patch):
    patch(_rank, "choose_victim", lambda held, keep, *_: held[0] if len(held) > keep else None)


def keep_every_snapshot(patch):
    patch(_rank, "choose_victim", lambda *_: None)


def protect_no_reader(patch):
    choose = _rank.choose_victim
    patch(_rank, "choose_victim", lambda *arguments: choose(*arguments[:-1], None))


def use_no_relay(patch):
    patch(_relays.Relays, "join", lambda *_: None)


def apply_no_delta(patch):
    patch(_deltas, "patch", lambda *_: True)


def offer_an_older_version(patch):
    offer = _directory.Directory._offer

    def offer_oldest(self, *arguments):
        newest, self._newest = self._newest, next(iter(self._versions.values()), None)
        offer(self, *arguments)
        self._newest = newest

    patch(_directory.Directory, "_offer", offer_oldest)


# Each defect, with the seeds whose kind of run can show it, and the complaint.
DEFECTS = {
    ignore_restarts: (SEEDS, "joins the shards|Mismatch"),
    leave_relays_published: (SEEDS, "still has a publication|is not version"),
    overwrite_the_oldest_snapshot: (SEEDS[2::8], "the newest complete version"),
    keep_every_snapshot: (SEEDS, "snapshots"),
    protect_no_reader: (SEEDS[1::8], "starved"),
    use_no_relay: (SEEDS[::8], "The trainer has sent"),
    apply_no_delta: (SEEDS, "is not version"),
    offer_an_older_version: (SEEDS[1::8], "has version"),
}


@pytest.mark.parametrize("defect", DEFECTS)
def test_a_defect_is_found(monkeypatch, defect):
    seeds, complaint = DEFECTS[defect]
    defect(monkeypatch.setattr)
    with pytest.raises(ViolationError, match=complaint):
        list(map(simulate, seeds))
