"""The registration cache at work, between real processes.

Without an RDMA device a stale registration would still give the right bytes, so these tests
check the counters too.
"""

import ctypes
import mmap
import os
import signal
import traceback
import weakref
from unittest import mock

import numpy as np
import pytest

import tensorxfer as tx
from tests.conftest import BACKENDS
from tests.support import remote
from tests.support.messaging import await_stats
from tests.support.processes import eventually
from tests.support.registration import (
    HOOKABLE,
    UNHOOKABLE,
    address_of,
    cache_counts,
    head_of_kept,
    in_either_library,
    in_mapping,
    in_numpy,
    in_torch,
    keep,
    kept,
    number_in,
    send_value,
)
from tests.support.tensors import HUGE, LARGE, KiB, number_of, numbered
from tests.support.values import allocated

MAP_FIXED = 0x10


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def pair(spawn, backend):
    """Gives a sender and a receiver. Takes the limit of the sender's cache."""

    def pair(cache_bytes="", **options):
        a, b = spawn(), spawn()
        a.run(lambda _: os.environ.update(TENSORXFER_CACHE_BYTES=str(cache_bytes)))
        try:
            return [process.open(backend, timeout=30, **options) for process in (a, b)]
        finally:
            a.run(lambda _: os.environ.pop("TENSORXFER_CACHE_BYTES"))

    return pair


@in_either_library
def test_ten_thousand_views_of_a_storage_cost_one_registration(pair, make):
    a, b = pair(inline_bytes=0)
    count, size = 10_000, 10_000 * 80
    keep(a, lambda: make(1, size))
    with cache_counts(a) as counts:
        rows = send_value(a, b, lambda: list(kept().reshape(count, -1)), np.concatenate)
    assert number_of(rows) == 1
    assert counts == {"misses": 1, "hits": count - 1}
    assert a.ep.stats()["registered_bytes"] == size


@in_either_library
def test_sending_the_same_tensors_again_costs_no_registration(pair, make):
    a, b = pair()
    keep(a, lambda: [make(number) for number in range(3)])
    for expected in [{"misses": 3}, {"hits": 3}, {"hits": 3}]:
        with cache_counts(a) as counts:
            assert send_value(a, b, check=lambda tensors: list(map(number_in, tensors))) == [
                0,
                1,
                2,
            ]
        assert counts == expected


@in_either_library
def test_filling_the_same_tensor_again_costs_no_registration(pair, make):
    a, b = pair()
    keep(b, lambda: make(0))
    for number, expected in enumerate([{"misses": 1}, {"hits": 1}, {"hits": 1}], 1):
        ticket = a.run(lambda ep, number: ep.publish(make(number)), number)
        with cache_counts(b) as counts:
            assert b.run(lambda ep, t: number_in(ep.fetch(t, into=kept())), ticket) == number
        assert counts == expected


@in_either_library
def test_receiving_into_new_tensors_costs_no_registration_in_steady_state(pair, make):
    a, b = pair()
    keep(a, lambda: make(1))

    def is_steady():
        with cache_counts(b) as counts:
            assert [send_value(a, b) for _ in range(20)] == [1] * 20
        return counts == {"hits": 20}

    assert eventually(is_steady)  # the pool gives its blocks up if the machine stalls


@pytest.mark.parametrize("make", HOOKABLE + UNHOOKABLE)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["head first", "tail first"])
def test_overlapping_publications_are_released_in_either_order(pair, make, order):
    a, b = pair()
    third = LARGE // 8 // 3
    parts = [slice(0, 2 * third), slice(third, None)]
    keep(a, lambda: make(1))
    tickets = a.run(lambda ep: [ep.publish(kept()[part]) for part in parts])

    def fetch_together(ep, indices):
        for index, transfer in [(index, ep.ifetch(tickets[index])) for index in indices]:
            assert np.array_equal(transfer.wait(), numbered(1, LARGE)[parts[index]])

    with cache_counts(a) as counts:
        for released, index in enumerate(order):
            b.run(fetch_together, order[released:])
            a.ep.release(tickets[index])
            with pytest.raises(tx.TicketExpired):
                b.ep.fetch(tickets[index])
    if make in HOOKABLE:
        assert counts == {"misses": 1, "hits": 2}
    await_stats(a, registered_bytes=LARGE if make in HOOKABLE else 0)


def test_a_range_that_overlaps_a_registered_one_is_staged(pair):
    a, b = pair()
    third = LARGE // 8 // 3

    def windows():
        memory = memoryview(numbered(1, LARGE))
        return np.asarray(memory[: 2 * third]), np.asarray(memory[third:])

    def check(received):
        head, tail = received
        return number_of(head), number_of(np.concatenate([head[:third], tail]))

    with cache_counts(a) as counts:
        assert send_value(a, b, windows, check) == (1, 1)
    assert counts == {"misses": 1, "overlap": 2 * third * 8}


@pytest.mark.parametrize("make", HOOKABLE + UNHOOKABLE)
def test_memory_at_a_reused_address_is_registered_afresh(pair, make):
    a, b = pair()
    addresses = []

    def reuses_an_address():
        number = len(addresses)
        keep(a, lambda: None)
        keep(a, lambda: make(number))
        addresses.append(a.run(lambda _: address_of(kept())))
        with cache_counts(a) as counts:
            assert send_value(a, b) == number
        assert counts == {"misses": 1}
        return len(addresses) - len(set(addresses)) >= 3

    assert eventually(reuses_an_address)


def test_a_mapping_that_is_replaced_under_its_array_is_registered_afresh(pair):
    a, b = pair()
    keep(a, lambda: in_mapping(1))
    assert send_value(a, b) == 1

    def remap(_):
        address, size = ctypes.c_void_p(address_of(kept())), ctypes.c_size_t(LARGE)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        ctypes.CDLL(None).mmap(address, size, protection, flags, -1, ctypes.c_long(0))
        assert not kept().any()
        kept()[:] = numbered(2, LARGE)

    assert a.ep.stats()["registered_bytes"] == 0
    a.run(remap)
    with cache_counts(a) as counts:
        assert send_value(a, b) == 2
    assert counts == {"misses": 1}


def empty_and_refill():
    """As FSDP does with its parameters."""
    kept().untyped_storage().resize_(0)
    kept().untyped_storage().resize_(LARGE)
    kept().copy_(in_torch(1))


MOVES = {
    "resize_": (in_torch, lambda: kept().resize_(2 * LARGE // 8)),
    "storage.resize_(0)": (in_torch, empty_and_refill),
    "share_memory_": (in_torch, lambda: kept().share_memory_()),
    "set_": (in_torch, lambda: kept().set_(kept().clone())),
    "ndarray.resize up": (in_numpy, lambda: kept().resize(2 * LARGE // 8)),
    "ndarray.resize down": (in_numpy, lambda: kept().resize(LARGE // 8 // 2)),
}


@pytest.mark.parametrize(("make", "move"), MOVES.values(), ids=MOVES)
def test_a_cached_tensor_can_move_and_is_registered_afresh(pair, make, move):
    a, b = pair()
    keep(a, lambda: make(1))
    assert send_value(a, b) == 1
    assert a.ep.stats()["registered_bytes"] == LARGE

    def move_and_overwrite(_):
        move()
        assert number_in(head_of_kept()) == 1
        kept()[:] = make(2, kept().nbytes)

    a.run(move_and_overwrite)
    await_stats(a, registered_bytes=0)
    with cache_counts(a) as counts:
        assert send_value(a, b) == 2
    assert counts == {"misses": 1}


@in_either_library
def test_the_cache_keeps_no_memory_alive(pair, make):
    a, b = pair()
    keep(a, lambda: make(1, HUGE))
    assert send_value(a, b, head_of_kept) == 1
    assert a.ep.stats()["registered_bytes"] == HUGE

    def free(_):
        before, tensor = allocated(), weakref.ref(kept())
        del remote.kept.tensor
        assert tensor() is None
        assert eventually(lambda: allocated() < before - HUGE // 2)

    a.run(free)
    await_stats(a, registered_bytes=0)


def test_the_least_recently_used_are_evicted_at_the_limit(pair):
    a, b = pair(cache_bytes=3 * LARGE)
    keep(a, lambda: [in_torch(number) for number in range(4)])
    hit, miss, eviction = {"hits": 1}, {"misses": 1}, {"misses": 1, "evictions": 1}
    sends = [(0, miss), (1, miss), (2, miss), (0, hit), (3, eviction)]
    sends += [(0, hit), (2, hit), (1, eviction), (0, hit), (3, eviction)]
    for number, expected in sends:
        with cache_counts(a) as counts:
            assert send_value(a, b, lambda number=number: kept()[number]) == number
        assert counts == expected
    assert a.ep.stats()["registered_bytes"] == 3 * LARGE


@in_either_library
def test_a_storage_over_the_limit_is_staged_and_evicts_nothing(pair, make):
    a, b = pair(cache_bytes=LARGE)
    keep(a, lambda: make(1))
    assert send_value(a, b) == 1
    with cache_counts(a) as counts:
        assert send_value(a, b, lambda: make(2, LARGE + 8)) == 2
        assert send_value(a, b, lambda: make(3, 2 * LARGE)[: 16 * KiB]) == 3
        assert send_value(a, b) == 1
    assert counts == {"over_limit": LARGE + 8 + 128 * KiB, "hits": 1}


def test_each_endpoint_counts_only_its_own(pair, backend):
    def counters(ep):
        stats = ep.stats()
        names = "cache_hits", "cache_misses", "cache_evictions", "registered_bytes"
        counts = {name: stats[name] for name in names} | stats["staged_bytes"]
        return {name: count for name, count in counts.items() if count}

    def use_three(first):
        def serve(ep, tensor):
            ep.send(tensor, b.address)
            ep.recv()

        with mock.patch.dict(os.environ, TENSORXFER_CACHE_BYTES=str(LARGE)):
            second, unused = tx.Endpoint(backend), tx.Endpoint("tcp")
        with second, unused:
            shared, other = in_numpy(1), in_numpy(2)
            for ep, tensor in (first, shared), (first, shared), (second, shared):
                serve(ep, tensor)
            assert counters(first) == {
                "cache_misses": 1,
                "cache_hits": 1,
                "registered_bytes": LARGE,
            }
            assert counters(second) == {"cache_misses": 1, "registered_bytes": LARGE}
            serve(second, other)
            serve(second, other[::2])
            assert counters(first) == {"cache_misses": 1, "cache_hits": 1, "cache_evictions": 1}
            assert counters(second) == {
                "cache_misses": 2,
                "cache_evictions": 1,
                "registered_bytes": LARGE,
                "strided": LARGE // 2,
            }
            assert (counters(unused), unused.stats()["arena_bytes"]) == ({}, 0)
        assert second.stats()["arena_bytes"] == 0 < first.stats()["arena_bytes"]

    def answer(ep):
        for _ in range(5):
            receive = ep.irecv()
            receive.wait()
            ep.send(None, receive.peer)

    a, b = pair(cache_bytes=LARGE)
    b.start(answer)
    a.run(use_three)
    b.result()


def test_nothing_is_registered_after_close(pair):
    a, b = pair()
    keep(a, lambda: [make(1) for make in HOOKABLE + UNHOOKABLE])
    ticket = a.run(lambda ep: ep.publish(kept()))
    b.run(lambda ep: setattr(remote.kept, "tensor", ep.fetch(ticket)))
    for process in (a, b):
        stats = process.ep.stats()
        assert min(stats["registered_bytes"], stats["arena_bytes"]) > 0
        process.ep.close()
        stats = process.ep.stats()
        assert stats["registered_bytes"] == stats["arena_bytes"] == 0
        assert process.run(lambda _: set(map(number_in, kept()))) == {1}


@in_either_library
def test_a_forked_child_frees_cached_tensors_and_exits(pair, make):
    a, b = pair()
    keep(a, lambda: make(1, HUGE))
    assert send_value(a, b, head_of_kept) == 1

    def fork(_):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            signal.alarm(60)
            before = allocated()
            del remote.kept.tensor
            assert allocated() < before - HUGE // 2
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        return ctypes.pythonapi.Py_Exit(0)  # unlike os._exit, it runs every destructor

    assert a.run(fork) == 0
    with cache_counts(a) as counts:
        assert send_value(a, b, head_of_kept) == 1
    assert counts == {"hits": 1}
