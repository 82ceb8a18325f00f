"""The conformance tests. Each runs between this process and a second one."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

import tensorxfer as tx
from tensorxfer.testing._process import TIMEOUT, Process
from tensorxfer.testing._side import BLOCK, HOST, Copy, Side, eventually, expect_equal, random_bytes

_MiB = 2**20
_STRAGGLER_SECONDS = 5.0  # for threads that end soon after `close`, and their descriptors


class BackendConformance:
    """What every backend has to pass. Name an installed one in a subclass, and run pytest:

        class TestMine(tensorxfer.testing.BackendConformance):
            backend = "mine"

    The `test_backend_` tests call its methods directly, and the `test_endpoint_` tests use it as
    an application would. Everything listens on 127.0.0.1.
    """

    backend: ClassVar[str]
    """The name of its entry point, in the group `tensorxfer.backends`."""

    _process: ClassVar[Process | None] = None

    # ---- The interface ----

    def test_backend_reads_a_whole_registration(self) -> None:
        with self._sides() as (here, there):
            here.read(here.connect(there.address), [Copy(there.register(), here.register(), BLOCK)])

    def test_backend_reads_any_part_of_a_registration(self) -> None:
        with self._sides() as (here, there):
            connection = here.connect(there.address)
            source, target = there.register(13, 2 * _MiB), here.register(4099, 3 * _MiB)
            for size in (1, 7, 4096, 2**16 + 1, _MiB + 3):
                first = Copy(source, target, size, 0, target.size - size)
                last = Copy(source, target, size, source.size - size, 5)
                here.read(connection, [first, last])

    def test_backend_reads_a_long_batch(self) -> None:
        with self._sides() as (here, there):
            source, target = there.register(), here.register()
            copies = [Copy(source, target, 1 + i, 7 * i, 2048 * (1023 - i)) for i in range(1024)]
            here.read(here.connect(there.address), copies)

    def test_backend_runs_batches_side_by_side(self) -> None:
        with self._sides() as (here, there):
            connection = here.connect(there.address)
            source, target = there.register(), here.register()
            for offset in range(0, BLOCK, _MiB):
                here.start(connection, [Copy(source, target, _MiB, offset, offset)])
            here.finish()

    def test_backend_keeps_apart_registrations_that_share_pages(self) -> None:
        with self._sides() as (here, there):
            connection, size = here.connect(there.address), 10_001
            sources = [there.register(i * size, size) for i in range(200)]
            targets = [here.register(i * size, size) for i in range(200)]
            here.read(connection, map(Copy, sources, targets, itertools.repeat(size)))
            for source, target in zip(sources[::2], targets[::2], strict=True):
                there.deregister(source)
                here.deregister(target)
            here.read(connection, map(Copy, sources[::-2], targets[1::2], itertools.repeat(size)))

    def test_backend_reads_new_memory_at_an_old_address(self) -> None:
        with self._sides() as (here, there):
            connection = here.connect(there.address)
            for seed, size in enumerate([_MiB, _MiB, 2 * _MiB, 100], start=10):
                there.refill(seed)
                here.refill(2 * seed)
                source, target = there.register(0, size), here.register(0, size)
                here.read(connection, [Copy(source, target, size)])
                there.deregister(source)
                here.deregister(target)

    def test_backend_reads_from_itself(self) -> None:
        with contextlib.closing(Side(self.backend, seed=1)) as here:
            source, target = here.register(0, _MiB), here.register(_MiB, _MiB)
            here.read(here.connect(here.address), [Copy(source, target, _MiB)])

    def test_backend_keeps_connections_apart(self) -> None:
        with self._sides() as (here, there):
            source, target = there.register(), here.register()
            copies = ([Copy(source, target, _MiB, offset)] for offset in itertools.count())
            first, second = here.connect(there.address), here.connect(there.address)
            here.read(first, next(copies))
            here.start(second, next(copies))
            here.disconnect(first)
            here.finish()
            here.read(second, next(copies))
            here.disconnect(second)
            here.read(here.connect(there.address), next(copies))

    def test_backend_waits_in_no_call_for_a_stopped_peer(self) -> None:
        with self._sides() as (here, there):
            address, copy = there.address, Copy(there.register(), here.register(), BLOCK)
            with self._peer().stopped():
                here.start(here.connect(address), [copy])
                any(here.poll() for _ in range(20))  # a device may need no help from the peer
            here.finish()

    def test_backend_ends_a_batch_that_loses_its_connection(self) -> None:
        with self._sides() as (here, there):
            connection = here.connect(there.address)
            source, target = there.register(), here.register()
            here.read(connection, [Copy(source, target, 1)])
            with self._peer().stopped():
                here.start(connection, [Copy(source, target, BLOCK)])
                here.disconnect(connection)
            here.finish_or_fail()

    def test_backend_ends_a_batch_that_loses_its_peer(self) -> None:
        with self._sides() as (here, there):
            connection = here.connect(there.address)
            source, target = there.register(), here.register()
            here.read(connection, [Copy(source, target, 1)])
            with (peer := self._peer()).stopped():
                here.start(connection, [Copy(source, target, BLOCK)])
                peer.kill()
            here.finish_or_fail()

    def test_backend_leaves_no_thread_or_descriptor(self) -> None:
        def use_once() -> None:
            with self._sides() as (here, there):
                local, remote = here.register(0, _MiB), there.register(0, _MiB)
                there.read(there.connect(here.address), [Copy(local, remote, 100, 0, 100)])
                here.read(here.connect(there.address), [Copy(remote, local, 100, 200, 200)])

        use_once()  # a library may start something once for the whole process
        before = _resources()
        for _ in range(3):
            use_once()
        assert eventually(lambda: (_resources() <= before).all(), _STRAGGLER_SECONDS), (
            f"threads and descriptors have grown from {before} to {_resources()}"
        )

    # ---- Through an endpoint ----

    def test_endpoint_sends_every_size(self) -> None:
        with self._endpoints(inline_bytes=0) as (here, there):
            for size in (1, 80, 4096, 2**16, 2**16 + 1, 4 * _MiB + 1, 64 * _MiB + 1):
                send = here.isend(tensor := random_bytes(size, seed=size), there.address)
                expect_equal(there.recv(), tensor, f"in a message of {size} bytes")
                self._expect_route(send, size)

    def test_endpoint_receives_many_tensors(self) -> None:
        with self._endpoints(inline_bytes=0) as (here, there):
            tensors = [random_bytes(70_000 if i % 5 == 0 else i, seed=i) for i in range(300)]
            receive = here.irecv()
            there.send(tensors, here.address)
            for i, (got, sent) in enumerate(zip(receive.wait(), tensors, strict=True)):
                expect_equal(got, sent, f"in tensor {i}")
            self._expect_route(receive, sum(map(len, tensors)))

    def test_endpoint_sends_strided_tensors(self) -> None:
        with self._endpoints() as (here, there):
            matrix = random_bytes(3000 * 3000).reshape(3000, 3000)
            for view in (matrix.T, matrix[::-2, 1::3], matrix[100:200]):
                send = here.isend(view, there.address)
                expect_equal(there.recv(), view, f"with strides {view.strides}")
                self._expect_route(send, view.size)

    def test_endpoint_writes_into_its_target_and_nowhere_else(self) -> None:
        with self._endpoints() as (here, there):
            for part in (np.s_[3 : _MiB + 3], np.s_[: 2 * _MiB : 2]):
                whole, expected = random_bytes(3 * _MiB), random_bytes(3 * _MiB)
                expected[part] = random_bytes(_MiB, seed=1)
                receive = here.irecv(into=whole[part])
                there.send(expected[part], here.address)
                self._expect_route(receive, _MiB)
                expect_equal(whole, expected, f"after a receive into {part}")

    def test_endpoint_sends_fresh_tensors_both_ways(self) -> None:
        with self._endpoints() as (here, there):
            for step in range(20):
                here.isend(random_bytes(100_000, seed=step), there.address)
                receive = here.irecv()
                there.send(there.recv(), here.address)
                expect_equal(receive.wait(), random_bytes(100_000, seed=step), f"in step {step}")

    def test_endpoint_serves_a_publication_as_it_is_now(self) -> None:
        with self._endpoints() as (here, there):
            ticket = here.publish(tensor := random_bytes(_MiB))
            for seed in (1, 2):
                tensor[:] = random_bytes(_MiB, seed)
                expect_equal(there.fetch(ticket), tensor, f"in fetch {seed}")

    def test_endpoint_fetches_until_the_release(self) -> None:
        with self._endpoints() as (here, there):
            ticket = there.publish(random_bytes(_MiB))
            self._expect_route(fetch := here.ifetch(ticket), _MiB)
            expect_equal(fetch.wait(), random_bytes(_MiB), "in a fetch")
            there.release(ticket)
            assert _fails(here.ifetch(ticket), tx.TicketExpired), "a released ticket still works"

    def test_endpoint_writes_nothing_after_a_cancel(self) -> None:
        with self._endpoints() as (here, there):
            ticket = there.publish(tensor := random_bytes(16 * _MiB))
            into = np.zeros_like(tensor)
            fetch = here.ifetch(ticket, into=into)
            eventually(lambda: into[:8].any() or fetch.done())
            fetch.cancel()
            if not _fails(fetch, tx.Cancelled):
                expect_equal(into, tensor, "in a fetch that was cancelled too late")
            into[:] = 0
            expect_equal(here.fetch(ticket), tensor, "in the next fetch")
            assert not into.any(), "a read went on after its transfer had ended"

    def test_endpoint_outlives_a_killed_peer(self) -> None:
        with self._endpoints() as (here, there):
            ticket = there.publish(tensor := random_bytes(16 * _MiB))
            into = np.zeros_like(tensor)
            fetch = here.ifetch(ticket, into=into)
            eventually(lambda: into[:8].any() or fetch.done())
            self._peer().kill()
            if not _fails(fetch, tx.PeerLost):
                expect_equal(into, tensor, "in a fetch that ended before the kill")
            with self._peer().hosting(tx.Endpoint, self.backend, host=HOST) as successor:
                self._expect_route(here.ifetch(successor.publish(random_bytes(_MiB))), _MiB)

    # ---- Setup ----

    @classmethod
    def teardown_class(cls) -> None:
        if cls._process:
            cls._process.kill()

    @classmethod
    def _peer(cls) -> Process:
        """Loading a library can take seconds, so one process is reused for every test."""
        if not cls._process or not cls._process.alive:
            cls._process = Process()
        return cls._process

    @contextlib.contextmanager
    def _sides(self) -> Iterator[tuple[Side, Side]]:
        with (
            self._peer().hosting(Side, self.backend, seed=2) as there,
            contextlib.closing(Side(self.backend, seed=1)) as here,
        ):
            yield here, there

    @contextlib.contextmanager
    def _endpoints(self, **options: Any) -> Iterator[tuple[tx.Endpoint, tx.Endpoint]]:
        options |= {"host": HOST, "timeout": TIMEOUT / 2}
        with (
            self._peer().hosting(tx.Endpoint, self.backend, **options) as there,
            tx.Endpoint(self.backend, **options) as here,
        ):
            yield here, there

    def _expect_route(self, transfer: tx.Transfer, size: int) -> None:
        transfer.wait()
        expected = {self.backend.lower(): size}
        assert transfer.routes == expected, f"the routes are {transfer.routes}, not {expected}"


def _fails(transfer: tx.Transfer, error: type[Exception]) -> bool:
    with contextlib.suppress(error):
        transfer.wait()
        return False
    return True


def _resources() -> np.typing.NDArray[np.int_]:
    return np.array([len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")])
