"""Over TCP, large tensors take a zero-copy send, and may be sent before they are pulled."""

import signal

import pytest

import tensorxfer as tx
from tests.support import sandbox
from tests.support.messaging import await_stats, connect, isend, recv, send
from tests.support.processes import descriptors, eventually
from tests.support.tensors import HUGE, LARGE, KiB, MiB, marked, number_of, numbered


@pytest.fixture
def tcp(spawn):
    return lambda fresh=False, **options: spawn(fresh=fresh).open("tcp", timeout=30, **options)


def pipes(process):
    return process.run(lambda _: sum(name.startswith("pipe:") for name in descriptors()))


@pytest.mark.parametrize("size", [256 * KiB - 8, 256 * KiB, 8 * MiB, 8 * MiB + 8])
@pytest.mark.parametrize("posted", [True, False], ids=["awaited", "unexpected"])
def test_sizes_around_the_thresholds(tcp, size, posted):
    a, b = tcp(), tcp(recv_budget=0)
    for number in range(3):
        if not posted:
            isend(a, b, number, size)
            await_stats(b, queued_messages=1)
        receive = b.keep(lambda ep: ep.irecv(into=marked(size)))
        if posted:
            send(a, b, number, size)
        assert b.run(lambda _, receive=receive: number_of(receive.wait())) == number


def test_pages_that_are_still_in_the_socket_are_never_taken_for_the_message(tcp):
    a, b = tcp(), tcp()
    connect(a, b)
    receive = b.keep(lambda ep: ep.irecv())
    b.pause()

    def give_up_and_overwrite(ep):
        tensor = numbered(1, 512 * KiB)
        with pytest.raises(tx.TransferTimeout) as raised:
            ep.send(tensor, b.address, timeout=0.2)
        assert raised.value.transfer is None
        tensor[::2] = 0

    a.run(give_up_and_overwrite)
    b.resume()
    send(a, b, 2)
    assert b.run(lambda _: number_of(receive.wait())) == 2


def test_the_pipe_closes_when_idle(tcp):
    a, b = tcp(), tcp()
    before = pipes(a)
    send(a, b, 1, LARGE)
    assert pipes(a) == before + 2
    assert eventually(lambda: pipes(a) == before)
    send(a, b, 2, LARGE)
    assert [recv(b), recv(b)] == [1, 2]


def test_it_copies_where_splicing_is_forbidden(tcp):
    a, b = tcp(fresh=True), tcp()
    a.run(lambda _: sandbox.forbid_splicing())
    before = pipes(a)
    send(a, b, 1, LARGE)
    assert (recv(b), pipes(a)) == (1, before)


def test_a_receiver_that_dies_raises_no_sigpipe(tcp):
    def send_until_lost(ep):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        tensor = numbered(1, HUGE)
        try:
            while True:
                ep.send(tensor, b.address)
        except tx.PeerLost:
            return "survived"

    def receive_and_die(ep):
        target = ep.recv()
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        while True:
            ep.recv(into=target)

    a = tcp(fresh=True)
    for _ in range(5):
        b = tcp(fresh=True).start(receive_and_die)
        assert a.run(send_until_lost) == "survived"
