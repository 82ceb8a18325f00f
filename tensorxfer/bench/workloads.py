"""The transfers that tensorxfer is tuned for, shared by `tensorxfer-bench` and `benchmarks/`."""

import math
from dataclasses import dataclass

__all__ = ["ALL_WORKLOADS", "PAGED", "WORKLOADS", "Workload"]

_FLOAT32 = 4
_MIB = 2**20 // _FLOAT32  # in elements


@dataclass(frozen=True)
class Workload:
    """The float32 tensors of one message."""

    name: str
    summary: str
    shapes: tuple[tuple[int, ...], ...]
    into: bool
    """Whether the receiver fills tensors that it keeps, rather than getting new ones."""
    pages: int = 0
    """If not 0, the tensors are a pool's layers, and only this many indices of axis 1 move."""

    @property
    def nbytes(self) -> int:
        """The bytes that one message moves."""
        shapes = ((s[0], self.pages, *s[2:]) if self.pages else s for s in self.shapes)
        return _FLOAT32 * sum(map(math.prod, shapes))


def _gpt2() -> tuple[tuple[int, ...], ...]:
    """GPT-2's parameters in state dict order. Its output head is the token embedding again."""
    layers, width, vocabulary, context = 12, 768, 50257, 1024

    def linear(inputs: int, outputs: int) -> tuple[tuple[int, ...], ...]:
        return (inputs, outputs), (outputs,)

    norm = (width,), (width,)
    attention = linear(width, 3 * width) + linear(width, width)
    mlp = linear(width, 4 * width) + linear(4 * width, width)
    return (vocabulary, width), (context, width), *(norm + attention + norm + mlp) * layers, *norm


_BATCH = tuple((20 * (1 + i % 8),) for i in range(64))

WORKLOADS: dict[str, Workload] = {
    workload.name: workload
    for workload in (
        Workload("tiny", "one tensor of 80 B, into a buffer", ((20,),), into=True),
        Workload("batch", "64 tensors of 80 to 640 B, into new tensors", _BATCH, into=False),
        Workload("mid", "1 MiB, into a buffer", ((_MIB,),), into=True),
        Workload("bulk", "256 MiB, into a buffer", ((256 * _MIB,),), into=True),
        Workload("fresh", "64 MiB, into a new tensor", ((64 * _MIB,),), into=False),
        Workload("weights", "GPT-2's 148 tensors, 498 MB, into buffers", _gpt2(), into=True),
    )
}
"""The dense workloads, whose tensors move whole."""

PAGED = Workload(
    "paged",
    "a KV pool's 24 layers of [2, 1024 pages, 8 KiB]: 320 random pages, into 320 others",
    ((2, 1024, 8192 // _FLOAT32),) * 24,
    into=True,
    pages=320,
)

ALL_WORKLOADS: dict[str, Workload] = {**WORKLOADS, PAGED.name: PAGED}
"""Every workload of `tensorxfer-bench`."""
