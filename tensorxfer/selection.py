"""`TensorInfo`, which `describe` returns. Pickles name this module, so it cannot move."""

from __future__ import annotations

from dataclasses import dataclass

_HOST = -1  # the core's device number for host memory


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What `describe` returns in place of a tensor."""

    shape: tuple[int, ...]
    dtype: str
    """As NumPy and torch name it: "float32", "bfloat16"."""
    device: str
    """Where the owner has it: "cpu", or a GPU such as "cuda:0"."""


def info_from(outline: str) -> TensorInfo:
    """The core calls this with a tensor's device, shape and dtype, as in "-1 2,3, float32"."""
    device, extents, dtype = outline.split(" ", 2)
    shape = tuple(map(int, extents.split(",")[:-1]))
    return TensorInfo(shape, dtype, "cpu" if int(device) == _HOST else f"cuda:{device}")
