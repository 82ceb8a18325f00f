"""How a hop between two Ray actors is timed and checked. This runs in the cluster's driver.

In a round one actor returns the tensors, and the driver waits until a second has received them.
"""

import functools
import warnings
from statistics import median

import ray
import torch
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    collective,
)

from benchmarks.rounds import check, fill, time_rounds
from tensorxfer.bench.workloads import WORKLOADS
from tensorxfer.integrations import ray as tx_ray

SHAPES = {"batch": WORKLOADS["batch"].shapes[:32], "weights": WORKLOADS["weights"].shapes}
SECONDS, MIN_ROUNDS, WARM_UP_ROUNDS = 2, 5, 3
ONE_SIDED = "tensorxfer", "nothing", "nixl"


class Nothing(TensorTransportManager):
    """Measures Ray's own overhead: it allocates the receiver's tensors, and moves no bytes."""

    def tensor_transport_backend(self):
        return "NOTHING"

    def extract_tensor_transport_metadata(self, obj_id, tensors):
        return TensorTransportMetadata([(tuple(t.shape), t.dtype) for t in tensors], "cpu")

    def get_communicator_metadata(self, *_):
        return CommunicatorMetadata()

    def recv_multiple_tensors(self, obj_id, metadata, communicator, targets=None):
        return targets or [torch.empty(shape, dtype=dtype) for shape, dtype in metadata.tensor_meta]

    is_one_sided = can_abort_transport = actor_has_tensor_transport = staticmethod(lambda *_: True)
    send_multiple_tensors = garbage_collect = abort_transport = staticmethod(lambda *_: None)


@ray.remote(enable_tensor_transport=True)
class Actor:
    def __init__(self, method, sends):
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self.method = method
        self.tensors = {name: list(map(torch.zeros, shapes)) for name, shapes in SHAPES.items()}
        if sends:
            for tensors in self.tensors.values():
                fill(tensors)
        if method == "nixl":
            # The weights are registered once, and small tensors go through a pool.
            ray.experimental.register_nixl_memory_pool(2**24, torch.device("cpu"))
            for tensor in self.tensors["weights"]:
                ray.experimental.register_nixl_memory(tensor)

    def produce(self, name):
        tensors = self.tensors[name]
        return [tensor.numpy() for tensor in tensors] if self.method == "numpy" else tensors

    def put(self, name):
        return [ray.put(self.tensors[name], _tensor_transport=self.method)]

    def consume(self, name, tensors, into, verify):
        if self.method == "numpy":  # read-only views of the store
            tensors = list(map(torch.from_numpy, tensors))
        if into:
            tensors = list(map(torch.Tensor.copy_, self.tensors[name], tensors))
        if verify:
            check(tensors, SHAPES[name])

    def get_into(self, name, refs, verify):
        ray.experimental.set_target_for_ref(refs[0], self.tensors[name])
        ray.get(refs[0])
        if verify:
            check(self.tensors[name], SHAPES[name])


@functools.cache
def _register():
    tx_ray.register()
    ray.experimental.register_tensor_transport("nothing", ["cpu"], Nothing, torch.Tensor)


def measure(method, cases):
    """The median seconds of each case. A case is (workload name, whether to fill buffers)."""
    _register()
    actors = sender, receiver = Actor.remote(method, sends=True), Actor.remote(method, sends=False)
    if method == "gloo":
        collective.create_collective_group(list(actors), backend="torch_gloo")
    produce = (
        sender.produce
        if method in ("store", "numpy")
        else sender.produce.options(tensor_transport=method)
    )

    def run_round(name, into, verify=False):
        if into and method in ONE_SIDED:
            ray.get(receiver.get_into.remote(name, sender.put.remote(name), verify))
        else:
            ray.get(receiver.consume.remote(name, produce.remote(name), into, verify))

    try:
        medians = []
        for case in cases:
            for _ in range(WARM_UP_ROUNDS):
                run_round(*case)
            times, _ = time_rounds(functools.partial(run_round, *case), SECONDS, MIN_ROUNDS)
            run_round(*case, verify=method != "nothing")
            medians.append(median(times))
        return medians
    finally:
        collective.destroy_all_collective_groups()
        for actor in actors:
            ray.kill(actor)
