"""A new tensor in shared memory goes to another process, which replies and drops it.

Each library is a function of a side and a size in bytes, which returns `run_round(visit=None)`. The
timed rounds touch none of the tensor's bytes. A last round fills and checks them through `visit`.
"""

import ctypes
import socket
from contextlib import closing
from functools import partial
from multiprocessing.connection import Client, Connection
from pathlib import Path
from statistics import median

import pytest
import torch
import torch.multiprocessing

import tensorxfer as tx
from benchmarks import rounds
from benchmarks.libraries import PASSES
from benchmarks.pair import Pair
from benchmarks.report import SHARED, duration

SIZES = {"64 MiB": 2**26, "1 GiB": 2**30}


def tensorxfer(side, size):
    endpoint, shape = tx.Endpoint(), (size // 4,)
    peer = side.swap(endpoint.address)

    def send(visit=None):
        tensor = tx.empty(shape, torch.float32)
        if visit:
            visit(tensor)
        endpoint.send(tensor, peer, share=True)
        endpoint.recv(peer)

    def receive(visit=None):
        tensor = endpoint.recv(peer)
        if visit:
            visit(tensor)
        endpoint.send(None, peer)

    return send if side.sends else receive


def torch_multiprocessing(side, size, *, reuse):
    """A pipe carries the tensor, since a queue would add a thread and a lock."""
    # The default strategy is slower, since it opens a connection to pass each descriptor.
    torch.multiprocessing.set_sharing_strategy("file_system")
    path = str(side.directory / "pipe")
    if side.sends:
        with socket.create_server(path, family=socket.AF_UNIX) as listener:
            side.swap()
            pipe = Connection(listener.accept()[0].detach())
    else:
        side.swap()
        pipe = Client(path)

    def new():
        # A DataLoader's workers allocate in this way, which avoids the copy in `share_memory_`.
        return torch.empty(0).set_(torch.UntypedStorage._new_shared(size))

    kept = new() if reuse and side.sends else None

    def send(visit=None):
        tensor = kept if reuse else new()
        if visit:
            visit(tensor)
        pipe.send(tensor)
        pipe.recv_bytes()

    def receive(visit=None):
        tensor = pipe.recv()
        if visit:
            visit(tensor)
        pipe.send_bytes(b"")

    return send if side.sends else receive


def file_prefix(side):
    """The prefix of iceoryx2's files in /dev/shm, which differs from one pair to the next."""
    return f"iox2_{side.directory.name}_"


def iceoryx2(side, size, *, as_tensors):
    """Each direction has a publish-subscribe service with a fixed type, and both sides poll."""
    import iceoryx2 as iox2

    class Payload(ctypes.Structure):
        _fields_ = [("bytes", ctypes.c_uint8 * size)]

    iox2.set_log_level(iox2.LogLevel.Error)
    config = iox2.config.default()
    config.global_cfg.root_path = iox2.Path.new(str(side.directory))
    config.global_cfg.prefix = iox2.FileName.new(file_prefix(side))
    node = iox2.NodeBuilder.new().config(config).create(iox2.ServiceType.Ipc)
    tensors, replies = (
        node.service_builder(iox2.ServiceName.new(name))
        .publish_subscribe(payload)
        .max_publishers(1)
        .max_subscribers(1)
        .history_size(0)
        .subscriber_max_buffer_size(1)
        .subscriber_max_borrowed_samples(1)
        .open_or_create()
        for name, payload in (("tensors", Payload), ("replies", ctypes.c_uint8))
    )
    outward, inward = (tensors, replies) if side.sends else (replies, tensors)
    subscriber = inward.subscriber_builder().create()
    side.swap()
    publisher = outward.publisher_builder().max_loaned_samples(1).create()
    side.adapter = node  # The node must outlive this call.

    def tensor_of(sample):
        return torch.frombuffer(Payload.from_address(sample.payload_ptr), dtype=torch.float32)

    def send(visit=None):
        sample = publisher.loan_uninit()
        tensor = tensor_of(sample) if as_tensors or visit else None
        if visit:
            visit(tensor)
        sample.assume_init().send()
        while subscriber.receive() is None:
            pass

    def receive(visit=None):
        while (sample := subscriber.receive()) is None:
            pass
        tensor = tensor_of(sample) if as_tensors or visit else None
        if visit:
            visit(tensor)
        publisher.loan_uninit().assume_init().send()

    return send if side.sends else receive


def round_times(side, library, size):
    run_round = library(side, size)
    rounds.repeat(side, run_round, rounds.WARM_UP_SECONDS, at_least=1)
    times, _ = rounds.repeat(side, run_round, rounds.SECONDS, rounds.MIN_ROUNDS)
    if side.sends:
        run_round(lambda tensor: rounds.fill([tensor]))
    else:
        run_round(lambda tensor: rounds.check([tensor], [(size // 4,)]))
    side.swap()
    return times


LIBRARIES = {
    "tensorxfer": tensorxfer,
    "torch.multiprocessing": partial(torch_multiprocessing, reuse=False),
    "torch.multiprocessing, the same tensor each time": partial(torch_multiprocessing, reuse=True),
    "iceoryx2, as raw addresses": partial(iceoryx2, as_tensors=False),
    "iceoryx2, as torch tensors": partial(iceoryx2, as_tensors=True),
}


def median_round(library, size):
    with closing(Pair()) as pair:
        prefix = pair.run(file_prefix)[0]
        try:
            return median(pair.run(round_times, library, size)[0])
        finally:
            pair.close()
            # iceoryx2 leaves its files behind when its processes are killed.
            for path in Path("/dev/shm").glob(f"{prefix}*"):
                path.unlink()


@pytest.mark.parametrize("size", SIZES)
def test_shared(results, size):
    passes = [[median_round(one, SIZES[size]) for one in LIBRARIES.values()] for _ in PASSES]
    times = dict(zip(LIBRARIES, map(min, *passes), strict=True))
    ours = times.pop("tensorxfer")
    results.add_cost(f"{size}: tensorxfer", duration(ours), table=SHARED)
    for name, seconds in times.items():
        figure = f"{duration(seconds)}; speed-up {seconds / ours:.2f}"
        results.add_cost(f"{size}: {name}", figure, table=SHARED)
