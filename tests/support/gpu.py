"""GPU helpers that hide the differences between torch and CuPy, and stand-ins and a real GPU.

A *place* is where an array lives: "numpy", "torch:cpu", "torch:0", "cupy:0", "cupy:1". A library is
imported only once it is needed, since torch takes seconds.
"""

import contextlib
import ctypes
import functools
import gc
import sys
import weakref

import numpy as np

from tests.gpu import REAL
from tests.support import cuda, tensors
from tests.support.cuda.arrays import runtime
from tests.support.processes import eventually
from tests.support.tensors import SMALL, MiB

NUMPY, CUPY, TORCH, TORCH_HOST = "numpy", "cupy:0", "torch:0", "torch:cpu"
SEVERAL_BUFFERS = 36 * MiB + 8  # fills several bounce buffers, and part of one more
GLOBAL_CAPTURE = 0  # as a CUstreamCaptureMode
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


# Arrays


def make(values, place=CUPY):
    """A copy of an ndarray, complete by the time it returns."""
    library, _, device = place.partition(":")
    if library == "numpy":
        return values.copy()
    if library == "torch":
        import torch

        tensor = torch.from_numpy(values.copy())
        return tensor if device == "cpu" else tensor.to(f"cuda:{device}")
    import cupy

    with cupy.cuda.Device(int(device)):
        array = cupy.asarray(values)
        cupy.cuda.get_current_stream().synchronize()
    return array


def read(array):
    """The values as an ndarray. It waits for the current stream alone."""
    library = type(array).__module__.partition(".")[0]
    if library == "torch":
        return array.cpu().numpy()
    return array.get() if library == "cupy" else array


def place_of(array):
    library = type(array).__module__.partition(".")[0]
    if library == "torch":
        return f"torch:{array.get_device()}" if array.is_cuda else TORCH_HOST
    if library == "cupy":
        return f"cupy:{array.device.id}"
    return NUMPY if isinstance(array, np.ndarray) else None


def address_of(array):
    return array.data_ptr() if place_of(array).startswith("torch") else array.data.ptr


def numbered(number, size=SMALL, place=CUPY):
    return make(tensors.numbered(number, size), place)


def marked(size=SMALL, place=CUPY):
    return make(tensors.marked(size), place)


def number_of(array):
    return tensors.number_of(read(array))


def is_marked(array):
    return tensors.is_marked(read(array))


def describe(value):
    """The same structure, with the place and the number of each numbered array."""
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [describe(item) for item in value]
    return (place_of(value), number_of(value)) if place_of(value) else value


def pinned(values, part=slice(None)):
    """A copy in host memory, with that part of it pinned as another library would pin it."""
    array = values.copy()
    address, size = array[part].ctypes.data, array[part].nbytes
    with runtime.on(0):
        runtime.call("cuMemHostRegister_v2", address, size, 0)
    weakref.finalize(array, _unpin, address).atexit = False
    return array


def _unpin(address):
    with runtime.on(0):
        runtime.call("cuMemHostUnregister", address)


# Streams


def side_stream(place=CUPY):
    """Makes a stream current that no other waits for, and gives its handle."""
    return _making_current(_side_stream(place))


def default_stream(place=CUPY):
    if place == TORCH:
        import torch

        return _making_current(torch.cuda.default_stream())
    import cupy

    return _making_current(cupy.cuda.Stream.null)


@contextlib.contextmanager
def _making_current(stream):
    in_torch = hasattr(stream, "cuda_stream")
    with sys.modules["torch"].cuda.stream(stream) if in_torch else stream:
        yield stream.cuda_stream if in_torch else stream.ptr


@functools.cache
def _side_stream(place):
    if place == TORCH:
        import torch

        return torch.cuda.Stream()
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def delay(stream, seconds=0.15):
    """Queues a slow kernel."""
    with runtime.on(0):
        if REAL:
            runtime.call("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, int(seconds * 1e6))
        else:
            cuda.delay(stream, seconds)


@contextlib.contextmanager
def capturing(stream):
    """Captures a graph as torch does. It fails if the capture is broken, or has gained any work."""
    with runtime.on(0):
        runtime.call("cuStreamBeginCapture_v2", stream, GLOBAL_CAPTURE)
    graph, nodes = ctypes.c_void_p(), ctypes.c_size_t()
    try:
        yield
    finally:
        with runtime.on(0):
            runtime.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    runtime.call("cuGraphGetNodes", graph, None, ctypes.byref(nodes))
    runtime.call("cuGraphDestroy", graph)
    assert nodes.value == 0


def synchronize(stream):
    runtime.synchronize(0, stream)


def overtakes(stream, action):
    """Whether `action` can end before a slow kernel that was queued ahead of it.

    On a busy machine anything can be slow, so it tries again with ever slower kernels.
    """
    for seconds in (0.2, 1, 4, 16):
        delay(stream, seconds)
        action()
        overtook = not runtime.is_idle(0, stream)
        synchronize(stream)
        if overtook:
            return True
    return False


# Memory


def empty_cache():
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if (cupy := sys.modules.get("cupy")) and runtime.device_count():
        cupy.get_default_memory_pool().free_all_blocks()


def in_use():
    """The bytes of device memory that this process holds. On a real GPU, all processes count."""
    if not REAL:
        live = cuda.live()
        return live["allocated_bytes"] + live["mapped_bytes"]
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with runtime.on(0):
        runtime.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


def assert_clean():
    """Checks that a process whose endpoint is closed broke no CUDA rule and leaked nothing."""
    empty_cache()
    if REAL:
        return

    def leftovers():
        empty_cache()
        live = cuda.live()
        live["streams"] -= len(runtime.streams)
        if any(live.values()):
            gc.collect()
        return {kind: count for kind, count in live.items() if count}

    assert eventually(lambda: not leftovers()), f"left over: {leftovers()}"
    assert not (violations := cuda.violations()), violations
    assert not [name for name in cuda.calls() if name.startswith("cuCtxSynchronize")]
