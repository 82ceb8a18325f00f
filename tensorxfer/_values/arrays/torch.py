"""The adapter for torch tensors. Importing it turns on the native path in csrc/python/torch.cpp.

This module handles the rare cases: subclasses, exotic dtypes, neg views, the reasons for refusing a
tensor, and every tensor of a torch that has no DLPack exchange table or an unknown layout.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorxfer import _core
from tensorxfer._system import log, settings
from tensorxfer._values.arrays import torch_layout
from tensorxfer._values.arrays.interface import TORCH, Allocator, Exported, GpuMemory
from tensorxfer.errors import BackendUnavailable

LAYOUT = torch_layout.measure()
EXCHANGES_DELETERS = settings.exchanges_deleters()
EXCHANGE_TABLE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

_NEGATE_REAL, _NEGATE_IMAGINARY = 1, 2
_MAX_RANK = 32 if np.__version__.startswith("1.") else 64  # an ndarray's


class _Memory:
    """Shows a tensor to NumPy. Tensor.numpy() would make the storage permanently unresizable."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage = tensor.untyped_storage()
        itemsize = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr() or id(self), False),  # an empty tensor has no address
            "typestr": f"|V{itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * itemsize for stride in tensor.stride()),
        }


def export(tensor: torch.Tensor, writable: bool) -> Exported:
    _check(tensor)
    signs = 0
    if tensor.is_neg() and (tensor.is_complex() or tensor.is_floating_point()):
        signs = _NEGATE_REAL | (_NEGATE_IMAGINARY if tensor.is_complex() else 0)
    if tensor.is_neg() and (not signs or tensor.element_size() == 1):
        raise TypeError("is a lazily negated integer or 8-bit tensor. Pass its .resolve_neg().")
    if tensor.is_conj():
        signs ^= _NEGATE_IMAGINARY
    if LAYOUT is None:
        _protect_by_public_calls(tensor, writable)
    name = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_cpu:
        return Exported(TORCH, np.asarray(_Memory(tensor)), name, signs)
    itemsize = tensor.element_size()
    layout = tensor.shape, [stride * itemsize for stride in tensor.stride()], itemsize
    memory = GpuMemory(tensor.get_device(), tensor.data_ptr(), *layout, tensor.untyped_storage())
    return Exported(TORCH, memory, name, signs)


def _protect_by_public_calls(tensor: torch.Tensor, writable: bool) -> None:
    storage = tensor.untyped_storage()
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = (tensor.storage_offset() + last + 1) * tensor.element_size()
    if tensor.numel() and end > storage.nbytes():
        raise TypeError(
            "is a tensor whose storage has been freed or shrunk. Pass it while it has its memory."
        )
    if tensor.is_cpu:  # this makes the storage unresizable
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    if writable and not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def _check(tensor: torch.Tensor) -> None:
    cls = type(tensor)
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if hasattr(cls, "full_tensor"):
            raise TypeError(f"is a {cls.__name__}. Pass its .to_local() or .full_tensor().")
        raise TypeError(
            f"is a {cls.__name__}, a tensor subclass that wraps its data. Call tensorxfer."
            f"register_type({cls.__name__}, flatten=..., unflatten=...) on both sides."
        )
    if torch.nn.parameter.is_lazy(tensor):
        raise TypeError(f"is a {cls.__name__}. Run the lazy module once first.")
    if tensor.is_nested or tensor.is_quantized or tensor.is_meta:  # these have codecs
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else "meta"
        raise TypeError(f"is a {kind} tensor, and not one array of plain elements.")
    if tensor.layout != torch.strided:
        raise TypeError(f"is a tensor with layout {tensor.layout}. Pass its .to_dense().")
    if not (tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)):
        raise TypeError(f"is on {tensor.device}, neither the host nor CUDA. Pass its .cpu().")
    if tensor.ndim > _MAX_RANK:
        raise TypeError(
            f"is a tensor of {tensor.ndim} dimensions. Reshape it to {_MAX_RANK} or fewer."
        )
    try:
        has_memory = tensor.numel() == 0 or tensor.untyped_storage().data_ptr() != 0
    except (RuntimeError, NotImplementedError):
        raise TypeError(
            "is a tensor with no storage. Send outside of torch.func transforms."
        ) from None
    if not has_memory:
        raise TypeError(
            "is a tensor whose storage has been freed or shrunk. Pass it while it has its memory."
        )


def adopt(memory: NDArray[Any], dtype: str, shape: list[int]) -> torch.Tensor:
    kind = _dtype_named(dtype)
    if memory.size == 0:
        return torch.empty([0], dtype=kind, device="cpu").reshape(shape)
    return torch.from_numpy(memory).view(kind).reshape(shape).detach()


def current(device: int | None) -> tuple[int, Any] | None:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return None
    if device is None:
        device = torch.cuda.current_device()
    return device, torch.cuda.current_stream(device)


def current_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def allocator(device: int, stream: Any) -> Allocator:
    if not torch.cuda.is_available():
        raise BackendUnavailable(f"torch {torch.__version__} cannot use CUDA")
    # torch.cuda.stream() would select device 0 again on its way out, and make a context there.
    torch.cuda.set_device(device)
    if stream is None:
        stream = torch.cuda.default_stream(device)
    torch.cuda.set_stream(stream)
    where = torch.device("cuda", device)

    def empty(dtype: str, shape: list[int]) -> tuple[torch.Tensor, int]:
        tensor = torch.empty(shape, dtype=_dtype_named(dtype), device=where)
        return tensor, tensor.data_ptr()

    return empty, stream.cuda_stream


def clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith("q"):
        raise TypeError(f"torch {torch.__version__} has no dtype {name}")
    return dtype


if LAYOUT is not None:
    _core.enable_torch(sys.modules[__name__])
else:
    log.warn(
        f"tensorxfer does not know how torch {torch.__version__} lays its tensors out, so it uses "
        "torch's public API, which is slower. The storages of host tensors that it is given can "
        "no longer be resized, and share_memory_() must not be called on one that is in flight or "
        "published. Upgrade tensorxfer."
    )
