"""Sending numbered tensors between Remote processes, and running those processes in turns."""

import contextlib
import struct
from urllib.parse import urlsplit

import tensorxfer as tx
from tests.support.processes import await_idle, eventually
from tests.support.tensors import LARGE, SMALL, number_of, numbered

PROTOCOL = 7


def greeting(body, *, version=PROTOCOL, size=None):
    """A message of the handshake."""
    return struct.pack("<4sHH", b"TXFR", version, len(body) if size is None else size) + body


def send(sender, receiver, number, size=SMALL, **options):
    sender.run(lambda ep: ep.send(numbered(number, size), receiver.address, **options))


def isend(sender, receiver, number, size=SMALL, **options):
    return sender.keep(lambda ep: ep.isend(numbered(number, size), receiver.address, **options))


def recv(receiver, *args, **options):
    """Receives a numbered tensor, and returns its number."""
    return receiver.run(lambda ep: number_of(ep.recv(*args, **options)))


def connect(sender, receiver, size=0):
    """Connects the two, so that `sender` can send while `receiver` is paused.

    A `size` above the inline limit also connects the backend.
    """
    sender.ep.send(bytes(size), receiver.address, tag="connect")
    receiver.ep.recv(tag="connect")


def take_turns(first, second, turns):
    """Runs one process at a time, each until it can do no more without the other.

    `second` must be paused, and has the first turn. For host tensors, the number of turns decides
    which frames have crossed. A turn may end before a GPU has done its work, so tests with GPU
    tensors use `SteppedTransfer.reach`.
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
        """Unless woken, that thread ignores its links for a moment after a blocking call."""
        receive = ep.irecv(tag="never sent")
        receive.done()
        receive.cancel()

    if not process.busy:
        process.run(wake_progress_thread)
    await_idle(process)


def succeeded(transfer):
    """Waits for a transfer. Returns False if it was cancelled."""
    with contextlib.suppress(tx.Cancelled):
        transfer.wait()
        return True
    return False


def await_stats(process, **expected):
    assert eventually(lambda: expected.items() <= process.ep.stats().items()), process.ep.stats()


def port_of(address):
    return urlsplit(str(address)).port


def secret_of(address):
    return urlsplit(str(address)).username


def close_now(ep):
    with contextlib.suppress(tx.TransferTimeout):
        ep.close(timeout=0)


def route_between(sender, receiver):
    sent = sender.isend(numbered(1, LARGE), receiver.address)
    sent.wait()
    receiver.recv()
    (route,) = sent.routes
    return route
