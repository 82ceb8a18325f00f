"""The chain of verl's checkpoint engine, with its buckets on a GPU."""

import pytest
import torch

from tests.gpu.conftest import on_routes
from tests.support import gpu
from tests.support.chains import BUCKET, link, receive, send
from tests.support.gpu import TORCH, side_stream

SIZES = [*[BUCKET // 2 - 1] * 6, 3 * BUCKET + 1, 5, BUCKET]


def send_behind_slow_kernels(_):
    values = [torch.full([size], n, dtype=torch.uint8).cuda() for n, size in enumerate(SIZES)]
    memory = torch.empty(max(SIZES), dtype=torch.uint8, device="cuda")

    def weights(stream):
        for number, value in enumerate(values):
            gpu.delay(stream, 0.02)
            yield str(number), memory[: len(value)].copy_(value)

    with side_stream(TORCH) as stream:
        send(weights(stream))


def load_behind_slow_kernels(_):
    model = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in SIZES]

    def load(name, tensor):
        assert tensor.is_cuda
        gpu.delay(stream, 0.04)
        model[int(name)].copy_(tensor, non_blocking=True)

    with side_stream(TORCH) as stream:
        receive(load)
        return [one.cpu().unique().tolist() for one in model]


@pytest.mark.slow
@on_routes("auto", "tcp")
def test_the_chain_follows_the_streams_under_expandable_segments(peer, route):
    """Without a wait, a bucket would be sent before it is packed, or overwritten before it is read.
    The fixture checks that no process has synchronised the device."""
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    trainer, *rollouts = ranks = [peer(env=env, recv_budget=0) for _ in range(3)]
    link(*ranks, device="cuda")
    for rollout in rollouts:
        rollout.start(load_behind_slow_kernels)
    trainer.run(send_behind_slow_kernels)
    for rollout in rollouts:
        assert rollout.result() == [[number] for number in range(len(SIZES))]
        assert rollout.ep.stats()["bytes_received"][route.gpu] >= sum(SIZES)
