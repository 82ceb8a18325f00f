"""Ctrl-C, close and the interpreter's exit, each at the worst moment of a transfer."""

import asyncio
import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorxfer as tx
from tests.support import remote
from tests.support.messaging import connect, isend
from tests.support.processes import eventually, resident_bytes
from tests.support.shutdown import ctrl_c, pending, resume_during_shutdown
from tests.support.stepping import SteppedTransfer
from tests.support.tensors import (
    HUGE,
    LARGE,
    MARK,
    SMALL,
    marked,
    number_of,
    numbered,
    small_and_large,
)


@small_and_large
@pytest.mark.parametrize("in_place", [False, True], ids=["new", "into"])
def test_a_receive_that_ends_at_the_moment_of_ctrl_c_loses_nothing(a, route, size, in_place):
    def receive(ep):
        def let_two_arrive():
            other.send({"x": numbered(1, size), "note": "first"}, ep.address)
            assert eventually(pending(ep, 0))
            other.send({"x": numbered(2, SMALL), "note": "second"}, ep.address)
            assert eventually(lambda: ep.stats()["queued_messages"] == 1)

        into = {"x": marked(size), "note": "first"} if in_place else None
        with tx.Endpoint(route.backend) as other, ctrl_c(pending(ep, 1), let_two_arrive) as caught:
            ep.recv(into=into)
        assert not hasattr(caught.value, "transfer")
        if into:
            into["x"][:] = MARK  # the caller owns the target again
        receives = ep.irecv(other.address), ep.irecv()
        assert [one.peer for one in receives] == [other.address] * 2
        return [(number_of(one.wait()["x"]), one.wait()["note"]) for one in receives]

    assert a.run(receive) == [(1, "first"), (2, "second")]
    stats = a.ep.stats()
    assert (stats["queued_bytes"], stats["messages_received"]) == (0, 2)
    assert sum(stats["bytes_received"].values()) == size + SMALL


def test_a_send_that_ends_at_the_moment_of_ctrl_c_says_so(a, route):
    def send(ep):
        got = []
        with tx.Endpoint(route.backend, recv_budget=0) as other:
            with ctrl_c(pending(ep, 1), lambda: got.append(other.recv())) as caught:
                ep.send(numbered(1, LARGE), other.address)
            return caught.value.transfer.wait(), number_of(got[0])

    assert a.run(send) == (None, 1)


def test_ctrl_c_cancels_what_is_awaited(a):
    async def main(receive):
        asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGINT)
        await receive

    def interrupt(ep):
        receive = ep.irecv()
        with pytest.raises(KeyboardInterrupt):
            asyncio.run(main(receive))
        with pytest.raises(tx.Cancelled):
            receive.wait()
        ep.isend(numbered(1, LARGE), ep.address)
        return number_of(ep.recv())

    assert a.run(interrupt) == 1


def test_ctrl_c_stops_a_snapshot_and_publishes_nothing(spawn):
    def publish(ep):
        def growth():
            return resident_bytes() - before

        before, seen = resident_bytes(), []
        tensor = np.broadcast_to(np.arange(3, dtype=np.uint8), (2**30, 3))
        with ctrl_c(lambda: growth() > HUGE // 4, lambda: seen.append(growth())):
            ep.publish(tensor, copy=True)
        return ep.stats()["publications"], seen[0] < tensor.nbytes * 0.9

    assert spawn(fresh=True).open().run(publish) == (0, True)


def test_close_raises_if_a_peer_dies_before_it_has_its_message(a, peer):
    b, c = peer(fresh=True, recv_budget=0), peer(recv_budget=0)
    connect(a, b)
    isend(a, b, 1, LARGE, tag="lost")
    isend(a, c, 2, LARGE)

    def close(ep):
        with ThreadPoolExecutor() as pool:
            closing = pool.submit(ep.close)
            with pytest.raises(tx.Closed):
                ep.recv()  # blocks until the other thread has begun to close
            os.kill(b.pid, signal.SIGKILL)
            closing.result()

    a.start(close)
    b.process.wait()
    assert c.run(lambda ep: number_of(ep.recv())) == 2
    with pytest.raises(tx.PeerLost, match='could not deliver the send with tag "lost"'):
        a.result()


def leftovers(pid):
    """What a process has that could outlast it: children, shared files and System V segments."""
    proc = Path(f"/proc/{pid}")
    found = []
    for children in proc.glob("task/*/children"):
        with contextlib.suppress(OSError):
            found += [f"/proc/{child}" for child in children.read_text().split()]
    for line in (proc / "maps").read_text().splitlines():
        _, mode, _, _, _, *path = line.split()
        found += path[:1] if mode == "rw-s" else []
    return found


def segments_of(pid):
    rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines()[1:])
    return [row for row in rows if row[4] == str(pid)]


@pytest.fixture
def pair(spawn, peer, route, tmp_path, capfd):
    """Starts a process whose `exit_cleanly()` has to be quiet and clean, and its peer.

    Their backend goes over TCP, where a transfer needs both sides to run.
    """

    def pair():  # called by the test, or `capfd` would miss what it prints
        def exit_cleanly():
            left = leftovers(exiting.pid)
            assert (exiting.exit(), capfd.readouterr().err) == (0, "")
            assert not [*filter(os.path.exists, left), *tmp_path.iterdir()]
            assert eventually(lambda: not segments_of(exiting.pid))

        env = {"UCX_TLS": "tcp", "TMPDIR": str(tmp_path)}
        exiting = spawn(direct_copy=route.direct_copy, env=env).open(route.backend, timeout=None)
        exiting.exit_cleanly = exit_cleanly
        return exiting, peer()

    return pair


def stop_in_mid_read(ep, ticket):
    into = marked(HUGE)
    fetch = ep.ifetch(ticket, into=into)
    while into[0] == MARK and not fetch.done():
        pass
    os.kill(os.getpid(), signal.SIGSTOP)
    return fetch


def test_a_reader_exits_while_its_owner_is_stopped_in_mid_read(pair):
    exiting, owner = pair()
    SteppedTransfer(owner, exiting, "fetch").reach("streaming")
    exiting.run(lambda _: vars(remote.kept).clear())  # only the endpoint holds the fetch now
    exiting.run(resume_during_shutdown, owner.pid)
    exiting.exit_cleanly()
    owner.resume()
    assert owner.run(lambda ep: number_of(ep.fetch(ep.publish(numbered(2, LARGE))))) == 2


def test_an_owner_exits_while_its_reader_is_stopped_in_mid_read(pair):
    def fetch(ep):
        with contextlib.suppress(tx.PeerLost):
            assert number_of(stop_in_mid_read(ep, ticket).wait(60)) == 1

    exiting, reader = pair()
    ticket = exiting.run(lambda ep: ep.publish(numbered(1, HUGE)))
    reader.start(fetch)
    os.waitpid(reader.pid, os.WUNTRACED)
    exiting.run(resume_during_shutdown, reader.pid)
    exiting.exit_cleanly()
    reader.resume()
    reader.result()


def test_the_interpreter_exits_under_daemon_threads_that_keep_opening_endpoints(pair, route):
    def leave_threads(_):
        def churn():
            while True:
                with contextlib.suppress(tx.TransferError), tx.Endpoint(route.backend) as ep:
                    while True:
                        ep.fetch(ticket)
                        busy.set()

        busy = threading.Event()
        for _ in range(2):
            threading.Thread(target=churn, daemon=True).start()
        assert busy.wait(60)

    exiting, owner = pair()
    ticket = owner.run(lambda ep: ep.publish(numbered(1, LARGE)))
    exiting.run(leave_threads)
    exiting.run(resume_during_shutdown, owner.pid)
    exiting.exit_cleanly()
