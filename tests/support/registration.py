"""Tensors in each kind of memory that the registration cache tells apart, and its counters."""

import contextlib
import mmap
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support import remote
from tests.support.tensors import LARGE, number_of, numbered


def in_torch(number, size=LARGE):
    return torch.tensor(numbered(number, size))


def in_numpy(number, size=LARGE):
    return numbered(number, size)


def in_mapping(number, size=LARGE):
    array = np.frombuffer(mmap.mmap(-1, size), np.int64)
    array[:] = numbered(number, size)
    return array


def in_shared_memory(number, size=LARGE):
    return in_torch(number, size).share_memory_()


def in_borrowed_storage(number, size=LARGE):
    return torch.from_numpy(numbered(number, size))


HOOKABLE = [in_torch, in_numpy]
UNHOOKABLE = [in_mapping, in_shared_memory, in_borrowed_storage]

in_either_library = pytest.mark.parametrize("make", HOOKABLE)


@contextlib.contextmanager
def cache_counts(process):
    """Yields a Counter that, after the block, holds the growth of the cache's counters.

    Staged bytes are listed by their reason.
    """

    def read():
        stats = process.ep.stats()
        counts = {name: stats[f"cache_{name}"] for name in ("hits", "misses", "evictions")}
        return Counter(counts | stats["staged_bytes"])

    before, growth = read(), Counter()
    yield growth
    growth += read() - before


def keep(process, make):
    """Stores `make()` as `remote.kept.tensor` in the process, where a test can also delete it."""
    process.run(lambda _: setattr(remote.kept, "tensor", make()))


def kept():
    return remote.kept.tensor


def head_of_kept():
    return kept()[: LARGE // 8]


def number_in(tensor):
    if isinstance(tensor, torch.Tensor):
        tensor = tensor.clone().numpy()  # numpy() makes a storage unresizable, hence the clone
    return number_of(tensor)


def send_value(a, b, value=kept, check=number_in):
    """Sends `value()` from a to b, and returns `check(received)`."""
    b.start(lambda ep: check(ep.recv()))
    a.run(lambda ep: ep.send(value(), b.address))
    return b.result()


def address_of(tensor):
    return tensor.data_ptr() if isinstance(tensor, torch.Tensor) else tensor.ctypes.data
