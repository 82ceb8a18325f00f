"""Who owns received memory, and what happens when Python moves or frees memory under a transfer."""

import contextlib
import gc
import mmap
import signal
import time
import weakref

import numpy as np
import pytest
import torch

import tensorxfer as tx
from tests.support import remote
from tests.support.traffic import await_stats, eventually
from tests.support.values import (
    WAYS,
    MiB,
    address_of,
    allocated,
    assert_equal,
    assert_same,
    complex_counting,
    counting,
    deliver,
    model,
    noise,
    resident,
)

SMALL, LARGE = 6, MiB
each_size = pytest.mark.parametrize("count", [SMALL, LARGE], ids=["inline", "offered"])


# Received tensors


def assortment():
    """Of every size of block, through the native paths and through the adapters."""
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


# The caller's tensors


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
        remote.kept.litter = [np.ones(LARGE, "float32") for _ in range(4)]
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


# Storages that move


def write_to_a_lazy_clone(tensor):
    remote.kept.clone = tensor._lazy_clone()
    tensor.add_(0)  # the writer moves, and the clone is left with the old memory
    remote.kept.clone.zero_()


MOVES = {
    "resize_": lambda tensor: tensor.detach().resize_(16 * tensor.numel()),
    "share_memory_": torch.Tensor.share_memory_,
    "copy-on-write": write_to_a_lazy_clone,
}
LOSSES = {
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "shrunk": lambda tensor: tensor.untyped_storage().resize_(tensor.nbytes - 1),
}
SWAPS = {
    "set_": lambda tensor: tensor.set_(torch.zeros_like(tensor)),
    "data": lambda tensor: setattr(tensor, "data", torch.zeros_like(tensor)),
}
CHANGES = MOVES | LOSSES | SWAPS


def each(changes):
    return pytest.mark.parametrize("name", changes)


def disturb(name, tensor):
    """Changes the tensor, and then writes over whatever memory that has freed."""
    size = tensor.numel()
    CHANGES[name](tensor)
    remote.kept.litter = [torch.full((size,), -1.0) for _ in range(4)]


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
        assert all(bool((one == -1).all()) for one in remote.kept.litter)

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
    """A running copy cannot be held, and may end before the free. Such attempts do not count."""
    noticed = [attempt() for _ in range(4)]
    assert any(noticed) or eventually(attempt, patience=120), "no transfer noticed the free"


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
    """As FSDP does. Nothing crashes, and the frees that were put off do happen."""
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


# Owners that refuse to let go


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
        remote.kept.litter = [np.ones(LARGE, "int32") for _ in range(4)]
        return ticket

    ticket = a.run(publish)
    b.run(lambda ep: assert_same(ep.fetch(ticket), noise("jax", LARGE, dtype="int32")))


# Tensors with no memory of their own


class Wrapper(torch.Tensor):
    """Built as DTensor is: a shape and a dtype, with the data in an attribute."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return cls(function(args[0].inner, *args[1:], **(kwargs or {})))


def fake(use):
    from torch._subclasses import FakeTensorMode

    use(FakeTensorMode().from_tensor(counting(4)))


def after(name, view=lambda tensor: tensor):
    def call(use):
        tensor = counting(4)
        shown = view(tensor)
        LOSSES[name](tensor)
        use(shown)

    return call


def inside(transform):
    return lambda use: transform(lambda x: (use(x), x.sum())[1])(torch.ones(4, 4))


HOLLOW = {
    "freed": after("freed"),
    "freed-view": after("freed", lambda tensor: tensor[2:]),
    "shrunk": after("shrunk"),
    "shrunk-view": after("shrunk", lambda tensor: tensor[1::2]),
    "shrunk-adapter": after("shrunk", lambda tensor: tensor.view(torch.bits16)),
    "wrapper": lambda use: use(Wrapper(counting(4))),
    "wrapper-parameter": lambda use: use(torch.nn.Parameter(Wrapper(counting(4)))),
    "fake": fake,
    "zero-tensor": lambda use: use(torch._efficientzerotensor(4)),
    "vmap": inside(torch.func.vmap),
    "grad": inside(torch.func.grad),
    "functionalize": inside(torch.func.functionalize),
}


def refuse_hollow_tensor(ep, name):
    def use(tensor):
        with pytest.raises(TypeError, match=r'value\["x"\] is a'):
            ep.send({"x": tensor}, ep.address)
        with pytest.raises(TypeError, match=r'value\["x"\] is a'):
            ep.publish({"x": tensor})
        with pytest.raises((TypeError, ValueError), match=r'into\["x"\] is a'):
            ep.irecv(into={"x": tensor})

    HOLLOW[name](use)


@each(HOLLOW)
def test_a_tensor_with_no_memory_is_refused(spawn, name):
    spawn().open().run(refuse_hollow_tensor, name)


def receive_into_lazy_clones(a, b, count, way="posted"):
    def into():
        remote.kept.originals = [torch.zeros(count), torch.zeros(count)]
        clones = [original._lazy_clone() for original in remote.kept.originals]
        remote.kept.bystanders = [remote.kept.originals[0], clones[1]]
        return [clones[0], remote.kept.originals[1]]

    def make():
        return [counting(count)._lazy_clone(), counting(count, 9)]

    def check(got):
        assert_same(got, make())
        assert_same(remote.kept.bystanders, [torch.zeros(count)] * 2)

    deliver(a, b, make, check, into=into, way=way)


@each_size
def test_a_write_to_a_copy_on_write_tensor_leaves_its_twin_alone(a, b, count):
    receive_into_lazy_clones(a, b, count)


@each_size
def test_inference_tensors(a, b, count):
    make = torch.inference_mode()(counting)

    def receive(ep):
        with torch.inference_mode():
            assert_same(ep.recv(into=torch.zeros(count)), counting(count))

    deliver(a, b, lambda: make(count), into=lambda: make(count, -9))
    a.run(lambda ep: ep.send(make(count), b.address))
    b.run(receive)


def test_a_torch_with_no_exchange_table(spawn):
    def remove_table(_):
        del torch.Tensor.__dlpack_c_exchange_api__

    def assert_table_unused(_):
        from tensorxfer._values.arrays.torch import EXCHANGE_TABLE

        assert EXCHANGE_TABLE is None

    def make():
        z = complex_counting(LARGE)
        return [model(0).state_dict(), z.conj(), z.conj().imag, z.view(4, -1).T, torch.empty(0, 2)]

    def blank():
        return [model(1).state_dict(), *(tensor.zero_() for tensor in make()[1:])]

    old = spawn(fresh=True)
    old.run(remove_table)
    for backend in ("shm", "tcp"):
        old.open(backend)
        new = spawn().open(backend)
        for a, b in [(old, new), (new, old)]:
            deliver(a, b, make)
            deliver(a, b, make, into=blank, way="fetch")
        receive_into_lazy_clones(new, old, LARGE)
    for name in HOLLOW:
        old.run(refuse_hollow_tensor, name)
    old.run(assert_table_unused)
