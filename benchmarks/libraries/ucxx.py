"""UCXX's polled layer: tagged messages, with no asyncio and no progress thread."""

import os

# Importing UCXX would otherwise tune these for GPUs.
os.environ.update(UCX_RNDV_THRESH="auto", UCX_RNDV_FRAG_MEM_TYPE="host")

import torch
from ucxx._lib import libucxx as ucx
from ucxx._lib.arr import Array

TAG = ucx.UCXXTag(0)


class Adapter:
    def __init__(self, side, tcp):
        self.worker = ucx.UCXWorker(ucx.UCXContext(feature_flags=(ucx.Feature.TAG,)))
        address = ucx.UCXAddress.create_from_buffer(side.swap(self.worker.address.tobytes()))
        # Detecting a peer's failure would rule out UCX's shared-memory transports.
        self.endpoint = self.worker.create_endpoint_from_worker_address(
            address, endpoint_error_handling=False
        )

    def sender(self, workload, tensors, reply):
        send, recv = self.endpoint.tag_send, self.endpoint.tag_recv
        arrays, answer = _arrays(tensors), Array(reply.numpy())

        def run_round():
            self._complete([*[send(array, TAG) for array in arrays], recv(answer, TAG)])

        return run_round

    def receiver(self, workload, into, reply):
        send, recv = self.endpoint.tag_send, self.endpoint.tag_recv
        reused, answer = into and _arrays(into), Array(reply.numpy())

        def run_round():
            tensors = into or [torch.empty(*shape) for shape in workload.shapes]
            self._complete([recv(array, TAG) for array in reused or _arrays(tensors)])
            self._complete([send(answer, TAG)])
            return tensors

        return run_round

    def _complete(self, requests):
        progress = self.worker.progress_once
        for request in requests:
            while not request.completed:
                progress()
            request.check_error()


def _arrays(tensors):
    return [Array(tensor.numpy()) for tensor in tensors]
