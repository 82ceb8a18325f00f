"""Publishers and subscribers share their endpoint, and leave nothing behind when they end."""

import contextlib
import gc
import os
import pickle
import signal
import socket
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorxfer as tx
from tensorxfer.weights import _libraries
from tests.support import remote
from tests.support.messaging import port_of
from tests.support.processes import eventually
from tests.weights.jobs import (
    after_chunks,
    be_patient,
    differing,
    name_of,
    stepped,
    weights,
    zeros,
)

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.fixture
def nobody():
    """A "host:port" that is reserved, and at which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def new_threads():
    """Gives the names of the Python threads that have started since. An endpoint has none."""
    before = set(threading.enumerate())
    return lambda: sorted(thread.name for thread in set(threading.enumerate()) - before)


def leftovers(ep):
    stats = ep.stats()
    return {key: stats[key] for key in ("publications", "pending_transfers") if stats[key]}


def sync_with_a_delta(publisher, *workers):
    for version, state in enumerate([weights(1), stepped(weights(1))]):
        publisher.publish(state, version)
        assert [worker.update(version) for worker in workers] == [version] * len(workers)


# Sharing an endpoint


def test_several_names_share_the_endpoints(job):
    trainer, ep = job.endpoint(), job.endpoint()
    names = ["weights", "critic", "", "a/b", "ü" * 20]
    for version, name in enumerate(names):
        job.publisher(trainer, name=name).publish(weights(version), version)
    workers = [job.worker(ep=ep, leader=trainer.address, name=name) for name in names]
    for version, worker in enumerate(workers):
        assert worker.update() == version
        assert not differing(worker.into, weights(version))
    with pytest.raises(tx.TransferTimeout, match='the leader of "typo"'):
        job.worker(ep=ep, leader=trainer.address, name="typo").update(timeout=0.02)


def test_ranks_and_workers_may_all_share_one_endpoint(job):
    ep = job.endpoint()
    job.ranks = [job.publisher(ep, rank=n, world_size=2, leader=ep.address) for n in (1, 0)][::-1]
    job.publish(1)
    for _ in range(2):
        worker = job.worker(ep=ep)
        assert worker.update(1) == 1
        assert not differing(worker.into, weights(1))


def test_an_endpoint_has_one_leader_of_a_name_at_a_time(job):
    first = job.trainer()
    with pytest.raises(ValueError, match='already has the leader of "weights"'):
        job.publisher(first.ep)
    job.publish(1)
    assert job.worker().update(1) == 1
    first.close()
    job.publisher(first.ep).publish(weights(0), 0)
    assert job.worker().update() == 0


def test_the_endpoints_stay_free_for_other_work(job):
    job.trainer(2, deltas=True)
    workers = [job.worker(), job.worker()]
    endpoints = [one.ep for one in (*job.ranks, *workers)]
    receives = [ep.irecv(tag=tx.ANY_TAG) for ep in endpoints]
    with pytest.raises(tx.TransferTimeout):
        workers[0].update(timeout=0)
    for version in 1, 2:
        job.publish(version, stepped(weights(1), version))
        assert [worker.update(version) for worker in workers] == [version] * 2
    job.close()
    for number, (ep, receive) in enumerate(zip(endpoints, receives, strict=True)):
        endpoints[number - 1].send("mine", ep.address, tag=7)
        assert receive.wait() == "mine"
        with pytest.raises(tx.TransferTimeout):
            ep.recv(tag=tx.ANY_TAG, timeout=0)


def test_messages_that_nobody_reads_do_not_make_close_wait_or_raise(job):
    silent = job.endpoint(recv_budget=0)
    rank = job.publisher(rank=1, world_size=2, leader=silent.address)
    worker = job.worker(leader=silent.address)
    rank.publish({f"layer {n}": np.ones(1) for n in range(3000)}, 1, timeout=0)
    with pytest.raises(tx.TransferTimeout):
        worker.update(timeout=0.05)
    for one in worker, rank:
        one.close()
        one.ep.close(timeout=None)
        with pytest.raises(tx.Closed):
            one.ep.publish(1)


def test_constructors_and_publish_need_no_leader(job, nobody):
    ep = job.endpoint(token="shared")
    rank = job.publisher(ep, rank=1, world_size=2, leader=nobody)
    worker = job.worker(ep=ep, leader=nobody)
    for version in range(6):
        rank.publish(weights(version), version, timeout=0)
    assert ep.stats()["publications"] <= 3
    with pytest.raises(tx.TransferTimeout, match=nobody):
        worker.update(timeout=0.05)
    ep.close(timeout=None)


def test_a_whole_address_whose_endpoint_has_closed_is_a_lost_peer(job):
    publisher, worker = job.trainer(), job.worker()
    job.publish(1)
    worker.update(1)
    publisher.ep.close()
    for subscriber in worker, job.worker():
        with pytest.raises(tx.PeerLost):
            subscriber.update(timeout=None)
    assert (worker.version, differing(worker.into, weights(1))) == (1, [])


@pytest.mark.parametrize("token", ["wrong", None])
def test_a_wrong_token_is_unauthorized(job, token):
    leader = job.publisher(job.endpoint(token="right"), world_size=2)
    place, ep = f"127.0.0.1:{port_of(leader.ep.address)}", job.endpoint(token=token)
    with pytest.raises(tx.Unauthorized):
        job.worker(ep=ep, leader=place).update()
    with pytest.raises(tx.Unauthorized):
        job.publisher(ep, rank=1, world_size=2, leader=place).publish(weights(1), 1)


# Closing


def test_close_leaves_no_thread_publication_or_transfer(job, new_threads):
    trainer, *others = endpoints = [job.endpoint() for _ in range(3)]
    with (
        tx.Subscriber(others[0], trainer.address, zeros()) as relay,
        tx.Subscriber(others[1], trainer.address, zeros()) as reader,
    ):
        assert not new_threads()
        with tx.Publisher(trainer, deltas=True) as publisher:
            sync_with_a_delta(publisher, relay, reader)
        assert trainer.stats()["publications"] == 0
    assert [ep.stats()["publications"] for ep in others] == [0, 0]
    assert eventually(lambda: not new_threads()), new_threads()
    assert eventually(lambda: not any(map(leftovers, endpoints))), [
        ep.pending() for ep in endpoints
    ]


def test_objects_that_are_dropped_clean_up(job, new_threads):
    trainer, ep = job.endpoint(), job.endpoint()
    into = zeros()
    publisher = tx.Publisher(trainer, deltas=True)
    worker = tx.Subscriber(ep, trainer.address, into)
    sync_with_a_delta(publisher, worker)
    tensor = weakref.ref(into["up"])
    gc.disable()  # a staging copy is too large to wait for the collector
    try:
        del worker, into
        assert ep.stats()["publications"] == 0
        assert tensor() is None
        assert eventually(lambda publisher=publisher: publisher.subscribers() == {})
        del publisher
        assert eventually(lambda: not new_threads() and not leftovers(trainer))
    finally:
        gc.enable()
    job.publisher(trainer).publish(weights(1), 1)
    assert job.worker(leader=trainer.address).update() == 1


def test_a_publisher_keeps_no_reference_to_the_state(job):
    state = weights(1)
    tensor = weakref.ref(state["up"])
    job.trainer().publish(state, 1)
    del state
    assert tensor() is None


def test_a_long_run_piles_nothing_up(job):
    publisher, state = job.trainer(deltas=True), weights(1, {"w": (3000,)})
    workers = [job.worker(zeros(state)), job.worker(zeros(state))]
    for version in range(40):
        publisher.publish(state := stepped(state, version), version)
        with tx.Subscriber(workers[0].ep, publisher.ep.address, zeros(state)) as visitor:
            assert [one.update(version) for one in (*workers, visitor)] == [version] * 3
    for ep in (one.ep for one in (publisher, *workers)):
        assert ep.stats()["publications"] <= 6
        assert eventually(lambda ep=ep: ep.stats()["pending_transfers"] <= 2), ep.pending()
        assert eventually(lambda ep=ep: ep.stats()["queued_messages"] <= 2)


def test_closed_objects_say_so(job):
    publisher, worker = job.trainer(), job.worker()
    job.publish(1)
    worker.update(1)
    for _ in range(2):
        worker.close()
        publisher.close()
    for call in worker.update, worker.prefetch, worker.apply:
        with pytest.raises(tx.Closed, match="This Subscriber is closed"):
            call()
    for call in publisher.subscribers, lambda: job.publish(2):
        with pytest.raises(tx.Closed, match="This Publisher is closed"):
            call()
    assert (worker.version, len(worker.history)) == (1, 1)


def test_closing_the_endpoint_ends_its_objects(job, new_threads):
    leader, worker = job.trainer(2), job.worker()
    job.publish(1)
    worker.update(1)
    for one in (worker, *job.ranks):
        one.ep.close()
    calls = [worker.update, leader.subscribers, lambda: job.ranks[1].publish(weights(2), 2)]
    calls += [lambda: job.publish(2), lambda: job.publisher(leader.ep, name="new")]
    for call in calls:
        with pytest.raises(tx.Closed):
            call()
    assert eventually(lambda: not new_threads()), new_threads()


@pytest.mark.parametrize("closed", ["the subscriber", "its endpoint"])
def test_close_ends_an_update_that_waits_in_another_thread(job, closed):
    publisher, worker = job.trainer(), job.worker()
    with ThreadPoolExecutor() as pool:
        update = pool.submit(worker.update, timeout=None)
        assert eventually(lambda: name_of(worker.ep) in publisher.subscribers())
        (worker if closed == "the subscriber" else worker.ep).close()
        with pytest.raises(tx.Closed):
            update.result()
    assert eventually(lambda: publisher.subscribers() == {})


def test_a_publisher_withdraws_a_version_that_is_being_read(job):
    publisher, worker = job.trainer(), job.worker()
    job.publish(1)

    def replace_the_publisher():
        publisher.close()
        assert publisher.ep.stats()["publications"] == 0
        job.publisher(publisher.ep).publish(weights(2), 1)

    after_chunks(worker.ep, 2, replace_the_publisher)
    assert worker.update(1) == 1
    assert not differing(worker.into, weights(2))


def test_a_publish_that_close_overtakes_leaves_no_publication(job, monkeypatch):
    publisher = job.trainer()
    monkeypatch.setattr(_libraries.NumPy, "copy", lambda *_: publisher.close())
    with pytest.raises(tx.Closed):
        job.publish(1)
    assert publisher.ep.stats()["publications"] == 0


def test_neither_can_be_pickled(job):
    for one in job.trainer(), job.worker():
        with pytest.raises(TypeError, match="stays in its process"):
            pickle.dumps(one)


# Processes


def start_both(ep):
    be_patient()
    kept = remote.kept
    kept.publisher, kept.into = tx.Publisher(ep, deltas=True), zeros()
    kept.ep = tx.Endpoint("shm")
    kept.worker = tx.Subscriber(kept.ep, ep.address, kept.into)
    sync_with_a_delta(kept.publisher, kept.worker)


def exit_status_in_fork(function):
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30)
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@contextlib.contextmanager
def in_mid_call(kept):
    """Holds one thread inside `publish`, and another inside `update`."""
    arrived, may_go = threading.Barrier(3), threading.Event()

    def hold():
        arrived.wait()
        may_go.wait()

    class SlowState(dict):
        def items(self):
            hold()
            return super().items()

    kept.publisher.publish(weights(2), 2)
    after_chunks(kept.ep, 0, hold)
    with ThreadPoolExecutor() as pool:
        pool.submit(kept.publisher.publish, SlowState(weights(3)), 3)
        pool.submit(kept.worker.update, 2)
        arrived.wait()
        try:
            yield
        finally:
            may_go.set()


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "in mid-call"])
def test_a_forked_child_finds_them_closed_and_harms_nothing(spawn, busy):
    def child():
        publisher, worker = remote.kept.publisher, remote.kept.worker
        for call in publisher.subscribers, worker.update, lambda: publisher.publish(weights(9), 9):
            with pytest.raises(tx.Closed):
                call()
        worker.close()
        publisher.close()

    def fork(_):
        kept = remote.kept
        with in_mid_call(kept) if busy else contextlib.nullcontext():
            status = exit_status_in_fork(child)
        kept.publisher.publish(weights(4), 4)
        return status, kept.worker.update(4), differing(kept.into, weights(4))

    process = spawn().open("shm")
    process.run(start_both)
    assert process.run(fork) == (0, 4, [])


def test_the_interpreter_exits_quietly_with_both_open(spawn, capfd):
    process = spawn(fresh=True).open("shm")
    process.run(start_both)
    assert (process.exit(), capfd.readouterr().err) == (0, "")
