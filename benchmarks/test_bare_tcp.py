"""80 B and a reply over TCP, against C on bare sockets. The two take turns in one pair."""

import ctypes
import os
import shlex
import socket
import subprocess
from pathlib import Path

import torch

from benchmarks import rounds
from benchmarks.libraries import connected_pair
from benchmarks.report import BARE_TCP, duration

BLOCK = 100  # Round trips are timed in blocks, so that calling C from Python adds nothing.


def connected_socket(side, listener):
    """Connect the two sides. The side that passes a listener accepts, and the other dials."""
    address = side.swap(listener and listener.getsockname())
    connection = listener.accept()[0] if listener else socket.create_connection(address)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def ping_pong_times(side, library):
    endpoint, peer = side.adapter.endpoint, side.adapter.peer
    outgoing, incoming, incoming_in_c = (torch.zeros(rounds.REPLY_ELEMENTS) for _ in range(3))
    rounds.fill([outgoing])
    in_c = ctypes.CDLL(library)["ping" if side.sends else "pong"]
    buffers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (outgoing, incoming_in_c)]

    def ping():
        for _ in range(BLOCK):
            endpoint.send(outgoing, peer)
            endpoint.recv(into=incoming)

    def pong():
        for _ in range(BLOCK):
            endpoint.recv(into=incoming)
            endpoint.send(outgoing, peer)

    def bare():
        assert in_c(connection.fileno(), *buffers, outgoing.nbytes, BLOCK) == 0

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        connected_socket(side, None if side.sends else listener) as connection,
    ):
        connection.setblocking(False)
        times = rounds.take_turns(side, ping if side.sends else pong, bare, repeat=20)
    for tensor in incoming, incoming_in_c:
        rounds.check([tensor], [outgoing.shape])
    return [seconds / BLOCK for seconds in times]


def test_ping_pong(results, tmp_path):
    source, library = Path(__file__).with_name("ping_pong.c"), str(tmp_path / "ping_pong.so")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    with connected_pair("tensorxfer", "tcp") as pair:
        ours, bare = pair.run(ping_pong_times, library)[0]
    results.add_cost(
        "80 B and a reply, beside a C ping-pong on polled sockets",
        f"{duration(ours)}, or {ours / bare:.2f} times its {duration(bare)}",
        table=BARE_TCP,
    )
