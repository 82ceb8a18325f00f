"""Encodes the `select` argument of a fetch. The owner applies it in csrc/protocol/selection.h."""

from __future__ import annotations

import operator
import struct
from collections.abc import Mapping
from typing import Any

_SUBSCRIPT = struct.Struct("<4q")
_ELLIPSIS, _NEW_AXIS, _INTEGER, _SLICE = range(4)
_END = 2**63 - 1
_MAX_SUBSCRIPTS = 129  # 64 axes to drop, 64 to add, and an ellipsis
_MAX_DEPTH = 256


def encode(select: Any, path: tuple[object, ...] = ()) -> object:
    """Returns the same dicts and lists, with each index packed as bytes."""
    if len(path) > _MAX_DEPTH:
        raise ValueError(f"select is nested more than {_MAX_DEPTH} levels deep.")
    if select is ...:
        return b""
    if isinstance(select, Mapping):
        return {key: encode(inner, (*path, key)) for key, inner in select.items()}
    # A list of numbers is meant as an advanced index, which `_integer` rejects.
    if isinstance(select, list) and not any(isinstance(inner, int | str) for inner in select):
        return [encode(inner, (*path, position)) for position, inner in enumerate(select)]
    index = select if isinstance(select, tuple) else (select,)
    try:
        if sum(item is ... for item in index) > 1 or len(index) > _MAX_SUBSCRIPTS:
            raise ValueError("has more than one ..., or too many items")
        return b"".join(map(_pack, index))
    except (TypeError, ValueError) as error:
        keys = "".join(f'["{key}"]' if isinstance(key, str) else f"[{key!r}]" for key in path)
        raise type(error)(f"select{keys} is {select!r:.200}, which {error}.") from None


def _pack(item: object) -> bytes:
    if item is ... or item is None:
        return _SUBSCRIPT.pack(_NEW_AXIS if item is None else _ELLIPSIS, 0, 0, 0)
    if not isinstance(item, slice):
        return _SUBSCRIPT.pack(_INTEGER, _integer(item), 0, 0)
    if (step := 1 if item.step is None else _integer(item.step)) == 0:
        raise ValueError("has a step of 0")
    first, last = (-_END, _END) if step > 0 else (_END, -_END)
    start = first if item.start is None else _integer(item.start)
    return _SUBSCRIPT.pack(_SLICE, start, last if item.stop is None else _integer(item.stop), step)


def _integer(item: Any) -> int:
    rank = getattr(item, "ndim", 0)
    if isinstance(item, bool) or not hasattr(item, "__index__") or rank:
        raise TypeError(
            "is no basic index. Give ints, slices and ..., as in np.s_[:8, 3]; or a dict of keys"
        )
    return max(-_END, min(operator.index(item), _END))
