"""A stand-in for CuPy: arrays that can be made, viewed and copied, but not computed with."""

import math

import numpy as np

from cupy import cuda
from tests.support.cuda.arrays import elements


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self.shape = tuple(shape) if np.iterable(shape) else (shape,)
        self.dtype = np.dtype(dtype)
        if self.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {self.dtype}")
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.itemsize = self.dtype.itemsize
        self.nbytes = self.size * self.itemsize
        self.data = memptr or cuda.alloc(self.nbytes)
        self.device = self.data.device
        self._address_view = elements.address_view(self.data.ptr, self.shape, strides, dtype)
        self.strides = tuple(strides or self._address_view.strides)
        self.flags = self._address_view.flags

    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "strides": None if self.flags.c_contiguous else self.strides,
            "data": (self.data.ptr if self.size else 0, False),
            "stream": self._queue()[1] or 1,  # 1 names the default stream
        }

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __len__(self):
        return len(self._address_view)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return self._viewed_as(self._address_view[index if ... in index else (*index, ...)])

    def __setitem__(self, index, value):
        if isinstance(value, ndarray):
            elements.copy(self[index]._address_view, value._address_view, *self._queue())
        else:
            self[index].fill(value)

    def transpose(self, *axes):
        return self._viewed_as(self._address_view.transpose(*axes))

    T = property(transpose)

    def reshape(self, *shape):
        whole = self if self.flags.c_contiguous else self.copy()
        return whole._viewed_as(whole._address_view.reshape(*shape))

    def view(self, dtype=None):
        return self._viewed_as(self._address_view.view(dtype or self.dtype))

    def copy(self):
        """The copy is made on the current device."""
        if self.device != cuda.Device():
            return asarray(self.get())
        copy = empty(self.shape, self.dtype)
        copy[...] = self
        return copy

    def fill(self, value):
        elements.write(self._address_view, value, *self._queue())

    def get(self):
        return elements.read(self._address_view, *self._queue())

    def set(self, arr):
        if (arr.dtype, arr.shape) != (self.dtype, self.shape):
            raise ValueError(f"{arr.dtype}{arr.shape} cannot be set to {self.dtype}{self.shape}")
        self.fill(arr)

    def _viewed_as(self, address_view):
        offset = address_view.ctypes.data - self._address_view.ctypes.data
        return ndarray(
            address_view.shape, address_view.dtype, self.data + offset, address_view.strides
        )

    def _queue(self):
        return self.device.id, cuda.get_current_stream(self.device.id).ptr


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a
    values = np.asarray(a, dtype)
    array = empty(values.shape, values.dtype)
    array.set(values)
    return array


def copyto(dst, src, casting="same_kind"):
    """Queues the copy on the current stream. As in CuPy, the source cannot be a NumPy array."""
    if not isinstance(src, ndarray):
        raise TypeError(f"Unsupported type {type(src)}")
    if not np.can_cast(src.dtype, dst.dtype, casting):
        raise TypeError(f"Cannot cast {src.dtype} to {dst.dtype} in {casting} casting mode")
    if src.device == dst.device:
        dst[...] = src
    else:
        dst.fill(src.get())


def broadcast_to(array, shape):
    return array._viewed_as(np.broadcast_to(array._address_view, shape))


def get_default_memory_pool():
    return cuda.memory.pool
