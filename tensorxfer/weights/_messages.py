"""The messages between the leader and its clients, which are trainer ranks and subscribers.

No two clients exchange messages: they only fetch from each other, with tickets that the leader has
passed on. A message travels as a plain tuple: the client's id, a serial number, the message's kind
and its fields. An answer has the serial number of its question.

A version's id differs from every other's, even where two runs of a trainer use the same number.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Deltas = bool | Literal["auto"]
_LONGEST_NAME = 1000  # with 4 bytes for each character, it still fits a tag

# Between a trainer rank and the leader.


class Report(NamedTuple):
    """All that a rank has. It replaces the earlier reports. Times are on the rank's clock."""

    rank: int
    world_size: int
    started: float
    sent: float
    leaders: list[str]
    """The runs of the first leader that has answered this rank, and of the last."""
    least_offset: float
    """The last Status's time, less the rank's own time when that arrived."""
    held: list[tuple[int, str, str, float]]
    """Each snapshot's version, ticket, layout id and time."""
    layouts: dict[str, bytes]
    """Those that the leader may not have yet."""
    dropping: int | None
    """A version that the rank will overwrite, unless the answer says that it is complete."""


class Status(NamedTuple):
    """Answers a Report, and is sent again whenever it changes."""

    run: str
    complete: int | None
    protected: int | None
    time: float = 0.0
    """When it was sent, on the leader's clock."""


class Refusal(NamedTuple):
    reason: str


class Census(NamedTuple):
    """Rank 0 asks, with no versions, and the leader answers with each subscriber's."""

    versions: dict[str, int | None] | None = None


# Between a subscriber and the leader.


class Ask(NamedTuple):
    """Asks for the newest complete version. The answer waits until there is one."""

    at_least: int | None
    layout_id: str | None
    applied: str | None


class Offer(NamedTuple):
    version: str
    number: int
    use_deltas: bool
    layout_id: str
    layouts: list[bytes] | None
    """Each rank's, unless the subscriber has them."""


class Join(NamedTuple):
    """Asks where to read one section. The answer is a Route, or Gone."""

    version: str
    section: str
    chunks: int
    ticket: str | None
    """The subscriber's own, if it relays."""
    base: str | None
    """The version from which it wants a delta."""
    avoid: list[str] | None
    """The tickets of relays that have failed it, or None if it wants no relay."""


class Route(NamedTuple):
    relay: str | None
    ranks: list[str | None]
    """If there is no relay: each rank's ticket, unless the rank has lost that version."""
    turn: int
    """How many subscribers were sent to the ranks before. It spreads them over the replicas."""
    base: str | None
    """The Join's, if the ranks still have it."""


class Gone(NamedTuple):
    """The version has been dropped, so the subscriber asks for the newest."""


class Finished(NamedTuple):
    version: str
    section: str


class Note(NamedTuple):
    """Sent at the end of each call, and now and then while the subscriber reads."""

    applied: str | None
    reading: str | None
    is_fetching: bool
    """Whether its last Ask, if that has no answer yet, still stands."""
    is_slow: bool | None = None
    """Whether a delta would have been faster, if a full transfer has just crossed a network."""


# A subscriber that reads from the ranks asks for deltas through the leader.


class DeltaRequest(NamedTuple):
    version: str
    base: str
    chunks: dict[int, tuple[NDArray[np.int64], list[int]]]
    """For each rank, the spans of its chunks, and how many of them each chunk has."""


class DeltaOrder(NamedTuple):
    """One rank's part of a DeltaRequest. The versions are named by that rank's tickets."""

    asker: tuple[str, int]
    version: str
    base: str
    spans: NDArray[np.int64]
    counts: list[int]


class DeltaReady(NamedTuple):
    """Goes from the rank to the leader, and on to the subscriber."""

    asker: tuple[str, int]
    rank: int
    ticket: str | None


# In either direction.


class Leave(NamedTuple):
    """The sender has closed, although its endpoint may stay open."""


Message = (
    Report
    | Status
    | Refusal
    | Census
    | Ask
    | Offer
    | Join
    | Route
    | Gone
    | Finished
    | Note
    | DeltaRequest
    | DeltaOrder
    | DeltaReady
    | Leave
)
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in Message.__args__}


def pack(client: str, serial: int, message: Message) -> tuple[Any, ...]:
    return client, serial, type(message).__name__, *message


def unpack(value: tuple[Any, ...]) -> tuple[str, int, Message]:
    client, serial, kind, *fields = value
    return client, serial, _KINDS[kind](*fields)


def tag_of(name: str, client: str = "") -> str:
    """The tag of the messages for the leader of these weights, or for one of its clients."""
    if not isinstance(name, str):
        raise TypeError(f"name is a str, not a {type(name).__name__}.")
    if len(name) > _LONGEST_NAME:
        raise ValueError(f"name has {len(name)} characters; it may have up to {_LONGEST_NAME}.")
    return f"tensorxfer.weights/{client}/{name}"
