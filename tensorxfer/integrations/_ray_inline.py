"""Packs a small object's tensors as bytes, to go in the metadata that Ray sends anyway."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

# Past 100 KiB, Ray would put the metadata in its object store on the way to the receiver.
MAX_BYTES = 2**16
_CPU = torch.device("cpu")

Packed = list[bytes | int]
"""For each tensor, its bytes or the index of an earlier tensor that is the same view."""


def pack(tensors: Sequence[torch.Tensor], limit: int) -> Packed | None:
    """Returns None if the tensors must be published. `publish` rejects any that is unsendable."""
    if not all(map(_is_plain_host_memory, tensors)):
        return None
    if sum(tensor.nbytes for tensor in tensors) > min(limit, MAX_BYTES):
        return None
    packed: Packed = []
    views: dict[object, int] = {}
    for index, tensor in enumerate(tensors):
        lazy = tensor.is_conj(), tensor.is_neg()
        view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, lazy
        first = views.setdefault(view, index)
        if first != index and tensor.nbytes:
            packed.append(first)
            continue
        if any(lazy) or not tensor.is_contiguous():
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        # Not through numpy(), which lacks some dtypes and makes a storage permanently unresizable.
        packed.append(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
    return packed


def unpack(packed: Packed, shapes_and_dtypes: Sequence[Any]) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    for content, (shape, dtype) in zip(packed, shapes_and_dtypes, strict=True):
        if isinstance(content, int):
            tensors.append(tensors[content].detach())
            continue
        tensor = torch.empty(size=shape, dtype=dtype, device=_CPU)
        if len(content) != tensor.nbytes:
            raise ValueError(f"Ray's metadata has {len(content)} bytes for a {dtype}{[*shape]}.")
        ctypes.memmove(tensor.data_ptr(), content, len(content))
        tensors.append(tensor)
    return tensors


def _is_plain_host_memory(tensor: torch.Tensor) -> bool:
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    if tensor.is_nested or tensor.is_quantized:
        return False
    if (size := tensor.nbytes) == 0:
        return True
    # A storage can be freed or shrunk under its tensors, as FSDP does.
    itemsize = tensor.itemsize
    if not tensor.is_contiguous():
        steps = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        size = (steps + 1) * itemsize
    end = tensor.storage_offset() * itemsize + size
    return bool(tensor.data_ptr() and end <= tensor.untyped_storage().nbytes())
