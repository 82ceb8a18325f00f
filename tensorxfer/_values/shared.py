"""`empty`, which makes tensors in the shared pool of csrc/memory/shared_pool.h."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from tensorxfer import _core
from tensorxfer._values import arrays
from tensorxfer._values.arrays.interface import NUMPY, TORCH
from tensorxfer.errors import LimitExceeded

_MAX_RANK = 64
_MAX_BYTES = 2**56


def empty(shape: int | Iterable[int], dtype: Any) -> Any:
    """Returns an uninitialised host tensor in memory that peers on this host can map.

    It is torch's for a torch dtype, and otherwise NumPy's. `send(..., share=True)` gives a receiver
    the same memory.
    """
    library, name, itemsize = _describe(dtype)
    try:
        is_one = not isinstance(shape, Iterable) or getattr(shape, "ndim", 1) == 0
        extents = list(map(operator.index, cast("Any", [shape] if is_one else shape)))
    except TypeError:
        raise TypeError(
            f"shape is {shape!r:.200}; it must be an int, or a tuple of ints."
        ) from None
    if len(extents) > _MAX_RANK or min(extents, default=0) < 0:
        raise ValueError(f"shape is {shape!r:.200}; it may have up to 64 extents of 0 or more.")
    if math.prod(filter(None, extents)) * max(itemsize, 1) > _MAX_BYTES:
        raise LimitExceeded(f"Could not allocate a tensor of shape {shape}: no machine has room.")
    return _core.make_shared_tensor(library, name, itemsize, extents, math.prod(extents) * itemsize)


@functools.lru_cache(maxsize=256, typed=True)
def _describe_hashable(dtype: Any) -> tuple[int, str, int]:
    if type(dtype) is getattr(sys.modules.get("torch"), "dtype", None):
        name = str(dtype).removeprefix("torch.")
        if name.startswith(("qint", "quint")):
            raise TypeError(f"dtype is {dtype}, which needs a scale. Use an integer dtype.")
        arrays.adapter(TORCH)  # turns on the native path
        return TORCH, name, dtype.itemsize
    dtype = np.dtype(dtype)
    if dtype.hasobject or dtype.subdtype:
        raise TypeError(f"dtype is {dtype}, whose elements are objects or arrays.")
    dtype = np.empty(0, dtype).dtype  # a string has at least one character
    return NUMPY, arrays.adapter(NUMPY).name_of(dtype), dtype.itemsize


def _describe(dtype: Any) -> tuple[int, str, int]:
    """Returns the library, the dtype's name and the size of an element."""
    return _describe_hashable(np.dtype(dtype) if type(dtype) in (list, dict) else dtype)
