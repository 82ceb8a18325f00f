"""Finds and loads NCCL, for the transport in csrc/transport/nccl."""

from __future__ import annotations

import functools
import importlib.util
import os
from pathlib import Path

from tensorxfer import _core
from tensorxfer.errors import BackendUnavailable

_SONAME = "libnccl.so.2"


@functools.cache
def load() -> _core.Nccl:
    try:
        return _core.Nccl(_choose())
    except BackendUnavailable as error:
        raise BackendUnavailable(f'{error}. Install tensorxfer with its "nccl" extra') from None


def start(device: int) -> _core.Transport:
    if os.environ.get("NCCL_COMM_BLOCKING", "0") != "0":
        raise BackendUnavailable("NCCL_COMM_BLOCKING is set, and could make it hang. Unset it")
    return load().start(device)


def _choose() -> str:
    """The copy that torch has loaded or would load, since a process holds one per soname."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    if _SONAME in Path("/proc/self/maps").read_text(errors="replace") or any(
        os.path.exists(Path(folder, _SONAME)) for folder in folders if folder
    ):
        return _SONAME
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or []:
        if (library := Path(folder, "nccl/lib", _SONAME)).exists():
            return str(library)
    return _SONAME
