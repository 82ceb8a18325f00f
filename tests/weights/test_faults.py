"""Weight sync between real processes, which are killed, stopped and restarted.

A worker holds its update after a few chunks, so each fault comes at a known point of a transfer.
"""

import contextlib
import threading
import time
from concurrent.futures import Future

import pytest

import tensorxfer as tx
from tensorxfer.address import redact
from tensorxfer.weights import _directory, _download, _runtime
from tests.support import hosts
from tests.support.processes import eventually
from tests.weights import jobs

SHAPES = {"embed": (1024, 1024), "up": (512, 2048)}
SIZE = 2**23  # it has several times as many chunks as a worker has in flight
TOKEN = "the token of this test's job"
HELD_AFTER = 3  # chunks
LONG = 100.0  # seconds; only a hang takes that long

faults = pytest.mark.parametrize("fault", ["kill", "pause"])
slow_if_stopped = pytest.mark.parametrize(
    "fault", ["kill", pytest.param("pause", marks=pytest.mark.slow)]
)
stagings = pytest.mark.parametrize("staged", [True, False], ids=["staged", "unstaged"])

_patch = pytest.MonkeyPatch()  # in a process that serves one test after another


def weights(version, run=0):
    return jobs.weights(1000 * run + version, SHAPES)


class Rank:
    """A trainer rank. With no `part`, it has only a tensor that no worker needs."""

    def __init__(self, ep, part, parts, run, **options):
        self._part, self._parts, self._run = part, parts, run
        self._publisher = tx.Publisher(ep, **options)

    def publish(self, version):
        state = jobs.weights(version, {"step": ()})
        if self._part is not None:
            state = jobs.sharded(weights(version, self._run), self._part, self._parts)
        self._publisher.publish(state, version)

    def subscribers(self):
        return self._publisher.subscribers()

    def give_up_on_silent_readers(self):
        _patch.setattr(_directory, "_SILENT_READER", 0.0)
        self._publisher.subscribers()  # the leader looks for silent readers before it answers

    def close(self):
        self._publisher.close()


class Worker:
    def __init__(self, ep, leader, **options):
        self._into = jobs.zeros(weights(0))
        self._subscriber = tx.Subscriber(ep, leader, self._into, **options)
        self._released = threading.Event()

    def update(self, at_least=None, timeout=LONG):
        return self._subscriber.update(at_least, timeout=timeout)

    def start(self, at_least=None):
        """Starts an update on another thread."""
        self._began, self._outcome = time.monotonic(), Future()

        def update():
            try:
                self._outcome.set_result(self.update(at_least))
            except Exception as error:
                self._outcome.set_exception(error)

        threading.Thread(target=update, daemon=True).start()

    def start_and_hold(self):
        """Returns once an update has some of its chunks. It goes on at `finish`."""
        finish, held = _download.Download._finish, threading.Event()
        self._released.clear()

        def finish_and_hold(download, *arguments):
            finish(download, *arguments)
            if download.done == HELD_AFTER and not held.is_set():
                held.set()
                self._released.wait()

        _patch.setattr(_download.Download, "_finish", finish_and_hold)
        self.start()
        assert eventually(lambda: held.is_set() or self._outcome.done(), LONG)
        assert held.is_set(), self._outcome.result()

    def finish(self, seconds_left=None):
        """`seconds_left` moves the clock forward, to that long before the update's timeout."""
        if seconds_left is not None:
            skipped = self._began + LONG - seconds_left - time.monotonic()
            _patch.setattr(_runtime, "now", lambda: time.monotonic() + skipped)
        self._released.set()
        return self._outcome.result()

    def version(self):
        return self._subscriber.version

    def has(self, version, run=0):
        return self.version() == version and not jobs.differing(self._into, weights(version, run))

    def sources(self):
        return jobs.sources(self._subscriber)

    def close(self):
        self._subscriber.close()


def _prepare(_, patient):
    _patch.undo()
    if patient:
        jobs.be_patient(_patch.setattr)


class Cluster:
    """Each rank and worker is a Handle, with the attributes `process` and `name`."""

    def __init__(self, spawn):
        self._spawn, self.leader = spawn, None

    def process(self, process=None, patient=True, **options):
        """A process that is not `patient` passes a silent peer by after the usual time."""
        process = (process or self._spawn()).open(token=TOKEN, timeout=LONG, **options)
        process.run(_prepare, patient)
        return process

    def _member(self, process, make):
        member = process.keep(make)
        member.process, member.name = process, redact(str(process.address))
        return member

    def rank(self, rank=0, world_size=1, part=0, parts=1, run=0, process=None):
        """Rank 0 listens where it did before, if it has been there."""
        if not process:
            port = self.leader.rpartition(":")[2] if self.leader and rank == 0 else 0
            process = self.process(port=int(port))
        if rank == 0:
            self.leader = place_of(process)
        options = {"rank": rank, "world_size": world_size, "leader": self.leader, "deltas": False}
        return self._member(process, lambda ep: Rank(ep, part, parts, run, **options))

    def trainer(self, world_size):
        return [self.rank(rank, world_size, rank, world_size) for rank in range(world_size)]

    def worker(self, process=None, patient=True, **options):
        leader, process = self.leader, process or self.process(patient=patient)
        return self._member(process, lambda ep: Worker(ep, leader, **options))


def place_of(process):
    return str(process.address).split("/")[2].partition("@")[2]


def publish(ranks, *versions):
    for version in versions:
        for rank in ranks:
            rank.publish(version)


def inflict(fault, member):
    getattr(member.process, fault)()


def received_from(worker, other):
    peer = worker.process.ep.stats()["peers"].get(other.name)
    return sum(peer["bytes_received"].values()) if peer else 0


@pytest.fixture
def cluster(spawn):
    return Cluster(spawn)


@faults
@pytest.mark.parametrize(("victim", "staged"), [(0, True), (1, True), (1, False)])
def test_a_rank_that_fails_in_mid_transfer_leaves_one_version_or_none(
    cluster, victim, staged, fault
):
    ranks = cluster.trainer(2)
    worker = cluster.worker(staged=staged)
    publish(ranks, 1)
    worker.update()
    publish(ranks, 2)
    worker.start_and_hold()
    inflict(fault, ranks[victim])
    with pytest.raises(tx.TransferTimeout):
        worker.finish(seconds_left=0.3)
    assert worker.has(1) if staged else worker.version() is None

    if fault == "pause":
        ranks[victim].process.resume()
        assert worker.update() == 2
        assert worker.has(2)


@slow_if_stopped
def test_a_replica_takes_over_from_a_rank_that_fails_in_mid_transfer(cluster, fault):
    leader, *replicas = ranks = [cluster.rank(n, 3, part=0 if n else None) for n in range(3)]
    worker = cluster.worker(patient=False)
    publish(ranks, 1)
    worker.start_and_hold()
    spare, victim = sorted(replicas, key=lambda rank: received_from(worker, rank))
    inflict(fault, victim)
    assert worker.finish() == 1
    assert worker.has(1)
    assert spare.name in worker.sources()
    assert leader.name not in worker.sources()


@faults
def test_a_transfer_from_other_ranks_goes_on_without_the_leader(cluster, fault):
    ranks = [cluster.rank(0, 2, part=None), cluster.rank(1, 2)]
    worker = cluster.worker()
    publish(ranks, 1)
    worker.start_and_hold()
    inflict(fault, ranks[0])
    assert worker.finish() == 1
    assert worker.has(1)


@slow_if_stopped
@pytest.mark.parametrize("has_finished", [False, True], ids=["receiving", "finished"])
def test_a_relay_that_fails_in_mid_transfer_is_passed_by(cluster, has_finished, fault):
    trainer = cluster.rank()
    relay, worker = cluster.worker(), cluster.worker(patient=fault == "kill")
    trainer.publish(1)
    relay.update() if has_finished else relay.start_and_hold()
    worker.start_and_hold()
    inflict(fault, relay)
    assert worker.finish() == 1
    assert worker.has(1)
    assert worker.sources()[trainer.name]
    if fault == "kill":
        assert worker.sources()[relay.name] >= HELD_AFTER * 2**16
        assert eventually(lambda: trainer.subscribers() == {worker.name: 1})
    elif not has_finished:
        relay.process.resume()
        assert relay.finish() == 1
        assert relay.has(1)


@pytest.mark.parametrize(("version", "staged"), [(3, True), (6, True), (6, False)])
def test_an_update_follows_a_trainer_that_restarts_at_the_same_port(cluster, version, staged):
    trainer = cluster.rank()
    worker = cluster.worker(staged=staged)
    trainer.publish(5)
    worker.update()
    trainer.publish(6)
    worker.start_and_hold()
    trainer.process.kill()
    cluster.rank(run=1).publish(version)
    assert worker.finish() == version
    assert worker.has(version, run=1)


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "rank"])
def test_no_version_joins_shards_from_before_and_after_a_restart(cluster, victim):
    ranks = cluster.trainer(2)
    worker = cluster.worker()
    publish(ranks, 1)
    worker.update()
    ranks[1 - victim].publish(2)
    ranks[victim].process.kill()
    ranks[victim] = cluster.rank(victim, 2, part=victim, parts=2)
    ranks[victim].publish(2)
    ranks[1].publish(3)  # this returns once the leader knows all that rank 1 has
    with pytest.raises(tx.TransferTimeout):
        worker.update(2, timeout=0.3)
    assert worker.has(1)

    ranks[0].publish(3)
    assert worker.update(2) == 3
    assert worker.has(3)


def test_ranks_publish_and_workers_wait_before_there_is_a_leader(cluster):
    later, *others = (cluster.process(patient=False) for _ in range(3))
    cluster.leader = place_of(later)
    later.close()
    rank = cluster.rank(1, 2, part=1, parts=2, process=others[0])
    worker = cluster.worker(others[1])
    publish([rank], 1, 2, 3, 4, 5)
    assert rank.process.ep.stats()["publications"] <= 3
    with pytest.raises(tx.TransferTimeout, match="leader"):
        worker.update(timeout=0.1)
    worker.start()

    later = cluster.process(later, port=int(cluster.leader.rpartition(":")[2]))
    cluster.rank(0, 2, part=0, parts=2, process=later).publish(5)
    assert worker.finish() == 5
    assert worker.has(5)


@stagings
def test_the_version_of_a_slow_reader_is_protected(cluster, staged):
    ranks = cluster.trainer(2)
    worker = cluster.worker(staged=staged)
    publish(ranks, 1)
    worker.start_and_hold()
    worker.process.pause()
    publish(ranks, 2, 3, 4, 5)
    assert [rank.process.ep.stats()["publications"] for rank in ranks] == [3, 3]
    worker.process.resume()
    assert worker.finish() == 1
    assert worker.has(1)


@stagings
def test_a_silent_reader_loses_its_version_and_moves_on_to_the_newest(cluster, staged):
    ranks = cluster.trainer(2)
    worker = cluster.worker(staged=staged)
    publish(ranks, 1)
    worker.start_and_hold()
    worker.process.pause()
    publish(ranks, 2, 3)
    ranks[0].give_up_on_silent_readers()
    publish(ranks, 4, 5)
    worker.process.resume()
    assert worker.finish() == 5
    assert worker.has(5)


@faults
@pytest.mark.parametrize("has_connected", [True, False], ids=["connected", "connecting"])
def test_endpoints_close_while_the_leader_is_stopped_or_dead(cluster, has_connected, fault):
    leader = cluster.rank(0, 2, part=0, parts=2)
    if not has_connected:
        inflict(fault, leader)
    rank = cluster.rank(1, 2, part=1, parts=2, process=cluster.process(patient=False))
    worker = cluster.worker()
    if has_connected:
        publish([leader, rank], 1)
        worker.update()
        inflict(fault, leader)
    rank.publish(2)
    with pytest.raises(tx.TransferTimeout):
        worker.update(timeout=0.1)
    for member in rank, worker:
        member.close()
        assert member.process.ep.stats()["publications"] == 0
        member.process.ep.close(timeout=10)  # it would raise if a message kept it waiting
    assert eventually(lambda: rank.process.run(lambda _: threading.active_count()) == 1)


@pytest.fixture(scope="module")
def network():
    with contextlib.closing(hosts.Network(3)) as network:
        yield network


def beside(spawn, host):
    """Another process on that host."""
    options = ["--user", "--net", "--preserve-credentials"]
    return spawn(prefix=["nsenter", f"--target={host.pid}", *options])


@pytest.mark.slow
def test_workers_on_one_host_take_the_bytes_over_the_network_once(cluster, network, spawn):
    there, here, _ = network.hosts
    trainer = cluster.rank(process=cluster.process(there, host=there.ip))
    processes = [here, beside(spawn, here), beside(spawn, here)]
    first, second, late = (cluster.worker(cluster.process(one, host=here.ip)) for one in processes)
    trainer.publish(1)
    before = hosts.traffic(here).received
    first.start_and_hold()
    second.start_and_hold()
    assert [first.finish(), second.finish(), late.update()] == [1, 1, 1]
    assert all(worker.has(1) for worker in (first, second, late))
    assert first.sources() == {trainer.name: SIZE}
    assert {*second.sources(), *late.sources()} <= {first.name, second.name}
    assert SIZE < hosts.traffic(here).received - before < 1.5 * SIZE


@pytest.mark.slow
def test_a_relay_that_listens_only_on_loopback_serves_only_its_own_host(cluster, network, spawn):
    there, here, elsewhere = network.hosts
    trainer = cluster.rank(process=cluster.process(there, host=there.ip))
    relay = cluster.worker(cluster.process(here))
    neighbour = cluster.worker(cluster.process(beside(spawn, here)))
    stranger = cluster.worker(cluster.process(elsewhere, host=elsewhere.ip))
    trainer.publish(1)
    for worker, source in (relay, trainer), (neighbour, relay), (stranger, trainer):
        assert worker.update() == 1
        assert worker.has(1)
        assert worker.sources() == {source.name: SIZE}
