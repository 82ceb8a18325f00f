"""The registration cache, and the ucx backend beside UCX's own benchmark."""

import random
import subprocess
import time
from pathlib import Path
from statistics import median

import libucx
import pytest
from tensorxfer.memory.cache import Cache

from benchmarks import rounds
from benchmarks.libraries import UCX_TUNING, linked_pair
from benchmarks.report import duration
from tensorxfer.bench.workloads import WORKLOADS
from tests.traffic import eventually

ENTRIES, ENTRY_BYTES = 10_000, 2**17
UCX, PORT = Path(libucx.__file__).parent, 13337


class Allocations:
    """A hit calls neither a backend nor the memory's owner, so this can stand for both."""

    def allocation(self, tensor):
        return tensor * ENTRY_BYTES, ENTRY_BYTES, True

    def watch(self, tensor):
        return self

    def register(self, address, size):
        return None, b""


def test_cache_hit(measure, results):
    cache, memory = Cache(), Allocations()
    cache.limit = ENTRIES * ENTRY_BYTES
    order = random.Random(0).sample(range(ENTRIES), ENTRIES)

    def acquire_and_release_all():
        acquire, release, start = cache.acquire, cache.release, time.perf_counter()
        for tensor in order:
            release(acquire(memory, tensor * ENTRY_BYTES, ENTRY_BYTES, memory, tensor, 0).entry)
        return (time.perf_counter() - start) / ENTRIES

    acquire_and_release_all()
    times = measure(lambda: [acquire_and_release_all() for _ in range(21)])
    assert (cache.misses, cache.evictions) == (ENTRIES, 0)
    results.add_cost(
        f"A cache hit and its release, in random order among {ENTRIES:,} entries",
        duration(median(times)),
        target="under 2 µs",
    )


def perftest_seconds(test, size):
    tuning = map("=".join, UCX_TUNING.items())
    command = ["env", f"LD_LIBRARY_PATH={UCX}/lib", *tuning, UCX / "bin/ucx_perftest"]
    command += ["-p", str(PORT), "-t", test, "-s", str(size), "-n", "20", "-w", "4", "-f"]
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


@pytest.mark.parametrize("test", ["tag_bw", "ucp_get"])
def test_beside_ucx_perftest(measure, results, test):
    bulk = WORKLOADS["bulk"]
    with linked_pair("tensorxfer", "via_ucx") as pair:
        ours = median(measure(lambda: pair.run(rounds.exchange, bulk)[0].seconds))
    theirs = perftest_seconds(test, bulk.nbytes)
    results.add_cost(
        f'`bulk` with `backend="ucx"`, and `ucx_perftest -t {test}`',
        f"{bulk.nbytes / ours / 1e9:.1f} GB/s, against {bulk.nbytes / theirs / 1e9:.1f} GB/s",
    )
