"""Finds backends by name and starts their transports, which the core then drives."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tensorxfer import _core
from tensorxfer._system import limits, rdma, settings
from tensorxfer.backends.interface import Backend
from tensorxfer.errors import BackendUnavailable

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BUILT_IN = ("ucx", "nixl")  # in the order of preference under "auto"
GPU_ROUTES = ("cuda_ipc", "nccl")  # only from one GPU to another


def exists(name: str) -> bool:
    return name in BUILT_IN or name in _installed()


def names() -> list[str]:
    return [*BUILT_IN, *sorted(_installed().keys() - BUILT_IN)]


def start_transport(name: str, host: str, rdma_only: bool, device: int) -> _core.Transport:
    """The core calls this on its backend thread. It sets `rdma_only` only for built-in names."""
    try:
        if name in GPU_ROUTES:
            started: _core.Transport = _module_of(name).start(device)
            return started
        _core.set_cache_limit(_cache_limit())
        before = rdma.opened()
        if name in BUILT_IN:
            transport, why_not_rdma = start_built_in(name, host, rdma_only)
        else:
            backend = start_third_party(name, host)
            reaches_gpus = type(backend).register_cuda is not Backend.register_cuda
            transport, why_not_rdma = _core.adapt_backend(backend, reaches_gpus), ""
        devices = sorted(rdma.opened() - before)
        if rdma_only and not devices:
            transport.close()
            raise BackendUnavailable(why_not_rdma)
        transport.describe(", ".join(devices), len(devices), "" if devices else why_not_rdma)
        return transport
    except Exception as error:
        raise BackendUnavailable(limits.reason(error)) from None


def why_not_loadable(name: str) -> str:
    """Loads a built-in route's library, starting no thread and no CUDA. "" means success."""
    try:
        _module_of(name).load()
    except Exception as error:
        return limits.reason(error)
    return ""


def start_third_party(name: str, host: str) -> Backend:
    entry = _installed()[name]
    backend = entry.load()(host)
    if not isinstance(backend, Backend):
        raise TypeError(f"its entry point, {entry.value}, is no tensorxfer.Backend")
    return backend


def start_built_in(name: str, host: str, rdma_only: bool) -> tuple[_core.Transport, str]:
    """Also returns why it can use no RDMA device, in case it has opened none."""
    started: tuple[_core.Transport, str] = _module_of(name).start(host, rdma_only)
    return started


def _module_of(name: str) -> Any:
    return importlib.import_module(f"tensorxfer._system.{name}")


def _cache_limit() -> int:
    if (chosen := settings.size_variable("CACHE_BYTES")) is not None:
        return chosen
    limit = settings.memory_limit() // 2
    if not rdma.obstacle() and (lockable := rdma.lockable()) is not None:
        limit = min(limit, (lockable - rdma.LEAST_LOCKABLE) // 2)
    return limit


def _installed() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points  # slow to import, and to search

    return {entry.name.lower(): entry for entry in entry_points(group="tensorxfer.backends")}
