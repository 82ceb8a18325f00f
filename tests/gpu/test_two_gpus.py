"""With two GPUs: which device tensors arrive on, and which devices get a context."""

import pytest

import tensorxfer as tx
from tests.gpu.conftest import on_routes, on_stand_in
from tests.gpu.delivery import WAYS, deliver, each_way
from tests.support import cuda
from tests.support.cuda.arrays import runtime
from tests.support.gpu import NUMPY, describe, marked, numbered
from tests.support.tensors import LARGE, SMALL, MiB

pytestmark = on_stand_in
on_each_kind_of_route = on_routes("auto", "nccl", "tcp")


def on_device(process, device):
    def use(_):
        import cupy

        cupy.cuda.Device(device).use()

    process.run(use)
    return process


def contexts(process):
    return process.run(lambda _: sorted(cuda.contexts()))


def on_both():
    return [numbered(n, (SMALL, LARGE)[n // 2], f"cupy:{n % 2}") for n in range(4)]


@on_each_kind_of_route
@each_way
def test_tensors_of_two_devices_arrive_on_one(a, b, way):
    got = deliver(a, b, on_both, device="cuda:1", way=way)
    assert got.value == [("cupy:1", number) for number in range(4)]


@on_each_kind_of_route
def test_into_spans_two_devices(a, b):
    def into():
        return [marked((SMALL, LARGE)[n // 2], f"cupy:{1 - n % 2}") for n in range(4)]

    assert deliver(a, b, on_both, into=into).value == [(f"cupy:{1 - n % 2}", n) for n in range(4)]


@on_routes("auto")
def test_the_current_device_counts_as_it_is_at_the_call(a, b):
    def post(ep):
        import cupy

        with cupy.cuda.Device(1):
            receives = [ep.irecv(), ep.irecv(device="cuda")]
            receives.append(ep.irecv(device=cupy.cuda.Device(0)))
            assert runtime.get_device() == 1
        return [*receives, ep.irecv(), ep.irecv(device=cupy.cuda.Device(1))]

    receives = b.keep(post)
    a.run(lambda ep: [ep.send(numbered(number), b.address) for number in range(5)])
    got = b.run(lambda _: [describe(receive.wait()) for receive in receives])
    assert got == [(f"cupy:{device}", n) for n, device in enumerate([1, 1, 0, 0, 1])]


@on_routes("auto")
def test_a_device_that_is_not_there_leaves_the_message(a, b):
    a.run(lambda ep: ep.send(numbered(1), b.address))
    with pytest.raises((ValueError, tx.BackendUnavailable), match="cuda:2"):
        b.ep.recv(device="cuda:2")
    assert b.run(lambda ep: describe(ep.recv())) == ("cupy:0", 1)


@pytest.mark.parametrize(
    ("route", "devices"),
    [("auto", (1, 1)), ("auto", (0, 1)), ("nccl", (1, 0)), ("tcp", (1, 1)), ("ucx", (1, 1))],
    indirect=["route"],
    ids=str,
)
def test_no_context_appears_on_a_device_that_the_process_has_not_touched(peer, devices):
    a, b = [on_device(peer(fresh=True), device) for device in devices]
    source, target = [f"cupy:{device}" for device in devices]
    for way in WAYS:
        assert deliver(a, b, lambda: numbered(1, LARGE, source), way=way).value == (target, 1)
    a.ep.explain(b.address)
    assert (contexts(a), contexts(b)) == ([devices[0]], [devices[1]])


@on_each_kind_of_route
def test_a_process_that_keeps_to_the_host_gets_no_context(a, peer):
    b = peer(fresh=True)
    for way in WAYS:
        assert deliver(a, b, lambda: numbered(1, 5 * MiB), device="cpu", way=way).value == (
            NUMPY,
            1,
        )
    got = deliver(b, a, lambda: numbered(2, 5 * MiB, NUMPY), into=lambda: marked(5 * MiB))
    assert got.value == ("cupy:0", 2)
    b.ep.explain(a.address)
    assert contexts(b) == []


@on_routes("auto")
@pytest.mark.parametrize(
    ("visible", "shared", "other"), [("1,0", "cupy:1", "cupy:0"), ("1", None, "cupy:0")]
)
def test_devices_are_matched_whatever_their_numbers(peer, visible, shared, other):
    """With no peer access, only the very same GPU can open a handle."""
    isolated = {"STAND_IN_NO_PEER_ACCESS": "1"}
    a, b = peer(env=isolated), peer(env=isolated | {"CUDA_VISIBLE_DEVICES": visible})
    for place, route in [(shared, "cuda_ipc"), (other, "shm"), (shared, "cuda_ipc")]:
        if place:
            got = deliver(a, b, lambda: numbered(1, LARGE), device=place.replace("cupy", "cuda"))
            assert got == ((place, 1), {route: LARGE})
