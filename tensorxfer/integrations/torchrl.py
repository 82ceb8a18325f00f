"""A `WeightSyncScheme` for TorchRL's multi-process and Ray collectors.

The collector's process publishes each version, and tells the workers that are to get it. A thread
in each worker writes the version to the policy between two of the policy's calls, and replies.

A worker on another host gets it through a `Subscriber`, which relays and takes deltas. One on the
collector's host fetches the caller's tensors themselves: a snapshot and a staging copy would more
than double the bytes that it copies.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import multiprocessing.connection
import os
import threading
from collections.abc import Mapping
from typing import Any

import tensorxfer as tx

try:
    import torch
    from tensordict import TensorDict, TensorDictBase
    from torchrl.collectors import MultiCollector
    from torchrl.weight_update.weight_sync_schemes import (
        WeightSyncScheme,
        register_weight_sync_backend,
    )
except ImportError as error:
    raise tx.BackendUnavailable(
        f'torchrl: {error}. Install tensorxfer with its "torchrl" extra.'
    ) from error

__all__ = ["TensorxferWeightSyncScheme"]

_Tensors = dict[str, torch.Tensor]
_ExtraState = dict[str, Any]  # by the name of its module
_Layout = dict[str, tuple[torch.Size, torch.dtype]]
_Failure = tuple[int, str, str]  # a worker, and the class and the text of its error

_JOIN, _UPDATE = "join", "update"  # tags; that of a reply is the version's number


class TensorxferWeightSyncScheme(WeightSyncScheme):  # type: ignore[misc]
    """Sends one model's weights to the workers of one multi-process or Ray collector.

    Args:
        staged: Whether the workers on the collector's host use a `Subscriber` too. That is slower,
            but an update that is interrupted cannot leave their models partly written.
        options: For the `Endpoint` that each process opens. `port` applies to the collector's own
            process alone. Under Ray, `host` defaults to $TENSORXFER_HOST, or else the address of
            the process's node. `timeout` also limits the wait for each worker's reply.
    """

    _sender: _Sender | None = None

    def __init__(self, *, staged: bool = False, **options: Any) -> None:
        super().__init__()
        try:
            inspect.signature(tx.Endpoint).bind(**options)
        except TypeError as error:
            raise TypeError(f"The scheme takes the options of Endpoint, and {error}.") from None
        self._staged, self._options = bool(staged), options
        self._initial: tx.Ticket | None = None

    @property
    def initialized_on_sender(self) -> bool:
        """It is False in a forked worker, or TorchRL would refuse to make that a receiver."""
        return self._sender is not None and self._sender.process == os.getpid()

    def send(self, weights: Any = None, worker_ids: Any = None) -> None:
        """Returns once the workers have applied the weights. If one fails, the others still do."""
        if not (self._sender and self.initialized_on_sender):
            raise RuntimeError("Only the process of the scheme's collector can send weights.")
        workers = self._sender.check_workers(worker_ids)
        shares = [(weights, workers)]
        if isinstance(weights, dict) and set(map(type, weights)) == {int}:  # weights by worker
            keys = self._sender.check_workers(list(weights))
            shares = [(weights[worker], [worker]) for worker in keys if worker in workers]
        failures = []
        for share, its_workers in shares:
            failures += self._sender.send(*_split(self._prepared(share)), its_workers)
        if failures:
            raise getattr(tx, failures[0][1], RuntimeError)(
                "\n".join(
                    f'Worker {worker} did not confirm the weights of "{self.model_id}". '
                    f"{kind}: {text}"
                    for worker, kind, text in failures
                )
            )

    def receive(self, timeout: float | None = None) -> None:
        """Does nothing, because a worker's thread applies each version as it is sent."""

    def create_transport(self, **_: Any) -> Any:
        raise NotImplementedError("This scheme has no TransportBackend. Call its send().")

    def shutdown(self) -> None:
        """Closes the collector's endpoint, as its end does. The workers then close theirs."""
        if self._sender and self.initialized_on_sender:
            self._sender.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_sender": None}

    def _init_on_sender_impl(
        self, model_id: str = "policy", context: Any = None, **given: Any
    ) -> None:
        if self._sender:
            raise RuntimeError("A scheme serves one model of one collector. Make a new one.")
        self._uses_ray = context is not None and "remote_collectors" in given
        if not (self._uses_ray or isinstance(context, MultiCollector)):
            raise TypeError(
                "This scheme serves a MultiSyncCollector, a MultiAsyncCollector or a RayCollector, "
                f"and not a {type(context).__name__}."
            )
        self.model_id, self.context = model_id, context
        self._sender = _Sender(self._open(), context.num_workers)
        self._leader = self._sender.ep.address
        # Ray's workers get the policy with its weights, and the others get it on the meta device.
        # The collector's constructor waits for its workers, so these weights need no snapshot.
        if not self._uses_ray and (model := _module_of(self)) is not None:
            weights = self.strategy.extract_weights(model).data
            self._initial = self._sender.ep.publish(weights)
            devices = {tensor.device for tensor in _split(weights)[0].values()}
            default = devices.pop() if len(devices) == 1 else None
            self._devices = [device or default for device in context.policy_device]

    def _setup_connection_and_weights_on_sender_impl(self, **_: Any) -> None:
        if self._sender and not self._uses_ray:
            self._sender.close_after(self.context.procs)

    def _init_on_receiver_impl(
        self, model_id: str, context: Any = None, model: Any = None, worker_idx: Any = None
    ) -> None:
        if not hasattr(self, "_leader"):
            raise RuntimeError("Give this scheme to a collector as one of its weight_sync_schemes.")
        self._initialized_on_sender = False  # a fork inherits True
        self.model_id, self.context, self.model = model_id, context, model
        self.worker_idx = worker_idx

    def _setup_connection_and_weights_on_receiver_impl(self, **_: Any) -> None:
        ep = self._open(port=0)
        if self._initial:
            weights = ep.fetch(self._initial, device=self._devices[self.worker_idx])
            is_meta = any(tensor.is_meta for tensor in _tensors_of(self.model).values())
            self.strategy.apply_weights(self.model, weights, inplace=not is_meta)
        _Receiver(ep, self._leader, self, self._staged).start()

    def _open(self, **overrides: Any) -> tx.Endpoint:
        options = self._options | overrides
        if self._uses_ray:
            from tensorxfer.integrations._ray_settings import with_node_host  # imports Ray

            options = with_node_host(options)
        return tx.Endpoint(**options)

    def _prepared(self, weights: Any) -> Any:
        if weights is None and (weights := _module_of(self)) is None:
            raise ValueError(
                f'The collector has no module "{self.model_id}" in this process. Pass the weights '
                "to update_policy_weights_()."
            )
        return self.prepare_weights(weights, self.model_id, self.strategy, self.context)


class _Sender:
    """The side of the collector's own process."""

    def __init__(self, ep: tx.Endpoint, count: int) -> None:
        self.ep, self.process = ep, os.getpid()
        self._publisher: tx.Publisher | None = None
        self._versions = itertools.count()
        self._workers = range(count)
        self._addresses: dict[int, str] = {}
        self._staged: dict[int, bool] = {}
        self._lock = threading.Lock()
        self._closed = False

    def check_workers(self, given: Any) -> list[int]:
        if given is None:
            return list(self._workers)
        workers = list(given) if isinstance(given, list | tuple | set | range) else [given]
        if any(worker not in self._workers for worker in workers):
            raise ValueError(f"Workers are numbered from 0 to {self._workers[-1]}, not {given!r}.")
        return list(dict.fromkeys(map(int, workers)))

    def send(self, tensors: _Tensors, extra: _ExtraState, workers: list[int]) -> list[_Failure]:
        with self._lock:
            if self._closed:
                raise tx.Closed("The collector is shut down, or all of its workers have ended.")
            while len(self._addresses) < len(self._workers):
                (worker, is_staged), address, _ = self.ep.recv_from(tag=_JOIN)
                self._staged[worker], self._addresses[worker] = is_staged, address
            version = next(self._versions)
            if tensors and any(self._staged[worker] for worker in workers):
                self._publisher = self._publisher or tx.Publisher(self.ep)
                self._publisher.publish(tensors, version)
            layout = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
            ticket = self.ep.publish(tensors)
            try:
                for worker in workers:
                    update = version, ticket, layout, extra
                    self.ep.isend(update, self._addresses[worker], tag=_UPDATE)
                replies = {worker: self._reply(worker, version) for worker in workers}
            finally:
                self.ep.release(ticket)  # a late worker must not read what training is changing
            return [(worker, reply[0], reply[1]) for worker, reply in replies.items() if reply]

    def _reply(self, worker: int, version: int) -> Any:
        try:
            return self.ep.recv(self._addresses[worker], tag=version)
        except tx.TransferError as error:
            return type(error).__name__, str(error)

    def close_after(self, processes: list[Any]) -> None:
        """A multi-process collector does not shut its schemes down, so a thread waits for that."""

        def wait_and_close() -> None:
            for process in processes:
                multiprocessing.connection.wait([process.sentinel])
            self.close()

        threading.Thread(target=wait_and_close, name="tx-torchrl", daemon=True).start()

    def close(self) -> None:
        with self._lock, contextlib.suppress(tx.TransferError):
            self._closed = True
            if self._publisher:
                self._publisher.close()
            self.ep.close(timeout=0)


class _Receiver:
    """The side of a worker. Its thread ends when the collector's endpoint closes."""

    def __init__(self, ep: tx.Endpoint, leader: str, scheme: Any, staged: bool) -> None:
        self._ep, self._leader, self._scheme = ep, leader, scheme
        ep.connect(leader)
        self._staged = staged or any(peer["link"] != "shm" for peer in ep.stats()["peers"].values())
        self._subscriber: tx.Subscriber | None = None
        self._bound_to: tuple[_Layout, torch.nn.Module | None] | None = None

    def start(self) -> None:
        self._ep.send((self._scheme.worker_idx, self._staged), self._leader, tag=_JOIN)
        threading.Thread(target=self._serve, name="tx-torchrl", daemon=True).start()

    def _serve(self) -> None:
        with contextlib.suppress(tx.PeerLost, tx.Closed), self._ep as ep:
            while True:
                update = ep.recv(self._leader, tag=_UPDATE, device="cpu", timeout=None)
                reply = None
                try:
                    self._update(*update)
                except Exception as error:
                    reply = type(error).__name__, str(error)
                ep.send(reply, self._leader, tag=update[0], timeout=None)
        self._unbind()

    def _update(self, version: int, ticket: tx.Ticket, layout: _Layout, extra: _ExtraState) -> None:
        model, collector = _module_of(self._scheme), self._scheme.context
        if self._bound_to != (layout, model):
            self._bind(layout, model)
        if self._subscriber and self._subscriber.prefetch(version) != version:
            raise tx.TransferTimeout("The collector has gone on to a later version.")
        with collector._weight_update_lock:  # the collector holds it during each call of its policy
            self._synchronize()
            if self._subscriber:
                self._subscriber.apply()
            else:
                self._ep.fetch(ticket, into=self._into)
            for name, state in extra.items():
                self._scheme.model.get_submodule(name).set_extra_state(state)
            # This copies only the tensors that are not the model's own. It also counts the policy's
            # versions, clears its caches, and updates any workers that this collector has.
            collector.update_policy_weights_(self._weights, model_id=self._scheme.model_id)
            self._synchronize()

    def _bind(self, layout: _Layout, model: torch.nn.Module | None) -> None:
        """Weights arrive in the model's own tensors, unless it has another dtype or is not here."""
        self._unbind()
        if model is None:
            into = {name: torch.empty(size, dtype=dtype) for name, (size, dtype) in layout.items()}
        else:
            own = _tensors_of(model)
            if unknown := [name for name in layout if name not in own]:
                raise tx.Mismatch(f'The model has no tensor "{unknown[0]}". Nothing was written.')
            into = {name: own[name].detach().to(dtype) for name, (_, dtype) in layout.items()}
        if self._staged and into:
            self._subscriber = tx.Subscriber(self._ep, self._leader, into)
        self._into, self._weights = into, TensorDict(into).unflatten_keys(".")
        self._gpus = {tensor.device for tensor in into.values() if tensor.is_cuda}
        self._bound_to = layout, model

    def _unbind(self) -> None:
        if self._subscriber:
            self._subscriber.close()
        self._subscriber = self._bound_to = None

    def _synchronize(self) -> None:
        """The policy's kernels may be on another stream than this thread's copies."""
        for device in self._gpus:
            torch.cuda.synchronize(device)


def _module_of(scheme: Any) -> torch.nn.Module | None:
    """This process's copy of the model. A collector may leave that to its workers."""
    model = getattr(scheme, "model", None)
    return model if isinstance(model, torch.nn.Module) else None


def _tensors_of(model: torch.nn.Module) -> _Tensors:
    return _split(TensorDict.from_module(model))[0]


def _split(weights: Any) -> tuple[_Tensors, _ExtraState]:
    """The tensors by their dotted names, and the extra state of modules."""
    tensors: _Tensors = {}
    extra: _ExtraState = {}

    def add(name: str, value: Any) -> None:
        module, _, last = name.rpartition(".")
        if last == "_extra_state":  # as state_dict() names it
            extra[module] = value
        elif last == "__extra_state__":  # as TorchRL extracts it
            extra[module] = value.flatten_keys(".").to_dict()
        elif name and isinstance(value, torch.Tensor):
            tensors[name] = value
        elif isinstance(value, Mapping | TensorDictBase):
            for key, child in value.items():
                add(f"{name}.{key}" if name else str(key), child)
        else:
            raise TypeError(
                "The weights must be a module, or a TensorDict or a dict of tensors, but "
                f"{repr(name) if name else 'the argument'} is a {type(value).__name__}."
            )

    add("", weights)
    return tensors, extra


register_weight_sync_backend("tensorxfer")(TensorxferWeightSyncScheme)
