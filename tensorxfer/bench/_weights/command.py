"""Carries out `weights`: gathers the members, times each step, and writes the table and JSON.

This process, the coordinator, holds no weights. It times each step by its own clock, so the clocks
of the hosts need not agree.
"""

import contextlib
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import tensorxfer as tx
from tensorxfer.bench._array_ops import array_ops
from tensorxfer.bench._child import LOOPBACK, child_process
from tensorxfer.bench._devices import CPU
from tensorxfer.bench._errors import BenchError, describe
from tensorxfer.bench._listen import host_facing, instructions, location_in
from tensorxfer.bench._machine import Machine
from tensorxfer.bench._output import Console, require_writable, timestamp, write_json
from tensorxfer.bench._run import choose_library
from tensorxfer.bench._sizes import format_size
from tensorxfer.bench._weights import member
from tensorxfer.bench._weights.member import TRAINER_TAG, WORKER_TAG, Job
from tensorxfer.bench._weights.model import model_bytes, require_memory

_JOB = ("size", "trainers", "tp", "changed", "deltas", "timeout")
_SETTINGS = (*_JOB, "workers", "steps", "backend", "library")
_JSON_VERSION = 1
_STARTING_SECONDS = 60.0  # on top of the timeout, since imports can be slow
_GRACE_SECONDS = 2.0  # lets a member report its own timeout, which says more
_ROW = "{:>6} {:>11} {:>11} {:>12} {:>6}  {}"


@dataclass(frozen=True)
class _Step:
    """One row of the table. The fields are those of the JSON format."""

    step: int
    pause_ms: float
    sync_ms: float
    trainer_bytes: int
    delta_workers: int
    wrong_elements: int


@dataclass
class _Report:
    settings: dict[str, Any]
    model_bytes: int
    trainer: Machine
    workers: list[Machine] = field(default_factory=list)
    started: str = field(default_factory=timestamp)
    steps: list[_Step] = field(default_factory=list)
    error: str | None = None


def weights(options: Namespace) -> None:
    options.library = choose_library(options)
    if options.connect is not None:
        # Other workers connect to this one, to read what it relays.
        host = host_facing(options.connect)
        member.serve(
            options.connect, WORKER_TAG, options.backend, host, options.library, options.device
        )
        print("The run has ended. Its results are on the trainer side.")
        return
    require_writable(options.json)
    if options.device == CPU:
        array_ops(options.library)  # fails if it is not installed
        require_memory(options.size, 0 if options.listen else options.workers, options.tp)
    console = Console(sys.stderr if options.json == "-" else sys.stdout)
    settings = {name: getattr(options, name) for name in _SETTINGS}
    report = _Report(settings, model_bytes(options.size), Machine.here(options.device))
    host, port = options.listen or (LOOPBACK, 0)
    with (
        tx.Endpoint(options.backend, host=host, port=port, timeout=options.timeout) as endpoint,
        contextlib.ExitStack() as children,
    ):
        try:
            _run(_Coordinator(endpoint, options, children), options, console, report)
        except BaseException as error:
            report.error = describe(error)
            raise
        finally:
            console.erase_progress()
            document = {"format": "tensorxfer-weights", "version": _JSON_VERSION, **asdict(report)}
            write_json(options.json, document)


class _Coordinator:
    def __init__(
        self, endpoint: tx.Endpoint, options: Namespace, children: contextlib.ExitStack
    ) -> None:
        self._endpoint, self._options, self._children = endpoint, options, children
        self._trainers: list[str] = []
        self._workers: list[str] = []
        self._names: dict[str, str] = {}  # by address

    def start(self, console: Console) -> list[Machine]:
        """Returns the workers' machines, once every member is ready."""
        options, endpoint = self._options, self._endpoint
        patience = options.timeout + _STARTING_SECONDS
        self._spawn(TRAINER_TAG, options.trainers)
        if options.listen:
            console.line(instructions(endpoint.address, options.backend, options.workers))
        else:
            self._spawn(WORKER_TAG, options.workers)
        for _ in range(options.trainers):
            self._admit(TRAINER_TAG, "trainer rank", self._trainers, patience)
        machines, wait = [], None if options.listen else patience
        for joined in range(options.workers):
            console.progress(joined / options.workers, f"{joined} workers have joined")
            machines.append(self._admit(WORKER_TAG, "worker", self._workers, wait))
        job = Job(**{name: getattr(options, name) for name in _JOB}, leader=self._trainers[0])
        ranks = [*enumerate(self._trainers), *enumerate(self._workers)]
        self._ask({address: [asdict(job), rank] for rank, address in ranks}, patience)
        return machines

    def step(self, step: int) -> _Step:
        self._call("train", step, self._trainers)
        began = time.perf_counter()
        answers = self._call("sync", step, [*self._workers, *self._trainers])
        seconds = time.perf_counter() - began
        # Checking starts only now, so that it takes no CPU from a worker that is still receiving.
        checks = self._call("check", step, self._workers)
        updates, pauses = answers[: len(self._workers)], answers[len(self._workers) :]
        trainers = set(map(location_in, self._trainers))
        sources = [source for update in updates for source in update["sources"].items()]
        return _Step(
            step,
            1e3 * max(answer["pause"] for answer in pauses),
            1e3 * seconds,
            sum(size for address, size in sources if location_in(address) in trainers),
            sum(update["delta"] for update in updates),
            sum(check["wrong"] for check in checks),
        )

    def finish(self) -> None:
        """Child processes need no word, since they are killed."""
        for address in self._workers if self._options.listen else ():
            self._endpoint.send(None, address)

    def _spawn(self, tag: str, count: int) -> None:
        options = self._options
        host = options.listen[0] if options.listen else LOOPBACK
        where = options.backend, host, options.library, options.device
        for _ in range(count):
            child = self._children.enter_context(child_process(member.main, tag, *where))
            assert child.stdin
            # Other users could read the secret on a command line.
            child.stdin.write(f"{self._endpoint.address!s}\n".encode())
            child.stdin.flush()

    def _admit(self, tag: str, role: str, members: list[str], timeout: float | None) -> Machine:
        name = f"{role} {len(members)}"
        try:
            greeting, peer, _ = self._endpoint.recv_from(tag=tag, timeout=timeout)
        except tx.TransferTimeout:
            raise BenchError(f"{name} did not start.") from None
        if greeting["version"] != member.VERSION:
            raise BenchError("the two sides differ. Install the same tensorxfer on both.")
        machine = Machine(**greeting["machine"])
        members.append(str(peer))
        self._names[str(peer)] = f"{name} on {machine.host}"
        return machine

    def _call(self, method: str, step: int, members: Sequence[str]) -> list[Any]:
        timeout = self._options.timeout + _GRACE_SECONDS
        return self._ask({address: [method, step] for address in members}, timeout)

    def _ask(self, messages: dict[str, Any], timeout: float) -> list[Any]:
        """Returns the answers in order. It watches every member, so a death shows at once."""
        answers: dict[str, Any] = {}
        try:
            for address, message in messages.items():
                # The receive reports a loss too, after any reason that the member has sent.
                with contextlib.suppress(tx.PeerLost):
                    self._endpoint.send(message, address)
            while len(answers) < len(messages):
                answer, peer, _ = self._endpoint.recv_from(list(self._names), timeout=timeout)
                if "error" in answer:
                    raise BenchError(f"{self._names[peer]} stopped: {answer['error']}")
                answers[peer] = answer
        except tx.PeerLost as error:
            raise BenchError(f"{self._names[str(error.peer)]} left before the run ended.") from None
        except tx.TransferTimeout:
            silent = ", ".join(self._names[each] for each in messages if each not in answers)
            raise BenchError(f"no answer came from {silent}. See --timeout.") from None
        return [answers[address] for address in messages]


def _run(coordinator: _Coordinator, options: Namespace, console: Console, report: _Report) -> None:
    report.workers = coordinator.start(console)
    _heading(console, report)
    for number in range(1, options.steps + 1):
        console.progress((number - 1) / options.steps, f"step {number}")
        report.steps.append(coordinator.step(number))
        console.line(_row(report.steps[-1], report))
    coordinator.finish()
    if wrong := [str(step.step) for step in report.steps if step.wrong_elements]:
        raise BenchError(f"wrong weights arrived in step {', '.join(wrong)}.")


def _heading(console: Console, report: _Report) -> None:
    settings, trainer = Namespace(**report.settings), report.trainer
    hosts = ", ".join(sorted({f"{each.host} ({each.device})" for each in report.workers}))
    console.notes(
        f"tensorxfer {trainer.tensorxfer}, a model of {format_size(report.model_bytes)} in "
        f"float16, of which {100 * settings.changed:g}% of the elements change in a step",
        f"Trainer ranks: {settings.trainers}, in float32, on {trainer.host} ({trainer.device}).",
        f"Workers: {settings.workers}, with tensor parallelism of {settings.tp}, on {hosts}.",
        "Pause is the longest call of publish. Sync lasts until the last worker has the weights.",
        "Sent is the bytes that workers read from trainer ranks, as a multiple of the model.",
    )
    titles = "step", "pause (ms)", "sync (ms)", "sent", "delta", "check"
    console.line("#" + _ROW.format(*titles)[1:])


def _row(step: _Step, report: _Report) -> str:
    workers = len(report.workers)
    return _ROW.format(
        step.step,
        f"{step.pause_ms:.1f}",
        f"{step.sync_ms:.1f}",
        f"{step.trainer_bytes / report.model_bytes:.3f}",
        {0: "no", workers: "yes"}.get(step.delta_workers, f"{step.delta_workers}/{workers}"),
        f"{step.wrong_elements} WRONG" if step.wrong_elements else "ok",
    )
