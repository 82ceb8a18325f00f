"""Real resource limits (setrlimit) on a test's own processes, which can be lifted again."""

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
from tests.support.processes import eventually, mapped_bytes, thread_count
from tests.support.tensors import KiB

_tags = itertools.count(1)


class ResourceLimit(NamedTuple):
    rlimit: int
    limit_leaving: Callable[[int], int]
    """Runs in the limited process, and returns the limit that leaves it this much to spare."""
    remedy: str
    spare_amounts: Sequence[int]
    """The amounts to leave spare, in rising order from nothing up to enough."""

    def prepare(self, process):
        """Readies a fresh process for this limit. Call it before the process has an endpoint."""
        from tests.conftest import unavailable  # at the top, it would slow each process's start

        if self.rlimit == resource.RLIMIT_NPROC:
            try:
                process.run(lambda _: sandbox.count_threads_apart())
            except sandbox.SandboxUnavailable as error:
                unavailable(str(error))
        return process

    @contextlib.contextmanager
    def applied(self, spare):
        limits = resource.getrlimit(self.rlimit)
        resource.setrlimit(self.rlimit, (self.limit_leaving(spare), limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(self.rlimit, limits)

    @contextlib.contextmanager
    def applied_to(self, process, spare):
        stack = process.keep(lambda _: contextlib.ExitStack())
        process.run(lambda _: stack.enter_context(self.applied(spare)))
        try:
            yield
        finally:
            if process.reusable:
                stack.close()

    def relax_until_success(self, attempt, skip=0):
        """Calls `attempt(spare)` with more and more to spare, until it returns no errors.

        Each error must name the limit. Every attempt starts from the state that the earlier
        failures left, so the last one shows that they did no harm. Returns how many attempts
        failed.
        """
        for failures, spare in enumerate(self.spare_amounts[skip:]):
            if not (errors := attempt(spare)):
                return failures
            for error in errors:
                assert self.remedy in str(error), f"with {spare} to spare: {error!r}"
        raise AssertionError(f"it never worked: {errors}")

    def relax_until_transferred(self, limited, start, skip=0):
        """Relaxes the limit of the process `limited` until a transfer succeeds.

        `start()` returns Handles on a transfer's ends, with the receiving end last. This returns
        the receiving end of the attempt that succeeded.
        """
        ends = []

        def attempt(spare):
            with self.applied_to(limited, spare):
                try:
                    ends[:] = start()
                except tx.TransferError as error:
                    return [error]
                assert eventually(lambda: _errors(ends) is not None), f"a hang with {spare}"
                errors = _errors(ends)
                # An offer that outlived the limit would be pulled, which starts its backend, and
                # the next limit would be applied in the middle of that start.
                for end in ends:
                    end.cancel()
                assert eventually(lambda: all(end.done() for end in ends))
                settle(limited)
            return errors

        self.relax_until_success(attempt, skip)
        return ends[-1]


def settle(*processes):
    """Waits for work in the background, which a change of limit would otherwise interrupt.

    UCX goes on connecting in the background, and stops listening if it then gets no descriptor.
    """

    def asleep():
        threads = (path for one in processes for path in Path(f"/proc/{one.pid}/task").iterdir())
        with contextlib.suppress(OSError):  # a thread has just ended
            return all("State:\tS" in (thread / "status").read_text() for thread in threads)

    assert eventually(lambda: all(asleep() for _ in range(3)))


def message_starter(sender, receiver, make):
    """Returns a `start` function that sends the same value with a new tag at each call."""
    value = sender.keep(lambda _: make())

    def start():
        tag = next(_tags)
        receive = receiver.keep(lambda ep: ep.irecv(tag=tag))
        return sender.keep(lambda ep: ep.isend(value, receiver.address, tag=tag)), receive

    return start


def _errors(transfers):
    """Returns the transfers' errors, or None while some are pending and none has failed."""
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


THREADS = ResourceLimit(resource.RLIMIT_NPROC, _threads, "ulimit -u", range(16))
DESCRIPTORS = ResourceLimit(resource.RLIMIT_NOFILE, _descriptors, "ulimit -n", range(256))
MEMORY = ResourceLimit(
    resource.RLIMIT_AS, _memory, "ulimit -v", [0, *(256 * KiB << n for n in range(14))]
)
each_limit = pytest.mark.parametrize(
    "limit", [THREADS, DESCRIPTORS, MEMORY], ids=["threads", "descriptors", "memory"]
)
each_side = pytest.mark.parametrize("side", ["sender", "receiver"])
