"""Codecs for the types of Python's standard library, and for addresses and tickets."""

from __future__ import annotations

import builtins
import functools
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from operator import attrgetter
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from types import EllipsisType
from typing import Any
from uuid import UUID

from tensorxfer._values.codecs.interface import Codec, Container, by_name
from tensorxfer.address import Address, Ticket

_FACTORIES: dict[str, type | None] = {
    "None": None,
    **{cls.__name__: cls for cls in (Counter, OrderedDict, deque)},
    **{name: cls for name, cls in vars(builtins).items() if type(cls) is type and name[0] != "_"},
}
_DAY = "year", "month", "day"
_TIME = "hour", "minute", "second", "microsecond", "tzinfo", "fold"


def _flatten_ordered_dict(ordered: OrderedDict[Any, Any]) -> Container:
    return Container(dict(ordered.items()), getattr(ordered, "_metadata", None))


def _unflatten_ordered_dict(items: dict[Any, Any], metadata: Any) -> OrderedDict[Any, Any]:
    ordered = OrderedDict(items)
    if metadata is not None:  # of a state dict
        ordered._metadata = metadata  # type: ignore[attr-defined]
    return ordered


def _flatten_defaultdict(items: defaultdict[Any, Any]) -> Container:
    factory = items.default_factory
    name = getattr(factory, "__name__", "None")
    if _FACTORIES.get(name) is not factory:
        raise TypeError("is a defaultdict whose factory is no builtin type. Pass dict() of it.")
    return Container(dict(items), name)


def _zone_named(key: str) -> zoneinfo.ZoneInfo:
    # For an unknown key, ZoneInfo would try to import a package with a name like it.
    if key.removeprefix("posix/").removeprefix("right/") not in _zones():
        raise ValueError(f"this host has no time zone {key!r}; install tzdata")
    return zoneinfo.ZoneInfo(key)


def _key_of(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key is None:
        raise TypeError("is a ZoneInfo that has no key. Pass the .astimezone(UTC) of its time.")
    return zone.key


_zones = functools.cache(zoneinfo.available_timezones)


def _as(cls: type, flatten: Callable[[Any], Any]) -> tuple[type, Codec]:
    """The codec of a class that is rebuilt from one argument."""
    return cls, Codec(cls.__name__, flatten, cls)


def _by_position(cls: type, *names: str) -> tuple[type, Codec]:
    return cls, Codec(cls.__name__, attrgetter(*names), lambda values: cls(*values))


def _by_keyword(cls: type, *names: str) -> tuple[type, Codec]:
    def unflatten(values: tuple[Any, ...]) -> Any:
        return cls(**dict(zip(names, values, strict=True)))

    return cls, Codec(cls.__name__, attrgetter(*names), unflatten)


_BY_CLASS: dict[type, Codec] = {
    OrderedDict: Codec("OrderedDict", _flatten_ordered_dict, _unflatten_ordered_dict),
    defaultdict: Codec(
        "defaultdict",
        _flatten_defaultdict,
        lambda items, name: defaultdict(_FACTORIES[name], items),
    ),
    Counter: Codec(
        "Counter", lambda items: Container(dict(items)), lambda items, _: Counter(items)
    ),
    deque: Codec("deque", lambda items: Container(list(items), items.maxlen), deque),
    timezone: Codec("timezone", lambda zone: zone.__getinitargs__(), lambda args: timezone(*args)),
    zoneinfo.ZoneInfo: Codec("ZoneInfo", _key_of, _zone_named),
    EllipsisType: Codec("Ellipsis", lambda _: None, lambda _: ...),
}
_BY_CLASS.update(
    [
        _as(set, list),
        # It may be a key, which `into` and `select` have to find whatever a process's hashes are.
        _as(frozenset, lambda items: sorted(items, key=repr)),
        _as(bytearray, bytes),
        _by_position(complex, "real", "imag"),
        _by_position(range, "start", "stop", "step"),
        _by_position(slice, "start", "stop", "step"),
        _by_position(date, *_DAY),
        _by_position(timedelta, "days", "seconds", "microseconds"),
        _by_keyword(time, *_TIME),
        _by_keyword(datetime, *_DAY, *_TIME),
        *(_as(cls, str) for cls in (PosixPath, PurePosixPath, PureWindowsPath, UUID)),
        *(_as(cls, str) for cls in (Address, Ticket)),
    ]
)
codec_named = by_name(*_BY_CLASS.values()).get


def codec_for(value: Any) -> Codec | None:
    return _BY_CLASS.get(type(value))
