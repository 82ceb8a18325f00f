"""Ways in which Python code can move, free or replace a torch tensor's memory."""

import pytest
import torch

from tests.support import remote
from tests.support.tensors import MiB

SMALL, LARGE = 6, MiB  # in elements
each_size = pytest.mark.parametrize("count", [SMALL, LARGE], ids=["inline", "offered"])


def write_to_a_lazy_clone(tensor):
    remote.kept.clone = tensor._lazy_clone()
    tensor.add_(0)  # the writer moves, and the clone is left with the old memory
    remote.kept.clone.zero_()


MOVES = {
    "resize_": lambda tensor: tensor.detach().resize_(16 * tensor.numel()),
    "share_memory_": torch.Tensor.share_memory_,
    "copy-on-write": write_to_a_lazy_clone,
}
LOSSES = {
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "shrunk": lambda tensor: tensor.untyped_storage().resize_(tensor.nbytes - 1),
}
SWAPS = {
    "set_": lambda tensor: tensor.set_(torch.zeros_like(tensor)),
    "data": lambda tensor: setattr(tensor, "data", torch.zeros_like(tensor)),
}
CHANGES = MOVES | LOSSES | SWAPS


def each(changes):
    return pytest.mark.parametrize("name", changes)


def disturb(name, tensor):
    """Changes the tensor, and then writes over whatever memory that has freed."""
    size = tensor.numel()
    CHANGES[name](tensor)
    remote.kept.fillers = [torch.full((size,), -1.0) for _ in range(4)]
