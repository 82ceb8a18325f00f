"""The libraries that are compared, a module each, and the settings that they run in.

Each module has a class `Adapter(side, tcp)`, which connects the two sides. Its methods prepare
whatever can be reused between rounds, and return a function that runs one round:

    sender(workload, tensors, reply)    sends `tensors`, then receives into `reply`
    receiver(workload, into, reply)     receives, then sends `reply`. Where `into` is None,
                                        it makes new tensors and returns them.
"""

import importlib
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from benchmarks.pair import Pair, Side
from tests.support.sandbox import forbid_direct_copy

LIBRARIES = {
    "tensorxfer": "tensorxfer",
    "mpi": "mpi4py",
    "mpi_packed": "mpi4py, packed",
    "nixl": "NIXL",
    "ucxx": "UCXX",
    "gloo": "gloo",
    "zmq": "pyzmq",
}
SETTINGS = {
    "same_host": "Same host",
    "tcp": "TCP over loopback",
    "no_direct": "Direct copy forbidden to tensorxfer alone",
    "via_ucx": 'Same host, `backend="ucx"` against UCXX and NIXL',
    "via_nixl": 'Same host, `backend="nixl"` against NIXL',
}
# The settings that use a backend, and the libraries that each is compared with.
BACKEND_PEERS = {"via_ucx": ("ucxx", "nixl"), "via_nixl": ("nixl",)}
PASSES = ("pass1", "pass2")  # a machine's speed drifts, so each case runs twice, minutes apart

UCX_TUNING = {"UCX_CMA_SEG_SIZE": "2m"}  # gives the peers the value that tensorxfer's backends set
TCP_ONLY = {
    # NIXL and UCXX. UCX's default segments of 8 KiB would cost them most of their bandwidth.
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "lo",
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    # MPICH, through libfabric: the UCX in its wheel does not start on loopback alone.
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
}


@contextmanager
def connected_pair(library: str, setting: str) -> Iterator[Pair]:
    """Two new processes, connected through a library."""
    with closing(Pair(mpiexec=library.startswith("mpi"))) as pair:
        pair.run(_connect, library, setting)
        yield pair


def _connect(side: Side, library: str, setting: str) -> None:
    if library in BACKEND_PEERS["via_ucx"]:
        os.environ.update(UCX_TUNING)
    if setting == "tcp":
        os.environ.update(TCP_ONLY)
    elif setting == "no_direct":
        forbid_direct_copy()
    elif setting in BACKEND_PEERS:
        os.environ["TENSORXFER_BACKEND"] = setting.removeprefix("via_")
    side.adapter = importlib.import_module(f"{__name__}.{library}").Adapter(side, setting == "tcp")
