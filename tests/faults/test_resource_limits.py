"""Short of threads, descriptors or memory, a call either works or names the limit."""

import asyncio
import contextlib
import ctypes
import functools
import resource
import socket
import threading

import numpy as np
import pytest

import tensorxfer as tx
from tests.conftest import BACKENDS
from tests.support import sandbox
from tests.support.limits import (
    DESCRIPTORS,
    MEMORY,
    THREADS,
    each_limit,
    each_side,
    message_starter,
    settle,
)
from tests.support.messaging import await_stats, connect, isend, port_of, recv, send
from tests.support.processes import descriptors, eventually, listening_on
from tests.support.remote import Remote
from tests.support.tensors import HUGE, LARGE, SMALL, KiB, MiB, marked, number_of, numbered

each_backend = pytest.mark.parametrize("backend", ["shm", "tcp", *BACKENDS])
# UCX maps a peer's queues when it first writes to them, and stalls if it has no address space left.
LIMITS_ON_OPEN_ENDPOINTS = [
    pytest.param(backend, limit, id=f"{backend}-{name}")
    for backend in ("shm", "tcp", *BACKENDS)
    for name, limit in {"threads": THREADS, "descriptors": DESCRIPTORS, "memory": MEMORY}.items()
    if limit is not MEMORY or backend in ("shm", "tcp")
]


@pytest.fixture(scope="module")
def _reused_processes():
    processes = []
    yield processes
    for process in processes:
        process.kill()


@pytest.fixture
def limited(_reused_processes):
    """A process to which any limit applies. It is reused, so its libraries are already loaded."""
    process = _reused_processes.pop() if _reused_processes else THREADS.prepare(Remote())
    yield process
    if process.reusable:
        process.close()
        _reused_processes.append(process)
    else:
        process.kill()


@each_limit
@pytest.mark.parametrize("backend", ["auto", "ucx", "nixl"])
def test_an_endpoint_opens_or_names_the_limit(spawn, backend, limit, capfd):
    def open_with(_, spare):
        before = descriptors()
        try:
            with limit.applied(spare):
                tx.Endpoint(backend).close()
        except (tx.LimitExceeded, tx.BackendUnavailable) as error:
            assert eventually(lambda: descriptors() == before)
            return [error]
        return []

    process = limit.prepare(spawn(fresh=True))
    assert limit.relax_until_success(lambda spare: process.run(open_with, spare)) > 0
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("spare", range(4))
def test_an_endpoint_that_cannot_open_raises_limit_exceeded(limited, spare):
    def open_in_vain(_):
        with DESCRIPTORS.applied(spare), pytest.raises(tx.LimitExceeded, match=DESCRIPTORS.remedy):
            tx.Endpoint()

    limited.run(open_in_vain)


def transfer_under_limit(a, b, limited, limit, backend):
    """Moves from `a` to `b` a first message, a first fetch, and then a larger message."""
    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE)))
    for start, listener in [
        (message_starter(a, b, lambda: numbered(1, LARGE)), b),
        (lambda: [b.keep(lambda ep: ep.ifetch(ticket))], a),
        (message_starter(a, b, lambda: numbered(1, 4 * LARGE)), None),
    ]:
        cannot_accept = limit is DESCRIPTORS and limited is listener  # refusing takes a descriptor
        settle(a, b)
        got = limit.relax_until_transferred(limited, start, skip=cannot_accept)
        assert b.run(outcome, got) == (1, [backend])


def outcome(_, receive):
    return number_of(receive.wait()), list(receive.routes)


def test_a_dialer_with_no_descriptor_names_the_limit_and_keeps_its_other_peers(a, b, peer):
    c = peer()
    connect(a, c, LARGE)
    settle(a, c)
    with DESCRIPTORS.applied_to(a, 0):
        with pytest.raises(tx.LimitExceeded, match=DESCRIPTORS.remedy):
            send(a, b, 1)
        send(a, c, 2, LARGE)
    send(a, b, 3)
    assert [recv(c), recv(b)] == [2, 3]


def test_a_send_that_a_listener_had_no_descriptor_for_is_not_delivered_later(a, b):
    settle(b)
    with DESCRIPTORS.applied_to(b, 0), pytest.raises((tx.TransferTimeout, tx.LimitExceeded)):
        send(a, b, 1, timeout=0.2)
    send(a, b, 2)
    assert recv(b) == 2


def test_a_listener_with_no_descriptor_names_the_limit_and_answers_later(a, peer):
    def names_the_limit():
        with pytest.raises(tx.TransferTimeout) as caught:
            b.ep.recv(timeout=0.01)
        return DESCRIPTORS.remedy in str(caught.value)

    b = peer()
    settle(b)
    with DESCRIPTORS.applied_to(b, 0):
        isend(a, b, 1, LARGE)
        assert eventually(names_the_limit)
    assert recv(b) == 1


@pytest.mark.parametrize("backend", ["ucx", "nixl"])
def test_a_new_endpoint_works_after_ucx_has_stopped_listening(spawn, backend):
    def dial_with_no_descriptor(ep):
        place = min(listening_on() - {("127.0.0.1", port_of(ep.address))})
        with (
            socket.socket() as dialer,
            DESCRIPTORS.applied(0),
            contextlib.suppress(ConnectionError),
        ):
            dialer.connect(place)
            dialer.recv(1)
        assert place not in listening_on()

    a, b = spawn(fresh=True).open(backend), spawn().open(backend)
    settle(a)
    a.run(dial_with_no_descriptor)
    a.open(backend)
    sent = isend(a, b, 1, LARGE)
    assert recv(b) == 1
    sent.wait()


@each_side
@pytest.mark.parametrize(("backend", "limit"), LIMITS_ON_OPEN_ENDPOINTS)
def test_a_transfer_goes_on_or_names_the_limit(limited, spawn, backend, limit, side):
    other = spawn().open(backend)
    limited.open(backend)
    a, b = (limited, other) if side == "sender" else (other, limited)
    transfer_under_limit(a, b, limited, limit, backend)


@each_limit
@pytest.mark.parametrize(("backend", "side"), [("ucx", "sender"), ("nixl", "receiver")])
def test_a_backend_that_a_peer_asks_for_starts_or_names_the_limit(
    spawn, backend, limit, side, capfd
):
    limited, other = limit.prepare(spawn(fresh=True)).open("auto"), spawn().open(backend)
    a, b = (limited, other) if side == "sender" else (other, limited)
    connect(a, b)
    got = limit.relax_until_transferred(limited, message_starter(a, b, lambda: numbered(1, LARGE)))
    assert b.run(outcome, got) == (1, [backend])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("backend", ["ucx", "nixl"])
def test_a_list_falls_back_from_a_backend_that_lacks_descriptors(spawn, backend):
    a, b = spawn().open([backend, "shm"]), spawn(fresh=True).open([backend, "shm"])
    connect(a, b)
    with DESCRIPTORS.applied_to(b, 12):
        sent = isend(a, b, 1, LARGE)
        assert recv(b) == 1
    sent.wait()
    assert a.run(lambda _: sent.routes) == {"shm": LARGE}
    assert f"not {backend}: Could not start UCX: Too many open files" in b.ep.explain(a.address)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_into_needs_no_memory(limited, spawn, backend):
    a, b = spawn().open(backend), limited.open(backend)
    connect(a, b, LARGE)
    into = b.keep(lambda _: marked(HUGE))
    with MEMORY.applied_to(b, HUGE // 16):
        isend(a, b, 1, HUGE)
        assert b.run(lambda ep: ep.recv(into=into) is into)
    assert b.run(lambda _: number_of(into)) == 1


def test_a_receive_that_does_not_fit_names_the_limit_and_keeps_the_message(a, peer):
    b = peer(fresh=True, recv_budget=MiB)
    isend(a, b, 1, HUGE)
    await_stats(b, queued_messages=1)
    with MEMORY.applied_to(b, HUGE // 4), pytest.raises(tx.LimitExceeded, match="memory"):
        recv(b)
    assert recv(b) == 1


def test_a_snapshot_that_does_not_fit_names_the_limit(limited):
    def publish(ep):
        tensor = numbered(1, HUGE)
        with MEMORY.applied(HUGE // 2), pytest.raises(tx.LimitExceeded, match=MEMORY.remedy):
            ep.publish(tensor, copy=True)
        return number_of(ep.fetch(ep.publish(tensor, copy=True)))

    assert limited.open().run(publish) == 1


def test_a_host_name_is_looked_up_or_the_limit_is_named(limited, spawn):
    def send_with(ep, limit, spare):
        try:
            with limit.applied(spare):
                ep.send(1, b.address)
        except tx.TransferError as error:
            return [error]
        return []

    b = spawn().open("tcp", host="localhost")
    for limit in THREADS, DESCRIPTORS:
        a = limited.open("tcp")
        assert limit.relax_until_success(functools.partial(a.run, send_with, limit)) > 0
        assert b.ep.recv() == 1


def test_a_stack_that_does_not_fit_after_all_is_not_blamed_on_the_limit_on_threads(spawn):
    """Another thread may take the address space after the preflight. Here a guard area does."""

    def open_in_vain(_):
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        assert libc.pthread_getattr_default_np(attributes) == 0
        assert libc.pthread_attr_setguardsize(attributes, ctypes.c_size_t(1024 * MiB)) == 0
        assert libc.pthread_setattr_default_np(attributes) == 0
        with MEMORY.applied(512 * MiB), pytest.raises(tx.LimitExceeded, match=r"thread.*ulimit -v"):
            tx.Endpoint()

    spawn(fresh=True).run(open_in_vain)


@pytest.mark.parametrize(
    ("limit", "spare"),
    [(THREADS, 0), (MEMORY, 8 * MiB), (MEMORY, 32 * MiB)],
    ids=["threads", "memory", "stack"],
)
def test_await_with_no_thread_names_the_limit(spawn, limit, spare):
    async def receive(ep):
        threading.stack_size(64 * MiB)
        with limit.applied(spare), pytest.raises(tx.LimitExceeded, match=limit.remedy):
            await ep.irecv()
        later = ep.irecv()
        asyncio.get_running_loop().call_soon(ep.send, 1, ep.address)
        return await later

    process = limit.prepare(spawn(fresh=True)).open()
    assert process.run(lambda ep: asyncio.run(receive(ep))) == 1


@pytest.mark.parametrize("backend", ["auto", "ucx"])
def test_stats_and_close_need_no_descriptor(spawn, backend):
    def look_and_close(ep):
        with DESCRIPTORS.applied(0), ep:
            return ep.stats()["connections"]

    assert spawn(fresh=True).open(backend).run(look_and_close) == 0


@each_backend
def test_ten_thousand_tensors_take_no_descriptors_and_no_locked_memory(spawn, backend):
    count, each_message, large = 10_000, 250, 64 * KiB + 8

    def hold_all(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        sandbox.forbid_locking_memory()
        held, rows = [], np.empty((each_message, large // 8), np.int64)
        with tx.Endpoint(backend) as sender, tx.Endpoint(backend) as receiver:
            for first in range(0, count, each_message):
                rows[:, 0] = np.arange(first, first + each_message)
                tensors = [row if row[0] % 2 else row[: SMALL // 8] for row in rows]
                sent = sender.isend(tensors, receiver.address)
                held += receiver.recv()
                sent.wait()
            assert [tensor[0] for tensor in held] == list(range(count))
            return receiver.stats()["bytes_received"][backend]

    assert spawn(fresh=True).run(hold_all) >= count // 2 * large
