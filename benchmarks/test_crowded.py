"""Latency with more busy processes than cores, where spinning could take a core from the peer."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import mean, median

import pytest

from benchmarks.libraries import PASSES, connected_pair
from benchmarks.pair import forked
from benchmarks.rounds import exchange
from tensorxfer.bench.workloads import WORKLOADS

CORES = sorted(os.sched_getaffinity(0))[:2]
SECONDS = 1.5  # long enough for every process to get many time slices
LOADS = {
    "busy_loops": ("one pair beside 8 busy loops", 1, 8),
    "four_pairs": ("4 pairs at once", 4, 0),
}


def pin_to_cores(side):
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), CORES)


def busy_loop():
    os.sched_setaffinity(0, CORES)
    parent = os.getppid()
    while os.getppid() == parent:  # so that the loop ends if the run is killed
        sum(range(100_000))


@pytest.mark.parametrize("library", ["tensorxfer", "gloo"])
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("pass_name", PASSES)
def test_two_cores(measure, results, pass_name, load, library):
    title, pair_count, busy_loop_count = LOADS[load]
    with ThreadPoolExecutor(pair_count) as threads, ExitStack() as stack:
        pairs = [
            stack.enter_context(connected_pair(library, "same_host")) for _ in range(pair_count)
        ]
        for pair in pairs:
            pair.run(pin_to_cores)
        for _ in range(busy_loop_count):
            stack.enter_context(forked(busy_loop))

        def time_pair(pair):
            return pair.run(exchange, WORKLOADS["tiny"], SECONDS)[0].seconds

        times = measure(lambda: [time for times in threads.map(time_pair, pairs) for time in times])

    # The median alone would hide the rounds that lose a whole time slice.
    for statistic in median, mean:
        results.add_crowded(f"{title}, {statistic.__name__}", library, statistic(times))
