"""Runs an object in a second process, and forwards method calls to it."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

TIMEOUT = 60.0  # seconds; only a hang takes that long

_Object = TypeVar("_Object")


class Process:
    """A new interpreter. A fork could break a library that has threads or pinned pages."""

    def __init__(self) -> None:
        parent_end, child_end = socket.socketpair()
        program = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as p; p._serve()"
        with child_end:
            command = [sys.executable, "-c", program, *sys.path]
            self._child = subprocess.Popen(command, stdin=child_end.fileno())
        self._pipe = Connection(parent_end.detach())

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    @contextlib.contextmanager
    def hosting(self, cls: type[_Object], *args: Any, **options: Any) -> Iterator[_Object]:
        """Makes an instance in the process, yields a proxy for it, and closes it afterwards."""
        self.call(cls, *args, **options)
        try:
            yield cast(_Object, _Proxy(self, cls))
            if self.alive:
                self.call("close")
        except BaseException:
            self.kill()  # whatever state it is in must not fail the next test too
            raise

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Stops the process. If the block waits for it, a watchdog resumes it and this fails."""
        self._child.send_signal(signal.SIGSTOP)
        os.waitpid(self._child.pid, os.WUNTRACED)
        watchdog = threading.Timer(TIMEOUT / 4, self._child.send_signal, [signal.SIGCONT])
        watchdog.start()
        try:
            yield
            if watchdog.finished.is_set():
                raise AssertionError("a call waited for a peer that was stopped")
        finally:
            watchdog.cancel()
            self._child.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
        self._pipe.close()

    def call(self, target: type | str, /, *args: Any, **options: Any) -> Any:
        """A class replaces the object. A name calls that method of it, or gets that attribute."""
        self._pipe.send((target, args, options))
        if not self._pipe.poll(TIMEOUT):
            raise AssertionError(f"the peer hangs in {target}")
        try:
            result, trace = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise AssertionError(f"the peer ended with {self._child.wait()} in {target}") from None
        if trace:
            raise AssertionError(f"the peer failed:\n{trace}")
        return result


class _Proxy:
    def __init__(self, process: Process, cls: type) -> None:
        self._process, self._cls = process, cls

    def __getattr__(self, name: str) -> Any:
        call = functools.partial(self._process.call, name)
        return call if callable(getattr(self._cls, name, None)) else call()


def _serve() -> None:
    pipe, hosted = Connection(os.dup(0)), None
    with contextlib.suppress(EOFError):
        while True:
            target, args, options = pipe.recv()
            try:
                if isinstance(target, str):
                    found = getattr(hosted, target)
                    pipe.send((found(*args, **options) if callable(found) else found, ""))
                else:
                    hosted = target(*args, **options)
                    pipe.send((None, ""))
            except Exception:
                pipe.send((None, traceback.format_exc()))
