"""A caching, stream-ordered allocator: a freed block is handed out again at once, on its stream."""

import dataclasses
import threading
import weakref
from collections import defaultdict

from tests.support.cuda.arrays import runtime

ALIGNMENT = 512
SEGMENT_BYTES = 2**21  # blocks of up to half of this share a segment


@dataclasses.dataclass(eq=False)
class Segment:
    device: int
    stream: int
    address: int
    size: int
    carved: int = 0
    used: int = 0


@dataclasses.dataclass
class Block:
    """Returns to its pool when the last reference to it is dropped."""

    device: int
    address: int = 0


class Pool:
    def __init__(self, out_of_memory, *, legacy_handles=True):
        self._out_of_memory = out_of_memory
        self._legacy_handles = legacy_handles
        self._lock = threading.RLock()  # the garbage collector can free a block inside any method
        self._segments = []
        self._free = defaultdict(list)  # segments and addresses, by device, stream and size

    def allocate(self, device, stream, size):
        if not size:
            return Block(device)
        size += -size % ALIGNMENT
        with self._lock:
            free = self._free[device, stream, size]
            segment, address = free.pop() if free else self._carve(device, stream, size)
            segment.used += size
        block = Block(device, address)
        weakref.finalize(block, self._release, segment, address, size).atexit = False
        return block

    def used_bytes(self):
        return sum(segment.used for segment in self._segments)

    def total_bytes(self):
        return sum(segment.size for segment in self._segments)

    def free_all_blocks(self):
        with self._lock:
            for segment in [segment for segment in self._segments if not segment.used]:
                self._segments.remove(segment)
                with runtime.on(segment.device):
                    runtime.call("cuMemFree_v2", segment.address)
            for free in self._free.values():
                free[:] = [place for place in free if place[0] in self._segments]

    def _release(self, segment, address, size):
        with self._lock:
            self._free[segment.device, segment.stream, size].append((segment, address))
            segment.used -= size

    def _carve(self, device, stream, size):
        for segment in self._segments:
            has_space = segment.carved + size <= segment.size
            if has_space and (segment.device, segment.stream) == (device, stream):
                break
        else:
            segment = self._grow(
                device, stream, SEGMENT_BYTES if 2 * size <= SEGMENT_BYTES else size
            )
        segment.carved += size
        return segment, segment.address + segment.carved - size

    def _grow(self, device, stream, size):
        if not (address := self._ask_driver(device, stream, size)):
            self.free_all_blocks()
            if not (address := self._ask_driver(device, stream, size)):
                raise self._out_of_memory(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._segments.append(Segment(device, stream, address, size))
        return self._segments[-1]

    def _ask_driver(self, device, stream, size):
        with runtime.on(device):
            try:
                if self._legacy_handles:
                    return runtime.ask("cuMemAlloc_v2", size)
                return runtime.ask("cuMemAllocAsync", size, stream)
            except runtime.CudaError as error:
                if error.status != runtime.OUT_OF_MEMORY:
                    raise
                return None
