"""Too few threads or descriptors, or too little GPU memory, with tensors on GPUs."""

import functools

import pytest

import tensorxfer as tx
from tests.gpu.conftest import on_routes, on_stand_in
from tests.support import cuda, gpu
from tests.support.cuda.arrays.runtime import OUT_OF_MEMORY
from tests.support.limits import DESCRIPTORS, THREADS, each_side, message_starter, settle
from tests.support.messaging import connect
from tests.support.processes import eventually
from tests.support.remote import HANG_TIMEOUT
from tests.support.tensors import LARGE


@on_stand_in
@each_side
@pytest.mark.parametrize("limit", [THREADS, DESCRIPTORS], ids=["threads", "descriptors"])
@on_routes("auto")
def test_a_transfer_goes_on_or_names_the_limit(spawn, route, limit, side, capfd):
    """Address space is not limited here, because the stand-in makes its devices out of it."""
    limited = limit.prepare(spawn(fresh=True)).open(route.backend)
    other = spawn().open(route.backend)
    a, b = (limited, other) if side == "sender" else (other, limited)
    connect(a, b)
    b.run(lambda _: gpu.number_of(gpu.numbered(0)))
    for size in LARGE, gpu.SEVERAL_BUFFERS:
        start = message_starter(a, b, functools.partial(gpu.numbered, 1, size))
        got = limit.relax_until_transferred(limited, start)
        assert b.run(lambda _, got: gpu.describe(got.wait()), got) == (gpu.CUPY, 1)
    assert capfd.readouterr().err == ""


@on_stand_in
@on_routes("auto")
def test_a_failed_receive_frees_its_new_tensor_though_no_thread_can_start(spawn, a, route):
    def send_behind_a_slow_kernel(ep):
        tensor = gpu.numbered(1, LARGE)
        with gpu.default_stream() as stream:
            gpu.delay(stream, HANG_TIMEOUT)
            return ep.isend(tensor, b.address)

    def used_bytes(_):
        import cupy

        return cupy.get_default_memory_pool().used_bytes()

    b = THREADS.prepare(spawn(fresh=True)).open(route.backend)
    connect(a, b)
    b.run(lambda _: gpu.number_of(gpu.numbered(0)))
    receive = b.keep(lambda ep: ep.irecv())
    a.keep(send_behind_a_slow_kernel)
    assert eventually(lambda: b.run(used_bytes) == LARGE)
    settle(b)
    with THREADS.applied_to(b, 0):
        a.kill()
        with pytest.raises(tx.PeerLost):
            receive.wait()
        assert eventually(lambda: b.run(used_bytes) == 0)


@on_stand_in
@each_side
@on_routes("auto", "nccl", "tcp", "ucx", "nixl")
def test_a_full_gpu_and_no_lockable_memory(a, b, route, side):
    source, into = a.keep(lambda _: gpu.numbered(1, LARGE)), b.keep(lambda _: gpu.marked(LARGE))
    limited = a if side == "sender" else b

    def refuse(_, times):
        for call in "cuMemAlloc_v2", "cuMemHostRegister_v2":
            cuda.refuse(call, OUT_OF_MEMORY, times)

    def transfer():
        sent = a.keep(lambda ep: ep.isend(source, b.address))
        b.run(lambda ep: ep.recv(into=into) is into)
        sent.wait()
        assert b.run(lambda _: gpu.number_of(into)) == 1

    limited.run(refuse, -1)
    try:
        if route.backend == "nccl":  # nccl needs staging memory, and has no fallback here
            with pytest.raises(tx.BackendUnavailable, match=r"CUDA_ERROR_OUT_OF_MEMORY"):
                transfer()
        else:
            transfer()
    finally:
        limited.run(refuse, 0)
    transfer()
