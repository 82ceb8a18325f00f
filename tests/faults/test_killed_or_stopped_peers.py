"""A peer that is killed or stopped, at each stage of a transfer and on either side."""

import contextlib
import ctypes
import os
import signal
import time

import pytest

import tensorxfer as tx
from tests.support.messaging import isend, port_of, recv
from tests.support.stepping import SIZE, SteppedTransfer, exchange, on_every_route, on_routes
from tests.support.tensors import LARGE, SMALL, number_of, numbered


@on_every_route
@pytest.mark.parametrize(
    ("victim", "kind", "stage"),
    [
        ("owner", "send", "pulled"),
        ("reader", "send", "answered"),
        ("reader", "fetch", "streaming"),
        ("owner", "fetch", "streaming"),
    ],
)
def test_a_peer_is_killed_and_restarted_on_its_port(peer, route, victim, kind, stage):
    killed, survivor, successor = peer(fresh=True), peer(), peer()
    owner, reader = (killed, survivor) if victim == "owner" else (survivor, killed)
    stepped = SteppedTransfer(owner, reader, kind)
    stepped.reach(stage)
    killed.kill()
    stepped.assert_death_is_noticed(survivor)

    with stepped.target_stays_marked() if victim == "owner" else contextlib.nullcontext():
        successor.open(route.backend, port=port_of(killed.address))
        exchange(survivor, successor)
    with pytest.raises(tx.PeerLost):
        survivor.ep.send("undeliverable", killed.address)


@pytest.mark.parametrize("victim", ["owner", "reader"])
@pytest.mark.parametrize("backend", ["ucx", "nixl"])
def test_a_child_that_keeps_ucxs_sockets_open_does_not_hide_a_death(spawn, backend, victim):
    def fork_a_sleeper(_):
        if (child := os.fork()) == 0:
            time.sleep(120)
            os._exit(0)
        return child

    owner, reader = (spawn(env={"UCX_TLS": "tcp"}).open(backend) for _ in range(2))
    killed, survivor = (owner, reader) if victim == "owner" else (reader, owner)
    exchange(owner, reader)
    child = killed.run(fork_a_sleeper)
    try:
        stepped = SteppedTransfer(owner, reader, "send")
        stepped.reach("streaming")
        killed.kill()
        stepped.assert_death_is_noticed(survivor)
        assert survivor.run(lambda ep: number_of(ep.fetch(ep.publish(numbered(2, LARGE))))) == 2
        assert survivor.exit() == 0
    finally:
        os.kill(child, signal.SIGKILL)


@on_every_route
def test_a_peer_that_is_stopped_at_any_stage_holds_up_no_other(a, b, peer):
    c = peer()
    SteppedTransfer(a, b, "send").assert_pause_blocks_no_other_peer(c)


@on_every_route
@pytest.mark.parametrize("step", [1, 2], ids=["in place", "staged"])
def test_an_owner_that_holds_the_gil_serves_its_first_reader(a, b, step, tmp_path):
    def hold_the_gil(_):
        libc = ctypes.PyDLL(None)  # whose calls keep the GIL
        descriptor = libc.open(bytes(fifo), os.O_RDONLY)
        libc.read(descriptor, ctypes.create_string_buffer(1), 1)
        os.close(descriptor)

    os.mkfifo(fifo := tmp_path / "fifo")
    ticket = a.run(lambda ep: ep.publish(numbered(1, SIZE).repeat(step)[::step]))
    a.start(hold_the_gil)
    with fifo.open("wb"):
        assert b.run(lambda ep: number_of(ep.fetch(ticket))) == 1
    a.result()


@on_routes("shm", "tcp", "ucx", "nixl-pushed")
def test_a_sender_closes_and_exits_before_the_receiver_reads(peer, b):
    a = peer(fresh=True)
    for number, size in enumerate([SIZE, SMALL, LARGE]):
        isend(a, b, number, size)
    a.ep.close()
    assert a.exit() == 0
    assert [recv(b, a.address) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(tx.PeerLost):
        recv(b, a.address)
