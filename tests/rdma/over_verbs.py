"""ucx, nixl and auto over a real RDMA driver. `make test-rdma` runs this file in a virtual machine.

The machine is emulated and slow, so the tensors are small, and each process serves many tests.
"""

import contextlib
import itertools
import mmap
import os
import resource
import stat
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorxfer as tx
from tensorxfer import _core
from tensorxfer._system import libucp, rdma
from tests.rdma.hosts import Host, packets, read_by_the_device
from tests.support.messaging import isend, port_of, recv
from tests.support.processes import eventually
from tests.support.remote import ROOT
from tests.support.tensors import MiB, number_of, numbered

PACKAGES = Path(sysconfig.get_path("platlib"))
WHEELS_UCX = str(PACKAGES / "libucx/lib/libucp.so.0")
DEVICE_NODE = Path("/dev/infiniband/uverbs0")

by_name_and_by_auto = pytest.mark.parametrize("auto", [False, True], ids=["named", "auto"])


@pytest.fixture(scope="session", autouse=True)
def _prepare_the_guest():
    if not Path("/dev/.io").is_dir():
        pytest.exit("These tests change the machine that they run on. Use `make test-rdma`.", 2)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin
    # Tests give up root, but not its group, and go on importing.
    for folder in PACKAGES, ROOT, Path(os.__file__).parent:
        for parent in folder.resolve().parents:
            parent.chmod(parent.stat().st_mode | stat.S_IRGRP | stat.S_IXGRP | stat.S_IXOTH)


@pytest.fixture(scope="session")
def system_verbs():
    """NIXL's own libibverbs drives only Mellanox's devices. This puts the system's in its place."""
    (folder := Path(tempfile.mkdtemp())).chmod(0o755)
    (bundled,) = PACKAGES.glob(f"{libucp.nixl_package()}.libs/libibverbs-*")
    (folder / bundled.name).symlink_to("/usr/lib/x86_64-linux-gnu/libibverbs.so.1")
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.fixture(scope="module", params=["ucx", "nixl"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def _running(backend):
    hosts = []
    yield hosts
    assert [host.exit() for host in hosts] == [0] * len(hosts)
    assert [host.take_output() for host in hosts] == [""] * len(hosts)


@pytest.fixture
def hosts(_running, backend, system_verbs):
    """Two hosts, on which "auto" takes the test's backend. They must print nothing."""

    def start(_):
        host = Host(**system_verbs)
        if backend == "nixl":
            host.run(lambda _: delattr(_core, "start_ucx"))  # as if built without UCX's headers
        return host

    with ThreadPoolExecutor() as pool:
        _running += pool.map(start, range(2 - len(_running)))
    hosts = list(_running)
    yield hosts
    for host in hosts:
        if host.reusable:
            host.close()
            host.become_root()
        else:
            host.kill()
            _running.remove(host)
    assert [host.take_output() for host in hosts] == ["", ""]
    assert [host.pinned_bytes() for host in _running] == [0] * len(_running)


def open_all(hosts, backend, **options):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda host: host.open(backend, **options), hosts))


def send_across(a, b, make, into=lambda: None):
    """Sends a numbered tensor, or a list of them. Returns the numbers, and the routes."""

    def receive(ep):
        transfer = ep.irecv(a.address, into=into())
        value = transfer.wait()
        tensors = value if isinstance(value, list) else [value]
        return [number_of(tensor) for tensor in tensors], transfer.routes

    b.start(receive)
    a.run(lambda ep: ep.send(make(), b.address))
    return b.result()


def read(a, b, backend, make, size=MiB, **options):
    """Like `send_across`, and checks that the RDMA device read the bytes. Returns the numbers."""
    with read_by_the_device(size):
        numbers, routes = send_across(a, b, make, **options)
    assert routes == {backend: size}
    return numbers


def strided(tensor):
    return np.repeat(tensor, 2)[::2]


def mapped_read_only(tensor):
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        tensor.tofile(file)
        return np.memmap(file, tensor.dtype, "r")


def staged(host):
    return host.ep.stats()["staged_bytes"]


@by_name_and_by_auto
def test_every_kind_of_memory_is_read_by_the_device(hosts, backend, auto):
    a, b = open_all(hosts, "auto" if auto else backend, inline_bytes=0)
    assert f"host memory: {backend}, over RDMA on rxe0" in b.ep.explain(a.address)

    before = staged(a)
    assert read(a, b, backend, lambda: numbered(1, MiB)) == [1]
    assert read(b, a, backend, lambda: numbered(2, MiB), into=lambda: numbered(0, MiB)) == [2]
    assert staged(a) | {"small": 0} == before | {"small": 0}  # the trial read is small

    size = 5 * MiB  # more than one bounce buffer
    gaps = {"into": lambda: strided(numbered(0, size))}
    assert read(a, b, backend, lambda: strided(numbered(3, size)), size, **gaps) == [3]
    assert staged(a)["strided"] == before["strided"] + size
    assert read(a, b, backend, lambda: mapped_read_only(numbered(4, MiB))) == [4]
    small = read(a, b, backend, lambda: [numbered(n, 80) for n in range(256)], 256 * 80)
    assert small == list(range(256))

    published = a.keep(lambda _: numbered(5, MiB))
    ticket = a.ep.publish(published)
    with read_by_the_device(2 * MiB):
        assert b.run(lambda ep: number_of(ep.fetch(ticket))) == 5
        a.run(lambda _: np.copyto(published, numbered(6, MiB)))
        assert b.run(lambda ep: number_of(ep.fetch(ticket))) == 6
    a.ep.release(ticket)
    with pytest.raises(tx.TicketExpired):
        b.ep.fetch(ticket)


def test_auto_starts_one_backend_when_a_peer_needs_it_and_opens_no_port(hosts, backend):
    a, b = open_all(hosts, "auto")
    isend(a, a, 1, MiB)
    assert recv(a) == 1
    assert send_across(a, b, lambda: numbered(2, 80)) == ([2], {"tcp": 80})
    for host in hosts:
        assert host.run(lambda _: rdma.opened()) == {}

    assert read(a, b, backend, lambda: numbered(3, MiB)) == [3]
    for host in hosts:
        assert host.run(lambda _: rdma.opened()) == {"rxe0": 1}
        assert len(host.run(lambda _: libucp.loaded())) == 1
        assert host.listening_ports() == {port_of(host.address)}


def test_an_address_that_is_used_again_gives_the_new_bytes(hosts, backend):
    """A key that outlived its memory would go on reading the old pages, with no error."""
    a, b = open_all(hosts, backend)

    def allocated(number):
        return numbered(number, MiB)

    def mapped(number):
        tensor = np.frombuffer(mmap.mmap(-1, MiB), np.int64)
        tensor[:] = numbered(number, MiB)
        return tensor

    def send_until_reused(ep, make):
        addresses = []
        while len(addresses) == len(set(addresses)):
            tensor = make(len(addresses))
            addresses.append(tensor.ctypes.data)
            ep.send(tensor, b.address)
            del tensor
            assert eventually(lambda: ep.stats()["registered_bytes"] == 0)
            assert len(addresses) < 32
        ep.send(None, b.address)

    def receive_all(ep):
        for number in itertools.count():
            if (tensor := ep.recv()) is None:
                return
            assert number_of(tensor) == number

    for make in allocated, mapped:
        with read_by_the_device(2 * MiB):
            b.start(receive_all)
            a.run(send_until_reused, make)
            b.result()


def test_memory_stays_pinned_until_it_is_freed(hosts, backend):
    a, b = open_all(hosts, backend)
    size = 2 * MiB
    held = a.keep(lambda _: [numbered(1, size)])
    assert read(a, b, backend, lambda: held[0], size) == [1]
    misses, pinned = a.ep.stats()["cache_misses"], a.pinned_bytes()
    assert read(a, b, backend, lambda: held[0], size) == [1]
    assert a.ep.stats()["cache_misses"] == misses
    held.clear()
    assert eventually(lambda: a.pinned_bytes() <= pinned - size)


@by_name_and_by_auto
def test_too_little_lockable_memory_leaves_rdma_out(hosts, backend, auto):
    hosts[0].become_nobody(lockable=8 * MiB)  # the kernel's default
    a, b = open_all(hosts, "auto" if auto else backend)
    before = packets()
    for sender, receiver in (a, b), (b, a):
        arrived = send_across(sender, receiver, lambda: numbered(1, MiB))
        assert arrived == ([1], {"tcp" if auto else backend: MiB})
    assert packets() == before
    assert "RLIMIT_MEMLOCK is 8192 KiB" in a.ep.explain(b.address)
    assert "over RDMA" not in b.ep.explain(a.address)
    assert not auto or "at the peer, RLIMIT_MEMLOCK" in b.ep.explain(a.address)


@pytest.mark.parametrize("spare", [0, 4 * MiB], ids=["least", "moderate"])
def test_what_may_not_be_locked_is_staged(hosts, backend, spare):
    for host in hosts:
        host.become_nobody(lockable=rdma.LEAST_LOCKABLE + spare)
    a, b = open_all(hosts, "auto")
    for size in MiB, 5 * MiB:
        before = [staged(host)["over_limit"] for host in hosts]
        assert read(a, b, backend, lambda size=size: numbered(1, size), size) == [1]
        grown = [staged(host)["over_limit"] - was for host, was in zip(hosts, before, strict=True)]
        assert [by >= size for by in grown] == [size > spare] * 2


def test_auto_takes_tcp_if_one_side_may_not_open_the_device(hosts, backend, request):
    request.addfinalizer(lambda: DEVICE_NODE.chmod(0o666))
    DEVICE_NODE.chmod(0o600)
    hosts[0].become_nobody(lockable=resource.RLIM_INFINITY)
    a, b = open_all(hosts, "auto")
    assert send_across(a, b, lambda: numbered(1, MiB)) == ([1], {"tcp": MiB})
    assert f"not {backend}: this process may not open" in a.ep.explain(b.address)
    assert f"not {backend}: at the peer, this process may not open" in b.ep.explain(a.address)
    assert b.run(lambda _: rdma.opened()) == {}


def test_a_peer_is_killed_while_it_is_read(hosts, backend):
    a, b = open_all(hosts, backend)
    assert read(a, b, backend, lambda: numbered(1, MiB)) == [1]
    before = packets()
    isend(a, b, 2, 16 * MiB)
    b.start(lambda ep: number_of(ep.recv(a.address)))
    assert eventually(lambda: packets() > before + 100)
    a.kill()
    with contextlib.suppress(tx.PeerLost):  # on a busy machine, the read may have won
        assert b.result() == 2
    with pytest.raises(tx.PeerLost):
        recv(b, a.address)
    isend(b, b, 3, MiB)
    assert recv(b) == 3


def test_auto_takes_tcp_if_no_library_drives_the_device_and_says_why(request):
    with ThreadPoolExecutor() as pool:
        hosts = list(pool.map(lambda _: Host(TENSORXFER_UCX_LIBRARY=WHEELS_UCX), range(2)))
    for host in hosts:
        request.addfinalizer(host.kill)
    a, b = open_all(hosts, "auto")
    assert send_across(a, b, lambda: numbered(1, MiB)) == ([1], {"tcp": MiB})
    explanation = b.ep.explain(a.address)
    assert "not ucx: there is no InfiniBand module in this UCX" in explanation
    assert "not nixl: NIXL's libibverbs has no provider for rxe0" in explanation
    assert [host.take_output() for host in hosts] == ["", ""]


def test_doctor_names_the_device_or_the_reason():
    with read_by_the_device(MiB):
        output = subprocess.check_output([sys.executable, "-m", "tensorxfer.bench", "doctor"])
    report = " ".join(output.decode().split())
    assert "ucx over RDMA works device: rxe0" in report
    assert "nixl over RDMA does not work why: NIXL's libibverbs has no provider" in report
