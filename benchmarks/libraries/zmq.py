"""pyzmq: a PAIR socket, without copies wherever ZeroMQ allows."""

import torch
import zmq

MORE = int(zmq.SNDMORE)  # `send_multipart` spends microseconds per part on this enum
# ZeroMQ receives each message into memory of its own. Pieces of this size stay in the CPU cache,
# and malloc reuses their memory, whereas it would map new memory for a whole tensor.
PIECE_ELEMENTS = 2**18


class Adapter:
    def __init__(self, side, tcp):
        self.socket = zmq.Context.instance().socket(zmq.PAIR)
        if side.sends:
            self.socket.connect(side.swap())
        else:
            self.socket.bind("tcp://127.0.0.1:*" if tcp else f"ipc://{side.directory}/zmq")
            side.swap(self.socket.last_endpoint.decode())

    def sender(self, workload, tensors, reply):
        socket, answer = self.socket, reply.numpy()
        *parts, last = _pieces(tensors) if workload.into else [t.numpy() for t in tensors]
        more = 0 if workload.into else MORE  # no part is delivered before the last has arrived

        def run_round():
            for part in parts:
                socket.send(part, more, copy=False)
            socket.send(last, copy=False)
            socket.recv_into(answer)

        return run_round

    def receiver(self, workload, into, reply):
        socket, answer = self.socket, reply.numpy()
        buffers = _pieces(into or ())

        def run_into():
            for buffer in buffers:
                socket.recv_into(buffer)
            socket.send(answer)

        def run_new():
            # Each tensor wraps ZeroMQ's buffer. These workloads are vectors, so need no reshape.
            tensors = [
                torch.frombuffer(socket.recv(copy=False), dtype=torch.float32)
                for _ in workload.shapes
            ]
            socket.send(answer)
            return tensors

        return run_into if into else run_new


def _pieces(tensors):
    return [piece.numpy() for t in tensors for piece in t.view(-1).split(PIECE_ELEMENTS)]
