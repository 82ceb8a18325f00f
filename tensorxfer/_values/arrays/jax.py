"""The adapter for JAX arrays. JAX exposes no streams, so this waits until an array is ready."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tensorxfer._values.arrays import numpy
from tensorxfer._values.arrays.interface import JAX, Allocator, Exported, GpuMemory
from tensorxfer.errors import BackendUnavailable

_enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]


def export(array: jax.Array, writable: bool) -> Exported:
    if writable:
        raise ValueError("is a JAX array, which cannot be written to. Receive without `into`.")
    if isinstance(array, jax.core.Tracer):
        raise TypeError("is a JAX tracer. Send outside of jit, grad and vmap.")
    if array.is_deleted():
        raise TypeError("is a JAX array that has been deleted or donated. Send it before that.")
    if any(device.platform != "cpu" for device in array.devices()):
        return Exported(JAX, _gpu_memory(array), numpy.name_of(array.dtype))
    # This waits for the array to be computed, and keeps its buffer from being donated.
    memory = np.asarray(array)
    return Exported(JAX, memory, numpy.name_of(memory.dtype))


def adopt(memory: NDArray[Any], dtype: str, shape: list[int]) -> Any:
    # Without x64, JAX would silently narrow a 64-bit array.
    with _enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.device_put(numpy.adopt(memory, dtype, shape))


def current(device: int | None) -> tuple[int, bool] | None:
    """In place of a stream, returns whether to commit new arrays: only to a named device."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None and getattr(default, "platform", "") == "gpu":
        return _ordinal(default), False
    return None if device is None else (device, True)


def current_stream(device: int) -> None:
    return None


def allocator(device: int, committed: bool | None) -> Allocator:
    try:
        (where,) = (one for one in jax.local_devices(backend="cuda") if _ordinal(one) == device)
    except (RuntimeError, ValueError):
        raise BackendUnavailable(f"JAX does not use cuda:{device}") from None

    # JAX has no uninitialised arrays. Nobody has seen this one yet, so it may still be written.
    def empty(dtype: str, shape: list[int]) -> tuple[Any, int]:
        with _enable_x64(True), jax.default_device(where):
            array = jax.numpy.zeros(
                shape, numpy.dtype_named(dtype), device=where if committed else None
            )
        memory = _gpu_memory(array)
        if array.size and memory.strides != _strides(array, range(array.ndim)):
            raise ValueError("JAX has not laid it out by rows")
        return array, memory.address

    return empty, None


def clone(array: jax.Array) -> Any:
    with _enable_x64(True):
        return array.copy()


def _gpu_memory(array: Any) -> GpuMemory:
    if not array.is_fully_replicated:
        raise TypeError("is a sharded JAX array. Send the .data of its .addressable_shards.")
    array = array.addressable_data(0).block_until_ready()
    (device,) = array.devices()
    if "cuda" not in device.client.platform_version.lower():
        raise TypeError(f"is a JAX array on {device}. Send jax.device_get() of it.")
    if array.size and array.on_device_size_in_bytes() != array.nbytes:
        raise TypeError(f"is a JAX array of {array.dtype}, which a GPU packs. Send a wider dtype.")
    try:
        owner = array, array.__dlpack__()  # which keeps its buffer from being donated or deleted
    except (RuntimeError, TypeError, BufferError):  # a dtype that DLPack lacks
        array = clone(array).block_until_ready()
        owner = array, None
    layout = (array.format if hasattr(array, "format") else array).layout
    order = getattr(layout, "major_to_minor", range(array.ndim))
    address = array.unsafe_buffer_pointer() if array.size else 0
    return GpuMemory(
        _ordinal(device), address, array.shape, _strides(array, order), array.itemsize, owner
    )


def _strides(array: jax.Array, major_to_minor: Sequence[int]) -> list[int]:
    strides, stride = [0] * array.ndim, array.itemsize
    for axis in reversed(major_to_minor):
        strides[axis], stride = stride, stride * array.shape[axis]
    return strides


def _ordinal(device: Any) -> int:
    return int(device.local_hardware_id)
