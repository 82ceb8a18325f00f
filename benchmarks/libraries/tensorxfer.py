"""tensorxfer as its README uses it: default settings, nothing prepared, no shapes known."""

import tensorxfer as tx


class Adapter:
    def __init__(self, side, tcp):
        self.endpoint = tx.Endpoint("tcp" if tcp else None)
        self.peer = side.swap(self.endpoint.address)

    def sender(self, workload, tensors, reply):
        endpoint, peer, value = self.endpoint, self.peer, _value(tensors)

        def run_round():
            endpoint.send(value, peer)
            endpoint.recv(into=reply)

        return run_round

    def receiver(self, workload, into, reply):
        endpoint, peer, into = self.endpoint, self.peer, into and _value(into)

        def run_round():
            value = endpoint.recv(into=into)
            endpoint.send(reply, peer)
            return value

        return run_round


def _value(tensors):
    return tensors[0] if len(tensors) == 1 else tensors
