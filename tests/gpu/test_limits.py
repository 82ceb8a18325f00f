"""Exhaustion and endings, with tensors on GPUs."""

import contextlib
import functools
import threading

import pytest

import tensorxfer as tx
from tests.faults.test_endings import ctrl_c, pending, resume_during_shutdown
from tests.gpu import kit
from tests.gpu.conftest import on_routes, on_stand_in
from tests.support import cuda
from tests.support.remote import PATIENCE
from tests.support.shortage import DESCRIPTORS, THREADS, each_side, messages, settle
from tests.support.traffic import LARGE, connect, eventually

OUT_OF_MEMORY = 2  # as a CUresult


@on_stand_in
@each_side
@pytest.mark.parametrize("shortage", [THREADS, DESCRIPTORS], ids=["threads", "descriptors"])
@on_routes("auto")
def test_a_transfer_goes_on_or_names_the_limit(spawn, route, shortage, side, capfd):
    """Not with too little address space, out of which the stand-in makes its devices."""
    short = shortage.prepare(spawn(fresh=True)).open(route.backend)
    other = spawn().open(route.backend)
    a, b = (short, other) if side == "sender" else (other, short)
    connect(a, b)
    b.run(lambda _: kit.number_of(kit.numbered(0)))
    for size in LARGE, kit.SEVERAL_SLOTS:
        start = messages(a, b, functools.partial(kit.numbered, 1, size))
        got = shortage.climb_to_transfer(short, start)
        assert b.run(lambda _, got: kit.describe(got.wait()), got) == (kit.CUPY, 1)
    assert capfd.readouterr().err == ""


@on_stand_in
@on_routes("auto")
def test_a_failed_receive_frees_its_new_tensor_though_no_thread_can_start(spawn, a, route):
    def send_behind_a_slow_kernel(ep):
        tensor = kit.numbered(1, LARGE)
        with kit.default_stream() as stream:
            kit.delay(stream, PATIENCE)
            return ep.isend(tensor, b.address)

    def used_bytes(_):
        import cupy

        return cupy.get_default_memory_pool().used_bytes()

    b = THREADS.prepare(spawn(fresh=True)).open(route.backend)
    connect(a, b)
    b.run(lambda _: kit.number_of(kit.numbered(0)))
    receive = b.keep(lambda ep: ep.irecv())
    a.keep(send_behind_a_slow_kernel)
    assert eventually(lambda: b.run(used_bytes) == LARGE)
    settle(b)
    with THREADS.of(b, 0):
        a.kill()
        with pytest.raises(tx.PeerLost):
            receive.wait()
        assert eventually(lambda: b.run(used_bytes) == 0)


@on_stand_in
@each_side
@on_routes("auto", "nccl", "tcp", "ucx", "nixl")
def test_a_full_gpu_and_no_lockable_memory(a, b, route, side):
    source, into = a.keep(lambda _: kit.numbered(1, LARGE)), b.keep(lambda _: kit.marked(LARGE))
    short = a if side == "sender" else b

    def refuse(_, times):
        for call in "cuMemAlloc_v2", "cuMemHostRegister_v2":
            cuda.refuse(call, OUT_OF_MEMORY, times)

    def transfer():
        sent = a.keep(lambda ep: ep.isend(source, b.address))
        b.run(lambda ep: ep.recv(into=into) is into)
        sent.wait()
        assert b.run(lambda _: kit.number_of(into)) == 1

    short.run(refuse, -1)
    try:
        if route.backend == "nccl":  # which was named, and needs its staging memory
            with pytest.raises(tx.BackendUnavailable, match=r"CUDA_ERROR_OUT_OF_MEMORY"):
                transfer()
        else:
            transfer()
    finally:
        short.run(refuse, 0)
    transfer()


def interrupt_as_it_ends(ep, then=lambda: None):
    """Gives the KeyboardInterrupt of a receive whose message arrived at that very moment."""

    def let_it_arrive():
        ep.send(kit.numbered(1, LARGE), ep.address)
        assert eventually(pending(ep, 0))
        then()

    kit.numbered(0)
    with ctrl_c(pending(ep, 1), let_it_arrive) as caught:
        ep.recv()
    return caught.value


@on_routes("auto")
def test_a_receive_that_ends_at_the_moment_of_ctrl_c_leaves_its_message(a):
    def receive(ep):
        assert not hasattr(interrupt_as_it_ends(ep), "transfer")
        return kit.describe(ep.recv())

    assert a.run(receive) == (kit.CUPY, 1)


@on_stand_in
@on_routes("auto")
def test_an_interrupted_receive_that_cannot_put_its_message_back_gives_its_transfer(a):
    def receive(ep):
        interrupt = interrupt_as_it_ends(ep, lambda: cuda.refuse("cuMemcpyAsync", OUT_OF_MEMORY))
        assert not ep.irecv().done()
        return kit.describe(interrupt.transfer.wait())

    assert a.run(receive) == (kit.CUPY, 1)


@each_side
@on_routes("auto", "nccl", "tcp")
def test_the_interpreter_exits_under_a_daemon_thread_in_mid_transfer(peer, side, capfd):
    def keep_fetching(ep):
        def fetch():
            with contextlib.suppress(tx.TransferError):
                while True:
                    ep.fetch(ticket)
                    busy.set()

        busy = threading.Event()
        kit.numbered(0)
        threading.Thread(target=fetch, daemon=True).start()
        assert busy.wait(60)

    leaver, other = peer(fresh=True), peer()
    a, b = (leaver, other) if side == "sender" else (other, leaver)
    ticket = a.run(lambda ep: ep.publish(kit.numbered(1, 4 * LARGE)))
    b.run(keep_fetching)
    other.pause()
    leaver.run(resume_during_shutdown, other.pid)
    assert (leaver.exit(), capfd.readouterr().err) == (0, "")
