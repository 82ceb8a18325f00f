"""Assigns exchanges, kills and replaces members, and detects hangs and crashes."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from random import Random

from tensorxfer.bench._child import command_to_call
from tensorxfer.bench._errors import BenchError, UsageError
from tensorxfer.bench._soak import member
from tensorxfer.bench._soak.growth import Usage
from tensorxfer.bench._soak.member import CLOSE, QUIESCE, START, Begun, Done, Lost, Send, Task

SURVIVORS = 2  # processes that are never killed, so that a connection lasts the whole run too
_TICK_SECONDS = 0.2
_STARTING_SECONDS = 60.0  # on top of the timeout, since imports can be slow
_EXIT_SECONDS = 2.0  # how long to wait for a process that may be exiting
_MAX_KILL_DELAY_SECONDS = 0.02  # about one exchange, so that a kill may fall anywhere in it
# In tasks. Without a grace period, an overdue kill would always hit a new process's handshake.
_LONGEST_GRACE = 8


class _Process:
    def __init__(self, number: int, backend: str | None, seed: int, grace: int) -> None:
        self.name = f"process {number}"
        self.grace = grace  # how many tasks it is yet to finish before it may be killed
        self.address: str | None = None
        self.usage: Usage | None = None
        # Its unfinished tasks, each with the time from which its timeout counts.
        self.tasks: dict[Task, float] = {START: time.monotonic() + _STARTING_SECONDS}
        parent_end, child_end = socket.socketpair()
        with child_end:
            self.child = subprocess.Popen(
                command_to_call(member.main, backend, seed),
                stdin=child_end.fileno(),
                stdout=sys.stderr,
                # malloc_trim leaves tens of MiB in glibc's secondary arenas, by chance.
                env={**os.environ, "MALLOC_ARENA_MAX": "1"},
                # Ctrl-C is for the supervisor alone. A session of its own would escape `nice`.
                preexec_fn=os.setpgrp,
            )
        self.pipe = Connection(parent_end.detach())

    def command(self, task: Task) -> None:
        self.tasks[task] = time.monotonic()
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


class Supervisor:
    def __init__(self, backend: str | None, seed: int, timeout: float) -> None:
        self.totals = Counter[str]()  # kills, and the messages, fetches, writes and bytes
        self._backend, self._seed, self._timeout = backend, seed, timeout
        self._random = Random(seed)
        self._process_numbers, self._exchange_numbers = itertools.count(), itertools.count()
        self._processes: list[_Process] = []
        self._killed: set[str | None] = set()

    def start(self, processes: int) -> None:
        for _ in range(processes):
            self._spawn()
        self._finish_tasks()

    def run_until(self, messages: int, kills: int, on_progress: Callable[[], None]) -> None:
        """Keeps every process sending until the totals have reached these, then lets them end."""
        first = self.totals["messages"]
        due = [self._random.uniform(first, messages) for _ in range(kills - self.totals["kills"])]
        due.sort(reverse=True)
        while due or self.totals["messages"] < messages:
            self._assign_exchanges()
            victims = [each for each in self._processes[SURVIVORS:] if each.grace <= 0]
            if due and due[-1] <= self.totals["messages"] and victims:
                due.pop()
                time.sleep(self._random.uniform(0, _MAX_KILL_DELAY_SECONDS))
                self._replace(self._random.choice(victims))
            self._handle_events()
            on_progress()
        self._finish_tasks()

    def measure_survivors(self) -> list[Usage]:
        for process in self._processes:
            process.command(QUIESCE)
        self._finish_tasks()
        return [process.usage for process in self._processes[:SURVIVORS] if process.usage]

    def close(self) -> None:
        for process in self._processes:
            process.command(CLOSE)
        self._finish_tasks()

    def kill_all(self) -> None:
        for process in self._processes:
            process.child.kill()
        for process in self._processes:
            process.child.wait()

    def _spawn(self) -> None:
        number, grace = next(self._process_numbers), self._random.randint(1, _LONGEST_GRACE)
        self._processes.append(_Process(number, self._backend, self._seed, grace))

    def _assign_exchanges(self) -> None:
        addresses = [process.address for process in self._processes if process.address]
        for process in self._processes:
            if process.address and not any(isinstance(task, Send) for task in process.tasks):
                to = self._random.choice([each for each in addresses if each != process.address])
                process.command(Send(next(self._exchange_numbers), to))

    def _replace(self, victim: _Process) -> None:
        self._handle_events(seconds=0)  # a loss that came before the kill is not excused by it
        victim.child.kill()
        self._killed.add(victim.address)
        self.totals["kills"] += 1
        while victim in self._processes:  # it may have reported a failure before it died
            self._handle_event(victim)
        self._spawn()

    def _finish_tasks(self) -> None:
        while any(process.tasks for process in self._processes):
            self._handle_events()

    def _handle_events(self, seconds: float = _TICK_SECONDS) -> None:
        wait([process.pipe for process in self._processes], seconds)
        for process in list(self._processes):
            while process in self._processes and process.pipe.poll():
                self._handle_event(process)
        self._look_for_hangs()

    def _handle_event(self, process: _Process) -> None:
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
                process.grace -= 1
                if isinstance(result, Counter):
                    self.totals.update(result)
                elif isinstance(result, Usage):
                    process.usage = result
                elif task == START:
                    process.address = result
            case Lost(address, what) if address not in self._killed:
                peer = next((each for each in self._processes if each.address == address), None)
                if peer and peer.ends_soon():
                    raise peer.crash()
                name = peer.name if peer else "a peer"
                raise BenchError(f"loss: {name} is alive, yet in {process.name}: {what}")
            case UsageError():
                raise event
            case BenchError():
                raise BenchError(f"{event} (Found by {process.name}.)")

    def _reap(self, process: _Process) -> None:
        killed = process.address in self._killed
        expected = -signal.SIGKILL if killed else 0 if CLOSE in process.tasks else None
        if process.child.wait() != expected:
            raise process.crash()
        process.pipe.close()
        self._processes.remove(process)

    def _look_for_hangs(self) -> None:
        overdue = time.monotonic() - self._timeout
        stuck = [
            f"{process.name} is still {task}"
            for process in self._processes
            for task, since in process.tasks.items()
            if since < overdue
        ]
        if not stuck:
            return
        for process in self._processes:
            if process.tasks:
                tasks = ", ".join(map(str, process.tasks))
                print(f"\n{process.name}, {tasks}:", file=sys.stderr, flush=True)
                process.child.terminate()  # on which it prints its stacks
                process.ends_soon()
        raise BenchError(f"hang: after {self._timeout:g} s, {', and '.join(stuck)}.")
