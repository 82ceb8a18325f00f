"""Chooses the pages that each round of a paged case moves."""

from typing import Any

import numpy as np

import tensorxfer as tx
from tensorxfer.bench._cases import Case

SENDER, RECEIVER = 0, 1


class Pool:
    """One side's layers, whose second axis is the page. Each side draws pages of its own."""

    def __init__(self, layers: list[Any], case: Case, side: int) -> None:
        self._layers, self._count = layers, case.pages
        self._random = np.random.default_rng(side)
        self._pages = np.empty(0, np.int64)

    def draw(self) -> list[Any]:
        """Chooses other pages, and returns them as a value to send or to receive into."""
        self._pages = self._random.choice(self._layers[0].shape[1], self._count, replace=False)
        return [tx.at(layer, np.s_[:, self._pages]) for layer in self._layers]

    def drawn(self) -> list[Any]:
        """A view of each page of the last draw, in the order of the message."""
        pages = self._pages.tolist()
        return [
            layer[half, page]
            for layer in self._layers
            for half in range(layer.shape[0])
            for page in pages
        ]
