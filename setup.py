"""Builds tensorxfer._core. Everything else about the package is in pyproject.toml."""

import copy
import importlib.util
import os
import re
import sys
import sysconfig
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nanobind
import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

NANOBIND = Path(nanobind.__file__).parent
THEIR_HEADERS = [NANOBIND / "include", NANOBIND / "ext/robin_map/include", numpy.get_include()]


def ucx_headers():
    """Those of the libucx wheel or of conda. The system's need no flag.

    Without any, the package is built with no ucx backend.
    """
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


def write_if_changed(path, text):
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return str(path)


class BuildExtension(build_ext):
    """Compiles the sources in parallel, skips those that are up to date, and links the objects.

    An in-place or editable build compiles each file by itself, so a change recompiles only the
    files that it affects. Any other build is a unity build, with one translation unit for each top
    folder of csrc, which takes half the time. CI compiles only once, so it has unity builds alone.
    """

    def finalize_options(self):
        super().finalize_options()
        self.unity = not self.inplace or "CI" in os.environ
        if self.inplace:
            # pip would delete its own folders, and other builds share the default ones.
            self.build_temp, self.build_lib = "build/objects", "build/inplace"

    def build_extension(self, extension):
        sources = self.unity_sources(extension.sources) if self.unity else extension.sources
        # nanobind's own source is not in the sdist, so it cannot be among the declared sources.
        sources = [str(NANOBIND / "src/nb_combined.cpp"), *sources]
        flags = self.compiler.compiler_so_cxx, self.include_dirs, extension.extra_compile_args
        has_system_ucx = os.path.exists("/usr/include/ucp/api/ucp.h")
        settings = self.record("compile", flags, has_system_ucx)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(partial(self.object_for, extension, settings), sources))

        flags = self.compiler.linker_so_cxx, extension.extra_link_args, extension.libraries
        output = Path(self.get_ext_fullpath(extension.name))
        if newer_group([self.record("link", flags, objects)], output):
            output.unlink(missing_ok=True)
        link_only = copy.copy(extension)
        link_only.sources, link_only.extra_objects, link_only.depends = [], objects, objects
        super().build_extension(link_only)

    def record(self, step, *settings):
        """Returns a file that is as old as these settings of a step."""
        return write_if_changed(Path(self.build_temp, f"{step}.settings"), repr(settings))

    def object_for(self, extension, settings, source):
        (target,) = self.compiler.object_filenames([source], output_dir=self.build_temp)
        rule = Path(target).with_suffix(".d")  # -MD writes "target: source headers..." there
        inputs = rule.read_text().replace("\\\n", "").split()[1:] if rule.exists() else []
        if self.force or not inputs or newer_group([settings, *inputs], target, missing="newer"):
            self.compiler.compile(
                [source],
                output_dir=self.build_temp,
                include_dirs=extension.include_dirs,
                debug=self.debug,
                extra_postargs=[*extension.extra_compile_args, "-MD"],
            )
        return target

    def unity_sources(self, sources):
        includes = defaultdict(str)
        for source in map(Path, sources):
            includes[source.parts[1]] += f'#include "{source.relative_to("csrc")}"\n'
        return [
            write_if_changed(Path(self.build_temp, f"{folder}.cpp"), includes[folder])
            for folder in sorted(includes, key=lambda folder: -len(includes[folder]))
        ]


core = Extension(
    "tensorxfer._core",
    sources=sorted(map(str, Path("csrc").rglob("*.cpp"))),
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
