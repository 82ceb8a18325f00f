"""The comparison as a picture: a panel for each setting and workload, a bar for each library."""

from matplotlib.figure import Figure

from benchmarks.report import duration
from tensorxfer.bench.workloads import WORKLOADS

COLOURS = {"tensorxfer": "#1f6feb", "memcpy": "#dde1e6"}
PEER_COLOUR = "#8c959f"


def draw(settings, labels, path):
    """`settings` holds times by the setting's title, then workload, then library."""
    figure = Figure(figsize=(12, 6), layout="constrained")
    figure.supxlabel("Rounds per second, scaled within each panel: longer is faster", size=10)
    for row, (title, by_workload) in zip(
        figure.subfigures(len(settings)), settings.items(), strict=True
    ):
        row.suptitle(title, x=0.005, ha="left", weight="bold")
        libraries = [name for name in labels if any(name in t for t in by_workload.values())]
        panels = row.subplots(1, len(WORKLOADS), sharey=True)
        for axes, workload in zip(panels, WORKLOADS.values(), strict=True):
            _panel(axes, libraries, by_workload.get(workload.name, {}))
            axes.set_title(f"{workload.name}\n{workload.summary.split(', into')[0]}", size=9)
        panels[0].set_yticks(range(len(libraries)), [labels[name] for name in libraries])
        panels[0].invert_yaxis()
    figure.savefig(path, dpi=130)


def _panel(axes, libraries, times):
    # memcpy does not set the scale: on small tensors, every other bar would be too short to read.
    fastest = min((time for name, time in times.items() if name != "memcpy"), default=1)
    for position, name in enumerate(libraries):
        if name in times:
            length = fastest / times[name]
            axes.barh(position, length, color=COLOURS.get(name, PEER_COLOUR))
            axes.text(min(length, 1) + 0.04, position, duration(times[name]), va="center", size=8)
    axes.set(xlim=(0, 1.55), xticks=[])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
