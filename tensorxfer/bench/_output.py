"""Writes a command's output: lines, a progress bar below them on a terminal, and files."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TextIO

from tensorxfer.bench._errors import BenchError, UsageError

_BAR_WIDTH = 30
_ERASE_LINE = "\r\x1b[K"


class Console:
    def __init__(self, out: TextIO) -> None:
        self._out = out
        self._has_bar = os.isatty(2) and os.environ.get("TERM") != "dumb"

    def line(self, text: str) -> None:
        self.erase_progress()
        print(text, file=self._out, flush=True)

    def notes(self, *lines: str) -> None:
        self.line("\n".join(f"# {line}" for line in lines))

    def progress(self, fraction: float, label: str) -> None:
        if self._has_bar:
            bar = f"[{'=' * round(fraction * _BAR_WIDTH):<{_BAR_WIDTH}}] {fraction:4.0%}  {label}"
            columns = os.get_terminal_size(2).columns or 80
            self._draw(bar[: columns - 1])  # a line that wrapped could not be erased

    def erase_progress(self) -> None:
        if self._has_bar:
            self._draw("")

    def _draw(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone
            print(_ERASE_LINE + text, end="", file=sys.stderr, flush=True)


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def require_writable(name: str | None) -> None:
    """Fails before a run if this file could not be written after it. Does not change it."""
    if name is None or name == "-":
        return
    path = Path(name)
    try:
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        elif path.is_dir() or not os.access(path, os.W_OK):
            path.open("a").close()  # raises with the system's own reason
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}.") from None


@contextlib.contextmanager
def writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BenchError(f"cannot write {name}: {error.strerror}.") from None


def write_json(name: str | None, document: dict[str, Any]) -> None:
    text = json.dumps(document, indent=2)
    if name == "-":
        print(text, flush=True)
    elif name is not None:
        with writing(name):
            Path(name).write_text(f"{text}\n")
