"""Parses device names such as "cpu" and "cuda:0", and checks that a GPU exists."""

import os
import re
import uuid

from tensorxfer import BackendUnavailable, system
from tensorxfer.bench._errors import UsageError

CPU = "cpu"
SHARED_GPU_NOTE = "NCCL joins two processes on one GPU only by its socket transport, over loopback."


def parse_device(text: str) -> str:
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", text.strip().lower())):
        raise ValueError(f"{text!r} is not cpu, cuda, or the like of cuda:1")
    return CPU if match[0] == CPU else f"cuda:{int(match[1] or 0)}"


def ordinal(device: str) -> int:
    return int(device.removeprefix("cuda:"))


def require_gpu(device: str) -> str:
    """Returns the GPU's name. This is quick: it imports no library, and makes no context."""
    try:
        gpus = system.cuda_info()["gpus"]
    except BackendUnavailable as error:
        raise UsageError(f"cannot use {device}: {error}.") from None
    if ordinal(device) >= len(gpus):
        raise UsageError(f"cannot use {device}: the last GPU is cuda:{len(gpus) - 1}.")
    return str(gpus[ordinal(device)]["name"])


def simulate_two_hosts() -> dict[str, str]:
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.

    Sets this process's variables, and returns those that must differ in its child.
    """
    os.environ.update(NCCL_HOSTID=uuid.uuid4().hex, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return {"NCCL_HOSTID": uuid.uuid4().hex}
