"""TCP where the network is the limit: a rate for each flow, or a long round trip.

The first side of each pair dials the second.
"""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median
from urllib.parse import urlsplit

import pytest
import torch

from benchmarks import links, rounds
from benchmarks.libraries import connected_pair
from benchmarks.report import FLOWS, duration
from benchmarks.test_bare_tcp import connected_socket

LINK_MBIT, FLOW_MBIT, TRANSFER_MIB = 2000, 200, 96
LATER_TRANSFERS = 3
PING_TAG, PING_PAUSE = 1, 0.005
DELAY, MESSAGES = 0.005, 32


def dial(side, address=None):
    """Open the link from the first side. The second then sends over that link too."""
    endpoint = side.adapter.endpoint
    if side.rank == 0:
        side.adapter.peer = address or side.adapter.peer
        endpoint.send(None, side.adapter.peer)
    else:
        endpoint.recv()


def listen(side):
    side.adapter.listener = socket.create_server(("127.0.0.1", 0)) if side.rank else None


def payload(sends):
    torch.set_num_threads(1)  # Idle OpenMP threads would spin during a transfer.
    tensor = torch.zeros(TRANSFER_MIB * 2**18)
    if sends:
        rounds.fill([tensor])
    return tensor


def plain_flow_time(side, sender):
    tensor = payload(sends := side.rank == sender)
    view = memoryview(tensor.numpy()).cast("B")
    with connected_socket(side, side.adapter.listener) as connection:
        side.swap()
        start = time.perf_counter()
        if sends:
            connection.sendall(view)
            connection.recv(1)
        else:
            connection.recv_into(view, len(view), socket.MSG_WAITALL)
            connection.sendall(b"!")
        seconds = time.perf_counter() - start
    rounds.check([tensor], [tensor.shape])
    return seconds


def ping(endpoint, peer, stop):
    """Time round trips of 80 B until `stop` is set."""
    message, times = torch.zeros(rounds.REPLY_ELEMENTS), []
    rounds.fill([message])
    while not stop.wait(PING_PAUSE):
        start = time.perf_counter()
        endpoint.send(message, peer, tag=PING_TAG)
        reply = endpoint.recv(tag=PING_TAG)
        times.append(time.perf_counter() - start)
        rounds.check([reply], [message.shape])
    endpoint.send(None, peer, tag=PING_TAG)
    return times


def echo(endpoint, peer):
    while (message := endpoint.recv(tag=PING_TAG)) is not None:
        endpoint.send(message, peer, tag=PING_TAG)


def transfer_times(side, sender):
    """Return the sender's time for each transfer, and those of the round trips during them."""
    endpoint, peer = side.adapter.endpoint, side.adapter.peer
    tensor, times, round_trips = payload(sends := side.rank == sender), [], []
    with ThreadPoolExecutor(1) as thread:
        for _ in range(1 + LATER_TRANSFERS):
            if sends:
                side.swap()
                pings = thread.submit(ping, endpoint, peer, stop := threading.Event())
                start = time.perf_counter()
                try:
                    endpoint.send(tensor, peer)
                    endpoint.recv()
                    times.append(time.perf_counter() - start)
                finally:
                    stop.set()
                round_trips += pings.result()
            else:
                receive = endpoint.irecv(into=tensor.zero_())
                echoes = thread.submit(echo, endpoint, peer)
                side.swap()
                receive.wait()
                endpoint.send(None, peer)
                echoes.result()
                rounds.check([tensor], [tensor.shape])
    return times, round_trips


@pytest.mark.parametrize("who", ["dialer", "acceptor"])
def test_limited_flows(results, who):
    sender = int(who == "acceptor")
    with connected_pair("tensorxfer", "tcp") as pair, ExitStack() as stack:
        pair.run(listen)
        try:
            stack.enter_context(links.limited_flows(LINK_MBIT, FLOW_MBIT))
        except links.CannotShape as error:
            pytest.skip(str(error))
        plain = pair.run(plain_flow_time, sender)[sender]
        pair.run(dial)
        (first, *later), round_trips = pair.run(transfer_times, sender)[sender]
    assert plain > 0.95 * TRANSFER_MIB * 2**23 / (FLOW_MBIT * 1e6), "the flow was not limited"
    figures = {
        "one plain TCP flow": duration(plain),
        "the first transfer": f"{duration(first)}; speed-up {plain / first:.2f}",
        "later transfers": f"{duration(median(later))}; speed-up {plain / median(later):.2f}",
        "80 B and a reply meanwhile": (
            f"median {duration(median(round_trips))}, worst {duration(max(round_trips))}"
        ),
    }
    for name, figure in figures.items():
        title = f"{TRANSFER_MIB} MiB from the {who}, {FLOW_MBIT} Mbit/s a flow: {name}"
        results.add_cost(title, figure, table=FLOWS)


def own_address(side):
    return str(side.adapter.endpoint.address)


def lane_times(side):
    endpoint, peer = side.adapter.endpoint, side.adapter.peer
    torch.set_num_threads(1)

    def on_tags(tags):
        tensors = [torch.zeros(2**18) for _ in tags]
        if side.sends:
            rounds.fill(tensors)
        messages = list(zip(tensors, tags, strict=True))

        def send():
            for transfer in [endpoint.isend(one, peer, tag=tag) for one, tag in messages]:
                transfer.wait()
            endpoint.recv()

        def receive():
            for transfer in [endpoint.irecv(tag=tag, into=one) for one, tag in messages]:
                transfer.wait()
            endpoint.send(None, peer)

        return send if side.sends else receive, tensors

    kinds = on_tags([0] * MESSAGES), on_tags(range(MESSAGES))
    times = rounds.take_turns(side, *(run_round for run_round, _ in kinds))
    for _, tensors in kinds:
        rounds.check(tensors, [tensor.shape for tensor in tensors])
    return times


def test_delayed_lane(results):
    with connected_pair("tensorxfer", "tcp") as pair:
        address = pair.run(own_address)[1]
        port = urlsplit(address).port
        with links.delaying_relay(port, DELAY) as relay_port:
            pair.run(dial, address.replace(f":{port}/", f":{relay_port}/"))
            lane, distinct = pair.run(lane_times)[0]
    results.add_cost(
        f"{MESSAGES} messages of 1 MiB on one tag, delayed by {DELAY * 1e3:.0f} ms each way",
        f"{duration(lane)}, or {lane / distinct:.2f} times the time on distinct tags",
        table=FLOWS,
    )
