"""With too few threads or descriptors, or too little memory: it carries on, or names the limit."""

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
from tests.support import sandbox
from tests.support.remote import Remote
from tests.support.shortage import (
    DESCRIPTORS,
    MEMORY,
    THREADS,
    each_shortage,
    each_side,
    messages,
    settle,
)
from tests.support.traffic import (
    HUGE,
    LARGE,
    SMALL,
    KiB,
    MiB,
    await_stats,
    connect,
    descriptors,
    eventually,
    isend,
    listening_on,
    marked,
    number_of,
    numbered,
    port_of,
    recv,
    send,
)

each_backend = pytest.mark.parametrize("backend", ["shm", "tcp", "ucx", "nixl"])
# UCX maps a peer's queues when it first writes to them, and stalls if it has no address space left.
IN_MID_LIFE = [
    pytest.param(backend, shortage, id=f"{backend}-{name}")
    for backend in ("shm", "tcp", "ucx", "nixl")
    for name, shortage in {"threads": THREADS, "descriptors": DESCRIPTORS, "memory": MEMORY}.items()
    if shortage is not MEMORY or backend in ("shm", "tcp")
]


@pytest.fixture(scope="module")
def _veterans():
    veterans = []
    yield veterans
    for process in veterans:
        process.kill()


@pytest.fixture
def short(_veterans):
    """A process that any shortage binds. It has served other tests, and so has loaded libraries."""
    process = _veterans.pop() if _veterans else THREADS.prepare(Remote())
    yield process
    if process.reusable:
        process.close()
        _veterans.append(process)
    else:
        process.kill()


@each_shortage
@pytest.mark.parametrize("backend", ["auto", "ucx", "nixl"])
def test_an_endpoint_opens_or_names_the_limit(spawn, backend, shortage, capfd):
    def open_with(_, spare):
        before = descriptors()
        try:
            with shortage.here(spare):
                tx.Endpoint(backend).close()
        except (tx.LimitExceeded, tx.BackendUnavailable) as error:
            assert eventually(lambda: descriptors() == before)
            return [error]
        return []

    process = shortage.prepare(spawn(fresh=True))
    assert shortage.climb(lambda spare: process.run(open_with, spare)) > 0
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("spare", range(4))
def test_an_endpoint_that_cannot_open_raises_limit_exceeded(short, spare):
    def open_in_vain(_):
        with DESCRIPTORS.here(spare), pytest.raises(tx.LimitExceeded, match=DESCRIPTORS.remedy):
            tx.Endpoint()

    short.run(open_in_vain)


def transfer_in_want(a, b, short, shortage, carrier):
    """From `a` to `b`: the first message, the first fetch, and a larger message in mid-life."""
    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE)))
    for start, listener in [
        (messages(a, b, lambda: numbered(1, LARGE)), b),
        (lambda: [b.keep(lambda ep: ep.ifetch(ticket))], a),
        (messages(a, b, lambda: numbered(1, 4 * LARGE)), None),
    ]:
        deaf = shortage is DESCRIPTORS and short is listener  # with none it cannot even refuse
        settle(a, b)
        got = shortage.climb_to_transfer(short, start, first_rung=deaf)
        assert b.run(outcome, got) == (1, [carrier])


def outcome(_, receive):
    return number_of(receive.wait()), list(receive.routes)


def test_a_dialer_with_no_descriptor_names_the_limit_and_keeps_its_other_peers(a, b, peer):
    c = peer()
    connect(a, c, LARGE)
    settle(a, c)
    with DESCRIPTORS.of(a, 0):
        with pytest.raises(tx.LimitExceeded, match=DESCRIPTORS.remedy):
            send(a, b, 1)
        send(a, c, 2, LARGE)
    send(a, b, 3)
    assert [recv(c), recv(b)] == [2, 3]


def test_a_send_that_a_listener_had_no_descriptor_for_is_not_delivered_later(a, b):
    settle(b)
    with DESCRIPTORS.of(b, 0), pytest.raises((tx.TransferTimeout, tx.LimitExceeded)):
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
    with DESCRIPTORS.of(b, 0):
        isend(a, b, 1, LARGE)
        assert eventually(names_the_limit)
    assert recv(b) == 1


@pytest.mark.parametrize("backend", ["ucx", "nixl"])
def test_a_new_endpoint_works_after_ucx_has_stopped_listening(spawn, backend):
    def knock_with_no_descriptor(ep):
        place = min(listening_on() - {("127.0.0.1", port_of(ep.address))})
        with socket.socket() as knock, DESCRIPTORS.here(0), contextlib.suppress(ConnectionError):
            knock.connect(place)
            knock.recv(1)
        assert place not in listening_on()

    a, b = spawn(fresh=True).open(backend), spawn().open(backend)
    settle(a)
    a.run(knock_with_no_descriptor)
    a.open(backend)
    sent = isend(a, b, 1, LARGE)
    assert recv(b) == 1
    sent.wait()


@each_side
@pytest.mark.parametrize(("backend", "shortage"), IN_MID_LIFE)
def test_a_transfer_goes_on_or_names_the_limit(short, spawn, backend, shortage, side):
    other = spawn().open(backend)
    short.open(backend)
    a, b = (short, other) if side == "sender" else (other, short)
    transfer_in_want(a, b, short, shortage, backend)


@each_shortage
@pytest.mark.parametrize(("backend", "side"), [("ucx", "sender"), ("nixl", "receiver")])
def test_a_backend_that_a_peer_asks_for_starts_or_names_the_limit(
    spawn, backend, shortage, side, capfd
):
    short, other = shortage.prepare(spawn(fresh=True)).open("auto"), spawn().open(backend)
    a, b = (short, other) if side == "sender" else (other, short)
    connect(a, b)
    got = shortage.climb_to_transfer(short, messages(a, b, lambda: numbered(1, LARGE)))
    assert b.run(outcome, got) == (1, [backend])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("backend", ["ucx", "nixl"])
def test_a_list_moves_on_from_a_backend_that_has_no_room(spawn, backend):
    a, b = spawn().open([backend, "shm"]), spawn(fresh=True).open([backend, "shm"])
    connect(a, b)
    with DESCRIPTORS.of(b, 12):
        sent = isend(a, b, 1, LARGE)
        assert recv(b) == 1
    sent.wait()
    assert a.run(lambda _: sent.routes) == {"shm": LARGE}
    assert f"not {backend}: Could not start UCX: Too many open files" in b.ep.explain(a.address)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_into_needs_no_memory(short, spawn, backend):
    a, b = spawn().open(backend), short.open(backend)
    connect(a, b, LARGE)
    into = b.keep(lambda _: marked(HUGE))
    with MEMORY.of(b, HUGE // 16):
        isend(a, b, 1, HUGE)
        assert b.run(lambda ep: ep.recv(into=into) is into)
    assert b.run(lambda _: number_of(into)) == 1


def test_a_receive_that_does_not_fit_names_the_limit_and_keeps_the_message(a, peer):
    b = peer(fresh=True, recv_budget=MiB)
    isend(a, b, 1, HUGE)
    await_stats(b, queued_messages=1)
    with MEMORY.of(b, HUGE // 4), pytest.raises(tx.LimitExceeded, match="memory"):
        recv(b)
    assert recv(b) == 1


def test_a_snapshot_that_does_not_fit_names_the_limit(short):
    def publish(ep):
        tensor = numbered(1, HUGE)
        with MEMORY.here(HUGE // 2), pytest.raises(tx.LimitExceeded, match=MEMORY.remedy):
            ep.publish(tensor, copy=True)
        return number_of(ep.fetch(ep.publish(tensor, copy=True)))

    assert short.open().run(publish) == 1


def test_a_host_name_is_looked_up_or_the_limit_is_named(short, spawn):
    def send_with(ep, shortage, spare):
        try:
            with shortage.here(spare):
                ep.send(1, b.address)
        except tx.TransferError as error:
            return [error]
        return []

    b = spawn().open("tcp", host="localhost")
    for shortage in THREADS, DESCRIPTORS:
        a = short.open("tcp")
        assert shortage.climb(functools.partial(a.run, send_with, shortage)) > 0
        assert b.ep.recv() == 1


def test_a_stack_that_does_not_fit_after_all_is_not_blamed_on_the_limit_on_threads(spawn):
    """Another thread may take the room once it has been checked. Here a guard area takes it."""

    def open_in_vain(_):
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        assert libc.pthread_getattr_default_np(attributes) == 0
        assert libc.pthread_attr_setguardsize(attributes, ctypes.c_size_t(1024 * MiB)) == 0
        assert libc.pthread_setattr_default_np(attributes) == 0
        with MEMORY.here(512 * MiB), pytest.raises(tx.LimitExceeded, match=r"thread.*ulimit -v"):
            tx.Endpoint()

    spawn(fresh=True).run(open_in_vain)


@pytest.mark.parametrize(
    ("shortage", "spare"),
    [(THREADS, 0), (MEMORY, 8 * MiB), (MEMORY, 32 * MiB)],
    ids=["threads", "memory", "stack"],
)
def test_await_with_no_thread_names_the_limit(spawn, shortage, spare):
    async def receive(ep):
        threading.stack_size(64 * MiB)
        with shortage.here(spare), pytest.raises(tx.LimitExceeded, match=shortage.remedy):
            await ep.irecv()
        later = ep.irecv()
        asyncio.get_running_loop().call_soon(ep.send, 1, ep.address)
        return await later

    process = shortage.prepare(spawn(fresh=True)).open()
    assert process.run(lambda ep: asyncio.run(receive(ep))) == 1


@pytest.mark.parametrize("backend", ["auto", "ucx"])
def test_stats_and_close_need_no_descriptor(spawn, backend):
    def look_and_close(ep):
        with DESCRIPTORS.here(0), ep:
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
