"""The stand-ins for CUDA are strict: what would go wrong on a GPU goes wrong on them."""

import ctypes
import os
import signal
import struct
import time
from ctypes import byref, c_size_t, c_void_p

import pytest

from tests.support import cuda, remote
from tests.support.remote import ROOT, Remote

SIZE = 4096
NON_BLOCKING = LAZY_PEER_ACCESS = 1
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 1, 2, 3, 100
INVALID_CONTEXT, INVALID_HANDLE, NOT_READY = 201, 400, 600
ALREADY_MAPPED, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 208, 900, 901
GLOBAL_CAPTURE, RELAXED_CAPTURE = 0, 2
BYTES, INVALID_USAGE, IN_PROGRESS = 1, 5, 7  # NCCL's


class IpcHandle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


@pytest.fixture
def process(cuda_environment):
    """Gives a new process. Takes more variables."""
    started = []

    def process(**variables):
        started.append(Remote(direct_copy=False, env=cuda_environment | variables))
        return started[-1]

    yield process
    for running in started:
        running.kill()


def status(name, *arguments, library="libcuda.so.1"):
    widened = (c_size_t(x) if isinstance(x, int) else x for x in arguments)
    return ctypes.CDLL(library)[name](*widened)


def call(name, *arguments):
    assert status(name, *arguments) == 0, name


def create(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle.value


def use(device):
    call("cuInit", 0)
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", device))


def on_device(data):
    address = create("cuMemAlloc_v2", len(data))
    call("cuMemcpyAsync", address, data, len(data), 0)
    call("cuStreamSynchronize", 0)
    return address


def read(address, size=SIZE, stream=0):
    data = ctypes.create_string_buffer(size)
    call("cuMemcpyAsync", data, address, size, stream)
    return data.raw


def test_the_host_cannot_touch_device_memory(process):
    def touch(_):
        use(0)
        ctypes.string_at(on_device(b"x"), 1)

    with pytest.raises(AssertionError, match=f"ended with -{signal.SIGSEGV:d}"):
        process(PYTHONFAULTHANDLER="").run(touch)


def test_a_missing_wait_gives_wrong_bytes(process):
    def check(_):
        use(0)
        address, event = on_device(b"\0"), create("cuEventCreate", 0)
        blocking, other = create("cuStreamCreate", 0), create("cuStreamCreate", NON_BLOCKING)
        cuda.delay(blocking, 0.3)
        call("cuMemsetD8Async", address, 1, 1, blocking)
        call("cuEventRecord", event, blocking)
        assert read(address, 1, other) == b"\0"
        call("cuStreamWaitEvent", other, event, 0)
        assert read(address, 1, other) == b"\1"

        cuda.delay(blocking, 0.05)
        call("cuMemsetD8Async", address, 2, 1, blocking)
        assert read(address, 1) == b"\2", "the legacy stream waits for blocking ones"
        assert cuda.violations() == []

    process().run(check)


def test_a_broken_rule_is_an_error_and_is_recorded(process):
    def fails(error, name, *arguments):
        assert status(name, *arguments) == error
        assert [violation.split(":")[0] for violation in cuda.violations()] == [name]

    def check(_):
        call("cuInit", 0)
        fails(INVALID_CONTEXT, "cuMemAlloc_v2", byref(c_void_p()), 1)
        use(1)
        assert cuda.contexts() == [1]
        address, event = on_device(b"x"), create("cuEventCreate", 0)
        fails(INVALID_VALUE, "cuMemcpyAsync", address, b"xy", 2, 0)
        call("cuMemFree_v2", address)
        fails(INVALID_VALUE, "cuMemFree_v2", address)
        use(0)
        fails(INVALID_HANDLE, "cuEventRecord", event, 0)

    process().run(check)


def test_what_a_correct_program_must_expect_is_no_violation(process):
    def check(_):
        use(0)
        address, host = on_device(bytes(SIZE)), ctypes.create_string_buffer(SIZE)
        cuda.pin(ctypes.addressof(host) + 100, 1)
        assert status("cuMemcpyAsync", address, host, SIZE, 0) == INVALID_VALUE
        cuda.set_capacity(SIZE)
        assert status("cuMemAlloc_v2", byref(c_void_p()), 1) == OUT_OF_MEMORY
        cuda.refuse("cuCtxSynchronize", INVALID_HANDLE)
        assert [status("cuCtxSynchronize") for _ in range(2)] == [INVALID_HANDLE, 0]
        assert cuda.violations() == []
        if (child := os.fork()) == 0:
            os._exit(status("cuCtxSynchronize"))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == NOT_INITIALIZED

    process().run(check)
    assert process(CUDA_VISIBLE_DEVICES="").run(lambda _: status("cuInit", 0)) == NO_DEVICE


def test_the_kernel_runs_and_its_accesses_are_checked(process):
    def gather(function, tensor, packed, count):
        """Packs every other pair of bytes."""
        axes = on_device(struct.pack("6q", count, 4, 0, 2, 1, 0))
        piece = on_device(struct.pack("4Q4I", tensor, packed, 0, 2 * count, 0, 0, 2, 2))
        parameters = (ctypes.c_char_p * 1)(struct.pack("2Q2I", piece, axes, 1, 0))
        call("cuLaunchKernel", function, 1, 1, 1, 256, 1, 1, 0, 0, parameters, None)
        call("cuCtxSynchronize")
        return " ".join(cuda.violations())

    def check(_):
        use(0)
        module = create(
            "cuModuleLoadData", (ROOT / "csrc/transport/common/cuda/gather.ptx.inc").read_bytes()
        )
        function = create("cuModuleGetFunction", module, b"tx_gather")
        tensor, packed = on_device(b"ab..cd..ef"), on_device(bytes(8))
        assert gather(function, tensor, packed, 3) == ""
        assert read(packed, 8) == b"abcdef\0\0"
        assert "not inside" in gather(function, tensor, packed, 4)
        assert "misaligned" in gather(function, tensor + 1, packed, 1)

    process().run(check)


def test_a_mapping_is_of_a_whole_allocation_and_outlives_its_exporter(process):
    def export(_):
        use(1)
        handle = IpcHandle()
        call("cuIpcGetMemHandle", byref(handle), on_device(b"shared") + 3)
        assert status("cuIpcOpenMemHandle_v2", byref(c_void_p()), handle, 1) == INVALID_CONTEXT
        return bytes(handle)

    def open_handle(_):
        use(0)
        return create("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(handle), LAZY_PEER_ACCESS)

    def close_twice(_):
        for _ in range(2):
            assert read(address, 6) == b"shared"
            call("cuIpcCloseMemHandle", address)
        assert cuda.live()["mappings"] == 0
        assert cuda.violations() == []

    # Both ordinals stand for the same GPU, or it would be refused.
    exporter, importer = process(), process(CUDA_VISIBLE_DEVICES="1", STAND_IN_NO_PEER_ACCESS="1")
    handle = exporter.run(export)
    address = importer.run(open_handle)
    assert importer.run(open_handle) == address
    exporter.kill()
    importer.run(close_twice)
    with pytest.raises(AssertionError, match="cuIpcOpenMemHandle_v2"):
        importer.run(open_handle)


def test_an_address_that_is_still_mapped_cannot_be_opened_again(process):
    def export_anew(_):
        use(0)
        address, handle = on_device(b"x"), IpcHandle()
        call("cuIpcGetMemHandle", byref(handle), address)
        remote.kept.address = address
        return bytes(handle)

    def open_handle(_, handle):
        use(0)
        address, handle = c_void_p(), IpcHandle.from_buffer_copy(handle)
        return status("cuIpcOpenMemHandle_v2", byref(address), handle, 1), address.value

    exporter, importer = process(), process()
    _, stale = importer.run(open_handle, exporter.run(export_anew))
    exporter.run(lambda _: call("cuMemFree_v2", remote.kept.address))
    handle = exporter.run(export_anew)
    assert importer.run(open_handle, handle)[0] == ALREADY_MAPPED
    importer.run(lambda _: call("cuIpcCloseMemHandle", stale))
    assert importer.run(open_handle, handle)[0] == 0


def test_an_unsafe_call_breaks_a_capture_unless_its_thread_has_relaxed_its_mode(process):
    def capture(_, mode):
        use(0)
        stream, event = create("cuStreamCreate", NON_BLOCKING), create("cuEventCreate", 0)
        call("cuStreamBeginCapture_v2", stream, GLOBAL_CAPTURE)
        call("cuThreadExchangeStreamCaptureMode", byref(ctypes.c_int(mode)))
        return status("cuEventQuery", event), status(
            "cuStreamEndCapture", stream, byref(c_void_p())
        )

    capturer = process()
    assert capturer.run(capture, GLOBAL_CAPTURE) == (CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED)
    assert capturer.run(capture, RELAXED_CAPTURE) == (0, 0)


class NcclId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def nccl(name, *arguments):
    return status(name, *arguments, library="libnccl.so.2")


def unique_id(_):
    identifier = NcclId()
    assert nccl("ncclGetUniqueId", byref(identifier)) == 0
    return bytes(identifier)


def settled(communicator):
    state = ctypes.c_int(IN_PROGRESS)
    while state.value == IN_PROGRESS:
        assert nccl("ncclCommGetAsyncError", communicator, byref(state)) == 0
        time.sleep(0.001)
    return state.value


def join(_, identifier, rank):
    use(0)
    handle, config = c_void_p(), struct.pack("QIIi4x", 24, 0xCAFEBEEF, 21400, 0)
    arguments = byref(handle), 2, NcclId.from_buffer_copy(identifier), rank, config
    assert nccl("ncclCommInitRankConfig", *arguments) == IN_PROGRESS
    return handle.value, settled(handle)


def joined(ranks):
    """The communicator of each process, and its state."""
    identifier = ranks[0].run(unique_id)
    started = [process.start(join, identifier, rank) for rank, process in enumerate(ranks)]
    return [process.result() for process in started]


def test_nccl_refuses_two_ranks_on_one_gpu(process):
    assert [state for _, state in joined([process(), process()])] == [INVALID_USAGE] * 2


def test_nccl_takes_one_operation_in_progress_for_each_thread(process):
    def start_two(_):
        use(0)
        config = struct.pack("QIIi4x", 24, 0xCAFEBEEF, 21400, 0)
        ids = [NcclId.from_buffer_copy(unique_id(_)) for _ in range(2)]
        return [nccl("ncclCommInitRankConfig", byref(c_void_p()), 2, one, 0, config) for one in ids]

    assert process().run(start_two) == [IN_PROGRESS, INVALID_USAGE]


def test_nccl_matches_in_order_and_is_stuck_without_its_peer_until_an_abort(process):
    def exchange(_, communicator, rank):
        sent, received = on_device(bytes([rank]) * size), on_device(b"?" * size)
        assert nccl("ncclGroupStart") == 0
        for name, address in [("ncclSend", sent), ("ncclRecv", received)]:
            assert nccl(name, address, 1, BYTES, 1 - rank, communicator, 0) == 0
            assert nccl(name, address + 1, size - 1, BYTES, 1 - rank, communicator, 0) == 0
        assert nccl("ncclGroupEnd") == IN_PROGRESS
        assert read(received, 1) == b"?", "nothing is on the stream yet"
        assert nccl("ncclSend", sent, 1, BYTES, 1 - rank, communicator, 0) != 0
        assert len(cuda.violations()) == 1
        assert settled(communicator) == 0
        assert read(received, size) == bytes([1 - rank]) * size

    def receive_in_vain(_):
        assert nccl("ncclRecv", on_device(b"?"), 1, BYTES, 1, first, 0) == IN_PROGRESS
        assert settled(first) == 0
        time.sleep(0.05)
        assert status("cuStreamQuery", 0) == NOT_READY
        assert nccl("ncclCommAbort", first) == 0
        call("cuStreamSynchronize", 0)
        assert (cuda.live()["communicators"], cuda.violations()) == (0, [])

    size = 2**21
    a, b = process(NCCL_HOSTID="a"), process(NCCL_HOSTID="b")
    (first, _), (second, _) = joined([a, b])
    b.start(exchange, second, 1)
    a.run(exchange, first, 0)
    b.result()
    b.kill()
    a.run(receive_in_vain)
