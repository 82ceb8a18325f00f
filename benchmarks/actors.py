"""An object in a new process, for benchmarks that need more processes than a `Pair` has.

The parent calls the object's methods over a Unix socket, so the calls put nothing on the network.
"""

import traceback
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.pair import FORKS, TIMEOUT


class Actor:
    """Holds `cls(ip, *args)`, on a host of a `Network` or else here on loopback.

    The constructor does not wait for the object's, so that the ranks of a group can meet in theirs.
    """

    def __init__(self, cls: type, *args: Any, host: Any = None):
        self.host = host
        self._connection, far_end = FORKS.Pipe()
        place = (host.pid, host.ip) if host else (None, "127.0.0.1")
        self._process = FORKS.Process(target=_serve, args=(far_end, *place, cls, args))
        with far_end:
            self._process.start()

    def start(self, method: str, *args: Any, **options: Any) -> None:
        """Start a call, whose outcome `result` gives."""
        self._connection.send((method, args, options))

    def result(self) -> Any:
        if not self._connection.poll(TIMEOUT):
            raise TimeoutError(f"an actor has been silent for {TIMEOUT} s")
        try:
            value, trace = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError("an actor died: see the captured stderr") from None
        if trace:
            raise RuntimeError(f"an actor failed:\n{trace}")
        return value

    def run(self, method: str, *args: Any, **options: Any) -> Any:
        self.start(method, *args, **options)
        return self.result()

    def close(self) -> None:
        """Kill the process."""
        self._process.kill()
        self._process.join()
        self._connection.close()


def start_all(actors: Iterable[Actor], method: str, *args: Any, **options: Any) -> None:
    for actor in actors:
        actor.start(method, *args, **options)


def results_of(actors: Iterable[Actor]) -> list[Any]:
    return [actor.result() for actor in actors]


def run_all(actors: list[Actor], method: str, *args: Any, **options: Any) -> list[Any]:
    """Call a method of all the actors at once, and return their results."""
    start_all(actors, method, *args, **options)
    return results_of(actors)


def _serve(parent: Connection, host_pid: int | None, ip: str, cls: type, args: tuple) -> None:
    if host_pid:
        from tests.support.hosts import enter

        enter(host_pid)
    target = cls(ip, *args)
    while True:
        try:
            method, args, options = parent.recv()
        except EOFError:
            return
        try:
            parent.send((getattr(target, method)(*args, **options), None))
        except Exception:
            parent.send((None, traceback.format_exc()))
