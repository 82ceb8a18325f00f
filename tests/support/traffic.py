"""Tensors that tell where they came from, and ways to hold a transfer still."""

import contextlib
import os
import re
import resource
import socket
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest

import tensorxfer as tx

KiB, MiB = 2**10, 2**20
SMALL = 80  # travels inline
LARGE = 3 * MiB  # is offered, and takes several frames
HUGE = 64 * MiB  # fits in no ring or socket buffer
MARK = -1  # in no numbered tensor

small_and_large = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])


def numbered(number, size=SMALL):
    """A tensor of `size` bytes. Its elements differ from each other and from any other number's."""
    return np.arange(number << 32, (number << 32) + size // 8, dtype=np.int64)


def number_of(tensor):
    """The number that a tensor was made from. Fails unless every element agrees."""
    number = int(tensor[0]) >> 32
    assert np.array_equal(tensor, numbered(number, tensor.nbytes)), "the tensor is torn"
    return number


def marked(size):
    return np.full(size // 8, MARK, dtype=np.int64)


def is_marked(tensor):
    return bool((tensor == MARK).all())


def send(sender, receiver, number, size=SMALL, **options):
    sender.run(lambda ep: ep.send(numbered(number, size), receiver.address, **options))


def isend(sender, receiver, number, size=SMALL, **options):
    return sender.keep(lambda ep: ep.isend(numbered(number, size), receiver.address, **options))


def recv(receiver, *args, **options):
    """The number of the next tensor."""
    return receiver.run(lambda ep: number_of(ep.recv(*args, **options)))


def connect(sender, receiver, size=0):
    """Afterwards `sender` needs no help from `receiver` to send. A `size` connects a backend."""
    sender.ep.send(bytes(size), receiver.address, tag="connect")
    receiver.ep.recv(tag="connect")


def take_turns(first, second, turns):
    """Runs one process at a time, each until it can do no more without the other.

    `second` must be paused, and has the first turn. For host tensors, the number of turns decides
    which frames have crossed. A turn may end before a GPU has done its work, so tests with GPU
    tensors use `Flight.reach`.
    """
    finish_turn(first)
    for _ in range(turns):
        hand_over(first, second)
        first, second = second, first


def hand_over(running, paused):
    """Pauses one process, and gives the other a whole turn."""
    running.pause()
    paused.resume()
    finish_turn(paused)


def finish_turn(process):
    """Returns once a running process has acted on every frame that it has been sent."""

    def wake_progress_thread(ep):
        """That thread ignores its links for a moment after a blocking call, unless it is needed."""
        receive = ep.irecv(tag="never sent")
        receive.done()
        receive.cancel()

    if not process.busy:
        process.run(wake_progress_thread)
    await_idle(process)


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


def succeeded(transfer):
    """Waits for a transfer that may have been cancelled."""
    with contextlib.suppress(tx.Cancelled):
        transfer.wait()
        return True
    return False


def eventually(condition, patience=30, interval=0.005):
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(interval)
    return True


def await_stats(process, **expected):
    assert eventually(lambda: expected.items() <= process.ep.stats().items()), process.ep.stats()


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


def port_of(address):
    return urlsplit(str(address)).port


def secret_of(address):
    return urlsplit(str(address)).username
