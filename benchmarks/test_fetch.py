"""Weight sync by publish and fetch: fetching a part of a model, and many readers at once."""

import multiprocessing
import time
from pathlib import Path
from statistics import median

import numpy as np
import pytest
import torch

import tensorxfer as tx
from benchmarks import rounds
from benchmarks.libraries import connected_pair
from benchmarks.report import duration
from benchmarks.test_costs import ROUTES, peak_memory
from tensorxfer.bench.workloads import WORKLOADS

SHAPES = WORKLOADS["weights"].shapes
READERS = 16
TENTHS = {  # the index that selects a tenth of a tensor, given its shape
    "rows": lambda shape: np.s_[: shape[0] // 10],
    "columns": lambda shape: np.s_[..., : shape[-1] // 10],
}


def weights():
    tensors = [torch.empty(shape) for shape in SHAPES]
    rounds.fill(tensors)
    return dict(enumerate(tensors))


def fetch_times(side, tenth):
    endpoint, model = side.adapter.endpoint, weights()
    ticket = side.swap(endpoint.publish(model) if side.sends else None)
    times = {"all": [], "tenth": []}
    if not side.sends:
        select = {key: TENTHS[tenth](tensor.shape) for key, tensor in model.items()}
        whole = {key: torch.zeros(tensor.shape) for key, tensor in model.items()}
        part = {key: torch.zeros(model[key][index].shape) for key, index in select.items()}
        for _ in range(15):
            for name, options in (
                ("all", {"into": whole}),
                ("tenth", {"into": part, "select": select}),
            ):
                start = time.perf_counter()
                endpoint.fetch(ticket, **options)
                times[name].append(time.perf_counter() - start)
        for key, index in select.items():
            assert torch.equal(part[key].view(torch.int32), model[key][index].view(torch.int32))
    side.swap()
    return times


@pytest.mark.parametrize("setting", ["same_host", "tcp"])
@pytest.mark.parametrize("tenth", TENTHS)
def test_a_tenth(results, tenth, setting):
    with connected_pair("tensorxfer", setting) as pair:
        times = {name: median(all_) for name, all_ in pair.run(fetch_times, tenth)[1].items()}
    results.add_cost(
        f"Fetching a tenth of the {tenth} of `weights`, {ROUTES[setting]}",
        f"{duration(times['tenth'])}, or {times['tenth'] / times['all']:.2f} of the time for all",
    )


def reader(ticket, together, times):
    with tx.Endpoint() as endpoint:
        into = [np.ones(info.shape, info.dtype) for info in endpoint.describe(ticket)]
        together.wait()
        start = time.perf_counter()
        endpoint.fetch(ticket, into=into)
        seconds = time.perf_counter() - start
    times.put(seconds if all((one == number).all() for number, one in enumerate(into)) else None)


def test_many_readers(results):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    together, times = context.Barrier(READERS + 1), context.SimpleQueue()
    with tx.Endpoint() as endpoint:
        ticket = endpoint.publish([np.full(shape, n, np.float32) for n, shape in enumerate(SHAPES)])
        readers = [
            context.Process(target=reader, args=(ticket, together, times)) for _ in range(READERS)
        ]
        for process in readers:
            process.start()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
        before = peak_memory()
        together.wait(300)
        while any(process.is_alive() for process in readers):
            sum(range(10**7))  # holds the GIL throughout
        extra = peak_memory() - before
    assert [process.exitcode for process in readers] == [0] * READERS
    longest = max(times.get() for _ in readers)
    results.add_cost(
        f"{READERS} readers fetch `weights` at once, from an owner whose Python thread is busy",
        f"{duration(longest)}; the owner grows by {extra / 2**20:.1f} MiB",
    )
