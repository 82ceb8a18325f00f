"""Splits and rebuilds containers other than dict, list and tuple.

The sender splits a container into a type name, plain attributes and contents, and the receiver
joins them again. A name from a peer never imports or constructs a type that is not listed here or
registered.
"""

from __future__ import annotations

import importlib
from collections import OrderedDict
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)
_ORDERED_DICT = "OrderedDict"
_TENSORDICT = "tensordict"

_fields: dict[type, tuple[str, ...]] = {}
_by_name: dict[str, type] = {}


def register_type(cls: _Class) -> _Class:
    """Lets values hold this namedtuple or dataclass. Both sides call it; it is a decorator too."""
    import dataclasses

    if isinstance(cls, type) and dataclasses.is_dataclass(cls):
        _fields[cls] = tuple(field.name for field in dataclasses.fields(cls))
    elif isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields"):
        _fields[cls] = tuple(cls._fields)
    else:
        raise TypeError(f"register_type takes a namedtuple or dataclass type, not {cls!r}.")
    _by_name[_name_of(cls)] = cls
    return cls


def split(container: Any) -> tuple[str, Any, Any]:
    """Raises TypeError for an unknown type. The core puts the value's path before the message."""
    cls = type(container)
    if cls is OrderedDict:
        return _ORDERED_DICT, getattr(container, "_metadata", None), dict(container.items())
    if cls in _fields:
        return _split_registered(container)
    if _is_tensordict(container):
        attributes, contents = _tensordict().split(container)
        return _TENSORDICT, attributes, contents

    if hasattr(cls, "_fields") or hasattr(cls, "__dataclass_fields__"):
        advice = f"Call tensorxfer.register_type({cls.__name__}) on both sides."
    else:
        advice = (
            "A value holds tensors, dicts, lists, tuples, None, bool, int, float, str and bytes."
        )
    raise TypeError(f"is a {_name_of(cls).removeprefix('builtins.')}. {advice}")


def join(name: str, attributes: Any, contents: Any) -> Any:
    if name == _ORDERED_DICT:
        ordered = OrderedDict(contents)
        if attributes is not None:
            ordered._metadata = attributes  # type: ignore[attr-defined]
        return ordered
    if name == _TENSORDICT:
        return _tensordict().join(attributes, contents)

    cls = _registered_as(name)
    if set(contents) != set(_fields[cls]):
        raise ValueError(f"{name} has the fields {_fields[cls]} here, but {tuple(contents)} there")
    if issubclass(cls, tuple):
        return tuple.__new__(cls, (contents[field] for field in _fields[cls]))
    # As pickle does, this skips __init__: __post_init__ has already run at the sender.
    instance: object = object.__new__(cls)
    for field, value in contents.items():
        object.__setattr__(instance, field, value)
    if attributes:
        vars(instance).update(attributes)
    return instance


def update_non_tensors(into: Any, value: Any) -> None:
    """Gives each TensorDict in `into` the non-tensor entries of the value that has filled it."""
    if into is value or (_is_tensordict(into) and _tensordict().update_if_leaf(into, value)):
        return
    targets, sources = _contents(into), _contents(value)
    if isinstance(targets, dict | list | tuple):
        for key in targets if isinstance(targets, dict) else range(len(targets)):
            update_non_tensors(targets[key], sources[key])


def _contents(value: Any) -> Any:
    return split(value)[2] if type(value) in _fields or _is_tensordict(value) else value


def _is_tensordict(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == _TENSORDICT


def _split_registered(container: Any) -> tuple[str, Any, Any]:
    cls = type(container)
    try:
        contents = {name: getattr(container, name) for name in _fields[cls]}
    except AttributeError as error:
        raise TypeError(f"is a {cls.__name__} with an unset field: {error}.") from None
    # What __post_init__ has set beside the fields, since it does not run again.
    attributes = {
        name: value
        for name, value in getattr(container, "__dict__", {}).items()
        if name not in contents and not name.startswith("__") and not isinstance(container, tuple)
    }
    return _name_of(cls), attributes or None, contents


def _name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _registered_as(name: str) -> type:
    if name in _by_name:
        return _by_name[name]
    # One file is `__main__` in one process, and `__mp_main__` or an imported module in another.
    short = name.rpartition(".")[2]
    matches = [cls for cls in _by_name.values() if cls.__name__ == short]
    if len(matches) != 1:
        raise TypeError(f"it holds a {name}; call tensorxfer.register_type({short}) here too")
    return matches[0]


def _tensordict() -> Any:
    return importlib.import_module("tensorxfer._values.tensordict")
