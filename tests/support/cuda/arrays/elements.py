"""Copies between strided arrays, in a stream's order.

Device memory is described by an *address view*: an ndarray at the device address. NumPy can slice
and transpose such a view, but accessing one of its elements crashes the process.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tests.support.cuda.arrays import runtime

EMPTY_ADDRESS = 8  # the address of an empty view, since NumPy rejects a null pointer
CASTS = ["float16", "bfloat16", "float32", "float64"]  # the stand-in has a kernel for these


def address_view(address, shape, strides, dtype, owner=None):
    dtype = np.dtype(dtype)
    interface = {
        "version": 3,
        "data": (address or EMPTY_ADDRESS, False),
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": tuple(strides) if strides else None,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def read(source, device, stream):
    span, mirror = _mirror(source)
    _move(span, source, device, stream)
    runtime.synchronize(device, stream)
    return np.asarray(mirror, order="C")


def write(target, values, device, stream, *, wait=True):
    span, mirror = _mirror(target)
    if span.nbytes > target.nbytes:  # the gaps must keep their bytes
        _move(span, target, device, stream)
        runtime.synchronize(device, stream)
    mirror[...] = values
    _move(target, span, device, stream)
    if wait:
        runtime.synchronize(device, stream)


def copy(target, source, device, stream):
    """Queues a copy within one device. It waits for the stream only for a cast outside CASTS."""
    alike = all(getattr(target, at) == getattr(source, at) for at in ("dtype", "shape", "strides"))
    start, end = byte_bounds(target)
    if alike and end - start == target.nbytes:
        _move(target, source, device, stream)
    elif target.dtype == source.dtype:
        _launch(target, source, (0, 0), device, stream)
    elif {str(target.dtype), str(source.dtype)} <= set(CASTS):
        cast(target, source, (str(target.dtype), str(source.dtype)), device, stream)
    else:
        write(target, read(source, device, stream), device, stream)


def cast(target, source, dtypes, device, stream):
    """Queues a cast within one device. `dtypes` names the target's and the source's, from CASTS."""
    _launch(target, source, [CASTS.index(dtype) + 1 for dtype in dtypes], device, stream)


def _launch(target, source, formats, device, stream):
    def words(*values):
        return (ctypes.c_int64 * len(values))(*values)

    views = target, np.broadcast_to(source, target.shape)
    operands = [
        words(view.ctypes.data, code, view.itemsize, *view.strides)
        for view, code in zip(views, formats, strict=True)
    ]
    if target.size:
        with runtime.on(device):
            runtime.call(
                "stand_in_copy_elements", stream, target.ndim, words(*target.shape), *operands
            )


def _mirror(array):
    """Returns a host buffer as large as the array's span, and a view of it with the same layout."""
    if not array.size:
        return (np.empty(array.shape, array.dtype),) * 2
    start, end = byte_bounds(array)
    span = np.empty(end - start, np.uint8)
    offset = array.ctypes.data - start
    return span, np.ndarray(array.shape, array.dtype, span, offset, array.strides)


def _move(target, source, device, stream):
    """Queues a copy of all the bytes from the source's lowest to its highest."""
    start, end = byte_bounds(source)
    if source.size:
        with runtime.on(device):
            runtime.call("cuMemcpyAsync", byte_bounds(target)[0], start, end - start, stream)
