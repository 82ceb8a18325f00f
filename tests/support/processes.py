"""Polling for a condition, and what /proc says about a process's threads, memory and files."""

import contextlib
import os
import re
import resource
import socket
import time
from pathlib import Path


def eventually(condition, timeout=30, interval=0.005):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(interval)
    return True


def await_idle(*processes):
    """Waits for a moment at which every thread of these processes is asleep.

    A thread that waits for a core is not asleep, so the machine's load does not matter. Threads are
    read one after another, so it takes two readings between which none of them has run.
    """

    def idle():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread has just ended
            threads = _thread_states(processes)
            asleep = all(state == "S" for state, _ in threads.values())
            return asleep and threads == _thread_states(processes)

    assert eventually(idle, interval=0.001), "a thread never goes to sleep"


def _thread_states(processes):
    """Each thread's state and context switches. NCCL's threads spin while they wait for a peer."""
    threads = {}
    for process in processes:
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            status = (thread / "status").read_text()
            if not status.startswith("Name:\ttx-nccl"):
                state = status.partition("State:\t")[2][:1]
                threads[thread] = state, re.findall(r"ctxt_switches:\t(\d+)", status)
    return threads


def mapped_bytes():
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def thread_count():
    return len(os.listdir("/proc/self/task"))


def thread_names():
    names = set()
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.add(path.read_text().strip())
    return names


def descriptors():
    """What this process has open, as /proc names it."""
    names = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(f"/proc/self/fd/{number}"))
    return sorted(names)


def listening_on():
    """The hosts and ports on which this process listens."""
    places = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found = socket.socket(fileno=int(number))
            try:
                listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and found.family != socket.AF_UNIX:
                    places.add(found.getsockname()[:2])
            finally:
                found.detach()
    return places
