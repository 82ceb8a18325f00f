"""NIXL on UCX: for reused buffers, memory is registered once and transfers are prepared once.

The sender says that its tensors are ready, and the receiver reads them. Messages as small as the
reply are sent in the notification itself, which saves a round trip.
"""

import torch
from nixl import nixl_agent, nixl_agent_config

NOTIFICATION_BYTES = 80
STAGED_BYTES = 2**20  # below this, copying out of a registered buffer is faster than registering


class Adapter:
    def __init__(self, side, tcp):
        self.side = side
        # Both sides poll, so a progress thread would only take a core from them.
        config = nixl_agent_config(enable_prog_thread=False, backends=[])
        self.agent = nixl_agent(str(side.rank), config)
        # Detecting a peer's failure would rule out UCX's shared-memory transports.
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        self.peer = str(1 - side.rank)
        self.registered = []  # a registration must not outlive its memory

    def sender(self, workload, tensors, reply):
        self._register(tensors)
        self._exchange_metadata(self.agent.get_xfer_descs(tensors))
        inline = workload.nbytes <= NOTIFICATION_BYTES
        message, answer = _bytes(tensors[0]) if inline else memoryview(b"ready"), _bytes(reply)

        def run_round():
            self.agent.send_notif(self.peer, message.tobytes())
            answer[:] = self._notification()

        return run_round

    def receiver(self, workload, into, reply):
        agent, answer = self.agent, _bytes(reply)
        staged = not into and workload.nbytes < STAGED_BYTES
        buffers = [torch.empty(shape) for shape in workload.shapes] if staged else into
        if buffers:
            self._register(buffers)
        remote = self._exchange_metadata(None)

        def prepare(tensors):
            return agent.initialize_xfer("READ", agent.get_xfer_descs(tensors), remote, self.peer)

        handle = buffers and prepare(buffers)
        inline = _bytes(into[0]) if workload.nbytes <= NOTIFICATION_BYTES else None

        def run_inline():
            inline[:] = self._notification()
            agent.send_notif(self.peer, answer.tobytes())

        def run_prepared():
            self._notification()
            self._complete(handle)
            tensors = [buffer.clone() for buffer in buffers] if staged else into
            agent.send_notif(self.peer, answer.tobytes())
            return tensors

        def run_new():
            tensors = [torch.empty(*shape) for shape in workload.shapes]
            registration, read = agent.register_memory(tensors), prepare(tensors)
            self._notification()
            self._complete(read)
            agent.send_notif(self.peer, answer.tobytes())
            read.release()
            agent.deregister_memory(registration)
            return tensors

        return run_inline if inline else run_prepared if handle else run_new

    def _register(self, tensors):
        self.agent.register_memory(tensors)
        self.registered += tensors

    def _exchange_metadata(self, descriptors):
        metadata, peer_descriptors = self.side.swap((self.agent.get_agent_metadata(), descriptors))
        self.agent.add_remote_agent(metadata)
        return peer_descriptors

    def _notification(self):
        while not (notifications := self.agent.get_new_notifs()):
            pass
        return notifications[self.peer][0]

    def _complete(self, handle):
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        assert state == "DONE"


def _bytes(tensor):
    return memoryview(tensor.numpy()).cast("B")
