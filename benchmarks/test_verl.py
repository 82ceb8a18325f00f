"""verl's `update_weights`, with tensorxfer's checkpoint engine and with verl's own for NIXL."""

import gc
import math
import statistics
import time

import pytest

from benchmarks import report
from benchmarks.report import duration
from benchmarks.weights import megabytes
from tests.support import cluster, remote
from tests.support.frameworks import python_with

ROLLOUT_RANKS, BUCKET_BYTES = 3, 32 * 2**20
ENGINES = {"tensorxfer": {}, "nixl": {"device": "cpu"}}
# Llamas whose weights take 220 MB and 2.2 GB in bfloat16.
USUAL = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 6}
TEN_TIMES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20}
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "UCX_MODULES": "^efa"}


def start_job(_, folder, sizes):
    from tests.support.verl_job import Job

    job = remote.kept.job = Job(folder, [], vocab_size=16_000, num_attention_heads=16, **sizes)
    job.manager.add_replicas([job.start_replica() for _ in range(ROLLOUT_RANKS)])
    job.trainers.init_model()
    job.train()


def gather_in_advance(_):
    """Afterwards a sync is the engine's work alone. Returns the size of the weights."""
    from tests.support.verl_job import call

    def gather(worker):
        weights = list(worker.actor.weights())
        worker.actor.weights = lambda: iter(weights)
        return sum(tensor.nbytes for _, tensor in weights)

    return call(remote.kept.job.trainers, gather)[0]


def time_syncs(_, backend, count):
    """Both engines run in the same processes. Returns the median, after a sync that connects."""
    from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry
    from verl.utils.import_utils import import_external_libs
    from verl.workers.config import CheckpointEngineConfig

    from tests.support.verl_job import call

    module = {"nixl": "benchmarks.verl_nixl_on_host"}.get(backend, "tensorxfer.integrations.verl")

    def replace_engine(worker):
        import_external_libs(module)
        worker.checkpoint_engine = CheckpointEngineRegistry.new(
            backend, bucket_size=BUCKET_BYTES, **ENGINES[backend]
        )
        gc.collect()

    job, replicas = remote.kept.job, remote.kept.job.manager.replicas
    for group in job.trainers, *replicas:
        call(group, replace_engine)
    config = CheckpointEngineConfig(backend=backend, custom_backend_module=module)
    manager = CheckpointEngineManager(config, job.trainers, replicas)
    manager.update_weights()
    for replica in replicas:
        call(replica, lambda w: len([one.zero_() for one in w.server_adapter.weights.values()]))
    times = []
    for step in range(count):
        start = time.perf_counter()
        manager.update_weights(step)
        times.append(time.perf_counter() - start)
    assert all(job.up_to_date(replicas))
    return statistics.median(times)


def compare(driver, passes, count):
    best = dict.fromkeys(ENGINES, math.inf)
    for backend in [*ENGINES] * passes:
        best[backend] = min(best[backend], driver.run(time_syncs, backend, count))
    return {
        "tensorxfer": duration(best["tensorxfer"]),
        "verl's NIXL engine": duration(best["nixl"]),
        "speed-up": f"{best['nixl'] / best['tensorxfer']:.2f}",
    }


@pytest.mark.timeout(900)
@pytest.mark.parametrize("sizes", [USUAL, TEN_TIMES], ids=["usual", "ten_times"])
def test_update_weights(results, tmp_path, sizes):
    with cluster.driver(env=ENVIRONMENT, python=python_with("verl")) as driver:
        driver.run(start_job, tmp_path, sizes)
        with_gathers = compare(driver, passes=2, count=5) if sizes is USUAL else None
        size = megabytes(driver.run(gather_in_advance))
        alone = compare(driver, *((2, 9) if sizes is USUAL else (1, 3)))
    results.add_row(report.VERL, f"{size}, already gathered", alone)
    if with_gathers:
        results.add_row(report.VERL, f"{size}, with FSDP2's gathers over gloo", with_gathers)
