"""Defines the cases to measure. Each case is one row of the table."""

import math
from dataclasses import dataclass

import numpy as np

from tensorxfer.bench._errors import UsageError
from tensorxfer.bench._sizes import format_size
from tensorxfer.bench.workloads import Workload

_MAX_SIZES = 10_000


@dataclass(frozen=True)
class Case:
    name: str
    nbytes: int  # that move in a round
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    into: bool
    pages: int = 0  # as in Workload

    @property
    def allocated_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * sum(map(math.prod, self.shapes))

    @classmethod
    def of_size(cls, size: int) -> "Case":
        return cls(format_size(size), size, ((size,),), "uint8", into=True)

    @classmethod
    def of_workload(cls, workload: Workload) -> "Case":
        return cls(
            workload.name,
            workload.nbytes,
            workload.shapes,
            "float32",
            workload.into,
            workload.pages,
        )


def sweep(begin: int, end: int, factor: float) -> list[Case]:
    if begin > end:
        raise UsageError(f"-b ({format_size(begin)}) is larger than -e ({format_size(end)}).")
    sizes = [begin]
    # Each size is at least one byte larger than the last, even with a small factor.
    while (size := max(sizes[-1] * factor, sizes[-1] + 1)) < end + 1:
        sizes.append(math.floor(size))
        if len(sizes) > _MAX_SIZES:
            raise UsageError(f"-f {factor} makes over {_MAX_SIZES} sizes. Choose a larger one.")
    return [Case.of_size(size) for size in sizes]
