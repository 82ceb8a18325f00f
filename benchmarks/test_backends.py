"""The ucx and nixl backends: against UCX's own benchmark, with many tensors, and while waiting."""

import os
import signal
import subprocess
import time
from pathlib import Path
from statistics import median

import libucx
import pytest
import torch

import tensorxfer as tx
from benchmarks import rounds
from benchmarks.libraries import BACKEND_PEERS, PASSES, UCX_TUNING, connected_pair
from benchmarks.report import BACKEND_COSTS, duration
from benchmarks.test_costs import ROUTES, share_of_a_core
from tensorxfer.bench.workloads import Workload
from tests.support.processes import eventually
from tests.support.sandbox import forbid_direct_copy

UCX, PORT = Path(libucx.__file__).parent, 13337
PERFTEST_BYTES = 2**31  # in each of its runs
# Tensors of up to 256 B would all go inline, and never reach the backend.
MANY = Workload("many", "37,000 tensors of 1 KiB", ((256,),) * 37_000, into=True)
SETTLING_SECONDS, MEASURED_SECONDS = 0.3, 2


def perftest_seconds(test, size):
    tuning, count = map("=".join, UCX_TUNING.items()), PERFTEST_BYTES // size
    command = ["env", f"LD_LIBRARY_PATH={UCX}/lib", *tuning, UCX / "bin/ucx_perftest"]
    command += f"-p {PORT} -t {test} -s {size} -n {count} -w {count // 4} -f".split()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            assert eventually(
                lambda: f":{PORT:04X} 00000000:0000" in Path("/proc/net/tcp").read_text()
            )
            table = subprocess.check_output([*command, "-v", "127.0.0.1"], text=True, timeout=120)
        finally:
            server.kill()
    names, *_, values = (line.split(",") for line in table.splitlines() if "," in line)
    return float(values[names.index("overall_lat")]) / 1e6


@pytest.mark.parametrize("name", rounds.SIZES, ids="via_ucx-{}".format)
def test_against_ucx_perftest(measure, results, name):
    workload = rounds.SIZES[name]
    with connected_pair("tensorxfer", "via_ucx") as pair:
        seconds = median(measure(lambda: pair.run(rounds.exchange, workload)[0].seconds))
    perftest = [perftest_seconds(test, workload.nbytes) for test in ("tag_bw", "ucp_get")]
    rate, tagged, read = (workload.nbytes / time / 1e9 for time in (seconds, *perftest))
    results.add_cost(
        f"`{name}`, ucx, beside `ucx_perftest -t tag_bw` and `-t ucp_get`",
        f"{rate:.1f} GB/s, against {tagged:.1f} and {read:.1f}",
        table=BACKEND_COSTS,
    )


def bytes_by_route(side):
    return side.adapter.endpoint.stats()["bytes_received"]


def time_of_many(setting):
    with connected_pair("tensorxfer", setting) as pair:
        timing, _ = pair.run(rounds.exchange, MANY)
        _, routes = pair.run(bytes_by_route)
    assert max(routes, key=routes.get) == ROUTES[setting]
    return median(timing.seconds)


@pytest.mark.parametrize("setting", BACKEND_PEERS)
def test_many_tensors(results, setting):
    passes = [(time_of_many(setting), time_of_many("same_host")) for _ in PASSES]
    backend, shm = map(min, zip(*passes, strict=True))
    results.add_cost(
        f"{MANY.summary}, {ROUTES[setting]}",
        f"{duration(backend)}, or {backend / shm:.2f} times the time over shm",
        table=BACKEND_COSTS,
    )


def share_between_calls(side):
    rounds.exchange(side, rounds.SIZES["mid"])
    time.sleep(SETTLING_SECONDS)
    share = share_of_a_core(lambda: time.sleep(MEASURED_SECONDS))
    side.swap()
    return share


@pytest.mark.parametrize("setting", BACKEND_PEERS)
def test_idle_endpoint(results, setting):
    with connected_pair("tensorxfer", setting) as pair:
        share = max(pair.run(share_between_calls))
    results.add_cost(
        f"An idle endpoint between calls, {ROUTES[setting]}",
        f"{share:.2%} of a core",
        table=BACKEND_COSTS,
    )


def share_while_stopped(endpoint, ticket, owner, into):
    """The reader's CPU use while the owner is stopped, or None if the fetch had already ended."""

    def wait():
        with pytest.raises(tx.TransferTimeout):
            transfer.wait(MEASURED_SECONDS)

    sample = into.zero_().numpy()[:: 2**18]
    transfer = endpoint.ifetch(ticket, into=into)
    while not sample.any() and not transfer.done():
        time.sleep(0.0005)
    os.kill(owner, signal.SIGSTOP)
    try:
        time.sleep(SETTLING_SECONDS)
        share = None if transfer.done() else share_of_a_core(wait)
    finally:
        os.kill(owner, signal.SIGCONT)
    transfer.wait()
    assert into.all()
    return share


def read_from_a_stopped_owner(side, kind):
    # The transfer is strided or pushed, because a read of contiguous memory does not involve the
    # owner's process and would finish while the owner is stopped.
    if kind == "pushed":
        forbid_direct_copy()
    endpoint, elements, step = side.adapter.endpoint, 2**26, 2 if kind == "strided" else 1
    if side.sends:
        side.swap((endpoint.publish(torch.ones(step * elements)[::step]), os.getpid()))
        return side.swap()
    (ticket, owner), into = side.swap(), torch.zeros(elements)
    shares = (share_while_stopped(endpoint, ticket, owner, into) for _ in range(5))
    return side.swap(next(share for share in shares if share is not None))


@pytest.mark.parametrize("setting", BACKEND_PEERS)
@pytest.mark.parametrize("kind", ["strided", "pushed"])
def test_stopped_owner(results, kind, setting):
    with connected_pair("tensorxfer", setting) as pair:
        share, _ = pair.run(read_from_a_stopped_owner, kind)
    results.add_cost(
        f"A reader whose owner is stopped in a {kind} transfer, {ROUTES[setting]}",
        f"{share:.2%} of a core",
        table=BACKEND_COSTS,
    )
