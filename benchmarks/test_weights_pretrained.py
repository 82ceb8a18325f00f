"""A pretrained model takes AdamW steps under FSDP2, and updates tensor-parallel replicas.

The trainer and each replica have a host of their own, and the links are limited.
"""

import pytest
import torch

from benchmarks import llama, weights
from benchmarks.actors import run_all
from benchmarks.pair import ROOT
from benchmarks.report import WEIGHTS_PRETRAINED, duration
from benchmarks.weights import Meter, megabytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINER_RANKS, REPLICA_RANKS = 2, 3  # The model has 3 key-value heads.
TOKENS = 64  # for each rank and step
LEARNING_RATES = [1e-6, 1e-6, 1e-6, 1e-5, 1e-5]
LATE_STEP = 3  # The second replica joins at this step.
PROMPT = "The capital of France is"


def load(folder, dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return model, AutoTokenizer.from_pretrained(folder)


class Trainer(weights.Trainer):
    def __init__(self, ip, folder, store, rank):
        super().__init__(ip)
        mesh = llama.join_mesh(store, rank, TRAINER_RANKS)
        model, tokenizer = load(folder, torch.float32)
        self.model = llama.shard_for_training(model.train(), mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        text = " ".join((ROOT / "LICENSE").read_text().split())
        tokens = tokenizer(text, return_tensors="pt").input_ids
        self.batches = iter(tokens.split(TOKENS, dim=1)[rank::TRAINER_RANKS])
        self.state = self.model.state_dict()

    def bits(self):
        shards = (llama.local(parameter.detach()) for parameter in self.model.parameters())
        return [shard.bfloat16().view(torch.int16) for shard in shards]

    def step(self, learning_rate):
        """Return how many of this rank's elements changed in bfloat16, and how many it has."""
        before, tokens = self.bits(), next(self.batches)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.model(tokens, labels=tokens, use_cache=False).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state = self.model.state_dict()
        pairs = zip(before, self.bits(), strict=True)
        changed = sum(int(torch.count_nonzero(old != new)) for old, new in pairs)
        return changed, sum(old.numel() for old in before)

    def digest(self):
        return llama.whole_digest(self.state)


class Worker(weights.Worker):
    def __init__(self, ip, folder, store, rank):
        super().__init__(ip)
        mesh = llama.join_mesh(store, rank, REPLICA_RANKS)
        model, self.tokenizer = load(folder, torch.bfloat16)
        self.model = llama.shard_for_inference(model, mesh)
        self.state = self.model.state_dict()

    def digest(self):
        return llama.whole_digest(self.state)

    @torch.no_grad()
    def next_word(self):
        logits = self.model(self.tokenizer(PROMPT, return_tensors="pt").input_ids).logits
        return self.tokenizer.decode(logits[0, -1].argmax())


@pytest.mark.timeout(600)
def test_pretrained(results, downloader, network, spawn, tmp_path):
    try:
        folder = downloader.folder_of(MODEL)
    except OSError as error:
        pytest.skip(str(error))

    def group(cls, ranks, host):
        store = str(tmp_path / str(host))
        return [spawn(cls, folder, store, rank, host=network.hosts[host]) for rank in range(ranks)]

    def sync(title, changed=""):
        meter = Meter(trainers[0])
        outcome = weights.sync(trainers, workers)
        sent = meter.sent()
        weights.check(trainers, workers)
        figures = {"elements changed": changed, "the trainer sends": megabytes(sent)}
        figures["time"] = duration(outcome.seconds)
        for number, name in enumerate(["first replica", "late replica"]):
            if records := outcome.records[number * REPLICA_RANKS :][:REPLICA_RANKS]:
                kinds = sorted({"delta" if record["delta"] else "full" for record in records})
                size = megabytes(sum(record["bytes"] for record in records))
                figures[name] = f"{' and '.join(kinds)}, {size}"
        results.add_row(WEIGHTS_PRETRAINED, title, figures)

    trainers, workers = group(Trainer, TRAINER_RANKS, 0), group(Worker, REPLICA_RANKS, 1)
    leader = weights.connect(trainers, workers, dtype=torch.bfloat16)
    sync("The pretrained weights")
    for step, learning_rate in enumerate(LEARNING_RATES, 1):
        changed, elements = map(sum, zip(*run_all(trainers, "step", learning_rate), strict=True))
        if step == LATE_STEP:
            late = group(Worker, REPLICA_RANKS, 2)
            run_all(late, "open", leader)
            workers += late
        sync(f"Step {step}, learning rate {learning_rate:.0e}", f"{changed / elements:.2%}")
    assert set(run_all(workers, "next_word")) == {" Paris"}
