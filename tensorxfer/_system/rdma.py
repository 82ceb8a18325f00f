"""Asks the kernel, not libibverbs, what this process can do with RDMA devices."""

from __future__ import annotations

import contextlib
import os
import resource
from collections import Counter

MiB = 2**20

# On each device an endpoint locks about 25 MiB, for UCX's queues and its bounce buffers, and more
# while it stages. If UCX cannot fill its queues, it floods the log or never starts.
LEAST_LOCKABLE = 64 * MiB
_DEVICES = "/sys/class/infiniband"
_CAP_IPC_LOCK = 14


def devices() -> list[str]:
    return _list(_DEVICES)


def ports() -> list[str]:
    """The active ports, as UCX names them: "mlx5_0:1"."""
    return [
        f"{device}:{port}"
        for device in devices()
        for port in _list(f"{_DEVICES}/{device}/ports")
        if "ACTIVE" in _read(f"{_DEVICES}/{device}/ports/{port}/state")
    ]


def drivers() -> set[str]:
    """The drivers of the devices that have an active port. Other devices reach no peer."""
    return {driver_of(device) for device in _active_devices()}


def driver_of(device: str) -> str:
    return os.path.basename(os.path.realpath(f"{_DEVICES}/{device}/device/driver"))


def obstacle() -> str:
    """Why no backend can use RDMA here; or "", if one may."""
    if not devices():
        return "there is no RDMA device"
    if not ports():
        return f"no port of {', '.join(devices())} is active; see `rdma link`, and check its cable"
    nodes = [f"/dev/infiniband/{name}" for name in _list("/dev/infiniband") if "uverbs" in name]
    if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        return "this process may not open /dev/infiniband/uverbs*; in a container, pass it through"
    if (share := lockable()) is not None and share < LEAST_LOCKABLE:
        return (
            f"RLIMIT_MEMLOCK is {resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] // 1024} KiB, and "
            f"RDMA needs {LEAST_LOCKABLE * len(_active_devices()) // MiB} MiB or more; raise it "
            "(ulimit -l unlimited, or Docker's --ulimit memlock=-1)"
        )
    return ""


def lockable() -> int | None:
    """How many bytes this process may register; None if there is no limit.

    Memory is registered with every device, and each counts it against the limit again.
    """
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    capabilities = _read("/proc/self/status").partition("CapEff:")[2].split()
    # The capability counts only in the first user namespace, which maps every id.
    exempt = int(capabilities[0], 16) >> _CAP_IPC_LOCK & 1 if capabilities else False
    exempt = exempt and _read("/proc/self/uid_map").split() in ([], ["0", "0", "4294967295"])
    unlimited = exempt or limit == resource.RLIM_INFINITY
    return None if unlimited else limit // (len(_active_devices()) or 1)


def opened() -> Counter[str]:
    """How many times this process has each device open, which shows what a library uses."""
    found: Counter[str] = Counter()
    for descriptor in _list("/proc/self/fd") if devices() else []:
        with contextlib.suppress(OSError):
            folder, node = os.path.split(os.readlink(f"/proc/self/fd/{descriptor}"))
            if folder == "/dev/infiniband" and node.startswith("uverbs"):
                found[_read(f"/sys/class/infiniband_verbs/{node}/ibdev").strip() or node] += 1
    return found


def _active_devices() -> set[str]:
    return {port.partition(":")[0] for port in ports()}


def _list(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
