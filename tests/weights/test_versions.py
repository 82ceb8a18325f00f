"""Which version a subscriber gets, which ones a trainer keeps, and what a failure leaves behind."""

import json
import logging
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorxfer as tx
from tensorxfer.weights import _libraries
from tests.support.messaging import port_of, secret_of
from tests.support.processes import eventually
from tests.weights.jobs import (
    SIZE,
    after_chunks,
    differing,
    fail,
    name_of,
    sharded,
    sources,
    weights,
    zeros,
)

pytestmark = pytest.mark.usefixtures("small_chunks")
staged_or_not = pytest.mark.parametrize("staged", [True, False], ids=["staged", "unstaged"])


def holds(worker, version):
    return (worker.version, differing(worker.into, weights(version))) == (version, [])


def snapshots(publisher):
    return publisher.ep.stats()["publications"]


def publish_at(job, rank, *versions):
    for version in versions:
        job.ranks[rank].publish(sharded(weights(version), rank, len(job.ranks)), version)


def after_asking(worker, action):
    """Calls `action` once, when the worker has sent its next message to the leader."""

    def isend(*arguments, **options):
        del worker.ep.isend
        transfer = worker.ep.isend(*arguments, **options)
        action()
        return transfer

    worker.ep.isend = isend


# Complete versions


def test_publish_takes_a_snapshot(job):
    state = weights(1)
    job.trainer().publish(state, 1)
    for array in state.values():
        array[...] = 0
    worker = job.worker()
    assert worker.version is None
    worker.update(1)
    assert holds(worker, 1)


def test_update_gives_the_newest_version_whatever_at_least_is(job):
    job.trainer(2)
    for version in 1, 5, 9:
        job.publish(version)
    worker = job.worker()
    assert [worker.update(at_least) for at_least in (9, None, 1, -3, np.int64(9))] == [9] * 5
    assert holds(worker, 9)


def test_versions_may_be_any_integers(job):
    publisher, worker = job.trainer(), job.worker()
    for version in -5, 0, np.int32(7), 2**63, 2**80:
        publisher.publish(weights(1), version)
        assert (got := worker.update(version)) == version
        assert type(got) is int
        assert eventually(lambda got=got: publisher.subscribers() == {name_of(worker.ep): got})


def test_a_version_is_complete_once_every_rank_has_published_it(job):
    job.trainer(3)
    worker = job.worker()
    for rank in 0, 2:
        publish_at(job, rank, 1)
    with pytest.raises(tx.TransferTimeout, match="waiting for a complete version from the leader"):
        worker.update(timeout=0.05)
    assert (worker.version, differing(worker.into, zeros())) == (None, [])

    publish_at(job, 1, 1, 2)
    publish_at(job, 0, 2)
    assert worker.update(1) == 1
    with pytest.raises(tx.TransferTimeout, match="waiting for version 2 or later"):
        worker.update(2, timeout=0.05)
    assert holds(worker, 1)
    assert len(worker.history) == 1


def test_update_waits_for_the_version_that_it_asks_for(job):
    job.trainer(2)
    job.publish(1)
    worker = job.worker()
    after_asking(worker, lambda: (job.publish(2), job.publish(4)))
    assert worker.update(at_least=3, timeout=None) == 4
    assert holds(worker, 4)


def test_the_answer_to_a_call_that_timed_out_is_not_taken_for_a_later_one(job):
    job.trainer()
    job.publish(1)
    worker = job.worker()
    for _ in range(3):
        with pytest.raises(tx.TransferTimeout):
            worker.update(timeout=0)
    job.publish(2)
    assert worker.update(2) == 2
    assert holds(worker, 2)


def test_ranks_may_skip_different_versions(job):
    job.trainer(2, keep=3)
    publish_at(job, 0, 1, 2, 4)
    publish_at(job, 1, 2, 3)
    worker = job.worker()
    assert worker.update(2) == 2
    assert holds(worker, 2)


def test_ranks_and_workers_may_start_before_the_leader(job):
    ep = job.endpoint()
    second = job.publisher(rank=1, world_size=2, leader=ep.address)
    second.publish(sharded(weights(1), 1, 2), 1, timeout=0)
    worker = job.worker(leader=ep.address)
    after_asking(
        worker, lambda: job.publisher(ep, world_size=2).publish(sharded(weights(1), 0, 2), 1)
    )
    assert worker.update() == 1
    assert holds(worker, 1)


@staged_or_not
def test_a_new_trainer_at_the_same_port_is_followed_even_to_a_lower_version(job, staged):
    ep = job.endpoint(token="shared")
    port = port_of(ep.address)
    job.publisher(ep, deltas=True).publish(weights(7), 7)
    worker = job.worker(ep=job.endpoint(token="shared"), leader=f"127.0.0.1:{port}", staged=staged)
    assert worker.update(7) == 7
    ep.close()
    with pytest.raises(tx.TransferTimeout):
        worker.update(timeout=0.05)
    assert holds(worker, 7)

    job.publisher(job.endpoint(token="shared", port=port), deltas=True).publish(weights(3), 3)
    assert worker.update() == 3
    assert holds(worker, 3)


@staged_or_not
def test_the_same_number_from_a_new_publisher_is_another_version(job, staged):
    first = job.trainer()
    first.publish(weights(1), 1)
    worker = job.worker(staged=staged)
    worker.update(1)
    first.close()
    job.publisher(first.ep).publish(weights(2), 1)
    assert worker.update(1) == 1
    assert not differing(worker.into, weights(2))


def test_no_version_joins_shards_from_before_and_after_a_rank_is_replaced(job):
    leader = job.trainer(2)
    job.publish(1)
    worker = job.worker()
    worker.update(1)
    publish_at(job, 0, 2)
    job.ranks[1].close()
    job.ranks[1] = job.publisher(rank=1, world_size=2, leader=leader.ep.address)
    publish_at(job, 1, 2)
    with pytest.raises(tx.TransferTimeout):
        worker.update(2, timeout=0.05)
    job.publish(3)
    assert worker.update(2) == 3
    assert holds(worker, 3)


# What the trainer keeps


@pytest.mark.parametrize("keep", [1, 2, 4])
def test_a_rank_reuses_the_memory_of_keep_snapshots_and_one_more(job, keep):
    state = {"w": np.ones(2**18)}
    publisher = job.trainer(keep=keep)
    tracemalloc.start()
    try:
        for version in range(3 * keep + 3):
            publisher.publish(state, version)
            assert min(version + 1, keep) <= snapshots(publisher) <= max(keep, 2)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (max(keep, 2) + 0.5) * state["w"].nbytes


@pytest.mark.parametrize("keep", [1, 2])
@pytest.mark.parametrize("ahead", [0, 1], ids=["the leader", "another rank"])
def test_the_newest_complete_version_stays_while_a_rank_runs_ahead(job, ahead, keep):
    job.trainer(2, keep=keep)
    job.publish(1)
    for version in range(2, 8):
        publish_at(job, ahead, version)
        assert snapshots(job.ranks[ahead]) <= keep + 1
    publish_at(job, 1 - ahead, 2, 3)
    worker = job.worker(relay=False)
    assert worker.update(1) == 1
    assert holds(worker, 1)
    publish_at(job, 1 - ahead, 7)
    assert worker.update(7) == 7
    assert holds(worker, 7)


@staged_or_not
def test_an_older_version_stays_while_it_is_read_and_publish_does_not_wait(job, staged):
    publisher = job.trainer()
    job.publish(1)
    worker = job.worker(staged=staged)
    after_chunks(worker.ep, 2, lambda: [job.publish(version) for version in range(2, 7)])
    assert worker.update(1) == 1
    assert holds(worker, 1)
    assert snapshots(publisher) == 3
    assert worker.update(6) == 6
    assert holds(worker, 6)


@staged_or_not
def test_a_reader_whose_version_goes_moves_on_to_the_newest(job, staged):
    job.trainer(2, keep=1)
    job.publish(1)
    worker = job.worker(staged=staged)
    after_chunks(worker.ep, 2, lambda: [job.publish(version) for version in range(2, 5)])
    assert worker.update(1) == 4
    assert holds(worker, 4)
    assert [snapshots(rank) for rank in job.ranks] == [2, 2]


def test_only_one_older_version_is_protected(job):
    publisher = job.trainer()
    first, second = job.worker(relay=False), job.worker(relay=False)
    job.publish(1)

    def read_the_next_version():
        job.publish(2)
        after_chunks(second.ep, 2, lambda: [job.publish(version) for version in range(3, 7)])
        second.update(2)

    after_chunks(first.ep, 2, read_the_next_version)
    first.update(1)
    assert sorted([first.version, second.version]) in ([1, 6], [2, 6])
    assert holds(first, first.version)
    assert holds(second, second.version)
    assert snapshots(publisher) == 3


def test_a_publish_that_fails_leaves_the_newest_version_and_can_be_repeated(job, monkeypatch):
    publisher = job.trainer(keep=1)
    job.publish(1)
    job.publish(2)
    with monkeypatch.context() as patch:
        patch.setattr(_libraries.NumPy, "copy", lambda *_: signal.default_int_handler(2, None))
        with pytest.raises(KeyboardInterrupt):
            job.publish(3)
    worker = job.worker()
    assert worker.update(2) == 2
    assert holds(worker, 2)
    job.publish(3)
    assert worker.update(3) == 3
    assert holds(worker, 3)
    assert snapshots(publisher) == 2


# prefetch and apply


def test_prefetch_leaves_into_alone_and_apply_needs_no_trainer(job):
    leader = job.trainer(2)
    worker = job.worker()
    job.publish(1)
    worker.update(1)
    job.publish(2)
    assert worker.prefetch(2) == 2
    assert holds(worker, 1)
    job.publish(3)
    leader.ep.close()
    assert worker.apply() == 2
    assert holds(worker, 2)


def test_apply_copies_the_latest_prefetch_and_can_be_repeated(job):
    job.trainer()
    worker = job.worker()
    for version in 1, 2:
        job.publish(version)
        assert (worker.prefetch(version), worker.version) == (version, None)
    for call in worker.apply, worker.apply, worker.update:
        worker.into["up"][...] = 0
        assert call() == 2
        assert holds(worker, 2)


def test_a_prefetch_that_finds_no_version_leaves_the_staged_one(job):
    job.trainer()
    job.publish(1)
    worker = job.worker()
    worker.prefetch(1)
    with pytest.raises(tx.TransferTimeout):
        worker.prefetch(2, timeout=0.02)
    assert worker.apply() == 1
    assert holds(worker, 1)


def test_apply_does_not_wait_for_a_prefetch_that_is_waiting_for_a_version(job):
    job.trainer()
    job.publish(1)
    worker, asked = job.worker(), threading.Event()
    worker.prefetch(1)
    after_asking(worker, asked.set)
    with ThreadPoolExecutor() as pool:
        prefetch = pool.submit(worker.prefetch, 2)
        assert asked.wait(60)
        assert worker.apply() == 1
        with pytest.raises(tx.TransferTimeout, match="another thread's update"):
            worker.update(timeout=0.02)
        job.publish(2)
        assert prefetch.result() == 2
    assert holds(worker, 1)
    assert worker.apply() == 2


def test_threads_may_update_while_another_publishes(job):
    job.trainer(2, keep=1, deltas=True)
    workers = [job.worker(), job.worker(), job.worker(staged=False)]

    def follow(worker):
        while (version := worker.version or 0) < 12:
            assert worker.update(version + 1) > version
            assert holds(worker, worker.version)

    with ThreadPoolExecutor(3) as pool:
        followers = [pool.submit(follow, worker) for worker in workers]
        for version in range(1, 13):
            job.publish(version)
        for follower in followers:
            follower.result()
    assert [worker.version for worker in workers] == [12] * 3


def test_only_a_staged_subscriber_has_a_copy_of_its_shard(job):
    state = {"w": np.ones((64, 2**14))}
    job.trainer().publish(state, 1)
    peaks = []
    for staged in True, False:
        worker = job.worker(sharded(zeros(state), 1, 2), staged=staged, relay=False)
        tracemalloc.start()
        try:
            worker.update(1)
            peaks.append(tracemalloc.get_traced_memory()[1] / worker.into["w"].tensor.nbytes)
        finally:
            tracemalloc.stop()
    assert 1 <= peaks[0] < 1.3
    assert peaks[1] < 0.3


# All or nothing


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("stop", "error"), [(fail, tx.LimitExceeded), (interrupt, KeyboardInterrupt)]
)
def test_a_failure_in_mid_transfer_leaves_the_old_version(job, stop, error):
    job.trainer(2)
    worker = job.worker()
    job.publish(1)
    worker.update(1)
    job.publish(2)
    after_chunks(worker.ep, 2, stop)
    with pytest.raises(error):
        worker.update(2)
    assert holds(worker, 1)
    with pytest.raises(ValueError, match="No whole version is staged"):
        worker.apply()
    assert holds(worker, 1)
    assert worker.update(2) == 2
    assert holds(worker, 2)


@pytest.mark.parametrize("next_version", [2, 3])
@pytest.mark.parametrize(("chunks", "version"), [(0, 1), (2, None)], ids=["before", "in mid-write"])
def test_an_unstaged_subscriber_has_no_version_once_it_has_written(
    job, chunks, version, next_version
):
    publisher = job.trainer(2, keep=3, deltas=False)
    worker = job.worker(staged=False)
    job.publish(1)
    worker.update(1)
    job.publish(2)
    after_chunks(worker.ep, chunks, fail)
    with pytest.raises(tx.LimitExceeded):
        worker.update(2)
    assert worker.version == version
    assert bool(differing(worker.into, weights(1))) == (version is None)
    assert eventually(lambda: publisher.subscribers() == {name_of(worker.ep): version})
    if next_version == 3:
        job.publish(3)
    assert worker.update(next_version) == next_version
    assert holds(worker, next_version)


@staged_or_not
def test_a_write_that_fails_sets_version_to_none(job, staged):
    job.trainer()
    worker = job.worker(staged=staged)
    job.publish(1)
    worker.update(1)
    job.publish(2)
    worker.into["scale"].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        worker.update(2)
    assert worker.version is None or holds(worker, 1)
    worker.into["scale"].flags.writeable = True
    assert worker.update(2) == 2
    assert holds(worker, 2)


@pytest.mark.parametrize("method", ["apply", "update"])
def test_ctrl_c_is_put_off_until_all_has_been_copied(job, monkeypatch, request, method):
    original = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, original))
    publisher = job.trainer()
    job.publish(1)
    worker = job.worker()
    worker.prefetch(1)

    def copy_between_interrupts(_, targets, sources):
        for target, source in zip(targets, sources, strict=True):
            signal.raise_signal(signal.SIGINT)
            target[...] = source

    monkeypatch.setattr(_libraries.NumPy, "copy", copy_between_interrupts)
    with pytest.raises(KeyboardInterrupt):
        getattr(worker, method)()
    assert holds(worker, 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert eventually(lambda: publisher.subscribers() == {name_of(worker.ep): 1})


# Seeing it


def test_each_update_leaves_a_record(job, caplog):
    job.trainer(2)
    worker = job.worker(zeros({"up": weights(1)["up"]}))
    assert worker.history == []
    job.publish(1)
    with caplog.at_level(logging.INFO, "tensorxfer"):
        worker.update(1)
    worker.prefetch()
    first, second = json.loads(json.dumps(worker.history))
    size = worker.into["up"].nbytes
    halves = {name_of(rank.ep): size // 2 for rank in job.ranks}
    assert min(first.pop("seconds"), second.pop("seconds")) >= 0
    assert first == {"version": 1, "bytes": size, "delta": False, "sources": halves}
    assert second == {"version": 1, "bytes": 0, "delta": False, "sources": {}}
    assert f"'bytes': {size}" in caplog.text
    assert not any(secret_of(rank.ep.address) in caplog.text for rank in job.ranks)


def test_the_history_is_bounded(job):
    job.trainer()
    job.publish(1)
    worker = job.worker()
    worker.update(1)
    assert sources(worker) == {name_of(job.ranks[0].ep): SIZE}
    for _ in range(100):
        worker.prefetch()
    job.publish(2)
    worker.update(2)
    assert 10 < len(worker.history) < 100
    assert worker.history[-1]["version"] == 2


def test_the_leader_knows_what_each_living_subscriber_has_applied(job):
    leader = job.trainer(2)
    assert leader.subscribers() == {}
    workers = a, b, c = [job.worker() for _ in range(3)]

    def sees(*versions):
        expected = dict(zip((name_of(worker.ep) for worker in workers), versions, strict=False))
        return eventually(lambda: leader.subscribers() == expected)

    job.publish(1)
    a.update(1)
    b.update(1)
    job.publish(2)
    a.update(2)
    b.prefetch(2)
    c.prefetch(2)
    assert sees(2, 1, None)
    assert not any(secret_of(one.ep.address) in str(leader.subscribers()) for one in workers)
    b.apply()
    assert sees(2, 2, None)
    c.close()
    assert sees(2, 2)
    b.ep.close()
    assert sees(2)


def test_a_subscriber_on_the_endpoint_of_the_leader_is_listed(job):
    leader = job.trainer()
    job.publish(1)
    worker = job.worker(ep=leader.ep)
    assert worker.update(1) == 1
    assert holds(worker, 1)
    assert eventually(lambda: leader.subscribers() == {name_of(leader.ep): 1})


def test_an_endpoint_with_two_subscribers_is_not_listed_as_ahead_of_either(job):
    leader = job.trainer()
    job.publish(1)
    behind = job.worker()
    ahead = job.worker(ep=behind.ep)
    behind.update(1)
    job.publish(2)
    ahead.update(2)
    ahead.update(2)  # the leader has had this call's question, which tells the applied version
    assert leader.subscribers() == {name_of(behind.ep): 1}
