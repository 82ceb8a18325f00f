"""Two FSDP2 ranks in float32 update two tensor-parallel workers in bfloat16, on one host."""

import time
from statistics import median

import torch
from torch.distributed.tensor import DTensor

from benchmarks import llama, weights
from benchmarks.actors import run_all
from benchmarks.report import WEIGHTS_RESHARDING, duration
from benchmarks.weights import megabytes

RANKS = 2
WARM_UP, ROUNDS, PAUSE_ROUNDS = 2, 5, 15
CONFIG = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 16,
    "num_hidden_layers": 8,
    "vocab_size": 16_000,
}


def empty_model(dtype):
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(**CONFIG)).to(dtype).to_empty(device="cpu")


class Trainer(weights.Trainer):
    def __init__(self, ip, directory, rank):
        super().__init__(ip)
        mesh = llama.join_mesh(f"{directory}/trainers", rank, RANKS)
        self.state = llama.shard_for_training(empty_model(torch.float32), mesh).state_dict()
        self.shards = list(map(llama.local, self.state.values()))
        torch.manual_seed(rank)
        for shard in self.shards:
            shard.uniform_(-1, 1)
        self.casts = [shard.bfloat16() for shard in self.shards]
        self.rank = rank
        if rank == 0:
            self.join_gloo(f"{directory}/broadcast", 0, 1 + RANKS)

    def size(self):
        return 2 * sum(tensor.numel() for tensor in self.state.values())

    def digest(self):
        return llama.whole_digest(self.state)

    def step(self):
        for shard in self.shards:
            shard.mul_(-1.01)

    def cast(self):
        start = time.monotonic()
        for cast, shard in zip(self.casts, self.shards, strict=True):
            cast.copy_(shard)
        return start, time.monotonic()

    def through_gloo(self, overlap):
        start, works = time.monotonic(), []
        for tensor in self.state.values():
            gathered = tensor.bfloat16().full_tensor()  # Casting first halves the bytes.
            if self.rank == 0:
                works.append(self.group.broadcast(gathered, 0))
                if not overlap:
                    works.pop().wait()
        for work in works:
            work.wait()
        return start, time.monotonic()


class Worker(weights.Worker):
    def __init__(self, ip, directory, rank):
        super().__init__(ip)
        mesh = llama.join_mesh(f"{directory}/workers", rank, RANKS)
        self.state = llama.shard_for_inference(empty_model(torch.bfloat16), mesh).state_dict()
        self.join_gloo(f"{directory}/broadcast", 1 + rank, 1 + RANKS)

        def routes(buffer_for):
            """For each tensor: where it is received whole, this rank's part, and its place."""
            for tensor in self.state.values():
                buffer = part = buffer_for(tensor)
                if isinstance(tensor, DTensor):
                    part = buffer.chunk(RANKS, tensor.placements[0].dim)[rank]
                yield buffer, part, llama.local(tensor)

        def buffer_of(shape):
            return torch.zeros(shape, dtype=torch.bfloat16)

        reused = buffer_of(max(tensor.numel() for tensor in self.state.values()))
        self.in_turn = list(routes(lambda tensor: reused[: tensor.numel()].view(tensor.shape)))
        self.at_once = list(routes(lambda tensor: buffer_of(tensor.shape)))

    def digest(self):
        return llama.whole_digest(self.state)

    def through_gloo(self, overlap):
        routes = self.at_once if overlap else self.in_turn
        works = (self.group.broadcast(buffer, 0) for buffer, _, _ in routes)
        for work, (_, part, target) in zip(list(works) if overlap else works, routes, strict=True):
            work.wait()
            target.copy_(part)
        return None, time.monotonic()


def longest(calls):
    return max(end - start for start, end in calls)


def test_resharding(results, spawn, tmp_path):
    trainers = [spawn(Trainer, tmp_path, rank) for rank in range(RANKS)]
    workers = [spawn(Worker, tmp_path, rank) for rank in range(RANKS)]
    leader = weights.connect(trainers, workers, dtype=torch.bfloat16)

    def through_gloo(overlap):
        calls = run_all([*workers, *trainers], "through_gloo", overlap)
        return max(end for _, end in calls) - min(start for start, _ in calls[RANKS:])

    def ours():
        return weights.sync(trainers, workers).seconds

    def take_turns(*ways):
        """The median time of each way. Every round moves new weights, and the last is checked."""
        times = [[] for _ in ways]
        for number in range(WARM_UP + ROUNDS):
            for way, seconds in zip(ways, times, strict=True):
                run_all(trainers, "step")
                seconds.append(way())
                if number == WARM_UP + ROUNDS - 1:
                    weights.check(trainers, workers)
        return [median(seconds[WARM_UP:]) for seconds in times]

    staged, in_turn, overlapped = take_turns(
        ours, lambda: through_gloo(False), lambda: through_gloo(True)
    )
    run_all(workers, "open", leader, staged=False)
    (unstaged,) = take_turns(ours)

    # No worker reads meanwhile, since it would take a core from a rank.
    pauses, casts = [], []
    for _ in range(PAUSE_ROUNDS):
        pauses.append(longest(run_all(trainers, "publish")))
        casts.append(longest(run_all(trainers, "cast")))
    pause, cast, peer = median(pauses), median(casts), min(in_turn, overlapped)

    size = megabytes(trainers[0].run("size"))
    figures = {
        f"{size}: `publish` and `update`": f"{duration(staged)}; speed-up {peer / staged:.2f}",
        "The same with `staged=False`": f"{duration(unstaged)}; speed-up {peer / unstaged:.2f}",
        "`full_tensor()` and gloo's broadcast, a tensor at a time": duration(in_turn),
        "`full_tensor()` and gloo's broadcast, overlapped": duration(overlapped),
        "The pause in `publish`": (
            f"{duration(pause)}, or {pause / cast:.2f} times the {duration(cast)} for a cast"
        ),
    }
    for title, figure in figures.items():
        results.add_cost(title, figure, table=WEIGHTS_RESHARDING)
