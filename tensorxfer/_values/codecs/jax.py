"""Codecs for JAX's random keys, and for its dtypes such as `jax.numpy.float32`."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from tensorxfer._values.codecs.interface import Codec, Container, by_name


def _flatten_key(key: jax.Array) -> Container:
    implementation = str(jax.random.key_impl(key))
    return Container(jax.random.key_data(key), implementation)


_KEY = Codec("key", _flatten_key, lambda data, name: jax.random.wrap_key_data(data, impl=name))
_SCALAR_TYPE = Codec(
    "type", lambda cls: cls.dtype, lambda dtype: getattr(jax.numpy, np.dtype(dtype).name)
)

codec_named = by_name(_KEY, _SCALAR_TYPE).get


def codec_for(value: Any) -> Codec | None:
    if type(value) is type(jax.numpy.float32):
        return _SCALAR_TYPE
    is_key = isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
    return _KEY if is_key else None
