"""Parses and formats sizes. Every unit is a power of 1024, as in nccl-tests."""

from tensorxfer import system

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def parse_size(text: str) -> int:
    if (size := system.parse_size(text)) < 1:
        raise ValueError(f"{text!r} is less than a byte.")
    return size


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.4g} {_UNITS[power]}"
