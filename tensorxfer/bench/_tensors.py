"""Makes a case's tensors, fills them with a pattern, and counts the bytes that differ from it.

No two 32-bit words of a pattern are equal within 16 GiB, so misplaced bytes show. A seed changes
every byte of it, so stale ones show too.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorxfer.bench._array_ops import ArrayOps, Bytes
from tensorxfer.bench._cases import Case
from tensorxfer.bench._devices import CPU
from tensorxfer.bench._errors import BenchError

_PIECE_BYTES = 2**18  # the pattern is made in pieces that stay in the cache
_SCRAMBLE = np.uint32(0x9E3779B1)  # odd, so that distinct words stay distinct


def allocate(case: Case, ops: ArrayOps) -> Any:
    """The case's message, not yet written to: a tensor, or a list of several."""
    try:
        tensors = [ops.empty(shape, case.dtype) for shape in case.shapes]
    except (MemoryError, RuntimeError) as error:  # torch raises RuntimeError when out of memory
        if ops.device == CPU:
            raise MemoryError from error
        raise BenchError(f"cannot make {case.name} on {ops.device}: {error}") from None
    return tensors if len(tensors) > 1 else tensors[0]


def fill(value: Any, ops: ArrayOps, seed: int) -> None:
    for piece, pattern in _pieces_with_pattern(value, ops, seed):
        ops.write(piece, pattern)


def count_wrong(value: Any, ops: ArrayOps, case: Case, seed: int) -> int:
    if [tuple(tensor.shape) for tensor in as_list(value)] != list(case.shapes):
        raise BenchError(f"{case.name} arrived with the wrong shapes.")
    return count_differing(value, ops, seed)


def count_differing(value: Any, ops: ArrayOps, seed: int) -> int:
    pairs = _pieces_with_pattern(value, ops, seed)
    return sum(int(np.count_nonzero(ops.read(piece) != pattern)) for piece, pattern in pairs)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _pieces_with_pattern(value: Any, ops: ArrayOps, seed: int) -> Iterator[tuple[Any, Bytes]]:
    """Views of the value's bytes, piece by piece, each with what it should hold."""
    position = 0
    for tensor in as_list(value):
        memory = ops.bytes_of(tensor)
        for start in range(0, len(memory), _PIECE_BYTES):
            piece = memory[start : start + _PIECE_BYTES]
            words = np.arange((len(piece) + 3) // 4, dtype="<u4")
            words += np.uint32(position % 2**32)
            words *= _SCRAMBLE
            position += words.size
            # Never 0, so that the first word differs from untouched memory.
            yield piece, words.view(np.uint8)[: len(piece)] ^ np.uint8(1 + seed % 255)
