"""What weight sync needs of NumPy, torch and CuPy: to describe, view, cast and copy their arrays.

A library is imported only by whoever has made one of its arrays, or has asked for a GPU.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorxfer.weights._boxes import Shape, strides_of

Bytes = NDArray[np.uint8]
Device = int | None
"""A GPU's ordinal, or None for the host."""

Description = tuple[str, int, Device, Hashable]
"""An array's dtype, item size and device, and a key that is equal for the same view of memory."""

Viewer = Callable[..., Any]
"""Takes a position in bytes, a shape and optionally strides in bytes, and returns a view."""


class Library(Protocol):
    views_host_memory: bool

    def describe(self, array: Any, writable: bool) -> Description:
        """Raises TypeError or ValueError, with a text that follows the array's name."""

    def address(self, array: Any) -> int: ...
    def dtype(self, name: str) -> Any: ...
    def viewer(self, flat: Any, dtype: str) -> Viewer: ...
    def part(self, array: Any, index: tuple[slice, ...]) -> Any: ...
    def to_numpy(self, array: Any) -> NDArray[Any]: ...

    def copy(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        """Casts as it copies. On a GPU it queues the copies on the current stream."""


class GpuLibrary(Library, Protocol):
    def current_device(self) -> int: ...
    def set_device(self, device: int) -> None: ...
    def empty(self, size: int, device: int) -> Any: ...
    def upload(self, target: Any, source: Bytes) -> None: ...
    def new_stream(self, device: int) -> Any: ...
    def using(self, stream: Any, device: int) -> contextlib.AbstractContextManager[object]: ...

    def record(self, device: int) -> Any:
        """An event after the work on the current stream."""


class NumPy:
    views_host_memory = True

    def describe(self, array: NDArray[Any], writable: bool) -> Description:
        if writable:
            _check_writable(array.flags.writeable, array.shape, array.strides)
        dtype = _name_of(array.dtype)
        return dtype, array.itemsize, None, (array.ctypes.data, array.strides, dtype)

    def address(self, array: NDArray[Any]) -> int:
        return int(array.ctypes.data)

    def dtype(self, name: str) -> np.dtype[Any]:
        if name not in _numpy_dtypes:
            module = np if hasattr(np, name) else importlib.import_module("ml_dtypes")
            _numpy_dtypes[name] = np.dtype(_dtype_in(module, name))
        return _numpy_dtypes[name]

    def viewer(self, flat: Bytes, dtype: str) -> Viewer:
        kind = self.dtype(dtype)
        return lambda position, shape, strides=None: np.ndarray(
            shape, kind, flat, position, strides
        )

    def part(self, array: Any, index: tuple[slice, ...]) -> Any:
        return array[index]

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def copy(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        with np.errstate(all="ignore"):  # a value that overflows becomes infinite, as in torch
            for target, source in zip(targets, sources, strict=True):
                target[...] = source


class Torch:
    views_host_memory = True

    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")
        self._names = functools.cache(lambda dtype: str(dtype).removeprefix("torch."))

    def describe(self, array: Any, writable: bool) -> Description:
        if array.layout is not self._torch.strided or array.is_nested or array.is_quantized:
            raise TypeError("is a sparse, nested or quantized tensor. Give its dense parts.")
        if not array.untyped_storage().data_ptr() and array.numel():
            raise ValueError("has no memory: it is on the meta device, or its storage was freed.")
        if not (array.is_cpu or array.is_cuda):
            raise TypeError(f"is on {array.device}, neither the host nor CUDA.")
        dtype, strides, device = array.dtype, array.stride(), array.get_device()
        if writable:
            _check_writable(True, array.shape, strides)
        key = array.data_ptr(), strides, dtype, array.is_conj(), array.is_neg()
        return self._names(dtype), dtype.itemsize, None if device < 0 else device, key

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def dtype(self, name: str) -> Any:
        return _dtype_in(self._torch, name)

    def viewer(self, flat: Any, dtype: str) -> Viewer:
        if isinstance(flat, np.ndarray):
            flat = self._torch.from_numpy(flat)
        typed = flat.view(self.dtype(dtype))
        size, contiguous = typed.itemsize, functools.cache(lambda shape: strides_of(shape, 1))

        def view(position: int, shape: Shape, strides: Shape | None = None) -> Any:
            steps = contiguous(shape) if strides is None else [n // size for n in strides]
            return typed.as_strided(shape, steps, position // size)

        return view

    def part(self, array: Any, index: tuple[slice, ...]) -> Any:
        return array.detach()[index]

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.cpu().numpy())

    def copy(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        # This mode allows writes to parameters and to inference tensors alike.
        with self._torch.inference_mode():
            self._torch._foreach_copy_(targets, sources)

    def current_device(self) -> int:
        return int(self._torch.cuda.current_device())

    def set_device(self, device: int) -> None:
        self._torch.cuda.set_device(device)

    def empty(self, size: int, device: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device=f"cuda:{device}")

    def upload(self, target: Any, source: Bytes) -> None:
        self.copy([target], [self._torch.from_numpy(source)])

    def new_stream(self, device: int) -> Any:
        return self._torch.cuda.Stream(device)

    def using(self, stream: Any, device: int) -> Any:
        return self._torch.cuda.stream(stream)

    def record(self, device: int) -> Any:
        return self._torch.cuda.current_stream(device).record_event()


class CuPy(NumPy):
    views_host_memory = False

    def __init__(self) -> None:
        self._cupy = importlib.import_module("cupy")

    def describe(self, array: Any, writable: bool) -> Description:
        if writable:
            _check_writable(True, array.shape, array.strides)
        dtype = _name_of(array.dtype)
        device = max(array.device.id, 0)  # an empty array may have none
        return dtype, array.itemsize, device, (array.data.ptr, array.strides, dtype)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def viewer(self, flat: Any, dtype: str) -> Viewer:
        kind = self.dtype(dtype)
        return lambda position, shape, strides=None: self._cupy.ndarray(
            shape, kind, flat.data + position, strides
        )

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())

    def copy(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        with targets[0].device:
            for target, source in zip(targets, sources, strict=True):
                self._cupy.copyto(target, source, casting="unsafe")

    def current_device(self) -> int:
        return int(self._cupy.cuda.runtime.getDevice())

    def set_device(self, device: int) -> None:
        self._cupy.cuda.Device(device).use()

    def empty(self, size: int, device: int) -> Any:
        with self._cupy.cuda.Device(device):
            return self._cupy.empty(size, np.uint8)

    def upload(self, target: Any, source: Bytes) -> None:
        with target.device:
            target.set(source)

    def new_stream(self, device: int) -> Any:
        with self._cupy.cuda.Device(device):
            return self._cupy.cuda.Stream(non_blocking=True)

    @contextlib.contextmanager
    def using(self, stream: Any, device: int) -> Iterator[None]:
        with self._cupy.cuda.Device(device), stream:
            yield

    def record(self, device: int) -> Any:
        with self._cupy.cuda.Device(device):
            return self._cupy.cuda.get_current_stream().record()


NUMPY = NumPy()
torch = functools.cache(Torch)
cupy = functools.cache(CuPy)

_by_class: dict[type, Library | None] = {}
_numpy_dtypes: dict[str, np.dtype[Any]] = {}


def library_of(array: object) -> Library | None:
    """The library of a plain array."""
    cls = type(array)
    if cls not in _by_class:
        _by_class[cls] = _library_for(cls)
    return _by_class[cls]


def _library_for(cls: Any) -> Library | None:
    if cls in (np.ndarray, np.memmap):
        return NUMPY
    if (tensor := class_named("torch", "Tensor")) and issubclass(cls, tensor):
        is_wrapper = cls.__torch_dispatch__ is not tensor.__torch_dispatch__
        return None if is_wrapper else torch()
    return cupy() if cls is class_named("cupy", "ndarray") else None


def class_named(module: str, name: str) -> Any:
    """A class for `isinstance`, or () if its module has not been imported."""
    return getattr(sys.modules.get(module), name, ())


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    if dtype.hasobject or not dtype.itemsize:
        raise TypeError(f"has the dtype {dtype}, whose elements have no fixed size.")
    _numpy_dtypes[str(dtype)] = dtype
    return str(dtype)


def _dtype_in(module: Any, name: str) -> Any:
    if not hasattr(module, name):
        raise ValueError(f"cannot be cast to {name}: {module.__name__} has no such dtype.")
    return getattr(module, name)


def _check_writable(writable: bool, shape: Shape, strides: Shape) -> None:
    if not writable:
        raise ValueError("is read-only.")
    if 0 not in shape and any(n > 1 and not step for n, step in zip(shape, strides, strict=True)):
        raise ValueError("is expanded, so its elements share memory.")
