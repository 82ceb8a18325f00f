"""The built-in backends and the example pass the conformance suite, and broken ones do not."""

import pytest

from tensorxfer.testing import BackendConformance
from tensorxfer.testing import _conformance as conformance
from tests.support.backends import SITE
from tests.support.remote import ROOT
from tests.support.scripts import check_example_backend, lines_of


class TestUcx(BackendConformance):
    backend = "ucx"


class TestNixl(BackendConformance):
    backend = "nixl"


@pytest.mark.slow
def test_the_example_installs_and_passes(tmp_path):
    check_example_backend(ROOT / "examples/backend", tmp_path)


def test_the_suite_imports_nothing_but_numpy():
    script = """
import sys
before = set(sys.modules)
import tensorxfer.testing
names = {name.partition(".")[0] for name in set(sys.modules) - before if name[0] != "_"}
print(*sorted(names - sys.stdlib_module_names))
"""
    assert lines_of("-c", script) == ["numpy tensorxfer"]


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
