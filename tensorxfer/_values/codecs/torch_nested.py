"""Codecs for torch's nested tensors, in the jagged layout and in the strided one.

A jagged tensor's offsets and lengths are attributes, so they arrive in new memory and are validated
before any tensor has them, even with `into`.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nested._internal.nested_tensor import NestedTensor

from tensorxfer._values.codecs.interface import Codec, Container, keep_target
from tensorxfer._values.codecs.torch_attributes import write_in_place

__all__ = ["JAGGED", "STRIDED", "NestedTensor"]

# torch combines two jagged tensors only if their offsets are one object. Offsets that the sender
# shared arrive as several objects over one memory, so this keeps the first for each memory.
_indices_by_memory: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()


def _flatten_jagged(tensor: Any) -> Container:
    bounds = tensor._maybe_min_seqlen, tensor._maybe_max_seqlen
    attributes = tensor._offsets, tensor._lengths, tensor._ragged_idx, *bounds
    signature = f"a jagged tensor of {tensor._size[0]} sequences in dimension {tensor._ragged_idx}"
    signature += "" if tensor._lengths is None else ", with lengths"
    return Container({"values": tensor._values}, attributes, signature)


def _unflatten_jagged(contents: dict[str, Any], attributes: Any) -> Any:
    values, (offsets, lengths, ragged_dim, shortest, longest) = contents["values"], attributes
    if not 1 <= ragged_dim <= values.ndim:
        raise ValueError(f"a jagged tensor has no dimension {ragged_dim}")
    starts, ends = _checked_spans(offsets, lengths, values.shape[ragged_dim - 1])
    device = values.device
    lengths = None if lengths is None else _shared(lengths, device)
    tensor = NestedTensor(values, _shared(offsets, device), lengths=lengths, _ragged_idx=ragged_dim)
    # Kernels trust these bounds, and padding depends on the upper one. Each is a tensor's size.
    if shortest is not None and not np.count_nonzero(ends - starts < shortest):
        tensor._min_seqlen_tensor = torch.empty((shortest, 0), device="cpu")
    if longest is not None and not np.count_nonzero(ends - starts > longest):
        tensor._max_seqlen_tensor = torch.empty((longest, 0), device="cpu")
    return tensor


def _checked_spans(offsets: Any, lengths: Any, total: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns where each sequence starts and ends, having checked that all lie in the values."""
    bounds = _integers(offsets)
    starts, ends = bounds[:-1], bounds[1:]
    fits = len(bounds) > 0 and bounds[0] >= 0 and bounds[-1] <= total
    if lengths is not None:
        sizes = _integers(lengths).astype(np.int64)
        fits = fits and len(sizes) == len(starts) and bounds.min() >= 0
        ends = starts + sizes if fits else ends  # a sum that overflows is before its start
        fits = fits and ends.max(initial=0) <= total
    if not fits or np.count_nonzero(ends < starts):
        raise ValueError(f"the sequences of a jagged tensor do not lie within its {total} values")
    return starts, ends


def _integers(tensor: Any) -> NDArray[Any]:
    array: NDArray[Any] = (tensor if tensor.is_cpu else tensor.cpu()).numpy()
    if array.ndim != 1 or array.dtype.kind != "i":
        raise ValueError("the offsets or lengths of a jagged tensor are not a row of integers")
    return array


def _shared(indices: torch.Tensor, device: torch.device) -> torch.Tensor:
    key = indices.data_ptr(), indices.shape, indices.dtype, device
    first = _indices_by_memory.get(key)
    if first is None or getattr(first, "_received", first).data_ptr() != key[0]:
        first = _indices_by_memory[key] = indices.to(device)
        if first is not indices:
            first._received = indices  # type: ignore[attr-defined]  # keeps the key's address taken
    return first


def _indices_of(tensor: Any) -> list[torch.Tensor]:
    return [one for one in (tensor._offsets, tensor._lengths) if one is not None]


def _fill_jagged(target: Any, received: Any, written: set[int]) -> Any:
    if write_in_place(_indices_of(target), _indices_of(received), written):
        target._metadata_cache.clear()  # its aliases have the same dict
        target._metadata_cache.update(received._metadata_cache)
    else:
        vars(target).update(vars(received))
    return target


def _flatten_strided(tensor: torch.Tensor) -> Container:
    return Container(list(tensor.detach().unbind()), tensor.dtype, "a nested tensor")


def _unflatten_strided(members: list[torch.Tensor], dtype: torch.dtype) -> Any:
    return torch.nested.nested_tensor(members, dtype=dtype)


JAGGED = Codec("jagged", _flatten_jagged, _unflatten_jagged, _fill_jagged)
STRIDED = Codec("nested", _flatten_strided, _unflatten_strided, keep_target)
