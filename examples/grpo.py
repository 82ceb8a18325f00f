"""A GRPO-style loop on Ray, in which a small policy learns to write its prompt backwards.

Rollouts go from a generator through a replay buffer to a learner, and weights come back. The driver
only passes refs. Needs the "ray" extra.

python examples/grpo.py
"""

import collections

import ray
import torch
from torch import nn

from tensorxfer.integrations import ray as tx_ray

tx_ray.register()

VOCABULARY, LENGTH, WIDTH = 8, 4, 512
PROMPTS, GROUP = 32, 8  # in a rollout: prompts, and answers to each
STEPS = 60
CLIP = 0.2


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        size = LENGTH * VOCABULARY
        self.layers = nn.Sequential(nn.Linear(size, WIDTH), nn.ReLU(), nn.Linear(WIDTH, size))

    def forward(self, prompts):
        logits = self.layers(nn.functional.one_hot(prompts, VOCABULARY).flatten(-2).float())
        return torch.distributions.Categorical(logits=logits.unflatten(-1, (LENGTH, VOCABULARY)))


@ray.remote
class Generator:
    def __init__(self):
        torch.manual_seed(1)
        self.policy = Policy().requires_grad_(False)

    @ray.method(tensor_transport="tensorxfer")
    def roll_out(self, weights):
        self.policy.load_state_dict(weights)
        # An expanded view: tensorxfer takes tensors as they are.
        prompts = torch.randint(VOCABULARY, (PROMPTS, 1, LENGTH)).expand(-1, GROUP, -1)
        choices = self.policy(prompts)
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


@ray.remote
class Learner:
    def __init__(self):
        torch.manual_seed(3)
        self.policy = Policy()
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.005)

    @ray.method(tensor_transport="tensorxfer")
    def weights(self):
        # These are the live parameters, not a copy. That is safe here, because no update starts
        # until the generator has read them.
        return self.policy.state_dict()

    def update(self, batch):
        # Each answer is scored relative to the other answers to its prompt, so there is no critic.
        rewards = batch["rewards"]
        advantages = rewards - rewards.mean(1, keepdim=True)
        advantages /= rewards.std(1, keepdim=True) + 1e-6
        log_probs = self.policy(batch["prompts"]).log_prob(batch["answers"])
        ratios = (log_probs - batch["log_probs"]).exp()
        gains = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        self.optimizer.zero_grad()
        (-gains.mean()).backward()
        self.optimizer.step()


def main():
    ray.init()
    generator, buffer, learner = Generator.remote(), ReplayBuffer.remote(), Learner.remote()
    for step in range(STEPS + 1):
        rollout = generator.roll_out.remote(learner.weights.remote())
        reward = ray.get(buffer.add.remote(rollout))
        ray.get(learner.update.remote(buffer.sample.remote()))
        if step % 10 == 0:
            print(f"step {step:2}: reward {reward:.2f}")


if __name__ == "__main__":
    main()
