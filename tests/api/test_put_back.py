"""A message is consumed only when its receive is collected. Until then it can be put back.

Each test lets the message arrive before it abandons the receive, because that order could lose it.
"""

import asyncio
import contextlib
import itertools
import sys

import numpy as np
import pytest

import tensorxfer as tx
from tests.conftest import ROUTES, on_links
from tests.support import tensors
from tests.support.messaging import await_stats, connect, isend, recv, send, take_turns
from tests.support.processes import eventually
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

with_and_without_into = pytest.mark.parametrize("in_place", [False, True], ids=["new", "into"])


def deliver(ep, sender):
    """Has the sender send, and returns once no receive is waiting. It collects nothing."""
    ep.send(None, sender.address, tag="go")
    assert eventually(lambda: ep.stats()["pending_transfers"] == 0)


def send_when_asked(ep, tensors, receiver, size):
    ep.recv(tag="go")
    ep.send(tensors.numbered(1, size), receiver.address)
    ep.send(tensors.numbered(2, size), receiver.address)


async def cancel_its_task(receive, arrive):
    task = asyncio.ensure_future(receive)
    await asyncio.sleep(0)
    arrive()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def cancel_a_task_that_awaits_it(receive, arrive):
    async def await_it():
        return await receive

    await cancel_its_task(await_it(), arrive)


async def wait_for_no_time(receive, arrive):
    arrive()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(receive, 0)


async def leave_a_timeout_block(receive, arrive):
    async def receive_too_late():
        async with asyncio.timeout(None) as block:
            loop = asyncio.get_running_loop()
            loop.call_soon(lambda: (block.reschedule(0), arrive()))
            await receive

    with pytest.raises(TimeoutError):
        await receive_too_late()


async def fail_its_task_group(receive, arrive):
    async def fail():
        async with asyncio.TaskGroup() as group:
            group.create_task(receive)
            await asyncio.sleep(0)
            arrive()
            raise LookupError

    with pytest.raises(Exception, match="TaskGroup"):
        await fail()


CANCELS = [cancel_its_task, cancel_a_task_that_awaits_it, wait_for_no_time]
if sys.version_info >= (3, 11):
    CANCELS += [leave_a_timeout_block, fail_its_task_group]


class PutBack:
    """Tests that tests/gpu also runs, with GPU tensors."""

    tensors = tensors

    @with_and_without_into
    @small_and_large
    def test_a_cancelled_await_puts_its_message_back(self, a, b, size, in_place):
        tensors = self.tensors

        def give_up(ep, cancel):
            target = tensors.marked(2 * size)[::2] if in_place else None
            receive = ep.irecv(into=target)
            asyncio.run(cancel(receive, lambda: deliver(ep, a)))
            with pytest.raises(tx.Cancelled):
                receive.wait()
            if in_place:
                target.fill(MARK)
            return [tensors.number_of(ep.recv()) for _ in range(2)]

        for cancel in CANCELS:
            a.start(lambda ep: send_when_asked(ep, tensors, b, size))
            assert b.run(give_up, cancel) == [1, 2], cancel.__name__
            a.result()

    @with_and_without_into
    @small_and_large
    def test_a_receive_dropped_after_a_timeout_puts_its_message_back(self, a, b, size, in_place):
        tensors = self.tensors

        def give_up(ep):
            receive = ep.irecv(into=tensors.marked(size) if in_place else None)
            with contextlib.suppress(tx.TransferTimeout):
                receive.wait(0)
            deliver(ep, a)
            assert "done" in repr(receive)
            del receive
            return [tensors.number_of(ep.recv(into=tensors.marked(size))) for _ in range(2)]

        a.start(lambda ep: send_when_asked(ep, tensors, b, size))
        assert b.run(give_up) == [1, 2]
        a.result()


class TestOnTheHost(PutBack):
    pass


def timed_out(receive):
    with contextlib.suppress(tx.TransferTimeout):
        receive.wait(0)
    return receive


@with_and_without_into
def test_a_receive_dropped_before_its_message_comes_takes_none(a, b, in_place):
    b.run(lambda ep: timed_out(ep.irecv(into=marked(SMALL) if in_place else None)) is None)
    assert b.ep.stats()["pending_transfers"] == 0
    send(a, b, 1)
    assert recv(b) == 1


@small_and_large
def test_a_dropped_receive_that_nobody_waited_for_fills_its_target(a, b, size):
    target = b.keep(lambda _: marked(size))
    b.run(lambda ep: ep.irecv(into=target) is None)
    send(a, b, 1, size)
    send(a, b, 2, size)
    assert recv(b) == 2
    assert b.run(lambda _: number_of(target)) == 1


@small_and_large
def test_the_message_is_kept_apart_from_a_target_that_is_used_again(a, b, size):
    def overwrite_and_drop(ep):
        receive = timed_out(ep.irecv(into=(target := marked(size))))
        deliver(ep, a)
        target.fill(MARK)
        del receive
        return number_of(ep.recv())

    a.start(lambda ep: send_when_asked(ep, tensors, b, size))
    assert b.run(overwrite_and_drop) == 1
    a.result()


@pytest.mark.parametrize("next_use", ["overwritten", "received into"])
def test_a_message_whose_wait_timed_out_in_mid_transfer_is_kept(peer, a, next_use):
    def use_again_and_drop(ep):
        if next_use == "overwritten":
            target.fill(MARK)
            receives.clear()
            return [number_of(ep.recv()) for _ in range(2)]
        receives[0] = ep.irecv(into=target)
        return [number_of(receives[0].wait()), number_of(ep.recv())]

    b = peer(recv_budget=2**30 if next_use == "overwritten" else 0)
    connect(a, b, LARGE if next_use == "overwritten" else 0)
    target = b.keep(lambda _: marked(LARGE))
    receives = b.keep(lambda ep: [ep.irecv(into=target)])
    b.pause()
    sends = [isend(a, b, 1, LARGE)]
    take_turns(a, b, 1)
    assert b.run(lambda _: "pending" in repr(timed_out(receives[0])))
    a.resume()
    await_stats(b, pending_transfers=0)
    a.run(lambda ep: ep.isend(numbered(2, LARGE), b.address) is None)
    await_stats(b, queued_messages=1)
    assert b.run(use_again_and_drop) == [1, 2]
    sends[0].wait()


def test_dropping_a_receive_runs_no_python_that_ctrl_c_could_interrupt():
    with tx.Endpoint() as ep:
        receive, calls = ep.irecv(), []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        del receive
        sys.setprofile(None)
        assert (calls, ep.stats()["pending_transfers"]) == ([], 0)


@pytest.mark.parametrize("collect", [tx.Transfer.done, tx.Transfer.wait], ids=["done", "wait"])
def test_a_collected_message_does_not_come_again(a, b, collect):
    def collect_and_give_up(ep):
        receive = ep.irecv()
        deliver(ep, a)
        collect(receive)
        asyncio.run(wait_for_no_time(receive, lambda: None))
        first = number_of(receive.wait())
        del receive
        return first, number_of(ep.recv())

    a.start(lambda ep: send_when_asked(ep, tensors, b, SMALL))
    assert b.run(collect_and_give_up) == (1, 2)
    a.result()


@on_links
@with_and_without_into
@small_and_large
def test_order_holds_whichever_receives_are_dropped(a, b, size, in_place):
    """Three receives have their messages, and two more are waiting."""

    def drop_and_collect(ep, dropped):
        receives = {
            n: timed_out(ep.irecv(into=marked(size) if in_place else None)) for n in range(5)
        }
        ep.send(None, a.address, tag="go")
        assert eventually(lambda: ep.stats()["pending_transfers"] == 2)
        for position in dropped:
            del receives[position]
        kept = [*receives.values(), ep.irecv()]
        return [number_of(receive.wait()) for receive in kept[:3]]

    def send_three(ep):
        ep.recv(tag="go")
        for number in range(3):
            ep.send(numbered(number, size), b.address)

    for count in 1, 2, 3:
        for dropped in itertools.permutations(range(3), count):
            a.start(send_three)
            assert b.run(drop_and_collect, dropped) == [0, 1, 2], dropped
            a.result()
            await_stats(b, pending_transfers=0, queued_messages=0, queued_bytes=0)


def test_a_message_that_is_put_back_comes_before_its_senders_death(a, b):
    first = b.keep(lambda ep: [ep.irecv(a.address)])
    second = b.keep(lambda ep: ep.irecv(a.address))
    send(a, b, 1)
    a.ep.close()
    await_stats(b, pending_transfers=0)
    first.clear()
    assert number_of(second.wait()) == 1
    with pytest.raises(tx.PeerLost):
        b.ep.recv(a.address)


def test_a_receive_that_outlives_its_endpoint_keeps_its_message(a, b):
    receive = b.keep(lambda ep: ep.irecv())
    send(a, b, 1)
    await_stats(b, pending_transfers=0)
    b.ep.close()
    b.run(lambda _: asyncio.run(wait_for_no_time(receive, lambda: None)))
    assert number_of(receive.wait()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("route", [ROUTES["shm"]], ids=["shm"])
def test_a_lazy_conjugate_is_applied_once_to_a_message_that_is_put_back(a, b):
    def make():
        import torch

        return torch.from_numpy(np.arange(LARGE // 8) * 1j).conj()

    def drop_and_receive(ep):
        receive = ep.irecv()
        deliver(ep, a)
        del receive
        return ep.recv().equal(make())

    a.start(lambda ep: (ep.recv(tag="go"), ep.send(make(), b.address)))
    assert b.run(drop_and_receive)
    a.result()


@with_and_without_into
def test_a_poll_with_less_time_than_a_message_takes_gets_it(a, b, in_place):
    async def poll(ep):
        target = marked(HUGE) if in_place else None
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                return number_of(await asyncio.wait_for(ep.irecv(into=target), 0.0005))

    sent = isend(a, b, 1, HUGE)
    assert b.run(lambda ep: asyncio.run(poll(ep))) == 1
    sent.wait()
