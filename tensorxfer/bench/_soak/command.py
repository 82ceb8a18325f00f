"""Carries out a soak: runs its rounds, checks for leaks, and writes its table and JSON."""

import sys
import time
from argparse import Namespace
from dataclasses import asdict, dataclass, field
from typing import Any

from tensorxfer.bench._errors import BenchError, describe
from tensorxfer.bench._machine import Machine
from tensorxfer.bench._output import Console, require_writable, timestamp, write_json
from tensorxfer.bench._soak.growth import LEAST_SAMPLES, Usage, growth
from tensorxfer.bench._soak.supervisor import SURVIVORS, Supervisor

_TOTALS = ("messages", "fetches", "writes", "bytes", "kills")
_SETTINGS = ("messages", "kills", "processes", "seed", "backend", "timeout")
_JSON_VERSION = 1
_MAX_ROUNDS = 10
_SHORTEST_ROUND = 1000  # messages; a shorter round could end before every link is made
_ROW = "{:>9} {:>10} {:>9} {:>9} {:>6} {:>15} {:>9} {:>12}"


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
        held = [(f"{u.memory / 2**20:.1f}", u.threads, u.descriptors) for u in self.survivors]
        columns = (" ".join(map(str, column)) for column in zip(*held, strict=True))
        totals = self.messages, self.fetches, f"{self.bytes / 1e9:.2f}", self.kills
        return _ROW.format(f"{self.seconds:.1f}", *totals, *columns)


@dataclass
class _Report:
    machine: Machine
    settings: dict[str, Any]
    started: str = field(default_factory=timestamp)
    rounds: list[_Round] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)
    error: str | None = None


def soak(options: Namespace) -> None:
    require_writable(options.json)
    console = Console(sys.stderr if options.json == "-" else sys.stdout)
    report = _Report(Machine.here(), {name: getattr(options, name) for name in _SETTINGS})
    supervisor = Supervisor(options.backend, options.seed, options.timeout)
    try:
        supervisor.start(options.processes)
        _heading(console, report)
        _run_rounds(supervisor, options, console, report.rounds)
        supervisor.close()
        console.notes(_check_growth(report.rounds, peers=options.processes - 1))
    except BaseException as error:
        report.error = describe(error)
        raise
    finally:
        supervisor.kill_all()
        console.erase_progress()
        report.totals = {name: supervisor.totals[name] for name in _TOTALS}
        document = {"format": "tensorxfer-soak", "version": _JSON_VERSION, **asdict(report)}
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
        survivors = supervisor.measure_survivors()
        rounds.append(_Round(time.monotonic() - began, survivors, **supervisor.totals))
        console.line(rounds[-1].row())


def _check_growth(rounds: list[_Round], peers: int) -> str:
    for number in range(SURVIVORS):
        if grown := ", ".join(growth([each.survivors[number] for each in rounds], peers)):
            raise BenchError(f"leak: in process {number}, {grown}.")
    if len(rounds) < LEAST_SAMPLES:
        return "Passed: no wrong byte, hang or crash. The run was too short to show growth."
    return "Passed: no wrong byte, hang, crash or growth."
