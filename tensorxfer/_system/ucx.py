"""Starts the transport in csrc/transport/ucx."""

from __future__ import annotations

from pathlib import Path

from tensorxfer import _core
from tensorxfer._system import libucp
from tensorxfer.errors import BackendUnavailable


def load() -> Path:
    if not hasattr(_core, "start_ucx"):
        raise BackendUnavailable(
            "tensorxfer was built without UCX's headers. Install them (the libucx-cu13 wheel, "
            "conda-forge's ucx or Debian's libucx-dev), and then tensorxfer again"
        )
    return libucp.load()


def start(host: str, rdma_only: bool) -> tuple[_core.Transport, str]:
    """Also returns why it can use no RDMA device, in case it has opened none."""
    return libucp.start(lambda: _attempt(host, rdma_only))


def _attempt(host: str, rdma_only: bool) -> tuple[_core.Transport, str]:
    library = load()
    setup = libucp.prepare(library, host, rdma_only)
    transport = _core.start_ucx(str(library), setup.settings, setup.workers, setup.read_methods)
    return transport, setup.why_not_rdma
