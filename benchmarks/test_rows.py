"""A learner samples random rows from a replay buffer that another process owns."""

import itertools
import math

import numpy as np
import pytest
import torch

from benchmarks.libraries import connected_pair
from benchmarks.report import ROWS, duration
from benchmarks.rounds import take_turns
from benchmarks.test_costs import ROUTES

BATCH = 256


def fields(observation, action):
    """The shape and dtype of a row of each of a buffer's tensors."""
    number, flag = ((), torch.float32), ((), torch.uint8)
    return {
        "observation": observation,
        "next_observation": observation,
        "action": action,
        "reward": number,
        "log_prob": number,
        "value": number,
        "terminated": flag,
        "truncated": flag,
    }


BUFFERS = {  # the number of rows, and the fields
    "images": (10_000, fields(((4, 84, 84), torch.uint8), ((), torch.int64))),
    "vectors": (1_000_000, fields(((17,), torch.float32), ((6,), torch.float32))),
}


def zeros(rows, row):
    return {key: torch.zeros(rows, *shape, dtype=dtype) for key, (shape, dtype) in row.items()}


def bytes_of(tensor):
    return tensor.view(-1).view(torch.uint8).numpy()


def row_times(side, name):
    endpoint, peer = side.adapter.endpoint, side.adapter.peer
    (capacity, row), random = BUFFERS[name], np.random.default_rng(0)
    draws = itertools.cycle(torch.from_numpy(random.integers(capacity, size=(4096, BATCH))))
    batch, indices = zeros(BATCH, row), torch.zeros(BATCH, dtype=torch.int64)
    buffer = zeros(capacity, row) if side.sends else {}
    for tensor in buffer.values():
        bytes_of(tensor).view(np.uint64)[:] = random.bit_generator.random_raw(tensor.nbytes // 8)
    ticket = side.swap(endpoint.publish(buffer) if side.sends else None)

    def fetch():
        endpoint.fetch(ticket, select=dict.fromkeys(row, drawn := next(draws)), into=batch)
        return drawn

    def request():
        endpoint.send(drawn := next(draws), peer)
        endpoint.recv(peer, into=batch)
        return drawn

    def serve():
        endpoint.recv(peer, into=indices)
        for key, tensor in buffer.items():
            torch.index_select(tensor, 0, indices, out=batch[key])
        endpoint.send(batch, peer)

    rounds = (lambda: None, serve) if side.sends else (fetch, request)
    times = take_turns(side, *rounds, repeat=20)
    for run_round in rounds:
        drawn = side.swap(None if (drawn := run_round()) is None else drawn.tolist())
        expected = side.swap({key: bytes_of(tensor[drawn]) for key, tensor in buffer.items()})
        for key, its_bytes in expected.items():
            assert np.array_equal(bytes_of(batch[key]), its_bytes), "wrong bytes"
    return times


def use_threads(side, count):
    torch.set_num_threads(count)


@pytest.mark.parametrize("setting", ["same_host", "tcp"])
@pytest.mark.parametrize("name", BUFFERS)
def test_rows(results, name, setting):
    # A second thread can speed `index_select` up, or take a core from the transfer that follows.
    runs = []
    for threads in 1, 2:
        with connected_pair("tensorxfer", setting) as pair:
            pair.run(use_threads, threads)
            runs.append(pair.run(row_times, name)[1])
    ours, served = min(runs, key=lambda times: times[1])
    capacity, row = BUFFERS[name]
    row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in row.values())
    results.add_cost(
        f"{BATCH} of {capacity:,} rows of {row_bytes:,} B ({name}), {ROUTES[setting]}",
        f"{duration(ours)}, against {duration(served)} with `index_select`; "
        f"speed-up {served / ours:.2f}",
        table=ROWS,
    )
