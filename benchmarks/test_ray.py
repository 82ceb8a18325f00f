"""The Ray transport, against the other ways to pass tensors from one actor to another."""

import math

import pytest

from benchmarks.conftest import RESULTS
from benchmarks.libraries import PASSES
from benchmarks.report import duration
from tests.support import cluster

METHODS = {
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
# With UCX's efa module loaded, a process that has a NIXL agent can crash at exit.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "UCX_MODULES": "^efa"}


@pytest.fixture(scope="module")
def driver():
    with cluster.driver(STORE_BYTES, ENVIRONMENT) as driver:
        yield driver


@pytest.fixture(scope="module")
def best(pytestconfig):
    """The lower median of each case and method. They are reported after the last test."""
    best = {case: {} for case in CASES}
    yield best
    for case, times in best.items():
        for method, seconds in times.items():
            pytestconfig.stash[RESULTS].add_cost(
                f"Ray, {CASES[case]}: {METHODS[method]}", _figure(method, seconds, times)
            )


def _figure(method, seconds, times):
    if method == "tensorxfer" or "tensorxfer" not in times:
        return duration(seconds)
    ratio = times["tensorxfer"] / seconds
    if method == "nothing":
        return f"{duration(seconds)}; tensorxfer takes {ratio:.2f} times that"
    return f"{duration(seconds)}; speed-up {1 / ratio:.2f}"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("pass_name", PASSES)
def test_a_hop_between_fresh_actors(driver, best, pass_name, method):
    def measure(_):
        from benchmarks import ray_rounds  # imports Ray, which only the driver should load

        return ray_rounds.measure(method, CASES)

    for case, seconds in zip(CASES, driver.run(measure), strict=True):
        best[case][method] = min(seconds, best[case].get(method, math.inf))
