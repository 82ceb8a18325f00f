"""tensorxfer-bench with a GPU. Nothing here depends on speed."""

import functools
import json
import re

import pytest

from tests.gpu.conftest import on_stand_in
from tests.support import bench
from tests.support.bench import ONCE, SMALL, TWO_LAYERS, connect_flags, finish, results

start_on_host = bench.start

CUPY = "--library cupy"  # torch takes seconds to import
SWEEP = f"-b 81 -e 1M -f 100 {ONCE} --json -"
NO_TORCH = "sys.modules['torch'] = None"
ONE_WRONG_BYTE = """
import cupy, tensorxfer as tx
send = tx.Endpoint.send
def faulty(self, value, *args, **options):
    if isinstance(value, cupy.ndarray):
        values = value.get()
        values[-1] ^= 1
        value = cupy.asarray(values)
    send(self, value, *args, **options)
tx.Endpoint.send = faulty
"""
# Any message that came before its receive would be pulled into host memory meanwhile.
SLOW_SENDS = """
import time, tensorxfer as tx
send = tx.Endpoint.send
def slow_send(*args, **options):
    send(*args, **options)
    time.sleep(0.02)
tx.Endpoint.send = slow_send
"""


@pytest.fixture
def start(start_on_host, environment):
    return functools.partial(start_on_host, env=environment)


def routes_of(rows):
    assert all(row["checked_rounds"] and not row["wrong_bytes"] for row in rows)
    return {row["route"] for row in rows}


@pytest.mark.parametrize(("backend", "route"), [("auto", "cuda_ipc"), ("nccl", "nccl")])
def test_a_sweep_on_one_gpu(start, backend, route):
    out, table = finish(start(f"--device cuda --backend {backend} {SWEEP}", prelude=NO_TORCH))
    report = json.loads(out)
    assert routes_of(report["results"]) == {route}
    assert report["settings"]["library"] == "cupy"
    for side in report["sender"], report["receiver"]:
        assert side["device"] == "cuda:0"
        assert side["gpu"] in table
    assert f"GPU memory: {route}" in table
    for text in table, "".join(report["notes"]):
        assert ("socket transport" in text) == (backend == "nccl")


@on_stand_in
def test_nccl_between_two_gpus_is_left_to_choose_its_transport(start):
    out, table = finish(start(f"--device cuda:1 --peer-device cuda --backend nccl {CUPY} {SWEEP}"))
    assert routes_of(json.loads(out)["results"]) == {"nccl"}
    assert "from the peer's cuda:1 to cuda:0 here" in table
    assert "socket transport" not in table


@pytest.mark.parametrize(
    ("flags", "route"),
    [
        (f"--device cuda --workload batch {CUPY}", "cuda_ipc"),
        ("--peer-device cuda --workload tiny batch", "shm"),
        (f"--device cuda --peer-device cpu --workload batch mid {CUPY}", "shm"),
    ],
)
def test_workloads_with_a_device_for_each_side(start, flags, route):
    assert routes_of(results(start(f"{flags} {ONCE} --json -"))) == {route}


@pytest.mark.parametrize(
    ("flags", "route"),
    [
        ("--device cuda", "cuda_ipc"),
        ("--peer-device cuda", "shm"),
        ("--device cuda --peer-device cpu", "shm"),
    ],
)
def test_the_paged_workload(start, flags, route):
    process = start(f"{flags} --workload paged {CUPY} {ONCE} --json -", prelude=TWO_LAYERS)
    assert routes_of(results(process)) == {route}


def test_a_slow_listener_has_still_posted_each_receive(start):
    listener = start("--listen", prelude=SLOW_SENDS)
    flags = f"{connect_flags(listener)} --device cuda {CUPY} -b 80 -e 80 -n 2 -w 0 -c 2 --json -"
    assert routes_of(results(start(flags))) == {"cuda_ipc"}
    finish(listener)


def test_a_listener_with_no_gpu_says_so(start, environment):
    listener = start("--listen", env=environment | {"CUDA_VISIBLE_DEVICES": ""})
    _, err = finish(start(f"{connect_flags(listener)} --device cuda {CUPY}"), code=1)
    assert "the receiver stopped: cannot use cuda:0: there is no GPU" in err
    finish(listener, code=2)


def test_a_wrong_byte_fails_the_run(start):
    out, _ = finish(start(f"--device cuda {CUPY} {SMALL}", prelude=ONE_WRONG_BYTE), code=1)
    assert " 1 WRONG" in out


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--peer-device cuda:99", 2, "the last GPU is cuda:"),
        ("--device cuda --library numpy", 2, "numpy has no GPU tensors"),
        (f"--peer-device cuda {CUPY} --workload fresh", 2, "only in a buffer"),
        (f"--device cuda {CUPY} -b 10T", 1, "cannot make 10 TiB on cuda:0"),
    ],
)
def test_what_cannot_be_measured(start, flags, code, message):
    assert message in finish(start(flags), code)[1]


def doctor(start, prelude):
    no_host_backends = "from tensorxfer.backends import _registry; _registry.names = list"  # slow
    return finish(start("doctor", prelude=f"{no_host_backends}\n{prelude}"))[0]


def test_doctor(start):
    out = doctor(start, NO_TORCH)
    assert re.search(r"NVIDIA driver +for CUDA 1\d\.\d+\ncuda:0 +\S.*\n +UUID: +GPU-", out)
    assert re.search(r"NCCL +2\.\d+\.\d+\n", out)
    assert re.findall(r"(?m)^(\S.*?) +works$", out)[-3:] == ["cuda_ipc", "nccl", "pinned memory"]


def test_doctor_tells_of_routes_that_fail(start):
    no_nccl = "from tensorxfer._system import nccl; nccl._choose = lambda: 'absent.so'"
    out = " ".join(doctor(start, f"{NO_TORCH}\n{no_nccl}\n{ONE_WRONG_BYTE}").split())
    assert "NCCL does not load why:" in out
    assert out.count("does not work why: wrong bytes arrived: 1. remedy:") == 2


def test_with_no_gpu_library(start):
    prelude = "sys.modules.update(torch=None, cupy=None)"
    assert "neither torch nor CuPy" in finish(start("--device cuda", prelude=prelude), code=2)[1]
    assert re.search(r"NCCL .*\nGPU routes +not tried\n +why: +neither", doctor(start, prelude))
