"""Codecs for torch's small types, and the choice among those for tensors that are not dense."""

from __future__ import annotations

from typing import Any

import torch
from torch.torch_version import TorchVersion

from tensorxfer._values.codecs import torch_nested, torch_quantized, torch_sparse
from tensorxfer._values.codecs.interface import Codec, Container, by_name


def _constant_codec(cls: type) -> Codec:
    constants = {str(one): one for one in vars(torch).values() if type(one) is cls}

    def unflatten(name: str) -> Any:
        if name not in constants:
            raise TypeError(f"torch {torch.__version__} has no {name}")
        return constants[name]

    return Codec(cls.__name__, str, unflatten)


def _flatten_meta(tensor: torch.Tensor) -> Container:
    return Container(None, (tensor.shape, tensor.stride(), tensor.dtype), "a meta tensor")


def _unflatten_meta(_: None, attributes: Any) -> torch.Tensor:
    shape, strides, dtype = attributes
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _bytes_in(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storage_of(data: torch.Tensor) -> torch.UntypedStorage:
    """A tensor of `into` may be a part of its storage."""
    start = data.storage_offset() * data.element_size()
    storage: torch.UntypedStorage = data.untyped_storage()[start : start + data.nbytes]
    return storage


def _unflatten_typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    cls: Any = torch.TypedStorage
    return cls(wrap_storage=storage, dtype=dtype, _internal=True)


def _result_codec(cls: type) -> Codec:
    return Codec(f"return_types.{cls.__name__}", tuple, cls)


_META = Codec("meta", _flatten_meta, _unflatten_meta)
_BY_CLASS: dict[type, Codec] = {
    torch.Size: Codec("Size", tuple, torch.Size),
    torch.device: Codec("device", str, torch.device),
    TorchVersion: Codec("TorchVersion", str, TorchVersion),
    torch.UntypedStorage: Codec("UntypedStorage", _bytes_in, _storage_of),
    torch.TypedStorage: Codec(
        "TypedStorage",
        lambda storage: Container(storage._untyped_storage, storage.dtype),
        _unflatten_typed_storage,
    ),
    **{
        c: _constant_codec(c)
        for c in (torch.dtype, torch.layout, torch.qscheme, torch.memory_format)
    },
    **{cls: _result_codec(cls) for cls in torch.return_types.all_return_types},
}

codec_named = by_name(
    *_BY_CLASS.values(),
    _META,
    torch_nested.JAGGED,
    torch_nested.STRIDED,
    torch_quantized.QUANTIZED,
    torch_sparse.SPARSE,
).get


def codec_for(value: Any) -> Codec | None:
    cls = type(value)
    if cls is torch_nested.NestedTensor:
        return torch_nested.JAGGED
    if not isinstance(value, torch.Tensor):
        return _BY_CLASS.get(cls)
    wraps_its_data = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps_its_data or torch.nn.parameter.is_lazy(value):
        return None
    if value.is_nested:
        return torch_nested.STRIDED
    if value.layout in torch_sparse.LAYOUTS:
        return torch_sparse.SPARSE
    if value.is_quantized:
        return torch_quantized.QUANTIZED
    return _META if value.is_meta else None
