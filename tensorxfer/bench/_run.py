"""Carries out a run: measures each case, checks the results, and writes the output files."""

import contextlib
import functools
import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence

import tensorxfer as tx
from tensorxfer.bench import _plot
from tensorxfer.bench._array_ops import gpu_library
from tensorxfer.bench._cases import Case, sweep
from tensorxfer.bench._child import LOOPBACK, local_receiver
from tensorxfer.bench._devices import CPU, SHARED_GPU_NOTE, require_gpu, simulate_two_hosts
from tensorxfer.bench._errors import BenchError, UsageError, describe
from tensorxfer.bench._listen import host_facing
from tensorxfer.bench._machine import Machine, require_memory
from tensorxfer.bench._output import require_writable, write_json, writing
from tensorxfer.bench._report import Report
from tensorxfer.bench._sender import Rounds, Sender
from tensorxfer.bench._table import Table
from tensorxfer.bench.workloads import ALL_WORKLOADS

_BEGIN, _END, _FACTOR = 8, 128 * 2**20, 2
_WARM_UP, _TIMED = Rounds(2, seconds=0.03), Rounds(5, seconds=0.25)
# The default sweep is promised within 20 s. The rest is for a slow start and a slow exit.
_TIME_BOX_SECONDS = 14.0
_SETTINGS = ("backend", "library", "workloads", "iters", "warmup_iters", "check", "min_gbps")


def run(options: Namespace) -> None:
    deadline = time.monotonic() + _TIME_BOX_SECONDS if _is_time_boxed(options) else None
    cases = _cases(options)
    _require_outputs(options)
    options.library = choose_library(options, cases)
    variables = simulate_two_hosts() if _shares_gpu_under_nccl(options) else {}
    with contextlib.ExitStack() as stack:
        endpoint = tx.Endpoint(options.backend, host=_host(options), timeout=options.timeout)
        stack.enter_context(endpoint)
        peer = options.connect
        if peer is None:
            peer = stack.enter_context(local_receiver(options.backend, variables))
        sender = Sender(endpoint, peer, options.library, options.device, options.peer_device)
        settings = {name: getattr(options, name) for name in _SETTINGS}
        report = Report(Machine.here(options.device), sender.receiver, settings)
        if _uses_gpu(options):
            report.notes.append(f"From {report.sender.memory} to {report.receiver.memory}.")
        if variables:
            report.notes.append(f"{SHARED_GPU_NOTE} That is what the nccl rows measure.")
        require_memory(cases, report.sender, report.receiver)

        table = Table(sys.stderr if options.json == "-" else sys.stdout, len(cases))
        try:
            table.heading(report, sender.explanation)
            _measure(sender, cases, options, deadline, report, table)
            sender.finish()
            table.footing(report)
            _check_results(report, options.min_gbps)
        except BaseException as error:
            report.error = describe(error)
            raise
        finally:
            table.erase_progress()
            _save(report, options)


def _uses_gpu(options: Namespace) -> bool:
    return {options.device, options.peer_device} != {CPU}


def choose_library(options: Namespace, cases: Sequence[Case] = ()) -> str:
    """Fails, before anything slow is imported, if this host lacks a GPU that is asked for."""
    if not _uses_gpu(options):
        if options.library == "cupy":
            raise UsageError("--library cupy needs a GPU on one side: add --device cuda.")
        return options.library or "numpy"
    gpus_here = {options.device, CPU if options.connect else options.peer_device} - {CPU}
    for device in sorted(gpus_here):
        require_gpu(device)
    library: str = options.library or gpu_library(bool(gpus_here))
    if library == "cupy" and options.device == CPU and not all(case.into for case in cases):
        raise UsageError(
            "CuPy's host arrays are NumPy's, which reach a GPU only in a buffer that is there. "
            "Choose workloads that have one, or --library torch."
        )
    return library


def _backends(options: Namespace) -> set[str]:
    backend = options.backend or os.environ.get("TENSORXFER_BACKEND", "")
    return set(backend.lower().replace(",", " ").split())


def _shares_gpu_under_nccl(options: Namespace) -> bool:
    shares_gpu = options.connect is None and options.device == options.peer_device != CPU
    return shares_gpu and "nccl" in _backends(options)


def _host(options: Namespace) -> str:
    """The receiver answers over the sender's connection, but a backend makes one of its own."""
    named = _backends(options) - {"auto", "shm", "tcp", "cuda_ipc", "nccl"}
    return host_facing(options.connect) if options.connect and named else LOOPBACK


def _is_time_boxed(options: Namespace) -> bool:
    """Only the default sweep has a time limit, and not with a GPU, which is slow to start."""
    given = options.maxbytes, options.stepfactor, options.iters, options.workloads
    return all(option is None for option in given) and not _uses_gpu(options)


def _cases(options: Namespace) -> list[Case]:
    if options.workloads:
        return [Case.of_workload(ALL_WORKLOADS[name]) for name in options.workloads]
    begin = options.minbytes or min(_BEGIN, options.maxbytes or _END)
    return sweep(begin, options.maxbytes or max(_END, begin), options.stepfactor or _FACTOR)


def _measure(
    sender: Sender,
    cases: list[Case],
    options: Namespace,
    deadline: float | None,
    report: Report,
    table: Table,
) -> None:
    warm_up = _WARM_UP if options.warmup_iters is None else Rounds(options.warmup_iters)
    timed = _TIMED if options.iters is None else Rounds(options.iters)
    for done, case in enumerate(cases, 1):
        began = time.monotonic()
        progress = functools.partial(table.row_progress, case.name)
        progress(0)
        report.results.append(sender.measure(case, warm_up, timed, options.check, progress))
        table.row(report.results[-1])
        now = time.monotonic()
        # The next size may take longer than this one by the sweep's factor.
        if deadline is not None and now + _FACTOR * (now - began) > deadline:
            report.skipped = [case.name for case in cases[done:]]
            return


def _check_results(report: Report, min_gbps: float | None) -> None:
    if wrong := [result.name for result in report.results if result.wrong_bytes]:
        raise BenchError(f"wrong bytes arrived in {', '.join(wrong)}.")
    if min_gbps is not None and report.fastest.gbps < min_gbps:
        raise BenchError(
            f"the fastest row, {report.fastest.name}, reached {report.fastest.gbps:.4g} GB/s, "
            f"under --min-gbps {min_gbps:g}."
        )


def _require_outputs(options: Namespace) -> None:
    if options.plot is not None:
        _plot.require(options.plot)
    require_writable(options.json)
    require_writable(options.plot)


def _save(report: Report, options: Namespace) -> None:
    try:
        write_json(options.json, report.document())
    finally:
        if options.plot and report.results:
            with writing(options.plot):
                _plot.draw(report, options.plot)
