"""Virtual time, and the processes, threads and locks that live in it.

Each thread is a greenlet, which runs until it waits or the seed preempts it.
"""

import heapq
import itertools
import math

import greenlet

_MOST_EVENTS = 2_000_000
_MOST_READINGS = 100_000  # of the clock, by a thread that does not wait in between
_LONGEST_PREEMPTION = 0.005


class ViolationError(AssertionError):
    """A promise has been broken."""


class Process:
    def __init__(self, scheduler, name, host):
        self._scheduler, self.name, self.host = scheduler, name, host
        self.alive, self.stopped = True, False
        self.deferred = []
        """The events that have come due while it was stopped."""

    def resume(self):
        self.stopped = False
        deferred, self.deferred = self.deferred, []
        for action in deferred:
            self._scheduler.after(0, action, self)


class Thread:
    def __init__(self, scheduler, process, name, function):
        self._scheduler, self.process, self.name = scheduler, process, name
        self._function, self._waits, self._joiners = function, 0, []
        self.ended = False
        self.greenlet = greenlet.greenlet(self._run, scheduler.loop)

    def _run(self):
        try:
            self._function()
        except Exception as error:
            self._scheduler.fail(f"{self.process.name}, {self.name}: {error!r}", error)
        finally:
            self.ended, self._function = True, None
            wake_all(self._joiners)

    def wake(self, delay=None):
        """Ends its current wait after that delay, unless the wait has ended by then."""
        scheduler, wait = self._scheduler, self._waits

        def switch():
            if wait == self._waits:
                self._waits += 1
                scheduler.switch_to(self)

        scheduler.after(scheduler.jitter() if delay is None else delay, switch, self.process)

    def is_alive(self):
        return not self.ended

    def join(self, timeout=None):
        self._scheduler.wait_until(lambda: self.ended, self._joiners, timeout)


def wake_all(waiters):
    while waiters:
        waiters.pop().wake()


class Scheduler:
    def __init__(self, rng, preemption, verbose):
        """`preemption` is the chance that a thread loses its core at each point where it can."""
        self._rng, self._preemption, self._verbose = rng, preemption, verbose
        self._events, self._order, self._readings = [], itertools.count(), 0
        self.loop = greenlet.getcurrent()
        self.time, self.current, self.threads = 0.0, None, []
        self.failure, self.ended, self.steps = None, False, []

    def log(self, text):
        self.steps.append(line := f"{self.time:9.4f}  {text}")
        if self._verbose:
            print(line)

    def fail(self, text, cause=None):
        """Ends the run. It raises nothing, since the code under test might catch that."""
        if not self.failure and not self.ended:
            self.failure = ViolationError(f"At {self.time:.4f} s: {text}")
            self.failure.__cause__ = cause

    def after(self, delay, action, process=None):
        """The action of a process waits while that is stopped, and is dropped if it has died."""
        heapq.heappush(self._events, (self.time + delay, next(self._order), action, process))

    def jitter(self):
        return self._rng.random() * 1e-4

    def run(self, main):
        """Runs until the thread `main` has ended or a promise is broken."""
        for _ in range(_MOST_EVENTS):
            if main.ended or self.failure or not self._events:
                break
            self.time, _, action, process = heapq.heappop(self._events)
            if process is None or (process.alive and not process.stopped):
                action()
            elif process.alive:
                process.deferred.append(action)
        if not main.ended:
            self.fail("The run does not end.")

    def unwind(self):
        """Ends the threads that are left, such as those of killed processes."""
        self.ended = True
        for thread in self.threads:
            self.current = thread
            thread.greenlet.throw()
        self.current = None

    def switch_to(self, thread):
        self.current, self._readings = thread, 0
        thread.greenlet.switch()
        self.current = None

    # The calls of a thread

    def now(self):
        """The clock of the caller's host."""
        self._readings += 1
        if self._readings > _MOST_READINGS:
            raise ViolationError("The thread spins without waiting.")
        return self.current.process.host.clock(self.time)

    def start_thread(self, name, function, process=None):
        thread = Thread(self, process or self.current.process, name, function)
        self.threads.append(thread)
        thread.wake()
        return thread

    def block(self, seconds):
        if self.ended:
            raise greenlet.GreenletExit
        if seconds != math.inf:
            self.current.wake(seconds + self.jitter())
        self.loop.switch()

    def sleep(self, seconds):
        self.wait_until(lambda: False, [], seconds)

    def preempt(self):
        if self.current and not self.ended and self._rng.random() < self._preemption:
            self.sleep(self._rng.random() ** 3 * _LONGEST_PREEMPTION)

    def wait_until(self, condition, waiters, seconds=None):
        """Returns the condition's last value. Whoever changes it wakes the `waiters`."""
        end = math.inf if seconds is None else self.time + seconds
        while not (value := condition()) and self.time < end:
            waiters.append(thread := self.current)
            self.block(end - self.time)
            if thread in waiters:
                waiters.remove(thread)
        return value


class Condition:
    """As `threading.Condition`, with its reentrant lock."""

    def __init__(self, scheduler):
        self._scheduler, self._owner, self._depth = scheduler, None, 0
        self._for_lock, self._for_notice, self._notices = [], [], 0

    def acquire(self, blocking=True, timeout=-1):
        scheduler, me = self._scheduler, self._scheduler.current
        scheduler.preempt()
        seconds = 0 if not blocking else None if timeout < 0 else timeout
        if not scheduler.wait_until(lambda: self._owner in (None, me), self._for_lock, seconds):
            return False
        self._owner, self._depth = me, self._depth + 1
        return True

    def release(self, *_):
        assert self._owner is self._scheduler.current or self._scheduler.ended
        self._depth -= 1
        if self._depth <= 0:
            self._owner = None
            wake_all(self._for_lock)

    __enter__ = acquire

    def __exit__(self, *_):
        self.release()

    def wait(self, timeout=None):
        depth, notices, self._depth = self._depth, self._notices, 1
        self.release()
        notified = self._scheduler.wait_until(
            lambda: self._notices != notices, self._for_notice, timeout
        )
        self.acquire()
        self._depth = depth
        return notified

    def wait_for(self, predicate, timeout=None):
        scheduler = self._scheduler
        end = math.inf if timeout is None else scheduler.time + timeout
        while not (value := predicate()) and scheduler.time < end:
            self.wait(end - scheduler.time)
        return value

    def notify_all(self):
        self._notices += 1
        wake_all(self._for_notice)
