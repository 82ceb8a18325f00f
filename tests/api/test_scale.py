"""One endpoint with hundreds of peers, or a deep queue."""

import contextlib
import random
import resource
import threading
from collections import Counter

import pytest

import tensorxfer as tx
from tests.conftest import ROUTES
from tests.support.traffic import (
    KiB,
    MiB,
    eventually,
    number_of,
    numbered,
    resident_bytes,
    thread_count,
)

PEERS = 256
each_link = pytest.mark.parametrize("route", [ROUTES["shm"], ROUTES["tcp"]], ids=["shm", "tcp"])


def threads(_):
    return thread_count()


def memory(_):
    return resident_bytes()


@pytest.fixture
def crowd(spawn, route):
    """A process with an endpoint for each peer, and a Handle on their list."""

    def open_all(_):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        return [tx.Endpoint(route.backend, inline_bytes=MiB) for _ in range(PEERS)]

    process = spawn(fresh=True)
    return process, process.keep(open_all)


@each_link
def test_idle_peers_cost_no_thread_and_little_memory(peer, crowd):
    hub, (process, endpoints) = peer(fresh=True, inline_bytes=MiB), crowd

    def echo(ep, count):
        for _ in range(count):
            receive = ep.irecv()
            ep.send(receive.wait(), receive.peer)

    def call(_, first, last):
        value = [numbered(1, MiB), numbered(2, 512 * KiB)]  # fills every buffer, and is offered
        for endpoint in endpoints[first:last]:
            endpoint.send(value, hub.address)
            assert list(map(number_of, endpoint.recv())) == [1, 2]

    def serve(first, last):
        hub.start(echo, last - first)
        process.run(call, first, last)
        hub.result()

    empty = hub.run(memory)
    serve(0, 2)
    few = hub.run(threads)
    serve(2, PEERS)
    assert hub.ep.stats()["connections"] == PEERS
    assert hub.run(threads) == few
    assert eventually(lambda: hub.run(memory) - empty < PEERS * MiB // 2)


@each_link
def test_peers_that_never_stop_sending_starve_nobody(peer, crowd):
    hub, (process, endpoints) = peer(recv_budget=64 * KiB), crowd
    hogs, each = 4, 40  # more than a peer can send without credit

    def flood(endpoint):
        with contextlib.suppress(tx.TransferError):
            while True:
                endpoint.send("more", hub.address, timeout=None)

    def start_floods(_):
        for endpoint in endpoints[:hogs]:
            threading.Thread(target=flood, args=(endpoint,), daemon=True).start()

    def send_a_few(_):
        for number, endpoint in enumerate(endpoints[hogs:]):
            for _ in range(each):
                endpoint.isend(number, hub.address)

    def receive_the_few(ep):
        heard, left = Counter(), each * (PEERS - hogs)
        while left:
            if (value := ep.recv()) != "more":
                heard[value] += 1
                left -= 1
        return heard

    process.run(start_floods)
    assert eventually(lambda: hub.ep.stats()["queued_bytes"] > 64 * KiB)
    process.run(send_a_few)
    assert hub.run(receive_the_few) == dict.fromkeys(range(PEERS - hogs), each)


def test_any_of_100_000_queued_messages_can_be_had():
    tags = list(range(100_000))
    with tx.Endpoint() as a, tx.Endpoint() as b:
        for tag in tags:
            a.send(tag, b.address, tag=tag)
        assert eventually(lambda: b.stats()["queued_messages"] == len(tags))
        random.Random(6).shuffle(tags)
        assert [b.recv(a.address if tag % 2 else None, tag=tag) for tag in tags] == tags
