"""Measures an idle process's memory, threads and descriptors, and detects their growth."""

import ctypes
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tensorxfer as tx
from tensorxfer.bench._machine import read_setting
from tensorxfer.bench._sizes import format_size

LEAST_SAMPLES = 3


@dataclass(frozen=True)
class Usage:
    memory: int
    threads: int
    descriptors: int

    @classmethod
    def here(cls, endpoint: tx.Endpoint) -> "Usage":
        """Leaves out the freed memory that malloc and the receive pool keep for reuse."""
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        spare = endpoint.stats()["pool_bytes"]
        status = dict(re.findall(r"(\w+):\s*(\d+)", read_setting("/proc/self/status")))
        memory = 1024 * sum(int(status[field]) for field in ("RssAnon", "RssShmem", "VmSwap"))
        return cls(max(memory - spare, 0), int(status["Threads"]), len(os.listdir("/proc/self/fd")))


def growth(samples: Sequence[Usage], peers: int, spare_bytes: int = 0) -> Iterator[str]:
    """Names each resource that stays higher in the last third than it ever was in the first.

    The allowances are for threads that start on first use, and for links, which come and go.
    """
    if not (third := len(samples) // LEAST_SAMPLES):
        return
    memory = (16 + 8 * peers) * 2**20 + spare_bytes
    allowances = {"memory": memory, "threads": 3, "descriptors": 4 * peers}
    for name, allowance in allowances.items():
        early = max(getattr(sample, name) for sample in samples[:third])
        late = min(getattr(sample, name) for sample in samples[-third:])
        if late > early + allowance:
            show = format_size if name == "memory" else str
            yield f"{name} grew from {show(early)} to {show(late)}"
