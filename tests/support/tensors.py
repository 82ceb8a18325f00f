"""Host tensors whose contents identify them, so that a test can detect torn or misplaced ones."""

import numpy as np
import pytest

KiB, MiB, GiB = 2**10, 2**20, 2**30
SMALL = 80  # travels inline
LARGE = 3 * MiB  # is offered, and takes several frames
HUGE = 64 * MiB  # fits in no ring or socket buffer
MARK = -1  # a value that no numbered tensor contains

small_and_large = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])


def numbered(number, size=SMALL):
    """A tensor of `size` bytes. Its elements differ from each other and from any other number's."""
    return np.arange(number << 32, (number << 32) + size // 8, dtype=np.int64)


def number_of(tensor):
    """The number that a tensor was made from. Fails unless every element agrees."""
    number = int(tensor[0]) >> 32
    assert np.array_equal(tensor, numbered(number, tensor.nbytes)), "the tensor is torn"
    return number


def marked(size):
    return np.full(size // 8, MARK, dtype=np.int64)


def is_marked(tensor):
    return bool((tensor == MARK).all())
