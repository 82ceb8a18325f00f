"""Starts the transport in csrc/transport/nixl, on the C library in NIXL's wheel.

NIXL's Python package is never imported, since that imports torch.
"""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path

from tensorxfer import _core
from tensorxfer._system import libucp
from tensorxfer.errors import BackendUnavailable

# The C library's configuration carries no version, so another major release could misread it.
_MAJOR_VERSION = 1


def load() -> tuple[str, _core.Nixl]:
    """The name of the package, and its library."""
    libucp.preflight()
    if not (package := libucp.nixl_package()):
        raise BackendUnavailable(
            'the package is not installed. Install tensorxfer with its "nixl" extra'
        )
    records = libucp.beside(package, f"{package}-*.dist-info")
    libraries = libucp.beside(package, f".{package}.mesonpy.libs/libnixl_capi.so")
    supported = any(re.search(rf"-{_MAJOR_VERSION}\.", record.name) for record in records)
    if not supported or not libraries:
        raise BackendUnavailable(
            f"this {package} is not a wheel of NIXL {_MAJOR_VERSION} with its C library. "
            'Install tensorxfer with its "nixl" extra'
        )
    with libucp.loading():
        return package, _core.Nixl(str(libraries[0]))


def start(host: str, rdma_only: bool) -> tuple[_core.Transport, str]:
    """Also returns why it can use no RDMA device, in case it has opened none."""
    return libucp.start(lambda: _attempt(host, rdma_only))


def _attempt(host: str, rdma_only: bool) -> tuple[_core.Transport, str]:
    package, nixl = load()
    plugin = os.environ.get("TENSORXFER_NIXL_PLUGIN", "").strip().upper() or "UCX"
    _load_plugin(package, nixl, plugin)
    if plugin != "UCX":
        return nixl.start(plugin, {}, 1, libucp.ReadMethod.DEVICE), ""

    copies = libucp.loaded()
    library = next((path for path in copies if package in path.parent.name), copies[0])
    setup = libucp.prepare(library, host, rdma_only)
    # Commas separate the settings of engine_config, so lists have to go through the environment.
    lists = {f"UCX_{name}": value for name, value in setup.settings.items() if "," in value}
    plain = [f"{name}={value}" for name, value in setup.settings.items() if "," not in value]
    with libucp.environment(lists):
        parameters = {"engine_config": ",".join(plain)}
        return nixl.start(plugin, parameters, setup.workers, setup.read_methods), setup.why_not_rdma


def _load_plugin(package: str, nixl: _core.Nixl, plugin: str) -> None:
    """NIXL would load the plug-in by itself, but would not report why that failed."""
    with libucp.loading():
        if plugin not in (plugins := nixl.plugins()):
            raise BackendUnavailable(f"it has no plug-in {plugin}, only {', '.join(plugins)}")
        try:
            for path in _plugin_files(package, plugin):
                ctypes.CDLL(str(path))
        except OSError as error:
            raise BackendUnavailable(f"loading its plug-in {plugin}: {error}") from None


def _plugin_files(package: str, plugin: str) -> list[Path]:
    name = f"libplugin_{plugin}.so"
    if folder := os.environ.get("NIXL_PLUGIN_DIR"):
        return list(Path(folder).glob(name))
    return libucp.beside(package, f".{package}.mesonpy.libs/plugins/{name}")
