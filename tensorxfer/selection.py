"""`TensorInfo`, which `describe` returns. Pickles name this module, so it cannot move."""

from __future__ import annotations

from dataclasses import dataclass

_HOST = -1  # the core's device number for host memory


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What `describe` gives in a tensor's place."""

    shape: tuple[int, ...]
    dtype: str
    """As NumPy and torch name it: "float32", "bfloat16"."""
    device: str
    """At its owner: "cpu", or the like of "cuda:0"."""


def info_from(outline: str) -> TensorInfo:
    device, extents, dtype = outline.split(" ", 2)
    shape = tuple(map(int, extents.split(",")[:-1]))
    return TensorInfo(shape, dtype, "cpu" if int(device) == _HOST else f"cuda:{device}")
