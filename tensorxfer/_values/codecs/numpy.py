"""Codecs for NumPy's dtypes, and for arrays that are more than elements of a fixed size."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorxfer._values.arrays.numpy import build_dtype, describe_dtype
from tensorxfer._values.codecs.interface import Codec, Container, by_name, keep_target

_LONG_STRING = 128  # characters; shorter strings are quicker to send one by one


def _flatten_string_dtype(dtype: Any) -> dict[str, Any]:
    return {name: getattr(dtype, name) for name in ("coerce", "na_object") if hasattr(dtype, name)}


def _flatten_objects(array: NDArray[Any]) -> Container:
    elements, ends = array.ravel().tolist(), None
    if _are_long_strings(elements):  # one long string moves as a tensor does, with fewer copies
        elements, ends = "".join(elements), np.cumsum(list(map(len, elements)), 0, "<i8").tobytes()
    return Container(
        elements, (array.dtype, array.shape, ends), f"{array.dtype}{list(array.shape)}"
    )


def _are_long_strings(elements: list[Any]) -> bool:
    sample = [len(one) if type(one) is str else 0 for one in elements[:: len(elements) // 16 + 1]]
    return sum(sample) > _LONG_STRING * len(sample) and set(map(type, elements)) == {str}


def _unflatten_objects(elements: Any, attributes: Any) -> NDArray[Any]:
    dtype, shape, ends = attributes
    if ends is not None:
        bounds = itertools.pairwise([0, *np.frombuffer(ends, "<i8").tolist()])
        elements = [elements[start:end] for start, end in bounds]
    # np.array would make an element that is a sequence into another axis.
    array = np.array(elements, dtype) if dtype.kind == "T" else np.fromiter(elements, object)
    return array.reshape(shape)


def _fill_objects(target: NDArray[Any], received: NDArray[Any], _: set[int]) -> NDArray[Any]:
    target[...] = received
    return target


def _flatten_fields(array: NDArray[Any]) -> Container:
    fields = {name: array[name] for name in array.dtype.names or ()}
    return Container(fields, (array.dtype, array.shape))


def _unflatten_fields(fields: dict[str, NDArray[Any]], attributes: Any) -> NDArray[Any]:
    array = np.zeros(attributes[1], attributes[0])
    for name, field in fields.items():
        array[name] = field
    return array


def _flatten_masked(array: Any) -> Container:
    mask = None if array.mask is np.ma.nomask else array.mask
    # The fill_value property would store a default that may not fit the dtype.
    return Container(
        {"data": array.data}, (mask, array.hardmask, array._fill_value), "a masked array"
    )


def _unflatten_masked(contents: dict[str, Any], attributes: Any) -> Any:
    mask, is_hard, fill_value = attributes
    array = np.ma.MaskedArray(
        contents["data"], np.ma.nomask if mask is None else mask, hard_mask=is_hard
    )
    array._fill_value = fill_value  # type: ignore[attr-defined]
    return array


def _fill_masked(target: Any, received: Any, written: set[int]) -> Any:
    """Writes the mask in place, for the array that the target may be a view of. It gets a new mask
    if it has none to write, or if another array of `into` has the same one."""
    mask = target.mask
    if mask is np.ma.nomask or mask.ctypes.data in written or not mask.flags.writeable:
        target._mask = received.mask
    else:
        mask[...] = received.mask
        written.add(mask.ctypes.data)
    target._hardmask, target._fill_value = received.hardmask, received._fill_value
    return target


_DTYPE = Codec("dtype", describe_dtype, build_dtype)
_STRING_DTYPE = Codec(
    "StringDType", _flatten_string_dtype, lambda options: np.dtypes.StringDType(**options)
)
_SCALAR_TYPE = Codec("type", np.dtype, lambda dtype: dtype.type)
_OBJECTS = Codec("objects", _flatten_objects, _unflatten_objects, _fill_objects)
_FIELDS = Codec("fields", _flatten_fields, _unflatten_fields, keep_target)
_RECORDS = Codec(
    "recarray",
    lambda array: Container(array.view(np.ndarray)),
    lambda array, _: np.asarray(array).view(np.recarray),
    keep_target,
)
_MASKED = Codec("MaskedArray", _flatten_masked, _unflatten_masked, _fill_masked)
_MASKED_CONSTANT = Codec("masked", lambda _: None, lambda _: np.ma.masked)

codec_named = by_name(
    _DTYPE, _STRING_DTYPE, _SCALAR_TYPE, _OBJECTS, _FIELDS, _RECORDS, _MASKED, _MASKED_CONSTANT
).get


def codec_for(value: Any) -> Codec | None:
    cls = type(value)
    if cls is np.ndarray:
        return (_FIELDS if value.dtype.names else _OBJECTS) if value.dtype.hasobject else None
    if isinstance(value, np.dtype):
        return _STRING_DTYPE if value.kind == "T" else _DTYPE
    if cls is type:  # such as np.float32, which many programs use for a dtype
        return _SCALAR_TYPE if _is_scalar_type(value) else None
    if cls is np.recarray:
        return _RECORDS
    if cls is np.ma.MaskedArray:
        return _MASKED
    return _MASKED_CONSTANT if value is np.ma.masked else None


def _is_scalar_type(cls: type) -> bool:
    return cls in np.sctypeDict.values() or cls.__module__ == "ml_dtypes"
