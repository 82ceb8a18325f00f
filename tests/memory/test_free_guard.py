"""The free guard holds a torch storage's memory during a write, whoever frees or replaces it.

The sanitizers run these tests, since a write to freed memory may go unnoticed otherwise.
"""

import os
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch

import tensorxfer as tx
from tests.support.processes import eventually
from tests.support.tensors import KiB, MiB

each_size = pytest.mark.parametrize("size", [64 * KiB, MiB], ids=["inline", "offered"])
CHANGES = {
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "shared": lambda tensor: tensor.share_memory_(),
}
each_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


def filled(size, value):
    return torch.from_numpy(np.full(size, value, np.uint8)).clone()


def is_filled(tensor, value):
    return bool((np.from_dlpack(tensor) == value).all())


@pytest.fixture(params=["shm", "tcp"])
def ep(request):
    with tx.Endpoint(request.param, timeout=30) as endpoint:
        endpoint.send(None, endpoint.address)
        endpoint.recv()
        yield endpoint


@each_size
@each_change
def test_a_change_that_races_the_write_gives_the_right_bytes_or_an_error(ep, size, change):
    for attempt in range(100):
        target, tag = filled(size, 0), attempt
        receive = ep.irecv(into=target, tag=tag)
        sent = ep.isend(filled(size, 7), ep.address, tag=tag)
        for _ in range(attempt * 40):
            pass
        change(target)
        try:
            assert is_filled(receive.wait(), 7)
        except (tx.TransferError, ValueError) as error:
            assert "resized" in str(error)  # noqa: PT017
        sent.wait()


@each_size
@pytest.mark.parametrize("kind", ["irecv", "ifetch"])
def test_a_write_between_the_copy_and_the_swap_of_share_memory_is_an_error(ep, size, kind):
    """It takes the two steps of share_memory_() one at a time."""
    target = filled(size, 0)
    copy = target.clone().untyped_storage()
    if kind == "irecv":
        transfer = ep.irecv(into=target)
        ep.send(filled(size, 7), ep.address)
    else:
        transfer = ep.ifetch(ep.publish(filled(size, 7)), into=target)
    assert eventually(lambda: ep.stats()["pending_transfers"] == 0)
    target.untyped_storage()._swap_data_ptr_(copy)
    with pytest.raises(tx.TransferError, match="resized or moved"):
        transfer.wait()
    if kind == "irecv" and size <= 64 * KiB:
        assert is_filled(ep.recv(), 7)


@each_change
def test_a_target_may_change_once_done_has_said_so(ep, change):
    receive = ep.irecv(into=(target := filled(MiB, 0)))
    ep.send(filled(MiB, 7), ep.address)
    assert eventually(receive.done)
    change(target)
    assert receive.wait() is target


def over_a_slice(array):
    whole = torch.from_numpy(array).untyped_storage()
    return torch.empty(0, dtype=torch.uint8).set_(whole[: whole.nbytes()])


@pytest.mark.parametrize("wrap", [torch.from_numpy, torch.from_dlpack, over_a_slice])
def test_memory_that_a_storage_borrows_is_held_too(wrap):
    owner = weakref.ref(array := np.zeros(MiB, np.uint8))
    target = wrap(array)
    del array
    with tx.Endpoint(timeout=30) as ep:
        receive = ep.irecv(into=target)
        target.share_memory_()
        assert owner() is not None
        ep.send(filled(MiB, 7), ep.address)
        assert is_filled(receive.wait(), 7)
        assert eventually(lambda: owner() is None)


def test_a_storage_is_freed_when_its_slices_were_freed_under_a_transfer():
    owner = weakref.ref(array := np.zeros(3 * MiB, np.uint8))
    whole = torch.from_numpy(array).untyped_storage()
    parts = [
        torch.empty(0, dtype=torch.uint8).set_(whole[n * MiB : (n + 1) * MiB]) for n in range(3)
    ]
    with tx.Endpoint(timeout=30) as ep:
        receive = ep.irecv(into=parts.pop(), tag="last")
        while parts:
            ep.fetch(ep.publish(filled(MiB, 7)), into=parts.pop())
        receive.cancel()
    del array, whole, receive
    assert eventually(lambda: owner() is None)


def test_storages_are_freed_on_several_threads_while_they_are_fetched():
    def publish_and_free(ep):
        for _ in range(50):
            ticket = ep.publish(source := filled(256 * KiB, 7))
            fetch = ep.ifetch(ticket, into=filled(256 * KiB, 0))
            ep.release(ticket)
            source.untyped_storage().resize_(0)
            try:
                outcomes.append(is_filled(fetch.wait(), 7))
            except tx.TicketExpired:
                outcomes.append(True)

    outcomes = []
    with tx.Endpoint("tcp", timeout=30) as ep:
        threads = [threading.Thread(target=publish_and_free, args=[ep]) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert outcomes == [True] * 150


def deleter_after_use(_):
    from tensorxfer._values.arrays import torch_layout

    layout = torch_layout.measure()
    with tx.Endpoint() as ep:
        target = ep.fetch(ep.publish(filled(MiB, 7)), into=filled(MiB, 0))
    assert is_filled(target, 7)
    deleter = torch_layout._read(target.untyped_storage()._cdata + layout.deleter)
    return "torch's" if deleter == layout.plain_deleter else "tensorxfer's"


@pytest.mark.slow
def test_a_setting_turns_the_deleter_exchange_off(spawn):
    assert deleter_after_use(None) == "tensorxfer's"
    process = spawn(env={"TENSORXFER_TORCH_DELETER_EXCHANGE": "Off"})
    assert process.run(deleter_after_use) == "torch's"


@pytest.mark.parametrize("address", [0, 8, 2**47 - 4, 2**63])
def test_a_wrong_guess_at_a_pointer_is_no_crash(address):
    from tensorxfer._values.arrays import torch_layout

    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(LookupError):
        torch_layout._read(address)
    assert len(os.listdir("/proc/self/fd")) == before


@pytest.mark.slow
def test_a_torch_with_an_unknown_layout_works_through_its_public_api(spawn):
    def use(_):
        torch.Tensor._cdata = property(lambda tensor: 8)
        weight = torch.nn.Parameter(torch.ones(MiB))
        loss, value = (weight * weight).sum(), torch.arange(6.0).view(2, 3).T * 1j
        with tx.Endpoint() as ep:
            with pytest.warns(RuntimeWarning, match="public API"):
                ep.send(value.conj(), ep.address)
            warnings.simplefilter("error")
            assert ep.recv().equal(value.conj())
            receive = ep.irecv(into=weight)
            with pytest.raises(RuntimeError, match="not resizable"):
                weight.untyped_storage().resize_(0)
            ep.send(torch.full([MiB], 7.0), ep.address)
            assert receive.wait().eq(7).all()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
            (shrunk := torch.zeros(8)).untyped_storage().resize_(4)
            with pytest.raises(TypeError, match="freed or shrunk"):
                ep.send(shrunk, ep.address)

    spawn(fresh=True).run(use)
