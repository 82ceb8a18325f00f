"""`Buffer`, the flat memory of a snapshot or a staging copy, on the host or on a GPU."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from tensorxfer import _core
from tensorxfer.errors import LimitExceeded
from tensorxfer.weights._boxes import Shape
from tensorxfer.weights._layout import ALIGNMENT, round_up
from tensorxfer.weights._libraries import NUMPY, Bytes, Device, GpuLibrary, Library, Viewer

_BYTES_PER_MASK_BYTE = 16  # a mask has one bit for each two bytes
_MOST_EVENTS = 64


class Place(NamedTuple):
    """Whose array a tensor is, and where its memory is."""

    library: Library
    device: Device


class Buffer:
    """Host memory is NumPy's, which torch can view too. GPU memory is the place's library's."""

    def __init__(self, place: Place, size: int) -> None:
        self._events: deque[Any] = deque()
        self._waiting = threading.Lock()
        self._process = os.getpid()
        self.device = place.device
        self.library = NUMPY if place.device is None else place.library
        self.size = round_up(max(size, 1))
        self.flat = self._allocate(self.size)
        self._viewers: dict[tuple[Library, str], Viewer] = {}
        self.bytes = self.viewer(self.library, "uint8")
        self._stream: Any = None
        self.record()  # work that is queued for a block which the allocator has reused comes first

    def __del__(self) -> None:
        """A caching allocator would hand the memory out while queued copies still use it."""
        if self._events and not sys.is_finalizing() and os.getpid() == self._process:
            self.wait()

    @property
    def _gpu(self) -> GpuLibrary:
        return cast("GpuLibrary", self.library)

    def _allocate(self, size: int) -> Any:
        try:
            if self.device is not None:
                return self._gpu.empty(size, self.device)
            memory = np.empty(size + ALIGNMENT, np.uint8)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "out of memory" not in str(error):
                raise
            where = "the host" if self.device is None else f"cuda:{self.device}"
            raise LimitExceeded(
                f"Could not allocate {size:,} bytes for a copy of the weights on {where}. A "
                "Publisher needs less with a lower keep, and a Subscriber with staged=False."
            ) from None
        return memory[-memory.ctypes.data % ALIGNMENT :][:size]

    def has_views_for(self, library: Library) -> bool:
        return library is self.library or (self.device is None and library.views_host_memory)

    def viewer(self, library: Library, dtype: str) -> Viewer:
        if (library, dtype) not in self._viewers:
            self._viewers[library, dtype] = library.viewer(self.flat, dtype)
        return self._viewers[library, dtype]

    def read(self, position: int, shape: Shape, strides: Shape | None = None) -> Bytes:
        """Bytes on the host: a view of host memory, or a copy of a GPU's."""
        return self.library.to_numpy(self.bytes(position, shape, strides))

    def write(self, position: int, data: Bytes) -> None:
        if self.device is None:
            self.flat[position : position + data.size] = data
        else:
            self._gpu.upload(self.bytes(position, data.shape), data)

    @contextlib.contextmanager
    def editing(self, position: int, size: int) -> Iterator[Bytes]:
        data = self.read(position, (size,))
        yield data
        if self.device is not None:
            self.write(position, data)
            self.record()
            self.wait()

    def changes_since(self, base: Buffer) -> Bytes:
        """A mask with a bit for each two bytes, which is set if they differ."""
        mask = self._allocate(self.size // _BYTES_PER_MASK_BYTE)
        if self.device is None:
            _core.find_changes(base.flat, self.flat, mask)
        else:
            base.wait()
            self.wait()
            old, new, out = map(self._gpu.address, (base.flat, self.flat, mask))
            _core.find_changes_on_gpu(self.device, old, new, out, self.size)
        return self.library.to_numpy(mask)

    def record(self) -> None:
        """Notes that the current stream has work queued on this memory."""
        if self.device is not None:
            self._events.append(self._gpu.record(self.device))
            self.wait(leaving=_MOST_EVENTS)

    def wait(self, leaving: int = 0) -> None:
        """Waits for the work that `record` has noted, which may be on several streams."""
        with self._waiting:
            while len(self._events) > leaving:
                self._events[0].synchronize()
                self._events.popleft()

    def own_stream(self) -> contextlib.AbstractContextManager[object]:
        """Makes a stream current on which the application's kernels delay nothing."""
        if self.device is None:
            return contextlib.nullcontext()
        if not _core.gpus()[self._gpu.current_device()].in_use:
            # A new thread is on device 0, and selecting that again would make a context there.
            self._gpu.set_device(self.device)
        self.wait()
        self._stream = self._stream or self._gpu.new_stream(self.device)
        return self._gpu.using(self._stream, self.device)
