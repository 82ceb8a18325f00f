"""GPU tensors, on the stand-ins in tests/support/cuda or, with TX_TEST_GPU=1, on a real GPU."""

import os

REAL = os.environ.get("TX_TEST_GPU") == "1"
