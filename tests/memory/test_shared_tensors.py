"""`tx.empty` and `share=True`: who sees which writes, and when a block is used again."""

import contextlib
import fcntl
import mmap
import os
import signal
import sys
import time
from pathlib import Path

import cloudpickle
import ml_dtypes
import numpy as np
import pytest
import torch

import tensorxfer as tx
from tests.conftest import BACKENDS
from tests.support import remote
from tests.support.limits import DESCRIPTORS, MEMORY
from tests.support.messaging import await_stats, connect
from tests.support.processes import descriptors, eventually
from tests.support.stepping import on_routes
from tests.support.tensors import LARGE, SMALL, KiB, MiB, marked, number_of, numbered

# The other processes then do not import this module, and so do not import torch.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


on_one_host = on_routes("shm", "shm-ring", *BACKENDS)
on_shm = on_routes("shm")

RECORD = np.dtype([("id", "<i4"), ("score", ">f8"), ("name", "S3")])


def pooled(number, size=LARGE):
    """A numbered tensor from tx.empty."""
    tensor = tx.empty(size // 8, np.int64)
    tensor[:] = numbered(number, size)
    return tensor


def hold(process, make):
    """Stores `make(ep)` as the process's tensor. It stays there until `drop`."""
    process.run(lambda ep: setattr(remote.kept, "tensor", make(ep)))


def held():
    return remote.kept.tensor


def drop(process):
    process.run(lambda _: delattr(remote.kept, "tensor"))


def number_held_by(process):
    return process.run(lambda _: number_of(held()))


def write(process, number):
    process.run(lambda _: np.copyto(held(), numbered(number, held().nbytes)))


def share(owner, *holders, size=LARGE):
    """Gives each process the owner's new tensor, with number 1. Returns its address there."""
    hold(owner, lambda _: pooled(1, size))
    for holder in holders:
        owner.run(lambda ep, to=holder.address: ep.send(held(), to, share=True))
        hold(holder, lambda ep: ep.recv())
    return owner.run(lambda _: held().ctypes.data)


def is_reused(owner, address, size=LARGE):
    """Whether one of the owner's next tensors gets the block. They overwrite what they get."""
    return owner.run(lambda _: address in [t.ctypes.data for t in [pooled(9, size) for _ in "123"]])


def becomes_reused(owner, address, size=LARGE):
    """A block that has given its pages back is used only after every spare that still has some."""

    def search(_):
        taken = []
        while len(taken) < 32 and address not in [tensor.ctypes.data for tensor in taken]:
            taken.append(tx.empty(size, np.uint8))
        return taken[-1].ctypes.data == address

    return eventually(lambda: owner.run(search))


def shared_bytes(process):
    return process.ep.stats()["shared_bytes"]


def segment_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if "/memfd:tensorxfer (deleted)" in line]


def own_segment_descriptor():
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{number}").startswith("/memfd:tensorxfer "):
                return int(number)
    raise AssertionError("the process has no segment")


def bytes_of(tensor):
    if isinstance(tensor, torch.Tensor):
        packed = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        return packed.reshape(-1).view(torch.uint8).numpy().tobytes()
    return tensor.tobytes()


def scramble(tensor):
    """Gives a contiguous tensor new bytes."""
    flat = tensor.reshape(-1)
    flat = flat.view(torch.uint8).numpy() if isinstance(flat, torch.Tensor) else flat.view(np.uint8)
    flat[:] = np.random.default_rng(flat[:8].tolist()).integers(0, 64, flat.size, np.uint8)
    return tensor


@pytest.fixture
def cross(endpoints):
    """Shares a value between two endpoints of this process. Gives the result and its routes."""
    sender, receiver = endpoints(2)

    def cross(value, **options):
        # The sender of a message that arrives before its receive does not learn of `into`.
        receive = receiver.irecv(**options)
        sent = sender.isend(value, receiver.address, share=True)
        result = receive.wait()
        sent.wait()
        assert sent.routes == receive.routes
        return result, {route: size for route, size in receive.routes.items() if size}

    return cross


def assert_shared(cross, base, view):
    received, routes = cross(view)
    assert (type(received), received.dtype, received.shape) == (type(view), view.dtype, view.shape)
    assert bytes_of(received) == bytes_of(view)
    scramble(base)
    assert bytes_of(received) == bytes_of(view), f"it is a copy, by {routes}"
    assert routes == {"shared": view.nbytes}


# ---- tx.empty ----

DTYPES = [
    *(np.float32, "int8", bool, np.complex128, ">i4", "datetime64[ms]", "U3", RECORD),
    *([("x", "f4", (2,)), ("y", "u1")], ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn),
    *(torch.float32, torch.bfloat16, torch.float8_e5m2, torch.complex64, torch.uint16),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_tensor_of_any_dtype_is_made_in_its_library_and_shared(cross, dtype):
    tensor = tx.empty((6, 10), dtype)
    if isinstance(dtype, torch.dtype):
        assert (type(tensor), tensor.dtype, tensor.is_contiguous()) == (torch.Tensor, dtype, True)
    else:
        assert (type(tensor), tensor.dtype) == (np.ndarray, np.dtype(dtype))
        assert tensor.flags.carray
    assert tensor.shape == (6, 10)
    for view in tensor, tensor[1:4], tensor[:, 2:5], tensor[::2, ::3], tensor.T:
        assert_shared(cross, scramble(tensor), view)


@pytest.mark.parametrize("dtype", [np.float32, RECORD, torch.float32, torch.float8_e5m2], ids=str)
def test_a_shape_is_what_numpy_takes_for_one(cross, dtype):
    scalars = [5, 0, np.int64(5), np.array(5)]
    sequences = [(), (0, 3), [2, 3], torch.Size([2, 3]), np.array([2, 3]), (1,) * 32]
    for shape in scalars + sequences:
        tensor = tx.empty(shape, dtype)
        assert tensor.shape == cross(tensor)[0].shape == np.empty(shape).shape


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "name"),
    [
        (-1, "f4", ValueError, "shape"),
        ((2, -3), torch.float32, ValueError, "shape"),
        ((1,) * 65, "f4", ValueError, "shape"),
        (2.0, "f4", TypeError, "shape"),
        ((2, None), "f4", TypeError, "shape"),
        (None, "f4", TypeError, "shape"),
        ("23", "f4", TypeError, "shape"),
        (2, object, TypeError, "dtype"),
        (2, [("x", object)], TypeError, "dtype"),
        (2, "(2,3)f4", TypeError, "dtype"),
        (2, "T", TypeError, "dtype"),
        (2, torch.qint8, TypeError, "dtype"),
        (2, "abacus", TypeError, "abacus"),
    ],
    ids=str,
)
def test_a_wrong_shape_or_dtype_is_named(shape, dtype, error, name):
    with pytest.raises(error, match=name):
        tx.empty(shape, dtype)


@pytest.mark.parametrize("dtype", ["S", "U", "V0", []], ids=str)
def test_a_dtype_with_no_size_gives_what_numpy_gives(dtype):
    assert tx.empty(3, dtype).dtype == np.empty(3, dtype).dtype


def test_tensors_that_are_alive_together_are_aligned_and_do_not_overlap():
    sizes = [8, 64, 72, 4088, 4096, 4104, 70_000, MiB + 8] * 3
    tensors = [pooled(number, size) for number, size in enumerate(sizes)]
    assert [number_of(tensor) for tensor in tensors] == list(range(len(sizes)))
    assert {tensor.ctypes.data % 64 for tensor in tensors} == {0}


# ---- What is shared ----


@on_one_host
def test_each_side_sees_the_writes_of_the_other(a, b):
    for size in 8, SMALL, 64 * KiB, LARGE:
        hold(a, lambda _, size=size: pooled(1, size))
        receive = b.keep(lambda ep: ep.irecv())
        sent = a.keep(lambda ep: ep.isend(held(), b.address, share=True))
        hold(b, lambda _, receive=receive: receive.wait())
        sent.wait()
        for process, transfer in (a, sent), (b, receive):
            assert process.run(lambda _, one: one.routes, transfer) == {"shared": size}
        write(a, 2)
        assert number_held_by(b) == 2
        write(b, 3)
        assert number_held_by(a) == 3
    assert a.ep.stats()["bytes_sent"]["shared"] == b.ep.stats()["bytes_received"]["shared"] > LARGE


@on_one_host
def test_a_message_shares_its_pooled_tensors_and_copies_the_others(a, b, route):
    def make(_):
        grid = pooled(1).reshape(-1, 1024)
        return {"grid": grid, "columns": grid[:, 5:9], "plain": [numbered(2), numbered(3, LARGE)]}

    hold(a, make)
    receive = b.keep(lambda ep: ep.irecv())
    a.run(lambda ep: ep.send(held(), b.address, share=True))
    hold(b, lambda _: receive.wait())
    a.run(lambda _: [tensor.fill(7) for tensor in [held()["grid"], *held()["plain"]]])
    assert b.run(lambda _: [bool((held()[key] == 7).all()) for key in ("grid", "columns")]) == [
        1,
        1,
    ]
    assert b.run(lambda _: [number_of(tensor) for tensor in held()["plain"]]) == [2, 3]
    expected = route.bytes_by_route(SMALL, LARGE) | {"shared": LARGE + LARGE // 256}
    assert b.run(lambda _: receive.routes) == expected


VIEWS = {
    "row": lambda x: x[3],
    "element": lambda x: x[3, 2, 1, ...],
    "column": lambda x: x[:, 2, 1],
    "long runs": lambda x: x[::2],
    "middle axis": lambda x: x[:, 1:3],
    "last axis": lambda x: x[..., ::2],
    "swapped axes": lambda x: x.swapaxes(0, 2),
    "swapped outer axes": lambda x: x.swapaxes(0, 1),
    "new axes": lambda x: x[None, ::2, None, 1:2, :5, None],
    "reshaped": lambda x: x.reshape(4, 2, 2, 2, -1)[::2],
    "diagonal": lambda x: x.diagonal(),
}
NUMPY_VIEWS = {
    "reversed": lambda x: x[::-1, :, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], (5, 512)),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x[0, 0], 4),
    "other dtype": lambda x: x.view(np.uint8)[:, :, 1:8],
    "field": lambda x: x.view([("a", "i1"), ("b", "<i2"), ("c", "i1")])["b"],
    "in torch": torch.from_numpy,
    "strided in torch": lambda x: torch.from_numpy(x)[:, 1:3, ::2],
    "through a buffer": lambda x: np.frombuffer(memoryview(x), np.int16, 100, 6),
}
TORCH_VIEWS = {
    "expanded": lambda x: x[0, :, :1].expand(3, 4, 7),
    "windows": lambda x: x[0, 0].unfold(0, 4, 2),
    "other dtype": lambda x: x.view(torch.bfloat16)[:, 1],
    "channels last": lambda x: x.reshape(2, 4, 4, 512).permute(0, 3, 1, 2),
    "parameter": lambda x: torch.nn.Parameter(x)[1:],
    "in numpy": lambda x: x.numpy(),
    "strided in numpy": lambda x: x.numpy()[::-1, 1],
    "through dlpack": np.from_dlpack,
}


@pytest.mark.parametrize(
    ("dtype", "view"),
    [
        pytest.param(dtype, view, id=f"{library} {name}")
        for library, dtype, own in [
            ("numpy", np.float32, NUMPY_VIEWS),
            ("torch", torch.float32, TORCH_VIEWS),
        ]
        for name, view in (VIEWS | own).items()
    ],
)
def test_a_view_of_a_pooled_tensor_is_shared(cross, dtype, view):
    base = scramble(tx.empty((8, 4, 512), dtype))
    assert_shared(cross, base, view(base))


def test_a_conjugate_view_arrives_with_its_values_and_leaves_its_base_alone(cross):
    base = tx.empty(100_000, torch.complex64).fill_(1 + 2j)
    plain, conjugate = cross([base, base.conj()])[0]
    assert [set(one.tolist()) for one in (base, plain, conjugate)] == [{1 + 2j}] * 2 + [{1 - 2j}]


def test_tied_and_overlapping_views_stay_tied(cross):
    base = tx.empty((4, 4), np.int64)
    base[:] = 0
    value = [base, base, base[1], base.T, torch.from_numpy(base)]
    whole, again, row, transposed, in_torch = cross(value)[0]
    row[2] = 5
    assert whole[1, 2] == again[1, 2] == transposed[2, 1] == in_torch[1, 2] == base[1, 2] == 5


def test_a_received_torch_tensor_cannot_be_resized_out_of_its_block(cross):
    tensor = tx.empty(16, torch.int64)
    for one in tensor, cross(tensor)[0]:
        with pytest.raises(RuntimeError, match="not resizable"):
            one.resize_(10**6)


def test_an_endpoint_shares_a_tensor_with_itself(endpoints):
    (ep,) = endpoints(1)
    tensor = pooled(1)
    ep.send(tensor, ep.address, share=True)
    ep.recv()[:] = numbered(2, LARGE)
    assert number_of(tensor) == 2


@on_one_host
def test_a_late_receive_gets_the_block_although_the_sender_has_dropped_it(a, b):
    size = LARGE + 512 * KiB
    hold(a, lambda _: pooled(1, size))
    address = a.run(lambda ep: ep.send(held(), b.address, share=True) or held().ctypes.data)
    write(a, 2)
    drop(a)
    assert not is_reused(a, address, size)
    assert b.run(lambda ep: number_of(ep.recv())) == 2


@on_one_host
def test_a_message_that_is_put_back_is_still_shared(a, b):
    hold(a, lambda _: pooled(1))
    hold(b, lambda ep: ep.irecv())
    a.run(lambda ep: ep.send(held(), b.address, share=True))
    await_stats(b, pending_transfers=0)
    drop(b)
    hold(b, lambda ep: ep.recv())
    write(a, 2)
    assert number_held_by(b) == 2


def test_a_receive_that_does_not_match_leaves_the_message_shared(endpoints):
    sender, receiver = endpoints(2)
    tensor = pooled(1)
    sender.send(tensor, receiver.address, share=True)
    with pytest.raises(tx.Mismatch):
        receiver.recv(into=marked(SMALL))
    receiver.recv()[:] = numbered(2, LARGE)
    assert number_of(tensor) == 2


def test_a_tensor_larger_than_the_recv_budget_is_shared(endpoints):
    sender, receiver = endpoints(2, recv_budget=0)
    tensor = pooled(1)
    sent = sender.isend(tensor, receiver.address, share=True)
    receiver.recv()[:] = numbered(2, LARGE)
    sent.wait()
    assert number_of(tensor) == 2


# ---- What is copied ----


@on_one_host
@pytest.mark.parametrize("late", [False, True], ids=["posted first", "arrived first"])
def test_a_receive_with_into_gets_a_copy(a, b, late):
    for size, step in (SMALL, 1), (LARGE, 1), (LARGE, 3):
        hold(a, lambda _, size=size, step=step: pooled(1, size * step)[::step])
        hold(b, lambda _, size=size: marked(size))
        if not late:
            receive = b.keep(lambda ep: ep.irecv(into=held()))
        a.run(lambda ep: ep.send(held(), b.address, share=True))
        if late:
            receive = b.keep(lambda ep: ep.irecv(into=held()))
        assert b.run(lambda _, receive: receive.wait() is held(), receive)
        write(a, 2)
        assert np.array_equal(b.run(lambda _: held()), numbered(1, size * step)[::step])
        assert "shared" not in b.run(lambda _, receive: receive.routes, receive)


def test_a_late_receive_with_into_lets_go_of_the_block(endpoints):
    sender, receiver = endpoints(2)
    size = 5 * MiB
    tensor = pooled(1, size)
    address = tensor.ctypes.data
    sender.send(tensor, receiver.address, share=True)
    del tensor
    assert number_of(receiver.recv(into=marked(size))) == 1
    assert eventually(
        lambda: address in [t.ctypes.data for t in (pooled(2, size), pooled(2, size))]
    )


@pytest.mark.parametrize("equal", [True, False])
def test_tied_targets_compare_the_shared_views_that_have_arrived(endpoints, equal):
    sender, receiver = endpoints(2)
    pairs = tx.empty((50_000, 2), np.int64)
    pairs[:] = np.arange(50_000)[:, None]
    pairs[-1, 1] += not equal
    sender.send([pairs[:, 0], pairs[:, 1]], receiver.address, share=True)
    target = marked(400_000)
    with contextlib.nullcontext() if equal else pytest.raises(tx.Mismatch):
        receiver.recv(into=[target, target])
        assert np.array_equal(target, pairs[:, 0])
    if not equal:
        receiver.recv()[0][0] = -5
        assert pairs[0, 0] == -5, "the failed receive has turned the tensor into a copy"


def test_a_pooled_tensor_can_be_received_into(cross):
    target, seen_by_peer = (tensor := pooled(1)), cross(tensor)[0]
    assert cross(pooled(2), into=target)[0] is target
    assert number_of(seen_by_peer) == 2


def test_a_shared_tensor_can_be_received_into_an_earlier_share_of_itself(cross):
    tensor = pooled(1)
    earlier = cross(tensor)[0]
    assert number_of(cross(tensor, into=earlier)[0]) == number_of(tensor) == 1


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_tensor_is_copied_over_tcp(endpoints, size):
    sender, receiver = endpoints(2, backend="tcp")
    tensor, receive = pooled(1, size), receiver.irecv()
    sender.send(tensor, receiver.address, share=True)
    tensor[:] = 0
    assert (number_of(receive.wait()), receive.routes) == (1, {"tcp": size})


@pytest.mark.parametrize(
    "index",
    [[3, 0, 1], [3, 1], [1, 2], np.s_[1:3], np.s_[:, ::2], np.s_[:, [5, 0]], 2, ...],
    ids=str,
)
@pytest.mark.parametrize("columns", [8, 20_000])
def test_a_part_from_tx_at_is_copied(cross, index, columns):
    tensor = scramble(tx.empty((4, columns), np.int64))
    expected = tensor[index].copy()
    received, routes = cross(tx.at(tensor, index))
    scramble(tensor)
    assert np.array_equal(received, expected)
    assert "shared" not in routes


def test_a_part_from_tx_at_is_copied_beside_the_same_view_that_is_shared(cross):
    tensor = pooled(1)
    for order in 1, -1:
        part, view = cross([tx.at(tensor, np.s_[:100]), tensor[:100]][::order])[0][::order]
        tensor[0] += 1
        assert (part[0] + 1, view[0]) == (tensor[0], tensor[0])


@on_one_host
def test_a_received_tensor_that_is_sent_on_is_copied(a, b):
    share(a, b)
    b.run(lambda ep: ep.send(held(), a.address, share=True))
    returned = a.keep(lambda ep: ep.recv())
    write(a, 2)
    assert (a.run(lambda _: number_of(returned)), number_held_by(b)) == (1, 2)


@on_one_host
def test_without_share_a_message_and_a_fetch_are_copies(a, b):
    for size in SMALL, LARGE:
        hold(a, lambda _, size=size: pooled(1, size))
        a.run(lambda ep: ep.send(held(), b.address))
        ticket = a.run(lambda ep: ep.publish(held()))
        hold(b, lambda ep, ticket=ticket: [ep.recv(), ep.fetch(ticket)])
        write(a, 2)
        assert b.run(lambda _: [number_of(tensor) for tensor in held()]) == [1, 1]
    assert not b.ep.stats()["bytes_received"].get("shared")


@on_routes("shm", "shm-ring")
def test_without_share_the_receiver_copies_from_its_own_mapping(a, b):
    """The sender is stopped, so it cannot write to the ring."""
    connect(a, b)
    hold(b, lambda _: marked(LARGE))
    receive = b.keep(lambda ep: ep.irecv(into=held()))
    b.pause()
    sent = a.keep(lambda ep: ep.isend(pooled(1), b.address))
    a.ep.send(None, b.address, tag="behind the head")
    a.pause()
    b.resume()
    assert eventually(lambda: b.run(lambda _: np.array_equal(held(), numbered(1, LARGE))))
    a.resume()
    sent.wait()
    assert b.run(lambda _: number_of(receive.wait())) == 1
    assert b.ep.stats()["direct_copy_bytes"] == 0


@on_routes(*BACKENDS)
def test_a_backend_registers_a_reused_block_once(a, b):
    size = 7 * MiB
    addresses = set()
    before = a.ep.stats()["cache_misses"]
    for number in range(8):
        b.start(lambda ep: number_of(ep.recv()))
        hold(a, lambda _, number=number: pooled(number, size))
        addresses.add(a.run(lambda ep: ep.send(held(), b.address) or held().ctypes.data))
        drop(a)
        assert b.result() == number
    stats = a.ep.stats()
    # After a stall of seconds a block gives its pages back, and has to be registered again.
    assert stats["cache_misses"] - before <= len(addresses) + 1 < 6
    assert not any(stats["staged_bytes"].values())


# ---- When a block is used again ----


@on_shm
@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])
def test_a_block_is_reused_once_every_holder_has_dropped_it_or_died(peer, size):
    owner, dropper, dying = peer(fresh=True), peer(), peer()
    address = share(owner, dropper, dying, size=size)
    drop(owner)
    assert not is_reused(owner, address, size)
    drop(dropper)
    assert not is_reused(owner, address, size)
    assert number_held_by(dying) == 1
    dying.kill()
    assert becomes_reused(owner, address, size)


@on_one_host
def test_a_block_that_is_received_twice_is_held_until_its_last_view_is_dropped(a, b):
    size = 2 * MiB
    address = share(a, b, size=size)
    a.run(lambda ep: ep.send(held()[:10], b.address, share=True))
    hold(b, lambda ep: ep.recv()[:5])
    drop(a)
    assert not is_reused(a, address, size)
    assert number_held_by(b) == 1
    drop(b)
    assert becomes_reused(a, address, size)


@on_shm
def test_dropping_a_block_does_not_free_its_neighbours(a, b):
    a.run(lambda ep: ep.send([pooled(n, 64) for n in range(100)], b.address, share=True))
    hold(b, lambda ep: ep.recv()[::2])
    a.run(lambda _: len([pooled(999, 64) for _ in range(300)]))
    assert b.run(lambda _: [number_of(tensor) for tensor in held()]) == list(range(0, 100, 2))


@on_shm
def test_a_send_that_is_cancelled_or_never_received_frees_its_block(peer, a):
    size = 6 * MiB
    for budget in 0, 2**30:
        b = peer(recv_budget=budget)
        hold(a, lambda _: pooled(1, size))
        address = a.run(lambda _: held().ctypes.data)

        def send(ep, to=b.address, budget=budget):
            sent = ep.isend(held(), to, share=True)
            sent.wait() if budget else sent.cancel()

        a.run(send)
        drop(a)
        if budget:
            b.ep.close()
        assert becomes_reused(a, address, size)


@on_one_host
def test_closing_the_endpoints_frees_nothing(a, b):
    size = MiB
    address = share(a, b, size=size)
    for process in a, b:
        process.ep.close()
    write(a, 2)
    drop(a)
    assert not is_reused(a, address, size)
    assert number_held_by(b) == 2
    drop(b)
    assert becomes_reused(a, address, size)


@on_shm
@pytest.mark.parametrize("end", ["exit", "kill"])
def test_a_tensor_outlives_its_sender_and_is_unmapped_when_dropped(peer, end):
    a, b = peer(fresh=True), peer()
    before = b.run(lambda _: set(segment_mappings()))
    files = set(os.listdir("/dev/shm"))
    share(a, b)
    a.run(lambda ep: ep.send(pooled(2), b.address, share=True))
    assert a.run(lambda _: not any("/dev/shm" in name for name in descriptors()))
    assert "/dev/shm" not in Path(f"/proc/{a.pid}/maps").read_text()
    getattr(a, end)()
    await_stats(b, connections=0)
    assert (number_held_by(b), b.run(lambda ep: number_of(ep.recv()))) == (1, 2)
    write(b, 3)
    drop(b)
    assert eventually(lambda: b.run(lambda _: set(segment_mappings())) <= before)
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "tensorxfer" in name]


@contextlib.contextmanager
def forked_child(process):
    """Forks the process. The child sleeps until the block ends."""

    def fork(_):
        if (child := os.fork()) == 0:
            time.sleep(120)
            os._exit(0)
        return child

    child = process.run(fork)
    try:
        yield child
    finally:
        os.kill(child, signal.SIGKILL)


@on_shm
@pytest.mark.parametrize("forking", ["owner", "holder", "holder that dies"])
def test_a_block_held_at_a_fork_is_not_reused_while_the_child_lives(peer, forking):
    owner, holder = peer(fresh=True), peer()
    address = share(owner, holder)
    with forked_child(owner if forking == "owner" else holder):
        drop(owner)
        holder.kill() if forking == "holder that dies" else drop(holder)
        assert not is_reused(owner, address)
    assert becomes_reused(owner, address)


@on_shm
def test_a_child_does_not_hold_the_blocks_that_its_parent_receives_later(peer):
    owner, holder = peer(fresh=True), peer()
    share(owner, holder, size=SMALL)
    with forked_child(holder):
        address = share(owner, holder)
        drop(owner)
        holder.kill()
        assert becomes_reused(owner, address)


@on_shm
def test_a_forked_child_has_an_empty_pool_and_shares_from_it(peer, b):
    def fork(ep):
        inherited = pooled(1)
        spare = pooled(2).ctypes.data
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(60)
                with tx.Endpoint() as own:
                    assert own.stats()["shared_bytes"] == 0
                    assert number_of(inherited) == 1
                    own.send([inherited, pooled(3)], b.address, share=True)
                    del inherited
                    own.send([pooled(4), pooled(5)], b.address, share=True)
                status = 0
            finally:
                os._exit(status)
        status = os.waitpid(child, 0)[1]
        overwriting = [pooled(6), pooled(6)]
        return status, number_of(inherited), spare in [one.ctypes.data for one in overwriting]

    assert peer(fresh=True).run(fork) == (0, 1, True)
    assert b.run(lambda ep: [number_of(one) for one in ep.recv() + ep.recv()]) == [1, 3, 4, 5]


# ---- Resources ----


def resources(process):
    return process.run(lambda _: (len(descriptors()), len(segment_mappings())))


@on_shm
def test_descriptors_and_mappings_do_not_grow_with_tensors(a, b):
    share(a, b)
    before = resources(a), resources(b)
    b.start(lambda ep: setattr(remote.kept, "tensor", [ep.recv() for _ in range(3000)]))
    a.run(
        lambda ep: [
            ep.send(pooled(n, 8 + n % 7 * 1000), b.address, share=True) for n in range(3000)
        ]
    )
    b.result()
    assert b.run(lambda _: [number_of(tensor) for tensor in held()]) == list(range(3000))
    for old, new in zip(before, (resources(a), resources(b)), strict=True):
        assert max(np.subtract(new, old)) <= 1  # the pool may have added a segment


@on_shm
def test_descriptors_and_mappings_do_not_grow_with_reconnections(a, b):
    def send_from_new_endpoints(_, count):
        for _ in range(count):
            with tx.Endpoint() as ep:
                ep.send(held(), b.address, share=True)

    hold(a, lambda _: pooled(1, SMALL))
    counts = []
    for count in 1, 20:
        a.run(send_from_new_endpoints, count)
        b.keep(lambda ep, count=count: [ep.recv() for _ in range(count)])
        await_stats(b, connections=0)
        counts.append(resources(a) + resources(b))
    assert max(np.subtract(counts[1], counts[0])) <= 0


@on_shm
def test_a_loop_of_new_tensors_does_not_grow_the_pool(a, b):
    def produce(ep):
        for number in range(200):
            ep.send(pooled(number, 256 * KiB), b.address, share=True)
            assert ep.recv() == number

    before = shared_bytes(a)
    b.start(lambda ep: [ep.send(number_of(ep.recv()), a.address) for _ in range(200)])
    a.run(produce)
    b.result()
    assert shared_bytes(a) - before <= 8 * MiB


@on_shm
def test_neither_side_can_resize_a_segment(a, b):
    def resize(_):
        with open(f"/proc/self/fd/{own_segment_descriptor()}", "r+b") as file:
            for size in 0, mmap.PAGESIZE, 2**40:
                with pytest.raises(PermissionError):
                    file.truncate(size)
            with pytest.raises(PermissionError):
                fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)

    share(a, b)
    for process in a, b:
        process.run(resize)
    assert number_held_by(a) == number_held_by(b) == 1


def pages_of_segment(process):
    return process.run(lambda _: os.fstat(own_segment_descriptor()).st_blocks * 512)


@on_shm
@pytest.mark.slow
def test_an_idle_block_gives_its_pages_back_and_a_held_one_keeps_them(peer, b):
    a = peer(fresh=True)
    share(a, b, size=4 * MiB)
    hold(a, lambda _: pooled(2, 8 * MiB))
    assert shared_bytes(a) == 12 * MiB
    drop(a)
    await_stats(a, shared_bytes=4 * MiB)
    assert number_held_by(b) == 1
    drop(b)
    await_stats(a, shared_bytes=0)
    assert pages_of_segment(a) < MiB
    share(a, b, size=4 * MiB)
    assert (number_held_by(b), shared_bytes(a)) == (1, 4 * MiB)


def test_a_process_with_no_endpoint_gives_pages_back_at_once(spawn):
    process = spawn(fresh=True)
    hold(process, lambda _: pooled(1))
    assert pages_of_segment(process) >= LARGE
    drop(process)
    assert pages_of_segment(process) < MiB


@pytest.mark.parametrize("shape", [2**50, 2**56, 2**63, 2**80, (2**40, 2**40), (0, 2**70)], ids=str)
def test_a_size_that_no_machine_has_is_refused(shape):
    for dtype in np.uint8, torch.float32:
        with pytest.raises(tx.LimitExceeded):
            tx.empty(shape, dtype)
    assert number_of(pooled(1)) == 1


either_limit = pytest.mark.parametrize(
    "limit", [DESCRIPTORS, MEMORY], ids=["descriptors", "memory"]
)


@either_limit
def test_an_owner_at_its_limit_is_told_and_recovers(spawn, limit):
    def allocate(_):
        with limit.applied(0), pytest.raises(tx.LimitExceeded, match=limit.remedy):
            tx.empty(32 * MiB, np.uint8)
        return number_of(pooled(1))

    assert spawn(fresh=True).run(allocate) == 1


def test_an_owner_with_little_address_space_gets_a_smaller_segment(spawn):
    def allocate(_):
        with MEMORY.applied(32 * MiB):
            return len([tx.empty(MiB, np.uint8) for _ in range(8)])

    assert spawn(fresh=True).run(allocate) == 8


@on_shm
@pytest.mark.parametrize(
    ("limit", "spare"),
    [(DESCRIPTORS, 0), (DESCRIPTORS, 1), (MEMORY, 32 * MiB)],
    ids=["no descriptor", "one descriptor", "memory"],
)
def test_a_receiver_that_cannot_map_fails_a_share_but_takes_a_copy_and_recovers(a, b, limit, spare):
    connect(a, b, LARGE)
    hold(a, lambda _: pooled(1))
    with limit.applied_to(b, spare):
        with pytest.raises(tx.LimitExceeded, match=limit.remedy):
            a.run(lambda ep: ep.send(held(), b.address, share=True))
        a.run(lambda ep: ep.send(held(), b.address))
        assert b.run(lambda ep: number_of(ep.recv())) == 1
    a.run(lambda ep: ep.send(held(), b.address, share=True))
    hold(b, lambda ep: ep.recv())
    write(a, 2)
    assert number_held_by(b) == 2


@on_shm
def test_a_sender_with_no_descriptor_left_still_shares_from_its_segment(a, b):
    connect(a, b)
    hold(a, lambda _: pooled(1))
    with DESCRIPTORS.applied_to(a, 0):
        a.run(lambda ep: ep.send(held(), b.address, share=True))
    hold(b, lambda ep: ep.recv())
    write(a, 2)
    assert number_held_by(b) == 2
