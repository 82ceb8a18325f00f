"""close, Ctrl-C, fork and the end of the interpreter."""

import asyncio
import contextlib
import os
import signal
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorxfer as tx
from tests.conftest import on_links
from tests.support.messaging import connect, isend, recv, send
from tests.support.processes import descriptors, eventually, thread_count
from tests.support.tensors import HUGE, LARGE, SMALL, KiB, number_of, numbered

WEIGHTS_TAG = "tensorxfer.weights/client/name"
CALLS = {
    "send": lambda ep, address, ticket: ep.send(numbered(1, LARGE), address),
    "recv": lambda ep, address, ticket: ep.recv(),
    "fetch": lambda ep, address, ticket: ep.fetch(ticket),
    "explain": lambda ep, address, ticket: ep.explain(address),
    "isend": lambda ep, address, ticket: ep.isend(numbered(1, LARGE), address).wait(),
    "irecv": lambda ep, address, ticket: ep.irecv(address).wait(),
    "ifetch": lambda ep, address, ticket: ep.ifetch(ticket).wait(),
}


def test_close_delivers_what_was_accepted(a, b):
    sizes = [SMALL, 60 * KiB, LARGE] * 20

    def send_and_close(ep):
        with ep:
            for n, size in enumerate(sizes):
                ep.isend(numbered(n, size), b.address)

    a.run(send_and_close)
    assert b.run(lambda ep: [number_of(ep.recv()) for _ in sizes]) == list(range(len(sizes)))


def test_close_waits_for_a_receiver_that_comes_late(a, peer):
    b = peer(recv_budget=0)
    isend(a, b, 1, LARGE)
    a.start(lambda ep: ep.close())
    assert not a.finished(within=0.3)
    assert recv(b) == 1
    a.result()


def test_close_raises_at_its_deadline_and_closes_all_the_same(a, peer):
    b = peer(recv_budget=0)
    sent = isend(a, b, 1, LARGE)
    with pytest.raises(tx.TransferTimeout):
        a.ep.close(timeout=0.05)
    with pytest.raises(tx.Closed):
        sent.wait()
    with pytest.raises(tx.PeerLost):
        b.ep.recv(a.address)


def test_a_close_that_another_thread_cuts_short_does_not_claim_delivery(a, peer):
    b = peer(recv_budget=0)
    connect(a, b)
    isend(a, b, 1, LARGE)

    def close_from_two_threads(ep):
        with ThreadPoolExecutor() as pool:
            first_close = pool.submit(ep.close)
            with pytest.raises(tx.Closed):
                ep.recv()  # blocks until the other thread has begun to close
            with contextlib.suppress(tx.TransferTimeout):
                ep.close(timeout=0)
            return first_close.exception()

    assert isinstance(a.run(close_from_two_threads), tx.TransferError)


def test_two_endpoints_that_close_on_each_others_offers_both_return(peer):
    a, b = peer(recv_budget=0), peer(recv_budget=0)
    isend(a, b, 1, LARGE)
    isend(b, a, 2, LARGE)
    a.start(lambda ep: ep.close())
    assert b.ep.close() is a.result() is None


def fill_link(ep, address):
    """Sends more messages with a weights tag than a link holds, and returns the last send."""
    tensor = numbered(0, 60 * KiB)
    return [ep.isend(tensor, address, tag=WEIGHTS_TAG) for _ in range(500)][-1]


@pytest.mark.parametrize("state", ["in handshake", "stopped", "dead", "not receiving"])
def test_close_does_not_wait_for_a_weights_message(a, peer, state):
    b = peer(recv_budget=0)
    if state != "in handshake":
        first = isend(a, b, 0, LARGE)  # which connects the backend too
        assert recv(b) == 0
        first.wait()
    if state != "not receiving":
        b.pause()
    sent = isend(a, b, 1, HUGE, tag=WEIGHTS_TAG)
    if state == "dead":
        b.kill()
    a.ep.close(timeout=None)
    with pytest.raises((tx.Closed, tx.PeerLost)):  # a peer that runs may hang up first
        sent.wait()


@on_links
def test_close_does_not_wait_for_a_link_that_weights_messages_fill(a, b):
    connect(a, b)
    b.pause()
    send(a, b, 1)
    send(a, b, 2, tag=WEIGHTS_TAG)
    last = a.keep(lambda ep: fill_link(ep, b.address))
    a.ep.close(timeout=None)
    with pytest.raises(tx.Closed):
        last.wait()
    b.resume()
    assert [recv(b), recv(b, tag=WEIGHTS_TAG)] == [1, 2]


@on_links
@pytest.mark.parametrize("tag", [0, "tensorxfer.other"])
def test_close_waits_for_other_sends_beside_weights_messages(a, peer, tag):
    b = peer(recv_budget=0)
    isend(a, b, 1, LARGE, tag=WEIGHTS_TAG)
    isend(a, b, 2, LARGE, tag=tag)
    with pytest.raises(tx.TransferTimeout, match=f"1 of its sends .* of their {LARGE} bytes"):
        a.ep.close(timeout=0.05)


def test_close_waits_for_other_bytes_in_a_socket_that_weights_messages_share(spawn):
    def send_until_the_socket_is_full(ep):
        ep.send(None, b.address, tag=WEIGHTS_TAG)
        while (sent := ep.isend(numbered(1, 60 * KiB), b.address)).done():
            pass
        sent.cancel()

    a, b = spawn().open("tcp"), spawn().open("tcp")
    connect(a, b)
    b.pause()
    a.run(send_until_the_socket_is_full)
    with pytest.raises(tx.TransferTimeout, match="its peers had not taken"):
        a.ep.close(timeout=0.05)


def test_close_does_not_wait_for_the_bytes_of_a_cancelled_send(spawn):
    a, b = spawn().open("tcp"), spawn().open("tcp")
    connect(a, b)
    b.pause()
    sent = isend(a, b, 1, LARGE)
    sent.cancel()
    with pytest.raises(tx.Cancelled):
        sent.wait()
    a.ep.close(timeout=0.05)


def test_close_ends_pending_receives_and_fetches(a, b):
    ticket = b.ep.publish("value")
    b.pause()

    def close_under_them(ep):
        with ThreadPoolExecutor() as pool:
            names = "recv", "fetch", "irecv", "ifetch"
            calls = [pool.submit(CALLS[name], ep, b.address, ticket) for name in names]
            assert eventually(lambda: ep.stats()["pending_transfers"] == len(calls))
            ep.close()
            return [type(call.exception()) for call in calls]

    assert a.run(close_under_them) == [tx.Closed] * 4


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_closed_endpoint_raises_closed(call):
    with tx.Endpoint() as ep:
        ticket = ep.publish("value")
    ep.close()
    ep.release(ticket)
    with pytest.raises(tx.Closed):
        call(ep, ep.address, ticket)
    with pytest.raises(tx.Closed):
        ep.publish("value")


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_an_ended_endpoint_frees_all_but_its_received_tensors(spawn, route, ending):
    def live_and_end(_):
        def held():
            return descriptors(), thread_count()

        before = held()
        ep, tensor = tx.Endpoint(route.backend), numbered(1, LARGE)
        ep.isend(numbered(2, LARGE), ep.address)
        received = [ep.fetch(ep.publish(tensor)), ep.recv()]
        published = weakref.ref(tensor)
        del tensor
        if ending == "closed":
            ep.close()
        else:
            del ep
        assert eventually(lambda: held() == before and published() is None, 10)
        return list(map(number_of, received))

    assert spawn(direct_copy=route.direct_copy, fresh=True).run(live_and_end) == [1, 2]


def test_an_exception_in_a_with_block_is_not_hidden_by_the_close():
    def fail_with_a_send_pending(to):
        with tx.Endpoint(timeout=None) as ep:
            ep.isend(numbered(1, LARGE), to)
            raise KeyError

    with tx.Endpoint(recv_budget=0) as receiver, pytest.raises(KeyError):
        fail_with_a_send_pending(receiver.address)


def interrupt(call, *args):
    """Returns whether Ctrl-C interrupted the call.

    The signal comes from another thread, which runs only if the call has released the GIL.
    """
    with contextlib.suppress(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        call(*args)
        return False
    return True


def test_every_blocking_call_answers_ctrl_c(peer, b):
    a, ticket = peer(timeout=None), b.ep.publish("value")
    b.pause()
    for name in CALLS:
        assert a.run(lambda ep, name: interrupt(CALLS[name], ep, b.address, ticket), name)
    assert a.run(lambda ep: interrupt(ep.close))


def test_ctrl_c_withdraws_a_send_and_a_receive(a, peer):
    b = peer(recv_budget=0)
    assert b.run(lambda ep: interrupt(ep.recv))
    assert a.run(lambda ep: interrupt(ep.send, numbered(1, LARGE), b.address))
    isend(a, b, 2)
    assert recv(b) == 2


def test_ctrl_c_reaches_a_call_that_waits_behind_another_thread(a):
    def wait_second(ep):
        with ThreadPoolExecutor() as pool:
            first = pool.submit(ep.recv, tag="first")
            assert eventually(lambda: ep.stats()["pending_transfers"] == 1)
            interrupted = interrupt(ep.recv)
            ep.send("done", ep.address, tag="first")
            return interrupted, first.result()

    assert a.run(wait_second) == (True, "done")


def in_fork(function):
    """Whether the function runs to its end in a forked child."""
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def test_a_forked_child_has_a_closed_endpoint_and_harms_nothing(spawn, b, route):
    a = spawn(direct_copy=route.direct_copy, fresh=True).open([route.backend, route.link])
    send(b, a, 1, LARGE)
    ticket = a.run(lambda ep: ep.publish(numbered(2, LARGE)))

    def fork(ep):
        received, pending = ep.recv(), ep.irecv()

        def child():
            standard_streams = {os.readlink(f"/proc/self/fd/{number}") for number in range(3)}
            sockets = [
                name for name in set(descriptors()) - standard_streams if name.startswith("socket:")
            ]
            if route.backend in ("ucx", "nixl"):  # UCX keeps its sockets, and cannot start again
                with pytest.raises(tx.BackendUnavailable, match="forked while UCX was running"):
                    tx.Endpoint(route.backend)
            else:
                assert not sockets
            for call in CALLS.values():
                with pytest.raises(tx.Closed):
                    call(ep, b.address, ticket)
            for call in pending.wait, lambda: ep.publish(1):
                with pytest.raises(tx.Closed):
                    call()
            for call in pending.cancel, lambda: ep.release(ticket), ep.close:
                with contextlib.suppress(tx.Closed):
                    call()
            assert number_of(received) == 1
            received[:] = 0
            with tx.Endpoint(route.link) as own:
                own.send(own.fetch(ticket), a.address)

        return in_fork(child), number_of(received), number_of(pending.wait())

    assert a.run(fork) == (True, 1, 2)
    send(a, b, 3, LARGE)
    assert recv(b) == 3


def test_a_child_that_is_forked_before_the_first_peer_uses_the_same_route(peer, route):
    def fork(ep):
        def child():
            with tx.Endpoint(route.backend) as own:
                own.send(numbered(1, LARGE), ep.address)

        receive = ep.irecv()
        return in_fork(child), number_of(receive.wait()), receive.routes

    assert peer(fresh=True).run(fork) == (True, 1, {route.backend: LARGE})


def test_a_forked_child_does_not_keep_its_dead_parent_alive(peer, b):
    a = peer(fresh=True)
    connect(a, b)

    def fork_a_sleeper(_):
        if (child := os.fork()) == 0:
            time.sleep(120)
            os._exit(0)
        return child

    child = a.run(fork_a_sleeper)
    try:
        a.kill()
        with pytest.raises(tx.PeerLost):
            b.ep.recv(a.address)
    finally:
        os.kill(child, signal.SIGKILL)


def test_the_interpreter_delivers_what_it_can_as_it_exits(peer, b, capfd):
    a = peer(fresh=True)
    connect(a, b)
    a.ep.publish(numbered(0, LARGE))
    a.keep(lambda ep: [ep.irecv(), ep.isend(numbered(1, LARGE), b.address)])
    send(a, b, 2)
    assert (a.exit(), capfd.readouterr().err) == (0, "")
    assert [recv(b), recv(b)] == [1, 2]


def test_the_interpreter_exits_though_a_send_cannot_end(peer, b, capfd):
    a = peer(fresh=True, timeout=None)
    connect(a, b)
    b.pause()
    isend(a, b, 1, HUGE)
    assert (a.exit(), capfd.readouterr().err) == (0, "")


def test_the_interpreter_exits_under_daemon_threads(peer, capfd):
    def leave_threads(ep):
        async def await_one():
            await ep.irecv(tag="never")

        def persist(call):
            while True:
                with contextlib.suppress(tx.TransferError):
                    call()

        ticket = ep.publish(numbered(1, LARGE))
        calls = ep.recv, ep.recv, lambda: ep.fetch(ticket), lambda: asyncio.run(await_one())
        for call in calls:
            threading.Thread(target=persist, args=[call], daemon=True).start()

    a = peer(fresh=True, timeout=None)
    a.run(leave_threads)
    assert eventually(lambda: a.ep.stats()["pending_transfers"] >= 3)
    assert (a.exit(), capfd.readouterr().err) == (0, "")
