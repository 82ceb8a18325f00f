"""Weight sync where the links are the limit. Each host is a network namespace on a bridge."""

import time
from statistics import median
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks import weights
from benchmarks.actors import results_of, run_all
from benchmarks.report import WEIGHTS_DELTAS, WEIGHTS_FAN_OUT, duration
from benchmarks.weights import Meter, link_seconds, megabytes, size_of

WORKERS, KILLED = 8, 3
LATER_UPDATES = 3
BUCKET_BYTES = 2**20  # gloo's broadcast forwards a tensor only once it has all of it


class Replica:
    """The whole model, and the peers' ways of moving it. Each returns when it began and ended."""

    def __init__(self, ip, scale):
        super().__init__(ip)
        self.flat, self.state = weights.zeros(scale)
        self.random = np.random.default_rng(0)

    def change(self, share):
        weights.change(self.flat, share, self.random)

    def ticket(self):
        return self.endpoint.publish(self.state)

    def fetch(self, ticket):
        start = time.monotonic()
        self.endpoint.fetch(ticket, into=self.state)
        return start, time.monotonic()

    def broadcast(self, bucket_bytes):
        buckets = self.flat.split(bucket_bytes // self.flat.itemsize)
        self.group.barrier().wait()
        start = time.monotonic()
        for work in [self.group.broadcast(bucket, 0) for bucket in buckets]:
            work.wait()
        return start, time.monotonic()

    def pass_along(self, bucket_bytes):
        """Each rank receives the buckets from the rank before it, and sends them to the next."""
        group, rank = self.group, self.group.rank()
        buckets = list(enumerate(self.flat.split(bucket_bytes // self.flat.itemsize)))
        receives = [group.recv([bucket], rank - 1, tag) for tag, bucket in buckets if rank]
        group.barrier().wait()
        start, sends = time.monotonic(), []
        for tag, bucket in buckets:
            if rank:
                receives[tag].wait()
            if rank + 1 < group.size():
                sends.append(group.send([bucket], rank + 1, tag))
        for work in sends:
            work.wait()
        return start, time.monotonic()


class Trainer(Replica, weights.Trainer):
    pass


class Worker(Replica, weights.Worker):
    pass


class Outcome(NamedTuple):
    seconds: float
    sent: float  # by the trainer's interface
    received: float  # by the interface of the workers' host that received the most


def median_of(outcomes):
    return Outcome(*map(median, zip(*outcomes, strict=True)))


class Job:
    """A trainer on the first host, and workers on the hosts after it."""

    def __init__(self, network, spawn, hosts=WORKERS, per_host=1, scale=1):
        self.size = size_of(scale)
        self.trainer = spawn(Trainer, scale, host=network.hosts[0])
        places = network.hosts[1 : 1 + hosts] * per_host
        self.workers = [spawn(Worker, scale, host=host) for host in places]

    def connect(self, **options):
        weights.connect([self.trainer], self.workers, **options)
        return self

    def measure(self, move, share=1):
        """Change the model, call `move`, which returns its time, and check the workers' bits."""
        self.trainer.run("change", share)
        sender, receivers = Meter(self.trainer), list(map(Meter, self.workers))
        outcome = Outcome(move(), sender.sent(), max(meter.received() for meter in receivers))
        weights.check([self.trainer], self.workers)
        return outcome

    def sync(self, share=1, meanwhile=None):
        return self.measure(
            lambda: weights.sync([self.trainer], self.workers, meanwhile).seconds, share
        )

    def fetch(self):
        ticket = self.trainer.run("ticket")
        return self.measure(lambda: span(run_all(self.workers, "fetch", ticket)))

    def join_gloo(self, store):
        ranks = [self.trainer, *self.workers]
        for rank, actor in enumerate(ranks):
            actor.start("join_gloo", str(store), rank, len(ranks))
        results_of(ranks)

    def through_gloo(self, method, bucket_bytes):
        ranks = [self.trainer, *self.workers]
        return self.measure(lambda: span(run_all(ranks, method, bucket_bytes)))

    def report(self, results, title, outcome):
        multiple = outcome.seconds / link_seconds(self.size)
        assert multiple > 0.95, "the links were not limited"
        figures = {
            "time": duration(outcome.seconds),
            "transfers at the link's rate": f"{multiple:.2f}",
            "models out of the trainer": f"{outcome.sent / self.size:.2f}",
            "most models into a host": f"{outcome.received / self.size:.2f}",
        }
        results.add_row(WEIGHTS_FAN_OUT, f"{megabytes(self.size)}, {title}", figures)


def span(calls):
    return max(end for _, end in calls) - min(start for start, _ in calls)


def report_updates(results, job, title, later_updates):
    job.report(results, f"{title}: the first `update`", job.sync())
    later = median_of([job.sync() for _ in range(later_updates)])
    job.report(results, f"{title}: later updates", later)


def test_relays(results, network, spawn):
    report_updates(results, Job(network, spawn).connect(), f"{WORKERS} workers", LATER_UPDATES)


def test_peer_fetch(results, network, spawn):
    job = Job(network, spawn)
    job.report(results, f"{WORKERS} workers: plain `publish` and `fetch`", job.fetch())


@pytest.mark.parametrize(
    ("method", "bucket_bytes", "title"),
    [
        ("broadcast", size_of(), "gloo's broadcast of one buffer"),
        ("broadcast", BUCKET_BYTES, "gloo's broadcasts of 1 MiB buckets"),
        ("pass_along", BUCKET_BYTES // 4, "a chain of gloo's sends, of 256 KiB buckets"),
    ],
    ids=["flat", "buckets", "chain"],
)
def test_peer_gloo(results, network, spawn, tmp_path, method, bucket_bytes, title):
    job = Job(network, spawn)
    job.join_gloo(tmp_path / "store")
    job.report(results, f"{WORKERS} workers: {title}", job.through_gloo(method, bucket_bytes))


@pytest.mark.parametrize(
    ("stride", "title"),
    [(1, "the 3 furthest ahead"), (2, "the first, third and fifth")],
    ids=["adjacent", "apart"],
)
def test_killed(results, network, spawn, stride, title):
    job = Job(network, spawn).connect()
    job.sync()
    meters = {worker: Meter(worker) for worker in job.workers}

    def kill():
        time.sleep(link_seconds(job.size) / 3)
        # The workers that have received the most are nearest to the trainer, and feed the others.
        ahead = sorted(job.workers, key=lambda worker: -meters[worker].received())
        for worker in ahead[::stride][:KILLED]:
            worker.close()
            job.workers.remove(worker)
        return job.workers

    job.report(results, f"{WORKERS} workers, {title} killed", job.sync(meanwhile=kill))


def test_shared_hosts(results, network, spawn):
    job = Job(network, spawn, hosts=4, per_host=3).connect()
    report_updates(results, job, "3 workers on each of 4 hosts", later_updates=1)


def test_tenfold(results, network, spawn):
    job = Job(network, spawn, scale=10).connect()
    report_updates(results, job, f"{WORKERS} workers", later_updates=1)


def test_deltas(results, network, spawn):
    def report(title, outcome):
        figures = {
            "time": duration(outcome.seconds),
            "of the plain time": f"{outcome.seconds / plain.seconds:.3f}",
            "the trainer sends": megabytes(outcome.sent),
            "of the plain bytes": f"{outcome.sent / plain.sent:.1%}",
        }
        results.add_row(WEIGHTS_DELTAS, title, figures)

    def later(job, share, count):
        return median_of([job.sync(share) for _ in range(count)])

    one = Job(network, spawn, hosts=1)
    plain = min(one.fetch(), one.fetch())
    report(f"{megabytes(one.size)}, 1 worker: plain `publish` and `fetch`", plain)
    one.connect().sync()
    report("1 worker, 1% of the elements changed", later(one, 0.01, 5))
    report("1 worker, all of them changed", later(one, 1, 2))

    forced = Job(network, spawn, hosts=1).connect(deltas=True)
    forced.sync()
    report("1 worker, all of them changed, `deltas=True`", later(forced, 1, 2))

    many = Job(network, spawn).connect()
    many.sync()
    report(f"{WORKERS} workers, 1% of the elements changed", later(many, 0.01, 5))
