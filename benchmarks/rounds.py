"""How a round is timed and checked. This code runs in the two processes of a `Pair`.

In a round the tensors go one way and an 80-byte tensor comes back.
"""

import itertools
import mmap
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.pair import Side
from tensorxfer.bench.workloads import WORKLOADS, Workload

SECONDS = 0.4  # for the timed rounds of one case
TURNS_SECONDS = 3  # for all the cases that take turns
MIN_ROUNDS = 5
WARM_UP_SECONDS = 0.1
REPLY_ELEMENTS = 20

# Workloads of one tensor. The smallest is just too large to go inline, so it shows a backend's
# fixed cost best.
SIZES = {
    "128KiB": Workload("128KiB", "128 KiB, into a buffer", ((2**15,),), into=True),
    "mid": WORKLOADS["mid"],
    "16MiB": Workload("16MiB", "16 MiB, into a buffer", ((2**22,),), into=True),
    "bulk": WORKLOADS["bulk"],
}
BACKEND_WORKLOADS = {name: WORKLOADS[name] for name in ("tiny", "batch")} | SIZES | WORKLOADS


@dataclass(frozen=True)
class Timing:
    seconds: list[float]  # of each round
    loopback_bytes: int  # that crossed loopback during those rounds


def exchange(side: Side, workload: Workload, seconds: float = SECONDS) -> Timing:
    """Time a workload through the pair's library."""
    reply = torch.zeros(REPLY_ELEMENTS)
    tensors = zeros(workload) if side.sends or workload.into else None
    if side.sends:
        run_round = side.adapter.sender(workload, tensors, reply)
    else:
        run_round = side.adapter.receiver(workload, tensors, reply)

    # The warm-up moves zeros, so bytes left over from it cannot pass the check.
    repeat(side, run_round, WARM_UP_SECONDS, at_least=1)
    fill(tensors if side.sends else [reply])
    before = loopback_bytes()
    times, received = repeat(side, run_round, seconds, MIN_ROUNDS)
    timing = Timing(times, loopback_bytes() - before)

    if side.sends:
        check([reply], [reply.shape])
    else:
        check(tensors or ([received] if torch.is_tensor(received) else received), workload.shapes)
    return timing


def repeat(
    side: Side, run_round: Callable[[], Any], seconds: float, at_least: int
) -> tuple[list, Any]:
    """Run rounds on both sides for `seconds`. Return the sender's times, and the last result."""
    # When time is up, the sender announces one last round through shared memory, so that the
    # timed rounds carry no extra traffic.
    path = side.directory / "rounds"
    side.swap()
    if side.sends:
        path.write_bytes(sys.maxsize.to_bytes(8, sys.byteorder))
    side.swap()
    with path.open("r+b") as file:
        total = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    if not side.sends:
        completed = 0
        while completed < total[0]:
            result = run_round()
            completed += 1
        return [], result

    times, _ = time_rounds(run_round, seconds, at_least)
    total[0] = len(times) + 1
    return times, run_round()


def time_rounds(run_round: Callable[[], Any], seconds: float, at_least: int) -> tuple[list, Any]:
    """Call `run_round` for `seconds`. Return the duration of each call, and the last result."""
    clock = time.perf_counter
    stamps = [clock()]
    deadline = stamps[0] + seconds
    while stamps[-1] < deadline or len(stamps) <= at_least:
        result = run_round()
        stamps.append(clock())
    return [end - start for start, end in itertools.pairwise(stamps)], result


def take_turns(side: Side, *rounds: Callable[[], Any], repeat: int = 3) -> list[float]:
    """Run the kinds of round in turn, so that drift cancels. Return the median time of each."""
    times = [[] for _ in rounds]
    end = time.perf_counter() + TURNS_SECONDS
    while all([going := time.perf_counter() < end, side.swap(going)]):
        for run_round, seconds in zip(rounds, times, strict=True):
            side.swap()  # A side with no part in one kind of round must not start the next early.
            run_round()
            for _ in range(repeat):
                start = time.perf_counter()
                run_round()
                seconds.append(time.perf_counter() - start)
    return list(map(median, times))


def zeros(workload: Workload) -> list[torch.Tensor]:
    return [torch.zeros(shape) for shape in workload.shapes]


def fill(tensors: Iterable[torch.Tensor]) -> None:
    """Give every element a value of its own."""
    for bits, start, end in _numbered(tensors):
        torch.arange(start, end, out=bits)


def check(tensors: Sequence[torch.Tensor], shapes: Iterable[tuple[int, ...]]) -> None:
    """Fail unless the tensors have these shapes and hold what `fill` wrote."""
    assert [tensor.shape for tensor in tensors] == list(shapes), "wrong shapes"
    for bits, start, end in _numbered(tensors):
        assert torch.equal(bits, torch.arange(start, end, dtype=torch.int32)), "wrong bytes"


def _numbered(tensors: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, int, int]]:
    # Elements are numbered as int32, since float32 cannot count past 2**24, and in pieces, to keep
    # temporary tensors small.
    start = 1
    for tensor in tensors:
        for bits in tensor.view(-1).view(torch.int32).split(2**20):
            yield bits, start, start + len(bits)
            start += len(bits)


def loopback_bytes() -> int:
    """The total bytes that have crossed loopback in this network namespace."""
    return int(Path("/proc/net/dev").read_text().partition(" lo:")[2].split()[0])
