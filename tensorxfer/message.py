"""What `recv_from` returns, and the tag that matches any message."""

from __future__ import annotations

import enum
from typing import Any, Final, NamedTuple

from tensorxfer.address import Address


class Message(NamedTuple):
    """A received value, with the address of its sender and its tag."""

    value: Any
    peer: Address
    tag: int | str


class _Wildcard(enum.Enum):
    ANY_TAG = enum.auto()

    def __repr__(self) -> str:
        return self.name


ANY_TAG: Final = _Wildcard.ANY_TAG
"""As a receive's tag, takes a sender's oldest message. It skips the tags that start with
"tensorxfer.", which are the library's."""
