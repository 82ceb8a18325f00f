"""`pin_state`, which reports how much of a host array CUDA has pinned."""

from __future__ import annotations

import mmap
from typing import Literal

from tensorxfer import _core
from tensorxfer._values import arrays
from tensorxfer._values.arrays.interface import GpuMemory

PinState = Literal["none", "partial", "full"]

# As Pinned, in csrc/transport/common/cuda/driver.h.
_STATES: tuple[PinState, ...] = ("none", "partial", "full")
_PROBES = 2**16  # this many queries of the driver take a few milliseconds


def pin_state(array: object) -> PinState:
    """How much of an array's memory CUDA has pinned, whoever pinned it.

    It starts no CUDA. The driver is asked about every byte of an array of up to 64 KiB; in a larger
    array it is asked about 65,536 evenly spaced bytes, and at least one in every page.
    """
    try:
        exported = arrays.export(array, False)
    except TypeError as error:
        raise TypeError(f"array {error}") from None
    if exported is None:
        raise TypeError(f"array is a {type(array).__name__}, not a NumPy, torch or JAX array.")
    memory = exported.memory
    if isinstance(memory, GpuMemory):
        raise TypeError("array is on a GPU. Only host memory can be pinned.")
    if memory.size == 0:
        return "none"
    spans = [(extent - 1) * step for extent, step in zip(memory.shape, memory.strides, strict=True)]
    start = memory.ctypes.data + sum(span for span in spans if span < 0)
    size = sum(map(abs, spans)) + memory.itemsize
    return _STATES[_core.pinned(start, size, min(-(-size // _PROBES), mmap.PAGESIZE))]
