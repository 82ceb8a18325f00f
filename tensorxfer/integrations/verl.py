"""Importing this module registers the checkpoint engine "tensorxfer" with verl."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import Any

import tensorxfer as tx

try:
    import ray
    import torch
    from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
    from verl.workers.rollout.utils import ensure_async_iterator
except ImportError as error:
    raise tx.BackendUnavailable(
        f'verl: {error}. Install tensorxfer with its "verl" extra.'
    ) from error

from tensorxfer.integrations._bucket_chain import Chain, Weight, close_now
from tensorxfer.integrations._ray_settings import with_node_host

__all__: list[str] = []

# A rank may wait for a trainer that is loading its model, or for a server that is loading weights.
_DEFAULTS = {"timeout": 600.0, "recv_budget": 0}

_Arguments = dict[str, list[str | None]]


class TensorxferCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """The first trainer rank sends the weights along a chain of the rollout ranks.

    Args:
        bucket_size: Each rank holds two buckets of at most this many bytes.
        is_master: verl sets it on the first trainer rank, which `build_topology` can tell itself.
        options: For the rank's `Endpoint`. They are verl's `engine_kwargs`.
    """

    def __init__(self, bucket_size: int, is_master: bool = False, **options: Any) -> None:
        self._bucket_size = bucket_size
        self._options = with_node_host(_DEFAULTS | options)
        self._endpoint = tx.Endpoint(**self._options)
        self._chain: Chain | None = None
        self._device = torch.device("cpu")
        if torch.cuda.is_available():  # verl has chosen the device on this thread
            self._device = torch.device("cuda", torch.cuda.current_device())

    def prepare(self) -> dict[str, str]:
        """After a sync that failed, a new endpoint keeps its messages out of the next one."""
        if self._chain and not self._chain.is_clean:
            close_now(self._endpoint)
            self._endpoint = tx.Endpoint(**self._options)
        self._chain = None
        node = ray.get_runtime_context().get_node_id() if ray.is_initialized() else ""
        return {"address": str(self._endpoint.address), "node": node}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, str]]
    ) -> tuple[_Arguments, _Arguments]:
        """Makes the ranks of a node neighbours, so that the weights enter each node once."""
        trainers, rollouts = metadata[:actor_wg_world_size], metadata[actor_wg_world_size:]
        by_node: dict[str, list[str]] = {}
        for rank in trainers[0], *rollouts:
            by_node.setdefault(rank["node"], []).append(rank["address"])
        successors = dict(itertools.pairwise(itertools.chain(*by_node.values())))
        predecessors = {after: before for before, after in successors.items()}

        def arguments(ranks: list[dict[str, str]]) -> _Arguments:
            return {
                "predecessor": [predecessors.get(rank["address"]) for rank in ranks],
                "successor": [successors.get(rank["address"]) for rank in ranks],
            }

        return arguments(trainers), arguments(rollouts)

    def init_process_group(self, predecessor: str | None, successor: str | None) -> None:
        self._chain = Chain(self._endpoint, predecessor, successor, self._bucket_size, self._device)

    def finalize(self) -> None:
        """The buckets were freed as the sync ended, and the connections serve the next one."""

    async def send_weights(
        self, weights: Iterable[Weight] | AsyncIterable[Weight], global_steps: int | None = None
    ) -> None:
        await self._current_chain().send(ensure_async_iterator(weights))

    def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[Weight]:
        return self._current_chain().receive()

    def _current_chain(self) -> Chain:
        if self._chain is None:
            raise RuntimeError("The checkpoint engine needs init_process_group() after prepare().")
        return self._chain


CheckpointEngineRegistry.register("tensorxfer")(TensorxferCheckpointEngine)
