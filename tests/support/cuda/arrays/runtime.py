"""What the CUDA runtime adds to the driver: a current device, and contexts made on demand.

It uses only the driver's public API, so it works over a real one too.
"""

import contextlib
import ctypes
import functools
import threading
import weakref

OUT_OF_MEMORY, NOT_READY = 2, 600
UNTIMED_EVENT = 2

streams = set()
"""The handles of the streams that this module has created and not yet destroyed."""
_thread = threading.local()


class CudaError(RuntimeError):
    def __init__(self, function, status):
        super().__init__(function, status)
        self.function, self.status = function, status

    def __str__(self):
        return f"{self.function} failed with CUDA error {self.status}"


@functools.cache
def _driver():
    driver = ctypes.CDLL("libcuda.so.1")
    if status := driver.cuInit(0):
        raise CudaError("cuInit", status)
    return driver


def call(function, *args):
    words = [ctypes.c_uint64(arg) if isinstance(arg, int) else arg for arg in args]
    if status := getattr(_driver(), function)(*words):
        raise CudaError(function, status)


def ask(function, *args):
    """Calls a function whose first parameter receives its result."""
    result = ctypes.c_uint64()
    call(function, ctypes.byref(result), *args)
    return result.value


def device_count():
    try:
        return ask("cuDeviceGetCount")
    except CudaError:
        return 0


@functools.cache
def _context(device):
    return ask("cuDevicePrimaryCtxRetain", device)


def get_device():
    """Returns the device of the thread's current context, whichever library has set it."""
    return ask("cuCtxGetDevice") if ask("cuCtxGetCurrent") else 0


def set_device(device):
    """Also creates the device's context, as cudaSetDevice does since CUDA 12."""
    call("cuCtxSetCurrent", _context(device))


@contextlib.contextmanager
def on(device):
    call("cuCtxPushCurrent_v2", _context(device))
    try:
        yield
    finally:
        ask("cuCtxPopCurrent_v2")


def create_stream(device, non_blocking):
    with on(device):
        stream = ask("cuStreamCreate", non_blocking)
    streams.add(stream)
    return stream


def destroy_stream(device, stream):
    with on(device):
        call("cuStreamDestroy_v2", stream)
    streams.remove(stream)


def synchronize(device, stream):
    with on(device):
        call("cuStreamSynchronize", stream)


def is_idle(device, stream):
    return _is_ready(device, "cuStreamQuery", stream)


class Event:
    """Marks the end of the work that is queued on a stream now."""

    def __init__(self, device, stream):
        self._device = device
        with on(device):
            self._handle = ask("cuEventCreate", UNTIMED_EVENT)
            weakref.finalize(self, call, "cuEventDestroy_v2", self._handle).atexit = False
            call("cuEventRecord", self._handle, stream)

    def synchronize(self):
        call("cuEventSynchronize", self._handle)

    def query(self):
        return _is_ready(self._device, "cuEventQuery", self._handle)


def _is_ready(device, query, handle):
    with on(device):
        try:
            call(query, handle)
        except CudaError as error:
            if error.status != NOT_READY:
                raise
            return False
    return True


def current_streams(library):
    """Returns this thread's current streams, by device. Each library keeps its own."""
    return vars(_thread).setdefault(library, {})
