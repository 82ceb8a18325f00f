"""A wrong argument raises an error that names it, and changes nothing."""

import math

import numpy as np
import pytest

import tensorxfer as tx
from tests.support.processes import eventually
from tests.weights.jobs import differing, weights, zeros

ARRAY = np.zeros((2, 3))


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table)


@cases(
    ("arguments", "error", "text"),
    {
        "a list": (([1, 2], [2], [0]), TypeError, "takes a tensor, not a list"),
        "a Shard": ((tx.Shard(ARRAY, (2, 3), (0, 0)), (2, 3), (0, 0)), TypeError, "not a Shard"),
        "a float": ((ARRAY, (4.0, 3), (0, 0)), TypeError, r"shape is \(4.0, 3\)"),
        "None": ((ARRAY, (4, 3), None), TypeError, "offset is None"),
        "text": ((ARRAY, "43", (0, 0)), TypeError, "shape is '43'"),
        "too few axes": ((ARRAY, (4,), (0,)), ValueError, r"\(2, 3\) does not fit"),
        "too few offsets": ((ARRAY, (4, 3), 2), ValueError, r"at offset \(2,\)"),
        "past the end": ((ARRAY, (4, 3), (3, 0)), ValueError, r"\(3, 0\) in a whole of \(4, 3\)"),
        "negative": ((ARRAY, (4, 3), (-2, 0)), ValueError, "does not fit"),
    },
)
def test_a_wrong_shard(arguments, error, text):
    with pytest.raises(error, match=text):
        tx.Shard(*arguments)


def test_a_shard_takes_any_integers_and_cannot_be_changed():
    shard = tx.Shard(ARRAY, np.array([4, 3]), iter([np.int8(2), 0]))
    assert (shard.tensor is ARRAY, shard.shape, shard.offset) == (True, (4, 3), (2, 0))
    assert repr(shard) == "<Shard of shape (2, 3) at (2, 0) in (4, 3)>"
    assert tx.Shard(np.zeros(2), shape=5, offset=3).offset == (3,)
    with pytest.raises(AttributeError):
        shard.offset = (0, 0)


@cases(
    ("options", "error", "text"),
    {
        "rank text": ({"rank": "0"}, TypeError, "rank is an int, not a str"),
        "rank negative": ({"rank": -1}, ValueError, "rank is -1"),
        "rank too high": ({"rank": 2, "world_size": 2}, ValueError, "rank is 2, but world_size"),
        "world_size": ({"world_size": 0}, ValueError, "world_size is 0"),
        "no leader": ({"rank": 1, "world_size": 2}, ValueError, "needs leader="),
        "leader a number": ({"rank": 1, "world_size": 2, "leader": 0}, TypeError, "address"),
        "leader damaged": ({"rank": 1, "world_size": 2, "leader": "tx1://"}, ValueError, "address"),
        "name": ({"name": 3}, TypeError, "name is a str, not a int"),
        "name too long": ({"name": "n" * 10**5}, ValueError, "name"),
        "keep 0": ({"keep": 0}, ValueError, "keep is 0"),
        "keep a float": ({"keep": 2.0}, TypeError, "keep is an int"),
        "deltas": ({"deltas": "yes"}, ValueError, "deltas is 'yes'"),
        "dtype integer": ({"dtype": np.int8}, ValueError, "no floating dtype"),
        "dtype text": ({"dtype": "small"}, ValueError, "dtype is 'small'"),
        "dtype a number": ({"dtype": 16}, (TypeError, ValueError), "16"),
        "dtype by name": ({"dtype": {"up": "int8"}}, ValueError, "'int8'"),
        "device": ({"device": "tpu"}, ValueError, "device is 'tpu'"),
        "device absent": ({"device": "cuda:999"}, (tx.BackendUnavailable, ValueError), "cuda:999"),
    },
)
def test_a_wrong_publisher_leaves_the_endpoint_usable(job, options, error, text):
    ep = job.endpoint()
    with pytest.raises(error, match=text):
        tx.Publisher(ep, **options)
    job.publisher(ep).publish(weights(1), 1)


def test_the_first_argument_is_an_endpoint(job):
    address = job.endpoint().address
    for make in lambda: tx.Publisher(address), lambda: tx.Subscriber(address, address, zeros()):
        with pytest.raises(TypeError, match="ep is an Endpoint, not a Address"):
            make()


def test_a_dtype_that_does_not_exist(job):
    with pytest.raises(ValueError, match="float17"):
        job.trainer(dtype="float17").publish(weights(1), 1)


def test_ranks_have_to_agree_on_the_world_size(job):
    leader = job.trainer(2)
    rank = job.publisher(rank=1, world_size=3, leader=leader.ep.address)
    for version in 1, 2:
        with pytest.raises(ValueError, match="world_size is 3, but the leader has 2"):
            rank.publish(weights(1), version)
    job.publish(1)
    assert job.worker().update(1) == 1


def test_the_older_of_two_publishers_with_one_rank_is_refused(job):
    leader = job.trainer(2)
    job.publish(1)
    older = job.ranks[1]
    job.ranks[1] = job.publisher(rank=1, world_size=2, leader=leader.ep.address)
    job.publish(2)
    with pytest.raises(ValueError, match="taken the place of rank 1"):
        older.publish(weights(9), 2)
    assert eventually(lambda: older.ep.stats()["publications"] == 0)


def test_only_the_leader_knows_the_subscribers(job):
    job.trainer(2)
    with pytest.raises(ValueError, match="Only the leader"):
        job.ranks[1].subscribers()


NO_STATES = {
    "a list": ([ARRAY], TypeError, "maps names to tensors.* cannot be a list"),
    "an array": (ARRAY, TypeError, "cannot be a ndarray"),
    "a number as name": ({3: ARRAY}, TypeError, r"\[3\] has a name that is no str"),
    "nested": ({"model": {"w": ARRAY}}, TypeError, r'\["model"\] has a dict'),
    "None": ({"w": None}, TypeError, r'\["w"\] has a NoneType'),
    "a list of arrays": ({"w": [ARRAY]}, TypeError, r'\["w"\] has a list'),
    "objects": ({"w": np.array([None])}, TypeError, r'\["w"\] has the dtype object'),
    "masked": ({"w": np.ma.array(ARRAY)}, TypeError, r'\["w"\] has a MaskedArray'),
}


@cases(("state", "error", "text"), NO_STATES)
def test_a_wrong_state_publishes_nothing(job, state, error, text):
    publisher, worker = job.trainer(keep=1), job.worker()
    job.publish(1)
    with pytest.raises(error, match=f"^state.*{text}"):
        publisher.publish(state, 2)
    assert (worker.update(1), differing(worker.into, weights(1))) == (1, [])
    job.publish(2)
    assert worker.update(2) == 2


def test_a_shard_whose_tensor_no_longer_fits_is_refused(job):
    array = np.zeros((2, 6))
    shard = tx.Shard(array, (4, 6), (2, 0))
    array.resize((4, 3), refcheck=False)
    with pytest.raises(ValueError, match=r'state\["w"\].* does not fit'):
        job.trainer().publish({"w": shard}, 1)


@cases(
    ("version", "error", "text"),
    {
        "the same": (5, ValueError, "version is 5, but versions have to rise"),
        "lower": (4, ValueError, "has published 5"),
        "a float": (6.0, TypeError, "version is an int, not a float"),
        "None": (None, TypeError, "version is an int"),
    },
)
def test_a_wrong_version(job, version, error, text):
    publisher, worker = job.trainer(), job.worker()
    job.publish(5)
    with pytest.raises(error, match=text):
        publisher.publish(weights(6), version)
    assert (worker.update(5), differing(worker.into, weights(5))) == (5, [])


@pytest.mark.parametrize("timeout", [-1, math.nan, "1"])
def test_a_wrong_timeout(job, timeout):
    publisher, worker = job.trainer(), job.worker()
    for call in worker.update, worker.prefetch, lambda **given: publisher.publish({}, 1, **given):
        with pytest.raises((TypeError, ValueError), match="timeout"):
            call(timeout=timeout)
    job.publish(1)
    assert worker.update(1) == 1


@pytest.mark.parametrize("at_least", [1.5, "1"])
def test_a_wrong_at_least(job, at_least):
    job.trainer()
    with pytest.raises(TypeError, match="at_least"):
        job.worker().update(at_least)


READ_ONLY = np.frombuffer(bytes(8))
EXPANDED = np.lib.stride_tricks.as_strided(np.zeros(1), (4,), (0,))


@cases(
    ("into", "error", "text"),
    NO_STATES
    | {
        "read-only": ({"w": READ_ONLY}, ValueError, r'\["w"\] is read-only'),
        "a read-only Shard": ({"w": tx.Shard(READ_ONLY, 4, 0)}, ValueError, "is read-only"),
        "expanded": ({"w": EXPANDED}, ValueError, r'\["w"\] is expanded'),
        "a scalar": ({"w": np.float32(0)}, ValueError, r'\["w"\] .* cannot be written to'),
    },
)
def test_a_wrong_into(job, into, error, text):
    job.trainer()
    with pytest.raises(error, match=f"^into.*{text}"):
        job.worker(into)


@cases(
    ("options", "error", "text"),
    {
        "leader None": ({"leader": None}, TypeError, "leader is rank 0's address"),
        "leader damaged": ({"leader": "tx1://"}, ValueError, "address"),
        "name": ({"name": None}, TypeError, "name is a str"),
        "name too long": ({"name": "n" * 10**5}, ValueError, "name"),
    },
)
def test_a_wrong_subscriber(job, options, error, text):
    options = {"leader": job.trainer().ep.address, "into": zeros()} | options
    with pytest.raises(error, match=text):
        tx.Subscriber(job.endpoint(), **options)


def test_an_unstaged_subscriber_has_no_halves(job):
    job.trainer()
    job.publish(1)
    worker = job.worker(staged=False)
    worker.update(1)
    for name in "prefetch", "apply":
        with pytest.raises(ValueError, match=f"{name} needs a staging copy"):
            getattr(worker, name)()
    assert worker.version == 1


def test_apply_needs_a_prefetch(job):
    job.trainer()
    job.publish(1)
    with pytest.raises(ValueError, match="Call prefetch first"):
        job.worker().apply()


def test_a_snapshot_that_is_too_large_is_a_limit_and_the_last_version_stays(job):
    publisher, worker = job.trainer(keep=1), job.worker()
    job.publish(1)
    job.publish(2)
    with pytest.raises(tx.LimitExceeded, match="Could not allocate"):
        publisher.publish({"w": np.broadcast_to(np.float32(0), (2**58,))}, 3)
    assert (worker.update(2), differing(worker.into, weights(2))) == (2, [])
