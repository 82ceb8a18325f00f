"""Carries out a soak: runs its rounds, checks for leaks, and writes its table and JSON."""

import contextlib
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tensorxfer.bench._errors import BenchError, describe
from tensorxfer.bench._machine import Machine
from tensorxfer.bench._output import Console, require_writable, timestamp, write_json
from tensorxfer.bench._soak.growth import LEAST_SAMPLES, Usage, growth
from tensorxfer.bench._soak.processes import SURVIVORS, Group, Process
from tensorxfer.bench._soak.supervisor import Supervisor
from tensorxfer.bench._soak.weights_supervisor import WeightsSupervisor
from tensorxfer.bench._weights.model import require_memory

_TOTALS = ("messages", "fetches", "writes", "bytes", "kills")
_SHARED_SETTINGS = ("kills", "seed", "backend", "timeout")
_SETTINGS = ("messages", "processes", *_SHARED_SETTINGS)
_JSON_VERSION = 1
_MAX_ROUNDS = 10
_SHORTEST_ROUND = 1000  # messages; a shorter round could end before every link is made
_ROW = "{:>9} {:>10} {:>9} {:>9} {:>6} {:>15} {:>9} {:>12}"

_WEIGHTS_TOTALS = "versions", "updates", "deltas", "relayed", "errors", "kills", "stops", "restarts"
_WEIGHTS_SETTINGS = ("size", "trainers", "workers", "tp", "changed", "steps", *_SHARED_SETTINGS)
_FEWEST_STEPS = 10  # in a round
_WEIGHTS_ROW = "{:>9} {:>8} {:>7} {:>6} {:>7} {:>6} {:>5} {:>5} {:>8} {:>17} {:>9} {:>12}"


@dataclass(frozen=True)
class _Round:
    """The totals at the end of a round, and the resources that each survivor held then."""

    seconds: float
    survivors: list[Usage]
    messages: int = 0
    fetches: int = 0
    writes: int = 0
    bytes: int = 0
    kills: int = 0

    def row(self) -> str:
        totals = self.messages, self.fetches, f"{self.bytes / 1e9:.2f}", self.kills
        return _ROW.format(f"{self.seconds:.1f}", *totals, *_usage_columns(self.survivors))


@dataclass
class _Report:
    machine: Machine
    settings: dict[str, Any]
    started: str = field(default_factory=timestamp)
    rounds: list[Any] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)
    error: str | None = None


def soak(options: Namespace) -> None:
    supervisor = Supervisor(options.backend, options.seed, options.timeout)
    with _reporting(supervisor, options, "soak", _SETTINGS, _TOTALS) as (console, report):
        supervisor.start(options.processes)
        _heading(console, report)
        _run_rounds(supervisor, options, console, report.rounds)
        supervisor.close()
        for number in range(SURVIVORS):
            samples = [each.survivors[number] for each in report.rounds]
            _require_no_growth(f"process {number}", samples, peers=options.processes - 1)
        console.notes(_verdict(len(report.rounds)))


def soak_weights(options: Namespace) -> None:
    require_memory(options.size, options.workers, options.tp)
    supervisor = WeightsSupervisor(options)
    reporting = _reporting(supervisor, options, "weights-soak", _WEIGHTS_SETTINGS, _WEIGHTS_TOTALS)
    with reporting as (console, report):
        supervisor.start()
        _weights_heading(console, report)
        samples = _run_weights_rounds(supervisor, options, console, report.rounds)
        supervisor.close()
        peers = options.trainers + options.workers - 1
        for process, usage in samples.items():
            # Whether a snapshot or a delta is held when a round ends is a matter of timing.
            _require_no_growth(process.name, usage, peers, spare_bytes=2 * options.size)
        console.notes(_verdict(len(report.rounds)))


@contextlib.contextmanager
def _reporting(
    group: Group, options: Namespace, name: str, settings: Sequence[str], totals: Sequence[str]
) -> Iterator[tuple[Console, _Report]]:
    """However the soak ends, this kills its processes and writes its JSON."""
    require_writable(options.json)
    console = Console(sys.stderr if options.json == "-" else sys.stdout)
    report = _Report(Machine.here(), {each: getattr(options, each) for each in settings})
    try:
        yield console, report
    except BaseException as error:
        report.error = describe(error)
        raise
    finally:
        group.kill_all()
        console.erase_progress()
        report.totals = {each: group.totals[each] for each in totals}
        document = {"format": f"tensorxfer-{name}", "version": _JSON_VERSION, **asdict(report)}
        write_json(options.json, document)


def _heading(console: Console, report: _Report) -> None:
    console.notes(
        f"tensorxfer {report.machine.tensorxfer}, {report.settings['processes']} processes on "
        f"{report.machine.host}, seed {report.settings['seed']}",
        "The last three columns are of the two processes that are never killed, at rest.",
    )
    titles = "seconds", "messages", "fetches", "GB", "kills", "MiB", "threads", "descriptors"
    console.line("#" + _ROW.format(*titles)[1:])


def _run_rounds(
    supervisor: Supervisor, options: Namespace, console: Console, rounds: list[_Round]
) -> None:
    def show_progress() -> None:
        checked = supervisor.totals["messages"]
        console.progress(min(checked / options.messages, 1), f"{checked} messages")

    count = min(max(options.messages // _SHORTEST_ROUND, 1), _MAX_ROUNDS)
    began = time.monotonic()
    for done in range(1, count + 1):
        messages, kills = options.messages * done // count, options.kills * done // count
        supervisor.run_until(messages, kills, show_progress)
        survivors = supervisor.measure(supervisor.processes[:SURVIVORS])
        rounds.append(_Round(time.monotonic() - began, survivors, **supervisor.totals))
        console.line(rounds[-1].row())


def _weights_heading(console: Console, report: _Report) -> None:
    settings = Namespace(**report.settings)
    console.notes(
        f"tensorxfer {report.machine.tensorxfer}, {settings.trainers} trainer ranks and "
        f"{settings.workers} workers on {report.machine.host}, seed {settings.seed}",
        "The last three columns are of the leader and the workers that are never killed, at rest.",
    )
    titles = "seconds", *_WEIGHTS_TOTALS, "MiB", "threads", "descriptors"
    console.line("#" + _WEIGHTS_ROW.format(*titles)[1:])


def _run_weights_rounds(
    supervisor: WeightsSupervisor, options: Namespace, console: Console, rounds: list[Any]
) -> dict[Process, list[Usage]]:
    """Returns the measurements of each process that was measured in the last round."""
    count = min(max(options.steps // _FEWEST_STEPS, 1), _MAX_ROUNDS)
    samples: dict[Process, list[Usage]] = {}
    began = time.monotonic()
    for done in range(count):
        console.progress(done / count, f"{supervisor.totals['versions']} versions")
        steps, faults = (
            total * (done + 1) // count - total * done // count
            for total in (options.steps, options.kills)
        )
        # The last leader lives for half of the run, so that its growth can show.
        measured = supervisor.run_round(steps, faults, spare_leader=done >= count / 2)
        usage = supervisor.measure(measured)
        samples = {p: [*samples.get(p, ()), u] for p, u in zip(measured, usage, strict=True)}
        seconds = time.monotonic() - began
        totals = {name: supervisor.totals[name] for name in _WEIGHTS_TOTALS}
        rounds.append({"seconds": seconds, "leader": usage[0], "survivors": usage[1:], **totals})
        columns = f"{seconds:.1f}", *totals.values(), *_usage_columns(usage)
        console.line(_WEIGHTS_ROW.format(*columns))
    return samples


def _usage_columns(usage: list[Usage]) -> list[str]:
    held = [(f"{each.memory / 2**20:.1f}", each.threads, each.descriptors) for each in usage]
    return [" ".join(map(str, column)) for column in zip(*held, strict=True)]


def _require_no_growth(name: str, samples: list[Usage], peers: int, spare_bytes: int = 0) -> None:
    if grown := ", ".join(growth(samples, peers, spare_bytes)):
        raise BenchError(f"leak: in {name}, {grown}.")


def _verdict(rounds: int) -> str:
    if rounds < LEAST_SAMPLES:
        return "Passed: no wrong byte, hang or crash. The run was too short to show growth."
    return "Passed: no wrong byte, hang, crash or growth."
