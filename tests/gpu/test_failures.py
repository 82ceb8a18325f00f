"""A transfer that is cancelled, times out or loses its peer ends cleanly, and the next works."""

import pytest

import tensorxfer as tx
from tests.gpu.conftest import on_routes
from tests.gpu.delivery import deliver
from tests.support import gpu
from tests.support.gpu import CUPY, number_of, numbered
from tests.support.messaging import await_stats, hand_over, succeeded
from tests.support.stepping import SIZE, SteppedTransfer
from tests.support.tensors import LARGE, MARK, SMALL, MiB

pytestmark = on_routes("auto", "nccl", "shm", "ucx")


def connect(a, b):
    assert deliver(a, b, lambda: numbered(0, LARGE)).value == (CUPY, 0)


def overwrite(process, tensor):
    process.run(lambda _: (tensor.fill(MARK), gpu.synchronize(0)))


def sent_as_far_as(stage, a, b):
    """The receive has a target only for "streaming", which is detected by the target's bytes."""
    stepped = SteppedTransfer(a, b, "send", gpu, in_place=stage == "streaming")
    stepped.reach(stage)
    return stepped


@pytest.mark.parametrize("stage", ["offered", "pulled", "reading", "streaming"])
def test_a_cancelled_send_arrives_if_and_only_if_it_succeeded(a, b, stage):
    stepped = sent_as_far_as(stage, a, b)
    receive, sent = stepped.reading, stepped.sending
    hand_over(b, a)
    sent.cancel()
    b.resume()
    delivered = succeeded(sent)
    assert not delivered or stage == "streaming"  # only then can the receiver have all the bytes
    overwrite(a, stepped.source)
    size = SIZE if stage == "streaming" else SMALL
    a.keep(lambda ep: ep.isend(numbered(2, size), b.address))
    assert b.run(lambda _: number_of(receive.wait())) == (1 if delivered else 2)


@pytest.mark.parametrize("stage", ["offered", "pulled", "streaming"])
def test_a_cancelled_receive_stops_writing_and_loses_nothing(a, b, stage):
    stepped = SteppedTransfer(a, b, "send", gpu)
    stepped.reach(stage)
    receive, sent, target = stepped.reading, stepped.sending, stepped.target
    hand_over(a, b)
    assert not receive.done()
    receive.cancel()
    a.resume()
    assert not b.run(lambda _: succeeded(receive))
    overwrite(b, target)
    a.keep(lambda ep: ep.isend(numbered(2), b.address))
    assert b.run(lambda ep: [number_of(ep.recv()) for _ in range(2)]) == [1, 2]
    assert succeeded(sent)
    assert b.run(lambda _: gpu.is_marked(target))


def test_a_send_can_be_cancelled_behind_a_slow_kernel(a, b):
    def send_and_cancel(ep):
        source = numbered(1, LARGE)
        with gpu.side_stream() as stream:
            gpu.delay(stream)
            sent = ep.isend(source, b.address)
        sent.cancel()
        delivered = succeeded(sent)
        ep.send(numbered(2), b.address)
        return delivered

    connect(a, b)
    b.start(lambda ep: number_of(ep.recv()))
    delivered = a.run(send_and_cancel)
    assert b.result() == (1 if delivered else 2)


def test_a_fetch_from_a_stopped_owner_times_out_and_can_be_repeated(a, b):
    def fetch_impatiently(ep):
        with pytest.raises(tx.TransferTimeout):
            ep.fetch(ticket, timeout=0.1)

    connect(a, b)
    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE)))
    a.pause()
    b.run(fetch_impatiently)
    a.resume()
    assert b.run(lambda ep: number_of(ep.fetch(ticket))) == 1


def test_a_receive_that_times_out_in_flight_loses_nothing(a, peer, route):
    """Under nccl it aborts the communicator, so the second receive needs a new one."""

    def receive_impatiently(ep):
        with pytest.raises(tx.TransferTimeout):
            ep.recv(timeout=0.2)

    def receive(ep):
        transfer = ep.irecv()
        return number_of(transfer.wait()), list(transfer.routes)

    b = peer(recv_budget=MiB)
    connect(a, b)
    sent = a.keep(lambda ep: ep.isend(numbered(1, LARGE), b.address))
    await_stats(b, queued_messages=1)
    a.pause()
    b.run(receive_impatiently)
    a.resume()
    assert b.run(receive) == (1, [route.gpu])
    sent.wait()


@pytest.mark.parametrize("stage", ["pulled", "reading", "streaming"])
def test_a_sender_is_killed_in_flight(peer, stage):
    a, b, c = peer(fresh=True), peer(), peer()
    stepped = sent_as_far_as(stage, a, b)
    a.kill()
    with pytest.raises(tx.PeerLost):
        stepped.assert_arrives()
    connect(c, b)


@pytest.mark.parametrize("stage", ["offered", "reading", "streaming"])
def test_a_receiver_is_killed_in_flight(peer, stage):
    a, b, c = peer(), peer(fresh=True), peer()
    stepped = sent_as_far_as(stage, a, b)
    b.kill()
    a.resume()
    with pytest.raises(tx.PeerLost):
        stepped.sending.wait()
    connect(a, c)
