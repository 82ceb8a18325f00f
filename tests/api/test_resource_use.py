"""Threads, descriptors, shared files and idle CPU time do not grow with use."""

import contextlib
import time
from pathlib import Path

import pytest

import tensorxfer as tx
from tests.support.messaging import await_stats, connect, isend, recv, send
from tests.support.processes import await_idle, descriptors, thread_count
from tests.support.tensors import LARGE, KiB, numbered


def test_threads_do_not_grow_with_peers(peer, b, route):
    def open_peers(_):
        return [tx.Endpoint(route.backend) for _ in range(12)]

    def threads_after_sending(ep, addresses):
        for address in addresses:
            ep.isend(numbered(1, LARGE), address).wait()
        for _ in addresses:
            ep.recv()
        return thread_count()

    def answer(_, part):
        for ep in peers[part]:
            ep.send(ep.recv(), a.address)

    a, peers = peer(), b.keep(open_peers)
    addresses, counts = b.run(lambda _: [ep.address for ep in peers]), []
    for part in slice(2), slice(2, None):
        b.start(answer, part)
        counts.append(a.run(threads_after_sending, addresses[part]))
        b.result()
    assert counts[1] <= counts[0]


def test_descriptors_do_not_grow_with_tensors(a, b):
    connect(a, b, LARGE)
    before = [process.run(lambda _: len(descriptors())) for process in (a, b)]
    a.keep(lambda ep: [ep.publish(numbered(n, 128 * KiB), copy=True) for n in range(100)])
    a.start(lambda ep: [ep.send([numbered(n, 128 * KiB)] * 2, b.address) for n in range(100)])
    b.keep(lambda ep: [ep.recv() for _ in range(100)])
    a.result()
    after = [process.run(lambda _: len(descriptors())) for process in (a, b)]
    # The counts may differ, because UCX goes on accepting a peer's sockets after the first read.
    assert all(now - then < 8 for then, now in zip(before, after, strict=True)), (before, after)


def test_nothing_is_kept_in_dev_shm_and_tcp_shares_no_memory(peer, route):
    a, b = peer(fresh=True), peer(fresh=True)  # other libraries do keep things there
    send(a, b, 1, LARGE)
    assert recv(b) == 1
    for process in a, b:
        held = Path(f"/proc/{process.pid}/maps").read_text()
        held += "\n".join(process.run(lambda _: descriptors()))
        assert "/dev/shm" not in held
        assert ("memfd:" in held) == (route.link == "shm")


@pytest.mark.parametrize("waiting", [False, True], ids=["idle", "waiting"])
def test_an_idle_endpoint_uses_next_to_no_cpu(a, peer, waiting):
    b = peer(recv_budget=0)
    connect(a, b)
    isend(a, b, 1, LARGE, tag="never asked for")
    await_stats(b, queued_messages=1)
    await_idle(a, b)  # a backend starts in the background

    def cpu_seconds_in_half_a_second(ep):
        start = time.process_time()
        with contextlib.suppress(tx.TransferTimeout):
            ep.recv(timeout=0.5) if waiting else time.sleep(0.5)
        return time.process_time() - start

    a.start(cpu_seconds_in_half_a_second)
    assert max(b.run(cpu_seconds_in_half_a_second), a.result()) < 0.05
    if waiting:
        # A thread that spins may get little CPU on a busy machine, but it is never asleep.
        await_idle(b.start(lambda ep: ep.recv()))
        isend(a, b, 2)
        b.result()
