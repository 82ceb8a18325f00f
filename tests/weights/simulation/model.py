"""The weights of each version, and the ways to shard them.

An epoch lasts from one restart of trainer ranks to the next. Each has weights of its own, even for
the same version numbers.
"""

import math
from typing import NamedTuple

import numpy as np

import tensorxfer as tx

_TENSORS = {
    "embed": ((13, 16), np.float32),
    "up": ((24, 22), np.float16),
    "down": ((9, 5, 6), np.float32),
    "norm": ((37,), np.float16),
    "mask": ((11,), np.uint8),
    "scale": ((), np.float64),
}
SIZE = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in _TENSORS.values())


class Model:
    def __init__(self, seed):
        self._seed, self._versions = seed, {}

    def weights(self, epoch, version):
        """Random bits, of which a step changes none, a few or all. "head" equals "embed"."""
        if (epoch, version) not in self._versions:
            rng = np.random.default_rng([self._seed, epoch, version])
            share = rng.choice([0, 0.01, 0.01, 0.03, 0.15, 1]) if version else 1
            earlier = self.weights(epoch, version - 1) if version else zeros()
            state = self._versions[epoch, version] = {}
            for name in _TENSORS:
                state[name] = earlier[name].copy()
                data = state[name].reshape(-1).view(np.uint8)
                changed = rng.random(data.size) < share
                data[changed] = rng.integers(0, 256, changed.sum(), np.uint8)
            state["head"] = state["embed"].copy()
        return self._versions[epoch, version]


def zeros():
    state = {name: np.zeros(shape, dtype) for name, (shape, dtype) in _TENSORS.items()}
    return state | {"head": state["embed"].copy()}


class Sharding(NamedTuple):
    """One of `parts` blocks along an axis, or, with no axis, one stage of a pipeline."""

    part: int
    parts: int
    axis: int | None

    def of(self, state):
        if self.axis is None:
            return dict(list(state.items())[self.part :: self.parts])
        return {name: self._shard(whole) for name, whole in state.items()}

    def _shard(self, whole):
        if whole.ndim <= self.axis:
            return whole
        low, high = (whole.shape[self.axis] * n // self.parts for n in (self.part, self.part + 1))
        offset = [low * (axis == self.axis) for axis in range(whole.ndim)]
        block = whole[(slice(None),) * self.axis + (slice(low, high),)]
        return tx.Shard(block, whole.shape, offset)


def bits(state):
    return {name: getattr(one, "tensor", one).tobytes() for name, one in state.items()}
