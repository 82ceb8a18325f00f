"""The failures that the command reports in one line, rather than with a traceback."""

from tensorxfer import TransferError


class BenchError(Exception):
    """The run failed."""


class UsageError(BenchError):
    """The command line asks for something that cannot be done."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the command to stop."""

    def __init__(self, signal: int) -> None:
        super().__init__("interrupted.")
        self.signal = signal


EXPECTED = (BenchError, Interrupted, TransferError, OSError, MemoryError, ValueError)


def describe(error: BaseException) -> str:
    if isinstance(error, BrokenPipeError):
        return "the output was closed before the run ended."
    if isinstance(error, MemoryError):
        return "out of memory. Choose smaller sizes, or raise the limit (ulimit -v)."
    return " ".join(str(error).split())


def exit_code(error: BaseException) -> int:
    if isinstance(error, Interrupted):
        return 128 + error.signal
    # The library raises ValueError for a wrong argument, and its arguments are the user's.
    return 2 if isinstance(error, UsageError | ValueError) else 1
