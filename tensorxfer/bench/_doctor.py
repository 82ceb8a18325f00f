"""`doctor`: tries each route between two processes, and says what to do about those that fail."""

import os
import re
from pathlib import Path
from unittest import mock

from tensorxfer import system
from tensorxfer.bench._errors import BenchError, describe
from tensorxfer.bench._gpu_doctor import examine_gpus
from tensorxfer.bench._machine import Machine, read_setting
from tensorxfer.bench._trial import FAILURES, TRIAL, attempt, show

_UCX_BACKENDS = ("ucx", "nixl")
_ONLY_RDMA = "^tcp,sm,cuda_ipc"  # a value of UCX_TLS
_REMEDIES = {
    "shm": "Allow memfd_create and Unix sockets in the sandbox. Until then, auto uses tcp.",
    "tcp": "Bring loopback up (ip link set lo up), and let the firewall pass its connections.",
}
_NO_DEVICE_REMEDY = (
    "If the machine has a card, load its driver; `rdma link` should then list it. Without one, "
    "auto uses tcp between hosts."
)
_DEVICE_REMEDY = (
    "Test the device with ibv_rc_pingpong. UCX_NET_DEVICES chooses among several, and "
    "UCX_LOG_LEVEL=info shows more."
)


def doctor() -> None:
    machine = Machine.here()
    print(f"tensorxfer {machine.tensorxfer}, Python {machine.python}, {machine.platform}")
    print(f"Sending {TRIAL.name} between two processes on each route, with the bytes checked.\n")
    working = [route for route in _REMEDIES if _examine(route)]
    working += [name for name in system.backend_info()["backends"] if _examine_backend(name)]
    examine_gpus()  # last, since UCX would pin memory once there is a CUDA context
    if backend := os.environ.get("TENSORXFER_BACKEND"):
        print(f"\nTENSORXFER_BACKEND is {backend!r}: endpoints use that in place of auto.")
    if not working:
        raise BenchError("no route works here.")


def _examine(route: str) -> bool:
    try:
        result, explanation = attempt(route)
    except FAILURES as error:
        show(route, "does not work", why=describe(error), remedy=_REMEDIES[route])
        if route == "shm":
            show("shm direct copy", "does not work", why="It needs shm.")
        return False
    show(route, "works")
    if result.direct_copy:
        show("shm direct copy", "works")
    elif route == "shm":
        why = (
            f"{explanation[-1].strip()}. Large tensors still arrive, through the ring, more slowly."
        )
        show("shm direct copy", "does not work", why=why, remedy=_direct_copy_remedy())
    return True


def _examine_backend(name: str) -> bool:
    try:
        _, explanation = attempt(name)
    except FAILURES as error:
        why = describe(error).removeprefix(f"{name}: ")
        show(name, "does not work", UCX=_ucx_used_by(name), why=why)
        return False
    show(name, "works", UCX=_ucx_used_by(name))
    if name in _UCX_BACKENDS:
        _examine_rdma(name, "\n".join(explanation))
    return True


def _ucx_used_by(name: str) -> str:
    """The libucp that a backend has loaded. ucx is tried first, so any copy is then its own."""
    loaded = system.backend_info()["loaded_ucx"]
    return next((path for path in loaded if name == "ucx" or name in Path(path).parent.name), "")


def _examine_rdma(name: str, explanation: str) -> None:
    row = f"{name} over RDMA"
    if not (device := re.search(r"over RDMA on (.+)", explanation)):
        why = "".join(re.findall(r"no RDMA: (.+)", explanation))
        remedy = "" if system.backend_info()["rdma_devices"] else _NO_DEVICE_REMEDY
        show(row, "does not work", why=why, remedy=remedy)
        return
    try:
        # On one host, UCX would rather use shared memory than a device, working or not.
        with mock.patch.dict(os.environ, {"UCX_TLS": _ONLY_RDMA} | os.environ):
            attempt(name)
    except FAILURES as error:
        show(row, "does not work", device=device[1], why=describe(error), remedy=_DEVICE_REMEDY)
    else:
        show(row, "works", device=device[1])


def _direct_copy_remedy() -> str:
    """Names only the restrictions that this process is really under."""
    remedies = []
    scope = read_setting("/proc/sys/kernel/yama/ptrace_scope")
    if scope == "3":
        remedies.append("Yama's ptrace_scope is 3: set kernel.yama.ptrace_scope=0, and reboot.")
    elif scope in ("1", "2"):
        remedies.append(
            f"Yama's ptrace_scope is {scope}: run `sudo sysctl kernel.yama.ptrace_scope=0`, which "
            "lets each user's processes read one another's memory, or grant CAP_SYS_PTRACE."
        )
    if re.search(r"Seccomp:\s*2", read_setting("/proc/self/status")):
        remedies.append(
            "A seccomp filter is in force: allow process_vm_readv in its profile (with Docker, "
            "--cap-add SYS_PTRACE)."
        )
    return " ".join(remedies) or "Allow process_vm_readv in the sandbox or the security policy."
