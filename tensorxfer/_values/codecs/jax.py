"""The codec for JAX's random keys."""

from __future__ import annotations

from typing import Any

import jax

from tensorxfer._values.codecs.interface import Codec, Container, by_name


def _flatten_key(key: jax.Array) -> Container:
    implementation = str(jax.random.key_impl(key))
    return Container(jax.random.key_data(key), implementation)


_KEY = Codec("key", _flatten_key, lambda data, name: jax.random.wrap_key_data(data, impl=name))

codec_named = by_name(_KEY).get


def codec_for(value: Any) -> Codec | None:
    is_key = isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
    return _KEY if is_key else None
