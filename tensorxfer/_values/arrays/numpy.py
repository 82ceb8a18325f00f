"""The adapter for NumPy arrays and scalars of any fixed-size dtype."""

from __future__ import annotations

import functools
import importlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorxfer._values.arrays.interface import NUMPY, Exported

_SWAPPED = "byte-swapped "


def export(array: NDArray[Any], writable: bool) -> Exported:
    if type(array) not in (np.ndarray, np.memmap):
        # What the subclass adds, such as a mask or a unit, would be lost silently.
        raise TypeError(f"is a {type(array).__name__}. Pass np.asarray() of it for the bare data.")
    return Exported(NUMPY, array, name_of(array.dtype))


def adopt(memory: NDArray[Any], dtype: str, shape: list[int]) -> NDArray[Any]:
    if memory.ndim > 1:  # it is strided, and its last axis has the bytes of an element
        return memory.view(dtype_named(dtype)).reshape(shape)
    array: NDArray[Any] = np.ndarray(shape, dtype_named(dtype), memory)
    if array.nbytes != memory.nbytes:
        raise ValueError(f"{dtype} has another size here")
    return array


def split_scalar(scalar: np.generic) -> tuple[str, bytes, Any]:
    name, equal = name_of(scalar.dtype), None
    if isinstance(scalar, np.bool_ | np.str_ | np.bytes_ | np.float64) or scalar.dtype.kind in "iu":
        equal = scalar.item()
    # An empty string has one NUL in an array.
    return name, np.asarray(scalar).tobytes()[: scalar.itemsize], equal


def join_scalar(dtype: str, data: bytes, _equal: object) -> Any:
    # Indexing an array would strip a string's trailing NULs.
    kind = dtype_named(dtype).kind
    if kind == "S":
        return np.bytes_(data)
    if kind == "U":
        return np.str_(
            data.decode("utf-32-be" if dtype[0] == ">" else "utf-32-le", "surrogatepass")
        )
    return adopt(np.frombuffer(bytearray(data), np.uint8), dtype, [])[()]


def name_of(dtype: np.dtype[Any]) -> str:
    """The dtype's name, which is also torch's if torch has it. A record dtype becomes JSON."""
    if dtype.hasobject:
        raise TypeError(f"has the dtype {dtype}, which holds objects. Pass its .tolist().")
    description = describe_dtype(dtype)
    return description if isinstance(description, str) else json.dumps(description)


@functools.lru_cache(maxsize=256)
def dtype_named(name: str) -> np.dtype[Any]:
    dtype = build_dtype(json.loads(name) if name.startswith("{") else name)
    if dtype.hasobject:  # its bytes would be taken for pointers
        raise ValueError(f"dtype {dtype} holds Python objects")
    return dtype


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype is not None:
        return [describe_dtype(dtype.subdtype[0]), dtype.subdtype[1]]
    if dtype.names is not None and dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        return {
            "names": dtype.names,
            "formats": [describe_dtype(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
        }
    if dtype.type.__module__ == "ml_dtypes":
        return dtype.name if dtype.isnative else _SWAPPED + dtype.name
    if dtype.kind in "biufc" and dtype.isnative:
        return dtype.name
    if dtype.type.__module__ != "numpy":
        raise TypeError(
            f"has the dtype {dtype}, which is neither NumPy's nor ml_dtypes'. "
            "Pass its .astype() of one that is."
        )
    return dtype.str


def build_dtype(description: Any) -> np.dtype[Any]:
    if isinstance(description, list):
        description = (build_dtype(description[0]), tuple(description[1]))
    elif isinstance(description, dict):
        description = {
            **description,
            "formats": [build_dtype(one) for one in description["formats"]],
        }
    elif description.startswith(_SWAPPED):
        description = build_dtype(description.removeprefix(_SWAPPED)).newbyteorder()
    elif description.isidentifier() and description not in np.sctypeDict:
        description = getattr(importlib.import_module("ml_dtypes"), description)
    dtype: np.dtype[Any] = np.dtype(description)
    return dtype
