"""The built-in backends and the example pass the conformance suite, and broken ones do not."""

import os
import shutil
import subprocess
import sys

import pytest

from tensorxfer.testing import BackendConformance
from tensorxfer.testing import _conformance as conformance
from tests.support.backends import SITE
from tests.support.remote import ROOT


class TestUcx(BackendConformance):
    backend = "ucx"


class TestNixl(BackendConformance):
    backend = "nixl"


def python(*args, **options):
    run = subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def check_example(folder, tmp_path):
    """Installs the example backend, and runs its tests."""
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(folder, source)
    offline = ["--no-index", "--no-build-isolation", "--no-deps"]
    python("-m", "pip", "install", *offline, "--target", site, source)
    (source / "tensorxfer_sockets.py").unlink()  # only the installed one is to be found

    env = {**os.environ, "PYTHONPATH": str(site), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    count = sum(name.startswith("test_") for name in vars(BackendConformance))
    assert f" {count} passed in" in python("-m", "pytest", cwd=source, env=env)


@pytest.mark.slow
def test_the_example_installs_and_passes(tmp_path):
    check_example(ROOT / "examples/backend", tmp_path)


def test_the_suite_imports_nothing_but_numpy():
    script = """
import sys
before = set(sys.modules)
import tensorxfer.testing
names = {name.partition(".")[0] for name in set(sys.modules) - before if name[0] != "_"}
print(*sorted(names - sys.stdlib_module_names))
"""
    assert python("-c", script).split() == ["numpy", "tensorxfer"]


@pytest.fixture(scope="module")
def suite():
    """The suite, set up to run on the backends in tests/support/backends."""

    class Suite(BackendConformance):
        pass

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SITE)
        patch.setattr(conformance, "_STRAGGLER_SECONDS", 0)
        yield Suite()
    Suite.teardown_class()


@pytest.mark.parametrize(
    ("backend", "test", "complaint"),
    [
        ("ignores-offsets", "backend_reads_any_part_of_a_registration", "bytes are wrong"),
        ("ignores-offsets", "endpoint_sends_strided_tensors", "bytes are wrong"),
        ("overruns", "backend_reads_any_part_of_a_registration", "bytes are wrong"),
        ("done-early", "backend_reads_a_whole_registration", "returns True, 1 bytes are wrong"),
        ("stale", "backend_reads_new_memory_at_an_old_address", "bytes are wrong"),
        ("leaky", "backend_leaves_no_thread_or_descriptor", "descriptors have grown"),
    ],
)
def test_the_suite_finds_a_mistake(suite, backend, test, complaint):
    suite.backend = "plain"  # the same, but for the mistake
    getattr(suite, f"test_{test}")()
    suite.backend = backend
    with pytest.raises(AssertionError, match=complaint):
        getattr(suite, f"test_{test}")()
