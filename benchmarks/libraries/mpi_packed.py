"""mpi4py with a batch of vectors packed by hand: one message, split into views on arrival."""

import torch

from benchmarks.libraries import mpi


class Adapter(mpi.Adapter):
    def sender(self, workload, tensors, reply):
        packed = torch.cat(tensors)
        send = super().sender(workload, [packed], reply)

        def run_round():
            torch.cat(tensors, out=packed)
            send()

        return run_round

    def receiver(self, workload, into, reply):
        peer, answer = self.peer, mpi.memory(reply)
        sizes = [size for (size,) in workload.shapes]
        total = sum(sizes)

        def run_round():
            packed = torch.empty(total)
            mpi.WORLD.Recv(mpi.memory(packed), peer)
            tensors = packed.split_with_sizes(sizes)
            mpi.WORLD.Send(answer, peer)
            return tensors

        return run_round
