"""The codec for the `Encoding`s in a tokenizer's output, which map its tokens to words and text."""

from __future__ import annotations

from typing import Any

from tokenizers import Encoding

from tensorxfer._values.codecs.interface import Codec, by_name


def _unflatten(state: bytes) -> Any:
    encoding = Encoding()
    encoding.__setstate__(state)  # which is JSON
    return encoding


_ENCODING = Codec("Encoding", Encoding.__getstate__, _unflatten)

codec_named = by_name(_ENCODING).get


def codec_for(value: Any) -> Codec | None:
    return _ENCODING if type(value) is Encoding else None
