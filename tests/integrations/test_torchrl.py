"""The TorchRL scheme, in real collectors. Each test's body runs in the driver of a Ray cluster.

There `rl` is tests.support.torchrl_workers. Importing TorchRL takes seconds, so the tests share the
driver, and most of them share collectors.
"""

import copy
import functools
import gc
import importlib
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import tensorxfer as tx
from tests.conftest import unavailable
from tests.support import cluster
from tests.support.frameworks import python_with
from tests.support.processes import eventually, listening_on
from tests.support.remote import HANG_TIMEOUT
from tests.support.sandbox import SandboxUnavailable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

on_every_collector = pytest.mark.parametrize("name", ["sync", "staged", "async", "ray"])
direct_and_staged = pytest.mark.parametrize("name", ["sync", "staged"])


def helpers():
    return importlib.import_module("tests.support.torchrl_workers")


@pytest.fixture(scope="module")
def rl():
    def prepare(_):
        cluster.add_node()
        helpers().use_fork_server()

    try:
        with cluster.driver(env={"OMP_NUM_THREADS": "1"}, python=python_with("torchrl")) as driver:
            driver.run(prepare)
            yield driver
    except SandboxUnavailable as error:
        unavailable(str(error))


def in_driver(test):
    @functools.wraps(test)
    def from_outside(rl, **parameters):
        rl.start(lambda _: test(helpers(), **parameters))
        rl.finished(within=HANG_TIMEOUT)  # Starting the workers may take as long again.
        rl.result()

    return from_outside


def updated(rl, name):
    """A shared job, and the policy that its workers have just been given."""
    job, policy = rl.shared_job(name), rl.new_policy()
    job.update(policy.state_dict())
    return job, policy


# The ways to update


@on_every_collector
@in_driver
def test_workers_act_with_the_policy_as_it_was_at_the_last_update(rl, name):
    job = rl.shared_job(name)
    for _ in range(3):
        job.policy.load_state_dict(rl.new_policy().state_dict())
        sent = copy.deepcopy(job.policy)
        job.update()
        job.policy.load_state_dict(rl.new_policy().state_dict())
        assert job.acts_with(sent, sent)


@on_every_collector
@in_driver
def test_the_weights_may_be_a_module_a_tensordict_or_a_state_dict(rl, name):
    job = rl.shared_job(name)
    for weights_of in (lambda same: same), rl.TensorDict.from_module, rl.torch.nn.Module.state_dict:
        policy = rl.new_policy()
        job.update(weights_of(policy))
        assert job.acts_with(policy, policy)


@on_every_collector
@in_driver
def test_only_the_chosen_workers_get_an_update(rl, name):
    job, old = updated(rl, name)
    first, second = rl.new_policy(), rl.new_policy()
    job.update(second, worker_ids=1)
    assert job.acts_with(old, second)
    job.update(first, worker_ids=[0])
    assert job.acts_with(first, second)
    job.update({0: second, 1: first})
    assert job.acts_with(second, first)


@on_every_collector
@in_driver
def test_weights_may_leave_names_out_and_a_tied_weight_needs_one_name(rl, name):
    job, policy = updated(rl, name)
    policy.module.first.weight.data.neg_()
    job.update({"module.first.weight": policy.module.first.weight})
    job.update({})
    assert job.acts_with(policy, policy)


@direct_and_staged
@in_driver
def test_weights_are_cast_to_the_workers_dtype(rl, name):
    job, policy = rl.shared_job(name), rl.new_policy()
    job.update(policy.bfloat16())
    assert job.acts_with(policy.float(), policy)


@direct_and_staged
@in_driver
def test_a_state_dict_brings_its_extra_state(rl, name):
    job, policy = rl.shared_job(name), rl.new_policy()
    for policy.module.shift in 5, 0:
        job.update(policy.state_dict())
        assert job.acts_with(policy, policy)


@in_driver
def test_a_subscriber_serves_other_hosts_and_this_one_if_staged(rl):
    def has_subscriber(_):
        return tx.Subscriber in map(type, gc.get_objects())

    for name, expected in ("sync", [False] * 2), ("staged", [True] * 2), ("ray", [False, True]):
        assert updated(rl, name)[0].in_workers(has_subscriber) == expected


# The ways to make a collector


@in_driver
def test_workers_start_with_the_policys_weights_and_count_its_versions(rl):
    with rl.Job(track_policy_version=True, policy_device="cpu") as job:
        assert job.acts_with(job.policy, job.policy)
        job.update()
        job.update(worker_ids=1)
        assert job.collector.worker_policy_versions() == {0: 1, 1: 2}


@in_driver
def test_workers_may_make_their_policies_with_a_factory(rl):
    with rl.Job(policy_factory=rl.new_policy) as job:
        assert job.acts_with(job.policy, job.policy)
    with rl.Job(policy=None, policy_factory=rl.new_policy) as job:
        with pytest.raises(ValueError, match="Pass the weights"):
            job.update()
        job.update(policy := rl.new_policy())
        assert job.acts_with(policy, policy)


@in_driver
def test_forked_workers_get_the_policy_and_a_second_model(rl):
    def with_fork():
        rl = helpers()
        multiprocessing.set_start_method("fork", force=True)
        make = functools.partial(rl.TensorxferWeightSyncScheme.from_backend, "tensorxfer")
        with rl.Job(weight_sync_schemes={"policy": make(), "env.model": make()}) as job:
            assert job.acts_with(job.policy, job.policy)
            policy, model = rl.new_policy(), rl.Network()
            model.shift = 7
            job.update(weights_dict={"policy": policy, "env.model": model})
            assert job.acts_with(policy, policy)
            found = job.in_workers(lambda one: (one.env.model.mean.tolist(), one.env.model.shift))
            assert found == [(model.mean.tolist(), 7)] * 2

    assert rl.exit_code_of(with_fork) == 0


# Errors


@on_every_collector
@in_driver
def test_weights_that_do_not_fit_leave_the_old_policy_whole(rl, name):
    job, old = updated(rl, name)
    new = rl.new_policy()
    new.module.shift = 3
    for key in "module.second.bias", "module.unknown":
        with pytest.raises(tx.Mismatch, match=rf'(?s)Worker 0 .*"{key}".*Worker 1 '):
            job.update(new.state_dict() | {key: rl.torch.zeros(3)})
        assert job.acts_with(old, old)
    new.module.shift = 0
    job.update(new)
    assert job.acts_with(new, new)


@in_driver
def test_wrong_arguments_are_named(rl):
    job = rl.shared_job("sync")
    with pytest.raises(ValueError, match="from 0 to 1, not 2"):
        job.update(worker_ids=2)
    with pytest.raises(TypeError, match="the argument is a list"):
        job.update([])
    with pytest.raises(TypeError, match="'bias' is a float"):
        job.update({"bias": 1.0})
    with pytest.raises(TypeError, match=r"options of Endpoint.*'hots'"):
        rl.TensorxferWeightSyncScheme(hots="localhost")
    schemes = {"policy": rl.TensorxferWeightSyncScheme()}
    with pytest.raises(TypeError, match="not a Collector"):
        rl.Collector(rl.ConstantEnv, job.policy, frames_per_batch=1, weight_sync_schemes=schemes)


def test_without_torchrl_the_error_names_the_extra():
    with (
        mock.patch.dict("sys.modules", {"torch": None}),
        pytest.raises(tx.BackendUnavailable, match='"torchrl" extra'),
    ):
        import tensorxfer.integrations.torchrl  # noqa: F401


# Busy workers, dead workers and shutdown


def enter_policy_call(collector):
    """Worker 0 takes the lock that it holds during a call of its policy. It can still act."""
    if collector.worker_idx == 0:
        collector._weight_update_lock.acquire()


def leave_policy_call(collector):
    if collector.worker_idx == 0:
        collector._weight_update_lock.release()


@direct_and_staged
@in_driver
def test_an_update_waits_for_a_call_of_the_policy_to_end(rl, name):
    (job, old), new = updated(rl, name), rl.new_policy()
    job.in_workers(enter_policy_call)
    with ThreadPoolExecutor() as pool:
        try:
            update = pool.submit(job.update, new)
            assert eventually(lambda: job.acts_with(old, new), HANG_TIMEOUT)
            assert not update.done()
        finally:
            job.in_workers(leave_policy_call)
        update.result()
    assert job.acts_with(new, new)


@in_driver
def test_after_an_interrupt_a_late_worker_does_not_read_the_trainers_tensors(rl):
    (job, old), new = updated(rl, "sync"), rl.new_policy()
    job.in_workers(enter_policy_call)
    interrupt = mock.patch.object(job.scheme._sender.ep, "recv", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        job.update(new, worker_ids=0)
    job.in_workers(leave_policy_call)
    job.update({})  # a worker takes its updates in order
    assert job.acts_with(old, old)
    job.update(new)
    assert job.acts_with(new, new)


@pytest.mark.parametrize("staged", [False, True])
@in_driver
def test_a_dead_worker_raises_and_the_other_still_confirms(rl, staged):
    with rl.Job(staged=staged) as job:
        job.update()
        dead = job.collector.procs[0]
        os.kill(dead.pid, signal.SIGKILL)
        dead.join()
        with pytest.raises(tx.PeerLost, match="Worker 0 did not confirm") as caught:
            job.update()
        assert "Worker 1" not in str(caught.value)
        job.update(worker_ids=1)


@pytest.mark.parametrize("staged", [False, True])
@in_driver
def test_shutdown_leaves_no_thread_listener_or_process(rl, staged):
    def footprint():
        threads = {one for one in threading.enumerate() if one.name.startswith("tx-")}
        return threads | listening_on() | set(multiprocessing.active_children())

    before = footprint()
    with rl.Job(staged=staged) as job:
        job.update()
        assert footprint() - before
    assert [worker.exitcode for worker in job.collector.procs] == [0, 0]
    assert eventually(lambda: footprint() <= before, HANG_TIMEOUT)
    with pytest.raises(tx.Closed, match="shut down"):
        job.update()


@in_driver
def test_under_ray_a_dead_worker_raises_and_shutdown_closes_the_endpoint(rl):
    import ray

    job, _ = updated(rl, "ray")
    del rl.shared_jobs["ray"]

    def is_lost():
        try:
            job.update()
        except tx.PeerLost as error:
            return "Worker 1 did not confirm" in str(error)

    ray.kill(job.collector.remote_collectors[1])  # returns before the process has ended
    assert eventually(is_lost, HANG_TIMEOUT)
    job.update(worker_ids=0)
    before = listening_on()
    job.collector.shutdown()
    assert cluster.HEAD in {host for host, _ in before - listening_on()}
