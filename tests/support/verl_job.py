"""A verl job with no GPU, for the driver of a Ray cluster in verl's environment.

The configuration, the manager and both kinds of worker are verl's own. Two of its parts need a GPU,
and are replaced: the training engine by FSDP2 over gloo, and the inference server by a state dict.
"""

import asyncio
import hashlib
import itertools
from types import SimpleNamespace

import hydra
import ray
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineWorker
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout import RolloutReplica

WITHOUT_A_GPU = [
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1",
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
    "+actor_rollout_ref.model.load_tokenizer=False",
    "+actor_rollout_ref.model.override_config.attn_implementation=eager",
]


class TrainingWorker:
    """Yields the weights as verl's FSDP engine does, so every rank takes part in each gather."""

    def __init__(self, config):
        initialize_global_process_group_ray(backend="gloo")
        with torch.device("meta"):
            self.model = transformers.LlamaForCausalLM(config.model_config.hf_config)
        fully_shard(self.model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
        self.model.to_empty(device="cpu")
        self.engine = SimpleNamespace(get_per_tensor_param=lambda: (self.weights(), None))

    def weights(self):
        for name, shard in self.model.state_dict().items():
            yield name, (shard.bfloat16() if shard.ndim > 1 else shard).full_tensor()

    def step(self):
        for shard in self.model.state_dict().values():
            shard.to_local().normal_()

    def reset(self): ...

    def set_loss_fn(self, _): ...

    def get_dispatch_collect(self):
        return {"dispatch_dp_rank": {"actor": 0}, "collect_dp_rank": {"actor": True}}


class Trainer(ActorRolloutRefWorker):
    actor_worker_cls = TrainingWorker


class Server:
    """Copies each tensor into a model of its own, as verl's adapters do."""

    def __init__(self):
        self.weights = {}
        self.on_tensor = lambda: None
        self.outcome = None
        """How the last sync ended: "done", or the name of an exception. None during a sync."""

    async def update_weights(self, weights, **_):
        self.outcome = None
        try:
            async for name, tensor in weights:
                self.on_tensor()
                if name not in self.weights:
                    self.weights[name] = torch.empty_like(tensor)
                self.weights[name].copy_(tensor)
        except Exception as error:
            self.outcome = type(error).__name__
            raise
        self.outcome = "done"


class Replica(RolloutReplica):
    def get_ray_class_with_init_args(self):
        worker = ray.remote(CheckpointEngineWorker)
        return RayClassWithInitArgs(worker, self.config, self.model_config, Server())

    def rollout_worker_use_gpu(self):
        return False

    async def launch_servers(self): ...


class Job:
    """Two trainer ranks, with a Llama of these sizes. `overrides` are verl's command line."""

    def __init__(self, folder, overrides, **sizes):
        model = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes)
        model.save_pretrained(folder)
        overrides = [*WITHOUT_A_GPU, f"actor_rollout_ref.model.path={folder}", *overrides]
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            self._config = hydra.compose("ppo_trainer", overrides).actor_rollout_ref
        trainer = RayClassWithInitArgs(ray.remote(Trainer), self._config, role="actor")
        self.trainers = RayWorkerGroup(_pool(2), trainer, use_gpu=False)
        engine = omega_conf_to_dataclass(self._config.rollout.checkpoint_engine)
        self.manager = CheckpointEngineManager(engine, self.trainers, [])
        self._numbers = itertools.count()

    def start_replica(self):
        """Gives a replica of one rank, which the manager does not know of yet."""
        replica = Replica(next(self._numbers), self._config.rollout, self._config.model)
        asyncio.run(replica.init_colocated(_pool(1)))
        return replica

    def train(self):
        """Changes every weight."""
        call(self.trainers, lambda worker: worker.actor.step())

    def up_to_date(self, replicas):
        """Whether each replica has the trainer's weights, bit for bit."""
        wanted, _ = call(self.trainers, lambda worker: _digest(worker.actor.weights()))
        have = [call(r, lambda w: _digest(w.server_adapter.weights.items())) for r in replicas]
        return [one == [wanted] for one in have]


def call(group, function):
    """Calls the function with each worker of a worker group or a replica, in its actor."""
    return ray.get([worker.__ray_call__.remote(function) for worker in group.workers])


def _digest(weights):
    return {
        name: (one.dtype, one.shape, hashlib.sha256(one.view(torch.uint8).numpy()).digest())
        for name, one in weights
    }


def _pool(size):
    return RayResourcePool([size], use_gpu=False, max_colocate_count=1)
