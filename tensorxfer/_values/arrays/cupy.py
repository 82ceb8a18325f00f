"""The adapter for CuPy arrays. One that is received on the host becomes a NumPy array."""

from __future__ import annotations

from typing import Any

import cupy

from tensorxfer._values.arrays import numpy
from tensorxfer._values.arrays.interface import CUPY, Allocator, Exported, GpuMemory

_PER_THREAD_STREAM = 2  # a handle that names another stream on each thread


def export(array: Any, writable: bool) -> Exported:
    if type(array) is not cupy.ndarray:
        raise TypeError(f"is a {type(array).__name__}. Pass its .view(type=cupy.ndarray).")
    device = max(array.device.id, 0)  # an empty array may have none
    memory = GpuMemory(device, array.data.ptr, array.shape, array.strides, array.itemsize, array)
    return Exported(CUPY, memory, numpy.name_of(array.dtype))


def current(device: int | None) -> tuple[int, Any]:
    if device is None:
        device = cupy.cuda.runtime.getDevice()
    return device, cupy.cuda.get_current_stream(device)


def current_stream(device: int) -> int:
    return int(cupy.cuda.get_current_stream(device).ptr)


def allocator(device: int, stream: Any) -> Allocator:
    cupy.cuda.Device(device).use()
    if stream is None or stream.ptr == _PER_THREAD_STREAM:
        stream = cupy.cuda.Stream.null  # which waits for every per-thread stream

    def empty(dtype: str, shape: list[int]) -> tuple[Any, int]:
        with stream:
            array = cupy.empty(tuple(shape), numpy.dtype_named(dtype))
        return array, array.data.ptr

    return empty, stream.ptr


def clone(array: Any) -> Any:
    with array.device:
        return array.copy()
