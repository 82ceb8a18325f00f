"""A transfer keeps the caller's memory alive while it needs it, and no longer."""

import gc
import mmap
import weakref

import numpy as np
import pytest
import torch

from tests.support import remote
from tests.support.storages import LARGE, each_size
from tests.support.values import assert_equal, assert_same, complex_counting, counting, noise


@each_size
@pytest.mark.parametrize("dtype", [torch.float32, torch.bits16], ids=["native", "adapter"])
def test_tensors_are_left_resizable_and_unreferenced(a, count, dtype):
    def use(ep):
        source, target = counting(count).view(dtype), torch.zeros(count).view(dtype)
        array = np.ones(count)
        ep.send([source, array], ep.address)
        ep.recv(into=[target, array])
        ep.release(ep.publish([source, array]))

        array.resize(2 * count, refcheck=False)
        for tensor in (source, target):
            tensor.untyped_storage().resize_(0)
        references = [weakref.ref(one) for one in (source, target, array)]
        del source, target, array, tensor
        assert_equal([reference() is None for reference in references], [True] * 3)

    a.run(use)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_a_dropped_source_lives_until_it_has_been_read(peer, library):
    a, b = peer(), peer(recv_budget=0)

    def offer(ep):
        ep.isend(noise(library, LARGE), b.address)
        ticket = ep.publish(noise(library, LARGE))
        gc.collect()
        remote.kept.fillers = [np.ones(LARGE, "float32") for _ in range(4)]
        return ticket

    ticket = a.run(offer)
    b.run(lambda ep: assert_same([ep.recv(), ep.fetch(ticket)], [noise(library, LARGE)] * 2))


@each_size
def test_a_fetch_reads_the_memory_as_it_is_then_unless_it_is_a_snapshot(a, b, count):
    def views(z):
        return [z, z.conj(), z.conj().imag, z[::2]]

    def publish(ep):
        z = complex_counting(count)
        tickets = ep.publish(views(z)), ep.publish(views(z), copy=True)
        z *= 2
        return tickets

    live, snapshot = a.run(publish)
    b.run(lambda ep: assert_same(ep.fetch(live), views(complex_counting(count) * 2)))
    b.run(lambda ep: assert_same(ep.fetch(snapshot), views(complex_counting(count))))


def owned_by_numpy():
    owner = np.zeros(LARGE, "float32")
    return owner[1:], lambda: owner.resize(8 * LARGE, refcheck=False)


def owned_by_mmap():
    owner = mmap.mmap(-1, LARGE * 4)
    return np.ndarray(LARGE - 1, "float32", owner), owner.close


def owned_by_bytearray():
    owner = bytearray(LARGE * 4)
    return np.ndarray(LARGE - 1, "float32", owner), owner.clear


@pytest.mark.parametrize("owned", [owned_by_numpy, owned_by_mmap, owned_by_bytearray])
@pytest.mark.parametrize("use", ["isend", "publish", "irecv"])
def test_an_owner_cannot_free_memory_until_its_use_has_ended(peer, owned, use):
    def run(ep):
        array, free = owned()
        expected = noise("numpy", LARGE - 1)
        if use == "irecv":
            pending = ep.irecv(into=array)
        else:
            array[:] = expected
            pending = ep.isend(array, ep.address) if use == "isend" else ep.publish(array)
        with pytest.raises((BufferError, ValueError), match=r"cannot (be re-sized|resize|close)"):
            free()

        if use == "publish":
            assert_same(ep.fetch(pending), expected)
            ep.release(pending)
        elif use == "isend":
            assert_same(ep.recv(), expected)
            pending.wait()
        else:
            ep.send(expected, ep.address)
            assert_same(pending.wait(), expected)
        free()

    peer(recv_budget=0).run(run)


@pytest.mark.parametrize("fate", ["deleted", "donated"])
def test_a_published_jax_array_keeps_its_values(a, b, fate):
    def publish(ep):
        import jax

        array = noise("jax", LARGE, dtype="int32")
        ticket = ep.publish(array)
        if fate == "deleted":
            array.delete()
        else:
            jax.jit(lambda x: x + 1, donate_argnums=0)(array).block_until_ready()
        remote.kept.fillers = [np.ones(LARGE, "int32") for _ in range(4)]
        return ticket

    ticket = a.run(publish)
    b.run(lambda ep: assert_same(ep.fetch(ticket), noise("jax", LARGE, dtype="int32")))
