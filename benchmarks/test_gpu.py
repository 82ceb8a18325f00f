"""GPU transfers between two processes, each compared with another method in the same run.

python -m pytest benchmarks/test_gpu.py
"""

import math
from collections import defaultdict
from contextlib import closing
from statistics import median

import pytest
import torch

from benchmarks.conftest import RESULTS
from benchmarks.gpu_rounds import Case, in_process, packed, shared, tensorxfer
from benchmarks.libraries import PASSES
from benchmarks.pair import Pair
from benchmarks.report import duration

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")

BULK = (2**26,)  # 256 MiB
SMALL = tuple(20 * (1 + i % 8) for i in range(1000))
CASES = {
    "bulk": ("256 MiB on one GPU, one at a time", Case(BULK)),
    "in_flight": ("256 MiB on one GPU, 8 in flight", Case(8 * BULK, separate_messages=True)),
    "small": ("1,000 GPU tensors of 80 to 640 B, into new ones", Case(SMALL, into=False)),
    "pinned": ("256 MiB from pinned memory", Case(BULK, "pinned")),
    "pageable": ("256 MiB from pageable memory", Case(BULK, "pageable", into=False)),
}
# What tensorxfer is compared with, by case and method.
BASELINES = {
    ("bulk", in_process): "a device copy in one process",
    ("in_flight", in_process): "8 device copies in one process",
    ("small", shared): "torch.multiprocessing, as IPC views with no copy",
    ("small", packed): "packed by hand into a shared buffer, then copied",
    ("pinned", in_process): "a pinned copy in one process",
    ("pageable", in_process): "`tensor.cuda()` in one process",
}
RUNS = sorted([*((name, tensorxfer) for name in CASES), *BASELINES], key=lambda run: run[0])


@pytest.fixture(scope="module")
def record(pytestconfig):
    """Keeps the lower median of each case and method, and reports them after the last test."""
    best, routes = defaultdict(lambda: math.inf), {}

    def record(name, method, seconds, route):
        best[name, method] = min(seconds, best[name, method])
        routes[name, method] = route

    yield record
    add = pytestconfig.stash[RESULTS].add_cost
    for name, (title, _) in CASES.items():
        if seconds := best.get((name, tensorxfer)):
            add(f"{title}: tensorxfer, by {routes[name, tensorxfer]}", duration(seconds))
        for run, label in BASELINES.items():
            if run[0] == name and (baseline := best.get(run)):
                ratio = f"; speed-up {baseline / seconds:.2f}" if seconds else ""
                add(f"{title}: {label}", duration(baseline) + ratio)


@pytest.mark.parametrize(("name", "method"), RUNS)
@pytest.mark.parametrize("pass_name", PASSES)
def test_a_transfer_to_the_gpu(measure, record, pass_name, name, method):
    def run():
        times, route = pair.run(method, CASES[name][1])
        record(name, method, median(times), route)
        return times

    with closing(Pair()) as pair:
        measure(run)
