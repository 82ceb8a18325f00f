"""The Ray transport, against the other ways to pass tensors from one actor to another."""

import math

import pytest

from benchmarks.conftest import RESULTS
from benchmarks.libraries import PASSES
from benchmarks.report import duration
from tests.support import cluster

WAYS = {
    "tensorxfer": "tensorxfer",
    "nothing": "a transport that moves nothing",
    "nixl": "Ray's nixl transport",
    "gloo": "Ray's gloo transport",
    "store": "the object store",
    "numpy": "the object store, as read-only NumPy views",
}
CASES = {
    ("batch", False): "32 small tensors",
    ("weights", False): "GPT-2's weights",
    ("weights", True): "GPT-2's weights, into a model",
}
STORE_BYTES = 3 * 2**30  # a few copies of the weights, so that nothing spills to disk
# With its efa module, a process that has a NIXL agent can crash at exit.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "UCX_MODULES": "^efa"}


@pytest.fixture(scope="module")
def driver():
    with cluster.driver(STORE_BYTES, ENVIRONMENT) as driver:
        yield driver


@pytest.fixture(scope="module")
def best(pytestconfig):
    """Each way's better median for each case, which are reported once all have run."""
    best = {case: {} for case in CASES}
    yield best
    for case, times in best.items():
        for way, seconds in times.items():
            pytestconfig.stash[RESULTS].add_cost(
                f"Ray, {CASES[case]}: {WAYS[way]}", *_judged(case[0], way, seconds, times)
            )


def _judged(workload, way, seconds, times):
    if way == "tensorxfer" or "tensorxfer" not in times:
        return duration(seconds), ""
    ratio = times["tensorxfer"] / seconds
    if way == "nothing":
        target = "at most 1.2" if workload == "batch" else ""
        return f"{duration(seconds)}; tensorxfer takes {ratio:.2f} times that", target
    target = "over 1" if workload == "batch" else "over 1; aim 2"
    return f"{duration(seconds)}; speed-up {1 / ratio:.2f}", target


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("turn", PASSES)
def test_a_hop_between_fresh_actors(driver, best, turn, way):
    def measure(_):
        from benchmarks import ray_rounds  # only the driver is to import Ray

        return ray_rounds.measure(way, CASES)

    for case, seconds in zip(CASES, driver.run(measure), strict=True):
        best[case][way] = min(seconds, best[case].get(way, math.inf))
