"""A message that has arrived on a GPU is put back like any other."""

from tests.api import test_put_back
from tests.support import gpu


class TestOnTheGpu(test_put_back.PutBack):
    tensors = gpu
