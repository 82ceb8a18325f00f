"""Real limits on a test's own processes, each of which can be lifted again."""

import contextlib
import itertools
import os
import resource
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

import tensorxfer as tx
from tests.support import sandbox
from tests.support.traffic import KiB, eventually, mapped_bytes, thread_count

_tags = itertools.count(1)


class Shortage(NamedTuple):
    limit: int
    leaving: Callable[[int], int]
    """In the process: the limit at which it has that much to spare."""
    remedy: str
    ladder: Sequence[int]
    """Amounts to spare, from nothing up to enough."""

    def prepare(self, process):
        """For a fresh process, before it has an endpoint."""
        from tests.conftest import unavailable  # which would slow each process's start

        if self.limit == resource.RLIMIT_NPROC:
            try:
                process.run(lambda _: sandbox.count_threads_apart())
            except sandbox.SandboxUnavailable as error:
                unavailable(str(error))
        return process

    @contextlib.contextmanager
    def here(self, spare):
        limits = resource.getrlimit(self.limit)
        resource.setrlimit(self.limit, (self.leaving(spare), limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(self.limit, limits)

    @contextlib.contextmanager
    def of(self, process, spare):
        stack = process.keep(lambda _: contextlib.ExitStack())
        process.run(lambda _: stack.enter_context(self.here(spare)))
        try:
            yield
        finally:
            if process.reusable:
                stack.close()

    def climb(self, attempt, first_rung=0):
        """Calls `attempt(spare)` up the ladder until it gives no errors. Each must name the limit.

        Every attempt starts from what the failures before it have left, so the last one shows that
        they did no harm. Returns how many failed.
        """
        for failures, spare in enumerate(self.ladder[first_rung:]):
            if not (errors := attempt(spare)):
                return failures
            for error in errors:
                assert self.remedy in str(error), f"with {spare} to spare: {error!r}"
        raise AssertionError(f"it never worked: {errors}")

    def climb_to_transfer(self, short, start, first_rung=0):
        """Climbs in the process `short`. `start()` gives Handles on a transfer's ends, with the
        receiving one last. Returns that of the attempt that worked."""
        ends = []

        def attempt(spare):
            with self.of(short, spare):
                try:
                    ends[:] = start()
                except tx.TransferError as error:
                    return [error]
                assert eventually(lambda: _errors(ends) is not None), f"a hang with {spare}"
                errors = _errors(ends)
                # An offer that outlived the limit would be pulled, which starts its backend, and
                # the next limit would come down in the middle of that.
                for end in ends:
                    end.cancel()
                assert eventually(lambda: all(end.done() for end in ends))
                settle(short)
            return errors

        self.climb(attempt, first_rung)
        return ends[-1]


def settle(*processes):
    """Waits for work in the background, which a change of limit would otherwise interrupt.

    UCX goes on connecting there, and stops listening if that finds no descriptor.
    """

    def asleep():
        threads = (path for one in processes for path in Path(f"/proc/{one.pid}/task").iterdir())
        with contextlib.suppress(OSError):  # a thread has just ended
            return all("State:\tS" in (thread / "status").read_text() for thread in threads)

    assert eventually(lambda: all(asleep() for _ in range(3)))


def messages(sender, receiver, make):
    """A `start` that sends one value, made beforehand, each time with another tag."""
    value = sender.keep(lambda _: make())

    def start():
        tag = next(_tags)
        receive = receiver.keep(lambda ep: ep.irecv(tag=tag))
        return sender.keep(lambda ep: ep.isend(value, receiver.address, tag=tag)), receive

    return start


def _errors(transfers):
    """None while they go on, and none of them has failed."""
    errors, done = [], [transfer for transfer in transfers if transfer.done()]
    for transfer in done:
        try:
            transfer._process.run(lambda _, transfer: transfer.wait() is None, transfer)
        except tx.TransferError as error:
            errors.append(error)
    return errors if errors or len(done) == len(transfers) else None


def _threads(spare):
    return thread_count() + spare


def _descriptors(spare):
    free = (number for number in itertools.count() if not os.path.lexists(f"/dev/fd/{number}"))
    return next(itertools.islice(free, spare, None))


def _memory(spare):
    return mapped_bytes() + spare


THREADS = Shortage(resource.RLIMIT_NPROC, _threads, "ulimit -u", range(16))
DESCRIPTORS = Shortage(resource.RLIMIT_NOFILE, _descriptors, "ulimit -n", range(256))
MEMORY = Shortage(
    resource.RLIMIT_AS, _memory, "ulimit -v", [0, *(256 * KiB << n for n in range(14))]
)
each_shortage = pytest.mark.parametrize(
    "shortage", [THREADS, DESCRIPTORS, MEMORY], ids=["threads", "descriptors", "memory"]
)
each_side = pytest.mark.parametrize("side", ["sender", "receiver"])
