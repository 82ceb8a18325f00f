"""A minimal correct backend, which reads its peer's memory through /proc."""

import ctypes
import os

import tensorxfer as tx

_PR_SET_PTRACER = 0x59616D61


class Plain(tx.Backend):
    """Like an RDMA device, it reads whatever is at an address, without involving the owner."""

    def __init__(self, host):
        # Under Yama, this lets the test process and its other children read this process.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getppid()))
        self.address = b"%d" % os.getpid()

    def register(self, address, size):
        return address, b"%d %s" % (address, os.urandom(8).hex().encode())

    def deregister(self, handle):
        pass

    def connect(self, address):
        return f"/proc/{int(address)}/mem"

    def read(self, connection, reads):
        return connection, reads

    def poll(self, batch):
        copy(*batch)
        return True

    def disconnect(self, connection):
        pass

    def close(self):
        pass


def copy(connection, reads):
    with open(connection, "rb", buffering=0) as memory:
        for read in reads:
            target = (ctypes.c_char * read.size).from_address(read.local_address)
            if os.preadv(memory.fileno(), [target], read.remote_address) < read.size:
                raise OSError("the memory is gone")
