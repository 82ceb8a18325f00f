"""The tests of dead peers and of races, for GPU tensors; and a peer that is only busy."""

import contextlib
import ctypes

import pytest

import tensorxfer as tx
from tests.faults import test_races
from tests.gpu.conftest import as_another_host, on_routes, why_absent
from tests.support import gpu
from tests.support.gpu import CUPY, NUMPY, describe, number_of, numbered
from tests.support.messaging import await_stats, succeeded, take_turns
from tests.support.remote import Remote
from tests.support.stepping import SIZE, SteppedTransfer, exchange
from tests.support.tensors import LARGE


@on_routes("auto", "nccl", "tcp")
class TestOnGpus(test_races.Races):
    tensors = gpu


@pytest.mark.parametrize(
    ("route", "victim"),
    [
        ("auto", "owner"),
        ("auto", "reader"),
        ("nccl", "owner"),
        ("nccl", "reader"),
        ("nixl", "owner"),
        ("tcp", "reader"),
    ],
    indirect=["route"],
)
def test_a_peer_is_killed_in_mid_fetch(peer, victim):
    killed, survivor, other = peer(fresh=True), peer(), peer()
    owner, reader = (killed, survivor) if victim == "owner" else (survivor, killed)
    stepped = SteppedTransfer(owner, reader, "fetch", gpu)
    stepped.reach("streaming")
    killed.kill()
    stepped.assert_death_is_noticed(survivor)
    with stepped.target_stays_marked() if victim == "owner" else contextlib.nullcontext():
        exchange(survivor, other, gpu)


@on_routes("auto", "nccl", "tcp")
def test_a_peer_that_is_stopped_at_any_stage_holds_up_no_other(a, b, peer):
    c = peer()
    SteppedTransfer(a, b, "send", gpu).assert_pause_blocks_no_other_peer(c)


def cross(a, b, turns):
    """Starts a message each way, and gives each side's receive and send.

    After an odd number of turns, `b` is paused and `a` is in the middle of both transfers.
    """

    def start(process, other, number):
        receive = process.keep(lambda ep: ep.irecv(other.address))
        return receive, process.keep(lambda ep: ep.isend(numbered(number, SIZE), other.address))

    exchange(a, b, gpu)
    b.pause()
    at_a = start(a, b, 1)
    a.pause()
    b.resume()
    at_b = start(b, a, 2)
    take_turns(b, a, turns)
    assert a.ep.stats()["queued_messages"] == 1
    assert not any(transfer.done() for transfer in at_a)
    return at_a, at_b


@on_routes("nccl")
@pytest.mark.parametrize("turns", [3, 5])
def test_cancelling_one_direction_leaves_the_other(a, b, turns):
    (receive_a, send_a), (receive_b, send_b) = cross(a, b, turns)
    receive_a.cancel()
    b.resume()
    assert b.run(lambda _: number_of(receive_b.wait())) == 1
    assert a.run(lambda ep: number_of(receive_a.wait() if succeeded(receive_a) else ep.recv())) == 2
    assert succeeded(send_a)
    assert succeeded(send_b)
    exchange(a, b, gpu)


@on_routes("nccl")
def test_a_death_ends_both_directions(a, peer):
    b, c = peer(fresh=True), peer()
    transfers, _ = cross(a, b, 3)
    b.kill()
    for transfer in transfers:
        with pytest.raises(tx.PeerLost):
            a.run(lambda _, transfer: transfer.wait() is None, transfer)
    await_stats(a, connections=0, pending_transfers=0)
    exchange(a, c, gpu)


@pytest.fixture(scope="module", autouse=True)
def around_a_busy_minute(environment):
    """Has peers hold the GIL for a minute, on every route, while the other tests run.

    Yields each process with its endpoints, and the transfers that it started before, during or
    after that minute.
    """

    def start_all(_, endpoints, others, started, number):
        for ep, other in zip(endpoints, others, strict=True):
            value = [numbered(number, LARGE, NUMPY), numbered(number, LARGE)]
            started.extend([ep.irecv(other), ep.isend(value, other)])

    def start_and_hold_the_gil(*args):
        start_all(*args, 1)
        ctypes.PyDLL(None).sleep(60)
        start_all(*args, 2)

    def open_all(direct_copy, wanted):
        backends = [backend for backend in wanted if not why_absent(backend)]
        process = Remote(direct_copy=direct_copy, env=environment | as_another_host())
        stack.callback(process.kill)
        endpoints = process.keep(lambda _: [tx.Endpoint(backend) for backend in backends])
        sides.append((process, endpoints, process.keep(lambda _: [])))
        return *sides[-1], process.run(lambda _: [ep.address for ep in endpoints])

    sides = []
    with contextlib.ExitStack() as stack:
        for setting in (
            (True, ["auto", "nccl", "shm", "tcp", "ucx", "nixl"]),
            (False, ["shm", "ucx", "nixl"]),
        ):
            busy, its_endpoints, its_transfers, to_busy = open_all(*setting)
            waiting, endpoints, transfers, to_waiting = open_all(*setting)
            waiting.run(start_all, endpoints, to_busy, transfers, 1)
            busy.start(start_and_hold_the_gil, its_endpoints, to_waiting, its_transfers)
            waiting.run(start_all, endpoints, to_busy, transfers, 2)
        yield sides


@pytest.mark.slow
def test_a_peer_that_holds_the_gil_for_a_minute_is_not_declared_dead(around_a_busy_minute):
    def finish(_, endpoints, transfers):
        values = [describe(transfer.wait(60)) for transfer in transfers]
        assert values[::2] == [[(NUMPY, n), (CUPY, n)] for n in (1, 2) for _ in endpoints]
        assert [ep.stats()["failures"] for ep in endpoints] == [0] * len(endpoints)

    for process, endpoints, transfers in around_a_busy_minute:
        if process.busy:
            process.result()
        process.run(finish, endpoints, transfers)
