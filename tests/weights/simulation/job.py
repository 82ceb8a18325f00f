"""The trainer, the workers and the faults that one seed gives. A run is of one of three kinds.

calm     Each version reaches every worker before the next, and the trainer sends each section once.
hurried  The trainer publishes many versions while a slow worker reads one, and none may starve.
faulty   Processes and connections fail. Then the faults stop, and all must reach the last version.
"""

import contextlib
import functools
import gc
import logging
import os
import random

import pytest

import tensorxfer as tx
from tensorxfer.weights import _buffer, _deltas, _leader, _plan, _runtime, _snapshots
from tests.weights.simulation import model
from tests.weights.simulation.model import Model, Sharding
from tests.weights.simulation.network import PARTITION_TIMEOUT, Endpoint, Host, Network
from tests.weights.simulation.oracle import Oracle, Version
from tests.weights.simulation.scheduler import Condition, Process, Scheduler

_LEADER_PORT = 7000
_LONGEST_PUBLISH = 1.0  # seconds, while no trainer rank is disturbed
_RECOVERY = 90.0  # seconds; this allows for a partition's timeout and for slow workers
# Shards that are published this close to a restart cannot be told from it by clocks that the leader
# compares over the network.
_CLOCK_ERROR = 0.1


class TrainerRank:
    """One `Publisher`, and the thread that publishes each step with it."""

    def __init__(self, job, number, ep):
        self._job, self.number, self.ep = job, number, ep
        self.publisher, self.running, self.known_to = None, True, None
        self.published, self.latest, self.is_busy = {}, None, False
        self.unconfirmed, self.lead, self.published_at = -1, 0, -1.0
        job.oracle.ranks[ep] = self
        self.thread = job.scheduler.start_thread("main", self._run, ep.process)

    def _run(self):
        job = self._job
        self.publisher = tx.Publisher(
            self.ep,
            rank=self.number,
            world_size=job.world_size,
            leader=job.leader,
            keep=job.keep,
            deltas=job.deltas,
        )
        with self.publisher:
            while job.wait(lambda: not self.running or self._next() is not None) and self.running:
                self._publish(Version(job.epoch, self._next()))
                job.sleep(job.rng.random() * 0.01)

    def _next(self):
        job, last = self._job, self.latest.number if self.latest else -1
        if self not in job.paused and last < job.step + self.lead:
            return max(last + 1, job.step - 3)
        return None

    def _publish(self, version):
        job, began = self._job, self._job.scheduler.time
        job.log(f"{self.ep} publishes {version}")
        state = job.sharding_of(self.number, version).of(job.model.weights(*version))
        self.latest = self.published[version.number] = version
        self.is_busy, self.published_at = True, began
        try:
            self.publisher.publish(state, version.number)
        except tx.TransferTimeout:
            job.oracle.check(job.disturbed_until > began, f"{self.ep} could not publish.")
            self.published_at = -1.0
        except ValueError:
            if self.running:  # it has not been replaced
                raise
        self.is_busy = False
        seconds = job.scheduler.time - began
        is_quick = seconds < _LONGEST_PUBLISH or job.disturbed_until > began
        job.oracle.check(is_quick, f"{self.ep} has spent {seconds:.1f} s in publish.")
        job.notify()


class Worker:
    def __init__(self, job, ep):
        self._job, self.ep, rng = job, ep, job.rng
        self.sharding = rng.choice(job.worker_shardings)
        whole = model.zeros()
        if job.ties:
            whole["head"] = whole["embed"]
        self.into = self.sharding.of(whole)
        self._staged = job.kind == "calm" or rng.random() < 0.75
        self._relays = job.kind == "calm" or rng.random() < 0.85
        self.subscriber, self.running, self.updates, self.since = None, True, 0, None
        self.thread = job.scheduler.start_thread("main", self._run, ep.process)

    def _run(self):
        job = self._job
        options = {"staged": self._staged, "relay": self._relays}
        with tx.Subscriber(self.ep, job.leader, self.into, **options) as self.subscriber:
            if job.kind == "faulty":
                job.scheduler.start_thread("generation", self._generate)
            while self.running:
                self._update()
                job.notify()
                job.sleep(job.rng.choice([0.01, 0.05, job.interval, job.interval * 3]))

    def _generate(self):
        """Looks at `into`, applies and closes, beside the calls of the main thread."""
        job = self._job
        while not job.wait(lambda: not self.running, job.rng.random() * 2):
            job.oracle.check_into(self)
            if self._staged and job.rng.random() < 0.3:
                self._apply()
        self.subscriber.close()

    def _apply(self):
        try:
            return self.subscriber.apply()
        except tx.Closed:
            assert not self.running
        except ValueError as error:
            if "No whole version is staged" not in str(error):
                raise
        return None

    def _update(self):
        job, rng, subscriber, oracle = self._job, self._job.rng, self.subscriber, self._job.oracle
        before, since = subscriber.version, max(len(oracle.complete) - 1, 0)
        at_least = None if before is None or rng.random() < 0.4 else before + 1
        timeout = rng.choice([..., ..., 5, 1, 0.05]) if job.kind == "faulty" else None
        if job.kind == "calm" and rng.random() < 0.3:
            at_least, timeout = job.step + 100, 0.1
        if job.ending:
            at_least, timeout = None, ...
        prefetches = self._staged and rng.random() < 0.3
        method = subscriber.prefetch if prefetches else subscriber.update
        job.log(f"{self.ep} calls {method.__name__}({at_least}, timeout={timeout})")
        try:
            number = method(at_least, timeout=timeout)
        except (tx.TransferTimeout, tx.Closed, tx.PeerLost) as error:
            job.log(f"{self.ep} gets {error!r}")
            self._error = error  # a caller may keep it, and with it the frames of the call
            oracle.seen[type(error).__name__] += 1
            oracle.check(self._has_cause(error), f"{self.ep} gets {error!r}.")
            is_kept = subscriber.version is not None or before is None
            oracle.check(is_kept or not self._staged, f"{self.ep} has lost its version.")
            oracle.check_into(self)
            return
        if prefetches and self._apply() is None:
            oracle.check(not self.running, f"{self.ep} cannot apply what it has prefetched.")
            return
        record = subscriber.history[-1]
        job.log(f"{self.ep} has {number}: {record['bytes']} bytes, delta={record['delta']}")
        oracle.seen["delta" if record["delta"] else "full"] += bool(record["bytes"])
        oracle.check(subscriber.version == number, f"{self.ep} does not have {number}.")
        oracle.check(at_least is None or number >= at_least, f"{self.ep} has too old a version.")
        oracle.check_into(self, since)
        self.updates, self.since = self.updates + 1, since

    def _has_cause(self, error):
        if isinstance(error, tx.PeerLost):  # a whole address is not dialled a second time
            return self._job.kind == "faulty" and not self._job.uses_port
        return isinstance(error, tx.TransferTimeout) or not self.running

    def has_newest(self):
        """Whether an update has returned that began after the last version was complete."""
        return self.since == len(self._job.oracle.complete) - 1 and self.updates

    @property
    def version(self):
        return self.subscriber and self.subscriber.version


class Job:
    def __init__(self, seed, verbose=False):
        self.rng = rng = random.Random(seed)
        self.kind = ["calm", "hurried", *["faulty"] * 6][seed % 8]
        self.scheduler = Scheduler(rng, rng.choice([0, 0.05, 0.3]), verbose)
        self.log, self.sleep, self._waiters = self.scheduler.log, self.scheduler.sleep, []
        self.model = Model(seed)
        # With one snapshot and one more, the next version has to overwrite a protected one.
        self.keep = rng.choice([2, 3] if self.kind == "hurried" else [1, 2, 2, 3])
        self.deltas = rng.choice([True, True, False, "auto"])
        self.oracle = Oracle(self.scheduler, self.model, self.keep, verbose)
        latency, uncancellable = rng.choice([0.0002, 0.002, 0.02]), rng.choice([0, 0, 0.5, 1])
        self.network = Network(self.scheduler, rng, self.oracle, latency, uncancellable)
        self.chunk_size = rng.choice([160, 400, 1000])
        self.interval = rng.choice([0.3, 0.8, 2.0])

        self._parts = rng.choice([1, 2, 2, 3])
        self.world_size = self._parts * rng.choice([1, 1, 2])
        self._axes = rng.sample([0, 1, None], rng.choice([1, 1, 2]))
        parts, axis = rng.choice([1, 1, 2]), rng.choice([0, 1, None])
        self.worker_shardings = [Sharding(part, parts, axis) for part in range(parts)]
        self.ties = rng.random() < 0.15
        self._hosts = [
            Host(number, rng.uniform(0, 1e5), rng.uniform(-2e-4, 2e-4))
            for number in range(rng.choice([1, 3, 6]))
        ]
        # A leader that is known by its whole address can restart only on the same endpoint.
        self.uses_port = self.kind == "faulty" and rng.random() < 0.8

        self.ranks, self.workers, self.paused, self._processes = [], [], [], []
        self.epoch, self.step, self.ending = 0, -1, False
        self.disturbed_until = self._restarted_at = -1.0
        self.log(f"A {self.kind} run: {self.world_size} ranks, keep={self.keep}, {self.deltas=}")

    def sharding_of(self, rank, version):
        """The trainer's layout may change at a restart, and at every fourth version."""
        axis = self._axes[(version.epoch + version.number // 4) % len(self._axes)]
        return Sharding(rank % self._parts, self._parts, axis)

    def wait(self, condition, seconds=None):
        """The condition is tested at each `notify`."""
        return self.scheduler.wait_until(condition, self._waiters, seconds)

    def notify(self):
        while self._waiters:
            self._waiters.pop().wake()

    def _require(self, condition, seconds, promise):
        end = self.scheduler.time + seconds
        while not self.wait(condition, 0.1) and self.scheduler.time < end:
            pass
        self.oracle.check(condition(), promise)

    def run(self):
        process = Process(self.scheduler, "the job", self._hosts[0])
        self.scheduler.run(self.scheduler.start_thread("main", self._main, process))

    def _main(self):
        endpoints = [self._rank_endpoint(number) for number in range(self.world_size)]
        self.leader = endpoints[0].place if self.uses_port else endpoints[0].address
        self.ranks = [TrainerRank(self, number, ep) for number, ep in enumerate(endpoints)]
        count = self.rng.randint(2, 5)
        self.workers = [Worker(self, self._worker_endpoint()) for _ in range(count)]
        {"calm": self._calm, "hurried": self._hurried, "faulty": self._faulty}[self.kind]()
        self._close()

    def _endpoint(self, name, host, **options):
        self._processes.append(Process(self.scheduler, f"{name}.{len(self._processes)}", host))
        return Endpoint(self.network, self._processes[-1], **options)

    def _rank_endpoint(self, number):
        if number == 0:
            return self._endpoint("rank0", self._hosts[0], port=_LEADER_PORT)
        return self._endpoint(f"rank{number}", self.rng.choice(self._hosts))

    def _worker_endpoint(self):
        rng = self.rng
        seconds = rng.choice([0.1, 2, 4] if self.kind == "hurried" else [0.001, 0.1, 0.5, 2])
        loopback = self.kind == "faulty" and rng.random() < 0.1
        host = rng.choice(self._hosts)
        return self._endpoint("worker", host, rate=model.SIZE / seconds, loopback=loopback)

    def _advance(self):
        self.step += 1
        self.notify()

    def _has_published(self):
        return all(one.latest == (self.epoch, self.step) and not one.is_busy for one in self.ranks)

    # The kinds of run

    def _calm(self):
        shards = {worker.sharding: model.bits(worker.into) for worker in self.workers}
        size = sum(len(data) for shard in shards.values() for data in shard.values())
        # Under "auto", workers that want a delta cannot use a relay that has taken all the bytes.
        limit = size * (2 if self.deltas == "auto" else 1)
        for _ in range(5):
            self.oracle.served = 0
            self._advance()
            self._require(
                lambda: all(worker.version == self.step for worker in self.workers),
                30,
                f"Version {self.step} does not reach every worker.",
            )
            repeats = max(self.oracle.answers.values())
            self.oracle.check(repeats == 1, "A worker has lost an answer, and asked again.")
            served = self.oracle.served
            self.oracle.check(served <= limit, f"The trainer has sent {served} bytes of {size}.")

    def _hurried(self):
        end = self.scheduler.time + 20 * len(self.workers)
        while min(worker.updates for worker in self.workers) < 2 and self.scheduler.time < end:
            self._advance()
            self.wait(self._has_published)
            self.sleep(0.4)
        for worker in self.workers:
            self.oracle.check(worker.updates >= 2, f"{worker.ep} is starved.")

    def _faulty(self):
        rng, start_thread = self.rng, self.scheduler.start_thread
        faults = [self._stop_rank, self._stop_worker, self._cut, self._isolate, self._run_ahead]
        faults = rng.sample([*faults, self._replace_worker, self._cut], rng.randint(1, 5))
        threads = [start_thread("steps", self._steps)]
        if rng.random() < 0.7:
            threads.append(start_thread("restarts", self._restarts))
        for _ in range(rng.randint(3, 14)):
            self.sleep(rng.random() * self.interval * 1.5)
            if rng.random() < 0.5:  # this aims at the transfers of the next version
                self.wait(lambda step=self.step: self.step != step, self.interval * 2)
                self.sleep(rng.random() ** 2 * 0.3)
            threads.append(start_thread("fault", rng.choice(faults)))
        self.ending = True
        for thread in threads:
            thread.join()
        self._recover()

    def _steps(self):
        while not self.ending:
            self._advance()
            self.sleep(self.interval * self.rng.uniform(0.2, 1.5))

    def _recover(self):
        self.log("The faults have stopped")
        self._require(lambda: not any(one.is_busy for one in self.ranks), 15, "publish hangs.")
        self.step = max(self.step, *(one.latest.number for one in self.ranks if one.latest), 0)
        for rank in self.ranks:
            rank.lead = 0
        self.step += any(rank.published_at <= self._restarted_at for rank in self.ranks)
        self.notify()
        last, complete = Version(self.epoch, self.step), self.oracle.complete
        self._require(lambda: complete[-1:] == [last], _RECOVERY, f"{last} is never complete.")
        # One worker may stay stopped until the others have that version, so they must pass it by.
        self.sleep(self.rng.random() ** 2)
        self.rng.shuffle(self.workers)
        self.workers[-1].ep.process.stopped = self.rng.random() < 0.5
        for worker in self.workers:
            worker.ep.process.resume()
            self._require(worker.has_newest, _RECOVERY, f"{worker.ep} does not reach {last}.")

    def _close(self):
        """The workers that wait for a version are closed from another thread."""
        members = self.ranks + self.workers
        self.rng.shuffle(members)
        self.disturbed_until = self.scheduler.time + _RECOVERY
        for member in members:
            member.running = False
        for member in members:
            if isinstance(member, Worker) and member.subscriber:
                self.scheduler.start_thread("close", member.subscriber.close, member.ep.process)
            self.notify()
            self.sleep(self.rng.random() * 0.01)

        def threads():
            others = (one for one in self.scheduler.threads if one is not self.scheduler.current)
            return [(t.process.name, t.name) for t in others if t.process.alive and not t.ended]

        self._require(lambda: not threads(), 15, "A thread is left after closing.")
        for ep in self.network.endpoints:
            self.oracle.check(ep.closed or not ep.publications, f"{ep} still has a publication.")

    # Faults. Each runs on a thread of its own, and ends by undoing what it has done.

    def _duration(self):
        return self.rng.choice([0.05, 0.5, 3, 12]) * self.rng.uniform(0.5, 1.2)

    def _disturb(self, seconds):
        self.disturbed_until = max(self.disturbed_until, self.scheduler.time + seconds + 1)

    def _stop(self, process, seconds):
        if not process.stopped:
            self.log(f"FAULT: {process.name} is stopped for {seconds:.2f} s")
            process.stopped = True
            self.sleep(seconds)
            process.resume()

    def _kill(self, member):
        self.log(f"FAULT: {member.ep} is killed")
        member.running = member.ep.process.alive = False
        member.ep.kill()

    def _stop_rank(self):
        self._disturb(seconds := self._duration())
        self._stop(self.rng.choice(self.ranks).ep.process, seconds)

    def _stop_worker(self):
        self._stop(self.rng.choice(self.workers).ep.process, self._duration())

    def _replace_worker(self):
        rng = self.rng
        if not (old := rng.choice(self.workers)).running:
            return
        if closes := rng.random() < 0.4:
            self.log(f"FAULT: {old.ep} closes its Subscriber")
            old.running = False
            self.notify()
            old.thread.join()
        else:
            self._kill(old)
        self.sleep(rng.random() * 2)
        ep = old.ep if closes else self._worker_endpoint()
        self.workers[self.workers.index(old)] = Worker(self, ep)

    def _cut(self):
        ep, silence = self.rng.choice(self.ranks + self.workers).ep, self.rng.choice([0, 0, 1, 12])
        for connection in ep.connections:
            if connection.far is not connection.near and self.rng.random() < 0.7:
                self.log(f"FAULT: {ep} is cut from {connection.other(ep)}")
                self._disturb(silence)
                connection.cut(silence)

    def _isolate(self):
        """Other workers cannot connect to one: they are refused, or get no answer."""
        ep, seconds = self.rng.choice(self.workers).ep, self.rng.choice([0.01, PARTITION_TIMEOUT])
        self.log(f"FAULT: other workers cannot reach {ep}")
        pairs = [frozenset((ep, other.ep)) for other in self.workers if other.ep is not ep]
        self.network.unreachable |= dict.fromkeys(pairs, seconds)
        for connection in ep.connections:
            if frozenset((connection.near, connection.far)) in pairs:
                connection.cut()
        self.sleep(self._duration())
        if self.rng.random() < 0.7:  # the others stay unreachable, and are to be passed by
            for pair in pairs:
                self.network.unreachable.pop(pair, None)

    def _run_ahead(self):
        rank = self.rng.choice(self.ranks)
        rank.lead = self.rng.randint(1, self.keep + 3)
        self.log(f"FAULT: {rank.ep} runs {rank.lead} versions ahead")
        self.notify()
        self.sleep(self.rng.random() * self.interval * 2)
        rank.lead = 0

    def _is_settled(self):
        """A leader can tell a restart from a first start only if it has known the ranks before."""
        return all(rank.known_to is self.ranks[0] for rank in self.ranks)

    def _restarts(self):
        while not self.wait(lambda: self.ending, self.rng.random() * self.interval * 8):
            self._require(self._is_settled, _RECOVERY, "A rank does not reach the leader.")
            self.sleep(_CLOCK_ERROR)
            count = min(self.rng.choice([1, 1, 2, 6]), self.world_size)
            self._restart(self.rng.sample(self.ranks, count))

    def _restart(self, ranks):
        """Ends these ranks and starts a new epoch, perhaps at a lower version."""
        rng, self.disturbed_until = self.rng, float("inf")
        endpoints, stopped = {}, []
        for rank in ranks:
            way, rank.running = rng.choice(["kill", "kill", "close", "stop"]), False
            if way == "close" or (rank.number == 0 and not self.uses_port):
                self.log(f"FAULT: {rank.ep} closes its Publisher")
                endpoints[rank.number] = rank.ep
            elif way == "stop" and rank.number and not rank.ep.process.stopped:
                self.log(f"FAULT: {rank.ep} is stopped until it has been replaced")
                rank.ep.process.stopped = True
                stopped.append(rank)
            else:
                self._kill(rank)
        self.notify()
        for rank in ranks:
            if rank.number in endpoints:
                rank.thread.join()
        self.sleep(rng.choice([0, 0.5, 3]) * rng.random())
        self.paused = list(self.ranks)
        # A new leader may be stopped for this long, while the ranks' first reports wait for it.
        delay = rng.choice([0, 0, 2]) * rng.random()
        self.sleep(_CLOCK_ERROR)
        self.epoch, self.step = self.epoch + 1, max(self.step - rng.choice([0, 1, 2, 5]), 0)
        for rank in ranks:
            ep = endpoints.get(rank.number) or self._rank_endpoint(rank.number)
            self.log(f"{ep} starts in epoch {self.epoch}")
            self.ranks[rank.number] = TrainerRank(self, rank.number, ep)
            if delay and rank.number == 0:
                self.sleep(rng.random() * 3 * self.network.latency)
                self._stop(ep.process, delay)
            self.sleep(rng.choice([0, 0, 0.5]) * rng.random())
        # The surviving ranks go on once the leader has heard of the restart.
        self._require(self._is_settled, _RECOVERY, "A rank does not reach the leader.")
        for rank in stopped:
            rank.ep.process.resume()
        self.sleep(_CLOCK_ERROR)
        self.paused, self._restarted_at = [], self.scheduler.time
        self.disturbed_until = self.scheduler.time + 16  # another fault may not have ended
        self.notify()


@contextlib.contextmanager
def _installed(job):
    """Puts the job's clock, threads and randomness in place of the real ones."""
    scheduler = job.scheduler

    def log(level, text, *arguments, exc_info=False):
        if exc_info and level >= logging.WARNING:
            raise  # the exception that is being logged is a fault, although it has been handled
        if not text.startswith("Fetched"):
            scheduler.log(f"{scheduler.current.process.name} logs: {text % arguments}")

    def preemptible(function):
        def call(*arguments, **options):
            scheduler.preempt()
            return function(*arguments, **options)

        return call

    def checked_patch(*arguments, patch=_deltas.patch):
        """A full transfer would make up for a wrong delta, and so hide it."""
        is_right = patch(*arguments)
        job.oracle.check(is_right or job.kind != "calm", "A delta has failed its checksum.")
        return is_right

    def allocate_garbage(*arguments, allocate=_buffer.Buffer._allocate):
        """The padding beside a tensor of odd size can change the size of a delta."""
        memory = allocate(*arguments)
        memory[:] = job.rng.randrange(256)
        return memory

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_buffer.Buffer, "_allocate", allocate_garbage)
        patch.setattr(_deltas, "patch", checked_patch)
        for name in "now", "sleep", "start_thread":
            patch.setattr(_runtime, name, getattr(scheduler, name))
        patch.setattr(_runtime, "Condition", functools.partial(Condition, scheduler))
        patch.setattr(_runtime, "wait_any", job.network.wait_any)
        patch.setattr(_runtime, "log", log)
        patch.setattr(os, "urandom", job.rng.randbytes)
        patch.setattr(_plan, "_SMALLEST_CHUNK", job.chunk_size)
        patch.setattr(_leader, "_running", {})
        # These take long with real weights, and other threads run meanwhile.
        for owner, name in [
            (_buffer.Buffer, "changes_since"),
            (_buffer.Buffer, "read"),
            (_snapshots.Storage, "fill"),
        ]:
            patch.setattr(owner, name, preemptible(getattr(owner, name)))
        # The collector would drop receives and run finalizers at times that the seed does not fix.
        gc.disable()
        try:
            yield
        finally:
            scheduler.unwind()
            gc.enable()


def simulate(seed, verbose=False):
    """Returns the job that has run, or raises ViolationError."""
    job = Job(seed, verbose)
    with _installed(job):
        try:
            job.run()
        except Exception as error:
            job.scheduler.fail(repr(error), error)
    if failure := job.scheduler.failure:
        again = f"python -m tests.weights.simulation {seed}"
        failure.args = (f"Seed {seed}: {failure} To run it again: {again}",)
        raise failure
    return job
