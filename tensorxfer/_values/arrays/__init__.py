"""Converts the arrays that the core leaves to Python: rare dtypes, subclasses, JAX and CuPy.

Each library has an adapter, which is imported when the first of its arrays is seen. interface.py
lists an adapter's functions.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from numpy.typing import NDArray

from tensorxfer._system import limits
from tensorxfer._values.arrays.interface import CUPY, JAX, TORCH, Exported

# Each library's module and array class, in the order of NUMPY, TORCH, JAX and CUPY.
_LIBRARIES = (("numpy", "ndarray"), ("torch", "Tensor"), ("jax", "Array"), ("cupy", "ndarray"))


def export(value: object, writable: bool) -> Exported | None:
    """Returns None if the value is not an array."""
    library = _library_of(value)
    return None if library is None else adapter(library).export(value, writable)


def is_array(value: object) -> bool:
    return _library_of(value) is not None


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
