"""Who owns the memory of received tensors, and how the pool reuses it."""

import gc

import numpy as np
import pytest
import torch

from tests.support.processes import eventually
from tests.support.storages import SMALL
from tests.support.tensors import MiB
from tests.support.values import (
    WAYS,
    address_of,
    assert_equal,
    assert_same,
    counting,
    deliver,
    noise,
    resident,
)


def assortment():
    """Tensors of every block size, for both the native paths and the adapters."""
    kinds = [("numpy", "uint8"), ("numpy", ">i2"), ("torch", "uint8"), ("torch", "bits16")]
    sizes = [1, 3, 65, 5001, 70_001, 300_001]
    return [noise(library, n, dtype=dtype, seed=n) for library, dtype in kinds for n in sizes]


@pytest.mark.parametrize("way", WAYS)
def test_received_tensors_are_aligned_writable_and_not_resizable(a, b, way):
    def check(got):
        for array in got:
            assert_equal(address_of(array) % 64, 0)
            if isinstance(array, np.ndarray):
                assert array.flags.writeable
                assert array.flags.c_contiguous
                with pytest.raises(ValueError, match="does not own"):
                    array.resize(2 * array.size, refcheck=False)
            else:
                assert array.is_contiguous()
                with pytest.raises(RuntimeError, match="not resizable"):
                    array.untyped_storage().resize_(2 * array.nbytes)
        for array, expected in zip(got, assortment(), strict=True):
            assert_same(array, expected)  # although those before it have been overwritten
            array.view("uint8" if isinstance(array, np.ndarray) else torch.uint8)[:] = 0

    deliver(a, b, assortment, check, way=way)


def test_received_tensors_outlive_later_messages_and_the_endpoints(a, b):
    def make():
        return [*assortment(), noise("jax", 70_001)]

    def receive(ep):
        views = [array[:] for array in ep.recv()]
        gc.collect()
        ep.recv()
        ep.close()
        assert_same(views, make())

    a.run(lambda ep: ep.send(make(), b.address))
    b.start(receive)
    a.run(lambda ep: ep.send([np.zeros(one.nbytes, "uint8") for one in make()], b.address))
    a.close()
    b.result()


def test_an_endpoint_copies_what_it_sends_to_itself(a):
    def loop(ep):
        value = assortment()
        ep.send(value, ep.address)
        for got in (ep.recv(), ep.fetch(ep.publish(value))):
            assert_same(got, value)
            assert not set(map(address_of, got)) & set(map(address_of, value))

    a.run(loop)


def test_a_small_tensor_keeps_no_large_block(a, b):
    def receive(ep):
        got = ep.recv()
        ep.close()  # or the pool would keep the block
        small, before = got[::2], resident()
        del got
        assert before - resident() > 60 * MiB
        assert_same(small, [counting(SMALL), counting(20_000)])

    a.run(lambda ep: ep.send([counting(SMALL), counting(16 * MiB), counting(20_000)], b.address))
    b.run(receive)


def test_the_pool_reuses_a_freed_block_and_returns_it_when_idle(a, b):
    def idle(ep):
        before = resident()
        assert ep.stats()["pool_bytes"] >= 32 * MiB
        assert eventually(lambda: ep.stats()["pool_bytes"] == 0 and before - resident() > 30 * MiB)

    addresses = {deliver(a, b, lambda: counting(8 * MiB), address_of) for _ in range(3)}
    assert len(addresses) == 1
    b.run(idle)


def test_a_contiguous_transfer_into_a_tensor_takes_no_block(a, b):
    def check(got):
        assert_same(got, counting(8 * MiB))

    deliver(a, b, lambda: counting(8 * MiB), check, into=lambda: torch.zeros(8 * MiB))
    assert [one.run(lambda ep: ep.stats()["pool_bytes"]) for one in (a, b)] == [0, 0]
