"""mpi4py on MPICH: a message for each tensor, and persistent requests for reused buffers."""

import mpi4py
import torch

mpi4py.rc.thread_level = "single"  # so that MPICH takes no locks

from mpi4py import MPI  # noqa: E402

WORLD = MPI.COMM_WORLD


def memory(tensor):
    """The tensor as an MPI buffer. mpi4py's own conversion, by DLPack, takes microseconds more."""
    return MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)


class Adapter:
    def __init__(self, side, tcp):
        self.peer = 1 - side.rank

    def sender(self, workload, tensors, reply):
        requests = [WORLD.Send_init(memory(tensor), self.peer) for tensor in tensors]
        requests.append(WORLD.Recv_init(memory(reply), self.peer))
        start, wait = MPI.Prequest.Startall, MPI.Request.Waitall

        def run_round():
            start(requests)
            wait(requests)

        return run_round

    def receiver(self, workload, into, reply):
        peer, answer = self.peer, memory(reply)
        requests = [WORLD.Recv_init(memory(tensor), peer) for tensor in into or ()]
        start, wait = MPI.Prequest.Startall, MPI.Request.Waitall

        def run_into():
            start(requests)
            wait(requests)
            WORLD.Send(answer, peer)

        def run_new():
            tensors = [torch.empty(*shape) for shape in workload.shapes]
            for tensor in tensors:
                WORLD.Recv(memory(tensor), peer)
            WORLD.Send(answer, peer)
            return tensors

        return run_into if into else run_new
