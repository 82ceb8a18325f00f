"""Builds tensorxfer._core. Everything else about the package is in pyproject.toml."""

import copy
import importlib.util
import os
import re
import sys
import sysconfig
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from os.path import getmtime
from pathlib import Path

import nanobind
import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NANOBIND = Path(nanobind.__file__).parent
THEIR_HEADERS = [NANOBIND / "include", NANOBIND / "ext/robin_map/include", numpy.get_include()]


def ucx_headers():
    """The libucx wheel's or conda's. The system's need no flag; with none, there is no driver."""
    wheel = importlib.util.find_spec("libucx")
    roots = [*(wheel.submodule_search_locations if wheel else []), sys.prefix]
    folders = [Path(root, "include") for root in roots if root != "/usr"]
    return [folder for folder in folders if (folder / "ucp/api/ucp.h").exists()][:1]


def unless_chosen(*flags):
    """CXXFLAGS may choose another level of optimisation, or of debugging information."""
    chosen = {flag[:2] for flag in os.environ.get("CXXFLAGS", "").split()}
    return [flag for flag in flags if flag[:2] not in chosen]


def link_time_optimisation():
    """It takes about a tenth off a small transfer. Other compilers than GCC need another linker."""
    compiler = os.environ.get("CXX") or sysconfig.get_config_var("CXX")
    return ["-flto=auto"] if re.search(r"\bg\+\+", compiler) and unless_chosen("-O3") else []


class BuildExtension(build_ext):
    """Compiles each top folder as one unit, so that the standard headers are read only once for it.
    The units are compiled side by side, and only if they have changed."""

    def build_extension(self, extension):
        folders = defaultdict(list)
        for source in map(Path, extension.sources):
            folders[source.parts[1]].append(source)
        units = {self.unit(name, files): files for name, files in folders.items()}
        # nanobind's own source is not in the sdist, so it cannot be among the declared sources.
        units[str(NANOBIND / "src/nb_combined.cpp")] = []
        extension = copy.copy(extension)
        extension.sources = list(units)
        extension.depends = [*extension.depends, *map(str, chain(*units.values()))]
        headers = [path for path in extension.depends if not path.endswith(".cpp")]
        compile_files = self.compiler.compile

        def compile_one(unit, options):
            (target,) = self.compiler.object_filenames([unit], output_dir=options["output_dir"])
            inputs = [unit, __file__, *units[unit], *(headers if units[unit] else [])]
            stale = not os.path.exists(target) or max(map(getmtime, inputs)) > getmtime(target)
            if self.force or stale:
                compile_files([unit], **options)
            return target

        def compile_all(_, **options):
            longest_first = sorted(units, key=lambda unit: -len(units[unit]))
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                return list(pool.map(lambda unit: compile_one(unit, options), longest_first))

        self.compiler.compile = compile_all
        super().build_extension(extension)

    def unit(self, name, files):
        path = Path(self.build_temp, f"{name}.cpp")
        text = "".join(f'#include "{file.relative_to("csrc")}"\n' for file in files)
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return str(path)


core = Extension(
    "tensorxfer._core",
    sources=sorted(map(str, Path("csrc").rglob("*.cpp"))),
    depends=sorted(str(path) for end in ("h", "inc") for path in Path("csrc").rglob(f"*.{end}")),
    include_dirs=["csrc"],
    language="c++",
    extra_compile_args=[
        *(f"-isystem{folder}" for folder in THEIR_HEADERS + ucx_headers()),
        *["-std=c++20", "-DNDEBUG", "-Wall", "-Wextra", "-fvisibility=hidden"],
        *unless_chosen("-O3", "-g0"),
        *link_time_optimisation(),
        "-fno-plt",
        "-fno-strict-aliasing",  # nanobind's own source needs it
        "-pthread",
    ],
    extra_link_args=["-pthread", *link_time_optimisation()],
    libraries=["dl"],
)

setup(ext_modules=[core], cmdclass={"build_ext": BuildExtension})
