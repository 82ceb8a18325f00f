"""Checks the arguments of `Publisher` and `Subscriber`, and takes them as people write them."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorxfer import system
from tensorxfer.errors import BackendUnavailable
from tensorxfer.weights import _libraries
from tensorxfer.weights._state import FLOATING, Casts

_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
}


def integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is an int, not a {type(value).__name__}.") from None
    if least is not None and number < least:
        raise ValueError(f"{name} is {number}; it must be {least} or more.")
    return int(number)


def parse_dtype(dtype: Any) -> Casts:
    if isinstance(dtype, Mapping):
        return Casts({name: _dtype_name(one) for name, one in dtype.items() if one is not None})
    return Casts(default=None if dtype is None else _dtype_name(dtype))


def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, (str, _libraries.class_named("torch", "dtype"))):
        name = str(dtype).strip().lower().removeprefix("torch.")
        name = _DTYPE_ALIASES.get(name, name)
    else:
        name = str(np.dtype(dtype))
    if not name.startswith(FLOATING):
        raise ValueError(f"dtype is {dtype!r}, which is no floating dtype such as bfloat16.")
    return name


def parse_device(device: Any) -> str | None:
    if device is None:
        return None
    ordinal = device if isinstance(device, int) else getattr(device, "id", None)  # CuPy's has one
    text = str(device).strip().lower() if ordinal is None else f"cuda:{ordinal}"
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", text)):
        raise ValueError(f'device is {device!r}; it can be "cpu", "cuda", or the like of "cuda:1".')
    if text != "cpu":
        try:
            count = len(system.cuda_info()["gpus"])
        except BackendUnavailable as error:
            raise BackendUnavailable(f'device="{text}": {error}. Use "cpu".') from None
        if int(match[1] or 0) >= count:
            raise ValueError(f'device is "{text}", but the last GPU here is "cuda:{count - 1}".')
    return text
