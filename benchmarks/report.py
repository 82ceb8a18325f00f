"""The results of a run, as Markdown tables for both the terminal and the docs.

This module is imported before the run enters its network namespace, which only a process with one
thread can do. NumPy starts threads, so modules that import NumPy are imported where they are used.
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
WEIGHTS_BEGIN, WEIGHTS_END = "<!-- weights:begin -->", "<!-- weights:end -->"
MARKERS = [(BEGIN, END), (WEIGHTS_BEGIN, WEIGHTS_END)]

CROWDED = "More busy processes than cores: `tiny` on 2 cores"
BACKEND_COSTS, POLL_COSTS, OTHER_COSTS = "Costs of the backends", "Idle peers", "Other costs"
BACKLOG_COSTS = "Many unfinished transfers: CPU time at both ends"
VALUES_AND_SERVERS = "Codecs and wildcards"
PAGES = "Pages of a KV cache, on one host"
ROWS = "Rows of a replay buffer"
SHARED = "A new shared tensor and a reply"
FLOWS = "TCP where each flow is limited, or delayed"
BARE_TCP = "TCP against bare sockets"
COST_TABLES = [PAGES, ROWS, SHARED, FLOWS, BARE_TCP]
COST_TABLES += [BACKEND_COSTS, POLL_COSTS, BACKLOG_COSTS, VALUES_AND_SERVERS]

WEIGHTS_FAN_OUT = "Many workers, on links of 200 Mbit/s"
WEIGHTS_DELTAS = "Deltas, on links of 200 Mbit/s"
WEIGHTS_RESHARDING = "FSDP2 to tensor parallelism, on one host"
WEIGHTS_SMALL = "Many small tensors: CPU time at both ends"
WEIGHTS_MEMORY = "A worker's extra peak memory"
WEIGHTS_PRETRAINED = "SmolLM2-135M under AdamW, on links of 200 Mbit/s"
WEIGHTS_AT_SCALE = "A simulation of 256 trainer ranks and 1,024 workers"
VERL = "verl's checkpoint engines, on one host"
TORCHRL = "TorchRL's weight sync schemes, on one host"
WEIGHTS_TABLES = [WEIGHTS_FAN_OUT, WEIGHTS_DELTAS, WEIGHTS_RESHARDING, WEIGHTS_SMALL]
WEIGHTS_TABLES += [WEIGHTS_MEMORY, WEIGHTS_PRETRAINED, VERL, TORCHRL, WEIGHTS_AT_SCALE]

LABELS = LIBRARIES | {"memcpy": "memcpy"}
# Packed MPI has a row of ratios to itself, because its user packs the tensors by hand.
PEERS = [name for name in LIBRARIES if name not in ("tensorxfer", "mpi_packed")]
PACKAGES = ["tensorxfer", "torch", "mpi4py", "mpich", "nixl", "ucxx-cu13", "pyzmq"]
PACKAGES += ["iceoryx2", "mooncake-transfer-engine-non-cuda"]


@dataclass
class Results:
    """The measurements of a run. Each time is in seconds, and is the lower of its passes."""

    rounds: dict = field(default_factory=lambda: defaultdict(dict))  # [setting, workload][library]
    crowded: dict = field(default_factory=lambda: defaultdict(dict))  # [title][library]
    costs: dict = field(default_factory=lambda: defaultdict(dict))  # [table][title][column]

    def add_round(self, setting, library, workload, seconds):
        _keep_better(self.rounds[setting, workload], library, seconds)

    def add_crowded(self, title, library, seconds):
        _keep_better(self.crowded[title], library, seconds)

    def add_cost(self, title, figure, table=OTHER_COSTS):
        self.add_row(table, title, {"measured": figure})

    def add_row(self, table, title, figures):
        """`figures` maps the titles of columns to their cells."""
        self.costs[table].setdefault(title, {}).update(figures)

    def times(self, setting):
        """A setting's times, by workload and then library."""
        # Only tensorxfer runs in no_direct. It is compared with the others' same-host times.
        from_same_host = setting == "no_direct"
        return {
            name: (self.rounds.get(("same_host", name), {}) if from_same_host else {}) | times
            for (its_setting, name), times in self.rounds.items()
            if its_setting == setting
        }


def _keep_better(times, library, seconds):
    times[library] = min(seconds, times.get(library, math.inf))


def duration(seconds):
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def tables(results):
    """The tables of whatever was measured. `-k` may have left out any part."""
    return _joined(_sections(results))


def _sections(results):
    """Every table by its title, in the page's order. A table with no results is empty."""
    sections = {title: _rounds(results, setting) for setting, title in SETTINGS.items()}
    for title in *COST_TABLES, CROWDED, OTHER_COSTS, *WEIGHTS_TABLES:
        sections[title] = _crowded(results) if title == CROWDED else _costs(results.costs[title])
    return {title: _markdown(rows) if rows[1:] else "" for title, rows in sections.items()}


def _sections_after(begin, results):
    """The tables that belong in the block that this marker begins."""
    return {
        title: table
        for title, table in _sections(results).items()
        if (title in WEIGHTS_TABLES) == (begin == WEIGHTS_BEGIN)
    }


def _joined(sections):
    return "\n\n".join(f"### {title}\n\n{text}" for title, text in sections.items() if text)


def _rounds(results, setting):
    by_workload = results.times(setting)
    columns = by_workload.values()
    rows = [
        [label, *(duration(times[library]) if library in times else "" for times in columns)]
        for library, label in LABELS.items()
    ]
    rows += [
        ["**speed-up over the best peer**", *(_speedup(times, PEERS) for times in columns)],
        ["**speed-up over packed MPI**", *(_speedup(times, ["mpi_packed"]) for times in columns)],
    ]
    return [["", *by_workload], *(row for row in rows if any(row[1:]))]


def _costs(rows):
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    return [["", *columns]] + [
        [title, *(cells.get(column, "") for column in columns)] for title, cells in rows.items()
    ]


def _crowded(results):
    libraries = ["tensorxfer", "gloo"]
    return [["", *libraries, "speed-up"]] + [
        [
            title,
            *(duration(times[library]) if library in times else "" for library in libraries),
            _speedup(times, ["gloo"]),
        ]
        for title, times in results.crowded.items()
    ]


def _speedup(times, peers):
    """The fastest peer's time divided by tensorxfer's, or "" if either was not measured."""
    peer_times = [times[peer] for peer in peers if peer in times]
    if not peer_times or "tensorxfer" not in times:
        return ""
    return f"{min(peer_times) / times['tensorxfer']:.2f}"


def _markdown(rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = (
        [title.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
        for title, *cells in [rows[0], rule, *rows[1:]]
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _filled_cells(text):
    """The non-empty cells of the table in `text`, each as (row title, column title)."""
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


def block_between(begin, end):
    """The page's text from the first marker up to the second, or None if it lacks either."""
    found = PAGE.exists() and re.search(f"{begin}.*?(?={end})", PAGE.read_text(), re.DOTALL)
    return found[0] if found else None


def _replace_block(begin, end, *paragraphs):
    block = "".join(f"{paragraph}\n\n" for paragraph in paragraphs if paragraph)
    PAGE.write_text(PAGE.read_text().replace(block_between(begin, end), block))


def update_docs(results):
    """After a partial run, rewrite the tables that it measured in full. Return their titles."""
    note = f"Measured separately from the other tables, on {_machine()}."
    return [title for markers in MARKERS for title in _update_block(results, *markers, note)]


def _update_block(results, begin, end, note):
    heading, *parts = re.split(r"\n\n### (.*)\n\n", block_between(begin, end).strip())
    old, new = dict(zip(parts[::2], parts[1::2], strict=True)), _sections_after(begin, results)
    written = {
        title: f"{table}\n\n{note}"
        for title, table in new.items()
        if table and _filled_cells(table) >= _filled_cells(old.get(title, ""))
    }
    _replace_block(begin, end, heading, _joined(dict.fromkeys(new) | old | written))
    return list(written)


def write_docs(results):
    from benchmarks import chart

    chart.draw({SETTINGS[s]: results.times(s) for s in ("same_host", "tcp")}, LABELS, CHART)
    congestion_control = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    _replace_block(
        BEGIN,
        END,
        BEGIN,
        f"![The speed of each library on each workload]({CHART.name})",
        f"Measured by `python -m pytest benchmarks --write-docs` on {_machine()}, "
        f"with Python {platform.python_version()},\n"
        f"{', '.join(f'{name} {version(name)}' for name in PACKAGES)}.\n"
        f"TCP's congestion control is `{congestion_control}`, the machine's default.",
        _joined(_sections_after(BEGIN, results)),
    )
    weights = _joined(_sections_after(WEIGHTS_BEGIN, results))
    _replace_block(WEIGHTS_BEGIN, WEIGHTS_END, WEIGHTS_BEGIN, weights)
