"""tensorxfer-bench doctor says which routes work, and why the others do not."""

import re

import pytest

from tensorxfer._system import rdma
from tests.conftest import BACKENDS
from tests.support import bench
from tests.support.bench import NO_GPU, finish
from tests.support.remote import ROOT

start = bench.start


NO_DIRECT_COPY = f"""
import runpy
try:
    runpy.run_path({str(ROOT / "tests/support/sandbox.py")!r})["forbid_direct_copy"]()
except OSError as error:
    sys.exit(str(error))
"""


def test_doctor(start):
    out, _ = finish(start("doctor", env=NO_GPU))
    assert re.findall(r"(?m)^(\w+) +works$", out) == ["shm", "tcp", *BACKENDS]
    assert "shm direct copy" in out
    assert re.search(r"(?s)GPU routes +not tried\n  why: +there is no GPU.*remedy:", out)
    assert len(re.findall(r"works\n  UCX: +/\S+/libucp\S+\n\w+ over RDMA", out)) == 2
    if not rdma.devices():
        assert len(re.findall(r"why: +there is no RDMA device\n  remedy:", out)) == 2


def test_doctor_says_what_is_not_installed(start):
    prelude = (
        "sys.modules.update(nixl_cu12=None, nixl_cu13=None)\n"
        "from tensorxfer import _core; del _core.start_ucx"
    )
    out = " ".join(finish(start("doctor", prelude=prelude))[0].split())
    assert "ucx does not work why: tensorxfer was built without UCX's headers. Install" in out
    assert "nixl does not work why: the package is not installed. Install" in out


@pytest.mark.slow
def test_doctor_tries_other_packages_backends(start, tmp_path):
    (record := tmp_path / "pigeons-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: pigeons\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        "[tensorxfer.backends]\n"
        "homing = tensorxfer.testing._native:NativeBackend\nstray = loft:Backend\n"
    )
    out = " ".join(finish(start("doctor", env={"PYTHONPATH": str(tmp_path)}))[0].split())
    assert "homing works stray does not work why: No module named 'loft'" in out


@pytest.mark.slow
def test_doctor_explains_a_forbidden_direct_copy(start):
    out = " ".join(finish(start("doctor", prelude=NO_DIRECT_COPY))[0].split())
    assert "shm works shm direct copy does not work why:" in out
    assert "Operation not permitted" in out
    assert "allow process_vm_readv in its profile" in out
    assert "tcp works" in out
