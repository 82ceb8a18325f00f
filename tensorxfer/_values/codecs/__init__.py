"""Flattens and rebuilds every type that the core does not know itself.

The core knows dicts, lists, tuples, plain leaves and dense arrays. A codec turns any other value
into those, and back: interface.py says how. Codecs come in families, one module each, which are
imported when the first of their values is seen.

A message names its codecs as "family:name". Such a name only selects among the codecs that this
process has. It is never imported, and nothing is unpickled.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from tensorxfer._system import limits
from tensorxfer._values import arrays
from tensorxfer._values.arrays.interface import Exported
from tensorxfer._values.codecs import pytrees, registered
from tensorxfer._values.codecs.interface import Codec, Container, Family, keep_target

# Each of these families has the types of the package with its name.
_LIBRARIES = ("numpy", "torch", "jax", "tensordict", "tokenizers")
_FAMILIES = ("registered", "python", "pytrees", *_LIBRARIES)


def split(
    value: Any, in_into: bool, writable: bool, attribute_of: Any
) -> Exported | tuple[Any, ...]:
    """Describes a value to the core, which puts the value's path before the text of any TypeError
    or ValueError. `writable` says that it is in a publication that peers may write to.

    Returns an array's memory; or a codec's name and the contents; or, for a `Container`, the name,
    the signature, the attributes, the contents, and whether to call `fill` after the transfer.
    """
    family, codec = _codec_for(value)
    if codec is None:
        if exported := arrays.export(value, in_into or writable):
            return exported
        raise TypeError(registered.advice_for(value, attribute_of))

    if writable and isinstance(value, bytearray):
        raise ValueError("is a bytearray, which peers cannot write to. Pass np.frombuffer() of it.")
    name, flat = f"{family}:{codec.name}", codec.flatten(value)
    if type(flat) is not Container:
        return name, flat
    # A write runs no Python at the owner, so nothing calls `fill`. A TensorDict needs it only for
    # its plain leaves, which a write leaves alone.
    if writable and codec.fill not in (None, keep_target) and family != "tensordict":
        what = flat.signature or f"a {type(value).__name__}"
        raise ValueError(f"is {what}, but peers can write only to dense tensors.")
    if not in_into:
        return name, flat.signature, flat.attributes, flat.contents, False
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        raise ValueError("is read-only. Pass a writable copy.")
    return name, flat.signature, None, flat.contents, codec.fill is not None


def join(name: str, *parts: Any) -> Any:
    """Rebuilds a value from its contents, or from its signature, attributes and contents."""
    codec = _codec_named(*name.split(":", 1))
    return codec.unflatten(*parts) if len(parts) == 1 else codec.unflatten(parts[2], parts[1])


def fill(target: Any, received: Any, written: set[int]) -> Any:
    """Completes a container of `into`, and returns what stands for it in the result."""
    _, codec = _codec_for(target)
    return codec.fill(target, received, written) if codec and codec.fill else received


def _codec_for(value: Any) -> tuple[str, Codec | None]:
    if codec := registered.codec_for(value):
        return "registered", codec
    family = _family_of(value if type(value) is type else type(value))
    if codec := _family(family).codec_for(value):
        return family, codec
    return "pytrees", None if arrays.is_array(value) else pytrees.codec_for(value)


def _codec_named(family: str, name: str) -> Codec:
    if family == "tokenizers" and family not in sys.modules:
        raise TypeError(f"it holds a tokenizers.{name}; import tokenizers here too")
    if family not in _FAMILIES or not (codec := _family(family).codec_named(name)):
        raise TypeError(f"it holds a {family}:{name}, which this process does not know")
    return codec


@functools.lru_cache(maxsize=1024)
def _family_of(cls: type) -> str:
    if getattr(cls, "_is_tensorclass", False):  # its decorator gives it no base class
        return "tensordict"
    packages = (str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return next((package for package in packages if package in _LIBRARIES), "python")


@functools.cache
def _family(name: str) -> Family:
    family: Family = limits.import_module(f"{__name__}.{name}")
    return family
