"""Parses sizes and TENSORXFER_ variables, and computes defaults that depend on the machine."""

from __future__ import annotations

import contextlib
import numbers
import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

_LARGEST_SIZE = 2**62
_LARGEST_DEFAULT_POOL = 2**31  # about the weights that one training step sends
_SIZE = r"(?P<number>(\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d+)?)\s*((?P<unit>[kmgtp])i?)?(b|bytes?)?"
_SWITCHES = dict.fromkeys(["1", "on", "yes", "true"], True)
_SWITCHES |= dict.fromkeys(["0", "off", "no", "false"], False)


def check() -> None:
    """Raises now for a bad variable that would otherwise be read in the middle of a transfer."""
    size_variable("CACHE_BYTES")
    exchanges_deleters()


def variable(name: str) -> str:
    return os.environ.get(f"TENSORXFER_{name}", "").strip()


def parse_size(text: str) -> int:
    """Every unit is a power of 1024, as in nccl-tests and UCX."""
    match = re.fullmatch(_SIZE, text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size. Try 80, 4k, 16M, 1.5GiB or 2e9.")
    digits = match["number"].replace("_", "")
    number = int(digits) if digits.isdecimal() else float(digits)
    size = number * 1024 ** " kmgtp".index(match["unit"] or " ")
    if size >= 2**64:
        raise ValueError(f"{text!r} is too large.")
    return min(int(size), _LARGEST_SIZE)


def size(name: str, value: object) -> int:
    """Converts an argument or a variable to a number of bytes. `name` is for errors."""
    if isinstance(value, str):
        try:
            return parse_size(value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    if hasattr(value, "__index__"):
        count: int = value.__index__()
    elif isinstance(value, numbers.Real) and float(value).is_integer():
        count = int(float(value))
    else:
        raise TypeError(f'{name} is a whole number of bytes or a size such as "2G", not {value!r}.')
    if not 0 <= count <= _LARGEST_SIZE:
        raise ValueError(f"{name} is {count}; it must be from 0 to {_LARGEST_SIZE}.")
    return count


def size_variable(name: str) -> int | None:
    return size(f"TENSORXFER_{name}", text) if (text := variable(name)) else None


def exchanges_deleters() -> bool:
    text = variable("TORCH_DELETER_EXCHANGE") or "on"
    if text.lower() not in _SWITCHES:
        raise ValueError(f"TENSORXFER_TORCH_DELETER_EXCHANGE is {text!r}. Set it to on or off.")
    return _SWITCHES[text.lower()]


def pool_limit() -> int:
    chosen = size_variable("POOL_BYTES")
    return min(_LARGEST_DEFAULT_POOL, memory_limit() // 8) if chosen is None else chosen


def memory_limit() -> int:
    """The machine's RAM, or the lowest limit of this process's cgroup and those above it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")]
    for path in _cgroup_limit_files():
        limits += [int(line) for line in _lines(path) if line.isdecimal()]
    return min(limits)


def available_memory() -> int:
    """What the machine and each cgroup have left, counting their page cache as free."""
    left = [int(line.split()[1]) << 10 for line in _lines("/proc/meminfo") if "MemAvail" in line]
    for path in _cgroup_limit_files():
        folder = os.path.dirname(path)
        for limit in filter(str.isdecimal, _lines(path)):
            used = dict(line.split() for line in _lines(f"{folder}/memory.stat"))
            kinds = ("anon", "shmem") if "anon" in used else ("total_rss", "total_shmem")
            left.append(int(limit) - sum(int(used.get(kind, 0)) for kind in kinds))
    return max(0, min(left, default=memory_limit()))


def _cgroup_limit_files() -> Iterator[str]:
    """A container may see its own cgroup as the root of the mount, so every level is tried."""
    for line in _lines("/proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        for level in (path := PurePosixPath(group), *path.parents):
            if not controllers:
                yield f"/sys/fs/cgroup{level}/memory.max"
                yield f"/sys/fs/cgroup{level}/memory.high"
            elif "memory" in controllers.split(","):
                yield f"/sys/fs/cgroup/memory{level}/memory.limit_in_bytes"


def _lines(path: str) -> list[str]:
    with contextlib.suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read().splitlines()
    return []
