"""The entry point: runs what was asked for, and turns a failure into one line and an exit code."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence

from tensorxfer.bench._doctor import doctor
from tensorxfer.bench._errors import EXPECTED, Interrupted, describe, exit_code
from tensorxfer.bench._listen import listen
from tensorxfer.bench._options import parse
from tensorxfer.bench._run import run
from tensorxfer.bench._soak.command import soak, soak_weights
from tensorxfer.bench._weights.command import weights


def main(argv: Sequence[str] | None = None) -> int:
    # A cancelled CI job or a dropped ssh connection keeps its results, as Ctrl-C does.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    try:
        options = parse(argv)
        if options.command == "doctor":
            doctor()
        elif options.command == "soak":
            (soak_weights if options.weights else soak)(options)
        elif options.command == "weights":
            weights(options)
        elif options.listen:
            host, port = options.listen
            listen(host, port, options.backend)
        else:
            run(options)
        print(end="", flush=True)  # so that a closed pipe shows here
    except EXPECTED as error:
        with contextlib.suppress(OSError):
            print(f"tensorxfer-bench: {describe(error)}", file=sys.stderr, flush=True)
        return exit_code(error)
    finally:
        _flush_or_drop_output()
    return 0


def _interrupt(number: int, frame: object) -> None:
    raise Interrupted(number)


def _flush_or_drop_output() -> None:
    """Python would flush it again at exit, and complain at length if that failed."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
