"""Memory of each kind that the cache tells apart, and the means to send it and to count."""

import contextlib
import mmap
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support import remote
from tests.support.traffic import LARGE, number_of, numbered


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


WATCHABLE = [in_torch, in_numpy]
UNWATCHABLE = [in_mapping, in_shared_memory, in_borrowed_storage]

in_either_library = pytest.mark.parametrize("make", WATCHABLE)


@contextlib.contextmanager
def counting(process):
    """Gives a Counter. Afterwards it has the counters that grew, with staged bytes by reason."""

    def read():
        stats = process.ep.stats()
        counts = {name: stats[f"cache_{name}"] for name in ("hits", "misses", "evictions")}
        return Counter(counts | stats["staged_bytes"])

    before, growth = read(), Counter()
    yield growth
    growth += read() - before


def keep(process, make):
    """Makes `remote.kept.tensor`, which a test can also delete."""
    process.run(lambda _: setattr(remote.kept, "tensor", make()))


def kept():
    return remote.kept.tensor


def head_of_kept():
    return kept()[: LARGE // 8]


def number_in(tensor):
    if isinstance(tensor, torch.Tensor):
        tensor = tensor.clone().numpy()  # which leaves a storage unresizable for good
    return number_of(tensor)


def carry(a, b, value=kept, check=number_in):
    """Sends what `value` gives in a. Returns what `check` makes of it in b."""
    b.start(lambda ep: check(ep.recv()))
    a.run(lambda ep: ep.send(value(), b.address))
    return b.result()


def address_of(tensor):
    return tensor.data_ptr() if isinstance(tensor, torch.Tensor) else tensor.ctypes.data
