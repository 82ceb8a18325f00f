"""A backend that reads GPU memory in place, as GPUDirect RDMA does, but only within one process."""

from tests.support.backends.plain import Plain
from tests.support.cuda.arrays import runtime

GPU_KEY = b"gpu"


class InPlace(Plain):
    fails_on_gpus = False
    gpu_reads = 0
    """How many reads in this process had their source or destination on a GPU."""

    def __init__(self, host):
        super().__init__(host)
        self._stream = runtime.create_stream(0, non_blocking=True)

    def register_cuda(self, address, size, device):
        return GPU_KEY, GPU_KEY

    def poll(self, batch):
        _, reads = batch
        on_gpus = sum(GPU_KEY in (read.local, read.remote) for read in reads)
        InPlace.gpu_reads += on_gpus
        if on_gpus and InPlace.fails_on_gpus:
            raise OSError("remote access error")
        with runtime.on(0):
            for _, to, _, source, size in reads:
                runtime.call("cuMemcpyAsync", to, source, size, self._stream)
        runtime.synchronize(0, self._stream)
        return True

    def close(self):
        runtime.destroy_stream(0, self._stream)
