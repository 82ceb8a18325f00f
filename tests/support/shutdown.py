"""Delivering Ctrl-C, or resuming a peer, at a chosen moment of a call or of shutdown."""

import contextlib
import os
import signal
import sys
import threading
import time

import pytest

from tests.support.processes import eventually


@contextlib.contextmanager
def ctrl_c(when, first=lambda: None):
    """Expects the block to be interrupted once `when()` holds. `first` runs at that very moment."""

    def handle(*_):
        first()
        raise KeyboardInterrupt

    def press():
        eventually(when)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, handle)
    try:
        threading.Thread(target=press).start()
        with pytest.raises(KeyboardInterrupt) as caught:
            yield caught
    finally:
        signal.signal(signal.SIGINT, before)


def pending(ep, count):
    return lambda: ep.stats()["pending_transfers"] == count


def resume_during_shutdown(_, pid):
    """Resumes `pid` during this interpreter's shutdown, so that a transfer continues then."""

    class Last:
        def __del__(self, kill=os.kill, sleep=time.sleep, pid=pid, number=signal.SIGCONT):
            kill(pid, number)
            sleep(0.15)

    sys.last_of_all = Last()
