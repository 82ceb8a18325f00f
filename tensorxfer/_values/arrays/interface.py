"""What each array library's adapter provides, and the types that it returns.

An adapter is a module with these functions:

- `export(array, writable)` describes the array's memory, without copying it. If the array cannot
  be used, it raises a TypeError or a ValueError, and the core puts the array's path before the
  message: "is a JAX tracer. ..."
- `adopt(memory, dtype, shape)` wraps bytes received on the host in an array of the library.

For GPUs, where `tensorxfer._values.gpu` calls most of them, it also has:

- `current(device)` returns `device`, or else the calling thread's current device, and the current
  stream on that device. It returns None if the library has not initialised CUDA.
- `current_stream(device)` returns the handle of that stream, or None if there is no need to wait.
- `allocator(device, stream)` makes both current on the calling thread, and does not restore them.
  It returns an `Allocator`.
- `clone(array)` copies an array, on the current stream.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

NUMPY, TORCH, JAX, CUPY = range(4)  # as Library, in csrc/protocol/manifest.h

Allocator = tuple[Callable[[str, list[int]], tuple[Any, int]], int | None]
"""A function from a dtype and a shape to a new array and its address; and the stream's handle."""


class GpuMemory(NamedTuple):
    device: int
    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    """In bytes."""
    itemsize: int
    owner: object
    """Keeps the memory alive."""


class Exported(NamedTuple):
    library: int
    memory: NDArray[Any] | GpuMemory
    """Has the array's address, shape, strides and item size, and keeps its memory alive."""
    dtype: str
    signs: int = 0
    """Which sign bits to flip in each element: see SignFlip, in csrc/memory/local_copy.h."""
