"""Host memory that CUDA pins, with the real NIXL and UCX over the stand-in driver."""

import contextlib
import itertools
import os
import random
import tempfile
from collections import deque

import numpy as np
import pytest
import torch

import tensorxfer as tx
from tests.support import cuda
from tests.support.processes import eventually
from tests.support.registration import (
    address_of,
    cache_counts,
    in_either_library,
    in_mapping,
    in_numpy,
    in_torch,
    keep,
    kept,
    number_in,
    send_value,
)
from tests.support.remote import Remote
from tests.support.tensors import KiB, MiB

SIZE = 1 * MiB
STEPS = 20_000
STEPS_PER_CALL = 2_000  # or a busy machine would look like a hang
IN_FLIGHT = 16
SMALL_LENGTHS = (5, 10, 20, 40)
# Too large to be staged for their size, and too small for malloc to give them pages of their own.
HEAP_LENGTHS = tuple(64 * KiB // 4 + extra for extra in (1, 20, 300, 1100))

PINS = {  # an offset and a size
    "all": (0, SIZE),
    "head": (0, SIZE // 4),
    "tail": (3 * SIZE // 4, SIZE // 4),
    "middle": (SIZE // 4, SIZE // 2),
    "tiny": (SIZE // 2 + 200, 80),  # between the bytes that a probe of each page asks about
}

on_either_backend = pytest.mark.parametrize("backend", ["ucx", "nixl"])
under_each_rule = pytest.mark.parametrize("overlap", cuda.OVERLAP_RULES)
with_each_pin = pytest.mark.parametrize("part", PINS)


@pytest.fixture(scope="module")
def processes(cuda_environment):
    """Gives a process by its role. Tests reuse the process for as long as it is healthy."""
    by_role = {}

    def process(role):
        if role in by_role and not by_role[role].reusable:
            by_role.pop(role).kill()
        if role not in by_role:
            by_role[role] = Remote(env=cuda_environment)
        return by_role[role]

    yield process
    for running in by_role.values():
        running.kill()


@pytest.fixture
def pair(processes):
    """Gives a sender and a receiver, each with a CUDA context."""
    both = [processes("sender"), processes("receiver")]

    def pair(backend, overlap, on_every_thread=True, **options):
        for process in both:
            process.start(lambda _: cuda.start(overlap, on_every_thread=on_every_thread))
        for process in both:
            process.result()
        return [process.open(backend, timeout=30, **options) for process in both]

    yield pair
    for process in both:
        if process.reusable:
            process.close()


def pins_of(process):
    return process.run(lambda _: cuda.pins())


def pins_after_close(process):
    process.ep.close()
    return pins_of(process)


def pin_part(tensor, part):
    """Pins a part as another library would. Returns the pin, as `cuda.pins` shows it."""
    offset, size = PINS[part]
    cuda.pin(address_of(tensor) + offset, size)
    return {address_of(tensor) + offset: size}


def batches(steps, lengths):
    """Yields newly allocated batches, whose values are the same in every process."""
    choose = random.Random(steps.start).choice
    for step in steps:
        yield [torch.full([choose(lengths)], 4.0 * step + i) for i in range(4)]


def pipelined(items):
    """Runs a generator a few steps ahead of its consumer."""
    ahead = deque(itertools.islice(items, IN_FLIGHT))
    while ahead:
        yield ahead.popleft()
        ahead.extend(itertools.islice(items, 1))


def train(a, b, steps, lengths, *, into=False):
    """Sends the batches from a to b, which checks each."""

    def send(ep, steps):
        for transfer in pipelined(ep.isend(batch, b.address) for batch in batches(steps, lengths)):
            transfer.wait()

    def receive(ep, steps):
        for transfer, batch in pipelined(
            (ep.irecv(into=list(map(torch.empty_like, batch)) if into else None), batch)
            for batch in batches(steps, lengths)
        ):
            for received, expected in zip(transfer.wait(), batch, strict=True):
                assert torch.equal(received, expected)

    for first in range(0, steps, STEPS_PER_CALL):
        some = range(steps)[first : first + STEPS_PER_CALL]
        b.start(receive, some)
        a.run(send, some)
        b.result()


@contextlib.contextmanager
def native_output():
    """Gives a list. Afterwards it has the lines that were written to stdout and stderr."""
    lines, originals = [], {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile("w+") as log:
        for descriptor in originals:
            os.dup2(log.fileno(), descriptor)
        try:
            yield lines
        finally:
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
        log.seek(0)
        lines += log.read().splitlines()


def train_with_nixl_alone(_, overlap):
    """Registers each batch and deregisters none, as Ray 2.51 did. Gives the error and the log."""
    os.environ["UCX_MODULES"] = "^efa"  # beside the system's verbs providers, it crashes at exit
    from nixl import nixl_agent, nixl_agent_config

    cuda.start(overlap)
    agent = nixl_agent("learner", nixl_agent_config(enable_prog_thread=False))
    failure = ""
    with native_output() as lines:
        try:
            # The batches are freed together, so malloc splits their memory differently the next
            # time, whatever else the heap holds.
            for first in range(0, STEPS, IN_FLIGHT):
                for batch in list(batches(range(first, first + IN_FLIGHT), SMALL_LENGTHS)):
                    agent.register_memory(batch)
        except Exception as error:
            failure = repr(error)
    return failure, "\n".join(lines)


@pytest.mark.slow
@pytest.mark.parametrize("overlap", ["bytes", "pages"])  # rounded pages hide the failure
@pytest.mark.parametrize("options", [{}, {"inline_bytes": 0}], ids=["default", "nothing inline"])
@on_either_backend
def test_fresh_small_tensors_arrive_where_nixl_alone_fails(
    pair, processes, backend, options, overlap
):
    control = processes("control").start(train_with_nixl_alone, overlap)
    a, b = pair(backend, overlap, **options)
    # The steps are slow, and both backends pin with the same UCX.
    in_full = (backend, overlap) == ("nixl", "bytes")
    train(a, b, STEPS if in_full else STEPS // 10, SMALL_LENGTHS)
    for process in (a, b):
        assert set(pins_of(process).values()) == {4 * MiB}, "UCX pins bounce buffers alone"
        assert pins_after_close(process) == {}

    failure, log = control.result()
    assert "NIXL_ERR_BACKEND" in failure
    assert "part or all of the requested memory range is already mapped" in log


@under_each_rule
@on_either_backend
def test_fresh_tensors_that_share_pages_arrive(pair, backend, overlap):
    # With a budget, a message whose receive is late would be read into the pool instead.
    a, b = pair(backend, overlap, recv_budget=0)
    with cache_counts(a) as sent, cache_counts(b) as received:
        train(a, b, 300, HEAP_LENGTHS, into=True)
    reasons = {"bytes": set(), "pages": {"refused"}, "rounded pages": {"partly_pinned"}}[overlap]
    for process, counts in [(a, sent), (b, received)]:
        assert process.run(lambda _: cuda.calls()["cuMemHostRegister_v2"]) > counts["misses"] > 0
        assert counts.keys() == {"misses", *reasons}
        assert pins_after_close(process) == {}


@in_either_library
@on_either_backend
def test_a_tensor_is_pinned_to_the_byte_until_it_is_freed(pair, backend, make):
    a, b = pair(backend, "bytes")
    keep(a, lambda: make(1, SIZE + 8))
    bounce_pins, address = pins_of(a), a.run(lambda _: address_of(kept()))
    assert send_value(a, b) == 1
    assert pins_of(a) == bounce_pins | {address: SIZE + 8}
    assert a.run(lambda _: tx.pin_state(kept())) == "full"
    keep(a, lambda: None)
    assert eventually(lambda: pins_of(a) == bounce_pins)


@with_each_pin
@under_each_rule
@in_either_library
@on_either_backend
def test_memory_that_another_party_pinned_works_and_stays_pinned(
    pair, backend, make, overlap, part
):
    a, b = pair(backend, overlap)
    keep(a, lambda: make(1, SIZE))
    keep(b, lambda: make(0, SIZE))
    foreign_pins = [process.run(lambda _: pin_part(kept(), part)) for process in (a, b)]
    ticket = a.run(lambda ep: ep.publish(kept()))
    with cache_counts(a) as as_source, cache_counts(b) as as_target:
        assert b.run(lambda ep: number_in(ep.fetch(ticket, into=kept()))) == 1

    expected = {"misses": 1} if part == "all" else {"partly_pinned": SIZE}
    if part == "tiny" and overlap != "rounded pages":
        expected = {"misses": 1, "refused": SIZE}
        for process in (a, b):
            assert "already mapped" in process.ep.stats()["last_refusal"]
    assert as_source == as_target == expected
    assert [pins_after_close(a), pins_after_close(b)] == foreign_pins


@on_either_backend
def test_a_context_on_the_callers_thread_alone_causes_no_pin_or_new_context(pair, backend):
    a, b = pair(backend, "bytes", on_every_thread=False)
    keep(a, lambda: [in_torch(1, SIZE), in_torch(2, SIZE)])
    foreign_pins = a.run(lambda _: pin_part(kept()[0], "tail"))
    with cache_counts(a) as counts:
        assert send_value(a, b, check=lambda tensors: list(map(number_in, tensors))) == [1, 2]
    assert counts == {"partly_pinned": SIZE, "misses": 1}
    assert pins_of(a) == pins_after_close(a) == foreign_pins
    assert a.run(lambda _: cuda.contexts()) == [0]


@pytest.fixture
def with_driver(processes):
    """Runs a function in a process that has a context, and nothing pinned."""
    process = processes("sender")
    process.run(lambda _: cuda.start())
    return lambda function: process.run(lambda _: function())


@with_each_pin
@pytest.mark.parametrize("make", [in_torch, in_numpy, in_mapping])
def test_pin_state_tells_how_much_is_pinned(with_driver, make, part):
    def states():
        tensor = make(1, SIZE)
        before = tx.pin_state(tensor)
        pin_part(tensor, part)
        return before, tx.pin_state(tensor)

    assert with_driver(states) == ("none", "full" if part == "all" else "partial")


VIEWS = {  # of 1000 elements, of which [400:600] are pinned
    "the pin": (lambda x: x[400:600], "full"),
    "one more before": (lambda x: x[399:600], "partial"),
    "one more after": (lambda x: x[400:601], "partial"),
    "up to it": (lambda x: x[:400], "none"),
    "from its end": (lambda x: x[600:], "none"),
    "strided within": (lambda x: x[400:600:7], "full"),
    "strided out of it": (lambda x: x[500:700:7], "partial"),
    "transposed": (lambda x: x[400:600].reshape(10, 20).T, "full"),
    "a column": (lambda x: x.reshape(10, 100)[:, 0], "partial"),
    "0-d": (lambda x: x[599, ...], "full"),
    "empty": (lambda x: x[500:500], "none"),
}
NUMPY_VIEWS = {
    "reversed": (lambda x: x[400:600][::-1], "full"),
    "reversed out of it": (lambda x: x[300:500][::-1], "partial"),
    "reversed up to it": (lambda x: x[:400][::-1], "none"),
    "one axis reversed": (lambda x: x[400:600].reshape(10, 20)[::-1], "full"),
    "broadcast": (lambda x: np.broadcast_to(x[599:600], 1000), "full"),
}


@pytest.mark.parametrize(
    ("make", "views"), [(in_torch, VIEWS), (in_numpy, VIEWS | NUMPY_VIEWS)], ids=["torch", "numpy"]
)
def test_pin_state_of_a_view_is_that_of_the_bytes_it_spans(with_driver, make, views):
    def states():
        tensor = make(1, 1000 * 8)
        cuda.pin(address_of(tensor[400:]), 200 * 8)
        return {name: tx.pin_state(view(tensor)) for name, (view, _) in views.items()}

    assert with_driver(states) == {name: state for name, (_, state) in views.items()}


def test_pin_state_sees_a_single_byte_of_a_small_array(with_driver):
    def states():
        pinned, gapped = np.empty(64 * KiB, np.uint8), np.empty(64 * KiB, np.uint8)
        cuda.pin(address_of(pinned) + 12_345, 1)
        cuda.pin(address_of(gapped), 12_345)
        cuda.pin(address_of(gapped) + 12_346, 64 * KiB - 12_346)
        return tx.pin_state(pinned), tx.pin_state(gapped)

    assert with_driver(states) == ("partial", "partial")


def test_pin_state_leaves_a_tensor_resizable():
    tensor = torch.zeros(10)
    assert tx.pin_state(tensor) == tx.pin_state(torch.empty(0)) == "none"
    tensor.resize_(1000)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (None, "array is a NoneType"),
        (b"bytes", "array is a bytes"),
        ([np.zeros(3)], "array is a list"),
        (np.array([None]), "array has the dtype object"),
        (torch.empty(3, device="meta"), "array is a meta tensor"),
    ],
    ids=["None", "bytes", "list", "objects", "meta"],
)
def test_pin_state_refuses_what_is_no_array_in_host_memory(argument, message):
    with pytest.raises(TypeError, match=message):
        tx.pin_state(argument)


def test_pin_state_starts_no_cuda(spawn, cuda_environment):
    def ask(_):
        array = np.zeros(1000)
        assert tx.pin_state(array) == "none"
        assert not cuda.is_loaded()

        cuda.load()
        assert cuda.is_loaded()
        assert tx.pin_state(array) == "none"
        assert cuda.calls().keys() == {"cuPointerGetAttributes"}

        cuda.start()
        cuda.pin(array.ctypes.data, array.nbytes)
        assert tx.pin_state(array) == "full"
        assert cuda.calls().keys() == {"cuMemHostRegister_v2", "cuPointerGetAttributes"}

    spawn(env=cuda_environment).run(ask)
