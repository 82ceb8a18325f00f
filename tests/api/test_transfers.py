"""isend, irecv and ifetch: waiting, cancelling, awaiting, and who holds the memory."""

import asyncio
import contextlib
import itertools
import random
import selectors
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest

import tensorxfer as tx
from tests.conftest import on_links
from tests.support import remote
from tests.support.messaging import (
    await_stats,
    connect,
    hand_over,
    isend,
    recv,
    send,
    succeeded,
    take_turns,
)
from tests.support.processes import eventually
from tests.support.tensors import (
    HUGE,
    LARGE,
    MARK,
    SMALL,
    KiB,
    MiB,
    is_marked,
    marked,
    number_of,
    numbered,
    small_and_large,
)

# The stage that a transfer has reached after this many turns. With the direct copy, the sender has
# already sent its Commit at "streaming".
at_each_stage = pytest.mark.parametrize("turns", [0, 1, 2], ids=["offered", "pulled", "streaming"])


def test_starting_a_transfer_needs_nothing_from_the_peer(a, b):
    ticket = b.ep.publish(numbered(1))
    b.pause()
    transfers = a.keep(lambda ep: [ep.isend(1, b.address), ep.irecv(b.address), ep.ifetch(ticket)])
    assert a.run(lambda _: [(t.done(), t.routes) for t in transfers]) == [(False, {})] * 3


def test_a_wait_that_times_out_cancels_nothing(a, b):
    receive = b.keep(lambda ep: ep.irecv())

    def wait_in_vain(_):
        with pytest.raises(tx.TransferTimeout) as caught:
            receive.wait(0.01)
        return caught.value.transfer is receive, receive.done(), receive.peer

    assert b.run(wait_in_vain) == (True, False, None)
    send(a, b, 1)
    assert number_of(receive.wait()) == 1


@small_and_large
def test_a_transfer_ends_unattended_and_keeps_its_result(a, b, route, size):
    receive, sent = b.keep(lambda ep: ep.irecv()), isend(a, b, 1, size)
    assert eventually(lambda: sent.done() and receive.done())
    sent.cancel()
    receive.cancel()
    assert sent.wait() is None
    assert number_of(receive.wait()) == 1
    assert b.run(lambda _: receive.wait() is receive.wait())
    assert a.run(lambda _: (sent.peer, sent.routes)) == (b.address, route.bytes_by_route(size))
    assert b.run(lambda _: (receive.peer, receive.routes)) == (
        a.address,
        route.bytes_by_route(size),
    )


def test_a_receive_cancelled_before_it_matches_consumes_nothing(a, b):
    first, second = b.keep(lambda ep: ep.irecv()), b.keep(lambda ep: ep.irecv())
    first.cancel()
    first.cancel()
    send(a, b, 1)
    assert not succeeded(first)
    assert number_of(second.wait()) == 1


@small_and_large
def test_a_send_cancelled_while_dialling_is_skipped(a, b, size):
    b.pause()
    sends = [isend(a, b, n, size) for n in range(3)]
    sends[1].cancel()
    assert not succeeded(sends[1])
    b.resume()
    assert [recv(b), recv(b)] == [0, 2]


def test_a_send_cancelled_partway_through_its_inline_bytes_is_skipped(peer, b):
    a = peer(inline_bytes=HUGE)
    connect(a, b)
    b.pause()
    begun, queued = isend(a, b, 1, HUGE), isend(a, b, 2)
    begun.cancel()
    assert not succeeded(begun)
    b.resume()
    assert recv(b) == 2
    assert succeeded(queued)


@at_each_stage
def test_a_cancelled_send_arrives_if_and_only_if_it_succeeded(a, b, turns):
    connect(a, b)
    source = a.keep(lambda _: numbered(1, HUGE))
    receive = b.keep(lambda ep: ep.irecv())
    b.pause()
    sent = a.keep(lambda ep: ep.isend(source, b.address))
    take_turns(a, b, turns)
    hand_over(b, a)
    sent.cancel()
    if sent.done():
        source.fill(MARK)
    b.resume()
    delivered = succeeded(sent)
    source.fill(MARK)
    send(a, b, 2)
    assert b.run(lambda _: number_of(receive.wait())) == (1 if delivered else 2)


@at_each_stage
@pytest.mark.parametrize("in_place", [False, True], ids=["new", "into"])
def test_a_cancelled_receive_stops_writing_and_loses_nothing(a, b, turns, in_place):
    connect(a, b)
    target = b.keep(lambda _: marked(HUGE if in_place else 0))
    receive = b.keep(lambda ep: ep.irecv(into=target if in_place else None))
    b.pause()
    sent = isend(a, b, 1, HUGE)
    take_turns(a, b, turns)
    hand_over(a, b)
    receive.cancel()
    numbers = b.run(lambda _: [number_of(receive.wait())] if succeeded(receive) else [])
    target.fill(MARK)
    a.resume()
    isend(a, b, 2)
    numbers += [recv(b) for _ in range(2 - len(numbers))]
    assert numbers == [1, 2]
    assert succeeded(sent)
    assert b.run(lambda _: is_marked(target))


@pytest.mark.parametrize("turns", [0, 1, 2, 3], ids=["asked", "offered", "pulled", "streaming"])
def test_a_cancelled_fetch_stops_writing_and_can_be_repeated(a, b, turns):
    ticket = a.run(lambda ep: ep.publish(numbered(1, HUGE)))
    b.ep.fetch(a.ep.publish("connect"))
    target = b.keep(lambda _: marked(HUGE))
    a.pause()
    fetch = b.keep(lambda ep: ep.ifetch(ticket, into=target))
    take_turns(b, a, turns)
    hand_over(a, b)
    fetch.cancel()
    assert b.run(lambda _: not succeeded(fetch) or number_of(target) == 1)
    target.fill(MARK)
    a.resume()
    assert b.run(lambda ep: (number_of(ep.fetch(ticket)), is_marked(target))) == (1, True)


@pytest.mark.parametrize(
    ("size", "budget"), [(SMALL, 0), (128 * KiB, 0), (128 * KiB, 2**30), (LARGE, 2**30)]
)
def test_cancelling_at_random_on_both_sides_tears_loses_and_repeats_nothing(a, peer, size, budget):
    b = peer(recv_budget=budget)

    def cancel_at_random(transfer, rng):
        if rng.random() < 0.6:
            for _ in range(rng.choice([0, 1, 3, 10])):
                time.sleep(rng.random() * 2e-4)
            transfer.cancel()

    def send_all(ep):
        rng, delivered = random.Random(1), []
        for first in range(0, 300, 3):
            sources = {n: numbered(n, size) for n in range(first, first + 3)}
            sends = {n: ep.isend(source, b.address) for n, source in sources.items()}
            for n, transfer in sends.items():
                cancel_at_random(transfer, rng)
                delivered += [n] * succeeded(transfer)
                sources[n][:] = 0
        ep.send(numbered(300, size), b.address)
        return delivered

    def receive_all(ep):
        rng, numbers = random.Random(2), []
        targets = [marked(size), marked(size), marked(2 * size)[::2]]
        while 300 not in numbers:
            target = rng.choice([None, *targets])
            transfer = ep.irecv(into=target)
            cancel_at_random(transfer, rng)
            if succeeded(transfer):
                numbers.append(number_of(transfer.wait()))
            if target is not None:
                target[:] = MARK
            assert all(map(is_marked, targets)), "written after its receive was done"
        return numbers[:-1]

    a.start(send_all)
    assert b.run(receive_all) == a.result()


@on_links
def test_a_send_that_cannot_be_stopped_times_out_with_its_live_transfer(a, b):
    size = 128 * KiB  # it fits in the link's buffers, so the sender can send its Commit
    connect(a, b)
    receive = b.keep(lambda ep: ep.irecv())

    def send_impatiently(ep, number):
        with pytest.raises(tx.TransferTimeout) as caught:
            ep.send(numbered(number, size), b.address, timeout=0.3 * number)
        remote.kept.live = caught.value.transfer
        return remote.kept.live is not None

    # A timeout that expires before the receiver's turn withdraws the send, so retry with a longer
    # one.
    for number in itertools.count(1):
        b.pause()
        a.start(send_impatiently, number)
        take_turns(a, b, 2)
        is_live = a.result()
        hand_over(a, b)
        a.resume()
        if is_live:
            break
        assert number < 20
    assert number_of(receive.wait()) == number
    assert a.run(lambda _: remote.kept.live.wait()) is None


@pytest.mark.parametrize("kind", ["isend", "irecv", "ifetch"])
def test_a_dropped_transfer_holds_its_tensor_until_it_ends_and_no_longer(a, b, kind):
    ticket = b.run(lambda ep: ep.publish(numbered(1, LARGE)))

    def start_and_drop(ep):
        tensor = numbered(1, LARGE)
        match kind:
            case "isend":
                ep.isend(tensor, b.address)
            case "irecv":
                ep.irecv(into=tensor)
            case "ifetch":
                ep.ifetch(ticket, into=tensor)
        return weakref.ref(tensor)

    b.pause()
    tensor = a.keep(start_and_drop)
    assert a.run(lambda _: tensor() is not None)
    b.resume()
    if kind == "isend":
        assert recv(b) == 1
    if kind == "irecv":
        send(b, a, 2, LARGE)
    assert a.run(lambda _: eventually(lambda: tensor() is None))
    await_stats(a, pending_transfers=0, failures=0, queued_messages=0)


def test_a_finished_send_holds_no_tensor(a, b):
    def send_and_keep_the_transfer(ep):
        tensor = numbered(1, LARGE)
        transfer, reference = ep.isend(tensor, b.address), weakref.ref(tensor)
        del tensor
        transfer.wait()
        return reference() is None

    assert a.run(send_and_keep_the_transfer)


def test_every_kind_of_transfer_can_be_awaited(a, b):
    async def exchange(ep, other, ticket):
        sizes = [SMALL, MiB] * 10
        results = await asyncio.gather(
            *(ep.irecv(other) for _ in sizes),
            ep.ifetch(ticket),
            *(ep.isend(numbered(n, size), other) for n, size in enumerate(sizes)),
        )
        return [number_of(result) for result in results if result is not None]

    ticket = a.ep.publish(numbered(20, MiB))
    a.start(lambda ep: asyncio.run(exchange(ep, b.address, ticket)))
    b.start(lambda ep: asyncio.run(exchange(ep, a.address, ticket)))
    assert a.result() == b.result() == list(range(21))


def test_cancelling_the_awaiting_task_cancels_the_transfer(a, b):
    async def give_up(ep):
        receive = ep.irecv()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(receive, 0.05)
        return succeeded(receive)

    assert not b.run(lambda ep: asyncio.run(give_up(ep)))
    send(a, b, 1)
    assert recv(b) == 1


def test_an_await_raises_what_the_transfer_failed_with(a):
    async def close_meanwhile(ep):
        asyncio.get_running_loop().call_later(0.05, ep.close)
        await ep.irecv()

    with pytest.raises(tx.Closed):
        a.run(lambda ep: asyncio.run(close_meanwhile(ep)))


def test_an_await_does_not_poll(a, b):
    def await_counting_wake_ups(ep):
        class Selector(selectors.DefaultSelector):
            wake_ups = 0

            def select(self, timeout=None):
                self.wake_ups += 1
                return super().select(timeout)

        selector = Selector()
        with contextlib.closing(asyncio.SelectorEventLoop(selector)) as loop:
            return loop.run_until_complete(ep.irecv()), selector.wake_ups

    b.start(await_counting_wake_ups)
    assert not b.finished(within=0.5)
    a.ep.send("hello", b.address)
    value, wake_ups = b.result()
    assert value == "hello"
    assert wake_ups < 8


def test_an_await_returns_whichever_instruction_the_transfer_ends_at(spawn):
    """At each instruction in turn, the message arrives and the worker thread deals with it."""

    async def await_interrupted_at(ep, step):
        steps, receive = itertools.count(), ep.irecv()

        def arrive():
            tensor = np.zeros(1)
            ep.irecv(tag="last", into=tensor)  # the worker drops this tensor after the other ended
            references = sys.getrefcount(tensor)
            ep.send(step, ep.address)
            ep.send(tensor, ep.address, tag="last")
            assert eventually(lambda: sys.getrefcount(tensor) < references)

        def trace(frame, event, _):
            if not frame.f_globals["__name__"].startswith("tensorxfer"):
                return None
            frame.f_trace_opcodes = True
            if event == "opcode" and next(steps) == step:
                arrive()
            return trace

        task = asyncio.ensure_future(receive)
        sys.settrace(trace)
        await asyncio.sleep(0)
        sys.settrace(None)
        if not (reached := next(steps) > step):
            arrive()
        assert await asyncio.wait_for(task, remote.HANG_TIMEOUT / 2) == step
        return reached

    def at_every_step(ep):
        steps = itertools.count()
        return next(step for step in steps if not asyncio.run(await_interrupted_at(ep, step)))

    assert spawn().open().run(at_every_step) > 20


def test_transfers_run_under_gevent():
    program = """
from gevent import monkey
monkey.patch_all()
import logging, weakref, gevent, numpy as np, tensorxfer as tx
records = []
logging.basicConfig(level=logging.INFO)
logging.getLogger("tensorxfer").addFilter(lambda record: records.append(record) or True)
with tx.Endpoint() as a, tx.Endpoint() as b:
    tensor = np.arange(2**20)
    reference = weakref.ref(tensor)
    a.isend(tensor, b.address)
    del tensor
    assert gevent.spawn(b.irecv().wait).get()[-1] == 2**20 - 1
    while reference() is not None or not records:
        gevent.sleep(0.001)
"""
    ended = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=remote.HANG_TIMEOUT
    )
    assert ended.returncode == 0, ended.stderr
    assert "Connected to" in ended.stderr
