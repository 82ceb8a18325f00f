"""A network that fails between hosts: lost packets, cut connections and silence."""

import contextlib
import time

import pytest

import tensorxfer as tx
from tests.conftest import BACKENDS
from tests.support.hosts import Network
from tests.support.messaging import await_stats, isend, recv, send
from tests.support.processes import eventually
from tests.support.tensors import HUGE, LARGE, SMALL, KiB, is_marked, marked, number_of, numbered

each_backend = pytest.mark.parametrize("backend", ["tcp", *BACKENDS])


@pytest.fixture(scope="module")
def _network():
    with contextlib.closing(Network(3)) as network:
        yield network


@pytest.fixture
def network(_network):
    yield _network
    for host in _network.hosts:
        host.resume()
        host.close()


def connected(network, backend, **options):
    """Three hosts, of which the first has exchanged large tensors with the others."""
    a, *others = (host.open(backend, host=host.ip, **options) for host in network.hosts)
    for other in others:
        exchange(a, other)
    return a, *others


def exchange(a, b):
    send(a, b, 1, LARGE)
    assert recv(b, a.address) == 1
    assert number_of(a.ep.fetch(b.ep.publish(numbered(2, LARGE)))) == 2


@contextlib.contextmanager
def in_mid_transfer(network, a, b):
    """Yields a send, its receive and a fetch, whose bytes are moving slowly from `a` to `b`."""
    exchange(b, a)  # or the fetch would dial in the bottleneck, and could connect after a fault
    ticket = a.run(lambda ep: ep.publish(numbered(4, HUGE)))
    target = b.keep(lambda _: marked(HUGE))
    with network.bottleneck(b, "8mbit") as statistics:
        receive = b.keep(lambda ep: ep.irecv(a.address, into=target))
        transfers = isend(a, b, 3, HUGE), receive, b.keep(lambda ep: ep.ifetch(ticket))
        assert eventually(lambda: statistics()["bytes"] > 256 * KiB)
        yield transfers
        target.fill(-1)
    exchange(a, b)
    assert b.run(lambda _: is_marked(target))


@each_backend
def test_lost_packets_change_nothing(network, backend):
    a, b, _ = connected(network, backend)
    sizes = [SMALL, LARGE, 100 * KiB] * 3
    with network.bottleneck(b, "200mbit") as statistics:
        sends = [isend(a, b, number, size) for number, size in enumerate(sizes)]
        assert [recv(b) for _ in sizes] == list(range(len(sizes)))
        assert [one.wait() for one in sends] == [None] * len(sizes)
        assert statistics()["drops"] > 0
    assert b.ep.stats()["failures"] == 0


@each_backend
def test_a_cut_fails_its_transfers_and_the_next_use_reconnects(network, backend):
    a, b, bystander = connected(network, backend)
    waiting = a.keep(lambda ep: ep.irecv(bystander.address, tag="later"))
    with in_mid_transfer(network, a, b) as transfers:
        network.cut(a, b)
        for transfer in transfers:
            with pytest.raises(tx.PeerLost):
                transfer.wait()
    send(bystander, a, 5, LARGE, tag="later")
    assert number_of(waiting.wait()) == 5


@each_backend
def test_a_silent_partition_is_noticed_and_heals(network, backend):
    a, b, bystander = connected(network, backend, partition_timeout=2)
    with in_mid_transfer(network, a, b) as transfers, network.partition(b):
        exchange(a, bystander)
        for transfer in transfers:
            with pytest.raises(tx.PeerLost, match="partition_timeout"):
                transfer.wait(20)  # less than the default
        exchange(a, bystander)


@pytest.mark.slow
def test_a_partition_is_noticed_by_an_idle_connection_and_by_a_new_one(network):
    a, b, _ = connected(network, "tcp", partition_timeout=2)
    with network.partition(b):
        with pytest.raises(tx.PeerLost, match=r"Lost .* partition_timeout"):
            a.ep.recv(b.address, timeout=20)
        with pytest.raises(tx.PeerLost, match=r"Cannot reach .* partition_timeout"):
            a.ep.send("anybody there?", b.address, timeout=20)
        await_stats(b, connections=0)
    exchange(a, b)


def test_a_partition_that_heals_in_time_does_no_harm(network):
    a, b, _ = connected(network, "tcp")
    with network.partition(b):
        sent = isend(a, b, 3, LARGE)
        time.sleep(2.5)
    assert recv(b, a.address) == 3
    sent.wait()


@pytest.mark.slow
def test_a_stopped_peer_is_not_taken_for_a_partition(network):
    a, b, _ = connected(network, "tcp", partition_timeout=1, inline_bytes=HUGE)
    b.pause()
    sent = isend(a, b, 3, HUGE)  # fills the peer's TCP window
    with pytest.raises(tx.TransferTimeout):
        sent.wait(5)
    b.resume()
    assert recv(b, a.address) == 3
