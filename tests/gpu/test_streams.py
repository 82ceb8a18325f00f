"""Transfers are ordered after the work on the caller's current stream, and wait for no other.

A slow kernel delays that work, so a missing wait gives the wrong bytes.
"""

import pytest

from tests.gpu.conftest import on_routes, on_stand_in
from tests.support import gpu, remote, tensors
from tests.support.cuda.arrays import runtime
from tests.support.gpu import CUPY, NUMPY, TORCH, marked, number_of, numbered, side_stream
from tests.support.tensors import LARGE, SMALL

# The routes differ in who waits, and the libraries only in how they name their stream.
CASES = [*((name, CUPY) for name in ("auto", "nccl", "tcp", "ucx")), ("auto", TORCH)]
each_case = pytest.mark.parametrize(("route", "place"), CASES, indirect=["route"])


@pytest.fixture
def _warm(a, b, place):
    """Setting a route up can take longer than a slow kernel does."""
    receive = b.keep(lambda ep: ep.irecv())
    a.run(lambda ep: ep.send(numbered(0, LARGE, place), b.address))
    b.run(lambda _: number_of(receive.wait()))


pytestmark = pytest.mark.usefixtures("_warm")


def write_slowly(stream, target, source):
    gpu.delay(stream)
    target[...] = source
    remote.kept.source = source


@each_case
@pytest.mark.parametrize("on_stream", [side_stream, gpu.default_stream])
def test_a_send_follows_a_slow_kernel(a, b, place, on_stream):
    def send(ep):
        source, final = marked(LARGE, place), numbered(1, LARGE, place)
        with on_stream(place) as stream:
            write_slowly(stream, source, final)
            ep.send(source, b.address)

    b.start(lambda ep: number_of(ep.recv()))
    a.run(send)
    assert b.result() == 1


@each_case
@pytest.mark.parametrize("copy", [False, True], ids=["live", "copied"])
def test_a_publication_follows_a_slow_kernel(a, b, place, copy):
    def publish(ep):
        source, final = marked(LARGE, place), numbered(1, LARGE, place)
        with side_stream(place) as stream:
            write_slowly(stream, source, final)
            return ep.publish(source, copy=copy)

    assert b.run(lambda ep, ticket: number_of(ep.fetch(ticket)), a.run(publish)) == 1


@each_case
def test_a_source_may_be_overwritten_once_send_returns(a, b, place):
    def send(ep):
        source, values = marked(LARGE, place), [numbered(n, LARGE, place) for n in range(5)]
        with side_stream(place):
            for value in values:
                source[...] = value
                ep.send(source, b.address)

    a.start(send)
    assert b.run(lambda ep: [number_of(ep.recv()) for _ in range(5)]) == list(range(5))
    a.result()


@each_case
@pytest.mark.parametrize("from_host", [False, True], ids=["from a GPU", "inline"])
def test_into_waits_for_earlier_reads_of_the_target(a, b, place, from_host):
    size = SMALL if from_host else LARGE

    def receive(ep):
        target, saved = numbered(1, size, place), marked(size, place)
        with side_stream(place) as stream:
            write_slowly(stream, saved, target)
            ep.fetch(ticket, into=target)
        arrived = number_of(target)  # on another stream
        gpu.synchronize(stream)
        return number_of(saved), arrived

    ticket = a.run(lambda ep: ep.publish(numbered(2, size, NUMPY if from_host else place)))
    assert b.run(receive) == (1, 2)


def copy_slowly(stream, to, source, size):
    gpu.delay(stream)
    with runtime.on(0):
        runtime.call("cuMemcpyAsync", to, source, size, stream)


with_pinned_memory = pytest.mark.parametrize(
    ("route", "place", "size"),
    [("auto", CUPY, SMALL), ("auto", CUPY, LARGE), ("tcp", CUPY, LARGE), ("auto", TORCH, SMALL)],
    indirect=["route"],
)


@with_pinned_memory
def test_a_send_of_pinned_memory_follows_a_copy_into_it(a, b, place, size):
    def send(ep):
        source, final = gpu.pinned(tensors.marked(size)), numbered(1, size, place)
        with side_stream(place) as stream:
            copy_slowly(stream, source.ctypes.data, gpu.address_of(final), size)
            ep.send(source, b.address)
        gpu.synchronize(stream)

    b.start(lambda ep: number_of(ep.recv()))
    a.run(send)
    assert b.result() == 1


@on_stand_in
@pytest.mark.parametrize(("route", "place"), [("auto", CUPY)], indirect=["route"])
def test_pinned_memory_follows_a_copy_on_a_gpu_that_is_not_the_current_one(a, b, place):
    def send(ep):
        import cupy

        source, final = gpu.pinned(tensors.marked(LARGE)), numbered(1, LARGE)
        with side_stream() as stream:
            copy_slowly(stream, source.ctypes.data, gpu.address_of(final), LARGE)
            with cupy.cuda.Device(1):
                ep.send(source, b.address)
        gpu.synchronize(stream)

    b.start(lambda ep: number_of(ep.recv()))
    a.run(send)
    assert b.result() == 1


@with_pinned_memory
def test_into_pinned_memory_waits_for_a_copy_out_of_it(a, b, place, size):
    def receive(ep):
        target, saved = gpu.pinned(tensors.numbered(1, size)), marked(size, place)
        with side_stream(place) as stream:
            copy_slowly(stream, gpu.address_of(saved), target.ctypes.data, size)
            ep.fetch(ticket, into=target)
        gpu.synchronize(stream)
        return number_of(saved), number_of(target)

    ticket = a.run(lambda ep: ep.publish(numbered(2, size, NUMPY)))
    assert b.run(receive) == (1, 2)


@each_case
@pytest.mark.parametrize("posted", [False, True], ids=["before the call", "after the call"])
def test_a_new_tensor_is_safe_from_the_last_user_of_its_block(a, b, place, posted):
    def receive(ep):
        junk = marked(LARGE, place)
        with side_stream(place) as stream:
            block = marked(LARGE, place)
            receive = ep.irecv() if posted else None
            write_slowly(stream, block, junk)
            del block
            receive = receive or ep.irecv()
        ep.send("ready", a.address)
        got = receive.wait()
        gpu.synchronize(stream)
        return number_of(got)

    source = a.keep(lambda _: numbered(1, LARGE, place))
    b.start(receive)
    a.run(lambda ep: ep.recv() and ep.send(source, b.address))
    assert b.result() == 1


@each_case
def test_isend_and_ifetch_do_not_wait_for_the_stream(a, b, place):
    def start_both(ep):
        source, target, started = numbered(1, LARGE, place), marked(LARGE, place), []

        def start():
            started.extend([ep.isend(source, b.address), ep.ifetch(ticket, into=target)])

        with side_stream(place) as stream:
            assert gpu.overtakes(stream, start)
        for transfer in started:
            transfer.wait()
        return number_of(target)

    ticket = b.run(lambda ep: ep.publish(numbered(2, LARGE, place)))
    assert a.run(start_both) == 2
    assert b.run(lambda ep: number_of(ep.recv())) == 1


@each_case
def test_a_transfer_waits_for_no_other_stream(a, b, place):
    def fetch(ep):
        target = marked(LARGE, place)
        with side_stream(place):
            return gpu.overtakes(0, lambda: ep.fetch(ticket, into=target))

    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE, place)))
    assert b.run(fetch)


@on_routes("auto")
@pytest.mark.parametrize("place", [CUPY])
def test_a_message_behind_a_slow_kernel_holds_up_no_other_tag(a, b, place):
    def send_both(ep):
        source = numbered(1)

        def ask():
            ep.isend(source, b.address, tag="slow")
            ep.send(numbered(2, LARGE, NUMPY), b.address)

        with side_stream() as stream:
            return gpu.overtakes(stream, ask)

    assert a.run(send_both)
    assert b.run(lambda ep: (number_of(ep.recv()), number_of(ep.recv(tag="slow")))) == (2, 1)


@on_routes("auto", "nccl")
@pytest.mark.parametrize("place", [CUPY])
def test_many_sends_behind_a_slow_kernel_hold_up_none_on_another_stream(a, b, place):
    """There are more sends than a link has bounce buffers."""

    def send_all(ep):
        slow, quick, count = numbered(1, LARGE), numbered(2, LARGE), 0

        def ask():
            nonlocal count
            for _ in range(32):
                ep.isend(slow, b.address, tag=count)
                count += 1
            with gpu.default_stream():
                ep.send(quick, b.address, tag="quick")

        with side_stream() as stream:
            return gpu.overtakes(stream, ask), count

    overtook, count = a.run(send_all)
    assert overtook
    assert b.run(lambda ep: {number_of(ep.recv(tag=tag)) for tag in range(count)}) == {1}
    assert b.run(lambda ep: number_of(ep.recv(tag="quick"))) == 2


@on_routes("auto", "nccl")
@pytest.mark.parametrize("place", [CUPY])
def test_a_receiver_behind_a_slow_kernel_does_not_block_its_sender(a, b, place):
    """After a second the bytes go to host memory, and to `into` once the kernel has ended."""

    def post(ep, seconds):
        remote.kept.target, remote.kept.saved = numbered(1, LARGE), marked(LARGE)
        with side_stream() as stream:
            gpu.delay(stream, seconds)
            remote.kept.saved[...] = remote.kept.target
            remote.kept.receive, remote.kept.stream = ep.irecv(into=remote.kept.target), stream

    def finish(_):
        overtaken = not runtime.is_idle(0, remote.kept.stream)
        assert (number_of(remote.kept.receive.wait()), number_of(remote.kept.saved)) == (2, 1)
        return overtaken

    def overtakes(seconds):
        b.run(post, seconds)
        a.run(lambda ep: ep.send(numbered(2, LARGE), b.address))
        return b.run(finish)

    assert any(map(overtakes, [1.5, 4, 16]))
