"""tensorxfer inside a torch.distributed job.

The ranks exchange addresses once. Each then sends the next rank a nested value whose shapes the
receiver does not know, which `torch.distributed.send` cannot do.

torchrun --nproc-per-node 2 examples/torch_distributed.py

On several hosts, set TENSORXFER_HOST=0.0.0.0, or to each host's address on the fast network.
"""

import torch
import torch.distributed as dist

import tensorxfer as tx


def main():
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    with tx.Endpoint() as ep:
        addresses = [None] * ranks
        dist.all_gather_object(addresses, ep.address)

        episodes = [torch.rand(10 * (rank + 1) + n, 4) for n in range(2)]
        ep.send({"rank": rank, "episodes": episodes}, addresses[(rank + 1) % ranks])
        got = ep.recv(addresses[rank - 1])

        lengths = [len(episode) for episode in got["episodes"]]
        print(f"rank {rank} has episodes of {lengths} steps from rank {got['rank']}\n", end="")

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
