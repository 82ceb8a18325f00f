"""The codec for torch's sparse tensors, in every layout.

The indices are attributes, so they arrive in new memory and are validated before any tensor has
them, even with `into`.
"""

from __future__ import annotations

from typing import Any

import torch

from tensorxfer._values.codecs.interface import Codec, Container
from tensorxfer._values.codecs.torch_attributes import write_in_place

_BY_ROW = torch.sparse_csr, torch.sparse_bsr
LAYOUTS = torch.sparse_coo, *_BY_ROW, torch.sparse_csc, torch.sparse_bsc


def _indices_of(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.is_sparse:
        return (tensor._indices(),)
    if tensor.layout in _BY_ROW:
        return tensor.crow_indices(), tensor.col_indices()
    return tensor.ccol_indices(), tensor.row_indices()


def _flatten(tensor: torch.Tensor) -> Container:
    tensor = tensor.detach()
    values = tensor._values() if tensor.is_sparse else tensor.values()
    is_coalesced = tensor.is_sparse and tensor.is_coalesced()
    attributes = tensor.layout, tensor.shape, _indices_of(tensor), is_coalesced
    layout = str(tensor.layout).removeprefix("torch.")
    return Container({"values": values}, attributes, f"a {layout} tensor of {list(tensor.shape)}")


def _unflatten(contents: dict[str, Any], attributes: Any) -> torch.Tensor:
    values, (layout, shape, indices, is_coalesced) = contents["values"], attributes

    def make(indices: Any, values: torch.Tensor, check: bool) -> torch.Tensor:
        options: dict[str, Any] = {"device": values.device, "check_invariants": check}
        if layout == torch.sparse_coo:
            return torch.sparse_coo_tensor(
                indices[0], values, shape, is_coalesced=is_coalesced, **options
            )
        return torch.sparse_compressed_tensor(
            indices[0], indices[1], values, shape, layout=layout, **options
        )

    # The check runs on the host, since on a GPU a wrong index would be a fatal assertion.
    on_host = [one.cpu() for one in indices]
    stand_in = torch.empty(values.shape, dtype=values.dtype, device="cpu")
    try:
        make(on_host, stand_in, check=True)
    except RuntimeError:
        if layout == torch.sparse_coo:
            raise
        # torch's check wants each row in order, but its own matrix product does not leave it so.
        make([on_host[0], _sorted_within_rows(*on_host)], stand_in, check=True)
    return make([one.to(values.device) for one in indices], values, check=False)


def _sorted_within_rows(compressed: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    plain, order = plain.sort()
    rows = torch.searchsorted(compressed, order.to(compressed.dtype), right=True)
    return plain.gather(-1, rows.argsort(stable=True))


def _fill(target: torch.Tensor, received: torch.Tensor, written: set[int]) -> torch.Tensor:
    with torch.inference_mode(target.is_inference()):
        if not write_in_place(_indices_of(target), _indices_of(received), written):
            # Setting .data has no effect in a compressed layout.
            own = _unflatten(_flatten(target).contents, _flatten(received).attributes)
            torch._C._swap_tensor_impl(target, own.requires_grad_(target.requires_grad))
        elif target.is_sparse:
            with torch.no_grad():
                target._coalesced_(received.is_coalesced())
    return target


SPARSE = Codec("sparse", _flatten, _unflatten, _fill)
