"""Assigns exchanges, and kills and replaces members."""

import itertools
import time
from collections.abc import Callable
from random import Random

from tensorxfer.bench._child import command_to_call
from tensorxfer.bench._soak import member
from tensorxfer.bench._soak.member import Send
from tensorxfer.bench._soak.processes import SURVIVORS, Group, Process

_MAX_KILL_DELAY_SECONDS = 0.02  # about one exchange, so that a kill may fall anywhere in it
# In tasks. Without a grace period, an overdue kill would always hit a new process's handshake.
_LONGEST_GRACE = 8


class Supervisor(Group):
    def __init__(self, backend: str | None, seed: int, timeout: float) -> None:
        super().__init__(timeout)
        self._command = command_to_call(member.main, backend, seed)
        self._random = Random(seed)
        self._process_numbers, self._exchange_numbers = itertools.count(), itertools.count()
        self._grace: dict[Process, int] = {}  # how many tasks each finishes before it may be killed

    def start(self, processes: int) -> None:
        for _ in range(processes):
            self._spawn()
        self.finish_tasks()

    def run_until(self, messages: int, kills: int, on_progress: Callable[[], None]) -> None:
        """Keeps every process sending until the totals have reached these, then lets them end."""
        first = self.totals["messages"]
        due = [self._random.uniform(first, messages) for _ in range(kills - self.totals["kills"])]
        due.sort(reverse=True)
        while due or self.totals["messages"] < messages:
            self._assign_exchanges()
            victims = [p for p in self.processes[SURVIVORS:] if p.finished_tasks >= self._grace[p]]
            if due and due[-1] <= self.totals["messages"] and victims:
                due.pop()
                time.sleep(self._random.uniform(0, _MAX_KILL_DELAY_SECONDS))
                self._replace(self._random.choice(victims))
            self.handle_events()
            on_progress()
        self.finish_tasks()

    def _spawn(self) -> None:
        self.processes.append(Process(f"process {next(self._process_numbers)}", self._command))
        self._grace[self.processes[-1]] = self._random.randint(1, _LONGEST_GRACE)

    def _assign_exchanges(self) -> None:
        addresses = [process.address for process in self.processes if process.address]
        for process in self.processes:
            if process.address and not any(isinstance(task, Send) for task in process.tasks):
                to = self._random.choice([each for each in addresses if each != process.address])
                process.command(Send(next(self._exchange_numbers), to))

    def _replace(self, victim: Process) -> None:
        self.kill(victim)
        del self._grace[victim]
        self.totals["kills"] += 1
        self._spawn()
