"""Tensors that tell where they came from, and ways to hold a transfer still."""

import contextlib
import os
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
    """Runs one process at a time, so that each turn takes a transfer one stage further.

    `second` must be paused. On a busy machine a turn may achieve nothing, so a test has to accept
    an earlier stage too.
    """
    for _ in range(turns):
        hand_over(first, second)
        time.sleep(0.05)
        first, second = second, first


def hand_over(running, paused):
    running.pause()
    paused.resume()


def succeeded(transfer):
    """Waits for a transfer that may have been cancelled."""
    with contextlib.suppress(tx.Cancelled):
        transfer.wait()
        return True
    return False


def eventually(condition, patience=30):
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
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
