"""Ray actors that run the functions that a test gives them, and helpers for those functions."""

import contextlib
import functools
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import ray
import torch

from tensorxfer.integrations import ray as tx_ray
from tests.support import cluster
from tests.support.processes import descriptors, eventually, resident_bytes
from tests.support.remote import HANG_TIMEOUT

OPTIONS = {"inline_bytes": 2**15, "token": "a token that is in no log"}
SMALL, LARGE = 20, 2**18  # in elements: inline in Ray's metadata, and fetched

kept = SimpleNamespace()
"""State that persists in each actor between functions."""


class Actors:
    """The driver's actors. Each imports torch, so they start on demand and serve every test."""

    def __init__(self):
        tx_ray.register(**OPTIONS)

        @ray.remote(max_restarts=-1, max_task_retries=-1, concurrency_groups={"aside": 1})
        class Actor:
            @ray.method(tensor_transport="tensorxfer")
            def make(self, function, *args):
                return function(*args)

            def run(self, function, *args):
                return function(*args)

            @ray.method(concurrency_group="aside")
            def run_aside(self, function):
                return function()

        @ray.remote
        class AsyncActor:
            @ray.method(tensor_transport="tensorxfer")
            async def make(self, function, *args):
                return function(*args)

        self.Actor, self.AsyncActor = Actor, AsyncActor
        self.a, self.b = Actor.remote(), Actor.remote()

    @functools.cached_property
    def far(self):
        """An actor on another node."""
        self._node = cluster.add_node()
        return self.Actor.options(resources={"other": 1}).remote()


actors = functools.cache(Actors)


@contextlib.contextmanager
def temporary_options(**options):
    """Changes some of OPTIONS in the driver for a while."""
    tx_ray.register(**options)
    try:
        yield
    finally:
        tx_ray.register(**OPTIONS)


def run(actor, function, *args):
    return ray.get(actor.run.remote(function, *args))


def put(value):
    return ray.put(value, _tensor_transport="tensorxfer")


def numbered(number, size):
    return torch.arange(size, dtype=torch.int32) + number


def number_of(tensor):
    number = int(tensor[0])
    assert torch.equal(tensor, numbered(number, len(tensor))), "the tensor is torn"
    return number


def unusual_tensors(side):
    """Tensors of unusual layouts and dtypes. Every call returns equal values."""
    real = torch.arange(side * side, dtype=torch.float32).reshape(side, side)
    complex_ = torch.complex(real, -2 * real)
    return {
        "plain": real,
        "transposed": real.t(),
        "strided": real[1::2, ::3],
        "expanded": real[0].expand(3, side),
        "channels last": real.reshape(1, 2, -1, side).to(memory_format=torch.channels_last),
        "complex": complex_,
        "conj": complex_.conj(),
        "conj and transposed": complex_.mH,
        "neg": complex_.conj().imag,
        "contiguous neg": real._neg_view(),
        "reinterpreted": real.view(torch.int32),
        "bfloat16": real.bfloat16().t(),
        "float8": (real % 8).to(torch.float8_e4m3fn).t(),
        "bool": real % 3 == 0,
        "0-d": real[1, 1],
        "empty": real[:0],
        "with a gradient": real.clone().requires_grad_() * 2,
        "parameter": torch.nn.Parameter(real + 1),
    }


def check_unusual(tensors, side):
    for name, expected in unusual_tensors(side).items():
        got = tensors[name]
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
        assert got.tolist() == expected.tolist(), name


def endpoint():
    from tensorxfer.integrations.ray_transport import settings

    return settings.endpoint()


def counter(actor, name):
    """Reads one of the endpoint's stats, even while the actor is waiting for an argument."""
    return ray.get(actor.run_aside.remote(lambda: endpoint().stats()[name]))


def await_counter(actor, name, expected):
    assert eventually(lambda: counter(actor, name) == expected, HANG_TIMEOUT), counter(actor, name)


def footprint():
    """Resident bytes, and open descriptors."""
    return resident_bytes(), len(descriptors())


def pause(actor):
    """Stops every thread of the actor's process, and gives its id."""
    pid = run(actor, os.getpid)
    os.kill(pid, signal.SIGSTOP)

    def is_stopped():
        with contextlib.suppress(OSError):  # a thread may be just ending
            threads = Path(f"/proc/{pid}/task").glob("*/stat")
            return all(stat.read_text().rpartition(") ")[2][0] == "T" for stat in threads)

    assert eventually(is_stopped, HANG_TIMEOUT)
    return pid
