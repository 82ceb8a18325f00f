"""What verl's checkpoint engine does with the weights. test_verl.py runs it in verl itself."""

import itertools
import os
import random
import signal
from pathlib import Path

import pytest
import torch

import tensorxfer as tx
from tests.support import remote
from tests.support.chains import BUCKET, link, number_and_size, numbered, receive, send
from tests.support.processes import resident_bytes
from tests.support.tensors import MiB
from tests.support.values import assert_same, counting

SIZES = [BUCKET // 3] * 20


@pytest.fixture
def ranks(peer):
    """A trainer, a relay and the last rank."""
    ranks = [peer(recv_budget=0) for _ in range(3)]
    link(*ranks)
    return ranks


def sync(trainer, *rollouts, sizes=SIZES, first=0):
    for rollout in rollouts:
        rollout.start(lambda _: receive(number_and_size))
    trainer.run(lambda _: send(numbered(sizes, first)))
    for rollout in rollouts:
        assert rollout.result() == list(enumerate(sizes, first))


def is_clean(process):
    return process.run(lambda _: remote.kept.chain.is_clean)


def unusual_weights():
    dtypes = [torch.uint8, torch.float64, torch.bool, torch.bfloat16, torch.float8_e4m3fn]
    weights = {f"odd {dtype}": counting(7).to(dtype) for dtype in [*dtypes, torch.complex128]}
    return weights | {
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(3.5),
        "parameter": torch.nn.Parameter(counting(5).float()),
        "expanded": counting(3).expand(4, 3),
        "conjugated": counting(9).to(torch.complex64).mul(1j).conj(),
        "a whole bucket": counting(BUCKET // 4).float(),
        "transposed": counting(6 * BUCKET).float().view(-1, 3).T,
        "empty, and last": torch.empty(0, dtype=torch.int64),
    }


def test_tensors_of_any_dtype_size_and_layout_arrive_aligned(ranks):
    def copy(name, tensor):
        assert tensor.data_ptr() % 64 == 0
        assert tensor._base is not None  # verl's adapter for SGLang copies only views
        return name, tensor.clone()

    def check(_):
        expected = {name: one.detach().resolve_conj() for name, one in unusual_weights().items()}
        assert_same(dict(receive(copy)), expected)

    for rollout in ranks[1:]:
        rollout.start(check)
    ranks[0].run(lambda _: send(unusual_weights().items()))
    for rollout in ranks[1:]:
        rollout.result()


def test_each_sync_may_have_other_sizes_and_another_order_of_ranks(ranks):
    rng = random.Random(0)
    for first in range(8):
        sizes = rng.choices([1, 255, BUCKET // 2, BUCKET, BUCKET + 1, 5 * BUCKET + 3], k=12)
        order = [ranks[0], *rng.sample(ranks[1:], rng.choice([1, 2]))]
        link(*order)
        sync(*order, sizes=sizes, first=first)
        assert all(map(is_clean, order))


def test_there_may_be_no_weights(ranks):
    for rollout in ranks[1:]:
        rollout.start(lambda _: receive(number_and_size))
    ranks[0].run(lambda _: send([]))
    assert [rollout.result() for rollout in ranks[1:]] == [[], []]


def test_a_trainer_rank_with_no_successor_takes_all_of_the_weights(peer):
    def drain(_):
        send(weights := numbered(SIZES))
        assert not list(weights)

    link(trainer := peer())
    trainer.run(drain)


def test_each_rank_sends_the_weights_once(ranks):
    sync(*ranks)
    sent = [sum(rank.ep.stats()["bytes_sent"].values()) / sum(SIZES) for rank in ranks]
    assert sent == pytest.approx([1, 1, 0], abs=0.01)


def test_a_consumer_that_changes_its_tensors_does_not_change_its_successor_s(ranks):
    trainer, relay, last = ranks
    relay.start(lambda _: len(receive(lambda _, tensor: tensor.fill_(255).nbytes)))
    sync(trainer, last)
    assert relay.result() == len(SIZES)


@pytest.mark.parametrize("largest", [2 * MiB, 80 * MiB], ids=["buckets", "a large tensor"])
def test_memory_stays_within_two_buckets_or_the_largest_tensor(ranks, route, largest):
    bucket, sizes = 16 * MiB, [largest, *[2 * MiB] * 120, largest]

    def growth(run):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_bytes()
        run()
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 - before

    sync(*ranks, sizes=[8 * MiB])  # connects, and starts the threads
    link(*ranks, bucket=bucket)
    for rollout in ranks[1:]:
        rollout.start(lambda _: growth(lambda: receive(number_and_size)))
    of_trainer = ranks[0].run(lambda _: growth(lambda: send(numbered(sizes)))) - largest
    assert of_trainer < 2 * bucket + 16 * MiB
    mapped = 2 * bucket if route.link == "shm" else 0  # the predecessor's buckets count as resident
    for rollout in ranks[1:]:
        assert rollout.result() - mapped < max(2 * bucket, largest) + 16 * MiB


def failing_at(number, fail):
    return lambda name, tensor: fail() if name == str(number) else number_and_size(name, tensor)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory():
    raise MemoryError


def send_and_check_drained(_):
    weights = numbered(SIZES)
    try:
        send(weights)
    finally:
        assert not list(weights)


@pytest.mark.parametrize("fail", [die, run_out_of_memory])
def test_if_a_relay_fails_those_before_it_finish_and_those_after_it_raise(peer, fail):
    trainer, first, failing, last = ranks = [peer(recv_budget=0) for _ in range(4)]
    link(*ranks)
    first.start(lambda _: receive(number_and_size))
    failing.start(lambda _: receive(failing_at(4, fail)))
    last.start(lambda _: receive(number_and_size))
    trainer.run(send_and_check_drained)
    assert first.result() == list(enumerate(SIZES))
    with pytest.raises(AssertionError if fail is die else MemoryError):
        failing.result()
    with pytest.raises(tx.PeerLost):
        last.result()
    assert [is_clean(one) for one in (trainer, first, last)] == [True, False, False]


def test_the_trainer_takes_all_of_the_weights_if_its_successor_has_gone(ranks):
    ranks[1].close()
    ranks[0].run(send_and_check_drained)
    assert not is_clean(ranks[0])


def test_the_trainer_takes_all_of_the_weights_and_raises_if_its_successor_is_silent(peer):
    link(trainer := peer(timeout=0.2), peer(recv_budget=0))
    with pytest.raises(tx.TransferTimeout):
        trainer.run(send_and_check_drained)


def test_the_trainer_takes_all_of_the_weights_and_raises_if_it_cannot_pack_one(ranks):
    def send_after_a_meta_tensor(_):
        weights = numbered(SIZES)
        with pytest.raises(NotImplementedError, match="meta"):
            send(itertools.chain([("unloaded", torch.empty(3, device="meta"))], weights))
        assert not list(weights)

    ranks[0].run(send_after_a_meta_tensor)


@pytest.mark.parametrize("count", [0, 10])
def test_if_the_trainer_s_generator_fails_every_rank_raises(ranks, count):
    def weights():
        yield from itertools.islice(numbered(SIZES), count)
        raise MemoryError

    for rollout in ranks[1:]:
        rollout.start(lambda _: receive(number_and_size))
    with pytest.raises(MemoryError):
        ranks[0].run(lambda _: send(weights()))
    for rollout in ranks[1:]:
        with pytest.raises(tx.PeerLost):
            rollout.result()
