"""A real process that runs the functions that a test gives it.

Each function is called with the process's endpoint. What it returns comes back, and what it raises,
failed assertions included, is raised in the test:

    def test_hello(a, b):
        a.run(lambda ep: ep.send("hello", b.address))
        assert b.run(lambda ep: ep.recv()) == "hello"

A Remote that a function refers to travels as its `address` and `pid` alone. For single calls there
is a shorter form, in which a Handle stands for an object that stays in its process:

    receive = b.keep(lambda ep: ep.irecv())
    a.ep.send("hello", b.address)
    assert receive.wait() == "hello"
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import cloudpickle

import tensorxfer as tx
from tests.support import sandbox

ROOT = Path(__file__).parents[2]
HANG_TIMEOUT = 120  # seconds; only a hang takes that long

kept = SimpleNamespace()
"""State that persists between functions until the endpoint is replaced: `remote.kept.x`."""
_endpoint = None


class Remote:
    def __init__(self, *, direct_copy=True, prefix=(), env=None, python=sys.executable):
        """`prefix` is a command that runs the interpreter, such as `nsenter ...`."""
        parent_end, child_end = socket.socketpair()
        with child_end:
            self.process = subprocess.Popen(
                [*prefix, python, "-c", f"import {__name__} as r; r._serve()"],
                stdin=child_end,
                cwd=ROOT,
                env={**os.environ, "PYTHONFAULTHANDLER": "1", **(env or {})},
            )
        self._connection = Connection(parent_end.detach())
        self.busy = False
        self.address = None
        self.pid = self.run(lambda _: os.getpid())
        if not direct_copy:
            self.run(lambda _: sandbox.forbid_direct_copy())

    def open(self, *args, **options):
        """Replaces the process's endpoint."""
        self.address = self.run(_replace_endpoint, lambda: tx.Endpoint(*args, **options))
        return self

    def close(self):
        self.address = self.run(_replace_endpoint, lambda: None)

    def start(self, function, *args):
        """Starts a function, whose outcome `result` gives. One runs at a time."""
        assert not self.busy
        self._connection.send_bytes(cloudpickle.dumps((function, args)))
        self.busy = True
        return self

    def finished(self, within=0):
        return self._connection.poll(within)

    def result(self):
        assert self.finished(HANG_TIMEOUT), "the process hangs"
        try:
            value, error, trace = cloudpickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionResetError):
            raise AssertionError(f"the process ended with {self.process.wait()}") from None
        self.busy = False
        if error is not None:
            raise error from RuntimeError(f"in process {self.process.pid}:\n{trace}")
        return value

    def run(self, function, *args):
        return self.start(function, *args).result()

    @property
    def ep(self):
        """A Handle on the process's endpoint."""
        return Handle(self, None)

    def keep(self, function):
        """Runs a function, and gives a Handle on its result."""
        return Handle(self, self.run(_keep, function))

    def pause(self):
        """Stops every thread of the process, if they are not stopped already."""
        if Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(") ")[2][0] != "T":
            self.signal(signal.SIGSTOP)

    def resume(self):
        self.signal(signal.SIGCONT)

    def exit(self):
        """Lets the interpreter end as it does after a script's last line. Gives its status."""
        self._connection.close()
        return self.process.wait(HANG_TIMEOUT)

    def signal(self, number):
        self.process.send_signal(number)
        if number == signal.SIGSTOP:  # the signal takes effect some time after the call
            os.waitpid(self.process.pid, os.WUNTRACED)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._connection.close()

    @property
    def reusable(self):
        return self.process.poll() is None and not self.busy

    def __reduce__(self):
        return SimpleNamespace, (), {"address": self.address, "pid": self.pid}


class Handle:
    """Calls the methods of an object in another process.

    In a function that is sent to that process, the Handle is replaced by the object.
    """

    def __init__(self, process, key):
        self._process, self._key = process, key

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **options: self._process.run(_call, self, name, args, options)

    def __reduce__(self):
        return _kept_object, (self._key,)


def _keep(endpoint, function):
    objects = vars(kept).setdefault("_objects", [])
    objects.append(function(endpoint))
    return len(objects) - 1


def _kept_object(key):
    return _endpoint if key is None else kept._objects[key]


def _call(_, target, name, args, options):
    return getattr(target, name)(*args, **options)


def _replace_endpoint(old, make):
    global _endpoint
    _endpoint = None
    if old is not None:
        with contextlib.suppress(tx.TransferError):
            old.close(timeout=0)
    vars(kept).clear()
    _endpoint = make()
    return _endpoint and _endpoint.address


def _serve():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    connection = Connection(os.dup(0))
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        connection.send_bytes(_answer(request))


def _answer(request):
    try:
        function, args = cloudpickle.loads(request)
        return cloudpickle.dumps((function(_endpoint, *args), None, None))
    except BaseException as error:
        sendable = error if isinstance(error, Exception) else AssertionError(repr(error))
        return cloudpickle.dumps((None, sendable, traceback.format_exc()))
