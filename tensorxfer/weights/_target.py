"""`Target`, a subscriber's `into` and the version that it holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorxfer.weights import _messages as m
from tensorxfer.weights._state import State, address_of, items_of


class Target:
    def __init__(self, into: Mapping[str, Any]) -> None:
        self._given = dict(items_of(into, "into"))
        self.state = State(self._given)
        self._addresses = list(map(address_of, self._given.values()))
        self.applied: m.Offer | None = None
        """It is None from the first write of a version until the last."""

    @property
    def version_id(self) -> str | None:
        applied = self.applied
        return applied.version if applied else None

    def refresh(self) -> bool:
        """Follows tensors to which torch has given other memory. Returns whether there are any."""
        addresses = list(map(address_of, self._given.values()))
        if addresses == self._addresses:
            return False
        state = State(self._given)
        if state.layout != self.state.layout:
            raise ValueError(
                "A tensor of into has changed its shape, dtype or ties. Nothing was written. "
                "Make a new Subscriber."
            )
        self.state, self._addresses = state, addresses
        return True
