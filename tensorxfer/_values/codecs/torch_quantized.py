"""The codec for torch's quantized tensors. Their integers cross as a view of the same memory."""

from __future__ import annotations

from typing import Any

import torch

from tensorxfer._values.codecs.interface import Codec, Container
from tensorxfer._values.codecs.torch_attributes import write_in_place

_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_PACKED = torch.quint4x2, torch.quint2x4  # several elements share a byte


def _flatten(tensor: torch.Tensor) -> Container:
    storage = tensor.untyped_storage()
    integers = torch.empty(0, dtype=_INTEGERS.get(tensor.dtype, torch.uint8), device=tensor.device)
    if tensor.dtype not in _PACKED:
        integers.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    elif tensor.is_contiguous() and tensor.storage_offset() == 0:
        integers.set_(storage)
    else:
        raise TypeError(f"is a view of a {tensor.dtype} tensor. Pass the whole tensor.")

    quantizer: tuple[Any, ...]
    if tensor.qscheme() == torch.per_tensor_affine:
        quantizer = tensor.q_scale(), tensor.q_zero_point(), None
    else:
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        quantizer = scales, zero_points, tensor.q_per_channel_axis()
    signature = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    return Container({"values": integers}, (tensor.dtype, tensor.shape, *quantizer), signature)


def _unflatten(contents: dict[str, Any], attributes: Any) -> torch.Tensor:
    integers, (dtype, shape, scale, zero_point, axis) = contents["values"], attributes
    options: dict[str, Any] = {"dtype": dtype, "device": integers.device}
    if axis is None:
        tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, **options)
    elif 0 <= axis < len(shape) and scale.shape == zero_point.shape == (shape[axis],):
        scale, zero_point = scale.to(integers.device), zero_point.to(integers.device)
        tensor = torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero_point, axis=axis, **options
        )
    else:
        raise ValueError("the scales of a quantized tensor do not fit its shape")

    if dtype in _PACKED:
        strides = tensor.stride()
        fits = integers.is_contiguous() and integers.nbytes >= tensor.untyped_storage().nbytes()
    else:
        strides = integers.stride()
        fits = (integers.dtype, integers.shape) == (_INTEGERS[dtype], shape)
    if not fits:
        raise ValueError("the integers of a quantized tensor do not fit its shape")
    return tensor.set_(integers.untyped_storage(), integers.storage_offset(), shape, strides)


def _fill(target: torch.Tensor, received: torch.Tensor, written: set[int]) -> torch.Tensor:
    contents, (dtype, shape, *quantizer), _ = _flatten(received)
    *own, axis = _flatten(target).attributes[2:]
    if axis is None or axis != quantizer[2] or not write_in_place(own, quantizer[:2], written):
        # torch has no way to change the scale of a whole tensor for its aliases too.
        with torch.inference_mode(target.is_inference()):
            target.data = _unflatten(contents, (dtype, shape, *quantizer))
    return target


QUANTIZED = Codec("quantized", _flatten, _unflatten, _fill)
