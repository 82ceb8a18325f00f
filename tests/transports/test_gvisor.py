"""Kernels that misreport a peer's process, or do not report its silence. gvisor.cpp mocks them."""

import contextlib
import ctypes
import io
import logging
import multiprocessing
import os
import resource
import shutil
import socket
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import tensorxfer as tx
from tests.conftest import unavailable
from tests.support.hosts import Network
from tests.support.messaging import await_stats, connect, isend, recv, send
from tests.support.processes import eventually
from tests.support.tensors import HUGE, LARGE, number_of, numbered


@pytest.fixture(scope="module")
def preload(tmp_path_factory):
    if not shutil.which("g++"):
        unavailable("the mock of gVisor needs g++")
    library = tmp_path_factory.mktemp("gvisor") / "gvisor.so"
    source = Path(__file__).parents[1] / "support/gvisor.cpp"
    subprocess.run(["g++", "-Wall", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}"}


def turn_on(_, behaviour):
    ctypes.c_int.in_dll(ctypes.CDLL(None), behaviour).value = 1


@pytest.fixture
def mocked(spawn, preload):
    """Gives a process whose kernel has one of the mock's behaviours."""

    def mocked(behaviour):
        process = spawn(env=preload)
        process.run(turn_on, behaviour)
        return process

    return mocked


@pytest.mark.parametrize("dialer", ["parent", "child"])
def test_a_forked_child_does_not_read_its_own_copy_of_the_parent(mocked, dialer):
    def fork(ep):
        def child():
            with tx.Endpoint("shm") as own:
                if dialer == "child":
                    own.send(None, address)
                child_end.send(str(own.address))
                child_end.send((number_of(own.recv()), own.stats()["direct_copy_bytes"]))

        tensor, address = numbered(1, LARGE), ep.address
        parent_end, child_end = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        child_end.close()
        tensor[:] = numbered(2, LARGE)
        if dialer == "child":
            ep.recv()
        ep.send(tensor, parent_end.recv())
        process.join()
        return parent_end.recv()

    assert mocked("own_credentials").open("shm").run(fork) == (2, 0)


def test_endpoints_of_one_process_keep_the_direct_copy(mocked):
    def fetch_both(ep):
        with tx.Endpoint("shm") as other:
            for owner in ep, other:
                assert number_of(ep.fetch(owner.publish(numbered(1, LARGE)))) == 1
        return ep.stats()["direct_copy_bytes"]

    assert mocked("own_credentials").open("shm").run(fetch_both) == 2 * LARGE


@pytest.mark.parametrize("side", ["dialer", "acceptor"])
def test_a_probe_passes_after_the_peer_has_finished_its_handshake(mocked, spawn, side):
    late, other = mocked("stop_before_probe").open("shm"), spawn().open("shm")
    dialer, acceptor = (late, other) if side == "dialer" else (other, late)
    dialer.start(lambda ep: ep.isend(None, acceptor.address, tag="connect").done())
    os.waitpid(late.pid, os.WUNTRACED)
    if dialer is other:
        dialer.result()
    await_stats(other, connections=1)
    late.resume()
    if dialer is late:
        dialer.result()
    sent = isend(other, late, 1, LARGE)
    assert recv(late) == 1
    sent.wait()
    assert late.ep.stats()["direct_copy_bytes"] == LARGE


@pytest.mark.slow
def test_a_partition_is_noticed_by_busy_idle_and_new_connections(preload):
    with mock.patch.dict(os.environ, preload):
        network = Network(3)
    with contextlib.closing(network):
        a, b, silent = network.hosts
        a.run(turn_on, "empty_tcp_info")
        for host in b, silent:
            host.run(turn_on, "ignored_timers")
        for host in network.hosts:
            host.open("tcp", host=host.ip, partition_timeout=1)
        for host in a, b:
            connect(host, silent)
        with network.partition(silent):
            busy, idle = isend(a, silent, 1, HUGE), b.keep(lambda ep: ep.irecv(silent.address))
            for transfer in busy, idle:
                with pytest.raises(tx.PeerLost, match=r"Lost .* partition_timeout"):
                    transfer.wait(20)
            with pytest.raises(tx.PeerLost, match=r"Cannot reach .* partition_timeout"):
                b.ep.send("anybody there?", silent.address, timeout=20)
            await_stats(silent, connections=0)
        send(b, silent, 2)
        assert recv(silent, b.address) == 2


def shorten_backlog(_, listening):
    """Gives the endpoint's listening port, or its closed port, a backlog of one, and returns it.

    While a connection waits there, the kernel ignores further attempts, as a firewall would.
    """
    for number in os.listdir("/proc/self/fd"):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(int(number), socket.AF_INET, socket.SOCK_STREAM) as found,
        ):
            if found.getsockname()[:1] == ("127.0.0.1" if listening else "0.0.0.0",):
                found.listen(0)  # which fails on a connected socket
                return "127.0.0.1", found.getsockname()[1]
    raise AssertionError("the endpoint has no such port")


def keep_warnings(_):
    logging.getLogger("tensorxfer").addHandler(logging.StreamHandler(io.StringIO()))


def warnings(_):
    return logging.getLogger("tensorxfer").handlers[0].stream.getvalue()


@pytest.fixture
def checker(mocked):
    """A process that has to check on its peers, and keeps its warnings."""
    process = mocked("ignored_timers")
    process.run(keep_warnings)
    return process.open("tcp", partition_timeout=1, inline_bytes=HUGE)


@pytest.mark.slow
def test_a_stopped_peer_with_a_full_backlog_is_not_taken_for_a_partition(checker, spawn):
    stopped = spawn().open("tcp")
    connect(checker, stopped)
    place = stopped.run(shorten_backlog, True)
    stopped.pause()
    with socket.create_connection(place):
        sent = isend(checker, stopped, 1, HUGE)  # fills the peer's TCP window
        with pytest.raises(tx.TransferTimeout):
            sent.wait(3.5)
        stopped.resume()
        assert recv(stopped) == 1
    assert checker.run(warnings) == ""


def test_a_peer_that_cannot_be_checked_is_kept_and_logged_once(checker, spawn):
    def await_warning(cause):
        assert eventually(lambda: cause in checker.run(warnings))

    firewalled, stopped = spawn().open("tcp"), spawn().open("tcp")
    with socket.create_connection(firewalled.run(shorten_backlog, False)):
        connect(checker, firewalled)
        checker.ep.fetch(firewalled.ep.publish(1))  # a second connection
        stopped.pause()
        sent = isend(checker, stopped, 1)
        await_warning("a firewall may be dropping")
        await_warning("when the peer has answered the handshake")
        assert checker.ep.stats()["connections"] == 2
    stopped.resume()
    sent.wait()
    assert recv(stopped) == 1
    assert checker.run(warnings).count("partition_timeout has no effect") == 2


def test_a_lack_of_descriptors_is_not_taken_for_a_partition(checker, spawn):
    def wait_with_no_descriptors(ep):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with pytest.raises(tx.TransferTimeout):
            ep.recv(other.address, timeout=3.5)
        assert eventually(lambda: "Too many open files" in warnings(ep))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    other = spawn().open("tcp")
    connect(checker, other)
    checker.run(wait_with_no_descriptors)
