"""A subscriber that has a kept version gets only what has changed, and the result is exact."""

import itertools
import threading

import ml_dtypes
import numpy as np
import pytest

import tensorxfer as tx
from tensorxfer import _core
from tests.weights.jobs import (
    SIZE,
    differing,
    fail,
    sharded,
    stepped,
    weights,
    zeros,
)

pytestmark = pytest.mark.usefixtures("small_chunks")
staged_or_not = pytest.mark.parametrize("staged", [True, False], ids=["staged", "unstaged"])


def sync(job, worker, version, state):
    """Publishes the state, checks that it arrives, and returns the record."""
    job.publish(version, state)
    assert worker.update(version) == version
    assert not differing(worker.into, state)
    return worker.history[-1]


@staged_or_not
def test_a_small_step_moves_few_bytes(job, staged):
    state = weights(1, {"a": (300, 200), "b": (200, 301)}, ml_dtypes.bfloat16)
    job.trainer(2, deltas=True)
    worker = job.worker(zeros(state), staged=staged)
    full = sync(job, worker, 1, state)
    assert not full["delta"]
    for version in 2, 3, 4:
        record = sync(job, worker, version, state := stepped(state, version, share=0.01))
        assert record["delta"]
        assert 0 < record["bytes"] < 0.03 * full["bytes"]
    assert sync(job, worker, 5, state)["bytes"] == 0


@staged_or_not
def test_a_step_that_changes_everything_moves_no_more_than_the_weights(job, staged):
    job.trainer(2, deltas=True)
    worker = job.worker(staged=staged)
    records = [sync(job, worker, version, weights(version)) for version in (1, 2)]
    assert [(record["delta"], record["bytes"]) for record in records] == [(False, SIZE)] * 2
    assert sync(job, worker, 3, stepped(weights(2)))["delta"]


@staged_or_not
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_nan_and_negative_zero_are_exact(job, dtype, staged):
    array = np.zeros(3000, dtype)
    array[1000:2000] = np.nan
    job.trainer(deltas=True)
    worker = job.worker({"w": np.ones_like(array)}, staged=staged)
    sync(job, worker, 1, {"w": array})
    assert sync(job, worker, 2, {"w": array})["bytes"] == 0, "a NaN is equal to itself"
    array[5] = -0.0
    array.view(f"u{array.itemsize}")[1500] ^= 1  # another NaN
    array[1600], array[2999] = 0, np.nan
    assert sync(job, worker, 3, {"w": array})["delta"]


@staged_or_not
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_one_byte_dtypes_at_odd_offsets(job, axis, staged):
    rng = np.random.default_rng(0)
    shapes = {"a": (3,), "b": (7, 33, 45), "c": (1,), "d": (101, 67), "e": (), "f": (5001,)}
    state = {name: np.array(rng.integers(256, size=shape), "u1") for name, shape in shapes.items()}
    state |= weights(1, {"half": (11, 13)}, np.float16) | {"text": np.array([b"abc"] * 333)}
    job.trainer(2, deltas=True)
    workers = [job.worker(sharded(zeros(state), n, 3, axis), staged=staged) for n in range(3)]
    for version in range(4):
        job.publish(version, state := stepped(state, version, share=0.02))
        for n, worker in enumerate(workers):
            assert worker.update(version) == version
            assert not differing(worker.into, sharded(state, n, 3, axis))
            # A delta that is wrong gives right bytes too, but only by a full transfer.
            assert not version or worker.history[-1]["bytes"] < worker.history[0]["bytes"] / 4


def test_deltas_are_of_the_cast_values(job):
    state = {"w": np.ones(5000, np.float32)}
    publisher = job.trainer(dtype=np.float16, deltas=True)
    worker = job.worker({"w": np.zeros(5000, np.float16)})
    for version in 1, 2:
        publisher.publish(state, version)
        worker.update(version)
        state["w"] += 1e-6
    assert (worker.history[-1]["delta"], worker.history[-1]["bytes"]) == (True, 0)


@pytest.mark.parametrize("deltas", [False, "auto"])
def test_a_worker_on_the_same_host_gets_no_delta_unless_told_to(job, deltas):
    job.trainer(deltas=deltas)
    worker = job.worker()
    records = [sync(job, worker, version, stepped(weights(1), version)) for version in (1, 2, 3)]
    assert [(record["delta"], record["bytes"]) for record in records] == [(False, SIZE)] * 3


def test_a_rank_without_deltas_sends_its_part_in_full(job):
    leader = job.publisher(world_size=2, deltas=True)
    job.ranks = [
        leader,
        job.publisher(rank=1, world_size=2, leader=leader.ep.address, deltas=False),
    ]
    worker = job.worker()
    sync(job, worker, 1, weights(1))
    assert 0.45 * SIZE < sync(job, worker, 2, stepped(weights(1)))["bytes"] < 0.6 * SIZE


@pytest.mark.parametrize(
    ("keep", "skipped", "is_delta"), [(1, 0, True), (3, 1, True), (3, 2, False)]
)
def test_the_base_has_to_be_a_kept_version(job, keep, skipped, is_delta):
    job.trainer(2, keep=keep, deltas=True)
    worker, state = job.worker(), weights(1)
    sync(job, worker, 0, state)
    job.settle(worker)
    for version in range(1, skipped + 1):
        job.publish(version, state := stepped(state, version))
    assert sync(job, worker, 9, stepped(state, 9))["delta"] == is_delta


@staged_or_not
def test_the_base_is_known_by_identity_and_not_by_its_number(job, staged):
    first = job.trainer(deltas=True)
    worker = job.worker(staged=staged)
    sync(job, worker, 1, weights(1))
    first.close()
    job.ranks = [job.publisher(first.ep, deltas=True)]
    job.publish(1, other := stepped(weights(1), 1))
    record = sync(job, worker, 2, stepped(other, 2))
    assert (record["delta"], record["bytes"]) == (False, SIZE)


def test_the_base_of_a_staged_subscriber_is_what_it_has_prefetched(job):
    job.trainer(deltas=True)
    worker, state = job.worker(), weights(1)
    for version in 1, 2, 3:
        job.publish(version, state := stepped(state, version))
        worker.prefetch(version)
        worker.into["up"][...] = version
    assert worker.apply() == 3
    assert not differing(worker.into, state)
    assert worker.history[-1]["bytes"] < SIZE / 10


@pytest.mark.parametrize("share", [0, 0.01], ids=["no step", "a step"])
@pytest.mark.parametrize("part", [np.s_[17, 5], np.s_[:]], ids=["an element", "a tensor"])
def test_an_unstaged_subscriber_notices_that_the_user_has_changed_into(job, part, share):
    job.trainer(2, deltas=True)
    worker = job.worker(staged=False)
    sync(job, worker, 1, weights(1))
    worker.into["up"][part] += 1
    assert sync(job, worker, 2, stepped(weights(1), share=share))["bytes"] < SIZE


@staged_or_not
def test_a_delta_whose_checksum_is_wrong_means_a_full_transfer(job, monkeypatch, staged):
    job.trainer(deltas=True)
    worker = job.worker(staged=staged)
    sync(job, worker, 1, weights(1))
    monkeypatch.setattr(_core, "find_changes", lambda old, new, mask: mask.fill(0))
    record = sync(job, worker, 2, stepped(weights(1), share=0.05))
    assert record["bytes"] > 0.9 * SIZE


def test_a_rank_that_cannot_make_a_delta_sends_everything(job, monkeypatch):
    def find_changes(*_):
        raise MemoryError

    job.trainer(deltas=True)
    worker = job.worker()
    sync(job, worker, 1, weights(1))
    monkeypatch.setattr(_core, "find_changes", find_changes)
    assert sync(job, worker, 2, stepped(weights(1)))["bytes"] == SIZE


def test_replicas_that_differ_do_not_make_a_delta_inexact(job):
    """Each update reads another replica, so a delta of one meets the bytes of the other."""
    job.trainer(2, deltas=True)
    workers = [job.worker(relay=False), job.worker(relay=False)]
    states = [weights(1), stepped(weights(1), 99)]
    for version in 1, 2:
        states = [stepped(state, version) for state in states]
        for publisher, state in zip(job.ranks, states, strict=True):
            publisher.publish(state, version)
        workers.reverse()
        for worker in workers:
            assert worker.update(version) == version
            assert [] in [differing(worker.into, state) for state in states]


@staged_or_not
@pytest.mark.parametrize("next_version", [2, 3])
def test_an_update_that_fails_in_the_middle_of_a_delta_is_made_good(
    job, monkeypatch, next_version, staged
):
    state = weights(1, {"w": (300, 300)})
    job.trainer(2, keep=3, deltas=True)
    worker = job.worker(zeros(state), staged=staged)
    sync(job, worker, 1, state)
    job.publish(2, changed := stepped(state, 2))
    calls, apply_delta = itertools.count(1), _core.apply_delta
    monkeypatch.setattr(
        _core, "apply_delta", lambda *given: fail() if next(calls) == 12 else apply_delta(*given)
    )
    with pytest.raises(tx.LimitExceeded):
        worker.update(2)
    assert worker.version == (1 if staged else None)
    assert bool(differing(worker.into, state)) != staged
    if next_version == 3:
        job.publish(3, changed := stepped(changed, 3))
    assert worker.update(next_version) == next_version
    assert not differing(worker.into, changed)


def test_changes_are_found_once_for_each_pair_of_versions(job, monkeypatch):
    calls, find_changes = [], _core.find_changes
    monkeypatch.setattr(_core, "find_changes", lambda *given: calls.append(find_changes(*given)))
    publisher, state = job.trainer(deltas=True), weights(1)
    parts = [(0, 1, 0), (0, 1, 0), (0, 2, 1), (1, 2, 1), (1, 3, 0)]
    workers = [job.worker(sharded(zeros(), *part), relay=False) for part in parts]
    publications = []
    for version in range(6):
        job.publish(version, state := stepped(state, version))
        assert len(calls) == max(version - 1, 0), "publish does not look for changes"
        for worker, part in zip(workers, parts, strict=True):
            assert worker.update(version) == version
            assert not differing(worker.into, sharded(state, *part))
            assert worker.history[-1]["delta"] == (version > 0)
            job.settle(worker)
        assert len(calls) == version
        publications.append(publisher.ep.stats()["publications"])
    assert len(set(publications[2:])) == 1, "the deltas of a version go with it"


def test_publish_does_not_wait_for_a_delta_even_if_it_overwrites_its_versions(job, monkeypatch):
    job.trainer(keep=1, deltas=True)
    worker, state = job.worker(), weights(1)
    sync(job, worker, 1, state)
    job.publish(2, stepped(state, 2))
    find_changes, overtaken = _core.find_changes, threading.Event()

    def publish_meanwhile():
        for version in 3, 4:
            job.publish(version, stepped(state, version))
        overtaken.set()

    def find_changes_late(*given):
        if not overtaken.is_set():
            threading.Thread(target=publish_meanwhile).start()
            overtaken.wait(20)
        find_changes(*given)

    monkeypatch.setattr(_core, "find_changes", find_changes_late)
    assert worker.update(2) == 4
    assert overtaken.is_set()
    assert not differing(worker.into, stepped(state, 4))
