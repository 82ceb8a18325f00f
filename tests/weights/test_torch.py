"""torch's tensors, and real DTensors in a gloo group of four processes."""

import gc
import importlib
import itertools
import multiprocessing
import os
import signal
import traceback

import cloudpickle
import ml_dtypes
import numpy as np
import pytest
import torch

import tensorxfer as tx
from tests.support import remote
from tests.support.remote import Remote
from tests.weights.jobs import be_patient, differing, stepped, weights, zeros

pytestmark = pytest.mark.usefixtures("small_chunks")
staged_or_not = pytest.mark.parametrize("staged", [True, False], ids=["staged", "unstaged"])


def in_torch(state):
    return {name: torch.from_numpy(one.copy()) for name, one in state.items()}


def equal(a, b):
    """Whether the states have the same names, dtypes and values."""
    return a.keys() == b.keys() and all(
        one.dtype == b[name].dtype and torch.equal(one, b[name]) for name, one in a.items()
    )


def model(seed):
    torch.manual_seed(seed)
    nn = torch.nn
    layers = nn.Sequential(nn.Embedding(50, 24), nn.BatchNorm1d(24), nn.Linear(24, 50))
    layers[2].weight = layers[0].weight
    layers[1].num_batches_tracked += seed
    return layers


@staged_or_not
@pytest.mark.parametrize("keep_vars", [False, True], ids=["state_dict", "parameters"])
def test_a_model_is_cast_into_another(job, keep_vars, staged):
    trained, served = model(1), model(2).bfloat16()
    publisher = job.trainer(dtype=torch.bfloat16, deltas=True)
    worker = job.worker(served.state_dict(keep_vars=keep_vars), staged=staged)
    for version in 1, 2:
        with torch.no_grad():
            trained[0].weight[version] += 1
        publisher.publish(trained.state_dict(keep_vars=keep_vars), version)
        assert worker.update(version) == version
        expected = {
            name: one.bfloat16() if one.is_floating_point() else one
            for name, one in trained.state_dict().items()
        }
        assert equal(served.state_dict(), expected)
    assert worker.history[-1]["delta"]
    assert all(one.requires_grad and one.is_leaf for one in served.parameters())


@staged_or_not
def test_shards_of_a_parameter_are_written_in_place(job, staged):
    state = in_torch(weights(1, dict.fromkeys("qk", (8, 6))))
    job.trainer(2)
    for rank, publisher in enumerate(job.ranks):
        halves = {name: torch.nn.Parameter(one.chunk(2)[rank]) for name, one in state.items()}
        publisher.publish({n: tx.Shard(one, (8, 6), (4 * rank, 0)) for n, one in halves.items()}, 1)
    fused = torch.nn.Parameter(torch.zeros(16, 3))
    into = {name: tx.Shard(fused[8 * n : 8 * n + 8], (8, 6), (0, 3)) for n, name in enumerate("qk")}
    assert job.worker(into, staged=staged).update(1) == 1
    assert torch.equal(fused, torch.cat(list(state.values()))[:, 3:])


@staged_or_not
@pytest.mark.parametrize("first_in_mode", [True, False])
def test_inference_tensors_and_inference_mode(job, first_in_mode, staged):
    publisher = job.trainer(deltas=True)
    with torch.inference_mode():
        states = [in_torch(stepped(weights(1), version)) for version in range(4)]
        into = in_torch(zeros())
    worker = job.worker(into, staged=staged)
    for version, state in enumerate(states):
        with torch.inference_mode(first_in_mode == (version < 2)):
            publisher.publish(state, version)
            assert worker.update(version) == version
        assert equal(into, state)


VIEWS = {
    "transposed": lambda: torch.zeros(50, 40, dtype=torch.complex64).T,
    "stepped": lambda: torch.zeros(81, 50, dtype=torch.complex64)[1::2],
    "conj": lambda: torch.zeros(40, 50, dtype=torch.complex64).conj(),
    "neg": lambda: torch.zeros(40, 50, dtype=torch.complex64).conj().imag,
    "channels last": lambda: torch.zeros(9, 8, 7, 6).to(memory_format=torch.channels_last),
}


@staged_or_not
@pytest.mark.parametrize("side", ["state", "into"])
def test_views_have_their_values_and_not_their_bytes(job, side, staged):
    views = {name: make() for name, make in VIEWS.items()}
    plain = {name: torch.zeros(one.shape, dtype=one.dtype) for name, one in views.items()}
    state, into = (views, plain) if side == "state" else (plain, views)
    for one in state.values():
        one.copy_(torch.randn(one.shape, dtype=one.dtype))
    publisher, worker = job.trainer(deltas=True), job.worker(into, staged=staged)
    for version in 1, 2:
        state["conj"][version, 3] = 2j
        publisher.publish(state, version)
        assert worker.update(version) == version
        assert equal(into, state)
    assert worker.history[-1]["bytes"] < 100


def test_a_tensor_and_its_conj_view_are_not_tied(job):
    tensor = torch.randn(5, dtype=torch.complex64)
    state = {"plain": tensor, "conj": tensor.conj(), "expanded": tensor[:1].expand(5)}
    job.trainer().publish(state, 1)
    worker = job.worker({name: torch.zeros_like(tensor) for name in state})
    assert worker.update(1) == 1
    assert equal(worker.into, state)


@staged_or_not
def test_every_dtype_arrives_bit_for_bit(job, staged):
    names = "uint8 int16 uint32 int64 float16 bfloat16 float64 complex128 float8_e4m3fn float8_e5m2"
    dtypes = [getattr(torch, name) for name in names.split()]
    state = {
        str(dtype): torch.randint(256, (7, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)
        for dtype in dtypes
    }
    state |= {"bool": torch.rand(7, 3) < 0.5, "empty": torch.zeros(0, 3)}
    job.trainer().publish(state, 1)
    worker = job.worker({name: torch.empty_like(one) for name, one in state.items()}, staged=staged)
    assert worker.update(1) == 1
    for name, one in state.items():
        assert torch.equal(worker.into[name].view(torch.uint8), one.view(torch.uint8)), name


@staged_or_not
@pytest.mark.parametrize("at_trainer", ["torch", "numpy", "both"])
def test_torch_at_one_end_and_numpy_at_the_other(job, at_trainer, staged):
    def as_torch(name, flip):
        return (at_trainer == "torch" or (at_trainer == "both" and name == "up")) != flip

    expected = {name: one.astype(ml_dtypes.bfloat16) for name, one in weights(1).items()}
    state = {
        n: torch.from_numpy(one) if as_torch(n, False) else one for n, one in weights(1).items()
    }
    arrays = zeros(expected)
    into = {
        name: torch.from_numpy(one.view(np.int16)).view(torch.bfloat16)
        if as_torch(name, True)
        else one
        for name, one in arrays.items()
    }
    job.trainer(dtype=torch.bfloat16).publish(state, 1)
    assert job.worker(into, staged=staged).update(1) == 1
    assert not differing(arrays, expected)


@staged_or_not
@pytest.mark.parametrize("next_version", [1, 2], ids=["the same version", "the next"])
def test_update_follows_a_parameter_that_has_new_data(job, next_version, staged):
    job.trainer(2, deltas=True)
    into = {name: torch.nn.Parameter(one) for name, one in in_torch(zeros()).items()}
    worker = job.worker(into, staged=staged)
    job.publish(1, state := weights(1))
    worker.update(1)
    old = into["up"].data
    into["up"].data = torch.zeros_like(old)
    if next_version == 2:
        job.publish(2, state := stepped(state))
    assert worker.update(next_version) == next_version
    assert equal(into, in_torch(state))
    assert torch.equal(old, in_torch(weights(1))["up"])


@staged_or_not
def test_update_follows_a_parameter_whose_new_data_is_another_view_of_the_old(job, staged):
    job.trainer(2)
    parameter = torch.nn.Parameter(torch.zeros(8, 8))
    worker = job.worker({"w": parameter}, staged=staged)
    for version in 1, 2:
        job.publish(version, state := weights(version, {"w": (8, 8)}))
        worker.update(version)
        assert equal({"w": parameter}, in_torch(state))
        parameter.data = parameter.data.T


@staged_or_not
@pytest.mark.parametrize("change", [torch.Tensor.double, lambda one: one[1:].clone()])
def test_new_data_of_another_dtype_or_shape_is_refused(job, change, staged):
    job.trainer()
    into = {name: torch.nn.Parameter(one) for name, one in in_torch(zeros()).items()}
    worker = job.worker(into, staged=staged)
    job.publish(1)
    worker.update(1)
    into["up"].data = change(into["up"].data)
    job.publish(2)
    with pytest.raises(ValueError, match="Nothing was written"):
        worker.update(2)
    assert torch.equal(into["embed"], in_torch(weights(1))["embed"])


@staged_or_not
def test_a_freed_storage_is_refused_until_it_has_memory_again(job, staged):
    publisher = job.trainer(2, deltas=True)
    into = {name: one.clone() for name, one in in_torch(zeros()).items()}
    worker, storage = job.worker(into, staged=staged), into["up"].untyped_storage()
    job.publish(1)
    worker.update(1)
    job.publish(2, state := stepped(weights(1)))
    size = storage.nbytes()
    storage.resize_(0)
    with pytest.raises(ValueError, match=r'into\["up"\] has no memory'):
        worker.update(2)
    with pytest.raises(ValueError, match=r'state\["up"\] has no memory'):
        publisher.publish(into, 3)
    assert torch.equal(into["embed"], in_torch(weights(1))["embed"])
    storage.resize_(size)
    into["up"].zero_()
    assert worker.update(2) == 2
    assert equal(into, in_torch(state))


def test_a_storage_may_be_freed_while_a_version_is_prefetched(job):
    job.trainer(2)
    into = {name: one.clone() for name, one in in_torch(zeros()).items()}
    worker, storage = job.worker(into), into["up"].untyped_storage()
    size = storage.nbytes()
    for version in 1, 2:
        job.publish(version)
        storage.resize_(0)
        assert worker.prefetch(version) == version
        storage.resize_(size)
        assert worker.apply() == version
        assert equal(into, in_torch(weights(version)))


def test_a_storage_that_has_shrunk_is_refused(job):
    tensor = torch.zeros(1000)
    tensor.untyped_storage().resize_(8)
    job.trainer()
    with pytest.raises(ValueError, match=r'into\["w"\]'):
        job.worker({"w": tensor})


REFUSED = {
    "meta": (lambda: torch.empty(3, device="meta"), ValueError, "has no memory"),
    "sparse": (lambda: torch.eye(3).to_sparse(), TypeError, "is a sparse"),
}


@pytest.mark.parametrize(("make", "error", "text"), REFUSED.values(), ids=REFUSED)
def test_a_tensor_without_dense_memory_is_refused_by_name(job, make, error, text):
    with pytest.raises(error, match=rf'state\["w"\] {text}'):
        job.trainer().publish({"w": make()}, 1)
    with pytest.raises(error, match=rf'into\["w"\] {text}'):
        job.worker({"w": make()})


def test_a_model_is_not_a_state_dict(job):
    with pytest.raises(TypeError, match=r"\.state_dict\(\)"):
        job.trainer().publish(model(1), 1)


# DTensors

RANKS = 4


def serve(connection, rank, path):
    """Joins the group, and then calls each function that it is sent."""
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{path}", rank=rank, world_size=RANKS)
    remote.kept.meshes = {
        "line": init_device_mesh("cpu", (4,)),
        "grid": init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
        "permuted": DeviceMesh("cpu", [[0, 2], [1, 3]]),
        "two ranks": DeviceMesh("cpu", [1, 3]),
    }
    ep, addresses = tx.Endpoint("shm"), [None] * RANKS
    torch.distributed.all_gather_object(addresses, ep.address)
    while True:
        function = cloudpickle.loads(connection.recv_bytes())
        try:
            connection.send(function(ep, addresses[0]))
        except BaseException:
            connection.send(traceback.format_exc())


def fork_ranks(_, path):
    """Importing these modules takes seconds, so one process does it for all ranks."""
    for module in "distributed.fsdp", "distributed.tensor.parallel", "_dynamo":
        importlib.import_module(f"torch.{module}")
    be_patient()
    torch.set_num_threads(1)
    gc.freeze()
    context, remote.kept.ranks = multiprocessing.get_context("fork"), {}
    for rank in range(RANKS):
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, rank, path))
        process.start()
        theirs.close()
        remote.kept.ranks[process] = ours
    return [process.pid for process in remote.kept.ranks]


def run_on_ranks(_, function):
    for connection in remote.kept.ranks.values():
        connection.send_bytes(cloudpickle.dumps(function))
    return [connection.recv() for connection in remote.kept.ranks.values()]


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    """Calls a function with the endpoint and the leader's address on every rank. Gives each rank's
    result, or its traceback."""
    parent, pids = Remote(env={"GLOO_SOCKET_IFNAME": "lo"}), []
    try:
        pids = parent.run(fork_ranks, tmp_path_factory.mktemp("gloo") / "store")
        yield lambda function: parent.run(run_on_ranks, function)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        if parent.reusable:
            parent.run(lambda _: [process.join() for process in remote.kept.ranks])
        parent.kill()


_names = itertools.count()


def sync(ep, leader, state, into, **options):
    """Each rank publishes its state, and then updates its `into` as a worker would."""
    rank, name = torch.distributed.get_rank(), f"weights {next(_names)}"
    with (
        tx.Publisher(ep, name=name, rank=rank, world_size=RANKS, leader=leader, **options) as one,
        tx.Subscriber(ep, leader, into, name=name, staged=rank != 3) as subscriber,
    ):
        try:
            one.publish(state, 1)
            subscriber.update(1)
        finally:
            torch.distributed.barrier()


def wholes():
    """Shapes that divide evenly, unevenly, and so that some shards are empty."""
    shapes = [(8, 12), (13, 7), (5, 9, 2), (2, 1), (1, 3), (0, 4)]
    return in_torch(weights(1, {str(shape): shape for shape in shapes}))


def distribute(state, mesh, *dims):
    """Each of `dims` is an axis to shard, None to replicate, or an axis and its split factor."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    def placement(dim):
        if isinstance(dim, tuple):
            return _StridedShard(dim[0], split_factor=dim[1])
        return Replicate() if dim is None else Shard(dim)

    mesh, placements = remote.kept.meshes[mesh], list(map(placement, dims))
    return {
        name: distribute_tensor(one.clone(), mesh, placements, src_data_rank=None)
        for name, one in state.items()
    }


def zeros_like(state):
    return {name: torch.zeros(one.shape, dtype=one.dtype) for name, one in state.items()}


def local_tensors(state):
    return {name: one.to_local() for name, one in state.items()}


SHARDINGS = {
    "rows": ("line", 0),
    "columns": ("line", 1),
    "the last axis": ("line", -1),
    "replicas": ("line", None),
    "blocks": ("grid", 0, 1),
    "one axis twice": ("grid", 0, 0),
    "hybrid": ("grid", None, 0),
    "a permuted mesh": ("permuted", 1, 0),
    "strided": ("grid", (0, 2), 0),
    "strided alone": ("line", (0, 2)),
    "strided with replicas": ("grid", (1, 3), None),
    "a mesh of two ranks": ("two ranks", 0),
}
each_sharding = pytest.mark.parametrize("sharding", SHARDINGS.values(), ids=SHARDINGS)


@pytest.mark.slow
@each_sharding
def test_dtensors_are_published_as_their_wholes(group, sharding):
    def check(ep, leader):
        sync(ep, leader, distribute(wholes(), *sharding), into := zeros_like(wholes()))
        return equal(into, wholes())

    assert group(check) == [True] * RANKS


@pytest.mark.slow
@each_sharding
def test_dtensors_can_be_into(group, sharding):
    def check(ep, leader):
        into = distribute(zeros_like(wholes()), *sharding)
        sync(ep, leader, distribute(wholes(), "grid", 1, 0), into)
        return equal(local_tensors(into), local_tensors(distribute(wholes(), *sharding)))

    assert group(check) == [True] * RANKS


@pytest.mark.slow
def test_each_pipeline_stage_has_a_sub_mesh(group):
    def check(ep, leader):
        meshes = remote.kept.meshes
        meshes["stage"], stage = meshes["grid"]["tp"], meshes["grid"].get_local_rank("dp")
        state = distribute(dict(list(wholes().items())[stage::2]), "stage", 0)
        sync(ep, leader, state, into := zeros_like(wholes()))
        return equal(into, wholes())

    assert group(check) == [True] * RANKS


def parallel_model(seed, hidden, tensor_parallel, data_parallel):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    torch.manual_seed(seed)
    layers = torch.nn.Sequential(torch.nn.Linear(6, hidden), torch.nn.Linear(hidden, 3))
    if tensor_parallel:
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(layers, tensor_parallel, plan)
    return fully_shard(layers, mesh=data_parallel) if data_parallel else layers


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [8, 10, 7, 2])
@pytest.mark.parametrize("kind", ["fsdp", "hsdp", "fsdp with tp"])
def test_fsdp2_updates_tensor_parallel_workers(group, kind, hidden):
    def check(ep, leader):
        line, grid = (remote.kept.meshes[name] for name in ("line", "grid"))
        meshes = {"fsdp": (None, line), "hsdp": (None, grid)}.get(kind, (grid["tp"], grid["dp"]))
        state = parallel_model(1, hidden, *meshes).state_dict()
        into = parallel_model(2, hidden, line, None).bfloat16().state_dict()
        sync(ep, leader, state, into, dtype=torch.bfloat16)
        expected = {name: one.full_tensor().bfloat16() for name, one in state.items()}
        return equal({name: one.full_tensor() for name, one in into.items()}, expected)

    assert group(check) == [True] * RANKS


@pytest.mark.slow
def test_the_parameters_of_an_fsdp2_model_can_be_into_between_its_steps(group):
    def check(ep, leader):
        grid, inputs = remote.kept.meshes["grid"], torch.ones(2, 6)
        served = parallel_model(1, 10, grid["tp"], grid["dp"])
        into, plain = dict(served.named_parameters()), parallel_model(2, 10, None, None)
        served(inputs).sum().backward()
        sync(ep, leader, plain.state_dict(), into)
        outputs = served(inputs)
        return torch.allclose(outputs + 0, plain(inputs), atol=1e-5)

    assert group(check) == [True] * RANKS


@pytest.mark.slow
def test_a_dtensor_whose_collective_is_still_running_is_waited_for(group):
    def check(ep, leader):
        state = {
            name: one.redistribute(placements=[torch.distributed.tensor.Replicate()], async_op=True)
            for name, one in distribute(wholes(), "line", 0).items()
        }
        sync(ep, leader, state, into := zeros_like(wholes()))
        return equal(into, wholes())

    assert group(check) == [True] * RANKS


@pytest.mark.slow
def test_dtensors_that_say_no_box_are_refused_by_name(group):
    def refuse(ep, _):
        from torch.distributed.tensor import DTensor, Partial, Shard

        grid, line = (remote.kept.meshes[name] for name in ("grid", "line"))
        uneven = {"shape": (12, 2), "stride": (2, 1)}
        refused = {
            "has the placement Partial": DTensor.from_local(
                torch.ones(3), grid, [Shard(0), Partial()]
            ),
            r"has a local tensor of shape \(5, 2\)": DTensor.from_local(
                torch.ones(5, 2), line, [Shard(0)], **uneven
            ),
        }
        with tx.Publisher(ep, name="refused") as publisher:
            for text, tensor in refused.items():
                with pytest.raises(ValueError, match=rf'state\["w"\] {text}'):
                    publisher.publish({"w": tensor}, 1)
                with pytest.raises(ValueError, match=rf'into\["w"\] {text}'):
                    tx.Subscriber(ep, ep.address, {"w": tensor})
        return len(refused)

    assert group(refuse) == [2] * RANKS
