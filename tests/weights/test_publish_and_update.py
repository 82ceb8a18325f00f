"""Weights get from any sharding to any other, in NumPy."""

import itertools
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorxfer as tx
from tensorxfer.weights import _subscriber
from tests.support import remote
from tests.support.processes import eventually
from tests.weights.jobs import (
    SIZE,
    be_patient,
    bits,
    differing,
    name_of,
    sharded,
    sources,
    stepped,
    weights,
    zeros,
)

pytestmark = pytest.mark.usefixtures("small_chunks")
staged_or_not = pytest.mark.parametrize("staged", [True, False], ids=["staged", "unstaged"])


def test_two_ranks_update_workers_in_other_processes(peer, route):
    """The workers shard another axis. They get a full version, a delta, and a full version."""
    shapes = {"embed": (1001, 300), "up": (300, 701), "norm": (300,), "scale": ()}
    ranks, workers = [peer(), peer()], [peer(), peer()]
    leader = ranks[0].address

    def state_of(version):
        state = weights(1 if version == 2 else version, shapes)
        state["embed"][::7, ::11] += version
        return state

    def start_rank(ep, rank):
        be_patient()
        options = {"rank": rank, "world_size": 2, "leader": leader, "deltas": True}
        remote.kept.publisher = tx.Publisher(ep, dtype=np.float16, **options)

    def start_worker(ep, rank):
        be_patient()
        remote.kept.into = sharded(zeros(weights(0, shapes, np.float16)), rank, 2, axis=1)
        remote.kept.subscriber = tx.Subscriber(ep, leader, remote.kept.into, staged=rank == 0)

    def publish(_, rank, version):
        remote.kept.publisher.publish(sharded(state_of(version), rank, 2), version)

    def update(_, rank, version):
        assert remote.kept.subscriber.update(at_least=version) == version
        cast = {name: one.astype(np.float16) for name, one in state_of(version).items()}
        assert not differing(remote.kept.into, sharded(cast, rank, 2, axis=1))
        return remote.kept.subscriber.history[-1]["delta"]

    for rank in range(2):
        ranks[rank].run(start_rank, rank)
        workers[rank].run(start_worker, rank)
    for version in 1, 2, 3:
        for rank, worker in enumerate(workers):
            worker.start(update, rank, version)
        for rank in 1, 0:
            ranks[rank].run(publish, rank, version)
        assert [worker.result() for worker in workers] == [version == 2] * 2
    assert all(worker.ep.stats()["bytes_received"][route.backend] for worker in workers)

    expected = {name_of(worker): 3 for worker in workers}
    assert eventually(
        lambda: ranks[0].run(lambda _: remote.kept.publisher.subscribers()) == expected
    )


def test_numpy_needs_no_other_library(spawn):
    def sync(_):
        assert "torch" not in sys.modules
        sys.modules.update(torch=None, cupy=None, jax=None, ml_dtypes=None)
        be_patient()
        first, into = weights(1), zeros(weights(0, dtype=np.float16))
        with (
            tx.Endpoint() as a,
            tx.Endpoint() as b,
            tx.Publisher(a, dtype="float16", deltas=True) as publisher,
            tx.Subscriber(b, a.address, into) as subscriber,
        ):
            for version, state in enumerate([first, stepped(first)]):
                publisher.publish(state, version)
                assert subscriber.update(version) == version
        return differing(into, {name: one.astype(np.float16) for name, one in state.items()})

    assert spawn(fresh=True).run(sync) == []


# Shardings


@staged_or_not
@pytest.mark.parametrize(("ranks", "workers"), [(1, 3), (3, 1), (2, 3)])
def test_any_number_of_ranks_updates_any_number_of_workers(job, ranks, workers, staged):
    job.trainer(ranks)
    subscribers = [
        job.worker(sharded(zeros(), rank, workers, axis=1), staged=staged)
        for rank in range(workers)
    ]
    for version in 1, 2:
        job.publish(version)
        for rank, worker in enumerate(subscribers):
            assert (worker.update(version), worker.version) == (version, version)
            assert not differing(worker.into, sharded(weights(version), rank, workers, axis=1))


@staged_or_not
def test_empty_shards_and_empty_tensors(job, staged):
    state = weights(1, {"two rows": (2, 5), "no rows": (0, 5), "no columns": (5, 0), "one": (1,)})
    job.trainer(4)
    job.publish(1, state)
    for rank in range(3):
        worker = job.worker(sharded(zeros(state), rank, 3), staged=staged)
        assert worker.update(1) == 1
        assert not differing(worker.into, sharded(state, rank, 3))


def test_a_rank_and_a_worker_may_have_no_tensors(job):
    leader = job.trainer(2)
    leader.publish({}, 1)
    job.ranks[1].publish(weights(1), 1)
    worker, idle = job.worker(), job.worker({})
    assert (worker.update(1), idle.update(1), idle.version) == (1, 1, 1)
    assert not differing(worker.into, weights(1))


def test_pipeline_stages_hold_different_names(job):
    job.trainer(2)
    state = weights(1)
    for publisher, names in zip(job.ranks, [["embed", "scale"], ["up", "norm"]], strict=True):
        publisher.publish({name: state[name] for name in names}, 1)
    everything, last_stage = job.worker(relay=False), job.worker(zeros({"up": state["up"]}))
    assert (everything.update(1), last_stage.update(1)) == (1, 1)
    assert not differing(everything.into, state)
    assert not differing(last_stage.into, {"up": state["up"]})
    assert sources(last_stage) == {name_of(job.ranks[1].ep): state["up"].nbytes}


@staged_or_not
@pytest.mark.parametrize("axis", [0, 1])
def test_a_fused_qkv_is_filled_through_views(job, axis, staged):
    state = weights(1, dict.fromkeys("qkv", (40, 64)))
    job.trainer(3)
    job.publish(1, state)
    halves = sharded(state, 1, 2, axis)
    expected = np.concatenate([shard.tensor for shard in halves.values()], axis)
    fused = np.zeros_like(expected)
    into = {
        name: tx.Shard(view, shard.shape, shard.offset)
        for (name, shard), view in zip(halves.items(), np.split(fused, 3, axis), strict=True)
    }
    assert job.worker(into, staged=staged).update(1) == 1
    assert np.array_equal(fused, expected)


@staged_or_not
def test_lists_of_shards_on_both_sides(job, staged):
    """The trainer's tensor is a fused QKV, of which a worker needs a part of each third."""
    whole = weights(1, {"qkv": (90, 50)})["qkv"]
    job.trainer(2)
    for rank, publisher in enumerate(job.ranks):
        rows = range(10 * rank, 90, 20)
        shards = tuple(tx.Shard(whole[row : row + 10], whole.shape, (row, 0)) for row in rows)
        publisher.publish({"qkv": shards}, 1)
    local = np.zeros((3, 15, 50), np.float32)
    into = {"qkv": [tx.Shard(local[n], whole.shape, (30 * n + 15, 0)) for n in range(3)]}
    worker = job.worker(into, staged=staged)
    assert worker.update(1) == 1
    assert np.array_equal(local, whole.reshape(3, 30, 50)[:, 15:])
    assert worker.history[-1]["bytes"] == local.nbytes


VIEWS = {
    "transposed": lambda shape: np.zeros(shape[::-1], np.float32).T,
    "reversed": lambda shape: np.flip(np.zeros(shape, np.float32)),
    "stepped": lambda shape: np.zeros((*shape, 3), np.float32)[..., 1],
    "unaligned": lambda shape: np.ndarray(shape, np.float32, bytearray(10**5), 1),
}


@staged_or_not
def test_tensors_may_have_any_strides(job, staged):
    state = weights(1, {f"{a} to {b}": (37, 41) for a, b in itertools.product(VIEWS, repeat=2)})
    given, into = (
        {name: VIEWS[name.split(" to ")[side]](one.shape) for name, one in state.items()}
        for side in range(2)
    )
    for name, view in given.items():
        view[...] = state[name]
    job.trainer(2)
    job.publish(1, given)
    assert job.worker(into, staged=staged).update(1) == 1
    assert not differing(into, state)


def test_read_only_broadcast_mapped_and_scalar_values_can_be_published(job, tmp_path):
    mapped = np.memmap(tmp_path / "weights", np.float32, "w+", shape=(7,))
    mapped[:] = range(7)
    state = {"ones": np.broadcast_to(np.float32(1), (5, 6)), "file": mapped, "step": np.int64(9)}
    job.trainer().publish(state, 1)
    worker = job.worker({name: np.zeros(one.shape, one.dtype) for name, one in state.items()})
    assert worker.update(1) == 1
    assert not differing(worker.into, state)


@staged_or_not
def test_every_fixed_size_dtype_arrives_bit_for_bit(job, staged):
    dtypes = ["i1", "u2", "f2", "f4", "i8", "c16", np.longdouble, ">f4", "S3", "U3", "M8[s]"]
    dtypes += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, [("a", "u1"), ("b", "f4")]]
    rng = np.random.default_rng(0)
    state = {"bool": rng.random((9, 7)) < 0.5}
    for dtype in map(np.dtype, dtypes):
        state[str(dtype)] = np.frombuffer(rng.bytes(63 * dtype.itemsize), dtype).reshape(9, 7)
    job.trainer(2)
    job.publish(1, state)
    worker = job.worker(sharded(zeros(state), 1, 2, axis=1), staged=staged)
    assert worker.update(1) == 1
    assert not differing(worker.into, sharded(state, 1, 2, axis=1))


def test_only_what_is_needed_crosses(job):
    job.trainer(2)
    job.publish(1)
    corner = np.zeros((10, 7), np.float32)
    worker = job.worker({"embed": tx.Shard(corner, (101, 48), (47, 5))})
    worker.update(1)
    assert np.array_equal(corner, weights(1)["embed"][47:57, 5:12])
    first, second = (name_of(rank.ep) for rank in job.ranks)
    assert sources(worker) == {first: corner[:3].nbytes, second: corner[3:].nbytes}
    assert sum(worker.ep.stats()["bytes_received"].values()) < SIZE / 10


def test_workers_are_spread_over_the_replicas(job):
    job.trainer(3)
    for publisher in job.ranks:
        publisher.publish(weights(1), 1)
    workers = [job.worker(relay=False) for _ in range(3)]
    assert [worker.update(1) for worker in workers] == [1, 1, 1]
    assert sorted(item for worker in workers for item in sources(worker).items()) == sorted(
        (name_of(rank.ep), SIZE) for rank in job.ranks
    )


# Ties


@staged_or_not
@pytest.mark.parametrize("tied_in_into", [True, False], ids=["into tied", "into apart"])
@pytest.mark.parametrize("tied_at_trainer", [True, False], ids=["state tied", "state apart"])
def test_tied_weights(job, tied_at_trainer, tied_in_into, staged):
    def pair(array, tied):
        return {"embed": array, "head": array[...] if tied else array.copy()}

    job.trainer(2, deltas=True)
    into = pair(zeros()["embed"], tied_in_into)
    worker = job.worker(into, staged=staged)
    for version, state in enumerate([weights(1), stepped(weights(1)), weights(2)]):
        job.publish(version, pair(state["embed"], tied_at_trainer))
        assert worker.update(version) == version
        assert not differing(into, pair(state["embed"], True))
    assert worker.history[0]["bytes"] == into["embed"].nbytes * (1 if tied_at_trainer else 2)


@staged_or_not
def test_weights_that_are_tied_only_in_into_have_to_be_equal(job, staged):
    job.trainer(2)
    into = zeros()
    into["head"] = into["embed"]
    worker = job.worker(into, staged=staged)
    for version in 1, 2, 3:
        state = weights(version)
        state["head"] = state["embed"].copy()
        state["head"][-1, -1] += version == 2
        job.publish(version, state)
        if version != 2:
            assert worker.update(version) == version
            assert not differing(into, state)
            continue
        before = bits(into)
        for _ in range(2):
            with pytest.raises(tx.Mismatch, match="are the same memory") as caught:
                worker.update(version)
            assert all(f'into["{name}"]' in str(caught.value) for name in ("embed", "head"))
            assert (worker.version, bits(into)) == (1, before)


def test_views_that_start_at_one_address_are_not_tied(job):
    square = weights(1, {"w": (8, 8)})["w"]
    state = {"w": square, "t": square.T, "top": square[:4], "bits": square.view(np.int32)}
    job.trainer().publish(state, 1)
    worker = job.worker({name: np.zeros(one.shape, one.dtype) for name, one in state.items()})
    assert worker.update(1) == 1
    assert not differing(worker.into, state)


# Casts


@pytest.mark.parametrize(
    "dtype",
    [ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), "bfloat16", "bf16", "torch.bfloat16"],
)
def test_dtype_casts_only_floating_tensors(job, dtype):
    others = {"ids": np.arange(5), "mask": np.arange(5) > 2, "phase": np.arange(5) * 1j}
    floats = weights(1) | {"wide": np.array([1e300, -0.0, np.nan]), "half": np.ones(3, np.float16)}
    with np.errstate(over="ignore"):
        expected = others | {name: one.astype(ml_dtypes.bfloat16) for name, one in floats.items()}
    job.trainer(2, dtype=dtype)
    job.publish(1, others | floats)
    worker = job.worker(zeros(expected))
    assert worker.update(1) == 1
    assert not differing(worker.into, expected)


def test_dtype_casts_by_name_even_where_names_are_tied(job):
    state = weights(1) | {"ids": np.arange(5)}
    state["head"] = state["embed"]
    casts = {"embed": np.float16, "head": "float64", "up": None, "ids": "half", "absent": "bf16"}
    job.trainer(dtype=casts).publish(state, 1)
    expected = state | {name: state[name].astype(casts[name]) for name in ("embed", "head")}
    worker = job.worker(zeros(expected))
    assert worker.update(1) == 1
    assert not differing(worker.into, expected)


# Layouts that change, or do not fit


@staged_or_not
def test_the_plan_is_made_again_only_when_a_layout_changes(job, monkeypatch, staged):
    plans, make_plan = [], _subscriber.make_plan
    monkeypatch.setattr(
        _subscriber, "make_plan", lambda *given: plans.append(1) or make_plan(*given)
    )
    job.trainer(2, deltas=True)
    worker, state, counts = job.worker(staged=staged), weights(1), []
    steps = [(0, {}), (0, {}), (1, {}), (1, {}), (1, {"new": np.ones(3)}), (0, {}), (0, {})]
    for version, (axis, extra) in enumerate(steps):
        state = stepped(state, version)
        job.publish(version, extra | state, axis)
        assert worker.update(version) == version
        assert not differing(worker.into, state)
        counts.append(len(plans))
    assert counts == [1, 1, 2, 2, 3, 4, 4]


def without(state, *names):
    return {name: one for name, one in state.items() if name not in names}


MISMATCHES = {
    "a missing name": (lambda state: without(state, "up"), "is not among the trainer's tensors"),
    "a prefix": (
        lambda state: without(state, "up") | {"module.up": state["up"]},
        'The trainer has "module.up"',
    ),
    "a shape": (
        lambda state: state | {"up": state["up"].T},
        r"is float32\[64, 130\] as a whole, but trainer rank 0 has float32\[130, 64\]",
    ),
    "a dtype": (
        lambda state: state | {"up": state["up"].view(np.int32)},
        r"is float32\[64, 130\] as a whole, but trainer rank 0 has int32\[64, 130\]",
    ),
    "a hole": (
        lambda state: state | {"up": tx.Shard(state["up"][:60], (64, 130), (0, 0))},
        r"needs \[60:64, 0:130\] of the whole",
    ),
}


@staged_or_not
@pytest.mark.parametrize(("spoil", "problem"), MISMATCHES.values(), ids=MISMATCHES)
def test_a_mismatch_names_the_tensor_and_writes_nothing(job, spoil, problem, staged):
    publisher = job.trainer()
    worker = job.worker(staged=staged)
    publisher.publish(weights(1), 1)
    worker.update(1)
    publisher.publish(spoil(weights(2)), 2)
    for _ in range(2):
        with pytest.raises(tx.Mismatch, match=rf'^into\["up"\].* {problem}.*Nothing was written'):
            worker.update(2)
        assert (worker.version, differing(worker.into, weights(1))) == (1, [])
    publisher.publish(weights(3), 3)
    assert (worker.update(3), differing(worker.into, weights(3))) == (3, [])


def test_a_mismatch_names_the_rank_that_differs(job):
    leader = job.trainer(2)
    leader.publish(sharded(weights(1), 0, 2), 1)
    job.ranks[1].publish(sharded(weights(1, dtype=np.float64), 1, 2), 1)
    with pytest.raises(tx.Mismatch, match="but trainer rank 1 has float64"):
        job.worker().update(1)


def test_shards_of_into_have_to_agree_on_their_whole(job):
    job.trainer().publish({"w": np.ones(8)}, 1)
    into = {"w": [tx.Shard(np.zeros(2), [8], [0]), tx.Shard(np.zeros(2), [9], [4])]}
    with pytest.raises(ValueError, match=r'into\["w"\].* another of its shards'):
        job.worker(into).update(1)
