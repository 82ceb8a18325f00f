"""A synthetic model, any shard of which can be computed for any step without the earlier steps.

An element's float16 bits come from the top 13 bits of a 32-bit sum: a hash of its position, plus an
amount that rises with each step. So adding a tenth of the lowest of those bits changes a tenth of
the elements, scattered evenly.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tensorxfer as tx
from tensorxfer.bench._array_ops import ArrayOps
from tensorxfer.bench._errors import UsageError
from tensorxfer.bench._machine import Machine
from tensorxfer.bench._sizes import format_size

TRAINER_DTYPE, WORKER_DTYPE = "float32", "float16"

_WIDTH = 1024
_ITEM_BYTES = 2
_LAYER_BYTES = 16 * 2**20
_TRAINER_COPIES = 5  # the weights in float32, which count twice, and three snapshots
_WORKER_COPIES = 2  # the weights and the staging copy
_PIECE_ITEMS = 2**16  # values are computed in pieces that stay in the cache
_HIDDEN_BITS = 19
_NORMAL = 0x2000  # with any 13 lower bits this is a normal float16, so that the cast is exact
_SCRAMBLE = np.uint32(0x9E3779B1)


class _Block(NamedTuple):
    tensor: Any
    shape: tuple[int, ...]  # of the whole
    offset: tuple[int, ...]


def model_bytes(size: int) -> int:
    """The bytes in float16 of the model that is nearest to `size`."""
    layers, hidden = _dimensions(size)
    return layers * (2 * hidden + 1) * _WIDTH * _ITEM_BYTES


def require_memory(size: int, workers: int, tp: int) -> None:
    """Fails now, since an allocation that is too large succeeds and gets a process killed later."""
    need, machine = size * (_TRAINER_COPIES * tp + _WORKER_COPIES * workers) // tp, Machine.here()
    if need > machine.available_bytes:
        raise UsageError(
            f"this job needs {format_size(need)} of memory on {machine.host}, which has "
            f"{format_size(machine.available_bytes)} available. Choose a smaller --size."
        )


def _dimensions(size: int) -> tuple[int, int]:
    """The number of layers, and their hidden size."""
    layers = math.ceil(size / _LAYER_BYTES)
    return layers, max(size // (layers * 2 * _WIDTH * _ITEM_BYTES), 1)


def _tensors(size: int) -> Iterator[tuple[str, tuple[int, ...], int | None]]:
    """Each tensor's name, its shape, and the axis that tensor parallelism splits, if any."""
    layers, hidden = _dimensions(size)
    for layer in range(layers):
        yield f"layers.{layer}.up", (hidden, _WIDTH), 0
        yield f"layers.{layer}.down", (_WIDTH, hidden), 1
        yield f"layers.{layer}.norm", (_WIDTH,), None


class Shards:
    """One process's part of the model. A trainer rank has rows of every tensor, as under FSDP."""

    def __init__(self, ops: ArrayOps, size: int, rank: int, ranks: int, is_trainer: bool) -> None:
        self._ops, self._dtype = ops, TRAINER_DTYPE if is_trainer else WORKER_DTYPE
        self._blocks: dict[str, _Block] = {}
        for name, shape, parallel_axis in _tensors(size):
            offset, extent = [0] * len(shape), list(shape)
            if (axis := 0 if is_trainer else parallel_axis) is not None:
                offset[axis] = shape[axis] * rank // ranks
                extent[axis] = shape[axis] * (rank + 1) // ranks - offset[axis]
            self._blocks[name] = _Block(ops.empty(tuple(extent), self._dtype), shape, tuple(offset))
        self.state: dict[str, Any] = {name: tx.Shard(*each) for name, each in self._blocks.items()}

    def fill(self, seed: int, changes: float) -> None:
        """`changes` is the sum, over the steps so far, of the share of elements that changed."""
        for piece, values in self._pieces_with_values(seed, changes):
            self._ops.write(piece, values.view(np.uint8))

    def count_wrong(self, seed: int, changes: float) -> int:
        """The number of elements whose bits differ from those that `fill` would write."""
        wrong = 0
        for piece, values in self._pieces_with_values(seed, changes):
            bits = f"u{values.itemsize}"
            wrong += int(np.count_nonzero(self._ops.read(piece).view(bits) != values.view(bits)))
        return wrong

    def synchronize(self) -> None:
        """On a GPU, reading a byte waits for the work that is queued on the stream."""
        *_, last = self._blocks.values()
        self._ops.read(self._ops.bytes_of(last.tensor)[:1])

    def _pieces_with_values(self, seed: int, changes: float) -> Iterator[tuple[Any, NDArray[Any]]]:
        shift = np.uint32(round(changes * 2**_HIDDEN_BITS) % 2**32)
        for number, (tensor, shape, offset) in enumerate(self._blocks.values()):
            if not math.prod(tensor.shape):
                continue
            rows, width = (1, *tensor.shape)[-2:]
            top, left = (0, *offset)[-2:]
            salt = np.random.default_rng([seed, number]).integers(2**32, dtype=np.uint32)
            columns = np.arange(left, left + width, dtype=np.uint32) + salt
            starts = np.arange(top, top + rows, dtype=np.uint32)[:, None] * np.uint32(shape[-1])
            memory, step = self._ops.bytes_of(tensor), max(_PIECE_ITEMS // width, 1)
            row_bytes = len(memory) // rows
            for row in range(0, rows, step):
                words = (starts[row : row + step] + columns).reshape(-1) * _SCRAMBLE
                words ^= words >> 15
                words *= _SCRAMBLE
                words += shift
                bits = (words >> _HIDDEN_BITS).astype(np.uint16) | _NORMAL
                values = bits.view(WORKER_DTYPE).astype(self._dtype, copy=False)
                yield memory[row * row_bytes : (row + step) * row_bytes], values
