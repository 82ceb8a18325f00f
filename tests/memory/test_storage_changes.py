"""What happens when Python moves or frees a torch storage during a transfer."""

import contextlib
import signal
import time

import pytest
import torch

import tensorxfer as tx
from tests.support import remote
from tests.support.messaging import await_stats
from tests.support.processes import eventually
from tests.support.storages import CHANGES, LARGE, LOSSES, MOVES, disturb, each, each_size
from tests.support.tensors import MiB
from tests.support.values import allocated, assert_equal, assert_same, counting


@each_size
@each(MOVES)
def test_a_storage_that_moves_between_calls(a, b, name, count):
    def send(ep):
        tensor = counting(count)
        ep.send(tensor, b.address)
        disturb(name, tensor)
        ep.send(tensor, b.address)

    def receive(ep):
        target = torch.zeros(count)
        assert_same(ep.recv(into=target), counting(count))
        disturb(name, target.zero_())
        assert_same(ep.recv(into=target), counting(count))

    a.run(send)
    b.run(receive)


@each_size
@each(CHANGES)
def test_a_storage_that_changes_while_published(a, b, name, count):
    def publish(ep):
        tensor = counting(count)
        ticket = ep.publish(tensor)
        disturb(name, tensor)
        return ticket

    def fetch(ep, ticket):
        lost = pytest.raises(tx.TransferError, match="lost its memory")
        with lost if name in LOSSES else contextlib.nullcontext():
            assert_same(ep.fetch(ticket), counting(count))

    b.run(fetch, a.run(publish))


def test_a_published_storage_can_be_freed_and_filled_again(a, b):
    """As FSDP does with each parameter, at each step."""

    def publish(ep):
        tensor = counting(LARGE)
        ticket = ep.publish(tensor[5:])
        disturb("freed", tensor)
        tensor.untyped_storage().resize_(LARGE * 4)
        tensor.copy_(counting(LARGE, 100))
        return ticket

    ticket = a.run(publish)
    b.run(lambda ep: assert_same(ep.fetch(ticket), counting(LARGE, 100)[5:]))


@each(CHANGES)
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_a_storage_that_changes_under_a_pending_send(peer, name, step):
    a, b = peer(), peer(recv_budget=0)

    def offer(ep):
        remote.kept.tensor = counting(LARGE)
        remote.kept.send = ep.isend(
            remote.kept.tensor if step == 1 else remote.kept.tensor[1::step], b.address
        )

    def finish(ep):
        try:
            remote.kept.send.wait()
        except tx.TransferError as error:
            ep.send(str(error), b.address)

    def receive(ep):
        got = ep.recv()
        if isinstance(got, str):
            assert "resized or moved" in got, got
        else:
            assert_same(got, counting(LARGE)[step - 1 :: step])

    a.run(offer)
    await_stats(b, queued_messages=1)
    a.run(lambda _: disturb(name, remote.kept.tensor))
    b.start(receive)
    a.run(finish)
    b.result()


@each_size
@each(CHANGES)
def test_a_storage_that_changes_under_a_pending_receive(a, b, name, count):
    def post(ep):
        remote.kept.target = torch.zeros(count)
        remote.kept.receive = ep.irecv(into=remote.kept.target)
        disturb(name, remote.kept.target)

    def finish(ep):
        try:
            got = remote.kept.receive.wait()
        except (ValueError, tx.TransferError) as error:
            if name in MOVES or "into" not in str(error):
                raise
            got = ep.recv() if name in LOSSES else counting(count)
        assert_same(got, counting(count))
        assert all(bool((one == -1).all()) for one in remote.kept.fillers)

    b.run(post)
    a.run(lambda ep: ep.send(counting(count), b.address))
    b.run(finish)


def test_a_target_that_is_freed_after_its_message_has_matched(peer):
    a, b = peer(), peer(recv_budget=0)

    def post_and_free(ep):
        target = torch.zeros(2 * LARGE)
        remote.kept.receive = ep.irecv(into=target[::2])
        disturb("freed", target)

    def finish(ep):
        with pytest.raises(tx.TransferError, match="resized or moved"):
            remote.kept.receive.wait()
        assert_same(ep.recv(), counting(LARGE))

    a.run(lambda ep: ep.isend(counting(LARGE), b.address) and None)
    await_stats(b, queued_messages=1)
    a.signal(signal.SIGSTOP)
    b.run(post_and_free)
    a.signal(signal.SIGCONT)
    b.run(finish)


def assert_a_free_is_noticed(attempt):
    """Repeats `attempt` until a transfer notices the free. A copy may end before the free."""
    noticed = [attempt() for _ in range(4)]
    assert any(noticed) or eventually(attempt, timeout=120), "no transfer noticed the free"


@pytest.mark.parametrize("side", ["source", "target"])
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_a_storage_that_is_freed_while_its_bytes_are_being_copied(a, b, side, step):
    count = 10 * MiB  # malloc unmaps a block of this size at once

    def publish(ep):
        remote.kept.tensor = counting(count)
        remote.kept.ticket = ep.publish(remote.kept.tensor[::step])
        return remote.kept.ticket

    def fetch(ep, ticket):
        target = torch.zeros(count)
        transfer = ep.ifetch(ticket, into=target[::step])
        while not (target[0] or transfer.done()):
            pass
        if side == "target":
            LOSSES["freed"](target)
        else:
            ep.send("now", a.address)
        try:
            got = transfer.wait()
        except tx.TransferError as error:
            if "resized" not in str(error):
                raise
            return True
        assert side == "target" or torch.equal(got, counting(count)[::step])
        return False

    def free(ep):
        if side == "source":
            ep.recv()
            LOSSES["freed"](remote.kept.tensor)

    def attempt():
        b.start(fetch, a.run(publish))
        a.run(free)
        noticed = b.result()
        a.run(lambda ep: ep.release(remote.kept.ticket))
        return noticed

    b.run(lambda _: torch.zeros(0) is None)  # or the import would count against the owner's timeout
    assert_a_free_is_noticed(attempt)


def test_a_target_that_is_freed_while_an_early_message_is_copied_into_it(a, b):
    count = 5 * MiB

    def free_during_the_copy(ep):
        """False if the copy ended first."""
        target = torch.zeros(2 * count)
        transfer = ep.irecv(into=target[::2])
        while not (target[0] or transfer.done()):
            pass
        LOSSES["freed"](target)
        # The engine checks the target and ends the receive in one step, which `stats` waits for.
        if ep.stats()["pending_transfers"] == 0:
            with contextlib.suppress(tx.TransferError):
                transfer.wait()
                return False
        with pytest.raises(tx.TransferError, match="resized"):
            transfer.wait()
        assert_same(ep.recv(), counting(count))
        return True

    def attempt():
        a.run(lambda ep: ep.send(counting(count), b.address))
        return b.run(free_during_the_copy)

    assert_a_free_is_noticed(attempt)


def test_a_publisher_that_frees_and_regrows_its_storage_during_fetches(a, b):
    """FSDP does this. Nothing crashes, and the deferred frees do happen."""
    count = 16 * MiB

    def publish(ep):
        remote.kept.tensor = torch.ones(count)
        return ep.publish(remote.kept.tensor[::2])  # strided, so the owner's own code reads it

    def churn(ep):
        storage, before = remote.kept.tensor.untyped_storage(), allocated()
        stop = ep.irecv()
        while not stop.done():
            storage.resize_(0)
            time.sleep(0.002)
            storage.resize_(4 * count)
            remote.kept.tensor.fill_(1)
            time.sleep(0.01)
        storage.resize_(0)
        return eventually(lambda: allocated() < before - 2 * count)

    def fetch(ep):
        errors = []
        while len(errors) < 20:
            try:
                assert_equal(ep.fetch(ticket).shape, (count // 2,))
            except tx.TransferError as error:
                errors.append(str(error))
        ep.send("stop", a.address)
        return errors

    ticket = a.run(publish)
    a.start(churn)
    assert all("lost its memory" in error for error in b.run(fetch))
    assert a.result()
