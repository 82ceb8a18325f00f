"""UCX and NIXL inside a process: which copy is loaded, and that they leave the process intact."""

import ctypes
import gc
import importlib.util
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorxfer as tx
from tensorxfer._system import libucp
from tests.conftest import unavailable
from tests.support import cuda
from tests.support.processes import (
    descriptors,
    eventually,
    listening_on,
    thread_count,
    thread_names,
)
from tests.support.remote import ROOT
from tests.support.tensors import HUGE, LARGE, MARK, marked, number_of, numbered

each_backend = pytest.mark.parametrize("backend", ["ucx", "nixl"])


def loop_back(ep, number=1):
    """The routes that a large tensor takes from an endpoint to itself."""
    receive = ep.irecv()
    ep.send(numbered(number, LARGE), ep.address)
    assert number_of(receive.wait()) == number
    return list(receive.routes)


def wheel_copy():
    return Path(importlib.util.find_spec("libucx").origin).parent / "lib/libucp.so.0"


def system_copy():
    for path in Path("/usr/lib").glob("*/libucp.so.0"):
        return path
    return unavailable("the system has no UCX")


def hide(*packages):
    sys.modules.update(dict.fromkeys(packages))


@pytest.mark.parametrize("order", [("ucx", "nixl"), ("nixl", "ucx")], ids="-".join)
def test_both_backends_share_one_copy_and_one_cache(spawn, order):
    def use_both(_):
        tensor = numbered(1, LARGE)
        with tx.Endpoint(order[0]) as first, tx.Endpoint(order[1]) as second:
            for ep in first, second, first:
                assert number_of(ep.fetch(ep.publish(tensor), into=np.zeros_like(tensor))) == 1
            assert eventually(lambda: first.stats()["registered_bytes"] == LARGE)
            first.close()
            return loop_back(second), len(libucp.loaded())

    assert spawn(fresh=True).run(use_both) == ([order[1]], 1)


@pytest.mark.parametrize("ucxx_first", [True, False], ids=["ucxx-first", "ucxx-last"])
def test_beside_ucxx(spawn, ucxx_first):
    def start_ucxx():
        from ucxx._lib import libucxx as ucxx
        from ucxx._lib.arr import Array

        worker = ucxx.UCXWorker(ucxx.UCXContext(feature_flags=(ucxx.Feature.TAG,)))
        endpoint = worker.create_endpoint_from_worker_address(worker.address, False)

        def exchange(number):
            sent, got, tag = numbered(number, LARGE), numbered(0, LARGE), ucxx.UCXXTag(0)
            for request in endpoint.tag_send(Array(sent), tag), endpoint.tag_recv(Array(got), tag):
                while not request.completed:
                    worker.progress()
                request.check_error()
            return number_of(got)

        return exchange

    def use_all(_):
        exchange = ucxx_first and start_ucxx()
        with tx.Endpoint("ucx") as ucx:
            copies = len(libucp.loaded())
            with tx.Endpoint("nixl") as nixl:
                exchange = exchange or start_ucxx()
                for n in range(1, 4):
                    assert [*loop_back(ucx, n), *loop_back(nixl, n)] == ["ucx", "nixl"]
                    assert exchange(n) == n
        return copies, exchange(9)

    process = spawn(fresh=True)
    assert process.run(use_all) == (1, 9)
    assert process.exit() == 0


@pytest.mark.parametrize("copy", [wheel_copy, system_copy])
def test_another_copy_can_be_chosen(spawn, copy):
    variables = {"TENSORXFER_UCX_LIBRARY": str(copy())}
    a, b = (spawn(env=variables).open("ucx") for _ in range(2))
    assert b.run(lambda ep, ticket: number_of(ep.fetch(ticket)), a.ep.publish(numbered(1, LARGE)))
    assert b.run(lambda _: libucp.loaded()) == [copy().resolve()]


def test_without_nixl_the_systems_copy_comes_before_the_wheels(spawn):
    def load(_):
        hide("nixl_cu12", "nixl_cu13")
        with tx.Endpoint("ucx") as ep:
            return loop_back(ep), libucp.loaded()

    process = spawn(env={"CONDA_PREFIX": ""})
    assert process.run(load) == (["ucx"], [system_copy().resolve()])


def test_what_is_missing_is_named_and_a_list_moves_on(spawn):
    def lack_everything(_):
        hide("nixl_cu12", "nixl_cu13")
        with pytest.raises(tx.BackendUnavailable, match=r'nixl: .* not installed.* "nixl" extra'):
            tx.Endpoint("nixl")
        with pytest.raises(tx.BackendUnavailable, match=r"ucx: /nowhere/libucp.so: cannot open"):
            tx.Endpoint("ucx")
        with tx.Endpoint(["nixl", "ucx", "shm"]) as ep:
            return loop_back(ep), ep.explain(ep.address)

    routes, explanation = spawn(env={"TENSORXFER_UCX_LIBRARY": "/nowhere/libucp.so"}).run(
        lack_everything
    )
    assert routes == ["shm"]
    assert "not nixl: the package is not installed" in explanation
    assert "not ucx: /nowhere/libucp.so" in explanation


@pytest.mark.parametrize(
    ("plugin", "complaint"),
    [("nonesuch", "no plug-in NONESUCH, only .*UCX"), ("libfabric", "its plug-in LIBFABRIC: ")],
)
def test_nixls_plug_in_is_chosen_by_name(spawn, plugin, complaint):
    with pytest.raises(tx.BackendUnavailable, match=complaint):
        spawn(env={"TENSORXFER_NIXL_PLUGIN": plugin}).open("nixl")


def test_auto_loads_neither_for_a_peer_on_this_host(spawn):
    def use_auto(_):
        with tx.Endpoint() as ep:
            return loop_back(ep), libucp.loaded()

    assert spawn(fresh=True).run(use_auto) == (["shm"], [])


@each_backend
def test_the_process_is_left_as_it_was(spawn, backend):
    def caught_signals():
        caught = int(Path("/proc/self/status").read_text().partition("SigCgt:")[2].split()[0], 16)
        return caught % 2 ** (signal.SIGSYS - 1)

    def state():
        return dict(os.environ), caught_signals()

    def held():
        return len(descriptors()) + thread_count()

    def transport_threads():
        return {"tx-service", "tx-ucx", "tx-closing"} & thread_names()

    def use(_):
        with tx.Endpoint(backend) as ep:  # a library keeps a little from its first use
            loop_back(ep)
            assert {host for host, _ in listening_on()} == {"127.0.0.1"}

        assert eventually(lambda: not transport_threads())
        assert state() == untouched
        assert "torch" not in sys.modules
        once = held()
        with tx.Endpoint(backend) as ep:
            loop_back(ep)
        assert eventually(lambda: held() <= once)

    process = spawn(fresh=True)
    untouched = process.run(lambda _: state())
    process.run(use)


@each_backend
def test_no_variable_is_set_under_a_thread_that_may_be_reading_them(spawn, backend):
    def use(_):
        def environ():
            entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
            return list(itertools.takewhile(bool, entries))

        events, before = set(), environ()
        sys.addaudithook(lambda event, _: events.add(event))
        with tx.Endpoint(backend) as ep:
            loop_back(ep)
        assert events.isdisjoint({"os.putenv", "os.unsetenv"})
        assert environ() == before

    spawn(fresh=True).run(use)
    assert not re.search(rb"\0(setenv|putenv|unsetenv)\0", Path(tx._core.__file__).read_bytes())


@each_backend
def test_beside_a_cuda_driver_a_fork_before_the_first_peer_is_fine(
    spawn, cuda_environment, backend
):
    """UCX's CUDA module would call cuInit, after which a child can use neither."""

    def fork_and_use(ep):
        assert cuda.calls()["cuInit"] == 0
        if (child := os.fork()) == 0:
            try:
                os._exit(loop_back(tx.Endpoint(backend)) != [backend])
            finally:
                os._exit(2)
        return os.waitpid(child, 0)[1], loop_back(ep)

    assert spawn(env=cuda_environment).open(backend).run(fork_and_use) == (0, [backend])


def start_reading(ep, ticket):
    """Returns once the first bytes of a huge fetch have arrived."""
    into = marked(2 * HUGE)
    fetch = ep.ifetch(ticket, into=into)
    while into[0] == MARK:
        if fetch.done():
            fetch.wait()
    return fetch


# Over TCP, UCX only emulates reads. That emulation would crash the owner in each of these tests,
# given a heap that MALLOC_PERTURB_ fills with this value.
OVER_TCP = {"UCX_TLS": "tcp", "MALLOC_PERTURB_": "5"}


@pytest.fixture(params=["ucx", "nixl", "system's ucx"])
def over_tcp(request, spawn):
    """Gives a process with an endpoint."""
    origin, _, backend = request.param.rpartition(" ")
    variables = OVER_TCP | ({"TENSORXFER_UCX_LIBRARY": str(system_copy())} if origin else {})
    return lambda: spawn(env=variables).open(backend)


def test_readers_that_die_in_mid_read_cannot_crash_the_owner(over_tcp):
    def read_and_raise(ep, number):
        start_reading(ep, ticket)
        os.kill(os.getpid(), number)

    owner = over_tcp()
    ticket = owner.run(lambda ep: ep.publish(numbered(1, 2 * HUGE)))
    for number in signal.SIGSTOP, signal.SIGKILL:  # with its socket full, and not full
        reader = over_tcp().start(read_and_raise, number)
        os.waitid(os.P_PID, reader.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert owner.run(loop_back)
        reader.kill()
        assert owner.run(loop_back)


@pytest.mark.slow
def test_a_reader_that_closes_in_mid_read_and_stalls_cannot_crash_the_owner(over_tcp):
    def close_and_stall(ep):
        start_reading(ep, ticket)
        ep.close()
        os.kill(os.getpid(), signal.SIGSTOP)

    owner, reader = over_tcp(), over_tcp()
    ticket = owner.run(lambda ep: ep.publish(numbered(1, 2 * HUGE)))
    reader.start(close_and_stall)
    os.waitpid(reader.pid, os.WUNTRACED)
    owner.ep.release(ticket)
    assert eventually(lambda: owner.ep.stats()["registered_bytes"] < HUGE)
    reader.resume()
    reader.result()
    assert owner.run(loop_back)
    reader.kill()
    assert owner.run(loop_back)
    assert owner.exit() == 0


@pytest.mark.slow
@each_backend
def test_it_reads_where_it_can_and_else_pushes(spawn, backend):
    def loopback_bytes():
        return int(Path("/proc/net/dev").read_text().partition("lo:")[2].split()[0])

    def pushes(**options):
        """Pushes take UCX's TCP, and reads take no socket."""
        owner, reader = (spawn(**options).open(backend) for _ in range(2))
        ticket, before = owner.run(lambda ep: ep.publish(numbered(1, HUGE))), loopback_bytes()
        assert reader.run(lambda ep: number_of(ep.fetch(ticket))) == 1
        return loopback_bytes() - before >= HUGE

    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    assert pushes() == (yama.exists() and int(yama.read_text()) > 0)
    assert pushes(direct_copy=False)
    assert pushes(env={"UCX_SHM_DEVICES": "none", "UCX_LOG_LEVEL": "fatal"})


@each_backend
def test_closing_after_a_cancelled_read_needs_no_garbage_collection(spawn, backend):
    def cancel_and_close(_):
        gc.disable()
        source = numbered(1, 2 * HUGE)
        for _ in range(5):  # UCX would sometimes abort
            with tx.Endpoint(backend) as ep:
                start_reading(ep, ep.publish(source)).cancel()
        assert eventually(lambda: not any(name.startswith("socket:") for name in fresh()))

    def fresh():
        return set(descriptors()) - before

    process = spawn(fresh=True)
    before = set(process.run(lambda _: descriptors()))
    process.run(cancel_and_close)


SCRIPT = """
import sys, numpy, tensorxfer as tx
ep, other = tx.Endpoint(sys.argv[1]), tx.Endpoint(sys.argv[1])
for _ in range(3):
    ep.send(numpy.ones(2**20), other.address)
    kept = other.recv()
left_in_flight = other.ifetch(ep.publish(numpy.ones(2**24)))
"""


@each_backend
def test_it_prints_nothing_and_exits_cleanly_with_endpoints_left_open(backend):
    command = [sys.executable, "-c", SCRIPT, backend]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
