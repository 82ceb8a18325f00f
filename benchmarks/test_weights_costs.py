"""What weight sync costs on one host: CPU time for many tensors, and a worker's memory."""

from pathlib import Path

import numpy as np
import pytest
import torch

import tensorxfer as tx
from benchmarks import weights
from benchmarks.actors import run_all
from benchmarks.report import WEIGHTS_MEMORY, WEIGHTS_SMALL, duration
from benchmarks.test_costs import peak_memory

SMALL_SHAPE = (16, 16)
MEMORY_SCALE, MEMORY_UPDATES = 10, 4


class Small:
    """Small tensors, each with a storage of its own."""

    def __init__(self, ip, count, dtype, store):
        super().__init__(ip)
        self.tensors = [torch.zeros(SMALL_SHAPE, dtype=dtype) for _ in range(count)]
        self.names = [f"layers.{n // 400}.experts.{n % 400}.weight" for n in range(count)]
        self.parameters = self.tensors
        if store:
            from torch.distributed.tensor import DTensor, Shard

            from benchmarks.llama import join_mesh

            mesh = join_mesh(store, 0, 1)
            self.parameters = [DTensor.from_local(one, mesh, [Shard(0)]) for one in self.tensors]
        self.state = dict(zip(self.names, self.parameters, strict=True))

    def digest(self):
        return weights.digest([torch.cat(self.tensors).bfloat16()])


class SmallTrainer(Small, weights.Trainer):
    def step(self):
        torch._foreach_copy_(self.tensors, torch.rand(len(self.tensors), *SMALL_SHAPE).unbind())
        # `state_dict()` makes new tensor objects in each call.
        self.state = {n: p.detach() for n, p in zip(self.names, self.parameters, strict=True)}


class SmallWorker(Small, weights.Worker):
    pass


def three_syncs(spawn, count, store):
    """The CPU time of the first syncs of two new processes. With a `store`, they use DTensors."""
    trainer = spawn(SmallTrainer, count, torch.float32, store and f"{store}-trainer")
    worker = spawn(SmallWorker, count, torch.bfloat16, store and f"{store}-worker")
    weights.connect([trainer], [worker], dtype=torch.bfloat16)

    def cpu_seconds():
        trainer.run("step")
        before = sum(run_all([trainer, worker], "cpu_seconds"))
        weights.sync([trainer], [worker])
        seconds = sum(run_all([trainer, worker], "cpu_seconds")) - before
        weights.check([trainer], [worker])
        return seconds

    return cpu_seconds(), cpu_seconds(), cpu_seconds()


@pytest.mark.parametrize(
    ("count", "kind", "runs"),
    [
        (3_700, "tensors", 5),
        (37_000, "tensors", 5),
        (370_000, "tensors", 1),
        (37_000, "DTensors", 5),
    ],
)
def test_small_tensors(results, spawn, tmp_path, count, kind, runs):
    stores = [kind == "DTensors" and tmp_path / str(run) for run in range(runs)]
    first, second, third = np.median([three_syncs(spawn, count, one) for one in stores], axis=0)
    figures = {
        "the first sync": duration(first),
        "the second": duration(second),
        "the second, per tensor": duration(second / count),
        "the third": duration(third),
    }
    results.add_row(WEIGHTS_SMALL, f"{count:,} {kind}", figures)


def first_half(name, tensor):
    """The part of a tensor that the first of two tensor-parallel ranks holds."""
    return tensor.chunk(2, 1 if name.endswith(("o_proj", "down_proj")) else 0)[0]


class WholeTrainer(weights.Trainer):
    def __init__(self, ip, backend):
        super().__init__(ip, backend)
        self.flat, self.state = weights.zeros(MEMORY_SCALE)
        self.random = np.random.default_rng(0)

    def change(self, share):
        weights.change(self.flat, share, self.random)

    def digest(self):
        return weights.digest(first_half(name, tensor) for name, tensor in self.state.items())


class HalfWorker(weights.Worker):
    def __init__(self, ip, backend):
        super().__init__(ip, backend)
        self.tensors, self.state = [], {}
        for name, shape in weights.shapes(MEMORY_SCALE).items():
            half = first_half(name, torch.empty(shape, device="meta")).shape
            self.tensors.append(torch.zeros(half, dtype=torch.bfloat16))
            self.state[name] = tx.Shard(self.tensors[-1], shape, (0,) * len(shape))
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
        self.before = peak_memory()

    def digest(self):
        return weights.digest(self.tensors)

    def extra_memory(self):
        return peak_memory() - self.before, sum(tensor.nbytes for tensor in self.tensors)


@pytest.mark.parametrize("staged", [True, False], ids=["staged", "unstaged"])
@pytest.mark.parametrize(("backend", "deltas"), [("shm", False), ("tcp", False), ("tcp", True)])
def test_memory(results, spawn, backend, deltas, staged):
    trainer, worker = spawn(WholeTrainer, backend), spawn(HalfWorker, backend)
    trainer.run("open", deltas=deltas)
    worker.run("open", trainer.run("address"), staged=staged)
    for number in range(MEMORY_UPDATES):
        trainer.run("change", 0.01 if number else 1)
        (record,) = weights.sync([trainer], [worker]).records
        assert record["delta"] == (deltas and number > 0)
    extra, shard = (size / 2**20 for size in worker.run("extra_memory"))
    weights.check([trainer], [worker])
    updates = "deltas of 1%" if deltas else "full updates"
    results.add_row(
        WEIGHTS_MEMORY,
        f"A shard of {shard:.0f} MiB, {updates}, {backend}",
        {
            "staged"
            if staged
            else "`staged=False`": f"{extra:.1f} MiB, or {extra / shard:.2f} shards"
        },
    )
