"""`Target`, a subscriber's `into` and the version that it holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorxfer.weights import _messages as m
from tensorxfer.weights._state import State, items_of


class Target:
    def __init__(self, into: Mapping[str, Any]) -> None:
        self._given = dict(items_of(into, "into"))
        self.state = State(self._given)
        self.applied: m.Offer | None = None
        """It is None from the first write of a version until the last."""

    @property
    def version_id(self) -> str | None:
        applied = self.applied
        return applied.version if applied else None

    def refresh(self) -> bool:
        """Follows tensors to which torch has given other memory. Returns whether there are any."""
        state = State(self._given)
        if state.has_memory_of(self.state):
            return False
        if state.layout != self.state.layout:
            raise ValueError(
                "A tensor of into has changed its shape, dtype or ties. Nothing was written. "
                "Make a new Subscriber."
            )
        self.state = state
        return True
