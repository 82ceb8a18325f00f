"""Tries one route for `doctor`, with a checked transfer to a child, and prints its row."""

import textwrap
from collections.abc import Mapping

import tensorxfer as tx
from tensorxfer.bench._cases import Case
from tensorxfer.bench._child import LOOPBACK, local_receiver
from tensorxfer.bench._devices import CPU
from tensorxfer.bench._errors import BenchError
from tensorxfer.bench._sender import Result, Rounds, Sender

TRIAL = Case.of_size(2**20)  # large enough for the direct copy
FAILURES = (BenchError, tx.TransferError, OSError)
# Long enough for a backend to give up, and say why. NCCL is slow to start, and is given longer.
_SECONDS, _GPU_SECONDS = 30.0, 150.0


def attempt(
    route: str, library: str = "numpy", device: str = CPU, variables: Mapping[str, str] = {}
) -> tuple[Result, list[str]]:
    """Returns the result and the receiver's `explain` of the route, or raises one of FAILURES."""
    seconds = _SECONDS if device == CPU else _GPU_SECONDS
    with (
        tx.Endpoint(route, host=LOOPBACK, timeout=seconds) as endpoint,
        local_receiver(route, variables) as peer,
    ):
        sender = Sender(endpoint, peer, library, device, device)
        result = sender.measure(TRIAL, warm_up=Rounds(0), timed=Rounds(1), checks=1)
    if result.wrong_bytes:
        raise BenchError(f"wrong bytes arrived: {result.wrong_bytes}.")
    return result, sender.explanation


def show(subject: str, status: str, **details: str) -> None:
    print(f"{subject:<17}{status}", flush=True)
    for label, text in details.items():
        lines = textwrap.wrap(text, 78, break_long_words=False, break_on_hyphens=False)
        for number, line in enumerate(lines):
            print(f"{'' if number else f'  {label}:':<10}{line}")
