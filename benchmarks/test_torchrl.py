"""The TorchRL scheme, against TorchRL's own schemes in the same collectors."""

import pytest

from benchmarks import report
from benchmarks.report import duration
from tests.support import cluster
from tests.support.frameworks import python_with
from tests.support.remote import HANG_TIMEOUT

LABELS = {
    "tensorxfer": "tensorxfer",
    "staged": "tensorxfer, `staged=True`",
    "queues": "`MultiProcessWeightSyncScheme`",
    "atomic": "`SharedMemWeightSyncScheme(atomic=True)`",
    "in_place": "`SharedMemWeightSyncScheme(atomic=False)`, which copies nothing",
    "gloo": "`RayWeightSyncScheme`",
    "store": "`RayWeightUpdater`, through the object store",
}
SCHEMES = {
    "multi-process": ["tensorxfer", "staged", "queues", "atomic", "in_place"],
    "Ray": ["tensorxfer", "staged", "gloo", "store"],
}
PEERS_THAT_COPY = {"queues", "atomic", "gloo", "store"}
SIZES = {"10 MB": (9, 512), "100 MB": (24, 1024)}  # the hidden layers of an MLP, and their width


@pytest.fixture(scope="module")
def driver():
    with cluster.driver(2**31, {"GLOO_SOCKET_IFNAME": "lo"}, python_with("torchrl")) as driver:
        yield driver


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("collector", SCHEMES)
def test_updating_the_workers_of_a_collector(driver, results, collector, size):
    def measure(_):
        from benchmarks import torchrl_rounds  # only the driver can import TorchRL

        return torchrl_rounds.measure(collector == "Ray", SCHEMES[collector], SIZES[size])

    driver.start(measure).finished(within=HANG_TIMEOUT)  # Starting workers may take as long again.
    times = driver.result()
    for scheme, seconds in times.items():
        results.add_row(report.TORCHRL, f"{collector}: {LABELS[scheme]}", {size: duration(seconds)})
    best_peer = min(times[scheme] for scheme in PEERS_THAT_COPY & times.keys())
    results.add_row(
        report.TORCHRL,
        f"**{collector}: speed-up over the best peer that copies**",
        {size: f"{best_peer / times['tensorxfer']:.2f}"},
    )
