"""The arrays that the native core leaves to Python: odd dtypes, subclasses, and other libraries.

There is an adapter for each library, imported when its first array is met. It has these functions:

- `export(array, writable)` shows the array's memory, without copying it. It refuses with a
  TypeError or a ValueError whose text follows the array's path: "is a sparse tensor. ..."
- `adopt(memory, dtype, shape)` makes an array of the library over bytes received on the host.

And for GPUs, where `tensorxfer._values.gpu` calls them:

- `current(device)` gives the calling thread's device, unless one is named, and its stream there;
  or None, if the library has not started.
- `current_stream(device)` gives the handle of that stream, or None if there is no need to wait.
- `allocator(device, stream)` selects both for good, on the calling thread. It gives a function from
  a dtype and a shape to a new array and its address; and the handle of the stream, or None.
- `clone(array)` copies an array, on the current stream.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tensorxfer._system import limits

# Each library's module and array class, in the order of Library in csrc/protocol/manifest.h.
_LIBRARIES = (("numpy", "ndarray"), ("torch", "Tensor"), ("jax", "Array"), ("cupy", "ndarray"))
NUMPY, TORCH, JAX, CUPY = range(len(_LIBRARIES))

Allocator = tuple[Callable[[str, list[int]], tuple[Any, int]], int | None]


class GpuMemory(NamedTuple):
    device: int
    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    """In bytes."""
    itemsize: int
    owner: object
    """Keeps it alive."""


class Exported(NamedTuple):
    library: int
    memory: NDArray[Any] | GpuMemory
    """Has the array's address, shape, strides and item size, and keeps its memory alive."""
    dtype: str
    signs: int = 0
    """Sign bits, as in csrc/memory/local_copy.h."""


def export(value: object, writable: bool) -> Exported | None:
    """None if the value is no array."""
    library = _library_of(value)
    return None if library is None else adapter(library).export(value, writable)


def adopt(library: int, memory: NDArray[Any], dtype: str, shape: list[int]) -> object:
    return adapter(library).adopt(memory, dtype, shape)


def clone(array: object) -> object:
    return adapter(_library_of(array)).clone(array)


def imported_gpu_libraries() -> list[int]:
    return [library for library in (TORCH, CUPY, JAX) if _class_of(library)]


@functools.cache
def adapter(library: int) -> Any:
    return limits.import_module(f"{__name__}.{_LIBRARIES[library][0]}")


def _library_of(value: object) -> int | None:
    return next((one for one in range(len(_LIBRARIES)) if isinstance(value, _class_of(one))), None)


def _class_of(library: int) -> Any:
    module, cls = _LIBRARIES[library]
    return getattr(sys.modules.get(module), cls, ())
