"""What tensorxfer costs apart from the workloads: memory, scaling, start-up, idling and strides."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import pytest
import torch

import tensorxfer as tx
from benchmarks import rounds
from benchmarks.libraries import BACKEND_PEERS, connected_pair
from benchmarks.pair import ROOT
from benchmarks.report import BACKEND_COSTS, OTHER_COSTS, duration
from tensorxfer.bench.workloads import Workload

ROUTES = {
    "same_host": "shm",
    "no_direct": "shm without the direct copy",
    "tcp": "tcp",
    "via_ucx": "ucx",
    "via_nixl": "nixl",
}
SOURCES = {  # 64 MiB each
    "transposed": lambda: torch.zeros(4096, 4096).T,
    "step_2": lambda: torch.zeros(2 * 4096 * 4096)[::2],
}
FIRST_MESSAGE = """
import time, numpy
peer = input()
start = time.perf_counter()
import tensorxfer
with tensorxfer.Endpoint() as endpoint:
    endpoint.send(numpy.arange(20, dtype="float32"), peer)
    echo = endpoint.recv()
    print(time.perf_counter() - start)
assert echo.tolist() == list(range(20))
"""


def table_for(setting):
    return BACKEND_COSTS if setting in BACKEND_PEERS else OTHER_COSTS


def peak_memory():
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def extra_memory(side):
    endpoint, tensor = side.adapter.endpoint, torch.zeros(2**28)
    if side.sends:
        rounds.fill([tensor])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
    before = peak_memory()
    side.swap()
    if side.sends:
        endpoint.send(tensor, side.adapter.peer)
    else:
        endpoint.recv(into=tensor)
    side.swap()
    extra = peak_memory() - before
    rounds.check([tensor], [tensor.shape])
    return extra


@pytest.mark.parametrize("setting", ROUTES)
def test_memory(results, setting):
    with connected_pair("tensorxfer", setting) as pair:
        sender, receiver = (extra / 2**20 for extra in pair.run(extra_memory))
    results.add_cost(
        f"Extra peak memory, 1 GiB with `into=`, {ROUTES[setting]}",
        f"sender {sender:.1f} MiB, receiver {receiver:.1f} MiB",
        table=table_for(setting),
    )


@pytest.mark.parametrize("count", [1_000, 10_000, 100_000])
def test_scaling(measure, results, count):
    workload = Workload("many", "tensors of 80 B", ((20,),) * count, into=False)
    with connected_pair("tensorxfer", "same_host") as pair:
        times = measure(lambda: pair.run(rounds.exchange, workload)[0].seconds)
    results.add_cost(
        f"Time per tensor, {count:,} tensors of 80 B",
        duration(median(times) / count),
    )


def first_message(endpoint):
    command, pipe = [sys.executable, "-c", FIRST_MESSAGE], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as process:
        process.stdin.write(endpoint.address + "\n")
        process.stdin.flush()
        transfer = endpoint.irecv()
        endpoint.send(transfer.wait(30), transfer.peer)
        seconds, _ = process.communicate()
    assert process.returncode == 0
    return float(seconds)


def test_start_up(measure, results):
    with tx.Endpoint() as endpoint:
        times = measure(lambda: [first_message(endpoint) for _ in range(7)])
    results.add_cost(
        "Import, open and a first round trip, NumPy already imported",
        duration(median(times)),
    )


def share_of_a_core(wait):
    wall, cpu = time.perf_counter(), time.process_time()
    wait()
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


def idle_share(side):
    def wait():
        with pytest.raises(tx.TransferTimeout):
            endpoint.recv(timeout=2)

    endpoint = side.adapter.endpoint
    endpoint.send(bytes(2**20), side.adapter.peer)  # so that there is an open connection to poll
    endpoint.recv()
    return share_of_a_core(wait)


@pytest.mark.parametrize("setting", ["same_host", "tcp", "via_ucx", "via_nixl"])
def test_idle(results, setting):
    with connected_pair("tensorxfer", setting) as pair:
        share = max(pair.run(idle_share))
    results.add_cost(
        f"An idle `recv`, {ROUTES[setting]}",
        f"{share:.2%} of a core",
        table=table_for(setting),
    )


def strided_rounds(side, layout, copy_first):
    endpoint, peer = side.adapter.endpoint, side.adapter.peer
    source, reply = SOURCES[layout](), torch.zeros(rounds.REPLY_ELEMENTS)
    rounds.fill([source._base])
    into = torch.zeros(source.shape)

    def send():
        endpoint.send(source.contiguous() if copy_first else source, peer)
        endpoint.recv(into=reply)

    run_round = send if side.sends else side.adapter.receiver(None, [into], reply)
    times, _ = rounds.repeat(side, run_round, rounds.SECONDS, 2 * rounds.MIN_ROUNDS)
    assert side.sends or torch.equal(into.view(torch.int32), source.view(torch.int32))
    return times


@pytest.mark.parametrize("layout", SOURCES)
def test_strided(measure, results, layout):
    with connected_pair("tensorxfer", "same_host") as pair:
        direct = median(measure(lambda: pair.run(strided_rounds, layout, False)[0]))
        copied = median(pair.run(strided_rounds, layout, True)[0])
    results.add_cost(
        f"A {layout.replace('_', '-')} source of 64 MiB",
        f"{duration(direct)}, against {duration(copied)} with `.contiguous()` first",
    )
