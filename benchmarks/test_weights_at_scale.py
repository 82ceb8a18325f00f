"""A simulation of weight sync from 256 trainer ranks to 1,024 workers. No weights are moved.

The planner, the directory and the choice of relays are the real ones, and their CPU time is
measured. The links are a model, which advances all the workers in small steps of time.
"""

import math
import random
import time
from statistics import median
from typing import NamedTuple

import numpy as np
import pytest

import tensorxfer as tx
from benchmarks.report import WEIGHTS_AT_SCALE, duration
from benchmarks.rounds import loopback_bytes
from tensorxfer.address import host_id, redact
from tensorxfer.weights import _layout, _runtime
from tensorxfer.weights import _messages as m
from tensorxfer.weights._directory import Client, Directory
from tensorxfer.weights._plan import Section, make_plan
from tensorxfer.weights._runtime import garbage_collection_paused
from tensorxfer.weights._staging import WINDOW

RANKS, RANKS_PER_HOST = 256, 8
WORKERS, TENSOR_PARALLEL = 1024, 8
LINK = 100e9 / 8  # bytes a second, for each host in each direction
STEP = 100e-6  # seconds; it is also how long news of a complete chunk takes to have an effect


def llama_70b():
    """Each tensor's name and shape, and the axis that tensor parallelism splits."""
    hidden, inner, keys, vocabulary = 8192, 28672, 1024, 128256
    yield "model.embed_tokens.weight", (vocabulary, hidden), 0
    for layer in range(80):
        for name, shape, axis in [
            ("self_attn.q_proj", (hidden, hidden), 0),
            ("self_attn.k_proj", (keys, hidden), 0),
            ("self_attn.v_proj", (keys, hidden), 0),
            ("self_attn.o_proj", (hidden, hidden), 1),
            ("mlp.gate_proj", (inner, hidden), 0),
            ("mlp.up_proj", (inner, hidden), 0),
            ("mlp.down_proj", (hidden, inner), 1),
            ("input_layernorm", (hidden,), None),
            ("post_attention_layernorm", (hidden,), None),
        ]:
            yield f"model.layers.{layer}.{name}.weight", shape, axis
    yield "model.norm.weight", (hidden,), None
    yield "lm_head.weight", (vocabulary, hidden), 0


MODEL_BYTES = sum(2 * math.prod(shape) for _, shape, _ in llama_70b())


def layout_of(part, parts, is_fsdp):
    layout = []
    for slot, (name, shape, axis) in enumerate(llama_70b()):
        start, extents = [0] * len(shape), list(shape)
        if (axis := 0 if is_fsdp else axis) is not None:
            extents[axis] //= parts
            start[axis] = part * extents[axis]
        layout.append(_layout.Block(name, "bfloat16", 2, shape, (*start,), (*extents,), slot))
    return layout


class Plans(NamedTuple):
    layouts: list[bytes]  # each trainer rank's
    sections: list[Section]  # each tensor-parallel rank's, without the reads
    reads: int
    seconds: float  # of one worker's CPU time


@pytest.fixture(scope="module")
def plans():
    with garbage_collection_paused():  # as a Subscriber does
        return make_plans()


def make_plans():
    encoded = [_layout.encode(layout_of(rank, RANKS, True)) for rank in range(RANKS)]
    start = time.process_time()
    layouts = list(map(_layout.decode, encoded))
    list(map(_layout.positions, layouts))
    decoding, sections, times = time.process_time() - start, [], []
    for part in range(TENSOR_PARALLEL):
        into, start = layout_of(part, TENSOR_PARALLEL, False), time.process_time()
        (section,) = make_plan(layouts, into, [None] * len(into))
        times.append(time.process_time() - start)
        sections.append(section)
        reads = sum(len(chunk.reads) for chunk in section.chunks)
        for chunk in section.chunks:  # they take much memory, and the model needs none of them
            chunk.reads.clear()
    return Plans(encoded, sections, reads, decoding + median(times))


def client_on(host, number):
    place = f"10.0.{host // 256}.{host % 256}:{20000 + number}"
    return Client(f"{number:016x}", f"tx1://{number:032x}@{place}/{host:08x}{number:016x}")


def ticket_of(client, version):
    return f"{client.address}/{version:016x}"


class Leader:
    """The real directory, with a record of its messages and of the CPU time that it takes."""

    def __init__(self, client):
        self._directory = Directory(client.id, client.address, RANKS, False, 0.0)
        self.now, self._serial = 0.0, 0
        self.messages, self.seconds = [], 0.0

    def handle(self, client, message):
        """Returns what the leader sends in turn."""
        self._serial += 1
        start = time.process_time()
        self._directory.handle(client, self._serial, message, self.now)
        self.seconds += time.process_time() - start
        outbox, self._directory.outbox = self._directory.outbox, []
        self.messages += [message, *(answer for _, _, answer in outbox)]
        return outbox

    def sweep(self, connected):
        start = time.process_time()
        self._directory.sweep(connected, self.now)
        self.seconds += time.process_time() - start

    def take_work(self):
        """The work since the last call. Its messages cross a real connection to be measured."""
        work = Work(len(self.messages), self.seconds, *send_over_tcp(self.messages))
        self.messages, self.seconds = [], 0.0
        return work


class Work(NamedTuple):
    messages: int
    directory_seconds: float
    messaging_seconds: float
    size: int


def send_over_tcp(messages):
    """Returns the CPU time at both ends, and the bytes on the wire."""
    with tx.Endpoint("tcp") as sender, tx.Endpoint("tcp") as receiver:
        sender.connect(receiver.address)
        start, before = time.process_time(), loopback_bytes()
        for message in messages:
            send = sender.isend(m.pack("0" * 16, 1, message), receiver.address)
            m.unpack(receiver.recv())
            send.wait()
        return time.process_time() - start, loopback_bytes() - before


class Job:
    def __init__(self, plans, workers_per_host):
        self._plans, self._random = plans, random.Random(0)
        self.ranks = [client_on(n // RANKS_PER_HOST, n) for n in range(RANKS)]
        self.workers = [client_on(RANKS + n // workers_per_host, RANKS + n) for n in range(WORKERS)]
        self.sections = [plans.sections[n % TENSOR_PARALLEL] for n in range(WORKERS)]
        self.leader, self._offer = Leader(self.ranks[0]), None

    def _in_any_order(self, members):
        return self._random.sample(list(enumerate(members)), len(members))

    def start(self, version):
        """Publishes a version to waiting workers. Returns each one's relay, or -1 for none."""
        leader, earlier = self.leader, self._offer
        for _, worker in self._in_any_order(self.workers):
            known = (earlier.layout_id, earlier.version) if earlier else (None, None)
            leader.handle(worker, m.Ask(version, *known))
        for number, rank in self._in_any_order(self.ranks):
            outbox = leader.handle(rank, self._report(number, version))
        self._offer = next(answer for _, _, answer in outbox if isinstance(answer, m.Offer))

        by_ticket = {ticket_of(worker, version): n for n, worker in enumerate(self.workers)}
        relays = np.empty(WORKERS, int)
        for number, worker in self._in_any_order(self.workers):
            section, ticket = self.sections[number], ticket_of(worker, version)
            join = m.Join(
                self._offer.version, section.signature, len(section.chunks), ticket, None, []
            )
            route = next(one for to, _, one in leader.handle(worker, join) if to == worker)
            relays[number] = by_ticket.get(route.relay, -1)
        return relays

    def _report(self, number, version):
        layout, now = self._plans.layouts[number], self.leader.now
        layout_id, kept = _layout.digest(layout), range(max(version - 1, 1), version + 1)
        held = [(n, ticket_of(self.ranks[number], n), layout_id, now) for n in kept]
        layouts = {} if self._offer else {layout_id: layout}
        return m.Report(number, RANKS, 0.0, now, [self.ranks[0].id], 0.0, held, layouts, None)

    def finish(self, seconds):
        """What the leader does during a transfer of that length, and at its end."""
        leader, version = self.leader, self._offer.version
        connected = {redact(client.address) for client in self.ranks + self.workers}
        for second in range(1, int(seconds) + 1):
            leader.now += 1
            leader.sweep(connected)
            for worker in self.workers if second % _runtime.SILENCE == 0 else ():
                leader.handle(worker, m.Note(None, version, True))
        for number, worker in self._in_any_order(self.workers):
            leader.handle(worker, m.Finished(version, self.sections[number].signature))
            leader.handle(worker, m.Note(version, version, True, True))
            leader.handle(worker, m.Note(version, None, False))


class Outcome(NamedTuple):
    seconds: float
    limit: float  # the seconds that the busiest worker's host needs to receive its bytes
    trainer_bytes: float
    hops: int


def transfer(job, relays):
    """Moves each worker's chunks in order. Flows that want more than a link has share it.

    A worker reads no further than its window allows, and only chunks that its relay has completed.
    """
    hosts = np.array([int(host_id(worker.address), 16) for worker in job.workers])
    is_root = relays < 0
    assert not (hosts == hosts[relays])[~is_root].any(), "the model has no relays within a host"

    # The sections lie end to end, so one array has the bounds of every chunk.
    sections = job.sections[:TENSOR_PARALLEL]
    chunks = [chunk for section in sections for chunk in section.chunks]
    bounds = np.cumsum([0.0, *(chunk.size for chunk in chunks), math.inf])
    rank_hosts = np.array([*(chunk.ranks[0] // RANKS_PER_HOST for chunk in chunks), 0])
    firsts = np.cumsum([0, *(len(section.chunks) for section in sections)])
    first, last = (np.resize(ends, WORKERS) for ends in (firsts[:-1], firsts[1:]))

    done, position, steps, capacity = first.copy(), bounds[first], 0, LINK * STEP
    announced, sources, roots = done, hosts[relays], np.flatnonzero(is_root)
    while (done < last).any():
        available = announced[relays]
        available[roots], sources[roots] = last[roots], rank_hosts[done[roots]]
        wanted = bounds[np.minimum(available, announced + WINDOW)] - position
        wanted = np.minimum(wanted, capacity)
        load = np.maximum(np.bincount(sources, wanted)[sources], np.bincount(hosts, wanted)[hosts])
        position += wanted * (capacity / np.maximum(load, capacity))
        announced, steps = done, steps + 1
        while (is_complete := position > bounds[done + 1] - 0.5).any():
            done = done + is_complete

    sizes, hops, upstream = bounds[last] - bounds[first], 0, np.arange(WORKERS)
    while (upstream := upstream[upstream >= 0]).size:
        hops, upstream = hops + 1, relays[upstream]
    return Outcome(steps * STEP, np.bincount(hosts, sizes).max() / LINK, sizes[roots].sum(), hops)


def size_text(size):
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


@pytest.mark.parametrize("workers_per_host", [8, 1])
def test_weights_at_scale(results, plans, workers_per_host):
    column = f"{workers_per_host} worker{'s' * (workers_per_host > 1)} on each host"

    def add(title, figure):
        results.add_row(WEIGHTS_AT_SCALE, title, {column: figure})

    job = Job(plans, workers_per_host)
    relays = job.start(1)
    outcome = transfer(job, relays)
    add("the links' limit", f"{outcome.limit:.2f} s")
    add("simulated transfer, in multiples of that", f"{outcome.seconds / outcome.limit:.2f}")
    add("models that the trainer sends", f"{outcome.trainer_bytes / MODEL_BYTES:.2f}")
    add("workers in the longest chain", str(outcome.hops))
    add("a worker's chunks", f"{len(plans.sections[-1].chunks):,}")
    add("the reads in those chunks", f"{plans.reads:,}")
    add("a worker's planning, first version only", f"{plans.seconds:.1f} s")

    for version, title in (1, "first version"), (2, "later version"):
        if version > 1:
            job.start(version)
        before = job.leader.take_work()
        job.finish(outcome.seconds)
        work = Work(*map(sum, zip(before, job.leader.take_work(), strict=True)))
        add(f"{title}: the leader's messages", f"{work.messages:,}")
        add(f"{title}: their bytes", size_text(work.size))
        add(f"{title}: CPU time in the directory", duration(work.directory_seconds))
        add(f"{title}: CPU time of the messages, at both ends", duration(work.messaging_seconds))
        waiting = before.directory_seconds + before.messaging_seconds + before.size / LINK
        seconds = waiting + plans.seconds * (version == 1) + outcome.seconds
        add(f"{title}: whole sync, in multiples of the limit", f"{seconds / outcome.limit:.2f}")
