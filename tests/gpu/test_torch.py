"""What is peculiar to torch: lazy views, autograd, tied weights and its allocator's settings."""

import ctypes

import pytest
import torch

import tensorxfer as tx
from tests.gpu.conftest import on_routes, on_stand_in
from tests.gpu.delivery import WAYS, deliver, each_way, each_way_and
from tests.support import cuda, gpu, remote, tensors
from tests.support.cuda.arrays import runtime
from tests.support.gpu import NUMPY, SEVERAL_BUFFERS, TORCH, TORCH_HOST, marked, numbered
from tests.support.processes import eventually
from tests.support.tensors import LARGE, SMALL, MiB
from tests.support.values import assert_same, complex_counting, counting, model

on_auto = on_routes("auto")
on_each_kind_of_route = each_way_and("nccl", "tcp")
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@on_auto
@pytest.mark.parametrize(
    ("device", "place"),
    [
        ("cpu", TORCH_HOST),
        ("cuda", TORCH),
        ("cuda:0", TORCH),
        (torch.device("cpu"), TORCH_HOST),
        (torch.device("cuda"), TORCH),
        (torch.device("cuda", 0), TORCH),
        pytest.param(torch.device("cuda", 1), "torch:1", marks=on_stand_in),
    ],
    ids=repr,
)
def test_device_moves_tensors_from_wherever_they_are(a, b, device, place):
    def make():
        cases = [(size, where) for size in (SMALL, LARGE) for where in (TORCH_HOST, TORCH)]
        return [numbered(n, *case) for n, case in enumerate(cases)] + [numbered(4, SMALL, NUMPY)]

    expected = [(place, number) for number in range(4)] + [(NUMPY, 4)]
    for way in WAYS:
        assert deliver(a, b, make, device=device, way=way).value == expected


def lazy_views(device):
    numbers = complex_counting(20_000).to(device).view(100, 200)
    real = counting(20_000).to(device).to(torch.bfloat16)
    views = [numbers.conj(), numbers._neg_view(), numbers.conj().T, numbers.conj().imag]
    return [*views, numbers.conj()._neg_view()[:2, :3], real._neg_view(), numbers]


@on_each_kind_of_route
@pytest.mark.parametrize(("source", "target"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_lazy_views_arrive_with_their_visible_values(a, b, source, target, way):
    def check(got):
        assert {tensor.device.type for tensor in got} == {target}
        assert_same([tensor.cpu() for tensor in got], lazy_views("cpu"))

    deliver(a, b, lambda: lazy_views(source), check, device=target, way=way)


@on_each_kind_of_route
def test_a_lazy_target_shows_the_values_that_were_sent(a, b, way):
    def make():
        return [complex_counting(9).cuda(), complex_counting(9).cuda().conj()]

    def into():
        zeros = [torch.zeros(9, dtype=torch.complex64).cuda() for _ in range(2)]
        return [zeros[0].conj(), zeros[1]._neg_view()]

    def check(got):
        assert_same([one.cpu() for one in got], [complex_counting(9), complex_counting(9).conj()])

    deliver(a, b, make, check, into=into, way=way)


@on_auto
@each_way
@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_autograd_sees_a_write(a, b, source, way):
    def into():
        weight = torch.nn.Parameter(torch.zeros(3).cuda())
        remote.kept.version = weight._version
        return weight

    def check(weight):
        assert weight._version > remote.kept.version
        assert_same(weight.detach().cpu(), counting(3))

    deliver(a, b, lambda: counting(3).to(source), check, into=into, way=way)


@on_auto
def test_a_parameter_arrives_detached_and_from_torchs_allocator(a, b):
    def look(got):
        return type(got), got.requires_grad, torch.cuda.memory_allocated() - before >= got.nbytes

    before = b.run(lambda _: torch.cuda.memory_allocated())
    got = deliver(a, b, lambda: torch.nn.Parameter(counting(MiB).cuda()), look)
    assert got.value == (torch.Tensor, False, True)


def assert_holds_model(state):
    assert all(tensor.is_cuda for tensor in state.values())
    on_host = {name: tensor.cpu() for name, tensor in state.items()}
    assert_same(on_host, dict(model(0).state_dict()))


@on_each_kind_of_route
def test_tied_weights_cross_once_and_stay_tied(a, b, way):
    def check(got):
        assert_holds_model(got)
        assert got["0.weight"].data_ptr() == got["2.weight"].data_ptr()
        assert got._metadata == model(0).state_dict()._metadata

    got = deliver(a, b, lambda: model(0).cuda().state_dict(), check, way=way)
    state = model(0).state_dict()
    del state["2.weight"]
    assert sum(got.routes.values()) == sum(tensor.nbytes for tensor in state.values())


@on_each_kind_of_route
@pytest.mark.parametrize("tied", ["both", "sender", "receiver"])
def test_a_model_takes_on_the_weights_of_another(a, b, tied, way):
    def state(seed, side):
        state = model(seed).cuda().state_dict()
        if tied not in (side, "both"):
            state["2.weight"] = state["2.weight"].clone()
        return state

    def into():
        return state(1, "receiver")

    deliver(a, b, lambda: state(0, "sender"), assert_holds_model, into=into, way=way)


@on_each_kind_of_route
def test_different_values_for_tied_targets_write_nothing(a, b, way):
    def into():
        return [marked(LARGE, TORCH), *[marked(LARGE, TORCH)] * 2]

    with pytest.raises(tx.Mismatch, match="same memory"):
        deliver(a, b, lambda: [numbered(n, LARGE, TORCH) for n in range(3)], into=into, way=way)
    assert b.run(lambda _: all(map(gpu.is_marked, remote.kept.into)))


@on_auto
@pytest.mark.parametrize("place", ["new", "cpu", "into"])
def test_a_jagged_tensor_keeps_its_offsets_on_the_device_of_its_values(a, b, place):
    def make(split, device):
        from torch.nested._internal.nested_tensor import NestedTensor

        values = torch.arange(40_000.0 + split)[split:]
        return NestedTensor(values.to(device), torch.tensor([0, split, 40_000]).to(device))

    def look(got):
        return (
            got._values.device.type,
            got._offsets.device.type,
            got._offsets.cpu().tolist(),
            got._values.cpu()[0].item(),
        )

    options = {"cpu": {"device": "cpu"}, "into": {"into": lambda: make(1, "cuda")}}.get(place, {})
    source, device = "cpu" if place == "into" else "cuda", "cpu" if place == "cpu" else "cuda"
    got = deliver(a, b, lambda: make(7, source), look, **options)
    assert got.value == (device, device, [0, 7, 40_000], 7)


@on_auto
def test_tied_weights_fill_targets_on_the_host_and_on_the_device(a, b):
    def into():
        return [marked(LARGE, TORCH_HOST), marked(LARGE, TORCH), marked(LARGE, gpu.CUPY)]

    got = deliver(a, b, lambda: [numbered(1, LARGE, TORCH)] * 3, into=into)
    assert got.value == [(TORCH_HOST, 1), (TORCH, 1), (gpu.CUPY, 1)]


@on_auto
@pytest.mark.parametrize("side", ["neither", "sender", "receiver"])
def test_expandable_segments_with_empty_cache_between_sends(peer, side):
    a, b = [peer(env=EXPANDABLE if one == side else None) for one in ("sender", "receiver")]
    for number, size in enumerate([LARGE, SMALL, SEVERAL_BUFFERS, LARGE]):
        got = deliver(a, b, lambda n=number, size=size: numbered(n, size, TORCH))
        assert got == ((TORCH, number), {"cuda_ipc": size})
        for process in (a, b):
            process.run(lambda _: torch.cuda.empty_cache())


@on_stand_in
@on_auto
def test_running_out_of_memory_leaves_the_message_receivable(a, b):
    def receive(ep):
        cuda.set_capacity(MiB)
        try:
            with pytest.raises(tx.LimitExceeded):
                ep.recv()
        finally:
            cuda.set_capacity()
        return gpu.describe(ep.recv())

    a.run(lambda ep: ep.send(numbered(1, LARGE, TORCH), b.address))
    assert b.run(receive) == (TORCH, 1)


@on_stand_in
@pytest.mark.parametrize(
    ("route", "work", "call"),
    [
        ("auto", "a copy", "cuMemcpyAsync"),
        ("tcp", "a copy", "cuMemcpyAsync"),
        ("nccl", "an NCCL group", "ncclRecv"),
    ],
    indirect=["route"],
)
def test_a_target_that_loses_its_storage_during_the_write_fails_the_receive(a, b, work, call):
    def fetch(ep):
        from tensorxfer._values.arrays.torch import LAYOUT

        target = ep.fetch(ticket)
        before = cuda.calls()[call]
        with cuda.holding(work):
            transfer = ep.ifetch(ticket, into=target)
            assert eventually(lambda: cuda.calls()[call] > before)
            # As resize_(0) does, which the stand-in's storages do not allow.
            ctypes.c_size_t.from_address(target.untyped_storage()._cdata + LAYOUT.size).value = 0
        with pytest.raises(tx.TransferError, match="resized or moved"):
            transfer.wait()

    ticket = a.run(lambda ep: ep.publish(numbered(1, MiB, TORCH)))
    b.run(fetch)


def assert_torch_works(process):
    process.run(lambda _: assert_same(counting(9).cuda().clone().cpu(), counting(9)))


@on_routes("auto", "ucx")
def test_torch_works_after_a_tensor_that_cannot_be_pinned(a, b):
    def make():
        return torch.from_numpy(gpu.pinned(tensors.numbered(1, 5 * MiB), slice(-1000, None)))

    assert deliver(a, b, make, device="cuda").value == (TORCH, 1)
    assert_torch_works(a)
    assert_torch_works(b)


@on_stand_in
@on_routes("tcp")
def test_torch_works_after_the_driver_has_refused_every_pin(a, b):
    def refuse_pins(_, times):
        cuda.refuse("cuMemHostRegister_v2", runtime.OUT_OF_MEMORY, times)

    for process in (a, b):
        process.run(refuse_pins, -1)
    try:
        assert deliver(a, b, lambda: numbered(1, 5 * MiB, TORCH)).value == (TORCH, 1)
    finally:
        for process in (a, b):
            process.run(refuse_pins, 0)
    assert_torch_works(a)
    assert_torch_works(b)
