"""Subscribers that need the same bytes pass them on."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorxfer as tx
from tests.support import remote
from tests.support.hosts import Network, traffic
from tests.support.messaging import secret_of
from tests.weights.jobs import (
    SIZE,
    after_chunks,
    be_patient,
    differing,
    fail,
    name_of,
    sharded,
    sources,
    stepped,
    weights,
    zeros,
)

pytestmark = pytest.mark.usefixtures("small_chunks")


def updated(job, version, **options):
    worker = job.worker(**options)
    assert worker.update(version) == version
    assert not differing(worker.into, weights(version))
    return worker


def test_late_workers_read_from_those_that_have_finished(job):
    job.trainer(2)
    job.publish(1)
    workers = [updated(job, 1)]
    for staged in True, True, False:
        late = updated(job, 1, staged=staged)
        assert late.history[-1]["bytes"] == SIZE
        assert sources(late).keys() <= {name_of(worker.ep) for worker in workers}
        workers.append(late)
    assert [rank.ep.stats()["fetches"] for rank in job.ranks] == [0, 0], "nothing is gathered"


def test_a_relay_passes_chunks_on_while_it_is_still_receiving(job):
    job.trainer()
    job.publish(1)
    relay, reader, has_read = job.worker(), job.worker(), threading.Event()
    after_chunks(reader.ep, 2, has_read.set)
    with ThreadPoolExecutor() as pool:

        def let_the_reader_catch_up():
            pool.submit(reader.update, 1)
            assert has_read.wait(60)
            assert reader.version is None

        after_chunks(relay.ep, 4, let_the_reader_catch_up)
        relay.update(1)
    assert sources(reader) == {name_of(relay.ep): SIZE}
    assert not differing(reader.into, weights(1))


@pytest.mark.parametrize("workers", [2, 6])
def test_the_trainer_sends_each_byte_once_to_workers_that_start_together(job, workers):
    job.trainer(2)
    state = weights(1, {"split": (64, 256), "replicated": (4096,)})
    subscribers = [job.worker(sharded(zeros(state), n % 2, 2, axis=1)) for n in range(workers)]
    with ThreadPoolExecutor(workers) as pool:
        updates = [pool.submit(worker.update, 1) for worker in subscribers]
        job.publish(1, state)
        assert [update.result() for update in updates] == [1] * workers
    for n, worker in enumerate(subscribers):
        assert not differing(worker.into, sharded(state, n % 2, 2, axis=1))
    sent = [sources(one).get(name_of(rank.ep), 0) for one in subscribers for rank in job.ranks]
    assert sum(sent) == sum(one.nbytes for one in state.values())


def test_the_order_and_the_strides_of_into_do_not_matter_to_relaying(job):
    job.trainer(2)
    job.publish(1)
    relay = updated(job, 1)
    into = {name: one.copy(order="F") for name, one in reversed(zeros().items())}
    assert sources(updated(job, 1, into=into)) == {name_of(relay.ep): SIZE}


def test_workers_that_need_other_names_of_a_tied_tensor_get_the_right_bytes(job):
    """The last pipeline stage has a replica of the tensor, under only one of its two names."""
    state = weights(1, {"norm": (10,), "embed": (100,)})
    state["head"] = state["embed"]
    leader = job.trainer(2)
    leader.publish({name: state[name] for name in ("norm", "embed", "head")}, 1)
    job.ranks[1].publish({"head": state["head"]}, 1)
    for name in "head", "embed":
        expected = {"norm": state["norm"], name: state[name]}
        worker = job.worker(zeros(expected))
        assert worker.update(1) == 1
        assert not differing(worker.into, expected)


@pytest.mark.parametrize("options", [{"relay": False}, {"staged": False}], ids=str)
def test_some_subscribers_do_not_relay(job, options):
    publisher = job.trainer()
    job.publish(1)
    first = updated(job, 1, **options)
    assert first.ep.stats()["publications"] == 0
    assert sources(updated(job, 1)) == {name_of(publisher.ep): SIZE}


def test_a_relay_serves_what_it_has_staged_and_not_its_into(job):
    job.trainer()
    job.publish(1)
    relay = updated(job, 1)
    relay.into["embed"][...] = 0
    assert sources(updated(job, 1)) == {name_of(relay.ep): SIZE}


def test_a_relay_of_an_older_version_is_not_used(job):
    publisher = job.trainer()
    job.publish(1)
    updated(job, 1)
    job.publish(2)
    assert sources(updated(job, 2)) == {name_of(publisher.ep): SIZE}


@pytest.mark.parametrize("staged", [True, False], ids=["staged", "unstaged"])
@pytest.mark.parametrize("event", ["closes", "closes its endpoint", "takes the next version"])
def test_a_reader_goes_on_at_the_trainer_when_its_relay_leaves(job, event, staged):
    publisher = job.trainer()
    job.publish(1)
    relay, reader = updated(job, 1), job.worker(staged=staged)
    events = {
        "closes": relay.close,
        "closes its endpoint": relay.ep.close,
        "takes the next version": lambda: (job.publish(2), relay.update(2)),
    }
    after_chunks(reader.ep, 2, events[event])
    assert reader.update(1) == 1
    assert not differing(reader.into, weights(1))
    assert sources(reader).keys() == {name_of(relay.ep), name_of(publisher.ep)}
    assert reader.history[-1]["bytes"] == SIZE


def test_a_reader_goes_on_when_the_update_of_its_relay_fails(job):
    job.trainer()
    job.publish(1)
    relay, reader, has_read = job.worker(), job.worker(), threading.Event()
    after_chunks(reader.ep, 2, has_read.set)
    with ThreadPoolExecutor() as pool:

        def fail_under_the_reader():
            pool.submit(reader.update, 1)
            assert has_read.wait(60)
            fail()

        after_chunks(relay.ep, 4, fail_under_the_reader)
        with pytest.raises(tx.LimitExceeded):
            relay.update(1)
    assert (reader.version, differing(reader.into, weights(1))) == (1, [])
    assert (relay.update(1), differing(relay.into, weights(1))) == (1, [])


def test_a_relay_still_serves_a_version_whose_rank_has_closed(job):
    job.trainer(2)
    job.publish(1)
    relay = updated(job, 1)
    job.ranks[1].close()
    assert sources(updated(job, 1)) == {name_of(relay.ep): SIZE}


def test_a_relay_passes_a_delta_on(job):
    job.trainer(2, deltas=True)
    job.publish(1)
    relay, reader, unstaged = updated(job, 1), updated(job, 1), updated(job, 1, staged=False)
    state = weights(1)
    for version in 2, 3:
        state = stepped(state, version)
        if version == 3:
            state["up"] = weights(3)["up"]
        job.publish(version, state)
        newcomer = job.worker()
        for worker in relay, reader, unstaged, newcomer:
            assert worker.update(version) == version
            assert not differing(worker.into, state)
        for worker in reader, unstaged:
            assert worker.history[-1]["delta"]
            assert worker.history[-1]["bytes"] == relay.history[-1]["bytes"] < SIZE * 0.8
            assert sources(worker).keys() <= {name_of(relay.ep), name_of(reader.ep)}
        assert (newcomer.history[-1]["delta"], newcomer.history[-1]["bytes"]) == (False, SIZE)


@pytest.mark.parametrize("relay_has", [None, 1, 2])
def test_a_relay_with_another_base_gives_the_right_version(job, relay_has):
    job.trainer(keep=4, deltas=True)
    relay, reader, state = job.worker(), job.worker(), weights(1)
    for version in 1, 2, 3:
        job.publish(version, state := stepped(state, version))
        if version in (relay_has, 3):
            relay.update(version)
        if version in (2 if relay_has == 1 else 1, 3):
            assert reader.update(version) == version
            assert not differing(reader.into, state)


def test_subscribers_do_not_learn_the_secrets_of_each_other_or_of_other_ranks(job):
    leader, sent = job.trainer(2, deltas=True), []

    def isend(value, to, **options):
        sent.append((str(to), str([str(field) for field in value])))
        return tx.Endpoint.isend(leader.ep, value, to, **options)

    leader.ep.isend = isend
    workers, state = [job.worker(), job.worker()], weights(1)
    for version in 1, 2:
        job.publish(version, state := stepped(state))
        assert [worker.update(version) for worker in workers] == [version] * 2
    for worker, other in workers, workers[::-1]:
        texts = " ".join(text for to, text in sent if secret_of(worker.ep.address) in to)
        assert "Route" in texts
        assert secret_of(other.ep.address) not in texts
        assert secret_of(job.ranks[1].ep.address) not in texts


# Between hosts

ONE_TENSOR, ITS_SIZE = {"w": (1024, 512)}, 2**21


def state_of(version):
    return stepped(weights(1, ONE_TENSOR), version)


@pytest.fixture(scope="module")
def network():
    network = Network(3)
    network.limit_links("100mbit")
    yield network
    network.close()


class Cluster:
    """A trainer on the first host, and two workers on each of the others."""

    def __init__(self, network):
        self.trainer, *self.hosts = [host.open("auto", host=host.ip) for host in network.hosts]
        leader = self.trainer.address
        self.publisher = self.trainer.keep(lambda ep: be_patient() or tx.Publisher(ep))

        def start_workers(ep, ip):
            be_patient()
            intos = [zeros(state_of(0)) for _ in range(2)]
            remote.kept.workers = [
                (tx.Subscriber(own, leader, into), into)
                for own, into in zip([ep, tx.Endpoint(host=ip)], intos, strict=True)
            ]

        for host in self.hosts:
            host.run(start_workers, host.ip)

    def sync(self, version, *turns):
        """In each turn, the workers with those numbers update at the same time on every host.

        Returns the most that any link has carried in one direction, as a share of the weights.
        """

        def update(_, numbers):
            workers = [remote.kept.workers[number] for number in numbers]
            with ThreadPoolExecutor() as pool:
                assert {*pool.map(lambda worker: worker[0].update(version), workers)} == {version}
            assert not any(differing(into, state_of(version)) for _, into in workers)

        before = [traffic(host) for host in (self.trainer, *self.hosts)]
        self.publisher.publish(state_of(version), version)
        for numbers in turns:
            for host in [host.start(update, numbers) for host in self.hosts]:
                host.result()
        after = [traffic(host) for host in (self.trainer, *self.hosts)]
        return np.subtract(after, before).max() / ITS_SIZE


@pytest.mark.slow
def test_each_link_between_hosts_carries_the_weights_once(network):
    assert 1 <= Cluster(network).sync(1, [0, 1]) < 1.5


@pytest.mark.slow
def test_workers_on_slow_links_get_deltas_without_being_told_to(network):
    cluster = Cluster(network)
    cluster.sync(1, [0], [1])
    assert cluster.sync(2, [0], [1]) < 0.2


@pytest.mark.slow
def test_a_worker_that_has_read_only_from_its_own_host_gets_a_delta_over_a_slow_link(network):
    cluster = Cluster(network)
    cluster.sync(1, [0], [1])
    assert cluster.sync(2, [1], [0]) < 0.2


@pytest.mark.slow
def test_a_worker_reads_the_replica_on_its_own_host(network):
    hosts = [host.open("auto", host=host.ip) for host in network.hosts]
    leader = hosts[0].address

    def start_rank(ep, rank):
        be_patient()
        remote.kept.publisher = tx.Publisher(ep, rank=rank, world_size=3, leader=leader)
        remote.kept.publisher.publish(weights(1), 1)

    def update(_, ip):
        with tx.Endpoint(host=ip) as ep, tx.Subscriber(ep, leader, zeros(), relay=False) as worker:
            worker.update(1)
            return sources(worker)

    for rank, host in enumerate(hosts):
        host.run(start_rank, rank)
    for host in hosts[2], hosts[2], hosts[1]:
        assert host.run(update, host.ip) == {name_of(host): SIZE}
