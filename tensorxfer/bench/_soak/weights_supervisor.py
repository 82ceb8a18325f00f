"""Has versions published and fetched, while it kills, stops and restarts the processes."""

import secrets
import signal
import socket
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from random import Random

from tensorxfer.bench._child import LOOPBACK, command_to_call
from tensorxfer.bench._listen import location_in
from tensorxfer.bench._soak.member import START
from tensorxfer.bench._soak.processes import SURVIVORS, Group, Process
from tensorxfer.bench._soak.weights_member import Job, Publish, Update, Version, trainer, worker

# All in seconds. The longest stop and timeout outlast the 2 s after which a relay is passed by.
_STOPS = (0.02, 0.1, 0.5, 2.5)
_UPDATE_TIMEOUTS = (0.002, 0.02, 0.2, 1.0, 1.0, 3.0)
_WAITS_FOR_WORKERS = (0.0, 0.3, 0.3)  # without a wait, versions overtake the workers that read them
_MAX_FAULT_DELAY = 0.03  # about one step, so that a fault may fall anywhere in it
_TICK = 0.01


class WeightsSupervisor(Group):
    """A process has a slot, which its replacement takes: first the trainer ranks, then workers."""

    def __init__(self, options: Namespace) -> None:
        super().__init__(options.timeout + max(_UPDATE_TIMEOUTS))
        self._patience = options.timeout
        # A socket that is bound but does not listen keeps the port free between two leaders.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((LOOPBACK, 0))
        settings = {**vars(options), "port": self._reservation.getsockname()[1]}
        self._job = Job(**{each.name: settings[each.name] for each in fields(Job)})
        self._token = secrets.token_hex()
        # The faults have a generator of their own, which timing does not affect.
        self._faults, self._random = Random(f"faults {options.seed}"), Random(options.seed)
        self._ranks = range(options.trainers)
        self._workers = range(options.trainers, options.trainers + options.workers)
        self._slots: dict[int, Process] = {}
        self._stopped: dict[int, tuple[float, bool]] = {}  # until when, and whether it then dies
        self._version = Version(1, 0)  # the last that was published

    def start(self) -> None:
        for slot in *self._ranks, *self._workers:
            self._spawn(slot)
        self.finish_tasks()

    def run_round(self, steps: int, faults: int, spare_leader: bool) -> list[Process]:
        """Ends with every worker at the newest version. Returns the leader and the survivors."""
        due = self._faults.choices(range(steps), k=faults)
        for step in range(steps):
            self._step()
            for _ in range(due.count(step)):
                time.sleep(self._faults.uniform(0, _MAX_FAULT_DELAY))
                self._inject_fault(spare_leader)
            self._end_step(self._random.choice(_WAITS_FOR_WORKERS))
        self._settle()
        return [self._slots[slot] for slot in (0, *self._workers[:SURVIVORS])]

    def kill_all(self) -> None:
        super().kill_all()
        self._reservation.close()

    def _spawn(self, slot: int) -> None:
        role, rank = (trainer, slot) if slot in self._ranks else (worker, slot - len(self._ranks))
        command = command_to_call(role, asdict(self._job), rank)
        name = f"trainer rank {rank}" if role is trainer else f"worker {rank}"
        self._slots[slot] = Process(name, command, {"TENSORXFER_TOKEN": self._token})
        self.processes.append(self._slots[slot])

    def _step(self) -> None:
        self._update_idle_workers(self._version.number + 1)
        self._publish(self._ranks)

    def _publish(self, ranks: Sequence[int]) -> None:
        self._version = self._version._replace(number=self._version.number + 1)
        self.totals["versions"] += 1
        for rank in ranks:
            self._slots[rank].command(Publish(self._version))

    def _update_idle_workers(self, number: int) -> None:
        workers, random = [self._slots[slot] for slot in self._workers], self._random
        relays = frozenset(location_in(each.address) for each in workers if each.address)
        for process in workers:
            if not process.tasks:
                at_least = random.choice((None, number, number, number))
                timeout, prefetch = random.choice(_UPDATE_TIMEOUTS), random.random() < 0.3
                process.command(Update(at_least, timeout, prefetch, relays=relays))

    def _end_step(self, seconds: float) -> None:
        """Waits for the ranks and for new processes, and for up to `seconds` for the workers."""
        deadline = time.monotonic() + seconds

        def is_busy(slot: int) -> bool:
            tasks = self._slots[slot].tasks
            is_awaited = slot in self._ranks or START in tasks or time.monotonic() < deadline
            return bool(tasks) and is_awaited and slot not in self._stopped

        self._wait_while(lambda: any(map(is_busy, self._slots)))

    def _settle(self) -> None:
        """Waits until the faults have passed, and then requires one version of every worker."""
        self._wait_while(lambda: self._stopped)
        self._wait_for_ranks()
        self._publish(self._ranks)
        self.finish_tasks()
        for slot in self._workers:
            update = Update(self._version.number, self._patience, required=self._version)
            self._slots[slot].command(update)
        self.finish_tasks()

    def _wait_for_ranks(self) -> None:
        self._wait_while(lambda: any(self._slots[rank].tasks for rank in self._ranks))

    def _wait_while(self, condition: Callable[[], object]) -> None:
        while condition():
            self.handle_events(_TICK)
            for slot, (until, dies) in list(self._stopped.items()):
                if time.monotonic() < until:
                    continue
                if dies:
                    self._replace(slot)
                else:
                    self._slots[slot].child.send_signal(signal.SIGCONT)
                    del self._stopped[slot]

    def _inject_fault(self, spare_leader: bool) -> None:
        random = self._faults
        mortal = [*self._ranks[spare_leader:], *self._workers[SURVIVORS:]]
        kind = random.choice(["kill"] * 3 + ["stop"] * 3 + ["restart"] * 2 * (not spare_leader))
        if kind == "restart":
            self._restart_trainer(rolling=random.random() < 0.5)
        elif kind == "kill" and mortal:
            self._replace(random.choice(mortal))
        else:
            slot = random.choice(list(self._slots))
            stop = (
                time.monotonic() + random.choice(_STOPS),
                slot in mortal and random.random() < 0.5,
            )
            self._slots[slot].child.send_signal(signal.SIGSTOP)
            self._stopped.setdefault(slot, stop)
            self.totals["stops"] += 1

    def _replace(self, slot: int) -> None:
        self._kill(slot)
        self._spawn(slot)
        self.totals["kills"] += 1

    def _kill(self, slot: int) -> None:
        self._stopped.pop(slot, None)
        self.kill(self._slots[slot])

    def _restart_trainer(self, rolling: bool) -> None:
        """Starts a new run, with other weights, at a version that the last run has used.

        In a rolling restart the ranks are replaced one by one, after the old run has left a version
        incomplete. So each rank may hold a version of one number, though not of one run.
        """
        random = self._faults
        order = random.sample(self._ranks, len(self._ranks))
        if rolling:
            self._settle()
            self._publish(order[1:])
            self.finish_tasks()
        else:
            for rank in order:
                self._kill(rank)
        run, number = self._version
        back = random.choice((0, 0, 0, 1) if rolling else (0, 1, 2, number))
        self._version = Version(run + 1, max(number - back, 1))
        self.totals["restarts"] += 1
        for rank in order:
            if rolling:
                self._kill(rank)
            self._spawn(rank)
            self._slots[rank].command(Publish(self._version))
            if rolling:
                self._wait_for_ranks()
                self._update_idle_workers(self._version.number)
                self._end_step(max(_WAITS_FOR_WORKERS))
