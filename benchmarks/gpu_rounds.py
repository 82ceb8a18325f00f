"""Methods of moving tensors to a GPU, each timed and checked. This code runs in a `Pair`.

A round ends only once the bytes are in place, so it leaves no work on a stream for the next round.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch
import torch.multiprocessing  # makes a Connection pass CUDA tensors as IPC handles

import tensorxfer as tx
from benchmarks import rounds
from benchmarks.pair import Side

Tensors = list[torch.Tensor]


@dataclass(frozen=True)
class Case:
    sizes: tuple[int, ...]  # of float32 tensors, in elements
    source: str = "cuda"  # or "pinned", or "pageable"
    into: bool = True  # or else the receiver gets new tensors
    separate_messages: bool = False  # each tensor is a message, and all are in flight at once


def tensorxfer(side: Side, case: Case) -> list[float] | str:
    """The sender returns its times, as with every method. The receiver returns the routes used."""
    reply = torch.zeros(rounds.REPLY_ELEMENTS)
    tensors = _zeros(case, case.source if side.sends else "cuda")
    messages = [[tensor] for tensor in tensors] if case.separate_messages else [tensors]
    with tx.Endpoint() as endpoint:
        peer = side.swap(endpoint.address)

        def send():
            for transfer in [endpoint.isend(message, peer) for message in messages]:
                transfer.wait()
            endpoint.recv(into=reply)

        if side.sends:
            return _time(side, case, send, tensors)

        def post():
            if case.into:
                return [endpoint.irecv(into=message) for message in messages]
            return [endpoint.irecv(device="cuda") for _ in messages]

        def receive():
            received = [tensor for transfer in posted for tensor in transfer.wait()]
            posted[:] = post()  # a message with no receive posted may be pulled to host memory
            endpoint.send(reply, peer)
            return received

        posted = post()
        _time(side, case, receive)
        return "+".join(name for name, size in endpoint.stats()["bytes_received"].items() if size)


def shared(side: Side, case: Case) -> list[float]:
    """torch.multiprocessing, with the whole list in one message and no feeder thread.

    The receiver gets views of the sender's memory, and copies nothing. It holds each round's views
    until the next round's have arrived, so that torch keeps the allocations mapped.
    """
    tensors = _zeros(case, "cuda") if side.sends else []
    with _pipe(side) as pipe:

        def send():
            pipe.send(tensors)
            pipe.recv_bytes()

        def receive():
            received = pipe.recv()
            _synchronize()
            pipe.send_bytes(b"")
            return received

        return _time(side, case, send if side.sends else receive, tensors)


def packed(side: Side, case: Case) -> list[float]:
    """The sender packs into one buffer that is shared once. The receiver clones and splits it."""
    tensors = _zeros(case, "cuda") if side.sends else []
    with _pipe(side) as pipe:
        if side.sends:
            pipe.send(buffer := torch.cat(tensors))
        else:
            buffer = pipe.recv()

        def send():
            torch.cat(tensors, out=buffer)
            _synchronize()
            pipe.send_bytes(b"")
            pipe.recv_bytes()

        def receive():
            pipe.recv_bytes()
            received = buffer.clone().split(case.sizes)
            _synchronize()
            pipe.send_bytes(b"")
            return received

        return _time(side, case, send if side.sends else receive, tensors)


def in_process(side: Side, case: Case) -> list[float]:
    """Copies in one process, with `copy_` or, for new tensors, `cuda()`. The other one is idle."""
    if not side.sends:
        return []
    sources, targets = _zeros(case, case.source), _zeros(case, "cuda")

    def run_round():
        if case.into:
            pairs = zip(targets, sources, strict=True)
            copies = [target.copy_(source, non_blocking=True) for target, source in pairs]
        else:
            copies = [source.cuda() for source in sources]
        _synchronize()
        return copies

    rounds.time_rounds(run_round, rounds.WARM_UP_SECONDS, at_least=2)
    _fill(sources)
    times, copies = rounds.time_rounds(run_round, rounds.SECONDS, rounds.MIN_ROUNDS)
    _check(copies, case)
    return times


def _time(
    side: Side, case: Case, run_round: Callable[[], Any], sources: Sequence[torch.Tensor] = ()
) -> list[float]:
    # The warm-up moves zeros, so bytes left over from it cannot pass the check.
    rounds.repeat(side, run_round, rounds.WARM_UP_SECONDS, at_least=2)
    _fill(sources)
    times, received = rounds.repeat(side, run_round, rounds.SECONDS, rounds.MIN_ROUNDS)
    if not side.sends:
        _check(received, case)
    side.swap()  # the sender waits for the check, since the receiver may hold views of its memory
    return times


def _zeros(case: Case, memory: str) -> Tensors:
    device = "cuda" if memory == "cuda" else "cpu"
    tensors = [torch.zeros(size, device=device) for size in case.sizes]
    return [tensor.pin_memory() for tensor in tensors] if memory == "pinned" else tensors


def _fill(tensors: Sequence[torch.Tensor]) -> None:
    values = [torch.empty(tensor.shape) for tensor in tensors]
    rounds.fill(values)
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)  # a copy from pageable memory waits for the stream


def _check(tensors: Sequence[torch.Tensor], case: Case) -> None:
    assert all(tensor.is_cuda for tensor in tensors), "not on the GPU"
    rounds.check([tensor.cpu() for tensor in tensors], [(size,) for size in case.sizes])


def _synchronize() -> None:
    torch.cuda.current_stream().synchronize()


def _pipe(side: Side) -> Connection:
    path = str(side.directory / "pipe")
    if side.sends:
        side.swap()
        return Client(path)
    with Listener(path) as listener:
        side.swap()
        return listener.accept()
