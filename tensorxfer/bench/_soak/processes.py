"""Starts a soak's processes, follows their tasks, and detects hangs and crashes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping
from multiprocessing.connection import Connection, wait

from tensorxfer.bench._errors import BenchError, UsageError
from tensorxfer.bench._soak.growth import Usage
from tensorxfer.bench._soak.member import CLOSE, QUIESCE, START, Begun, Done, Lost, Task

SURVIVORS = 2  # processes that are never killed, so that a connection lasts the whole run too
_TICK_SECONDS = 0.2
_STARTING_SECONDS = 60.0  # on top of the timeout, since imports can be slow
_EXIT_SECONDS = 2.0  # how long to wait for a process that may be exiting


class Process:
    def __init__(self, name: str, command: list[str], variables: Mapping[str, str] = {}) -> None:
        self.name = name
        self.address: str | None = None
        self.usage: Usage | None = None
        self.finished_tasks = 0
        self.killed = False
        # Its unfinished tasks, each with the time from which its timeout counts.
        self.tasks: dict[Task, float] = {START: time.monotonic() + _STARTING_SECONDS}
        parent_end, child_end = socket.socketpair()
        with child_end:
            self.child = subprocess.Popen(
                command,
                stdin=child_end.fileno(),
                stdout=sys.stderr,
                # malloc_trim leaves tens of MiB in glibc's secondary arenas, by chance.
                env={**os.environ, "MALLOC_ARENA_MAX": "1", **variables},
                # Ctrl-C is for the supervisor alone. A session of its own would escape `nice`.
                preexec_fn=os.setpgrp,
            )
        self.pipe = Connection(parent_end.detach())

    def command(self, task: Task) -> None:
        self.tasks[task] = max(time.monotonic(), self.tasks.get(START, 0))
        with contextlib.suppress(OSError):  # reading from it will tell what has happened
            self.pipe.send(task)

    def ends_soon(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(_EXIT_SECONDS)
        return self.child.returncode is not None

    def crash(self) -> BenchError:
        status = self.child.returncode
        how = (
            f"exit code {status}"
            if status >= 0
            else f"signal {-status} ({signal.strsignal(-status)})"
        )
        return BenchError(f"crash: {self.name} ended with {how}.")


class Group:
    """The processes that are running, and the totals of what they have reported."""

    def __init__(self, timeout: float) -> None:
        self.processes: list[Process] = []
        self.totals = Counter[str]()
        self._timeout = timeout
        self._killed: set[str | None] = set()

    def measure(self, processes: list[Process]) -> list[Usage]:
        """Lets every process come to rest, and returns what these hold then."""
        for process in self.processes:
            process.command(QUIESCE)
        self.finish_tasks()
        return [process.usage for process in processes if process.usage]

    def close(self) -> None:
        for process in self.processes:
            process.command(CLOSE)
        self.finish_tasks()

    def kill(self, victim: Process) -> None:
        self.handle_events(seconds=0)  # a loss that came before the kill is not excused by it
        victim.child.kill()
        victim.killed = True
        self._killed.add(victim.address)
        while victim in self.processes:  # it may have reported a failure before it died
            self._handle_event(victim)

    def kill_all(self) -> None:
        for process in self.processes:
            process.child.kill()
        for process in self.processes:
            process.child.wait()

    def finish_tasks(self) -> None:
        while any(process.tasks for process in self.processes):
            self.handle_events()

    def handle_events(self, seconds: float = _TICK_SECONDS) -> None:
        wait([process.pipe for process in self.processes], seconds)
        for process in list(self.processes):
            while process in self.processes and process.pipe.poll():
                self._handle_event(process)
        self._look_for_hangs()

    def _handle_event(self, process: Process) -> None:
        try:
            event = process.pipe.recv()
        except (EOFError, OSError):
            self._reap(process)
            return
        match event:
            case Begun(task):
                process.tasks[task] = time.monotonic()
            case Done(task, result):
                process.tasks.pop(task, None)
                process.finished_tasks += 1
                if isinstance(result, Counter):
                    self.totals.update(result)
                elif isinstance(result, Usage):
                    process.usage = result
                elif task == START:
                    process.address = result
            case Lost(address, what) if address not in self._killed:
                peer = next((each for each in self.processes if each.address == address), None)
                if peer and peer.ends_soon():
                    raise peer.crash()
                name = peer.name if peer else "a peer"
                raise BenchError(f"loss: {name} is alive, yet in {process.name}: {what}")
            case UsageError():
                raise event
            case BenchError():
                raise BenchError(f"{event} (Found by {process.name}.)")

    def _reap(self, process: Process) -> None:
        expected = -signal.SIGKILL if process.killed else 0 if CLOSE in process.tasks else None
        if process.child.wait() != expected:
            raise process.crash()
        process.pipe.close()
        self.processes.remove(process)

    def _look_for_hangs(self) -> None:
        overdue = time.monotonic() - self._timeout
        stuck = [
            f"{process.name} is still {task}"
            for process in self.processes
            for task, since in process.tasks.items()
            if since < overdue
        ]
        if not stuck:
            return
        for process in self.processes:
            if process.tasks:
                tasks = ", ".join(map(str, process.tasks))
                print(f"\n{process.name}, {tasks}:", file=sys.stderr, flush=True)
                process.child.terminate()  # on which it prints its stacks
                process.ends_soon()
        raise BenchError(f"hang: after {self._timeout:g} s, {', and '.join(stuck)}.")
