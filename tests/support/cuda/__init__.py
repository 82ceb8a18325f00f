"""Stand-ins for the CUDA driver and NCCL, which are as strict as their documentation allows.

There are two devices, whose memory the host cannot touch. Streams run late, and in no order but the
one that CUDA promises. A call that breaks a rule gives CUDA's error and is recorded as a fault.

With STAND_IN_NO_PEER_ACCESS=1, a device cannot open the other one's IPC handles.

These functions are for a process that has the variables of `build.environment()`.
"""

import contextlib
import ctypes
import functools
import mmap
from collections import Counter
from pathlib import Path

CAPACITY = 16 * 2**30

# A real driver might follow any of these. Each has the unit that two pins cannot share, and the
# unit in which memory is reported as pinned.
OVERLAP_RULES = {
    "bytes": (1, 1),
    "pages": (mmap.PAGESIZE, 1),
    "rounded pages": (mmap.PAGESIZE, mmap.PAGESIZE),
}


@functools.cache
def load():
    return ctypes.CDLL("libcuda.so.1")


def is_loaded():
    return "/libcuda.so" in Path("/proc/self/maps").read_text()


def start(overlap="bytes", *, on_every_thread=True):
    """Makes the first device's context current, with nothing registered and no call counted.

    UCX pins only on a thread that has a context, and tensorxfer registers on a thread of its own.
    """
    context = ctypes.c_void_p()
    assert load().cuInit(0) == 0
    assert load().cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert load().cuCtxSetCurrent(context) == 0
    units = map(ctypes.c_size_t, OVERLAP_RULES[overlap])
    load().stand_in_reset_pins(*units, context if on_every_thread else None)


def pin(address, size):
    assert load().cuMemHostRegister_v2(ctypes.c_void_p(address), ctypes.c_size_t(size), 0) == 0


def delay(stream, seconds):
    """Queues a slow kernel on a stream. 0 is the legacy stream of the current context."""
    assert load().stand_in_delay(ctypes.c_void_p(stream), ctypes.c_double(seconds)) == 0


@contextlib.contextmanager
def holding(work):
    """Meanwhile no stream gets past such work: "a delay", "a copy" or "an NCCL group"."""
    load().stand_in_hold(work.encode(), True)
    try:
        yield
    finally:
        load().stand_in_hold(work.encode(), False)


def load_before_launches(loads=True):
    """Makes each launch of NCCL's wait for all running kernels, as after a lazy module load."""
    load().stand_in_load_before_launches(loads)


def refuse(name, error, times=1):
    """Makes the next calls of an entry point give that error: -1 for all, 0 for no more.

    The name is the exported one, such as "cuMemAlloc_v2" or "ncclSend".
    """
    load().stand_in_refuse(name.encode(), error, times)


def set_capacity(size=CAPACITY):
    """Sets how many bytes each device has, those in use included."""
    load().stand_in_set_capacity(ctypes.c_size_t(size))


def faults():
    """The rules that were broken since the last time of asking."""
    return _lines("faults")


def live():
    """How many there are of each thing that can leak, over both devices."""
    return _table("live")


def contexts():
    """The ordinals of the devices that have ever had a context."""
    return list(map(int, _lines("contexts")))


def pins():
    """The size of each pin, by its address."""
    return {int(address): size for address, size in _table("pins").items()}


def calls():
    """How often each entry point has been called."""
    return Counter(_table("calls"))


def calls_without_context():
    """The same, counting only the calls of threads that had no current context."""
    return Counter(_table("calls_without_context"))


def _lines(report):
    function = load()[f"stand_in_{report}"]
    function.restype = ctypes.c_char_p
    return function().decode().splitlines()


def _table(report):
    return {key: int(value) for key, value in map(str.split, _lines(report))}
