"""Describes a side's machine, and checks that the cases fit in its memory."""

import contextlib
import os
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tensorxfer as tx
from tensorxfer.bench._cases import Case
from tensorxfer.bench._devices import CPU, require_gpu
from tensorxfer.bench._errors import UsageError
from tensorxfer.bench._sizes import format_size


@dataclass(frozen=True)
class Machine:
    host: str
    cpus: int
    available_bytes: int
    platform: str
    python: str
    tensorxfer: str
    device: str = CPU
    gpu: str | None = None

    @classmethod
    def here(cls, device: str = CPU) -> "Machine":
        return cls(
            platform.node(),
            len(os.sched_getaffinity(0)),
            min(_memory_limits()),
            f"{platform.system()} {platform.release()} {platform.machine()}",
            platform.python_version(),
            tx.__version__,
            device,
            None if device == CPU else require_gpu(device),
        )

    @property
    def memory(self) -> str:
        """Where this side's tensors are, as readable text."""
        return f"{self.device} ({self.gpu})" if self.gpu else "pageable host memory"


def require_memory(cases: Sequence[Case], sender: Machine, receiver: Machine) -> None:
    """Fails now, since an allocation that is too large succeeds and gets a process killed later.

    A GPU allocation that is too large fails at once, so GPUs are not checked.
    """
    for case in reversed(cases):
        # A receiver of new tensors still holds the last ones while the next arrive.
        received = 0 if receiver.gpu else case.allocated_bytes * (1 if case.into else 2)
        sent = 0 if sender.gpu else case.allocated_bytes
        if sender.host == receiver.host:
            sent = received = sent + received
        for machine, need in (sender, sent), (receiver, received):
            if need > machine.available_bytes:
                raise UsageError(
                    f"{case.name} needs {format_size(need)} of memory on {machine.host}, which "
                    f"has {format_size(machine.available_bytes)} available. Choose a smaller size."
                )


def _memory_limits() -> Iterator[int]:
    """The system's available memory, then the limit of each cgroup that holds this process."""
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for kib in re.findall(r"MemAvailable: *(\d+)", read_setting("/proc/meminfo")):
        yield int(kib) * 1024
    for v1, group in re.findall(r"(?m)^\d+:(memory)?:/(.*)", read_setting("/proc/self/cgroup")):
        name = "memory.limit_in_bytes" if v1 else "memory.max"
        for folder in Path(group), *Path(group).parents:
            if (limit := read_setting(Path("/sys/fs/cgroup", v1, folder, name))).isdigit():
                yield int(limit)


def read_setting(path: str | Path) -> str:
    """Reads a file of /proc or /sys. Returns "" if this system lacks it."""
    with contextlib.suppress(OSError):
        return Path(path).read_text().strip()
    return ""
