"""Device memory stays flat and comes back, handles and registrations are reused, pins respected."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.gpu import REAL
from tests.gpu.conftest import on_routes, on_stand_in
from tests.gpu.delivery import deliver
from tests.support import cuda, gpu, remote, tensors
from tests.support.gpu import CUPY, NUMPY, marked, number_of, numbered
from tests.support.messaging import await_stats
from tests.support.processes import eventually
from tests.support.tensors import HUGE, LARGE, SMALL, KiB, MiB

# A real GPU's memory is measured as a whole, so this must be far larger than a process's context.
MEASURABLE = 2**32 if REAL else HUGE
PINNABLE = 9 * MiB


def in_use(process):
    return process.run(lambda _: gpu.in_use())


def calls(*processes):
    first, *others = [process.run(lambda _: cuda.calls()) for process in processes]
    return sum(others, first)


def stream_fresh_tensors(a, b, count, size, *, at_once=1, between=lambda: None):
    batches = [range(first, first + at_once) for first in range(0, count, at_once)]

    def send(ep):
        for batch in batches:
            ep.recv()  # so that nothing is pulled early
            for transfer in [ep.isend(numbered(number, size), b.address) for number in batch]:
                transfer.wait()
            between()

    def receive(ep):
        for batch in batches:
            transfers = [ep.irecv() for _ in batch]
            ep.send("ready", a.address)
            assert [number_of(transfer.wait()) for transfer in transfers] == list(batch)

    a.start(send)
    b.run(receive)
    a.result()


@pytest.mark.slow
@pytest.mark.whole_gpu
@on_routes("auto")
def test_a_thousand_sends_of_fresh_tensors_leave_memory_flat(a, b):
    stream_fresh_tensors(a, b, 20, 64 * KiB, at_once=10)
    before = in_use(a), in_use(b)
    stream_fresh_tensors(a, b, 1000, 64 * KiB, at_once=10)
    assert in_use(a) - before[0] < 1000 * 64 * KiB / 2
    assert in_use(b) - before[1] < 1000 * 64 * KiB / 2


@on_routes("auto", "nccl", "ucx")
def test_empty_cache_between_sends(a, b):
    """The next allocation may well have the same address, and must not pass for the old one."""
    stream_fresh_tensors(a, b, 8, LARGE, between=gpu.empty_cache)


@pytest.mark.whole_gpu
@on_routes("auto")
@pytest.mark.parametrize("ending", ["empty_cache", "death"])
def test_the_mapped_memory_of_a_peer_is_freed(peer, ending):
    def measurable():
        import cupy

        return cupy.empty(MEASURABLE, "uint8")

    def has_come_back():
        if ending == "empty_cache":
            a.run(lambda _: gpu.empty_cache())  # repeated, as the send may still hold it
        return in_use(b) < before + MEASURABLE * 3 // 4

    a, b = peer(fresh=True), peer()
    deliver(a, b, lambda: numbered(0, LARGE))
    target = b.keep(lambda _: measurable())
    before = in_use(b)
    deliver(a, b, measurable, lambda _: None, into=lambda: target)
    if ending == "death":
        a.kill()
    assert eventually(has_come_back)


@on_stand_in
@on_routes("auto")
def test_an_opened_handle_is_kept(a, b):
    before = calls(a, b)
    stream_fresh_tensors(a, b, 20, LARGE)
    assert 0 < (calls(a, b) - before)["cuIpcOpenMemHandle_v2"] < 10


@on_stand_in
@on_routes("auto")
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_warm_message_takes_at_most_20_driver_calls(a, b, size):
    """It counts the calls of both sides together, apart from polls."""

    def calls_for_a_message():
        before = calls(a, b)
        receive = b.keep(lambda ep: ep.irecv(into=target))
        a.run(lambda ep: ep.send(source, b.address))
        assert b.run(lambda _: receive.wait() is target and receive.routes) == {"cuda_ipc": size}
        made = calls(a, b) - before
        del made["cuEventQuery"]
        return made

    source, target = a.keep(lambda _: numbered(1, size)), b.keep(lambda _: marked(size))
    made = sorted((calls_for_a_message() for _ in range(9)), key=lambda one: one.total())
    assert made[4].total() <= 20, made[4]  # the median, since the cache's sweep makes calls too


@on_stand_in
@on_routes("auto")
def test_a_stale_mapping_that_cannot_be_closed_yet_holds_up_no_other_transfer(peer):
    """Closing the mapping waits for the device. Until then the next handle cannot be opened."""

    def publish(ep, number):
        remote.kept.source = numbered(number, LARGE)
        return ep.publish(remote.kept.source)

    def free(ep):
        def is_freed():
            gpu.empty_cache()
            return gpu.in_use() < before

        before = gpu.in_use()
        ep.release(first)
        del remote.kept.source
        assert eventually(is_freed)

    def start_endless_kernel(_):
        remote.kept.targets, remote.kept.hold = [marked(LARGE), marked(LARGE)], ExitStack()
        remote.kept.hold.enter_context(cuda.holding("a delay"))
        with gpu.side_stream() as stream:
            cuda.delay(stream, 0)

    def fetch_both(ep):
        targets, opened = remote.kept.targets, cuda.calls()["cuIpcOpenMemHandle_v2"]
        with remote.kept.hold:
            refused = ep.ifetch(second, into=targets[0])
            assert eventually(lambda: cuda.calls()["cuIpcOpenMemHandle_v2"] > opened + 1)
            ep.fetch(other, into=targets[1])
            assert not refused.done()
        refused.wait()
        return list(map(number_of, targets)), refused.routes

    a, b, c = peer(fresh=True), peer(fresh=True), peer()
    deliver(a, b, lambda: numbered(0))
    first, other = a.run(publish, 1), c.run(publish, 3)
    b.run(lambda ep: number_of(ep.fetch(first)))
    b.run(start_endless_kernel)
    a.run(free)
    second = a.run(publish, 2)
    assert b.run(fetch_both) == ([2, 3], {"cuda_ipc": LARGE})


@on_stand_in
@on_routes("auto", "nccl", "shm")
def test_a_thousand_small_tensors_take_a_handful_of_launches(a, b):
    sources = a.keep(lambda _: [numbered(n, SMALL + n % 8 * SMALL) for n in range(1000)])
    before = calls(a, b)
    got = b.keep(lambda ep: ep.irecv())
    a.ep.send(sources, b.address)
    b.run(lambda _: got.wait() and None)
    made = calls(a, b) - before
    assert b.run(lambda _: [number_of(tensor) for tensor in got.wait()]) == list(range(1000))
    moves = {name: n for name, n in made.items() if name.startswith(("cuMemcpy", "cuLaunch"))}
    assert 0 < sum(moves.values()) <= 12, moves


@on_stand_in
@on_routes("auto", "tcp")
def test_an_unmatched_offer_is_pulled_into_host_memory(a, b):
    before = in_use(b)
    a.run(lambda ep: ep.send(numbered(1, HUGE), b.address))
    await_stats(b, pulled_early_bytes=HUGE)
    assert in_use(b) < before + HUGE
    assert b.run(lambda ep: gpu.describe(ep.recv())) == (CUPY, 1)


@on_routes("ucx", "nixl")
def test_an_allocation_is_registered_once_and_a_new_one_anew(peer):
    """Only RDMA reads GPU memory in place, or else UCX's emulation of it."""

    def send(number):
        assert deliver(a, b, lambda: remote.kept.source).value == (CUPY, number)
        return a.ep.stats()

    def reallocate(_, number):
        remote.kept.source = None
        gpu.empty_cache()
        remote.kept.source = numbered(number, PINNABLE)

    a, b = (peer(env={"UCX_PROTO_EMULATION_ENABLE": "y"}) for _ in range(2))
    a.run(reallocate, 1)
    first, second = send(1), send(1)
    assert second["cache_misses"] == first["cache_misses"]
    assert second["cache_hits"] > first["cache_hits"]
    assert second["registered_bytes"] >= PINNABLE
    a.run(reallocate, 2)
    assert send(2)["cache_misses"] > second["cache_misses"]


@on_stand_in
@on_routes("ucx", "nixl")
def test_gpu_memory_is_registered_with_a_current_context(peer):
    """Before 1.22, UCX needs one to export a dma-buf. It does that only for an RDMA device, so this
    watches the thread that registers, in the driver calls that UCX makes for any registration."""

    def count(_):
        return cuda.calls()["cuPointerGetAttribute"], cuda.calls_without_context()[
            "cuPointerGetAttribute"
        ]

    a, b = (peer(env={"UCX_PROTO_EMULATION_ENABLE": "y"}) for _ in range(2))
    deliver(a, b, lambda: numbered(0, PINNABLE))
    before = a.run(count)
    deliver(a, b, lambda: numbered(1, 2 * PINNABLE))
    after = a.run(count)
    assert after[0] > before[0]
    assert after[1] == before[1]


# Pinned host memory

PINS = {
    "all": slice(None),
    "head": slice(None, 1000),
    "middle": slice(500_000, 600_000),
    "tail": slice(-1000, None),
}
with_each_pin = pytest.mark.parametrize("part", PINS)


@on_routes("auto")
@with_each_pin
def test_a_pinned_source_is_copied_directly_and_a_partly_pinned_one_staged(a, b, part):
    pin = PINS[part]
    got = deliver(
        a, b, lambda: gpu.pinned(tensors.numbered(1, PINNABLE), pin), into=lambda: marked(PINNABLE)
    )
    assert got == ((CUPY, 1), {"cuda_ipc" if part == "all" else "shm": PINNABLE})


@on_routes("auto")
@with_each_pin
def test_a_pinned_target_is_copied_directly_and_a_partly_pinned_one_staged(a, b, part):
    pin = PINS[part]
    got = deliver(
        a, b, lambda: numbered(1, PINNABLE), into=lambda: gpu.pinned(tensors.marked(PINNABLE), pin)
    )
    assert got == ((NUMPY, 1), {"cuda_ipc" if part == "all" else "shm": PINNABLE})


@on_stand_in
@on_routes("tcp", "ucx")
def test_a_forked_child_does_not_inherit_pinned_bounce_buffers(a, b):
    """Otherwise copy-on-write could move the parent to new pages, and leave the child pinned."""

    def flags_of_pins(_):
        maps = Path("/proc/self/smaps").read_text()
        found = re.findall(r"(?ms)^([\da-f]+)-([\da-f]+) .*?^VmFlags:(.*?)$", maps)
        return [
            flags.split()
            for start, end, flags in found
            if any(int(start, 16) <= pin < int(end, 16) for pin in cuda.pins())
        ]

    deliver(a, b, lambda: numbered(1, PINNABLE))
    for process in a, b:
        assert {"dc" in flags for flags in process.run(flags_of_pins)} == {True}
