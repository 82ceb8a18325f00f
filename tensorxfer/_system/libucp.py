"""Finds, loads and configures UCX, for the ucx and nixl backends."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import fcntl
import importlib.util
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tensorxfer import _core
from tensorxfer._system import rdma
from tensorxfer.errors import BackendUnavailable, TransferError

_ONLY_RDMA = "^tcp,sm,cuda_ipc"  # as a value of UCX_TLS
_SONAME = "libucp.so.0"
_THREADS = 4  # UCX's own thread, those that drive the workers, and one for slow calls
_DESCRIPTORS, _DESCRIPTORS_PER_DEVICE = 16, 8
_ADDRESS_SPACE = 2**28  # most of it is what glibc reserves for each thread's stack and heap
_EMULATION = "PROTO_EMULATION_ENABLE"
_CAN_REFUSE_EMULATION = 1, 21
_CAN_READ_OVER_EFA = 1, 20


class ReadMethod(enum.IntFlag):
    """How a transport can read, as in csrc/transport/common/ucx_workers.h."""

    NONE = 0
    DEVICE = 1
    CMA = 2
    EMULATION = 4  # only if the user has enabled it


class Setup(NamedTuple):
    settings: dict[str, str]
    """UCX's variables, without the UCX_ prefix. Those that the user has set are left out."""
    workers: int
    read_methods: ReadMethod
    """Never DEVICE: that is known only once UCX has started and has opened a device."""
    why_not_rdma: str


def load() -> Path:
    """Loads UCX, unless a copy is in the process already."""
    preflight()
    failures = []
    for candidate in loaded()[:1] or _candidates():
        try:
            with loading():
                ctypes.CDLL(str(candidate), os.RTLD_LOCAL)
            return loaded()[0]
        except OSError as error:
            if candidate != _SONAME:
                failures.append(str(error))
    raise BackendUnavailable(
        "; ".join(failures)
        or 'UCX is not installed. Install tensorxfer with its "ucx" extra or, for RDMA, '
        "conda-forge's ucx or Debian's libucx0"
    )


def loaded() -> list[Path]:
    """The copies of libucp in this process."""
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    paths = re.findall(r" (/.*/libucp(?:-\w+)?\.so[.\d]*)$", maps, re.MULTILINE)
    return list(map(Path, dict.fromkeys(paths)))


def _candidates() -> Iterator[Path | str]:
    if chosen := os.environ.get("TENSORXFER_UCX_LIBRARY"):
        yield chosen
        return
    # NIXL can use only its bundled UCX, so preferring that copy avoids loading two. But the only
    # RDMA devices that it supports are Mellanox's.
    package = nixl_package()
    bundled_with_nixl = beside(package, f"{package}.libs/libucp-*") if package else []
    if not (drivers := rdma.drivers()) or "mlx5_core" in drivers:
        yield from bundled_with_nixl
    for prefix in dict.fromkeys(filter(None, [os.environ.get("CONDA_PREFIX"), sys.prefix])):
        yield from Path(prefix, "lib").glob(_SONAME)
    yield _SONAME
    yield from bundled_with_nixl
    yield from _inside("libucx", f"lib/{_SONAME}")  # last, since it has no InfiniBand module


def nixl_package() -> str | None:
    """The build of NIXL that `import nixl` would choose, found without importing torch."""
    builds = ["nixl_cu13", "nixl_cu12", "nixl_rocm"]
    for version in _inside("torch", "version.py"):
        if cuda := re.search(r"^cuda\b.*= ['\"](\d+)", version.read_text(), re.MULTILINE):
            builds.insert(0, f"nixl_cu{cuda[1]}")
    builds.sort(key=lambda build: build not in sys.modules)
    return next(filter(importlib.util.find_spec, builds), None)


def beside(package: str, pattern: str) -> list[Path]:
    """The files that match, in the folder that holds a package."""
    return _inside(package, f"../{pattern}")


def _inside(package: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    return [path.resolve() for folder in folders for path in Path(folder).glob(pattern)]


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Keeps a UCX that is loaded in this block from changing process-wide state."""
    unwanted = []
    if "efa" not in rdma.drivers():
        unwanted.append("efa")  # beside the system's verbs providers, it crashes at exit
    with contextlib.suppress(OSError):
        if Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip() == "1":
            unwanted.append("cma")  # it would let every process of this user trace this one
    variables = {
        "UCX_DEBUG_SIGNO": "0",  # or UCX would handle SIGHUP
        "UCX_HANDLE_ERRORS": "none",  # or it would replace faulthandler's SIGSEGV handler
        "UCX_MODULES": f"^{','.join(unwanted)}" if unwanted else "all",
        "NIXL_LOG_LEVEL": "FATAL",
    }
    if loaded():  # a second copy would take the munmap hooks that the first one's cache needs
        variables["UCX_MEM_EVENTS"] = "n"
    with environment(variables):
        yield


@contextlib.contextmanager
def environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for a while, for options that have no API. The user's values are kept."""
    temporary = _core.TemporaryEnvironment(defaults)
    try:
        yield
    finally:
        temporary.restore()


def prepare(library: Path, host: str, rdma_only: bool) -> Setup:
    """Checks that a UCX context can be started, and returns its configuration."""
    _core.hook_ucx_log(str(library), "UCX_LOG_LEVEL" in os.environ)
    obstacle = rdma_obstacle(library)
    if rdma_only and obstacle:
        raise BackendUnavailable(obstacle)
    settings = {
        # The core caches registrations. UCX's cache would keep memory locked, and it relies on
        # munmap hooks.
        "RCACHE_ENABLE": "n",
        "IB_REG_METHODS": "direct",  # the same, in older versions
        # With mm, a worker spins while a message waits for a peer's queue, and NIXL's worker then
        # cannot be stopped. UCX's cuda_ipc never unmaps memory that a peer has freed.
        "TLS": "^mm,cuda_ipc",
        "MM_ERROR_HANDLING": "y",
        "RNDV_THRESH": "inf",  # or, with error handling, reads on one host are emulated by copies
        "CMA_SEG_SIZE": "2m",
        # If a peer closes during a blocking connect, UCX frees the TCP endpoint while it is still
        # in use, and aborts. A non-blocking one reports the failure to the error handler.
        "TCP_CONN_NB": "y",
        "TCP_TX_SEG_SIZE": "256k",
        "TCP_RX_SEG_SIZE": "256k",
    }
    devices = []
    if not obstacle:
        devices += rdma.ports()
        settings |= _rdma_settings()
    if rdma_only:
        settings["TLS"] = _ONLY_RDMA
    elif interface := _core.interface_of(host):
        devices += dict.fromkeys([interface, "lo"])  # a peer on this host may have no other
    else:
        devices += [name for _, name in socket.if_nameindex()]
    # Without an RDMA device the CPU copies the bytes, so two workers share each batch.
    workers = 2 if obstacle and len(os.sched_getaffinity(0)) > 1 else 1
    preflight(len(devices) * workers)
    settings["NET_DEVICES"] = ",".join(devices)
    settings = {name: value for name, value in settings.items() if f"UCX_{name}" not in os.environ}
    # Older versions know these only without their prefix. Each ignores the other spelling.
    for name in [name for name in settings if name.startswith(("IB_REG_", "TCP_"))]:
        settings[name.partition("_")[2]] = settings[name]
    read_methods = _rule_out_emulation(library, not obstacle, settings)
    return Setup(settings, workers if read_methods & ReadMethod.CMA else 1, read_methods, obstacle)


def _rdma_settings() -> dict[str, str]:
    settings = {
        "ZCOPY_THRESH": "16k",  # or UCX would copy on a slow device, to avoid a registration
        # Reads need no buffers, and by default these lock 65 MiB for messages.
        "IB_RX_QUEUE_LEN": "512",
        "IB_RX_BUFS_GROW": "256",
        "IB_TX_BUFS_GROW": "256",
        # As NIXL sets them. By default UCX reads over one device, whatever the topology.
        "MAX_RMA_RAILS": "2",
        "IB_PCI_RELAXED_ORDERING": "try",
        "MAX_HCA_PER_GPU": "auto",
    }
    if "efa" in rdma.drivers():
        # Such a host has more devices than UCX's defaults can open, or name in an address.
        settings |= {"MAX_COMPONENT_MDS": "32", "ADDRESS_VERSION": "v2"}
    if rdma.drivers().isdisjoint({"mlx5_core", "efa"}):
        # Older versions misread other vendors' RoCE packets as meant for another address, and drop
        # them all, so that no connection is ever made.
        settings["UD_ETH_DGID_CHECK"] = "n"
        # At the default, 7, Soft-RoCE retries a dead peer for ever.
        settings["RC_RETRY_COUNT"] = "6"
    return settings


def start(attempt: Callable[[], tuple[_core.Transport, str]]) -> tuple[_core.Transport, str]:
    """Starts a transport that runs on UCX. Also returns why it may have opened no RDMA device.

    When an accept fails, as for lack of descriptors, UCX closes the listening socket but keeps its
    handler, and any later start that gets the same descriptor number fails. So this opens /dev/null
    at that number, leaves it open, and tries again.
    """
    _core.check_ucx_not_inherited()
    occupied = set()
    while True:
        try:
            transport, why_not_rdma = attempt()
            return transport, why_not_rdma or rdma.obstacle() or _none_was_opened()
        except TransferError as error:
            stale = re.search(r"uses id (\d+), new async handler", str(error))
            if not stale or (number := int(stale[1])) in occupied:
                raise
        occupied.add(number)
        if (filler := os.open(os.devnull, os.O_RDONLY)) != number:
            fcntl.fcntl(filler, fcntl.F_DUPFD_CLOEXEC, number)  # dup2 could close one in use
            os.close(filler)


def _none_was_opened() -> str:
    return (
        f"it opened none of {', '.join(rdma.devices())}; its libibverbs may have no provider for "
        "them, or UCX_TLS or UCX_NET_DEVICES rule them out"
    )


def _rule_out_emulation(library: Path, has_rdma: bool, settings: dict[str, str]) -> ReadMethod:
    """Adds settings that make a read fail if UCX would have to emulate it with messages."""
    if os.environ.get(f"UCX_{_EMULATION}", "").lower() in ("y", "yes", "on", "1"):
        return ReadMethod.EMULATION
    if _version(library) < _CAN_REFUSE_EMULATION:
        return ReadMethod.NONE
    has_cma = _has_cma(library)
    if has_cma or has_rdma:  # with neither, nothing is read
        settings[_EMULATION] = "n"
    return ReadMethod.CMA if has_cma else ReadMethod.NONE


def _version(library: Path) -> tuple[int, ...]:
    version = [ctypes.c_uint() for _ in range(3)]
    ctypes.CDLL(str(library)).ucp_get_version(*map(ctypes.byref, version))
    return tuple(part.value for part in version)


def _has_cma(library: Path) -> bool:
    """A trial read would tell too, but on failure UCX logs an error and NIXL disconnects."""
    with contextlib.suppress(OSError):
        if Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip() != "0":
            return False
    return (
        any(library.parent.glob("ucx/libuct_cma.so*"))
        and _allows("UCX_MODULES", {"cma"})
        and _allows("UCX_TLS", {"cma", "sm", "shm"})
        and os.environ.get("UCX_RNDV_THRESH", "inf") == "inf"  # importing UCXX sets it
    )


def _allows(variable: str, names: set[str]) -> bool:
    """Whether a UCX list ("all", allowed names, or "^" and excluded ones) allows these names."""
    listed = os.environ.get(variable, "all")
    return listed == "all" or listed.startswith("^") == names.isdisjoint(
        listed.removeprefix("^").split(",")
    )


def rdma_obstacle(library: Path) -> str:
    """Why this copy of UCX cannot use RDMA here, or "" if it may."""
    if obstacle := rdma.obstacle():
        return obstacle
    if not any(library.parent.glob("ucx/libuct_ib.so*")):
        return (
            f"there is no InfiniBand module in this UCX ({library}); install conda-forge's ucx or "
            "Debian's libucx0, or set TENSORXFER_UCX_LIBRARY"
        )
    # Opening a device would be surer, but libibverbs warns about each provider that it lacks.
    if _bundles_libibverbs(library) and "mlx5_core" not in rdma.drivers():
        return (
            f"NIXL's libibverbs has no provider for {', '.join(rdma.devices())}; use the ucx "
            "backend, with conda-forge's ucx or Debian's libucx0"
        )
    if rdma.drivers() == {"efa"} and _version(library) < _CAN_READ_OVER_EFA:
        return f"this UCX ({library}) cannot read over EFA; install UCX 1.20 or later"
    return ""


def _bundles_libibverbs(library: Path) -> bool:
    """NIXL's wheel does, unless a file of the same name on LD_LIBRARY_PATH takes its place."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    return any(
        not any(os.path.exists(Path(folder, bundled.name)) for folder in folders)
        for bundled in library.parent.glob("libibverbs-*")
    )


def preflight(devices: int = 0) -> None:
    """Checks that the process has the resources to load or start UCX.

    UCX aborts the process if it runs out of threads, descriptors or memory as it starts, and never
    tries again to load a module that has once failed to load.
    """
    descriptors = _DESCRIPTORS + _DESCRIPTORS_PER_DEVICE * devices
    _core.preflight("start UCX", _THREADS, descriptors, _ADDRESS_SPACE)
