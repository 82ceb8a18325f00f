"""Stand-ins for the CUDA driver and NCCL, which are as strict as their documentation allows.

There are two devices, whose memory the host cannot touch. Streams run late, and in no order but the
one that CUDA promises. A call that breaks a rule fails with CUDA's error, and is recorded.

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

# CUDA does not document when two pins overlap, so tests try each of these rules. A rule is the
# granularity at which two pins conflict, and the granularity at which memory is reported as pinned.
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
    """Within the block, streams stall at this work: "a delay", "a copy" or "an NCCL group"."""
    load().stand_in_hold(work.encode(), True)
    try:
        yield
    finally:
        load().stand_in_hold(work.encode(), False)


def load_before_launches(loads=True):
    """Makes each launch of NCCL's wait for all running kernels, as after a lazy module load."""
    load().stand_in_load_before_launches(loads)


def refuse(name, error, times=1):
    """Makes the next `times` calls of an entry point fail with `error`.

    `times` is -1 for all calls, and 0 to stop. `name` is the exported symbol, such as
    "cuMemAlloc_v2" or "ncclSend".
    """
    load().stand_in_refuse(name.encode(), error, times)


def set_capacity(size=CAPACITY):
    """Sets how many bytes each device has, those in use included."""
    load().stand_in_set_capacity(ctypes.c_size_t(size))


def violations():
    """Returns the rule violations that were recorded since the previous call."""
    return _lines("violations")


def live():
    """Counts each kind of resource that can leak, over both devices."""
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
    """How often each entry point has been called by a thread with no current context."""
    return Counter(_table("calls_without_context"))


def _lines(report):
    function = load()[f"stand_in_{report}"]
    function.restype = ctypes.c_char_p
    return function().decode().splitlines()


def _table(report):
    return {key: int(value) for key, value in map(str.split, _lines(report))}
