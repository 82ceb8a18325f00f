"""Addresses and tickets. Both hold a secret, which `str` shows and `repr` hides."""

from __future__ import annotations

import re
from typing import Any

from tensorxfer import _core


def redact(text: str) -> str:
    return re.sub(r"//\w+@", "//***@", text)


def host_id(address: str) -> str:
    """Is equal for the whole addresses of endpoints that share a loopback interface."""
    return address.split("/")[3][:8]


def is_loopback(address: str) -> bool:
    """Whether only its own host can reach the endpoint with this whole address."""
    return re.search(r"@(127\.|\[::1\]|localhost:)", address) is not None


def owner_of(ticket: str) -> str:
    """The address of a ticket's owner, without the secret."""
    return redact(ticket.rpartition("/")[0])


class Address(str):
    """Names one endpoint until it closes, and lets any holder send to it. Its str works too."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"Address({redact(str(self))!r})"


class Ticket:
    """Lets any holder fetch one published value. It pickles, and `parse` undoes `str`."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"A ticket is a Ticket or its str, not a {type(text).__name__}.")
        self._text = _core.parse_ticket(text.encode(errors="replace").decode())

    @classmethod
    def parse(cls, text: str) -> Ticket:
        """The ticket whose `str` this is. Raises ValueError if it is damaged."""
        return cls(text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Ticket({redact(self._text)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ticket) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ticket, (self._text,)


def text_of(ticket: Ticket | str) -> str:
    return str(ticket if isinstance(ticket, Ticket) else Ticket(ticket))
