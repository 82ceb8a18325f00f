"""Weight sync with tensors on a GPU.

A slow kernel delays the work on a stream, so a missing wait gives the wrong version.
"""

import functools
import importlib.util

import numpy as np
import pytest

import tensorxfer as tx
from tensorxfer import _core
from tensorxfer.weights import _plan
from tests.gpu import REAL
from tests.gpu.conftest import on_routes, on_stand_in
from tests.support import cuda, gpu, remote
from tests.support.gpu import CUPY, NUMPY, TORCH, TORCH_HOST, side_stream
from tests.weights.jobs import (
    SIZE,
    Job,
    be_patient,
    differing,
    name_of,
    sharded,
    sources,
    stepped,
    weights,
    zeros,
)

needs_xxhash = pytest.mark.skipif(
    REAL and not importlib.util.find_spec("xxhash"), reason="deltas need xxhash"
)
each_library = pytest.mark.parametrize("place", [CUPY, TORCH])
staged_or_not = pytest.mark.parametrize("staged", [True, False], ids=["staged", "unstaged"])


def on(place, state):
    return {name: gpu.make(one, place) for name, one in state.items()}


def read(state):
    return {name: gpu.read(one) for name, one in state.items()}


def cast(state, dtype=np.float16):
    return {name: one.astype(dtype) for name, one in state.items()}


def assign(target, source):
    """Queues copies on the current stream."""
    for name, one in target.items():
        one[...] = source[name]


# Between processes


@pytest.mark.slow
@needs_xxhash
@on_routes("auto", "nccl", "tcp", "ucx")
def test_a_worker_and_one_that_it_relays_to_get_a_version_and_then_a_delta(peer, route):
    shapes = {"embed": (1001, 300), "norm": (300,), "scale": ()}
    trainer, relay, reader = peer(), peer(), peer()

    def state_of(version):
        return stepped(weights(1, shapes, np.float16), version)

    def subscribe(ep, staged):
        be_patient()
        into = remote.kept.into = on(CUPY, zeros(state_of(0)))
        remote.kept.worker = tx.Subscriber(ep, trainer.address, into, staged=staged)

    def update(_, version):
        assert remote.kept.worker.update(version) == version
        assert not differing(read(remote.kept.into), state_of(version))
        record = remote.kept.worker.history[-1]
        return record["delta"], list(record["sources"])

    publisher = trainer.keep(lambda ep: be_patient() or tx.Publisher(ep, deltas=True))
    relay.run(subscribe, True)
    reader.run(subscribe, False)
    for version in 1, 2:
        trainer.run(lambda _, n: publisher.publish(on(CUPY, state_of(n)), n), version)
        assert relay.run(update, version) == (version == 2, [name_of(trainer)])
        assert reader.run(update, version) == (version == 2, [name_of(relay)])
    assert all(worker.ep.stats()["bytes_received"][route.gpu] for worker in (relay, reader))


# In one process, so that only one has to import torch


@pytest.fixture
def in_job(spawn):
    """Calls a function with a `Job`, in a process that has a GPU. Gives its result."""

    def call(_, function):
        be_patient()
        _plan._SMALLEST_CHUNK, smallest = 2**13, _plan._SMALLEST_CHUNK
        endpoints = []
        job = Job(lambda _: endpoints.append(tx.Endpoint(timeout=60)) or endpoints[-1:])
        try:
            return function(job)
        finally:
            _plan._SMALLEST_CHUNK = smallest
            job.close()
            for ep in endpoints:
                ep.close()

    return lambda function, **options: spawn(**options).run(call, function)


@each_library
@staged_or_not
def test_two_ranks_update_workers_that_shard_another_axis(in_job, place, staged):
    def sync(job):
        job.trainer(2, dtype="float16")
        into = on(place, zeros(cast(weights(0))))
        workers = [job.worker(sharded(into, n, 2, axis=1), staged=staged) for n in range(2)]
        for version in 1, 2:
            job.publish(version, on(place, weights(version)))
            assert [worker.update(version) for worker in workers] == [version] * 2
            assert not differing(read(into), cast(weights(version)))

    in_job(sync)


PLACES = [
    (CUPY, None, NUMPY),
    (NUMPY, None, CUPY),
    (CUPY, "cpu", CUPY),
    (NUMPY, "cuda", NUMPY),
    (TORCH, None, CUPY),
    (TORCH, "cpu", TORCH),
    (TORCH_HOST, "cuda:0", TORCH_HOST),
    (TORCH_HOST, 0, TORCH),
]


@needs_xxhash
@pytest.mark.parametrize(("source", "device", "target"), PLACES)
def test_the_state_the_snapshot_and_into_may_each_be_anywhere(in_job, source, device, target):
    def sync(job):
        publisher = job.trainer(dtype=np.float16, device=device, deltas=True)
        worker = job.worker(on(target, zeros(cast(weights(0)))))
        for version in 1, 2:
            state = cast(stepped(cast(weights(1)), version), np.float32)
            publisher.publish(on(source, state), version)
            assert worker.update(version) == version
            assert not differing(read(worker.into), cast(state))
        assert worker.history[-1]["bytes"] < SIZE / 10

    in_job(sync)


@on_stand_in
@pytest.mark.parametrize(
    ("source", "device", "is_on_gpu"),
    [(CUPY, None, True), (CUPY, "cpu", False), (NUMPY, None, False), (NUMPY, "cuda", True)],
)
def test_device_says_where_the_snapshots_are_and_close_frees_them(
    in_job, source, device, is_on_gpu
):
    def measure(job):
        state = on(source, {"w": np.ones(2**20)})
        publisher, before = job.trainer(device=device), gpu.in_use()
        for version in range(5):
            publisher.publish(state, version)
        during = gpu.in_use() - before
        publisher.close()
        gpu.empty_cache()
        return [round(size / state["w"].nbytes) for size in (during, gpu.in_use() - before)]

    assert in_job(measure) == [2 * is_on_gpu, 0]


@staged_or_not
@pytest.mark.parametrize("device", [None, "cpu", "cuda"])
def test_a_state_and_into_may_mix_libraries_and_places(in_job, device, staged):
    def sync(job):
        places = [CUPY, TORCH, NUMPY, TORCH_HOST]
        state = weights(1, {f"{a} to {b}": (9, 7) for a in places for b in places})
        given, into = (
            {name: gpu.make(one, name.split(" to ")[side]) for name, one in values.items()}
            for side, values in enumerate([state, zeros(cast(state))])
        )
        job.trainer(dtype="float16", device=device).publish(given, 1)
        job.worker(into, staged=staged).update(1)
        return differing(read(into), cast(state))

    assert in_job(sync) == []


@each_library
def test_tensors_that_are_tied_only_in_into_are_compared(in_job, place):
    def sync(job):
        publisher, tied = job.trainer(), gpu.make(zeros()["up"], place)
        worker = job.worker({"embed": tied, "head": tied})
        first, second = weights(1)["up"], weights(2)["up"]
        publisher.publish(on(place, {"embed": first, "head": first}), 1)
        worker.update(1)
        publisher.publish(on(place, {"embed": second, "head": first}), 2)
        with pytest.raises(tx.Mismatch, match="are the same memory"):
            worker.update(2)
        assert (worker.version, np.array_equal(gpu.read(tied), first)) == (1, True)

    in_job(sync)


def test_a_device_that_is_not_there(in_job):
    def refuse(job):
        with pytest.raises(ValueError, match='device is "cuda:99", but the last GPU here'):
            job.trainer(device=99)

    in_job(refuse)


# Streams


@each_library
@pytest.mark.parametrize("device", [None, "cpu"])
def test_publish_follows_the_callers_stream(in_job, place, device):
    """It sees what was queued before it, and not what is queued after it."""

    def sync(job):
        publisher, worker = job.trainer(device=device), job.worker()
        state, first, second, third = (on(place, weights(n)) for n in range(4))
        publisher.publish(first, 1)
        worker.update(1)  # setting a route up can take longer than a slow kernel does
        with side_stream(place) as stream:
            gpu.delay(stream)
            assign(state, second)
            publisher.publish(state, 2)
            assign(state, third)
        worker.update(2)
        gpu.synchronize(stream)
        return differing(worker.into, weights(2))

    assert in_job(sync) == []


@each_library
@staged_or_not
def test_update_follows_the_callers_stream(in_job, place, staged):
    """Work that was queued before it reads the old version, and later work reads the new one."""

    def sync(job):
        job.trainer()
        into, before, after = (on(place, zeros()) for _ in range(3))
        worker = job.worker(into, staged=staged)
        job.publish(1)
        worker.update(1)
        read(into)
        job.publish(2)
        with side_stream(place) as stream:
            gpu.delay(stream)
            assign(before, into)
            worker.update(2)
            assign(after, into)
        gpu.synchronize(stream)
        return differing(read(before), weights(1)), differing(read(after), weights(2))

    assert in_job(sync) == ([], [])


@needs_xxhash
@each_library
@pytest.mark.parametrize("deltas", [False, True], ids=["full", "delta"])
def test_a_prefetch_does_not_overwrite_what_a_queued_apply_has_to_copy(in_job, place, deltas):
    def sync(job):
        job.trainer(deltas=deltas)
        worker = job.worker(on(place, zeros()))
        job.publish(1)
        worker.prefetch(1)
        job.publish(2, stepped(weights(1)))
        with side_stream(place) as stream:
            gpu.delay(stream)
            worker.apply()
        worker.prefetch(2)
        gpu.synchronize(stream)
        assert not differing(read(worker.into), weights(1))
        worker.apply()
        assert not differing(read(worker.into), stepped(weights(1)))

    in_job(sync)


@each_library
@pytest.mark.parametrize("event", ["close", "a new layout"])
def test_a_queued_apply_outlives_its_staging_copy(in_job, place, event):
    """The allocator gives the block of a staging copy that was freed to the next one who asks."""

    def sync(job):
        job.trainer(2)
        worker, other = job.worker(on(place, zeros())), job.worker(on(place, zeros()), relay=False)
        job.publish(1)
        worker.prefetch(1)
        job.publish(2, axis=1)
        with side_stream(place) as stream:
            gpu.delay(stream, 0.3)
            worker.apply()
        if event == "close":
            worker.close()
        (other if event == "close" else worker).prefetch(2)
        gpu.synchronize(stream)
        return differing(read(worker.into), weights(1))

    assert in_job(sync) == []


@each_library
def test_a_queued_snapshot_does_not_land_in_memory_that_close_has_freed(in_job, place):
    def sync(job):
        publisher, state = job.trainer(), {"w": gpu.numbered(1, 2**16, place)}
        for version in 1, 2:
            publisher.publish(state, version)
        with side_stream(place) as stream:
            gpu.delay(stream, 0.3)
            publisher.publish(state, 3)
        publisher.close()
        later = [gpu.marked(2**16, place) for _ in range(4)]
        gpu.synchronize(stream)
        return all(map(gpu.is_marked, later))

    assert in_job(sync)


@each_library
@pytest.mark.parametrize("call", ["publish", "prefetch", "apply"])
def test_a_call_does_not_wait_for_the_kernels_on_the_callers_stream(in_job, place, call):
    def overtakes(job):
        publisher, state = job.trainer(), on(place, weights(1))
        worker, versions = job.worker(on(place, zeros())), iter(range(100))

        def publish(state=state):
            publisher.publish(state, version := next(versions))
            return version

        def prefetch():
            with gpu.default_stream(place):
                version = publish()
            worker.prefetch(version)

        with side_stream(place) as stream:
            for _ in range(3):  # the first calls allocate, and load kernels
                prefetch()
                worker.apply()
                gpu.synchronize(stream)
            calls = {"publish": publish, "prefetch": prefetch, "apply": worker.apply}
            return gpu.overtakes(stream, calls[call])

    assert in_job(overtakes)


# Deltas and relays


@needs_xxhash
@each_library
def test_changes_are_found_once_on_the_gpu_after_the_snapshot_has_been_taken(in_job, place):
    def sync(job):
        with pytest.MonkeyPatch.context() as patch:
            calls, find = [], _core.find_changes_on_gpu
            patch.setattr(_core, "find_changes_on_gpu", lambda *given: calls.append(find(*given)))
            publisher, into = job.trainer(deltas=True), on(place, zeros())
            workers = [job.worker(sharded(into, n, 2, 1), staged=n == 0) for n in range(2)]
            first, second = weights(1), stepped(weights(1))
            first["up"][0, :2], second["up"][0, :2] = (0.0, np.nan), (-0.0, np.nan)
            for version, state in enumerate([on(place, first), on(place, second)]):
                with side_stream(place) as stream:
                    gpu.delay(stream)
                    publisher.publish(state, version)
                assert [worker.update(version) for worker in workers] == [version] * 2
        assert not differing(read(into), second)
        assert all(worker.history[-1]["bytes"] < SIZE / 20 for worker in workers)
        return len(calls)

    assert in_job(sync) == 1


@needs_xxhash
@each_library
def test_an_unstaged_subscriber_checks_its_base_after_the_callers_kernels(in_job, place):
    def sync(job):
        job.trainer(deltas=True)
        worker, other = job.worker(on(place, zeros()), staged=False), on(place, weights(9))
        job.publish(1)
        worker.update(1)
        read(worker.into)
        job.publish(2, state := stepped(weights(1)))
        with side_stream(place) as stream:
            gpu.delay(stream)
            worker.into["up"][...] = other["up"]
            worker.update(2)
        gpu.synchronize(stream)
        assert worker.history[-1]["delta"]
        return differing(read(worker.into), state)

    assert in_job(sync) == []


@pytest.mark.parametrize("places", [(CUPY, NUMPY), (NUMPY, TORCH), (TORCH, CUPY)], ids=" to ".join)
def test_a_relay_serves_a_worker_whose_tensors_are_elsewhere(in_job, places):
    def sync(job):
        job.trainer(2)
        job.publish(1)
        relay, reader = (job.worker(on(place, zeros())) for place in places)
        assert (relay.prefetch(1), reader.update(1)) == (1, 1)
        assert sources(reader) == {name_of(relay.ep): SIZE}
        return differing(read(reader.into), weights(1))

    assert in_job(sync) == []


# Two GPUs


@on_stand_in
@staged_or_not
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_tensors_may_be_on_two_gpus(in_job, library, staged):
    def spread(state, first):
        places = (f"{library}:{n % 2}" for n in range(first, first + len(state)))
        return dict(zip(state, map(gpu.make, state.values(), places), strict=True))

    def sync(job):
        publisher, worker = job.trainer(deltas=True), job.worker(spread(zeros(), 1), staged=staged)
        for version in 1, 2:
            publisher.publish(spread(state := stepped(weights(1), version), 0), version)
            assert worker.update(version) == version
            assert not differing(read(worker.into), state)
        return worker.history[-1]["delta"]

    assert in_job(sync)


@on_stand_in
def test_a_job_on_the_second_gpu_makes_no_context_on_the_first(in_job):
    def sync(job):
        import cupy

        cupy.cuda.Device(1).use()
        on_second = functools.partial(on, "cupy:1")
        publisher, worker = job.trainer(deltas=True), job.worker(on_second(zeros()))
        for version in 1, 2:
            publisher.publish(on_second(stepped(weights(1), version)), version)
            worker.update(version)
        return worker.history[-1]["delta"], cuda.contexts()

    assert in_job(sync, fresh=True) == (True, [1])
