"""A message that has landed on a GPU is put back like any other."""

from tests.api import test_collecting
from tests.gpu import kit


class TestOnTheGpu(test_collecting.Collecting):
    kit = kit
