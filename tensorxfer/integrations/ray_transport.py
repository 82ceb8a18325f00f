"""Implements Ray's transport interface: a sender publishes tensors, and receivers fetch them.

Importing this module registers the transport. A receiver imports it by unpickling an object's
metadata, and a sender through `_ray_hooks`. Pickles name this module, so it cannot move.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from ray.exceptions import RayDirectTransportError
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

import tensorxfer as tx
from tensorxfer.integrations import _ray_hooks, _ray_inline
from tensorxfer.integrations._ray_settings import Settings, settings
from tensorxfer.system import parse_size

_REMEMBERED_ABORTS = 4096  # each has to last only while its receive waits in Ray's queue


@dataclass
class Contents(TensorTransportMetadata):
    """An object's tensors, or the ticket to them."""

    source: _ray_inline.Packed | tx.Ticket = field(default_factory=list, repr=False)


@dataclass
class Delivery(CommunicatorMetadata):
    """One transfer of an object to one receiver."""

    # An abort that comes early or late must not cancel another delivery of the same object.
    number: int = field(default_factory=time.monotonic_ns)
    settings: Settings = settings


@dataclass
class Fetch(FetchRequest):
    transfer: tx.Transfer

    def __del__(self) -> None:
        # Ray drops the other fetches of a `ray.get` when one fails.
        self.transfer.cancel()


class Transport(TensorTransportManager):
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        # A task that Ray retries publishes its object a second time.
        self._published: dict[str, list[tuple[tx.Endpoint, tx.Ticket]]] = {}
        self._receiving: dict[tuple[str, int], tx.Transfer] = {}
        self._aborted: collections.deque[object] = collections.deque(maxlen=_REMEMBERED_ABORTS)
        self._aborting = threading.Lock()

    def tensor_transport_backend(self) -> str:
        return _ray_hooks.NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True  # asking would cost every `.remote()` a round trip

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> Delivery:
        return Delivery()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Contents:
        limit = settings.options.get("inline_bytes", _ray_inline.MAX_BYTES)
        if isinstance(limit, str):
            limit = parse_size(limit)
        source: _ray_inline.Packed | tx.Ticket | None = _ray_inline.pack(rdt_object, limit)
        device = "cpu"
        if source is None:
            endpoint = settings.endpoint()
            source = endpoint.publish(rdt_object)
            self._published.setdefault(obj_id, []).append((endpoint, source))
            if any(tensor.is_cuda for tensor in rdt_object):
                device = "cuda"
        # A tuple pickles several times as fast as a torch.Size, and compares equal to it.
        shapes = [((t.size(0),) if t.is_nested else tuple(t.shape), t.dtype) for t in rdt_object]
        return Contents(shapes, device, source)

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: list[Any]) -> None:
        # On the driver this runs inside a ref's destructor, so it must take no lock.
        for endpoint, ticket in self._published.pop(obj_id, ()):
            with contextlib.suppress(tx.Closed):  # closing at exit has released the ticket
                endpoint.release(ticket)

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> FetchRequest:
        source = tensor_transport_metadata.source
        if isinstance(source, tx.Ticket):
            return Fetch(obj_id, [], settings.endpoint().ifetch(source, into=target_buffers))
        tensors = _ray_inline.unpack(source, tensor_transport_metadata.tensor_meta)
        if target_buffers is not None:
            with torch.inference_mode():  # the one mode in which every tensor may be written
                for target, tensor in zip(target_buffers, tensors, strict=True):
                    target.copy_(tensor)
        return FetchRequest(obj_id, target_buffers or tensors)

    def wait_fetch_complete(self, fetch_request: FetchRequest, timeout: float = -1) -> list[Any]:
        if not isinstance(fetch_request, Fetch):
            return fetch_request.tensors
        transfer = fetch_request.transfer
        try:
            return list(transfer.wait(... if timeout < 0 else timeout))
        except tx.TransferError as error:
            message = f"ObjectRef({fetch_request.obj_id}) did not come from its sender. {error}"
            raise _error(type(error), message) from None
        finally:
            if not transfer.done():  # Ray never waits twice, and the buffers go back to the caller
                transfer.cancel()
                with contextlib.suppress(tx.TransferError):
                    transfer.wait(1)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        request = self.fetch_multiple_tensors(
            obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
        )
        if not isinstance(request, Fetch):
            return request.tensors
        key = obj_id, communicator_metadata.number
        with self._aborting:
            self._receiving[key] = request.transfer
            if key in self._aborted:
                request.transfer.cancel()
        try:
            return self.wait_fetch_complete(request)
        finally:
            del self._receiving[key]

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        key = obj_id, communicator_metadata.number
        with self._aborting:
            self._aborted.append(key)
            if transfer := self._receiving.get(key):
                transfer.cancel()

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: Any, communicator_metadata: Any
    ) -> None:
        raise NotImplementedError("tensorxfer is one-sided: the receiver fetches.")


def _error(cls: type[tx.TransferError], message: str) -> Exception:
    """A `cls` that is also the RayDirectTransportError which code written for NIXL catches."""
    members = {"__module__": cls.__module__, "__reduce__": lambda _: (_error, (cls, message))}
    both: type[Exception] = type(cls.__name__, (cls, RayDirectTransportError), members)
    return both(message)


_ray_hooks.enable(__name__)
register_tensor_transport(_ray_hooks.NAME, ["cpu", "cuda"], Transport, torch.Tensor)
