"""Every route moves GPU tensors, with the same guarantees as for host tensors."""

import contextlib
import time

import numpy as np
import pytest

import tensorxfer as tx
from tests.gpu.conftest import on_routes, on_stand_in
from tests.gpu.delivery import deliver, each_way_and
from tests.support import cuda, gpu, tensors
from tests.support.gpu import CUPY, NUMPY, SEVERAL_BUFFERS, describe, marked, number_of, numbered
from tests.support.messaging import await_stats
from tests.support.processes import eventually
from tests.support.tensors import LARGE, MARK, SMALL, KiB, MiB

NOT_SUPPORTED = 801  # of CUDA's errors
SYSTEM_ERROR = 2  # of NCCL's
GRACE = 0.5  # seconds, until an unmatched offer is pulled to the host
on_each_route = each_way_and("nccl", "shm", "shm-ring", "tcp", "ucx", "nixl")


@on_each_route
def test_tensors_of_any_size_take_the_route_and_none_goes_inline(a, b, route, way):
    sizes = [8, SMALL, 64 * KiB + 8, LARGE, SEVERAL_BUFFERS, SMALL]
    got = deliver(a, b, lambda: [numbered(*each) for each in enumerate(sizes)], way=way)
    assert got.value == [(CUPY, number) for number in range(len(sizes))]
    assert sum(got.routes.values()) == sum(sizes)
    assert way == "early" or list(got.routes) == [route.gpu]


@on_routes("auto", "nccl", "shm", "ucx")
def test_a_large_strided_tensor_into_another(a, b):
    shape = (2053, 2311)  # no bounce buffer ends where a row does

    def values():
        return tensors.numbered(1, 8 * shape[0] * shape[1]).reshape(shape)

    def check(_):
        expected = np.full((shape[0], shape[1] + 1), MARK)
        expected[::-1, 1:] = values()
        assert np.array_equal(gpu.read(padded), expected)

    padded = b.keep(lambda _: gpu.make(np.full((shape[0], shape[1] + 1), MARK)))
    deliver(a, b, lambda: gpu.make(values().T).T, check, into=lambda: padded[::-1, 1:])


def test_one_value_mixes_host_and_device(a, b, route):
    def make():
        host = [numbered(1, SMALL, NUMPY), numbered(2, LARGE, NUMPY)]
        return {"host": host, "step": 7, "gpu": [numbered(3, SMALL), numbered(4, MiB)]}

    got = deliver(a, b, make)
    assert got.value == {"host": [(NUMPY, 1), (NUMPY, 2)], "step": 7, "gpu": [(CUPY, 3), (CUPY, 4)]}
    expected = dict.fromkeys([route.link, route.host, route.gpu], 0)
    for name, size in [(route.link, SMALL), (route.host, LARGE), (route.gpu, SMALL + MiB)]:
        expected[name] += size
    assert got.routes == expected


@pytest.mark.parametrize(("device", "place"), [("cpu", NUMPY), ("cuda", CUPY)])
def test_device_moves_cupy_arrays_and_leaves_numpy_on_the_host(a, b, device, place):
    def make():
        return [numbered(1), numbered(2, 9 * MiB), numbered(3, LARGE, NUMPY), numbered(4, 8, NUMPY)]

    got = deliver(a, b, make, device=device)
    assert got.value == [(place, 1), (place, 2), (NUMPY, 3), (NUMPY, 4)]


@on_each_route
def test_into_crosses_between_host_and_device(a, b, way):
    places = [(NUMPY, CUPY), (CUPY, NUMPY), (CUPY, CUPY)]
    cases = list(enumerate((size, *pair) for size in (SMALL, 5 * MiB) for pair in places))
    got = deliver(
        a,
        b,
        lambda: [numbered(number, size, source) for number, (size, source, _) in cases],
        into=lambda: [marked(size, target) for _, (size, _, target) in cases],
        way=way,
    )
    assert got.value == [(target, number) for number, (_, _, target) in cases]


def test_a_mismatch_writes_nothing_and_leaves_the_message(a, b):
    def receive_wrongly(ep):
        into = [marked(LARGE), marked(2 * SMALL)]
        with pytest.raises(tx.Mismatch, match=r"into\[1\]"):
            ep.recv(into=into)
        assert all(map(gpu.is_marked, into))

    a.run(lambda ep: ep.isend([numbered(1, LARGE), numbered(2)], b.address) and None)
    b.run(receive_wrongly)
    assert b.run(lambda ep: describe(ep.recv())) == [(CUPY, 1), (CUPY, 2)]


def test_messages_keep_their_order_wherever_their_tensors_are(a, b):
    cases = [(9 * MiB, CUPY), (SMALL, NUMPY), (SMALL, CUPY), (LARGE, NUMPY)] * 3

    def send(ep):
        values = [numbered(number, *case) for number, case in enumerate(cases)]
        for transfer in [ep.isend(value, b.address) for value in values]:
            transfer.wait()

    a.start(send)
    assert b.run(lambda ep: [number_of(ep.recv()) for _ in cases]) == list(range(len(cases)))
    a.result()


def test_both_sides_send_before_they_receive(a, b):
    def exchange(ep, other, number):
        ep.send(numbered(number, 9 * MiB), other.address)
        return describe(ep.recv()), ep.stats()["pulled_early_bytes"]

    a.start(exchange, b, 1)
    b.start(exchange, a, 2)
    (at_a, early_at_a), (at_b, early_at_b) = a.result(), b.result()
    assert (at_a, at_b) == ((CUPY, 2), (CUPY, 1))
    assert early_at_a + early_at_b >= 9 * MiB


def test_transfers_cross_in_both_directions_at_once(a, b):
    def exchange(ep, other, first):
        receives = [ep.irecv() for _ in range(4)]
        sends = [ep.isend(numbered(first + n, LARGE), other.address) for n in range(4)]
        return [number_of(one.wait()) for one in receives], [one.wait() for one in sends]

    a.start(exchange, b, 10)
    b.start(exchange, a, 20)
    assert (a.result()[0], b.result()[0]) == ([20, 21, 22, 23], [10, 11, 12, 13])


@pytest.mark.slow
@on_stand_in
@on_routes("nccl")
@pytest.mark.parametrize("connected", [0, 1, 2])
def test_transfers_cross_though_each_launch_waits_for_running_kernels(peer, connected):
    """If each side launched its receive first, neither could launch its send.

    In a direction that is not connected yet, NCCL launches the first batch in no order.
    """

    def exchange(ep, other):
        cuda.load_before_launches()
        for number in range(10):
            receive = ep.irecv()
            ep.send(numbered(number, LARGE), other.address)
            assert number_of(receive.wait()) == number

    a, b = peer(fresh=True), peer(fresh=True)
    for pair in [(a, b), (b, a)][:connected]:
        deliver(*pair, lambda: numbered(0, LARGE))
    a.start(exchange, b)
    b.run(exchange, a)
    a.result()


@on_routes("auto", "nccl")
def test_a_receiver_that_is_a_little_late_avoids_host_memory(a, b, route):
    def receive_late(ep):
        assert eventually(lambda: ep.stats()["queued_messages"])
        time.sleep(0.05)
        transfer = ep.irecv()
        return number_of(transfer.wait()), transfer.routes, time.monotonic()

    deliver(a, b, lambda: numbered(0, LARGE))
    b.start(receive_late)
    began = time.monotonic()
    a.run(lambda ep: ep.send(numbered(1, LARGE), b.address))
    number, routes, ended = b.result()
    assert number == 1
    assert routes == {route.gpu: LARGE} or ended - began >= GRACE  # as it may on a busy machine


@on_routes("auto", "nccl", "tcp", "ucx")
def test_a_fetch_takes_only_what_is_selected(a, b, route):
    select = {"grid": np.s_[1::2, ::-3], "flat": np.s_[1000:], "host": np.s_[:9]}

    def whole():
        flat = np.arange(2**19)
        return {"grid": flat.reshape(512, -1), "flat": flat + 1, "host": flat + 2, "rest": flat + 3}

    def publish(ep):
        return ep.publish(
            {
                key: gpu.make(array, NUMPY if key == "host" else CUPY)
                for key, array in whole().items()
            }
        )

    def fetch(ep):
        expected = {key: whole()[key][index] for key, index in select.items()}
        into = {key: gpu.make(np.zeros_like(array)) for key, array in expected.items()}
        for got in ep.fetch(ticket, select=select), ep.fetch(ticket, select=select, into=into):
            np.testing.assert_equal({key: gpu.read(got[key]) for key in got}, expected)
        moved = ep.stats()["bytes_received"]
        assert sum(moved.values()) == 2 * sum(array.nbytes for array in expected.values())
        return moved

    ticket = a.run(publish)
    assert b.run(fetch)[route.gpu] > LARGE


def test_an_endpoint_sends_to_itself_and_fetches_its_own_ticket(a):
    def round_trips(ep):
        source = numbered(1, 5 * MiB)
        receive = ep.irecv()
        ep.send(source, ep.address)
        ep.send(source, ep.address)
        ticket = ep.publish(source)
        copies = [receive.wait(), ep.recv(), ep.fetch(ticket), ep.fetch(ticket, device="cpu")]
        source.fill(MARK)
        return describe(copies)

    assert a.run(round_trips) == [(CUPY, 1), (CUPY, 1), (CUPY, 1), (NUMPY, 1)]


def test_a_fetch_reads_the_memory_as_it_is_then_unless_it_was_copied(a, b):
    def overwrite(_):
        source[...] = numbered(2, LARGE)
        gpu.synchronize(0)

    source = a.keep(lambda _: numbered(1, LARGE))
    live, snapshot = a.ep.publish(source), a.ep.publish(source, copy=True)
    assert b.run(lambda ep: number_of(ep.fetch(live))) == 1
    a.run(overwrite)
    assert b.run(lambda ep: describe([ep.fetch(live), ep.fetch(snapshot)])) == [
        (CUPY, 2),
        (CUPY, 1),
    ]
    a.ep.release(live)
    with pytest.raises(tx.TicketExpired):
        b.ep.fetch(live)


@on_stand_in
@pytest.mark.parametrize("early", [False, True], ids=["offered", "pulled early"])
def test_a_full_device_leaves_the_message_receivable(a, peer, early):
    def receive(ep):
        cuda.set_capacity(MiB)
        try:
            with pytest.raises(tx.LimitExceeded):
                ep.recv()
        finally:
            cuda.set_capacity()
        return describe(ep.recv(device="cpu"))

    b = peer(recv_budget=2**30 if early else MiB)
    sent = a.keep(lambda ep: ep.isend(numbered(1, LARGE), b.address))
    sent.wait() if early else await_stats(b, queued_messages=1)
    assert b.run(receive) == (NUMPY, 1)
    sent.wait()


@on_routes("auto", "tcp", "ucx")
def test_a_receiver_with_no_gpu_can_ask_for_host_memory(a, peer):
    b = peer(env=gpu.NO_GPU)
    a.run(lambda ep: ep.isend([numbered(1), numbered(2, LARGE)], b.address) and None)
    with pytest.raises(tx.BackendUnavailable, match='device="cpu"'):
        b.ep.recv()
    assert b.run(lambda ep: describe(ep.recv(device="cpu"))) == [(NUMPY, 1), (NUMPY, 2)]


def test_explain_names_the_route(a, b, route):
    deliver(a, b, lambda: numbered(1))
    assert route.gpu in explanation(b, a).splitlines()[0]


def explanation(process, other):
    _, heading, rest = process.ep.explain(other.address).partition("GPU memory:")
    assert heading
    return rest


# Choosing a route


@pytest.mark.parametrize("backend", ["cuda_ipc", "nccl"])
def test_a_gpu_backend_cannot_be_opened_with_no_gpu(spawn, backend):
    with pytest.raises(tx.BackendUnavailable, match=f"(?s){backend}.*GPU"):
        spawn(env=gpu.NO_GPU).open(backend)


def test_cuda_ipc_by_name_leaves_host_tensors_to_the_link(spawn):
    a, b = spawn().open("cuda_ipc"), spawn().open("cuda_ipc")
    got = deliver(a, b, lambda: [numbered(1, SMALL), numbered(2, LARGE, NUMPY)])
    assert got == ([(CUPY, 1), (NUMPY, 2)], {"cuda_ipc": SMALL, "shm": LARGE})


def test_nccl_must_be_named_on_both_sides(spawn):
    a, b = spawn().open("auto"), spawn().open("nccl")
    ticket = a.run(lambda ep: ep.publish(numbered(1)))
    with pytest.raises(tx.BackendUnavailable, match="nccl"):
        b.ep.fetch(ticket)


def refuse_to_open_handles(process):
    process.run(lambda _: cuda.refuse("cuIpcOpenMemHandle_v2", NOT_SUPPORTED, times=-1))


@on_stand_in
def test_auto_falls_back_where_handles_do_not_open_and_says_why(spawn):
    a, b = spawn(fresh=True).open("auto"), spawn(fresh=True).open("auto")
    refuse_to_open_handles(a)
    refuse_to_open_handles(b)
    assert deliver(a, b, lambda: numbered(1, LARGE)) == ((CUPY, 1), {"shm": LARGE})
    assert "not cuda_ipc" in explanation(b, a)


@on_stand_in
def test_cuda_ipc_by_name_does_not_fall_back(spawn):
    a, b = spawn(fresh=True).open("cuda_ipc"), spawn(fresh=True).open("cuda_ipc")
    refuse_to_open_handles(a)
    refuse_to_open_handles(b)
    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE)))
    with pytest.raises(tx.BackendUnavailable, match="cuda_ipc"):
        b.ep.fetch(ticket)


@on_stand_in
@on_routes("nccl")
def test_nccl_makes_a_new_communicator_after_a_failure(a, b):
    def fetch(ep):
        transfer = ep.ifetch(ticket)
        return number_of(transfer.wait()), transfer.routes

    def communicators_made():
        return b.run(lambda _: cuda.calls()["ncclCommInitRankConfig"])

    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE)))
    b.run(fetch)
    before = communicators_made()
    b.run(lambda _: cuda.refuse("ncclRecv", SYSTEM_ERROR))
    with contextlib.suppress(tx.TransferError):  # unless it tries again by itself
        b.run(fetch)
    assert b.run(fetch) == (1, {"nccl": LARGE})
    assert communicators_made() == before + 1
