"""gloo, which has only TCP. Its process group is called directly, below `torch.distributed`."""

import os

import torch
from torch.distributed import FileStore, ProcessGroupGloo


class Adapter:
    def __init__(self, side, tcp):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self.group = ProcessGroupGloo(FileStore(str(side.directory / "gloo"), 2), side.rank, 2)
        self.peer = 1 - side.rank

    def sender(self, workload, tensors, reply):
        group, peer = self.group, self.peer

        def run_round():
            # gloo sends only once the matching receive is posted, so post the reply's first.
            answer = group.recv([reply], peer, 0)
            for work in [group.send([tensor], peer, 0) for tensor in tensors]:
                work.wait()
            answer.wait()

        return run_round

    def receiver(self, workload, into, reply):
        group, peer = self.group, self.peer

        def run_round():
            tensors = into or [torch.empty(*shape) for shape in workload.shapes]
            for work in [group.recv([tensor], peer, 0) for tensor in tensors]:
                work.wait()
            group.send([reply], peer, 0).wait()
            return tensors

        return run_round
