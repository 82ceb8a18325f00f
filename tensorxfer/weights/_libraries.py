"""What weight sync needs of NumPy, torch and CuPy: to describe, view, cast and copy their arrays.

A library is imported only by whoever has made one of its arrays, or has asked for a GPU.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorxfer.weights._boxes import Shape, strides_of

Bytes = NDArray[np.uint8]
Device = int | None
"""A GPU's ordinal, or None for the host."""

Viewer = Callable[..., Any]
"""Takes a position in bytes, a shape and optionally strides in bytes, and returns a view."""

_NOT_DENSE = "is a sparse, nested or quantized tensor. Give its dense parts."


class Library(Protocol):
    views_host_memory: bool

    def inspect(self, array: Any) -> tuple[Hashable, int, float]:
        """Returns the array's form, its address, and how many bytes its memory has from there on.

        Arrays of equal form and address are the same view. Like `describe`, it raises TypeError or
        ValueError with a text that follows the array's name.
        """

    def describe(self, array: Any, writable: bool) -> tuple[str, Device, int]:
        """Returns what follows from the form: the dtype, the device, and the bytes it spans."""

    def dtype(self, name: str) -> Any: ...
    def viewer(self, flat: Any, dtype: str) -> Viewer: ...
    def part(self, array: Any, index: tuple[slice, ...]) -> Any: ...
    def to_numpy(self, array: Any) -> NDArray[Any]: ...

    def copy(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        """Casts as it copies. On a GPU it queues the copies on the current stream."""


class GpuLibrary(Library, Protocol):
    def address(self, array: Any) -> int: ...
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

    def inspect(self, array: Any) -> tuple[Hashable, int, float]:
        form = array.dtype, array.shape, array.strides, array.flags.writeable
        return form, array.ctypes.data, math.inf

    def describe(self, array: Any, writable: bool) -> tuple[str, Device, int]:
        if writable:
            _check_writable(array.flags.writeable, array.shape, array.strides)
        return _name_of(array.dtype), None, array.nbytes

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

    def inspect(self, array: Any) -> tuple[Hashable, int, float]:
        try:
            dtype = array.dtype
            form = (
                dtype,
                array.shape,
                array.stride(),
                array.get_device(),
                array.is_conj(),
                array.is_neg(),
            )
            room = array.untyped_storage().nbytes() - array.storage_offset() * dtype.itemsize
            return form, array.data_ptr(), room
        except (RuntimeError, NotImplementedError):
            raise TypeError(_NOT_DENSE) from None

    def describe(self, array: Any, writable: bool) -> tuple[str, Device, int]:
        if array.is_quantized:
            raise TypeError(_NOT_DENSE)
        if not (array.is_cpu or array.is_cuda or array.is_meta):
            raise TypeError(f"is on {array.device}, neither the host nor CUDA.")
        shape, strides = array.shape, array.stride()
        if writable:
            _check_writable(True, shape, strides)
        last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        reach = (last + 1) * array.itemsize if array.numel() else 0
        return (
            str(array.dtype).removeprefix("torch."),
            array.device.index if array.is_cuda else None,
            reach,
        )

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def dtype(self, name: str) -> Any:
        return _dtype_in(self._torch, name)

    def viewer(self, flat: Any, dtype: str) -> Viewer:
        if isinstance(flat, np.ndarray):
            with self._torch.inference_mode():  # its views then cost a quarter less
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
            try:
                self._torch._foreach_copy_(targets, sources)
            except RuntimeError:  # it refuses a target that is a conjugate or negative view
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source)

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

    def inspect(self, array: Any) -> tuple[Hashable, int, float]:
        return (array.device.id, array.dtype, array.shape, array.strides), array.data.ptr, math.inf

    def describe(self, array: Any, writable: bool) -> tuple[str, Device, int]:
        if writable:
            _check_writable(True, array.shape, array.strides)
        device = max(array.device.id, 0)  # an empty array may have none
        return _name_of(array.dtype), device, array.nbytes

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
    if (dtype := getattr(module, name, None)) is None:
        raise ValueError(f"cannot be cast to {name}: {module.__name__} has no such dtype.")
    return dtype


def _check_writable(writable: bool, shape: Shape, strides: Shape) -> None:
    if not writable:
        raise ValueError("is read-only.")
    if 0 not in shape and any(n > 1 and not step for n, step in zip(shape, strides, strict=True)):
        raise ValueError("is expanded, so its elements share memory.")
