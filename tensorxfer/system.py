"""Reports what this machine offers to tensorxfer, and parses sizes as `Endpoint` does.

None of these functions opens an endpoint, makes a CUDA context or imports torch. Later versions may
add keys to the dicts that they return.
"""

from __future__ import annotations

from typing import Any

from tensorxfer import _core
from tensorxfer._system import libucp, nccl, rdma, settings
from tensorxfer.backends import _registry

__all__ = ["backend_info", "cuda_info", "nccl_version", "parse_size"]


def parse_size(text: str) -> int:
    """Returns the number of bytes in a size such as "80", "4k", "1.5GiB" or "2e9".

    Every unit is a power of 1024, as in nccl-tests and UCX. Raises ValueError for any other text.
    """
    return settings.parse_size(text)


def backend_info() -> dict[str, list[str]]:
    """Describes the backends for host memory, without loading or starting any.

    Returns:
        backends: Their names: "ucx" and "nixl", whether or not their libraries are installed, and
            then those that other packages have registered.
        rdma_devices: The RDMA devices that the kernel lists, usable or not, such as "mlx5_0".
        loaded_ucx: The path of each copy of libucp that this process has loaded so far.
    """
    return {
        "backends": _registry.names(),
        "rdma_devices": rdma.devices(),
        "loaded_ucx": [str(path) for path in libucp.loaded()],
    }


def cuda_info() -> dict[str, Any]:
    """Describes the NVIDIA driver and its GPUs, or raises BackendUnavailable with the reason.

    This initialises the driver, after which a forked child cannot use CUDA.

    Returns:
        version: The newest CUDA that the driver supports, such as `(13, 0)`.
        gpus: For each visible GPU, in the order of their ordinals, a dict with "name" and "uuid".
    """
    gpus = [{"name": gpu.name, "uuid": gpu.uuid} for gpu in _core.gpus()]
    version = _core.cuda_version()
    return {"version": (version // 1000, version % 1000 // 10), "gpus": gpus}


def nccl_version() -> tuple[int, int, int]:
    """Loads the NCCL that the "nccl" route uses, and returns its version, such as `(2, 28, 9)`.

    Raises BackendUnavailable if it does not load. A process can hold only one NCCL, so import torch
    first if it is to use its own.
    """
    version = nccl.load().version
    return version // 10000, version // 100 % 100, version % 100
