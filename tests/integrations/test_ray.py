"""The Ray transport, on a real cluster. Each test's body runs in the cluster's driver.

The tests are in one file because they share the cluster, which takes seconds to start.
"""

import functools
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import weakref
from unittest import mock
from urllib.parse import urlsplit

import pytest

import tensorxfer as tx
from tensorxfer.integrations import ray as tx_ray
from tests.conftest import BACKENDS, unavailable
from tests.support import cluster
from tests.support.cuda import arrays, build
from tests.support.messaging import secret_of
from tests.support.processes import eventually
from tests.support.remote import HANG_TIMEOUT, ROOT
from tests.support.sandbox import SandboxUnavailable
from tests.support.scripts import code_in
from tests.support.tensors import MiB

try:
    import ray
    import torch
    from ray.exceptions import GetTimeoutError, RayDirectTransportError
except ImportError:
    if os.environ.get("CI"):
        raise
    pytest.skip("Ray and torch are not both installed", allow_module_level=True)

from tests.support import ray_actors
from tests.support.ray_actors import (
    LARGE,
    OPTIONS,
    SMALL,
    await_counter,
    check_unusual,
    counter,
    endpoint,
    footprint,
    number_of,
    numbered,
    pause,
    put,
    run,
    temporary_options,
    unusual_tensors,
)

small_and_large = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])


def on_auto_alone(test):
    """Marks a test that is slow and independent of the backend, or that changes the driver."""
    test.backends = ["auto"]
    return test


def pytest_generate_tests(metafunc):
    if "actors" in metafunc.fixturenames:
        backends = getattr(metafunc.function, "backends", ["auto", *BACKENDS])
        metafunc.parametrize("actors", backends, indirect=True, scope="module")


@pytest.fixture(scope="module")
def actors(request):
    try:
        with cluster.driver(env={"TENSORXFER_BACKEND": request.param}) as driver:
            yield driver
    except SandboxUnavailable as error:
        unavailable(str(error))


def in_driver(test):
    """Runs the test in the driver, where `actors` is a ray_actors.Actors."""

    @functools.wraps(test)
    def from_outside(actors, **parameters):
        actors.run(lambda _: test(ray_actors.actors(), **parameters))

    return from_outside


def metadata_of(ref):
    ray.wait([ref], timeout=HANG_TIMEOUT)
    manager = ray._private.worker.global_worker.rdt_manager
    return manager.wait_for_tensor_transport_metadata(ref.hex(), HANG_TIMEOUT)


def options_reader():
    """The function is pickled by value, so a worker runs it without importing torch."""
    return lambda *_: sys.modules["tensorxfer.integrations._ray_settings"].settings.options


def is_inline(ref):
    return not isinstance(metadata_of(ref).source, tx.Ticket)


# The ways to pass an object


@small_and_large
@in_driver
def test_a_result_reaches_an_actor_the_driver_and_its_own_actor(actors, size):
    ref = actors.a.make.remote(lambda: {"obs": numbered(7, size), "step": 3})
    assert run(actors.b, lambda batch: (number_of(batch["obs"]), batch["step"]), ref) == (7, 3)
    assert number_of(ray.get(ref)["obs"]) == 7
    assert is_inline(ref) == (size == SMALL)
    assert run(actors.a, number_of, actors.a.make.remote(numbered, 8, size)) == 8


@small_and_large
@in_driver
def test_put_works_on_the_driver_and_in_an_actor(actors, size):
    assert run(actors.b, number_of, put(numbered(1, size))) == 1
    refs = run(actors.a, lambda: [put(numbered(number, size)) for number in range(3)])
    assert list(map(number_of, ray.get(refs))) == [0, 1, 2]
    assert run(actors.b, lambda refs: list(map(number_of, ray.get(refs))), refs) == [0, 1, 2]


@pytest.mark.slow
@on_auto_alone
@in_driver
def test_a_task_that_has_never_heard_of_the_transport_can_get_a_borrowed_ref(actors):
    @ray.remote
    def last_elements(refs):
        return [int(tensor[-1]) for tensor in ray.get(refs)]

    refs = [put(numbered(1, SMALL)), put(numbered(1, LARGE))]
    assert ray.get(last_elements.remote(refs)) == [SMALL, LARGE]


@pytest.mark.slow
@on_auto_alone
@in_driver
def test_a_task_puts_with_the_options_that_it_was_submitted_with(actors):
    @ray.remote
    def store():
        return [put(numbered(1, SMALL))]

    @ray.remote
    def store_in_a_child():
        return ray.get(store.remote())

    # A reused worker runs a function that it has cached after one with other options.
    for limit in 2**10, 0, 2**10:
        with temporary_options(inline_bytes=limit):
            for task in store, store_in_a_child:
                [ref] = ray.get(task.remote())
                assert is_inline(ref) == (limit > 0)
                assert run(actors.b, number_of, ref) == number_of(ray.get(ref)) == 1

    @ray.remote
    def store_through(actor):
        ref = actor.run.options(tensor_transport="tensorxfer").remote(numbered, 2, LARGE)
        return number_of(ray.get(ref))

    assert ray.get(store_through.remote(actors.a)) == 2


@pytest.mark.slow
@on_auto_alone
@in_driver
def test_a_plain_actor_puts_with_the_options_that_it_was_created_with(actors):
    @ray.remote(max_restarts=1, max_task_retries=-1)
    class Plain:
        def __init__(self, function):
            self.made = function()

        def run(self, function, *args):
            return function(self.made, *args)

    def check(actor):
        [ref] = run(actor, lambda made: made)
        assert number_of(ray.get(ref)) == 1
        assert not is_inline(ref)

    earlier = Plain.remote(int)
    with temporary_options(inline_bytes=0):
        actor = Plain.remote(lambda: [put(numbered(1, SMALL))])
    check(actor)
    # Unpickling a handle loads its class, with the options of that actor.
    assert run(earlier, options_reader(), actor)["inline_bytes"] == OPTIONS["inline_bytes"]
    os.kill(run(actor, lambda _: os.getpid()), signal.SIGKILL)
    check(actor)


@on_auto_alone
@in_driver
def test_inline_bytes_may_be_text(actors):
    for limit, inline in ("1k", True), ("0k", False):
        with temporary_options(inline_bytes=limit):
            ref = put(numbered(1, SMALL))
            assert is_inline(ref) == inline
            assert run(actors.b, number_of, ref) == 1


@pytest.mark.slow
@on_auto_alone
@in_driver
def test_an_async_actor_sends_and_receives(actors):
    actor = actors.AsyncActor.remote()
    sources = [actors.a.make.remote(numbered, n, (SMALL, LARGE)[n % 2]) for n in range(8)]
    results = [actor.make.remote(lambda tensor: tensor + 10, ref) for ref in sources]
    assert [run(actors.b, number_of, ref) for ref in results] == list(range(10, 18))


@small_and_large
@in_driver
def test_target_buffers_are_filled_in_place(actors, size):
    ref = actors.a.make.remote(lambda: [numbered(1, 2 * size)[::2], torch.ones(2), torch.ones(2)])
    with torch.inference_mode():
        for_inference = torch.zeros(2)
    targets = [numbered(0, size), torch.nn.Parameter(torch.zeros(2)), for_inference]
    ray.experimental.set_target_for_ref(ref, targets)
    assert list(map(id, ray.get(ref))) == list(map(id, targets))
    assert torch.equal(targets[0], numbered(1, 2 * size)[::2])
    assert targets[1].tolist() == targets[2].tolist() == [1, 1]
    assert targets[1]._version > 0

    ray.experimental.set_target_device_for_ref(ref, "cpu")
    assert torch.equal(ray.get(ref)[0], targets[0])


@pytest.mark.slow
@in_driver
def test_two_nodes_use_their_own_addresses_and_their_backend(actors):
    route = os.environ["TENSORXFER_BACKEND"].replace("auto", "tcp")
    assert run(actors.far, number_of, actors.a.make.remote(numbered, 1, LARGE)) == 1
    assert run(actors.far, number_of, put(numbered(2, LARGE))) == 2
    for size in SMALL, LARGE:
        ref = actors.far.make.remote(numbered, 3, size)
        assert run(actors.b, number_of, ref) == number_of(ray.get(ref)) == 3
    assert counter(actors.far, "bytes_received")[route] == 2 * 4 * LARGE
    for actor, node in (actors.a, cluster.HEAD), (actors.far, cluster.OTHER):
        assert urlsplit(run(actor, lambda: endpoint().address)).hostname == node


# Values


@pytest.mark.parametrize("side", [4, 64], ids=["small", "large"])
@in_driver
def test_any_layout_and_dtype_arrives(actors, side):
    ref = actors.a.make.remote(unusual_tensors, side)
    run(actors.b, check_unusual, ref, side)
    check_unusual(ray.get(ref), side)
    assert is_inline(ref) == (side == 4)


@in_driver
def test_a_result_may_have_no_tensors(actors):
    for value in None, {"step": 3}, []:
        ref = actors.a.make.remote(lambda value: value, value)
        assert ray.get(ref) == run(actors.b, lambda value: value, ref) == value


@small_and_large
@in_driver
def test_tied_tensors_stay_tied_and_each_get_has_its_own_memory(actors, size):
    def tied():
        weight = numbered(1, size)
        return weight.detach(), weight.detach(), weight[:2]

    ref = actors.a.make.remote(tied)
    first, second, part = ray.get(ref)
    first += 1
    assert (number_of(second), number_of(part), number_of(ray.get(ref)[0])) == (2, 1, 1)


@small_and_large
@in_driver
def test_a_tensor_in_two_objects_outlives_the_first(actors, size):
    await_counter(actors.a, "publications", 0)
    run(actors.a, lambda: setattr(ray_actors.kept, "weight", numbered(5, size)))
    first, second = (actors.a.make.remote(lambda: ray_actors.kept.weight) for _ in range(2))
    assert run(actors.b, number_of, first) == 5
    del first
    await_counter(actors.a, "publications", int(size == LARGE))
    assert run(actors.b, number_of, second) == 5


@on_auto_alone
@in_driver
def test_what_cannot_be_sent_fails_its_task_and_says_why(actors):
    def freed():
        tensor = torch.ones(4, 4)[1:].t()
        tensor.untyped_storage().resize_(0)
        return tensor

    for make, reason in [
        (lambda: torch.ones(3).to_mkldnn(), "to_dense"),
        (freed, "freed"),
    ]:
        with pytest.raises(TypeError, match=reason):
            run(actors.b, len, actors.a.make.remote(make))


@on_auto_alone
@in_driver
def test_sparse_and_jagged_tensors_arrive_as_they_were(actors):
    def make():
        rows = [torch.ones(1), torch.ones(2)]
        return torch.eye(2).to_sparse(), torch.nested.nested_tensor(rows, layout=torch.jagged)

    def look(got):
        return got[0].indices().tolist(), [row.tolist() for row in got[1].unbind()]

    assert run(actors.b, look, actors.a.make.remote(make)) == ([[0, 1], [0, 1]], [[1], [1, 1]])


@pytest.mark.slow
@on_auto_alone
def test_host_and_cuda_tensors_travel_together(actors):
    try:
        stand_in = {"env_vars": arrays.environment()}
    except build.CannotBuildError as error:
        unavailable(str(error))

    def mixed():
        return [numbered(1, SMALL), numbered(2, SMALL).cuda(), numbered(3, LARGE).cuda(1)]

    def seen(tensors):
        return [(str(tensor.device), number_of(tensor.cpu())) for tensor in tensors]

    def onto_second_gpu(refs):
        ray.experimental.set_target_device_for_ref(refs[0], "cuda:1")
        return seen(ray.get(refs[0]))

    def check(_):
        a, b = (ray_actors.actors().Actor.options(runtime_env=stand_in).remote() for _ in range(2))
        ref = a.make.remote(mixed)
        assert run(b, seen, ref) == [("cpu", 1), ("cuda:0", 2), ("cuda:0", 3)]
        assert run(b, onto_second_gpu, [ref]) == [("cuda:1", 1), ("cuda:1", 2), ("cuda:1", 3)]
        assert run(b, onto_second_gpu, [put([numbered(4, SMALL)])]) == [("cuda:1", 4)]

    actors.run(check)


# Lifetimes


@in_driver
def test_metadata_does_not_grow_with_the_live_objects(actors):
    refs = [actors.a.make.remote(lambda: torch.ones(1).expand(LARGE)) for _ in range(100)]
    first, last = (len(pickle.dumps(metadata_of(ref))) for ref in (refs[0], refs[-1]))
    assert last <= first + 8  # a ticket has a serial number


@small_and_large
@in_driver
def test_memory_is_released_when_the_ref_goes(actors, size):
    def tracked():
        tensor = numbered(1, size)
        ray_actors.kept.storage = weakref.ref(tensor.untyped_storage())
        return tensor

    def is_released():
        return ray_actors.kept.storage() is None

    returned, stored = actors.a.make.remote(tracked), put(tracked())
    assert run(actors.b, lambda x, y: number_of(x) + number_of(y), returned, stored) == 2
    assert not run(actors.a, is_released)
    assert not is_released()
    del returned, stored
    assert eventually(lambda: run(actors.a, is_released) and is_released(), HANG_TIMEOUT)


@pytest.mark.slow
@in_driver
def test_500_steps_leave_nothing_behind(actors):
    def footprints_after(steps):
        for step in range(steps):
            batch = actors.a.make.remote(numbered, step, SMALL)
            weights = actors.b.make.remote(lambda x: numbered(number_of(x), LARGE), batch)
            assert run(actors.a, number_of, weights) == step
        del batch, weights
        for actor in actors.a, actors.b:
            await_counter(actor, "publications", 0)
            await_counter(actor, "pending_transfers", 0)
        return run(actors.a, footprint), run(actors.b, footprint), footprint()

    for before, after in zip(footprints_after(20), footprints_after(500), strict=True):
        assert after[0] - before[0] < 100 * MiB  # of 500 sent; the receive pool comes and goes
        assert after[1] - before[1] < 10  # Ray's own connections come and go


# Actors that have not started


@pytest.mark.slow
@on_auto_alone
@in_driver
def test_calls_to_an_actor_that_awaits_a_cpu_return_and_their_deadlines_start_with_it(actors):
    @ray.remote
    class Holder:
        pass

    holder = Holder.options(num_cpus=8).remote()
    ray.get(holder.__ray_ready__.remote())
    late = actors.Actor.options(num_cpus=2).remote()
    stored, stuck = put(numbered(1, LARGE)), actors.a.make.remote(numbered, 2, LARGE)
    ray.get(stuck)
    manager = ray._private.worker.global_worker.rdt_manager
    sender = pause(actors.a)
    try:
        with mock.patch.object(manager, "_abort_transport", wraps=manager._abort_transport) as spy:
            made = late.make.remote(numbered, 3, LARGE)
            with mock.patch(
                "time.time", return_value=time.time() - 2 * HANG_TIMEOUT
            ):  # long overdue
                received = late.run.remote(number_of, stored)
            with mock.patch("ray._private.ray_constants.RDT_FETCH_FAIL_TIMEOUT_SECONDS", 0):
                overdue, last = (actor.run.remote(len, stuck) for actor in (late, actors.b))
            with pytest.raises(tx.Cancelled):  # Ray checks deadlines in order
                ray.get(last)
        aborted = {call.args[0].task_id().actor_id() for call in spy.call_args_list}
        assert actors.b._actor_id in aborted
        assert late._actor_id not in aborted
        ray.kill(holder)
        assert ray.get(received) == 1
        assert number_of(ray.get(made)) == 3
        with pytest.raises(tx.Cancelled):
            ray.get(overdue)
    finally:
        os.kill(sender, signal.SIGCONT)


@on_auto_alone
@in_driver
def test_an_actor_that_never_starts_fails_its_tasks(actors):
    actor = actors.Actor.options(resources={"absent": 1}).remote()
    results = [actor.run.remote(len, put(numbered(1, LARGE))), actor.make.remote(torch.ones, 1)]
    ray.kill(actor)
    for result in results:
        with pytest.raises(ray.exceptions.RayActorError):
            ray.get(result)


@on_auto_alone
@in_driver
def test_ray_still_waits_for_an_actor_that_could_not_receive_otherwise(actors):
    def pending(**options):
        @ray.remote(resources={"absent": 1}, **options)
        class Pending:
            def take(self, tensor):
                pass

        return Pending

    def check(actor):
        with mock.patch("ray.get", side_effect=InterruptedError), pytest.raises(InterruptedError):
            actor.take.remote(put(numbered(1, SMALL)))
        ray.kill(actor)

    check(pending().remote())
    enabled = pending(enable_tensor_transport=True)
    # As if a process that has not called register() had created it.
    check(ray.actor.ActorClass._remote.__wrapped__(enabled, **enabled._default_options))
    transports = ray.experimental.rdt.util.transport_manager_info
    with mock.patch.dict(transports, ANOTHER=transports["NIXL"]):
        check(enabled.remote())


# Failures


@in_driver
def test_get_times_out_on_a_silent_sender_and_cancels_all_its_fetches(actors):
    refs = [actors.a.make.remote(numbered, number, LARGE) for number in range(2)]
    ray.get(refs)
    pid = pause(actors.a)
    try:
        with pytest.raises(GetTimeoutError):
            ray.get(refs, timeout=0.5)
        assert eventually(lambda: endpoint().stats()["pending_transfers"] == 0, HANG_TIMEOUT)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert list(map(number_of, ray.get(refs))) == [0, 1]


@in_driver
def test_an_abort_interrupts_a_fetch_and_those_queued_behind_it(actors):
    refs = [actors.a.make.remote(numbered, number, LARGE) for number in range(3)]
    ray.get(refs)
    receiver, sender = run(actors.b, os.getpid), pause(actors.a)
    try:
        # Only the driver's deadline is shortened, so nothing but its abort can end the wait.
        with mock.patch("ray._private.ray_constants.RDT_FETCH_FAIL_TIMEOUT_SECONDS", 0):
            results = [actors.b.run.remote(number_of, ref) for ref in refs]
        for result in results:
            with pytest.raises(tx.Cancelled):
                ray.get(result)
        assert run(actors.b, number_of, put(numbered(9, LARGE))) == 9
    finally:
        os.kill(sender, signal.SIGCONT)
    assert [run(actors.b, number_of, ref) for ref in refs] == [0, 1, 2]
    assert run(actors.b, os.getpid) == receiver


@in_driver
def test_a_sender_killed_in_a_transfer_is_an_error_and_the_receiver_lives(actors):
    small, large = (actors.a.make.remote(numbered, 1, size) for size in (SMALL, LARGE))
    assert run(actors.b, number_of, large) == 1
    secret = secret_of(metadata_of(large).source)
    receiver, sender = run(actors.b, os.getpid), pause(actors.a)
    result = actors.b.run.remote(number_of, large)
    try:
        await_counter(actors.b, "pending_transfers", 1)
    finally:
        os.kill(sender, signal.SIGKILL)

    for ref in result, large:
        with pytest.raises(tx.PeerLost, match=large.hex()) as caught:
            ray.get(ref)
        assert isinstance(caught.value, RayDirectTransportError)
        assert secret not in str(caught.value)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), tx.PeerLost)
    assert run(actors.b, number_of, small) == 1
    assert run(actors.b, os.getpid) == receiver


@pytest.mark.slow
@on_auto_alone
@in_driver
def test_restarted_actors_work_again_with_their_options(actors):
    pids = {run(actor, os.getpid) for actor in (actors.a, actors.b)}
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    # These functions import nothing of tensorxfer's. Ray may have to retry them.
    for size in SMALL, LARGE:
        assert run(actors.b, len, actors.a.make.remote(torch.ones, size)) == size
    assert not is_inline(actors.a.make.remote(torch.ones, OPTIONS["inline_bytes"] // 4 + 1))
    assert pids.isdisjoint(run(actor, os.getpid) for actor in (actors.a, actors.b))


@on_auto_alone
@in_driver
def test_secrets_stay_out_of_reprs_and_logs(actors):
    from tensorxfer.integrations.ray_transport import Delivery

    ref = actors.a.make.remote(numbered, 1, LARGE)
    assert run(actors.b, number_of, ref) == 1
    metadata = metadata_of(ref)

    def is_logged(text):
        return subprocess.call(["grep", "-rqsFe", text, os.environ["RAY_TMPDIR"]]) == 0

    assert is_logged(cluster.HEAD)
    for secret in OPTIONS["token"], secret_of(metadata.source), secret_of(endpoint().address):
        assert secret not in repr([metadata, Delivery()])
        assert not is_logged(secret)


# Registering


@on_auto_alone
@in_driver
def test_registering_again_changes_nothing(actors):
    before = endpoint()
    tx_ray.register()
    tx_ray.register(**OPTIONS)
    assert endpoint() is before


@on_auto_alone
@in_driver
def test_a_new_address_or_option_takes_effect_and_spares_the_live_objects(actors):
    ref = put(numbered(1, LARGE))
    with mock.patch("ray.util.get_node_ip_address", return_value="127.0.0.2"):
        assert urlsplit(endpoint().address).hostname == "127.0.0.2"
    with mock.patch.dict(os.environ, TENSORXFER_HOST="127.0.0.3"):
        tx_ray.register(recv_budget=MiB)
        assert urlsplit(endpoint().address).hostname == "127.0.0.3"
    assert run(actors.b, number_of, ref) == 1


@on_auto_alone
@in_driver
def test_a_forked_child_opens_its_own_endpoint(actors):
    parents = endpoint().address
    if (child := os.fork()) == 0:
        try:
            os._exit(endpoint().address == parents)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@on_auto_alone
@in_driver
def test_a_task_inherits_every_option_but_the_port(actors):
    tx_ray.register(port=7000)
    try:
        inherited, own = ray.get(ray.remote(options_reader()).remote()), options_reader()()
    finally:
        tx_ray.register(port=0)
    assert own.pop("port") == 7000
    assert inherited == own


@pytest.mark.slow
@on_auto_alone
@in_driver
def test_a_worker_that_does_not_use_the_transport_needs_no_tensorxfer(actors, tmp_path):
    def lacks_it():
        return sys.modules["tensorxfer"] is None

    @ray.remote
    class Plain:
        def ask(self):
            return lacks_it()

    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tensorxfer'] = None")
    without = {"env_vars": {"PYTHONPATH": str(tmp_path)}}
    assert ray.get(ray.remote(lacks_it).options(runtime_env=without).remote())
    actor = Plain.options(runtime_env=without).remote()
    assert ray.get(actor.ask.remote())


@on_auto_alone
@in_driver
def test_tasks_keep_their_names_signatures_and_kinds(actors):
    @ray.remote
    def count(stop, *, task):
        yield ray.get_runtime_context().get_task_function_name()
        yield stop - task

    @ray.remote
    def depth(levels):
        return levels and 1 + ray.get(depth.remote(levels - 1))

    name, number = map(ray.get, count.remote(3, task=1))
    assert (name.rpartition(".")[2], number) == ("count", 2)
    assert ray.get(depth.remote(1)) == 1
    with pytest.raises(TypeError, match="stop"):
        count.remote(task=1)


@on_auto_alone
@in_driver
def test_a_missing_attribute_of_rays_gets_a_warning_and_the_call_goes_ahead(actors):
    with (
        mock.patch.object(ray.experimental.rdt, "util", None),
        pytest.warns(RuntimeWarning, match=r"blocks until.*Upgrade tensorxfer"),
    ):
        ref = actors.a.make.remote(numbered, 1, SMALL)
    assert number_of(ray.get(ref)) == 1


# Scripts, which join the cluster rather than take seconds to start their own


@pytest.mark.slow
@on_auto_alone
def test_the_reward_rises_in_the_grpo_example(actors):
    output = cluster.output_of(actors, "examples/grpo.py")
    early, late = (
        list(map(float, re.findall(rf"generator {number}: reward (\S+)", output)))
        for number in range(2)
    )
    assert early[0] < 0.3
    assert late[0] > 0.5, "the generator that joins late must start from the trained weights"
    assert min(early[-1], late[-1]) > 0.8


@pytest.mark.slow
@on_auto_alone
def test_the_code_in_docs_ray_md_runs(actors):
    # Its fences say "py", so that test_docs.py does not start a cluster of its own for them.
    assert "loaded" in cluster.output_of(actors, "-c", code_in(ROOT / "docs/ray.md", "py"))
