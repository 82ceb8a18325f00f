from cupy.cuda.device import Device
from cupy.cuda.stream import get_current_stream
from tests.support.cuda.arrays.pool import Pool


class OutOfMemoryError(MemoryError):
    pass


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem = mem
        self.ptr = mem.address + offset
        self.device_id = mem.device
        self.device = Device(mem.device)

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.address + offset)


pool = Pool(OutOfMemoryError)


def alloc(size):
    return MemoryPointer(pool.allocate(Device().id, get_current_stream().ptr, size), 0)
