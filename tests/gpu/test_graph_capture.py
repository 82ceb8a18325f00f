"""Transfers go on while the application captures a CUDA graph, and leave the capture alone."""

import ctypes

import pytest

from tests.gpu.conftest import on_routes
from tests.support import gpu
from tests.support.cuda.arrays import runtime
from tests.support.gpu import CUPY, describe, marked, numbered, side_stream
from tests.support.tensors import LARGE, SMALL

pytestmark = on_routes("auto", "nccl", "tcp", "ucx", "nixl")


def tensors():
    """One large tensor, and enough small ones to need the gather kernel."""
    return [numbered(number, SMALL if number else LARGE) for number in range(6)]


EXPECTED = [(CUPY, number) for number in range(6)]


def assert_mode_is_restored():
    mode = ctypes.c_int(gpu.GLOBAL_CAPTURE)
    runtime.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    assert mode.value == gpu.GLOBAL_CAPTURE


@pytest.mark.parametrize("into", [False, True], ids=["new", "into"])
def test_a_first_message_arrives_during_the_capture_of_another_stream(a, b, into):
    def receive(ep):
        targets = [marked(tensor.nbytes) for tensor in tensors()]
        receive = ep.irecv(into=targets if into else None)
        with side_stream() as stream:
            pass
        with gpu.capturing(stream):
            ep.send("ready", a.address)
            got = receive.wait()
            assert_mode_is_restored()
        return describe(got)

    b.start(receive)
    a.run(lambda ep: ep.recv() and ep.send(tensors(), b.address))
    assert b.result() == EXPECTED


def test_new_tensors_are_not_made_on_a_stream_that_is_capturing(a, b):
    """They would belong to the graph. The send completes during the capture all the same."""

    def receive(ep):
        with side_stream() as stream:
            receive = ep.irecv()
            with gpu.capturing(stream):
                ep.send("ready", a.address)
                ep.recv(tag="sent")
                assert not receive.done()
            return describe(receive.wait())

    def send(ep):
        ep.recv()
        ep.send(tensors(), b.address)
        ep.send(None, b.address, tag="sent")

    b.start(receive)
    a.run(send)
    assert b.result() == EXPECTED


def test_a_publication_is_fetched_during_its_owners_capture(a, b):
    def serve(ep):
        with side_stream() as stream, gpu.capturing(stream):
            ep.send("capturing", b.address)
            ep.recv()
            assert_mode_is_restored()

    def fetch(ep):
        ep.recv()
        got = describe(ep.fetch(ticket))
        ep.send("fetched", a.address)
        return got

    ticket = a.run(lambda ep: ep.publish(tensors()))
    a.start(serve)
    assert b.run(fetch) == EXPECTED
    a.result()
