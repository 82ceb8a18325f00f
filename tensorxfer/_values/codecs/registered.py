"""`register_type`, and the codecs that it makes for the classes that come without functions."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable
from types import BuiltinFunctionType, MemberDescriptorType, NoneType
from typing import Any, TypeVar

from tensorxfer._values.codecs.interface import Codec, Container, name_of

_Class = TypeVar("_Class", bound=type)
# The core handles these before it looks for a codec.
_NATIVE = {name_of(cls) for cls in (dict, list, tuple, NoneType, bool, int, float, str, bytes)}
_NATIVE |= {"numpy.ndarray", "torch.Tensor", "torch.nn.parameter.Parameter"}

_by_class: dict[type, Codec] = {}
_by_name: dict[str, Codec] = {}


def register_type(
    cls: _Class,
    flatten: Callable[[Any], Any] | None = None,
    unflatten: Callable[[Any], Any] | None = None,
) -> _Class:
    """Lets values hold instances of this class. Both sides call it; it is a decorator too.

    `flatten(obj)` returns a value, and `unflatten(value)` returns the object. A namedtuple, a
    dataclass, an enum, and a subclass of dict or UserDict need neither.
    """
    if flatten is None and unflatten is None:
        if cls is OrderedDict or getattr(cls, "_is_tensorclass", False):
            return cls  # it has a codec already
        codec = _default_codec(cls) if isinstance(cls, type) else None
        if codec is None:
            raise TypeError(
                "register_type takes a namedtuple or dataclass type, an enum, a subclass of dict, "
                f"or any class with flatten= and unflatten=; not {cls!r} alone."
            )
    elif not (isinstance(cls, type) and callable(flatten) and callable(unflatten)):
        raise TypeError("register_type takes a class, and functions as flatten= and unflatten=.")
    elif name_of(cls) in _NATIVE:
        raise TypeError(f"A {cls.__name__} always crosses as it is. Register a class around it.")
    else:
        codec = Codec(name_of(cls), functools.partial(_call_flatten, flatten), unflatten)
    _by_class[cls] = _by_name[codec.name] = codec
    return cls


def codec_for(value: Any) -> Codec | None:
    return _by_class.get(type(value))


def codec_named(name: str) -> Codec:
    if name in _by_name:
        return _by_name[name]
    # One file is `__main__` in one process, and `__mp_main__` or an imported module in another.
    short = name.rpartition(".")[2]
    alike = [codec for codec in _by_name.values() if codec.name.rpartition(".")[2] == short]
    if len(alike) == 1:
        return alike[0]
    raise TypeError(f"it holds a {name}; call tensorxfer.register_type({short}) here too")


def advice_for(value: Any, attribute_of: Any) -> str:
    """Says what a value that has no codec is, and how to send it."""
    cls = type(value)
    what = f"is a {name_of(cls).removeprefix('builtins.')}"
    if _default_codec(cls):
        return f"{what}. Call tensorxfer.register_type({cls.__name__}) on both sides."
    if attribute_of is not None:
        cls = type(attribute_of)
        what += f", among the attributes of a {cls.__name__}"
    elif callable(value) and hasattr(value, "__qualname__"):
        return f"is the class or function {value.__qualname__}. Pass its name."
    elif callable(getattr(cls, "state_dict", None)):
        return f"{what}. Pass its .state_dict()."
    return f"{what}. {functions_needed(cls)}"


def functions_needed(cls: type) -> str:
    call = f"tensorxfer.register_type({cls.__name__}, flatten=..., unflatten=...)"
    return f"Call {call} on both sides."


def _call_flatten(flatten: Callable[[Any], Any], value: Any) -> Any:
    try:
        return flatten(value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"is a {type(value).__name__}, whose flatten raised {error!r}.") from error


def _default_codec(cls: type) -> Codec | None:
    flatten: Callable[[Any], Any]
    unflatten: Callable[..., Any]
    if issubclass(cls, enum.Flag):
        flatten, unflatten = lambda member: member.value, lambda cls, bits: cls(bits)
    elif issubclass(cls, enum.Enum):
        flatten, unflatten = lambda member: member.name, _member_named
    elif issubclass(cls, dict | UserDict) and not issubclass(cls, defaultdict) and cls is not dict:
        flatten, unflatten = _flatten_mapping, _unflatten_mapping
    elif hasattr(cls, "__dataclass_fields__"):
        flatten, unflatten = _flatten_dataclass, _instance_of
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        flatten, unflatten = lambda items: Container(_fields_of(items)), _unflatten_namedtuple
    else:
        return None
    return Codec(name_of(cls), flatten, functools.partial(unflatten, cls))


def _member_named(cls: type[enum.Enum], name: str) -> enum.Enum:
    if name not in cls.__members__:
        raise ValueError(f"{name_of(cls)} has no member {name} here")
    return cls[name]


@functools.lru_cache(maxsize=1024)
def _field_names(cls: Any) -> tuple[str, ...]:
    import dataclasses

    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return tuple(cls._fields) if issubclass(cls, tuple) else ()


def _fields_of(value: Any) -> dict[str, Any]:
    try:
        return {name: getattr(value, name) for name in _field_names(value.__class__)}
    except AttributeError as error:
        raise TypeError(
            f"is a {type(value).__name__} with an unset field: {error}. Set it, if only to None."
        ) from None


def _check_fields(cls: type, names: Any) -> None:
    if set(names) != set(here := _field_names(cls)):
        raise ValueError(f"{name_of(cls)} has the fields {here} here, but {tuple(names)} there")


def _vars(value: Any) -> dict[str, Any]:
    """Does not call __getattr__, which a mapping may send to its items."""
    return vars(value) if type(value).__dictoffset__ else {}


@functools.lru_cache(maxsize=1024)
def _slots(cls: Any) -> dict[str, Any]:
    members = (
        item
        for base in cls.__mro__[::-1]
        if "__slots__" in vars(base)
        for item in vars(base).items()
    )
    return {name: member for name, member in members if type(member) is MemberDescriptorType}


def _other_attributes(value: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """What __init__ or __post_init__ has set beside the fields, since it does not run again."""
    attributes = dict(_vars(value))
    for name, slot in _slots(value.__class__).items():
        with contextlib.suppress(AttributeError):  # it is not set
            attributes[name] = slot.__get__(value)
    return {
        name: one for name, one in attributes.items() if name not in fields and name[:2] != "__"
    }


def _builtin_base(cls: type) -> Any:
    """The class whose __new__ allocates an instance."""
    return next(b for b in cls.__mro__ if type(vars(b).get("__new__")) is BuiltinFunctionType)


def _instance_of(cls: type, fields: dict[str, Any], attributes: dict[str, Any] | None) -> Any:
    """As pickle does, this skips __init__: __post_init__ has already run at the sender."""
    _check_fields(cls, fields)
    instance = _builtin_base(cls).__new__(cls)
    for name in _field_names(cls):
        object.__setattr__(instance, name, fields[name])
    for name, value in attributes.items() if attributes else ():
        if slot := _slots(cls).get(name):
            slot.__set__(instance, value)
        else:
            vars(instance)[name] = value
    return instance


def _unflatten_namedtuple(cls: Any, fields: dict[str, Any], _: None) -> Any:
    _check_fields(cls, fields)
    return tuple.__new__(cls, (fields[name] for name in _field_names(cls)))


def _flatten_dataclass(value: Any) -> Container:
    cls = type(value)
    if (base := _builtin_base(cls)) is not object:  # its fields are not all of it
        raise TypeError(f"is a {cls.__name__}, which is a {base.__name__}. {functions_needed(cls)}")
    fields = _fields_of(value)
    return Container(fields, _other_attributes(value, fields) or None)


def _flatten_mapping(value: Any) -> Container:
    """A mapping may be a dataclass too, whose fields are its items, as in a ModelOutput."""
    is_user_dict = isinstance(value, UserDict)
    items = dict(value.data if is_user_dict else _dict_base(value).items(value))
    fields = _fields_of(value)
    # None says that its items are its attributes, as after `self.__dict__ = self`.
    attributes = None if _vars(value) is value else _other_attributes(value, fields)
    if is_user_dict and attributes:
        attributes.pop("data", None)
    # A field goes in the contents, for `into` to fill, unless it is None or its name is taken.
    in_contents = {n: f for n, f in fields.items() if f is not None and items.get(n, f) is f}
    rest = {name: field for name, field in fields.items() if name not in in_contents}
    return Container(items | in_contents, (len(items), list(in_contents), rest, attributes))


def _unflatten_mapping(cls: type, contents: dict[Any, Any], state: Any) -> Any:
    item_count, in_contents, rest, attributes = state
    instance = _instance_of(cls, {name: contents[name] for name in in_contents} | rest, attributes)
    items = list(contents.items())[:item_count]
    if isinstance(instance, UserDict):
        vars(instance)["data"] = dict(items)
    else:
        for key, value in items:
            _dict_base(instance).__setitem__(instance, key, value)
    if attributes is None:
        object.__setattr__(instance, "__dict__", instance)
    return instance


def _dict_base(value: Any) -> Any:
    """The subclass's own methods may have side effects, or refuse to change it."""
    return OrderedDict if isinstance(value, OrderedDict) else dict
