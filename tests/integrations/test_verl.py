"""The checkpoint engine in verl itself, on a real Ray cluster of two nodes.

Each process takes seconds to import verl, so the tests share one job. Their bodies run in its
driver, where `verl_job` can be imported.
"""

import functools
import gc
import os
import signal

import pytest

import tensorxfer as tx
from tests.conftest import unavailable
from tests.support import cluster, remote
from tests.support.frameworks import python_with
from tests.support.processes import eventually
from tests.support.remote import HANG_TIMEOUT, ROOT
from tests.support.sandbox import SandboxUnavailable
from tests.support.scripts import code_in

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# The embeddings are larger than a bucket, and the norms are float32 of an odd size.
LLAMA = {"vocab_size": 3001, "hidden_size": 255, "intermediate_size": 511, "head_dim": 16}
LLAMA |= {"num_attention_heads": 5, "num_hidden_layers": 4}
ENGINE = "actor_rollout_ref.rollout.checkpoint_engine"


def start_job(_, folder, overrides):
    """The second replica is on the other node, so it is the last in the chain."""
    import ray

    from tests.support.verl_job import Job

    remote.kept.job = job = Job(folder, overrides, **LLAMA)
    first, third = job.start_replica(), job.start_replica()
    remote.kept.filler = ray.util.placement_group([{"CPU": 4}])  # the first node has 8
    ray.get(remote.kept.filler.ready())
    remote.kept.node = cluster.add_node()
    remote.kept.replicas = [first, job.start_replica(), third]
    job.trainers.init_model()
    for replica in remote.kept.replicas:
        ask(replica, lambda _: None)  # waits until it has started


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    documented = code_in(ROOT / "docs/frameworks.md", "sh").split()
    overrides = [word for word in documented if word.lstrip("+").startswith(ENGINE)]
    overrides.append(f"{ENGINE}.update_weights_bucket_megabytes=1")
    try:
        with cluster.driver(env={"GLOO_SOCKET_IFNAME": "lo"}, python=python_with("verl")) as driver:
            driver.start(start_job, tmp_path_factory.mktemp("model"), overrides)
            driver.finished(within=3 * HANG_TIMEOUT)  # six processes import verl
            driver.result()
            yield driver
    except SandboxUnavailable as error:
        unavailable(str(error))


def in_driver(test):
    @functools.wraps(test)
    def from_outside(job):
        job.run(lambda _: test(remote.kept.job))

    return from_outside


def sync(job, replicas):
    job.manager.remove_replicas(job.manager.replicas)
    job.manager.add_replicas(replicas)
    job.train()
    job.manager.update_weights()


def ask(group, function):
    from tests.support.verl_job import call

    return call(group, function)


def stats_of(group):
    return ask(group, lambda worker: worker.checkpoint_engine._endpoint.stats())[0]


@in_driver
def test_replicas_are_added_and_removed_between_steps(job):
    replicas = a, b, c = remote.kept.replicas
    for chosen in [a], [a, b, c], [c, b], [b], [c, a]:
        sync(job, chosen)
        assert job.up_to_date(replicas) == [replica in chosen for replica in replicas]


@in_driver
def test_the_weights_leave_the_trainer_once_and_cross_between_the_nodes_once(job):
    ranks = [job.trainers, *remote.kept.replicas]
    sync(job, ranks[1:])
    before = [stats_of(rank) for rank in ranks]
    sync(job, ranks[1:])
    after = [stats_of(rank) for rank in ranks]
    [size] = ask(ranks[1], lambda w: sum(one.nbytes for one in w.server_adapter.weights.values()))

    def models_sent(route):
        sent = [[one["bytes_sent"].get(route, 0) for one in stats] for stats in (before, after)]
        return [round((new - old) / size, 1) for old, new in zip(*sent, strict=True)]

    assert (models_sent("shm"), models_sent("tcp")) == ([1, 1, 0, 0], [0, 0, 0, 1])
    assert all(one["connections"] for one in before)  # they are kept between steps


@in_driver
def test_engine_kwargs_reach_the_endpoint(job):
    from verl.checkpoint_engine import CheckpointEngineRegistry

    for group in job.trainers, *remote.kept.replicas:
        assert set(ask(group, lambda w: w.checkpoint_engine._options["timeout"])) == {1800}
    with pytest.raises(TypeError, match="rebuild_group"):
        CheckpointEngineRegistry.new("tensorxfer", bucket_size=1, rebuild_group=True)


def fail_one_sync(job, failing, fail):
    import ray

    for replica in remote.kept.replicas:
        ask(replica, lambda worker: setattr(worker.server_adapter, "outcome", None))
    ask(failing, lambda worker: setattr(worker.server_adapter, "on_tensor", fail))
    with pytest.raises(ray.exceptions.RayError):
        sync(job, remote.kept.replicas)


def outcome_of(replica):
    """The manager raises at the first error, when other ranks may not have ended yet."""
    assert eventually(lambda: ask(replica, lambda w: w.server_adapter.outcome) != [None])
    return ask(replica, lambda worker: worker.server_adapter.outcome)[0]


@in_driver
def test_if_a_server_fails_no_rank_hangs_and_the_next_sync_works(job):
    def run_out_of_memory():
        raise MemoryError

    first, last, second = replicas = remote.kept.replicas
    ask(second, lambda _: gc.disable())  # the others must not depend on a collection there
    fail_one_sync(job, second, run_out_of_memory)
    assert list(map(outcome_of, [first, second, last])) == ["done", "MemoryError", "PeerLost"]
    ask(second, lambda worker: setattr(worker.server_adapter, "on_tensor", lambda: None))
    sync(job, replicas)
    assert all(job.up_to_date(replicas))


@in_driver
def test_if_a_replica_dies_no_rank_hangs_and_the_job_goes_on_without_it(job):
    first, last, second = remote.kept.replicas
    fail_one_sync(job, second, lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert list(map(outcome_of, [first, last])) == ["done", "PeerLost"]
    sync(job, [first, last])
    assert all(job.up_to_date([first, last]))


def test_without_verl_the_error_names_the_extra():
    with pytest.raises(tx.BackendUnavailable, match='"verl" extra'):
        import tensorxfer.integrations.verl  # noqa: F401
