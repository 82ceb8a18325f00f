"""Runs a receiver or another function in a child process, which never outlives its parent."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorxfer as tx
from tensorxfer.bench._errors import EXPECTED, BenchError, describe
from tensorxfer.bench._receiver import serve

LOOPBACK = "127.0.0.1"
# Ctrl-C is for the parent alone. A process group is enough for that, and keeps the two in one
# scheduling group, as multiprocessing does.
_OWN_PROCESS_GROUP: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
)


def command_to_call(function: Callable[..., None], *arguments: object) -> list[str]:
    """The command for a new interpreter that makes this call."""
    # With the parent's path it imports the same tensorxfer, whatever the working directory holds.
    imports = f"import sys; sys.path = {sys.path!r}; import {function.__module__} as module"
    return [sys.executable, "-c", f"{imports}; module.{function.__name__}(*{arguments!r})"]


@contextlib.contextmanager
def child_process(
    function: Callable[..., None], *arguments: object, variables: Mapping[str, str] = {}
) -> Iterator[subprocess.Popen[bytes]]:
    """Makes the call in a child with `variables` in its environment, and kills it at the end."""
    with subprocess.Popen(
        command_to_call(function, *arguments),
        env={**os.environ, **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        **_OWN_PROCESS_GROUP,
    ) as child:
        try:
            yield child
        finally:
            child.kill()
            child.wait()


@contextlib.contextmanager
def local_receiver(backend: str | None, variables: Mapping[str, str] = {}) -> Iterator[str]:
    """Starts a local receiver, with `variables` in its environment, and yields its address."""
    with child_process(main, backend, variables=variables) as child:
        assert child.stdout
        status = json.loads(child.stdout.readline() or '{"error": "its process ended."}')
        if "error" in status:
            raise BenchError(f"the receiver did not start: {status['error']}")
        yield status["address"]


def main(backend: str | None) -> None:
    # Once it is connected, `serve` reports failures to the parent, so nothing is printed here.
    with contextlib.suppress(*EXPECTED):
        try:
            endpoint = tx.Endpoint(backend, host=LOOPBACK, timeout=None)
        except EXPECTED as error:
            _tell_parent(error=describe(error))
            return
        with endpoint:
            exit_with_parent()
            _tell_parent(address=endpoint.address)
            serve(endpoint)


def _tell_parent(**status: str) -> None:
    os.write(1, f"{json.dumps(status)}\n".encode())


def exit_with_parent() -> None:
    def wait() -> None:
        os.read(0, 1)  # returns when the parent's end closes, even if it was killed
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
