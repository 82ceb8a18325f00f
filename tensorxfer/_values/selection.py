"""Encodes indices: those of `at`, and the `select` argument of a fetch or a write.

The core applies them, in csrc/protocol/indexer.h and csrc/protocol/selection.h.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorxfer import _core
from tensorxfer._values import arrays

_SUBSCRIPT = struct.Struct("<4q")
_ELLIPSIS, _NEW_AXIS, _INTEGER, _SLICE, _ARRAY = range(5)
_END = 2**63 - 1
_WHOLE_AXIS = _SUBSCRIPT.pack(_SLICE, -_END, _END, 1)
_MAX_SUBSCRIPTS = 129  # 64 axes to drop, 64 to add, and an ellipsis
_MAX_DEPTH = 256

_Numbers = dict[bytes, int]
"""The number of each packed index array."""


class Part:
    """What `at` returns: a part of `tensor`, which has this `shape`."""

    __slots__ = ("_indices", "shape", "tensor")

    def __init__(self, tensor: Any, indices: tuple[tuple[bytes, bytes], ...]) -> None:
        self.tensor = tensor
        self._indices = indices
        self.shape = tuple(_core.shape_of_part(tensor.shape, indices))

    def __repr__(self) -> str:
        return f"<a part of shape {self.shape} of a {type(self.tensor).__name__}>"


def at(tensor: Any, index: Any) -> Part:
    """Stands for `tensor[index]` in a value, a publication or `into`, and copies no element.

    `index` has ints, slices, `...` and None, and on one axis it may have an array of integers, as
    in `np.s_[:, pages]`. That array is copied now. The part has the shape that NumPy would give it.
    """
    tensor, earlier = (tensor.tensor, tensor._indices) if type(tensor) is Part else (tensor, ())
    if not arrays.is_array(tensor) or getattr(tensor, "is_nested", False):
        raise TypeError(f"tx.at() takes a dense tensor, not a {type(tensor).__name__}.")
    numbers: _Numbers = {}
    try:
        subscripts = _pack_index(index, numbers)
    except (TypeError, ValueError) as error:
        raise type(error)(f"The index of tx.at() is {index!r:.200}, which {error}.") from None
    return Part(tensor, (*earlier, (subscripts, next(iter(numbers), b""))))


def encode(select: Any) -> tuple[object, _Numbers] | None:
    """Returns the same dicts and lists with each index packed as bytes, and the index arrays."""
    numbers: _Numbers = {}
    return None if select is None else (_encode(select, (), numbers, {}), numbers)


def _encode(
    select: Any, path: tuple[object, ...], numbers: _Numbers, packed: dict[int, tuple[Any, bytes]]
) -> object:
    """`packed` has the indices so far by their ids, since one often serves many tensors."""
    if select is ...:
        return b""
    if known := packed.get(id(select)):
        return known[1]
    if len(path) > _MAX_DEPTH:
        raise ValueError(f"select is nested more than {_MAX_DEPTH} levels deep.")
    if isinstance(select, list) and not any(isinstance(inner, int | str) for inner in select):
        return [_encode(inner, (*path, n), numbers, packed) for n, inner in enumerate(select)]
    if isinstance(select, dict | Mapping):
        return {key: _encode(inner, (*path, key), numbers, packed) for key, inner in select.items()}
    try:
        subscripts = _pack_index(select, numbers)
    except (TypeError, ValueError) as error:
        keys = "".join(f'["{key}"]' if isinstance(key, str) else f"[{key!r}]" for key in path)
        raise type(error)(f"select{keys} is {select!r:.200}, which {error}.") from None
    packed[id(select)] = select, subscripts
    return subscripts


def _pack_index(index: Any, numbers: _Numbers) -> bytes:
    items = index if isinstance(index, tuple) else (index,)
    if len(items) > _MAX_SUBSCRIPTS:
        raise ValueError("has too many items")
    packed, ellipses, index_arrays = [], 0, 0
    for item in items:
        if type(item) is slice:
            packed.append(_pack_slice(item))
        elif item is ... or item is None:
            ellipses += item is ...
            packed.append(_SUBSCRIPT.pack(_NEW_AXIS if item is None else _ELLIPSIS, 0, 0, 0))
        elif getattr(item, "ndim", 0) or isinstance(item, list | tuple | range):
            index_arrays += 1
            number = numbers.setdefault(_pack_array(item), len(numbers))
            packed.append(_SUBSCRIPT.pack(_ARRAY, number, 0, 0))
        else:
            packed.append(_SUBSCRIPT.pack(_INTEGER, _integer(item), 0, 0))
    if ellipses > 1:
        raise ValueError("has more than one ...")
    if index_arrays > 1:
        raise ValueError("has arrays on more than one axis")
    return b"".join(packed)


def _pack_slice(item: slice) -> bytes:
    if item.start is item.stop is item.step is None:
        return _WHOLE_AXIS
    if (step := 1 if item.step is None else _integer(item.step)) == 0:
        raise ValueError("has a step of 0")
    first, last = (-_END, _END) if step > 0 else (_END, -_END)
    start = first if item.start is None else _integer(item.start)
    return _SUBSCRIPT.pack(_SLICE, start, last if item.stop is None else _integer(item.stop), step)


def _pack_array(item: Any) -> bytes:
    """Packs the rank, the shape and the indices as int64s."""
    if type(item) is not np.ndarray:
        if hasattr(item, "cpu"):  # torch
            item = item.cpu()
        elif hasattr(item, "__cuda_array_interface__") and hasattr(item, "get"):  # CuPy
            item = item.get()
        try:
            item = np.asarray(item)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError("is no array of integers") from None
    if item.dtype.kind == "b":
        raise TypeError("is a mask. Give the indices instead, as np.flatnonzero(mask) does")
    if item.dtype.kind not in "iu" and item.size:
        advice = ". To take entries, give a dict of keys" if item.dtype.kind == "U" else ""
        raise TypeError(f"is no array of integers{advice}")
    if item.dtype.kind == "u" and item.size and item.max() > _END:
        raise ValueError("is out of range")
    indices: bytes = item.astype("<i8", copy=False).tobytes()
    return struct.pack(f"<{item.ndim + 1}q", item.ndim, *item.shape) + indices


def _integer(item: Any) -> int:
    if type(item) is int:
        return max(-_END, min(item, _END))
    is_bool = isinstance(item, bool) or str(getattr(item, "dtype", "")).endswith("bool")
    if is_bool or not hasattr(item, "__index__") or getattr(item, "ndim", 0) > 0:
        raise TypeError(
            "is no index. Give ints, slices, ... and one array of integers, as in np.s_[:8, ids]; "
            "or a dict of keys"
        )
    return _integer(int(operator.index(item)))
