"""Copies between strided arrays, in a stream's order.

Device memory is described by an *outline*: an ndarray at its address. NumPy can slice and transpose
that, but touching one of its elements crashes the process.
"""

from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tests.support.cuda.arrays import runtime

NOWHERE = 8  # the address of an empty outline, since NumPy takes no null pointer


def outline(address, shape, strides, dtype, owner=None):
    dtype = np.dtype(dtype)
    interface = {
        "version": 3,
        "data": (address or NOWHERE, False),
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


def write(target, values, device, stream):
    span, mirror = _mirror(target)
    if span.nbytes > target.nbytes:  # the gaps must keep their bytes
        _move(span, target, device, stream)
        runtime.synchronize(device, stream)
    mirror[...] = values
    _move(target, span, device, stream)
    runtime.synchronize(device, stream)


def copy(target, source, device, stream):
    """Within one device. Only a copy that needs no kernel returns before it has run."""
    alike = all(getattr(target, at) == getattr(source, at) for at in ("dtype", "shape", "strides"))
    start, end = byte_bounds(target)
    if alike and end - start == target.nbytes:
        _move(target, source, device, stream)
    else:
        write(target, read(source, device, stream), device, stream)


def _mirror(array):
    """Host memory for the array's bytes from lowest to highest, and the same array over that."""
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
