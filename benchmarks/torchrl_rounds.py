"""How a weight sync of a TorchRL collector is timed and checked. This runs in the Ray driver.

A round is one call of `update_policy_weights_()`. With every scheme here, that call returns once
the workers have applied the weights. `RayWeightUpdater` does not wait, so its round ends with the
reply to a trivial call, which each actor runs after the update.
"""

import contextlib
import functools
import time
from statistics import median
from unittest import mock

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiSyncCollector, RayWeightUpdater
from torchrl.collectors.distributed import RayCollector
from torchrl.weight_update import (
    MultiProcessWeightSyncScheme,
    RayWeightSyncScheme,
    SharedMemWeightSyncScheme,
)

from benchmarks.rounds import check, fill
from tensorxfer.integrations.torchrl import TensorxferWeightSyncScheme
from tests.support.torchrl_workers import WIDTH, ConstantEnv, use_fork_server

WORKERS = 2
SECONDS, WARM_UP_ROUNDS, MIN_TURNS, ROUNDS_PER_TURN = 5, 5, 5, 3
SCHEMES = {
    "tensorxfer": TensorxferWeightSyncScheme,
    "staged": functools.partial(TensorxferWeightSyncScheme, staged=True),
    "queues": MultiProcessWeightSyncScheme,
    "atomic": functools.partial(SharedMemWeightSyncScheme, atomic=True),
    "in_place": functools.partial(SharedMemWeightSyncScheme, atomic=False),
    "gloo": RayWeightSyncScheme,
}


class CheckingCollector(Collector):
    def check_weights(self):
        weights = _weights_of(self.policy)
        check(weights, [tensor.shape for tensor in weights])


def _weights_of(policy):
    return [parameter.detach() for parameter in policy.parameters()]


def _policy(layers, width):
    network = torch.nn.Sequential(
        torch.nn.Linear(WIDTH, width),
        *(torch.nn.Linear(width, width) for _ in range(layers)),
        torch.nn.Linear(width, WIDTH),
    )
    return TensorDictModule(network, ["observation"], ["action"])


def _collector(uses_ray, scheme, size):
    policy = _policy(*size)
    on_ray = functools.partial(RayCollector, remote_configs={"num_cpus": 1}, sync=True)
    make = functools.partial(
        on_ray if uses_ray else MultiSyncCollector,
        [ConstantEnv] * WORKERS,
        policy,
        frames_per_batch=WORKERS,
        collector_class=CheckingCollector,
    )
    if scheme != "store":
        return make(weight_sync_schemes={"policy": SCHEMES[scheme]()})
    updater = RayWeightUpdater(TensorDict.from_module(policy), [None] * WORKERS)
    collector = make(weight_updater=updater)
    updater.remote_collectors = collector.remote_collectors
    return collector


def _run_round(collector):
    collector.update_policy_weights_()
    if collector.weight_updater:
        collector.get_distant_attr("worker_idx")


def measure(uses_ray, schemes, size):
    """The median seconds of each scheme. They take turns, so that the machine's drift cancels."""
    use_fork_server()
    with contextlib.ExitStack() as stack:
        # Gloo's store is to listen at the address of the host's name, which this namespace lacks.
        stack.enter_context(mock.patch("socket.gethostname", return_value="localhost"))
        threads, collectors = torch.get_num_threads(), {}
        for scheme in schemes:
            torch.set_num_threads(threads)  # each collector takes its workers' share from these
            collector = collectors[scheme] = _collector(uses_ray, scheme, size)
            stack.callback(collector.shutdown)
            for _ in range(WARM_UP_ROUNDS):
                _run_round(collector)
            fill(_weights_of(collector.policy))  # so the warm-up's values cannot pass the check

        times = {scheme: [] for scheme in schemes}
        end, turns = time.perf_counter() + SECONDS, 0
        while turns < MIN_TURNS or time.perf_counter() < end:
            turns += 1
            for scheme, collector in collectors.items():
                for _ in range(ROUNDS_PER_TURN):
                    start = time.perf_counter()
                    _run_round(collector)
                    times[scheme].append(time.perf_counter() - start)
        for collector in collectors.values():
            collector.map_fn("check_weights")
        return {scheme: median(seconds) for scheme, seconds in times.items()}
