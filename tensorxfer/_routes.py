"""Works out which routes an endpoint may use, and writes the text of `Endpoint.explain`.

Two endpoints always have a link, over shm or tcp. The link carries the inline tensors, and also the
other tensors unless one side prefers a backend. Between two GPUs, cuda_ipc and nccl come first.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

from tensorxfer import _core
from tensorxfer._system import rdma
from tensorxfer._values import gpu
from tensorxfer.backends import _registry
from tensorxfer.errors import BackendUnavailable, UnknownBackend

LINKS = ("shm", "tcp")
_AUTO = ("cuda_ipc", "shm", *_registry.BUILT_IN, "tcp")
_START_TIMEOUT = 300.0  # seconds


class Preferences(NamedTuple):
    """A parsed `backend` argument. csrc/python/module.cpp reads its fields by name."""

    names: Sequence[str]
    """The routes for host memory, in order of preference."""
    automatic: Sequence[str]
    """The backends that only "auto" has asked for. For host memory, such a backend is used only
    over RDMA, unless the peer has asked for it by name."""
    unknown: Sequence[str] = ()
    gpu: Sequence[str] = ()
    allows_staging: bool = True
    """Whether a tensor may go from one GPU to another by a route for host memory."""

    def backends(self, ahead_of: str = "") -> list[str]:
        end = self.names.index(ahead_of) if ahead_of in self.names else None
        return [name for name in self.names[:end] if name not in LINKS]

    def may_skip_named(self) -> bool:
        """Whether a backend that was asked for by name has another route to fall back on."""
        named = set(self.backends()).union(self.gpu).difference(self.automatic)
        return bool(named) and len(self.names) + len(self.gpu) > 1

    def links(self) -> list[str]:
        if self.backends() and "tcp" not in self.names:
            return list(LINKS)  # a backend needs a link, wherever the peer is
        return [name for name in self.names if name in LINKS]

    def backend_preferred_to(self) -> list[str]:
        """The links that rank below a backend which might work on this machine."""
        unusable = () if rdma.ports() else self.automatic
        return [link for link in LINKS if set(self.backends(link)).difference(unusable)]


def requested(backend: str | Sequence[str]) -> Preferences:
    """Parses a `backend` argument. A string may list several names; unknown ones are skipped."""
    given = backend.split(",") if isinstance(backend, str) else backend
    if not isinstance(given, Sequence) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"backend is a name or a list of names, not {backend!r}.")
    given = [name.strip().lower() for name in given]
    asked = dict.fromkeys(one for name in given for one in (_AUTO if name == "auto" else [name]))
    for_gpus = [name for name in asked if name in _registry.GPU_ROUTES]
    names = [
        name for name in asked if name not in for_gpus and (name in LINKS or _registry.exists(name))
    ]
    if not names and not for_gpus:
        raise UnknownBackend(
            f"{', '.join(asked) or 'backend'}: there is no such backend. "
            f"Choose from auto, {', '.join([*LINKS, *_registry.names(), *_registry.GPU_ROUTES])}."
        )
    automatic = [name for name in for_gpus + names if name not in LINKS and name not in given]
    unknown = [name for name in asked if name not in names + for_gpus]
    return Preferences(names or LINKS, automatic, unknown, for_gpus, allows_staging=bool(names))


def profile(preferences: Preferences) -> _core.Profile:
    """What an endpoint tells a peer, so that the peer can choose a route to read from it."""
    machine = ""  # the same in all containers on one kernel
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot_id:
        machine = boot_id.read()
    return _core.Profile(preferences, rdma.obstacle(), machine, _process_name())


@functools.cache
def _process_name() -> str:
    """A process id would not do: it may be the same in two PID namespaces."""
    return os.urandom(16).hex()


os.register_at_fork(after_in_child=_process_name.cache_clear)


def require_backend(core: _core.Endpoint, names: Sequence[str]) -> None:
    """Raises unless one of these backends can start."""
    # Starting a library such as UCX initialises CUDA, after which a forked child cannot use it. So
    # unless the program has done that already, the library is only loaded here, and starts when a
    # peer needs it.
    avoid_cuda_init = not _core.cuda_started() and _core.cuda_installed()
    reasons = []
    for name in names:
        if avoid_cuda_init and name in _registry.BUILT_IN:
            reason = _registry.why_not_loadable(name)
        else:
            reason = core.start_backend(name, _START_TIMEOUT)
        if not reason:
            return
        reasons.append(f"{name}: {reason.rstrip('.')}.")
    raise BackendUnavailable(" ".join(reasons))


def require_gpu_route(names: Sequence[str]) -> None:
    """Raises unless one of these routes can work in this process. It makes no CUDA context."""
    reasons = []
    for name in names:
        try:
            _core.gpus()
            reason = "" if name == "cuda_ipc" else _registry.why_not_loadable(name)
        except BackendUnavailable as error:
            reason = str(error)
        if not reason:
            return
        reasons.append(f"{name}: {reason}.")
    raise BackendUnavailable(" ".join(reasons))


def explain(
    preferences: Preferences,
    link: str,
    why_not_shm: str,
    why_not_direct: str,
    reports: Sequence[_core.RouteReport],
) -> str:
    """`reports` has the route for host memory first, unless there was none to choose."""
    host = _explain_host(preferences, next(iter(reports), None), link, why_not_shm, why_not_direct)
    gpus = [_explain_gpus(report, reports[0], link) for report in reports[1:]]
    if not gpus:
        idle = "the peer" if gpu.in_use() else "this process"
        gpus = [f"GPU memory: no route is chosen yet, since {idle} uses no GPU"]
    return "\n".join([host, *gpus])


def _explain_gpus(report: _core.RouteReport, host: _core.RouteReport, link: str) -> str:
    lines = [f"not {name}: {why}" for name, why in report.skipped.items()]
    if report.route:
        heading = report.route
        if report.device == report.peer_device:
            heading += ", on one GPU"
    elif report.unroutable or host.unroutable:
        heading = "no route"
    elif host.route and not host.why_gpu_is_staged:
        heading = f"{host.route}, through pinned host memory where it cannot register the GPU's"
    else:
        heading = f"{host.route or link}, through pinned host memory"
        lines += [f"not in place: {host.why_gpu_is_staged}"] if host.route else []
    lines.insert(0, f"from the peer's cuda:{report.source} to cuda:{report.destination} here")
    return "\n  ".join([f"GPU memory: {heading}", *lines])


def _explain_host(
    preferences: Preferences,
    report: _core.RouteReport | None,
    link: str,
    why_not_shm: str,
    why_not_direct: str,
) -> str:
    skipped = dict.fromkeys(preferences.unknown, "there is no such backend")
    if link == "tcp":
        ruled_out = "this endpoint's backend setting rules it out, or prefers tcp"
        tried_first = preferences.links()[0] == "shm"
        skipped["shm"] = why_not_shm.removeprefix("shm: ") if tried_first else ruled_out
    skipped |= (
        report.skipped if report else dict.fromkeys(preferences.backends(link), rdma.obstacle())
    )
    lines = [f"not {name}: {why}" for name, why in skipped.items()]

    if report and report.unroutable:
        heading = "no route"
    elif report and report.route:
        heading = report.route + (f", over RDMA on {report.device}" if report.device else "")
        if report.device and not report.peer_device:
            heading = report.route
            lines.insert(0, f"no RDMA: {report.device} is open, but the peer has opened no device")
        elif report.device and link == "shm":
            lines.insert(0, "the peer is on this host, so it may take shared memory instead")
        elif report.why_not_rdma:
            lines.insert(0, f"no RDMA: {report.why_not_rdma}")
        lines.append(f"inline tensors: {link}")
    elif link == "tcp":
        heading = "tcp"
    elif why_not_direct:
        heading = "shm, with large tensors pipelined through the ring"
        lines.append(f"no direct copy from the peer: {why_not_direct}")
    else:
        heading = "shm, with one direct copy for large tensors"
    return "\n  ".join([f"host memory: {heading}", *lines])
