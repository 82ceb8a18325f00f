"""The cost of a deep queue of messages, and of many idle peers."""

import os
import random
import resource
import time
from statistics import median

import numpy as np
import pytest

import tensorxfer as tx
from benchmarks import rounds
from benchmarks.libraries import BACKEND_PEERS, connected_pair
from benchmarks.report import POLL_COSTS, duration
from benchmarks.test_costs import ROUTES
from tests.support.processes import resident_bytes

PEERS, POLLED_PEERS, BATCH = 256, 250, 1000


def receive_time(depth, spread):
    """The time to receive a message that is queued behind `depth` messages with other tags."""
    with tx.Endpoint() as sender, tx.Endpoint() as receiver:
        for number in range(depth):
            sender.send(None, receiver.address, tag=f"old {number % spread}")
        times = []
        for _ in range(20):
            tags = random.sample(range(BATCH), BATCH)
            for tag in range(BATCH):
                sender.send(None, receiver.address, tag=tag)
            while receiver.stats()["queued_messages"] < depth + BATCH:
                time.sleep(0.001)
            start = time.perf_counter()
            for tag in tags:
                receiver.recv(tag=tag)
            times.append((time.perf_counter() - start) / BATCH)
    return median(times)


@pytest.mark.parametrize("spread", [1, 100_000], ids=["one tag", "a tag each"])
def test_matching(results, spread, request):
    shallow, deep = receive_time(0, spread), receive_time(100_000, spread)
    results.add_cost(
        f"A receive behind 100,000 queued messages, with {request.node.callspec.id}",
        f"{duration(deep)}, or {deep / shallow:.2f} times the time behind none",
    )


def footprint():
    time.sleep(4)  # until the pools have returned their unused memory to the system
    return np.array([resident_bytes(), len(os.listdir("/proc/self/task"))])


def allow_all_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def growth_with_peers(side, backend):
    allow_all_descriptors()
    server = side.adapter.endpoint
    address, peers, footprints = side.swap(server.address), [], []
    for count in 1, PEERS:
        for _ in range(count):
            if side.sends:
                peers.append(tx.Endpoint(backend))
                peers[-1].send([np.ones(2**12) for _ in range(8)] + [np.ones(2**19)], address)
                peers[-1].recv()
            else:
                receive = server.irecv()
                server.send(receive.wait(), receive.peer)
        footprints.append(footprint())
        side.swap()
    return footprints[1] - footprints[0]


@pytest.mark.parametrize("setting", ["same_host", "tcp"])
def test_idle_peers(results, setting):
    with connected_pair("tensorxfer", setting) as pair:
        size, threads = pair.run(growth_with_peers, "tcp" if setting == "tcp" else "shm")[1]
    results.add_cost(
        f"{PEERS} more peers, idle after 4 MiB each way, {ROUTES[setting]}",
        f"{size / PEERS / 2**10:.0f} KiB each, and {threads} more threads",
    )


def rounds_among_idle_peers(side, backend, workload):
    """The receiver polls while it waits, so a poll that visits idle peers lengthens a round."""
    allow_all_descriptors()
    server = side.adapter.endpoint
    address, peers, times = side.swap(server.address), [], []
    for count in 1, POLLED_PEERS - 1:
        for _ in range(count):
            if side.sends:
                peers.append(tx.Endpoint(backend))
                peers[-1].send(np.ones(workload.nbytes, np.uint8), address)
            else:
                server.recv()
        times.append([rounds.exchange(side, workload).seconds for _ in range(3)])
    side.swap()
    return times


@pytest.mark.parametrize("setting", ["same_host", "tcp", *BACKEND_PEERS])
def test_poll(results, setting):
    # The smallest workload that uses the route: a backend does not move inline tensors.
    workload = rounds.BACKEND_WORKLOADS["128KiB" if setting in BACKEND_PEERS else "tiny"]
    with connected_pair("tensorxfer", setting) as pair:
        times, _ = pair.run(rounds_among_idle_peers, ROUTES[setting], workload)
    one, many = (min(map(median, repeats)) for repeats in times)
    results.add_cost(
        f"`{workload.name}` to an endpoint with {POLLED_PEERS} idle peers, {ROUTES[setting]}",
        f"{duration(many)}, or {many / one:.2f} times the time with one idle peer",
        table=POLL_COSTS,
    )
