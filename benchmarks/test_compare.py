"""Every workload, through every library, in every setting."""

from contextlib import ExitStack, closing
from statistics import median

import pytest

from benchmarks.libraries import BACKEND_PEERS, LIBRARIES, PASSES, SETTINGS, connected_pair, memcpy
from benchmarks.pair import Pair
from benchmarks.rounds import BACKEND_WORKLOADS, exchange
from tensorxfer.bench.workloads import WORKLOADS


def applies(setting, library, workload):
    if setting == "no_direct":  # the peers are not restricted, so their same-host times apply
        return (library, workload) == ("tensorxfer", "bulk")
    if setting in BACKEND_PEERS:
        return library in ("tensorxfer", *BACKEND_PEERS[setting])
    return library != "mpi_packed" or workload == "batch"


CASES = [
    (pass_name, setting, library, workload)
    for pass_name in PASSES
    for setting in SETTINGS
    for library in LIBRARIES
    for workload in (BACKEND_WORKLOADS if setting in BACKEND_PEERS else WORKLOADS)
    if applies(setting, library, workload)
]


class CurrentPair(ExitStack):
    """Holds one pair at a time, so that no library's idle threads can slow another."""

    key = None

    def pair(self, pass_name, setting, library):
        if self.key != (pass_name, setting, library):
            self.clear()
            self._pair = self.enter_context(connected_pair(library, setting))
            self.key = pass_name, setting, library
        return self._pair

    def clear(self):
        self.key = None
        self.close()


@pytest.fixture(scope="module")
def current():
    with CurrentPair() as current:
        yield current


@pytest.mark.parametrize(("pass_name", "setting", "library", "workload"), CASES)
def test_round(current, measure, results, pass_name, setting, library, workload):
    tensors = BACKEND_WORKLOADS[workload]

    def run():
        try:
            timing, _ = current.pair(pass_name, setting, library).run(exchange, tensors)
        except BaseException:
            current.clear()  # a side may be stuck in the middle of a round
            raise
        payload = len(timing.seconds) * tensors.nbytes
        on_tcp = timing.loopback_bytes >= payload
        assert on_tcp == (setting == "tcp" or library == "gloo"), (
            f"wrong route: loopback carried {timing.loopback_bytes} bytes for {payload} of tensors"
        )
        return timing.seconds

    results.add_round(setting, library, workload, median(measure(run)))


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("pass_name", PASSES, ids="{}-same_host".format)
def test_memcpy(current, measure, results, pass_name, workload):
    current.clear()
    with closing(Pair()) as pair:
        times = measure(lambda: pair.run(memcpy.copy, WORKLOADS[workload])[0])
    results.add_round("same_host", "memcpy", workload, median(times))
