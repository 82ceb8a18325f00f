"""Gives a tensor of `into` the indices, offsets or scales that have arrived for it."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def write_in_place(
    targets: Sequence[torch.Tensor], received: Sequence[torch.Tensor], written: set[int]
) -> bool:
    """Writing in place reaches every alias of the tensor, such as the model behind a state dict.

    Returns False, with nothing written, if the tensor must get new ones instead: if another tensor
    of `into` shares these and has been given other values, or if they cannot hold the new values.
    """
    pairs = list(zip(targets, received, strict=True))
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
        return False
    changes = [(a, b) for a, b in pairs if not torch.equal(a, b)]
    if any(a.data_ptr() in written or 0 in a.stride() for a, _ in changes):
        return False
    with torch.inference_mode():  # the one mode in which every tensor may be written
        for target, source in changes:
            target.copy_(source)
    written.update(target.data_ptr() for target in targets)
    return True
