"""A Llama from `transformers`, sharded by FSDP2 at a trainer and tensor-parallel at its workers."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.weights import digest


def join_mesh(store: str, rank: int, size: int) -> DeviceMesh:
    """Join a process group whose ranks are on one host."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    return init_device_mesh("cpu", (size,))


def shard_for_training(model, mesh: DeviceMesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def shard_for_inference(model, mesh: DeviceMesh):
    """Split the model as Megatron does, and zero it, so that it holds only what it is sent."""
    layers = "model.layers.*"
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        f"{layers}.self_attn.[qkv]_proj": ColwiseParallel(),
        f"{layers}.self_attn.o_proj": RowwiseParallel(),
        f"{layers}.mlp.gate_proj": ColwiseParallel(),
        f"{layers}.mlp.up_proj": ColwiseParallel(),
        f"{layers}.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model.requires_grad_(False), mesh, plan, src_data_rank=None)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    for tensor in model.state_dict().values():
        tensor.zero_()
    return model


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def whole_digest(state: dict[str, torch.Tensor]) -> str:
    """A hash of the gathered tensors in bfloat16. All the ranks of a mesh must call this."""
    return digest(whole(state[name].bfloat16()) for name in sorted(state))
