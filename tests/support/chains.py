"""Runs the chain of verl's checkpoint engine between Remotes, which need torch but not verl."""

import asyncio

import torch

from tensorxfer.integrations._bucket_chain import Chain
from tests.support import remote
from tests.support.tensors import MiB

BUCKET = MiB


def link(*processes, bucket=BUCKET, device="cpu"):
    """Gives each process a `kept.chain`, in this order."""

    def make(ep, predecessor, successor):
        remote.kept.chain = Chain(ep, predecessor, successor, bucket, torch.device(device))

    addresses = [None, *(process.address for process in processes), None]
    for n, process in enumerate(processes):
        process.run(make, addresses[n], addresses[n + 2])


def send(weights):
    async def generate():
        for weight in weights:
            yield weight

    asyncio.run(remote.kept.chain.send(generate()))


def receive(consume):
    """Gives what `consume` returns for each name and tensor."""

    async def consume_all():
        return [consume(name, tensor) async for name, tensor in remote.kept.chain.receive()]

    return asyncio.run(consume_all())


def numbered(sizes, first=0, device="cpu"):
    """Tensors of these many bytes, each filled with its number. All use the same memory."""
    memory = torch.empty(max(sizes), dtype=torch.uint8, device=device)
    for number, size in enumerate(sizes, first):
        yield str(number), memory[:size].fill_(number)


def number_and_size(name, tensor):
    assert tensor.min() == tensor.max() == int(name)
    return int(name), tensor.nbytes
