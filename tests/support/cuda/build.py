"""Builds the stand-ins."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

from tensorxfer._system import libucp

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
HEADERS = {  # by the package that has them
    "nvidia-cuda-runtime": "nvidia/cu13/include/cuda.h",
    "nvidia-nccl-cu13": "nvidia/nccl/include/nccl.h",
}
FLAGS = ["-std=c++20", "-Wall", "-Wextra", "-Wno-missing-field-initializers", "-shared", "-fPIC"]
SOURCE_SUFFIXES = (".cpp", ".cu", ".h")
NVML_NOT_SUPPORTED = 3


class CannotBuildError(Exception):
    """This machine lacks something that the stand-ins need."""


def environment(*, needs_ucx=True):
    """Variables under which a process finds the stand-ins, and a UCX that has the CUDA module.

    That UCX is the one in NIXL's package.
    """
    variables, ucx_modules = {}, []
    if package := libucp.nixl_package():
        bundled = Path(importlib.util.find_spec(package).origin).parents[1] / f"{package}.libs"
        variables["TENSORXFER_UCX_LIBRARY"] = str(next(bundled.glob("libucp-*")))
        ucx_modules = sorted(bundled.glob("ucx/libuc[tm]_cuda.so*"))
    elif needs_ucx:
        raise CannotBuildError("NIXL is not installed")
    search_path = filter(None, [str(_built(ucx_modules)), os.environ.get("LD_LIBRARY_PATH")])
    return variables | {"LD_LIBRARY_PATH": ":".join(search_path)}


def _built(ucx_modules):
    """Builds the libraries if needed. Returns their folder, named by a hash of the inputs."""
    headers = [header_of(package) for package in HEADERS]
    cuda = ROOT / "csrc/transport/common/cuda"
    kernel = [*cuda.glob("gather.*"), *cuda.glob("compare.*"), ROOT / "csrc/memory/index.h"]
    sources = sorted(path for path in [*HERE.iterdir(), *kernel] if path.suffix in SOURCE_SUFFIXES)
    inputs = [Path(__file__), *sources, *headers, *ucx_modules]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    folder = ROOT / "build/stand-ins" / digest[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            _build(folder, headers, ucx_modules)
            (folder / "done").touch()
    return folder


def header_of(package):
    try:
        return Path(importlib.metadata.distribution(package).locate_file(HEADERS[package]))
    except importlib.metadata.PackageNotFoundError:
        raise CannotBuildError(f"{package} is not installed") from None


def _build(folder, headers, ucx_modules):
    if not (shutil.which("g++") and shutil.which("nm")):
        raise CannotBuildError("the stand-in CUDA driver needs g++ and nm")
    imports = "".join(
        subprocess.check_output(["nm", "-D", "--undefined-only", module], text=True)
        for module in ucx_modules
    )

    def imported(prefix):
        return sorted(set(re.findall(rf"\b{prefix}[A-Z]\w+", imports)))

    def compile_library(name, lines, *arguments):
        includes = [f"-isystem{header.parent}" for header in headers]
        command = [
            "g++",
            *FLAGS,
            *includes,
            f"-I{ROOT / 'csrc'}",
            f"-Wl,-soname,{name}",
            "-o",
            name,
        ]
        command += ["-x", "c++", "-", "-x", "none", *arguments]
        subprocess.run(command, input="\n".join(lines), text=True, cwd=folder, check=True)

    # The driver's sources compile as one unit, so the standard headers are parsed once.
    driver = [f'#include "{path}"' for path in sorted(HERE.glob("*.cpp")) if path.stem != "nccl"]
    (folder / "unsupported.cpp").write_text("\n".join(map(_driver_stub, imported("cu"))))
    compile_library("libcuda.so.1", driver, "-O1", "-fno-semantic-interposition", "unsupported.cpp")
    compile_library("libnccl.so.2", [], HERE / "nccl.cpp", "libcuda.so.1")
    compile_library("libnvidia-ml.so.1", map(_nvml_stub, imported("nvml")))


def _driver_stub(name):
    """Returns a weak definition that lets UCX link. A real definition overrides it."""
    return f"""extern "C" int stand_in_unsupported(const char*);
        extern "C" [[gnu::weak]] int {name}() {{ return stand_in_unsupported("{name}"); }}"""


def _nvml_stub(name):
    if name == "nvmlErrorString":
        return f'extern "C" const char* {name}() {{ return "not supported by the stand-in"; }}'
    status = 0 if name.startswith(("nvmlInit", "nvmlShutdown")) else NVML_NOT_SUPPORTED
    return f'extern "C" int {name}() {{ return {status}; }}'
