"""Importing this lets verl's NIXL engine run with no GPU, on host memory.

The engine imports CuPy, pins its buckets and synchronises the device, whatever its `device`. Here
those do nothing, which only saves it time.
"""

import sys
import types

import torch

_zeros = torch.zeros
torch.zeros = lambda *shape, pin_memory=False, **options: _zeros(*shape, **options)
torch.cuda.synchronize = lambda device=None: None

sys.modules["cupy"] = types.ModuleType("cupy")
import verl.checkpoint_engine.nixl_checkpoint_engine  # noqa: E402, F401

del sys.modules["cupy"]
