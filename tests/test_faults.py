"""A peer that is killed or stopped, at each stage of a transfer and on either side."""

import contextlib
import os
import signal
import time
from unittest import mock

import numpy as np
import pytest
from tensorxfer.backends.lender import Lender
from tensorxfer.backends.pushing_carrier import PushingCarrier
from tensorxfer.memory import arena

import tensorxfer as tx
from tests.flights import SIZE, Flight, exchange, on_every_route, on_routes
from tests.traffic import LARGE, MARK, SMALL, isend, number_of, numbered, port_of, recv


@on_every_route
@pytest.mark.parametrize(
    ("victim", "verb", "turns"),
    [("owner", "send", 1), ("reader", "send", 2), ("reader", "fetch", 5), ("owner", "fetch", 5)],
)
def test_a_peer_is_killed_and_restarted_on_its_port(peer, route, victim, verb, turns):
    doomed, survivor, successor = peer(fresh=True), peer(), peer()
    owner, reader = (doomed, survivor) if victim == "owner" else (survivor, doomed)
    flight = Flight(owner, reader, verb)
    flight.take_turns(turns)
    doomed.kill()
    flight.assert_death_is_noticed(survivor)

    with flight.mark_staying() if victim == "owner" else contextlib.nullcontext():
        successor.open(route.backend, port=port_of(doomed.address))
        exchange(survivor, successor)
    with pytest.raises(tx.PeerLost):
        survivor.ep.send("astray", doomed.address)


@pytest.mark.parametrize("victim", ["owner", "reader"])
@pytest.mark.parametrize("backend", ["ucx", "nixl"])
def test_a_child_that_keeps_ucxs_sockets_open_does_not_hide_a_death(spawn, backend, victim):
    def fork_a_sleeper(_):
        if (child := os.fork()) == 0:
            time.sleep(120)
            os._exit(0)
        return child

    def kill_in_mid_read(_, target, reading):
        os.kill(owner.pid, signal.SIGCONT)
        while target[0] == MARK and not reading.done():
            pass
        os.kill(doomed.pid, signal.SIGKILL)

    owner, reader = (spawn(env={"UCX_TLS": "tcp"}).open(backend) for _ in range(2))
    doomed, survivor = (owner, reader) if victim == "owner" else (reader, owner)
    exchange(owner, reader)
    child = doomed.run(fork_a_sleeper)
    try:
        flight = Flight(owner, reader, "send")
        flight.take_turns(1)
        reader.start(kill_in_mid_read, flight.target, flight.reading)
        doomed.process.wait()
        if victim == "owner":
            reader.result()
        flight.assert_death_is_noticed(survivor)
        assert survivor.run(lambda ep: number_of(ep.fetch(ep.publish(numbered(2, LARGE))))) == 2
        assert survivor.exit() == 0
    finally:
        os.kill(child, signal.SIGKILL)


@on_every_route
def test_a_peer_that_is_stopped_at_any_stage_holds_up_no_other(a, b, peer):
    c, flight = peer(), Flight(a, b, "send")
    for _ in range(6):
        exchange(flight.running, c)
        flight.take_turns(1)
    flight.paused.resume()
    flight.assert_arrives()


def test_a_backend_is_not_blamed_for_an_owner_that_is_stopped_during_its_trial(spawn):
    def stop_at_the_trial(_):
        def stop_and_lend(*args, **terms):
            os.kill(os.getpid(), signal.SIGSTOP)
            lend(*args, **terms)

        lend, Lender._on_try = Lender._on_try, stop_and_lend

    def fetch(ep):
        with mock.patch("tensorxfer.backends.chooser._TRIAL_SECONDS", patience):
            return number_of(ep.fetch(ticket))

    patience = 1.5
    owner, reader = spawn(fresh=True).open("ucx"), spawn().open("ucx")
    owner.run(stop_at_the_trial)
    ticket = owner.run(lambda ep: ep.publish(numbered(1, LARGE)))
    reader.start(fetch)
    os.waitpid(owner.pid, os.WUNTRACED)
    assert not reader.finished(within=patience + 0.5)
    owner.resume()
    assert reader.result() == 1


@on_routes("ucx", "nixl", "ucx-pushed")
def test_a_stopped_reader_loses_the_only_staging_buffer_and_reads_again(peer):
    def allow_one_slot(_):
        mock.patch.object(arena.Arena, "_grow", side_effect=MemoryError("no more")).start()
        arena._PATIENCE_SECONDS = 0.1

    def publish_strided(ep, number):
        return ep.publish(np.repeat(numbered(number, LARGE), 2)[::2])

    def stop_before_reading(ep):
        def stop_and_read(*args):
            stopping.stop()
            os.kill(os.getpid(), signal.SIGSTOP)
            return PushingCarrier.read(*args)

        ep.fetch(first)
        stopping = mock.patch.object(PushingCarrier, "read", stop_and_read)
        stopping.start()
        return number_of(ep.fetch(first))

    owner, stopped, other = peer(fresh=True), peer(), peer()
    owner.run(allow_one_slot)
    first, second = (owner.run(publish_strided, number) for number in (1, 2))
    stopped.start(stop_before_reading)
    os.waitpid(stopped.pid, os.WUNTRACED)
    assert other.run(lambda ep: number_of(ep.fetch(second))) == 2
    stopped.resume()
    assert stopped.result() == 1


@on_routes("shm", "tcp", "ucx", "nixl-pushed")
def test_a_sender_closes_and_exits_before_the_receiver_reads(peer, b):
    a = peer(fresh=True)
    for number, size in enumerate([SIZE, SMALL, LARGE]):
        isend(a, b, number, size)
    a.ep.close()
    assert a.exit() == 0
    assert [recv(b, a.address) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(tx.PeerLost):
        recv(b, a.address)
