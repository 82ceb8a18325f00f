"""Draws latency and throughput side by side, for `--plot`. Only this file needs matplotlib."""

from pathlib import Path
from typing import TYPE_CHECKING

from tensorxfer.bench._errors import UsageError
from tensorxfer.bench._report import Report
from tensorxfer.bench._sender import Result
from tensorxfer.bench._sizes import format_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_P50, _P99 = "#1f5fa8", "#e39a3b"


def require(path: str) -> None:
    """Fails before the run if `draw` would fail after it."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--plot {path}: end the name in one of {', '.join(_SUFFIXES)}.")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise UsageError('--plot needs matplotlib: pip install "tensorxfer[plot]".') from None


def draw(report: Report, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), dpi=150, layout="constrained")
    latency, throughput = figure.subplots(1, 2)
    latency.set(title="Latency of a round", ylabel="µs", yscale="log")
    throughput.set(title="Throughput at p50", ylabel="GB/s")
    (_bars if report.settings["workloads"] else _curves)(latency, throughput, report.results)
    latency.legend(frameon=False)
    throughput.set_ylim(bottom=0)
    for axes in latency, throughput:
        axes.set_axisbelow(True)
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    routes = ", ".join(sorted({result.route for result in report.results}))
    figure.suptitle(f"{report.title}, over {routes}")
    figure.savefig(path)


def _curves(latency: "Axes", throughput: "Axes", results: list[Result]) -> None:
    sizes = [result.bytes for result in results]
    latency.plot(sizes, [result.p50_us for result in results], ".-", color=_P50, label="p50")
    latency.plot(sizes, [result.p99_us for result in results], ".--", color=_P99, label="p99")
    throughput.plot(sizes, [result.gbps for result in results], ".-", color=_P50)
    labelled = sizes[:: len(sizes) // 7 + 1]
    for axes in latency, throughput:
        axes.set(xlabel="tensor size", xscale="log")
        axes.set_xticks(labelled, [format_size(size) for size in labelled])
        axes.set_xticks([], minor=True)


def _bars(latency: "Axes", throughput: "Axes", results: list[Result]) -> None:
    names = [f"{result.name}\n{format_size(result.bytes)}" for result in results]
    latency.bar(names, [r.p50_us for r in results], -0.4, align="edge", color=_P50, label="p50")
    latency.bar(names, [r.p99_us for r in results], 0.4, align="edge", color=_P99, label="p99")
    latency.set_ylim(bottom=1)
    throughput.bar_label(throughput.bar(names, [r.gbps for r in results], color=_P50), fmt="%.3g")
