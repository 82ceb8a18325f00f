"""Prints a run's table, row by row, with a progress bar below it on a terminal."""

from typing import TextIO

from tensorxfer.bench._output import Console
from tensorxfer.bench._protocol import REPLY
from tensorxfer.bench._report import Report
from tensorxfer.bench._sender import Result

_ROW = "{:>10} {:>12} {:>8} {:>11} {:>11} {:>11} {:>9}  {:<11} {}"


class Table(Console):
    def __init__(self, out: TextIO, rows: int) -> None:
        super().__init__(out)
        self._rows, self._done = rows, 0

    def heading(self, report: Report, explanation: list[str]) -> None:
        self.notes(
            report.title,
            *explanation,
            *report.notes,
            f"Latency is a whole round: the tensors go one way, and {REPLY.nbytes} bytes return.",
            "Cold is the first round, which meets new memory. p50 and p99 follow the warm-up.",
            "GB/s is the tensors' bytes over the p50 latency, in 10^9 bytes a second.",
        )
        latencies = "cold (us)", "p50 (us)", "p99 (us)"
        titles = "case", "bytes", "rounds", *latencies, "GB/s", "route", "check"
        self.line("#" + _ROW.format(*titles)[1:])

    def row(self, result: Result) -> None:
        self._done += 1
        check = "ok" if result.checked_rounds else "off"
        self.line(
            _ROW.format(
                result.name,
                result.bytes,
                result.rounds,
                f"{result.cold_us:.1f}",
                f"{result.p50_us:.1f}",
                f"{result.p99_us:.1f}",
                f"{result.gbps:.4f}",
                result.route + " direct" * result.direct_copy,
                f"{result.wrong_bytes} WRONG" if result.wrong_bytes else check,
            )
        )

    def footing(self, report: Report) -> None:
        if report.skipped:
            self.notes(f"Out of time before {report.skipped[0]}. Give -e to measure every size.")
        self.notes(f"Fastest: {report.fastest.gbps:.4g} GB/s, at {report.fastest.name}.")

    def row_progress(self, name: str, fraction: float) -> None:
        """Shows that this fraction of the next row is done."""
        self.progress((self._done + fraction) / self._rows, name)
