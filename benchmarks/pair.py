"""A pair of new processes that run the same function, one as the sender and one as the receiver.

The parent controls them over Unix sockets, so that only the library under test uses loopback.
"""

import multiprocessing
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
TIMEOUT = 120  # seconds of silence before a side counts as hung

# Importing torch takes longer than most cases, so a fork server imports it once for all pairs.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch"])


@dataclass
class Side:
    """One process of a pair, as seen by the function that runs in that process."""

    rank: int
    directory: Path  # shared with the other side
    parent: Connection
    adapter: Any = None  # the library under test, kept from one call to the next

    @property
    def sends(self) -> bool:
        return self.rank == 0

    def swap(self, value: Any = None) -> Any:
        """Wait for the other side, and exchange values with it."""
        self.parent.send((False, value))
        return self.parent.recv()


class Pair:
    def __init__(self, *, mpiexec: bool = False):
        self._sides: list[Connection] = []
        with ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            paths = [Path(directory, str(rank)) for rank in range(2)]
            listeners = [
                stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
                for path in paths
            ]
            if mpiexec:
                stack.enter_context(_mpi_ranks(paths))
            else:
                for path in paths:
                    stack.enter_context(forked(_serve, path))
            for listener in listeners:
                listener.settimeout(TIMEOUT)
                self._sides.append(stack.enter_context(Connection(listener.accept()[0].detach())))
            self.close = stack.pop_all().close

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call `function(side, *args)` in both processes; return the results, sender first."""
        for side in self._sides:
            side.send((function, args))
        while True:
            finished, values = zip(*self._receive_from_both(), strict=True)
            if all(finished):
                return list(values)
            for side, value in zip(self._sides, reversed(values), strict=True):
                side.send(value)

    def _receive_from_both(self) -> list[Any]:
        # Wait for both at once: if one side dies, the other may never answer.
        received = {}
        while silent := [side for side in self._sides if side not in received]:
            if not (ready := wait(silent, TIMEOUT)):
                raise TimeoutError(f"a side has been silent for {TIMEOUT} s")
            try:
                received |= {side: side.recv() for side in ready}
            except (EOFError, ConnectionError):
                raise RuntimeError("a side died: see the captured stderr") from None
        return [received[side] for side in self._sides]


@contextmanager
def forked(function: Callable[..., None], *args: Any) -> Iterator[None]:
    """Run a function in a new process, which is killed when the `with` block ends."""
    process = FORKS.Process(target=function, args=args)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


@contextmanager
def _mpi_ranks(paths: list[Path]) -> Iterator[None]:
    first, second = (["-n", "1", sys.executable, "-m", __name__, path] for path in paths)
    command = [Path(sys.executable).with_name("mpiexec"), *first, ":", *second]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL) as launcher:
        try:
            yield
        finally:
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(5)  # idle ranks exit by themselves, with no error message
            launcher.terminate()  # mpiexec passes the signal on to its ranks


def _serve(path: Path) -> None:
    side = Side(int(path.name), path.parent, Client(str(path)))
    while True:
        try:
            function, args = side.parent.recv()
        except EOFError:
            return
        side.parent.send((True, function(side, *args)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
