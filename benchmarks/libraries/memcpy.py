"""Plain memcpy, for scale: one core copies the tensors within one process."""

import torch

from benchmarks import rounds


def copy(side, workload):
    """Time the copy alone, with no reply. The other side only waits."""
    if not side.sends:
        return None
    sources = rounds.zeros(workload)
    into = rounds.zeros(workload) if workload.into else None
    source_bytes, into_bytes = _bytes(sources), into and _bytes(into)

    def run_round():
        tensors = into or [torch.empty(*shape) for shape in workload.shapes]
        for target, source in zip(into_bytes or _bytes(tensors), source_bytes, strict=True):
            target[:] = source
        return tensors

    rounds.fill(sources)
    times, copies = rounds.time_rounds(run_round, rounds.SECONDS, rounds.MIN_ROUNDS)
    rounds.check(copies, workload.shapes)
    return times


def _bytes(tensors):
    return [memoryview(tensor.numpy()).cast("B") for tensor in tensors]
