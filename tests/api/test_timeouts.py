"""The endpoint's timeout counts from the last progress, and a call's own covers the whole call."""

import contextlib
import itertools
import re
import threading

import pytest

import tensorxfer as tx
from tests.conftest import BACKENDS
from tests.support.hosts import Network
from tests.support.messaging import connect
from tests.support.tensors import HUGE, LARGE, SMALL, KiB, number_of, numbered

TIMEOUT = 3
# At this rate, these bytes take one and a half timeouts.
RATE, SLOW_BYTES = "8mbit", 4500 * KiB


@pytest.fixture(scope="module")
def network():
    with contextlib.closing(Network(2)) as network:
        yield network


@contextlib.contextmanager
def slow_pair(network, backend, **options):
    a, b = (host.open(backend, host=host.ip, timeout=TIMEOUT, **options) for host in network.hosts)
    a.start(lambda ep: ep.send(numbered(0, 128 * KiB), b.address, timeout=60))
    b.ep.recv(timeout=60)
    a.result()
    with network.bottleneck(b, RATE):
        yield a, b


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tcp", *BACKENDS])
def test_a_slow_message_and_the_one_behind_it_outlast_the_timeout(network, backend):
    def send_both(ep):
        first = ep.isend(numbered(1, SLOW_BYTES), b.address)
        ep.send(numbered(2, 128 * KiB), b.address)
        first.wait()

    def receive_both(ep):
        first = ep.irecv()
        return [number_of(ep.recv()), number_of(first.wait())]

    with slow_pair(network, backend, recv_budget=0) as (a, b):
        a.start(send_both)
        assert b.run(receive_both) == [2, 1]
        a.result()


@pytest.mark.slow
def test_a_slow_inline_message_and_a_close_outlast_the_timeout(network):
    with slow_pair(network, "tcp", inline_bytes=HUGE) as (a, b):
        a.start(lambda ep: (ep.isend(numbered(1, SLOW_BYTES), b.address), ep.close())[1])
        assert b.run(lambda ep: number_of(ep.recv())) == 1
        a.result()


@pytest.mark.slow
def test_a_slow_fetch_outlasts_the_endpoints_timeout_and_not_its_own(network):
    def fetch(ep):
        transfer = ep.ifetch(ticket)
        for _ in range(100):
            with pytest.raises(tx.TransferTimeout) as caught:
                transfer.wait(0.1)
            if moved := re.search(rf"([1-9]\d*) of its {SLOW_BYTES} bytes", str(caught.value)):
                return int(moved[1]) < SLOW_BYTES and number_of(transfer.wait())
        return None

    with slow_pair(network, "tcp") as (a, b):
        ticket = a.run(lambda ep: ep.publish(numbered(1, SLOW_BYTES)))
        assert b.run(fetch) == 1


@contextlib.contextmanager
def repeating(action):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.002):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("tag", [0, "another"], ids=["behind it", "on another tag"])
def test_other_messages_do_not_extend_the_timeout_of_a_send(peer, tag):
    a, b = peer(timeout=0.3), peer(recv_budget=LARGE // 2)
    a.ep.send(None, b.address, tag="connect", timeout=60)

    def send_in_vain(ep):
        def send_another():
            ep.isend(numbered(2), b.address, tag=tag)

        stuck = ep.isend(numbered(1, LARGE), b.address)
        with repeating(send_another), pytest.raises(tx.TransferTimeout, match=f"of its {LARGE} b"):
            stuck.wait()
        return ep.stats()["pending_transfers"]

    # If the send had waited until the others ran out of credit, they would be pending too.
    assert a.run(send_in_vain) < 100


def test_messages_on_another_tag_do_not_extend_the_timeout_of_a_receive(peer):
    def receive_in_vain(ep):
        numbers = itertools.count()

        def exchange():
            ep.send(numbered(next(numbers), SMALL), ep.address, tag=1, timeout=60)
            ep.recv(tag=1, timeout=60)

        with repeating(exchange), pytest.raises(tx.TransferTimeout, match="0 bytes had moved"):
            ep.recv()

    peer(timeout=0.3).run(receive_in_vain)


def test_a_close_that_times_out_says_how_much_had_moved(a, peer):
    b = peer(recv_budget=0)
    connect(a, b)
    a.run(lambda ep: ep.isend(numbered(1, HUGE), b.address) is None)
    with pytest.raises(tx.TransferTimeout, match=f" 0 of their {HUGE} bytes had moved"):
        a.ep.close(timeout=0)
