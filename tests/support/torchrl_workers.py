"""Collectors with a small environment and policy. Only TorchRL's interpreter can import this."""

import collections
import functools
import multiprocessing

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import Composite, Unbounded
from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import EnvBase

from tensorxfer.integrations.torchrl import TensorxferWeightSyncScheme
from tests.support.cluster import HEAD
from tests.support.remote import HANG_TIMEOUT

WIDTH = 160  # a square weight is too large to go inline


class ConstantEnv(EnvBase):
    """Every observation is all ones, so an action depends on the policy's weights alone."""

    def __init__(self, worker=0):
        super().__init__()
        self.worker = worker
        self.observation_spec = Composite(observation=Unbounded(WIDTH), worker=Unbounded(1))
        self.action_spec = Unbounded(WIDTH)
        self.reward_spec = Unbounded(1)
        self.model = Network()  # a model beside the policy

    def _reset(self, tensordict=None):
        return TensorDict(observation=torch.ones(WIDTH), worker=torch.tensor([float(self.worker)]))

    def _step(self, tensordict):
        return self._reset().update({"reward": torch.zeros(1), "done": torch.tensor([False])})

    def _set_seed(self, seed):
        pass


class Network(torch.nn.Module):
    """Its output depends on a tied weight, on buffers and on extra state."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight
        self.register_buffer("mean", torch.rand(WIDTH))
        self.register_buffer("count", torch.randint(10, ()))
        self.shift = 0

    def forward(self, observation):
        return self.second(self.first(observation - self.mean)) + self.count + self.shift

    def get_extra_state(self):
        return {"shift": self.shift}

    def set_extra_state(self, state):
        self.shift = int(state["shift"])


def new_policy():
    return TensorDictModule(Network(), ["observation"], ["action"])


class WorkerCollector(Collector):
    def call(self, function):
        return function.fn(self)


class Job:
    """A collector of two workers. Under Ray the second worker is on another node."""

    def __init__(self, kind="sync", staged=False, **options):
        self.kind = kind
        self.scheme = TensorxferWeightSyncScheme(staged=staged, timeout=HANG_TIMEOUT)
        defaults = {
            "policy": new_policy(),
            "frames_per_batch": 2,
            "total_frames": 10**6,
            "collector_class": WorkerCollector,
            "weight_sync_schemes": {"policy": self.scheme},
        }
        make = {"sync": MultiSyncCollector, "async": MultiAsyncCollector, "ray": _on_ray}[kind]
        envs = [functools.partial(ConstantEnv, worker) for worker in range(2)]
        self.collector = make(envs, **defaults | options)
        self.policy, self.update = self.collector.policy, self.collector.update_policy_weights_
        self._batches = iter(self.collector)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.collector.shutdown(timeout=HANG_TIMEOUT)

    def in_workers(self, function):
        """Calls the function with each worker's collector."""
        return self.collector.map_fn("call", [(CloudpickleWrapper(function),)] * 2)

    def acts_with(self, *policies):
        """Whether each worker's next action is that of its policy here."""
        # An asynchronous collector's workers have each begun one batch already.
        wanted, actions = 2 if self.kind == "async" else 1, collections.defaultdict(list)
        while min(len(actions[worker]) for worker in range(2)) < wanted:
            batch = next(self._batches)
            for step in batch[..., -1].reshape(-1):
                actions[int(step["worker"])].append(step["action"].clone())
        return all(
            torch.allclose(actions[worker][-1], policy.module(torch.ones(WIDTH)), atol=1e-4)
            for worker, policy in enumerate(policies)
        )


def _on_ray(envs, **options):
    from torchrl.collectors.distributed import RayCollector  # imports Ray

    places = [{"resources": {resource: 0.01}} for resource in (f"node:{HEAD}", "other")]
    return RayCollector(envs, remote_configs=places, sync=True, **options)


shared_jobs = {}


def shared_job(name):
    if name not in shared_jobs:
        shared_jobs[name] = Job("sync", staged=True) if name == "staged" else Job(name)
    return shared_jobs[name]


def use_fork_server():
    """Its workers get their arguments by pickle, as under "spawn", but import nothing again."""
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload([__name__])


def exit_code_of(function):
    """Runs the function in a process that has no threads, and so can fork safely."""
    process = multiprocessing.Process(target=CloudpickleWrapper(function))
    process.start()
    process.join()
    return process.exitcode
