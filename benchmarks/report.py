"""The results of a run, as Markdown tables for both the terminal and the docs.

This is imported before the run enters its network namespace, so it must start no threads: whatever
imports NumPy is imported where it is used.
"""

import math
import os
import platform
import re
from collections import defaultdict
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from benchmarks.libraries import LIBRARIES, SETTINGS
from benchmarks.pair import ROOT

PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".png")
BEGIN, END = "<!-- compare:begin -->", "<!-- compare:end -->"
BLOCK = re.compile(f"{BEGIN}.*?{END}", re.DOTALL)

CROWDED = "More busy processes than cores: `tiny` on 2 cores"
BACKEND_COSTS, POLL_COSTS, OTHER_COSTS = "Costs of the backends", "Idle peers", "Other costs"
BACKLOG_COSTS = "Many unfinished transfers: CPU time at both ends"

LABELS = LIBRARIES | {"memcpy": "memcpy"}
PEERS = [name for name in LIBRARIES if name not in ("tensorxfer", "mpi_packed")]
PACKAGES = ["tensorxfer", "torch", "mpi4py", "mpich", "nixl", "ucxx-cu13", "pyzmq"]

# How many times as fast as the best peer tensorxfer means to be. Packing by hand is judged apart.
TARGETS = {
    "same_host": {"tiny": 2, "batch": 4, "mid": 1, "bulk": 1.4, "fresh": 3, "weights": 1.4},
    "tcp": {"tiny": 2, "batch": 5, "mid": 1, "bulk": 1, "fresh": 1.5, "weights": 1},
    "no_direct": {"bulk": 0.9},
    "via_ucx": {"batch": 3, "128KiB": 0.9, "mid": 1, "16MiB": 1.2, "bulk": 1.2, "weights": 1.2},
    "via_nixl": {
        "batch": 3,
        "128KiB": 0.8,
        "mid": 0.9,
        "16MiB": 1,
        "bulk": 1,
        "fresh": 2,
        "weights": 1,
    },
}
PACKED_TARGETS = {"same_host": 1}


@dataclass
class Results:
    """Times are in seconds, and each is the better of its passes."""

    rounds: dict = field(default_factory=lambda: defaultdict(dict))  # [setting, workload][library]
    crowded: dict = field(default_factory=lambda: defaultdict(dict))  # [title][library]
    costs: dict = field(default_factory=lambda: defaultdict(list))  # [table]

    def add_round(self, setting, library, workload, seconds):
        _keep_better(self.rounds[setting, workload], library, seconds)

    def add_crowded(self, title, library, seconds):
        _keep_better(self.crowded[title], library, seconds)

    def add_cost(self, title, figure, target="", table=OTHER_COSTS):
        self.costs[table].append([title, figure, target])

    def times(self, setting):
        """A setting's times, by workload and then library."""
        borrowed = setting == "no_direct"
        return {
            name: (self.rounds.get(("same_host", name), {}) if borrowed else {}) | times
            for (its_setting, name), times in self.rounds.items()
            if its_setting == setting
        }


def _keep_better(times, library, seconds):
    times[library] = min(seconds, times.get(library, math.inf))


def duration(seconds):
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def tables(results):
    """Whatever was measured: `-k` may have left out any part."""
    return _joined(_sections(results))


def _sections(results):
    """Every table by its title, in the page's order. One with no results is empty."""
    sections = {title: _rounds(results, setting) for setting, title in SETTINGS.items()}
    for title in BACKEND_COSTS, POLL_COSTS, BACKLOG_COSTS, CROWDED, OTHER_COSTS:
        costs = [["", "measured", "target"], *results.costs[title]]
        sections[title] = _crowded(results) if title == CROWDED else costs
    return {title: _markdown(rows) if rows[1:] else "" for title, rows in sections.items()}


def _joined(sections):
    return "\n\n".join(f"### {title}\n\n{text}" for title, text in sections.items() if text)


def _rounds(results, setting):
    by_workload = results.times(setting)
    columns = by_workload.values()
    rows = [
        [label, *(duration(times[library]) if library in times else "" for times in columns)]
        for library, label in LABELS.items()
    ]
    targets = TARGETS[setting]
    best = [_speedup(times, PEERS, targets.get(name)) for name, times in by_workload.items()]
    packed = [_speedup(times, ["mpi_packed"], PACKED_TARGETS.get(setting)) for times in columns]
    rows += [["**speed-up on the best peer**", *best], ["**speed-up on packed MPI**", *packed]]
    return [["", *by_workload], *(row for row in rows if any(row[1:]))]


def _crowded(results):
    libraries = ["tensorxfer", "gloo"]
    return [["", *libraries, "speed-up"]] + [
        [
            title,
            *(duration(times[library]) if library in times else "" for library in libraries),
            _speedup(times, ["gloo"], target=1),
        ]
        for title, times in results.crowded.items()
    ]


def _speedup(times, rivals, target):
    theirs = [times[rival] for rival in rivals if rival in times]
    if not theirs or "tensorxfer" not in times:
        return ""
    ratio = min(theirs) / times["tensorxfer"]
    if target is None:
        return f"{ratio:.2f}"
    return f"{ratio:.2f} ({'target' if ratio >= target else 'misses'} {target})"


def _markdown(rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = (
        [title.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
        for title, *cells in [rows[0], rule, *rows[1:]]
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _filled_cells(text):
    """Of the table in this text, each as its row's title and its column's."""
    rows = [list(map(str.strip, line.split("|"))) for line in re.findall(r"(?m)^\|(.*)\|$", text)]
    return {
        (row[0], column)
        for row in rows[2:]
        for column, cell in zip(rows[0], row, strict=True)
        if cell
    }


def _machine():
    from cpuinfo import get_cpu_info

    return f"{len(os.sched_getaffinity(0))} cores of {get_cpu_info().get('brand_raw', 'a CPU')}"


def update_docs(results):
    """After part of a run, rewrite the tables that lose no figure by it. Return their titles."""
    page = PAGE.read_text()
    heading, *parts = re.split(r"\n\n### (.*)\n\n", BLOCK.search(page)[0].removesuffix(END).strip())
    old, new = dict(zip(parts[::2], parts[1::2], strict=True)), _sections(results)
    note = f"Measured in a run of its own, on {_machine()}."
    written = {
        title: f"{table}\n\n{note}"
        for title, table in new.items()
        if table and _filled_cells(table) >= _filled_cells(old.get(title, ""))
    }
    block = "\n\n".join([heading, _joined(dict.fromkeys(new) | old | written), END])
    PAGE.write_text(BLOCK.sub(lambda _: block, page))
    return list(written)


def write_docs(results):
    from benchmarks import chart

    chart.draw({SETTINGS[s]: results.times(s) for s in ("same_host", "tcp")}, LABELS, CHART)
    congestion_control = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    block = "\n\n".join(
        [
            BEGIN,
            f"![The speed of each library on each workload]({CHART.name})",
            f"Measured by `python -m pytest benchmarks --write-docs` on {_machine()}, "
            f"with Python {platform.python_version()},\n"
            f"{', '.join(f'{name} {version(name)}' for name in PACKAGES)}.\n"
            "In a round the tensors go one way and an 80-byte tensor comes back. Each time is the "
            "better of two medians,\nfrom separate passes. memcpy is one core copying within one "
            "process, with no reply. gloo always uses TCP.\n"
            f"TCP's congestion control is `{congestion_control}`, the machine's default.",
            tables(results),
            END,
        ]
    )
    PAGE.write_text(BLOCK.sub(lambda _: block, PAGE.read_text()))
