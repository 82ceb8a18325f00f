"""One endpoint with hundreds of peers."""

import contextlib
import resource
import threading
from collections import Counter

import pytest

import tensorxfer as tx
from tests.conftest import ROUTES
from tests.support.processes import eventually, resident_bytes, thread_count
from tests.support.tensors import KiB, MiB, number_of, numbered

PEERS = 256
each_link = pytest.mark.parametrize("route", [ROUTES["shm"], ROUTES["tcp"]], ids=["shm", "tcp"])


def threads(_):
    return thread_count()


def memory(_):
    return resident_bytes()


@pytest.fixture
def many_endpoints(spawn, route):
    """A process with an endpoint for each peer, and a Handle on their list."""

    def open_all(_):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        return [tx.Endpoint(route.backend, inline_bytes=MiB) for _ in range(PEERS)]

    process = spawn(fresh=True)
    return process, process.keep(open_all)


@pytest.mark.slow
@each_link
def test_idle_peers_cost_no_thread_and_little_memory(peer, many_endpoints):
    hub, (process, endpoints) = peer(fresh=True, inline_bytes=MiB), many_endpoints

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
def test_peers_that_never_stop_sending_starve_nobody(peer, many_endpoints):
    hub, (process, endpoints) = peer(recv_budget=64 * KiB), many_endpoints
    flooders, each = 4, 40  # more than a peer can send without credit

    def flood(endpoint):
        with contextlib.suppress(tx.TransferError):
            while True:
                endpoint.send("more", hub.address, timeout=None)

    def start_floods(_):
        for endpoint in endpoints[:flooders]:
            threading.Thread(target=flood, args=(endpoint,), daemon=True).start()

    def send_a_few(_):
        for number, endpoint in enumerate(endpoints[flooders:]):
            for _ in range(each):
                endpoint.isend(number, hub.address)

    def receive_the_few(ep):
        heard, left = Counter(), each * (PEERS - flooders)
        while left:
            if (value := ep.recv()) != "more":
                heard[value] += 1
                left -= 1
        return heard

    process.run(start_floods)
    assert eventually(lambda: hub.ep.stats()["queued_bytes"] > 64 * KiB)
    process.run(send_a_few)
    assert hub.run(receive_the_few) == dict.fromkeys(range(PEERS - flooders), each)
