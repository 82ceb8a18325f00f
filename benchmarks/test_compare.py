"""Every workload, through every library, in every setting."""

from contextlib import ExitStack, closing
from statistics import median

import pytest

from benchmarks.libraries import LIBRARIES, PASSES, RIVALS, SETTINGS, linked_pair, memcpy
from benchmarks.pair import Pair
from benchmarks.rounds import BACKEND_WORKLOADS, exchange
from tensorxfer.bench.workloads import WORKLOADS


def applies(setting, library, workload):
    if setting == "no_direct":  # the peers keep the direct copy: their same-host times serve
        return (library, workload) == ("tensorxfer", "bulk")
    if setting in RIVALS:
        return library in ("tensorxfer", *RIVALS[setting])
    return library != "mpi_packed" or workload == "batch"


CASES = [
    (turn, setting, library, workload)
    for turn in PASSES
    for setting in SETTINGS
    for library in LIBRARIES
    for workload in (BACKEND_WORKLOADS if setting in RIVALS else WORKLOADS)
    if applies(setting, library, workload)
]


class Stage(ExitStack):
    """Holds one pair at a time, so that no library's idle threads can slow another."""

    key = None

    def pair(self, turn, setting, library):
        if self.key != (turn, setting, library):
            self.clear()
            self.current = self.enter_context(linked_pair(library, setting))
            self.key = turn, setting, library
        return self.current

    def clear(self):
        self.key = None
        self.close()


@pytest.fixture(scope="module")
def stage():
    with Stage() as stage:
        yield stage


@pytest.mark.parametrize(("turn", "setting", "library", "workload"), CASES)
def test_round(stage, measure, results, turn, setting, library, workload):
    tensors = BACKEND_WORKLOADS[workload]

    def run():
        try:
            timing, _ = stage.pair(turn, setting, library).run(exchange, tensors)
        except BaseException:
            stage.clear()  # a side may be stuck in mid-round
            raise
        payload = len(timing.seconds) * tensors.nbytes
        on_tcp = timing.loopback_bytes >= payload
        assert on_tcp == (setting == "tcp" or library == "gloo"), (
            f"wrong route: loopback carried {timing.loopback_bytes} bytes for {payload} of tensors"
        )
        return timing.seconds

    results.add_round(setting, library, workload, median(measure(run)))


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("turn", PASSES, ids="{}-same_host".format)
def test_memcpy(stage, measure, results, turn, workload):
    stage.clear()
    with closing(Pair()) as pair:
        times = measure(lambda: pair.run(memcpy.copy, WORKLOADS[workload])[0])
    results.add_round("same_host", "memcpy", workload, median(times))
