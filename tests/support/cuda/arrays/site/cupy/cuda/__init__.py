from cupy.cuda import memory, runtime
from cupy.cuda.device import Device
from cupy.cuda.memory import MemoryPointer, alloc
from cupy.cuda.stream import Stream, get_current_stream

__all__ = ["Device", "MemoryPointer", "Stream", "alloc", "get_current_stream", "memory", "runtime"]
