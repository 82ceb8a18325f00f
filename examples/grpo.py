"""A GRPO-style loop on Ray, in which a small policy learns to write its prompt backwards.

The learner's ranks train in float32 under FSDP2, and publish each version of the weights. Each
generator is a group of tensor-parallel ranks in bfloat16 that subscribe to them, and a second one
joins halfway. Rollouts go through a replay buffer, and the driver only passes their refs. Needs the
"ray" extra.

python examples/grpo.py
"""

import collections

import ray
import torch
import torch.distributed as dist
from torch import nn

import tensorxfer as tx
from tensorxfer.integrations import ray as tx_ray

tx_ray.register()

VOCABULARY, LENGTH, WIDTH = 8, 4, 512
PROMPTS, GROUP = 32, 8  # in a rollout: prompts, and answers to each
RANKS = 2  # of the learner, and of each generator
STEPS = 60
CLIP = 0.2


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(LENGTH * VOCABULARY, WIDTH)
        self.down = nn.Linear(WIDTH, LENGTH * VOCABULARY)

    def forward(self, prompts):
        inputs = nn.functional.one_hot(prompts, VOCABULARY).flatten(-2).to(self.up.weight.dtype)
        logits = self.down(self.up(inputs).relu())
        return logits.unflatten(-1, (LENGTH, VOCABULARY)).float().log_softmax(-1)


def join(store_address, group, rank):
    """Joins a process group. Gives its mesh, and an endpoint that other nodes can reach."""
    store = dist.PrefixStore(group, dist.TCPStore(*store_address))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    return dist.init_device_mesh("cpu", (RANKS,)), tx.Endpoint(host=ray.util.get_node_ip_address())


@ray.remote
class Generator:
    def __init__(self, store_address, leader, number, rank):
        from torch.distributed.tensor import parallel

        mesh, endpoint = join(store_address, f"generator {number}", rank)
        torch.manual_seed(number)  # The ranks of a generator must draw the same prompts.
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        self.policy = parallel.parallelize_module(Policy().bfloat16(), mesh, plan)
        self.subscriber = tx.Subscriber(endpoint, leader, into=self.policy.state_dict())

    @ray.method(tensor_transport="tensorxfer")
    @torch.no_grad()
    def roll_out(self, version):
        self.subscriber.update(at_least=version)
        # An expanded view: tensorxfer takes tensors as they are.
        prompts = torch.randint(VOCABULARY, (PROMPTS, 1, LENGTH)).expand(-1, GROUP, -1)
        choices = torch.distributions.Categorical(logits=self.policy(prompts))
        answers = choices.sample()
        return {
            "prompts": prompts,
            "answers": answers,
            "log_probs": choices.log_prob(answers),
            "rewards": (answers == prompts.flip(-1)).float().mean(-1, keepdim=True),
        }


@ray.remote
class ReplayBuffer:
    def __init__(self):
        torch.manual_seed(2)
        self.rollouts = collections.deque(maxlen=2)

    def add(self, rollout):
        self.rollouts.append(rollout)
        return rollout["rewards"].mean().item()

    @ray.method(tensor_transport="tensorxfer")
    def sample(self):
        groups = torch.randperm(len(self.rollouts) * PROMPTS)[:PROMPTS]
        return {
            key: torch.cat([rollout[key] for rollout in self.rollouts])[groups]
            for key in self.rollouts[0]
        }


@ray.remote(enable_tensor_transport=True)
class Learner:
    def __init__(self, store_address, rank):
        from torch.distributed.fsdp import fully_shard

        mesh, self.endpoint = join(store_address, "learner", rank)
        torch.manual_seed(3)
        self.policy = fully_shard(Policy(), mesh=mesh)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.005)
        leader = [self.endpoint.address]
        dist.broadcast_object_list(leader, src=0)
        self.publisher = tx.Publisher(
            self.endpoint, rank=rank, world_size=RANKS, leader=leader[0], dtype=torch.bfloat16
        )
        self.publisher.publish(self.policy.state_dict(), version=0)

    def address(self):
        return self.endpoint.address

    def update(self, batch, version):
        # Each answer is scored relative to the other answers to its prompt, so there is no critic.
        rewards = batch["rewards"]
        advantages = rewards - rewards.mean(1, keepdim=True)
        advantages /= rewards.std(1, keepdim=True) + 1e-6
        choices = torch.distributions.Categorical(logits=self.policy(batch["prompts"]))
        ratios = (choices.log_prob(batch["answers"]) - batch["log_probs"]).exp()
        gains = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        self.optimizer.zero_grad()
        (-gains.mean()).backward()
        self.optimizer.step()
        self.publisher.publish(self.policy.state_dict(), version=version)


def main():
    ray.init()
    host = ray.util.get_node_ip_address()
    store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    store_address = host, store.port
    learner = [Learner.remote(store_address, rank) for rank in range(RANKS)]
    leader, buffer, generators = learner[0].address.remote(), ReplayBuffer.remote(), []
    for step in range(STEPS + 1):
        if step in (0, STEPS // 2):
            arguments = store_address, leader, len(generators)
            generators.append([Generator.remote(*arguments, rank) for rank in range(RANKS)])
        # All the ranks of a generator compute the same rollout, so the buffer takes the first's.
        rollouts = [[rank.roll_out.remote(step) for rank in ranks] for ranks in generators]
        rewards = ray.get([buffer.add.remote(first) for first, *_ in rollouts])
        ray.get([rank.update.remote(buffer.sample.remote(), step + 1) for rank in learner])
        if step % 10 == 0:
            for number, reward in enumerate(rewards):
                print(f"step {step:2}, generator {number}: reward {reward:.2f}")


if __name__ == "__main__":
    main()
