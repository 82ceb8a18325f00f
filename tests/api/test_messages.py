"""send and recv: order, matching and timeouts."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorxfer as tx
from tests.support.messaging import await_stats, connect, isend, port_of, recv, send
from tests.support.processes import eventually
from tests.support.tensors import (
    HUGE,
    LARGE,
    SMALL,
    KiB,
    MiB,
    marked,
    number_of,
    numbered,
    small_and_large,
)

# On both sides of the inline limit and of the longest frame.
SIZES = [8, SMALL, 64 * KiB - 8, 64 * KiB, 64 * KiB + 8, MiB - 8, MiB, MiB + 8, LARGE]


@pytest.mark.parametrize("inline_bytes", [0, 64 * KiB, 4 * MiB])
@pytest.mark.parametrize("blocking", [True, False], ids=["send", "isend"])
def test_messages_of_mixed_sizes_arrive_in_order(peer, b, inline_bytes, blocking):
    sizes = random.Random(0).choices(SIZES, k=60)

    def send_all(ep):
        call = ep.send if blocking else ep.isend
        transfers = [call(numbered(n, size), b.address) for n, size in enumerate(sizes)]
        return [transfer.wait() for transfer in transfers if transfer]

    def receive_all(ep):
        tensors = [ep.recv(into=marked(size) if n % 2 else None) for n, size in enumerate(sizes)]
        return [(number_of(tensor), tensor.nbytes) for tensor in tensors]

    a = peer(inline_bytes=inline_bytes).start(send_all)
    assert b.run(receive_all) == list(enumerate(sizes))
    a.result()


@small_and_large
def test_the_source_may_change_once_send_returns(a, b, size):
    def send_and_overwrite(ep):
        tensor = marked(size)
        for n in range(5):
            tensor[:] = numbered(n, size)
            ep.send(tensor, b.address)
        tensor[:] = 0

    a.run(send_and_overwrite)
    assert [recv(b) for _ in range(5)] == list(range(5))


def test_tags_keep_messages_apart(a, b):
    tags = [0, 1, "1", '"1"', -1, 2**64, 2**64 + 1, "", "\0", "größe", "x" * 1000]
    for n, tag in enumerate(tags):
        send(a, b, n, tag=tag)
    assert [recv(b, tag=tag) for tag in reversed(tags)] == list(reversed(range(len(tags))))


@pytest.mark.parametrize("posted", ["before", "after"])
def test_receives_match_in_posting_order(a, b, posted):
    sources = [None, a.address, a.address, None, None, a.address]

    def send_all():
        for n in range(len(sources)):
            isend(a, b, n, SMALL if n % 2 else LARGE)

    if posted == "after":
        send_all()
        await_stats(b, queued_messages=len(sources))
    receives = b.keep(lambda ep: [ep.irecv(source) for source in sources])
    if posted == "before":
        send_all()
    assert b.run(lambda _: [number_of(r.wait()) for r in reversed(receives)]) == [5, 4, 3, 2, 1, 0]


@small_and_large
def test_a_named_source_passes_over_the_others(a, b, peer, size):
    c = peer()
    send(a, b, 1, size)
    send(c, b, 2, size)
    assert [recv(b, c.address), recv(b)] == [2, 1]


def test_a_receive_from_anyone_tells_the_sender_who_can_then_be_answered(a, b, peer):
    senders = [a, peer(), peer()]

    def ask(ep):
        for n in range(10):
            ep.isend(numbered(n, SMALL if n % 3 else LARGE), b.address)
        return ep.recv(b.address)

    def answer(ep):
        heard = {}
        for _ in range(30):
            receive = ep.irecv()
            number = number_of(receive.wait())
            heard.setdefault(receive.peer, []).append(number)
        for address, numbers in heard.items():
            ep.send([str(address), numbers], address)

    for sender in senders:
        sender.start(ask)
    b.run(answer)
    assert [s.result() for s in senders] == [[s.address, list(range(10))] for s in senders]


def test_a_stalled_sender_does_not_hold_up_another(peer):
    a, b, c = peer(), peer(recv_budget=MiB), peer()
    isend(a, b, 1, LARGE)
    await_stats(b, queued_messages=1)
    a.pause()
    stalled = b.keep(lambda ep: ep.irecv())
    send(c, b, 2)
    assert recv(b) == 2
    a.resume()
    assert number_of(stalled.wait()) == 1


def test_threads_share_an_endpoint(a, b):
    def converse(ep, other):
        def on_own_tag(tag):
            numbers = []
            for n in range(40):
                sent = ep.isend(numbered(100 * tag + n, SIZES[n % len(SIZES)]), other, tag=tag)
                numbers.append(number_of(ep.recv(other, tag=tag)))
                sent.wait()
            return numbers

        with ThreadPoolExecutor(6) as pool:
            return list(pool.map(on_own_tag, range(6)))

    a.start(converse, b.address)
    b.start(converse, a.address)
    assert a.result() == b.result() == [[100 * tag + n for n in range(40)] for tag in range(6)]


def test_threads_on_one_tag_get_each_message_once(a, b):
    def in_threads(call):
        with ThreadPoolExecutor(6) as pool:
            return list(pool.map(call, range(300)))

    def tensor(n):
        return numbered(n, SIZES[n % 5])

    a.start(lambda ep: in_threads(lambda n: ep.send(tensor(n), b.address)))
    numbers = b.run(lambda ep: in_threads(lambda _: number_of(ep.recv())))
    a.result()
    assert sorted(numbers) == list(range(300))


@small_and_large
def test_a_message_to_oneself_is_a_copy(a, size):
    def send_to_self(ep):
        tensor = numbered(1, size)
        ep.send(tensor, ep.address)
        tensor[:] = 0
        receive = ep.irecv(ep.address)
        return number_of(receive.wait()), receive.peer

    assert a.run(send_to_self) == (1, a.address)


@pytest.mark.parametrize("attempt", range(3))
def test_order_holds_when_both_sides_dial_at_once(a, b, attempt):
    def send_all(ep, to, numbers):
        return [ep.isend(numbered(n, SMALL if n % 4 else LARGE), to) for n in numbers]

    b.pause()
    a.keep(lambda ep: send_all(ep, b.address, range(5)))
    a.pause()
    b.resume()
    b.keep(lambda ep: send_all(ep, a.address, range(5)))
    a.resume()
    a.keep(lambda ep: send_all(ep, b.address, range(5, 10)))
    b.keep(lambda ep: send_all(ep, a.address, range(5, 10)))
    assert [(recv(a), recv(b)) for _ in range(10)] == [(n, n) for n in range(10)]


def test_order_holds_across_two_names_for_one_peer(peer):
    a, b = peer(token="shared"), peer(token="shared")
    name = f"localhost:{port_of(b.address)}"
    connect(a, b)
    b.pause()
    a.keep(lambda ep: [ep.isend(1, name), ep.isend(2, b.address)])
    b.resume()
    assert [b.ep.recv(), b.ep.recv()] == [1, 2]


def test_a_receive_that_names_host_and_port_matches_in_posting_order(peer):
    a, b = peer(token="shared"), peer(token="shared")
    a.ep.send(1, b.address)
    a.ep.send(2, b.address)
    await_stats(b, queued_messages=2)
    a.pause()
    receives = b.keep(lambda ep: [ep.irecv(f"localhost:{port_of(a.address)}"), ep.irecv()])
    a.resume()
    assert b.run(lambda _: [receive.wait() for receive in receives]) == [1, 2]


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_receive_that_times_out_consumes_nothing(a, b, timeout):
    for source in None, a.address:
        with pytest.raises(tx.TransferTimeout):
            b.ep.recv(source, timeout=timeout)
    send(a, b, 1)
    assert recv(b) == 1


def test_a_timeout_of_zero_takes_what_has_arrived(a, b):
    send(a, b, 1)
    await_stats(b, queued_messages=1)
    assert recv(b, timeout=0) == 1


@pytest.mark.parametrize("in_place", [False, True], ids=["new", "into"])
def test_polling_with_a_timeout_of_zero_gets_a_large_message(a, b, in_place):
    def poll(ep):
        target = marked(HUGE) if in_place else None

        def received():
            with contextlib.suppress(tx.TransferTimeout):
                return number_of(ep.recv(into=target, timeout=0)) == 1

        return eventually(received, 10)

    isend(a, b, 1, HUGE)
    assert b.run(poll)


def test_the_endpoints_timeout_applies_unless_the_call_has_its_own(a, peer):
    b = peer(timeout=0.01)
    with pytest.raises(tx.TransferTimeout):
        b.ep.recv()
    with pytest.raises(tx.TransferTimeout):
        b.run(lambda ep: ep.irecv(tag="never").wait())
    b.start(lambda ep: ep.recv(timeout=None))
    assert not b.finished(within=0.3)
    a.ep.send("at last", b.address)
    assert b.result() == "at last"


@pytest.mark.parametrize("connected", [False, True], ids=["dialling", "offered"])
def test_a_send_that_times_out_is_withdrawn(a, b, connected):
    if connected:
        connect(a, b)
    b.pause()
    with pytest.raises(tx.TransferTimeout):
        send(a, b, 1, LARGE, timeout=0.05)
    b.resume()
    send(a, b, 2)
    assert recv(b) == 2


@pytest.mark.parametrize("in_place", [False, True], ids=["new", "into"])
def test_a_receive_that_times_out_midway_leaves_its_message(a, peer, in_place):
    b = peer(recv_budget=MiB)
    sent = isend(a, b, 1, LARGE)
    await_stats(b, queued_messages=1)
    a.pause()
    with pytest.raises(tx.TransferTimeout):
        b.run(lambda ep: ep.recv(into=marked(LARGE) if in_place else None, timeout=0.05))
    a.resume()
    assert recv(b) == 1
    sent.wait()


@small_and_large
def test_a_mismatch_leaves_the_message_first_in_line(a, b, size):
    isend(a, b, 1, size)
    isend(a, b, 2, size)
    with pytest.raises(tx.Mismatch):
        b.ep.recv(into=marked(16))
    assert [recv(b), recv(b)] == [1, 2]


def test_any_of_100_000_queued_messages_can_be_had():
    tags = list(range(100_000))
    with tx.Endpoint() as a, tx.Endpoint() as b:
        for tag in tags:
            a.send(tag, b.address, tag=tag)
        assert eventually(lambda: b.stats()["queued_messages"] == len(tags))
        random.Random(6).shuffle(tags)
        assert [b.recv(a.address if tag % 2 else None, tag=tag) for tag in tags] == tags
