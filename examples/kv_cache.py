"""Prefill in one process and decode in another: a request's KV cache moves between paged pools.

python examples/kv_cache.py [MODEL]

MODEL is a causal language model's name on the Hugging Face hub, or its folder. Every layer must use
full attention, as GPT-2's and Llama's do. It needs transformers, and is tested with 5.27.
"""

import math
import multiprocessing
import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tensorxfer as tx

MODEL = "distilbert/distilgpt2"
PROMPT = "Alice has a red boat and Bob has a green car. On Sunday, Alice went to the lake with her"
PAGES, PAGE_SIZE, NEW_TOKENS = 64, 4, 12


class Engine:
    """A model and its KV pool, in which a layer is [keys and values, page, token, head, width]."""

    def __init__(self, name):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model.requires_grad_(False)
        probe = self.model(torch.tensor([[0]]), use_cache=True).cache
        # The noise stands for the pages of other requests.
        self.pool = [torch.randn(2, PAGES, PAGE_SIZE, *keys[0, :, 0].shape) for keys, *_ in probe]

    def step(self, tokens, pages, cached):
        """Returns the next token. The pages hold the first `cached` tokens, and gain the rest."""
        past = (layer[:, pages].flatten(1, 2)[:, None, :cached] for layer in self.pool)
        cache = DynamicCache(both.transpose(2, 3).unbind() for both in past)
        logits = self.model(torch.tensor([tokens[cached:]]), cache=cache).logits
        new = torch.arange(cached, len(tokens))
        for layer, (keys, values, *_) in zip(self.pool, cache, strict=True):
            both = torch.cat([keys, values]).transpose(1, 2)
            layer[:, pages[new // PAGE_SIZE], new % PAGE_SIZE] = both[:, new]
        return int(logits[0, -1].argmax())


def allocate(length, seed):
    """Returns enough pages for this many tokens, scattered as they are in a busy pool."""
    order = torch.randperm(PAGES, generator=torch.Generator().manual_seed(seed))
    return order[: math.ceil(length / PAGE_SIZE)]


def prefill(name, prompt, decoder):
    engine = Engine(name)
    with tx.Endpoint() as ep:
        ticket = ep.publish(engine.pool)  # one ticket serves every request
        pages = allocate(len(prompt), seed=1)
        ep.send((str(ticket), pages, engine.step(prompt, pages, cached=0)), decoder)
        ep.recv(decoder)  # after this, the pages may go to another request


def decode(engine, prompt, ep):
    (ticket, theirs, token), prefiller, _ = ep.recv_from()
    mine = allocate(len(prompt) + NEW_TOKENS, seed=2)
    ep.fetch(
        ticket,
        select=[np.s_[:, theirs]] * len(engine.pool),
        into=[tx.at(layer, np.s_[:, mine[: len(theirs)]]) for layer in engine.pool],
    )
    ep.send("fetched", prefiller)
    print(f"pages {theirs.tolist()} moved to {mine[: len(theirs)].tolist()}")

    tokens = [*prompt, token]
    while len(tokens) < len(prompt) + NEW_TOKENS:
        tokens.append(engine.step(tokens, mine, cached=len(tokens) - 1))
    return tokens


def decode_with_no_cache(model, prompt):
    tokens = list(prompt)
    for _ in range(NEW_TOKENS):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens


def main(name=MODEL):
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.encode(PROMPT)
    with tx.Endpoint(timeout=600) as ep:
        arguments = name, prompt, ep.address
        multiprocessing.Process(target=prefill, args=arguments, daemon=True).start()
        engine = Engine(name)
        tokens = decode(engine, prompt, ep)
    print(repr(tokenizer.decode(tokens[len(prompt) :])))
    print("same tokens as in one process:", tokens == decode_with_no_cache(engine.model, prompt))


if __name__ == "__main__":
    main(*sys.argv[1:])
