"""The data connections of a tcp link, and the messages of a lane that are pulled ahead.

A relay stands between two endpoints. Its first connection is the link, and the others are data
connections.
"""

import contextlib
import struct
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tensorxfer as tx
from tests.support.limits import DESCRIPTORS
from tests.support.messaging import connect, succeeded
from tests.support.processes import descriptors, eventually
from tests.support.relay import Flow, Relay
from tests.support.tensors import KiB, MiB, marked, number_of, numbered

SPREAD = 24 * MiB  # uses data connections, and does not fit in the buffers of the link's sockets
PART_OF_A_FRAME = 100_000  # more than any handshake, and less than a large transfer's first frame

each_direction = pytest.mark.parametrize("inward", [True, False], ids=["from dialer", "to dialer"])


class Pair:
    """Two endpoints whose link `dialer` opens through the relay."""

    def __init__(self, dialer, acceptor, relay):
        self.dialer, self.acceptor, self.relay = dialer, acceptor, relay
        self.on_link = self.on_data_connection = Flow.send
        relay.forward = lambda flow, chunk: (
            self.on_data_connection if flow.number else self.on_link
        )(flow, chunk)

    def connect(self):
        self.dialer.send(None, self.relay.address, tag="connect")
        self.acceptor.recv(tag="connect")
        return self

    def ends(self, inward):
        """The sender, the receiver, and the address that the sender uses."""
        if inward:
            return self.dialer, self.acceptor, self.relay.address
        return self.acceptor, self.dialer, self.dialer.address

    def transfer(self, number, inward=True, size=SPREAD):
        sender, receiver, to = self.ends(inward)
        receive = receiver.irecv()
        sender.send(numbered(number, size), to)
        assert number_of(receive.wait()) == number

    def data_flows(self):
        """The flows of data connections that have carried more than a handshake."""
        return [one for one in self.relay.flows if one.number and one.carried >= PART_OF_A_FRAME]

    def await_data_connection(self):
        """Holds large Data on the link until one more data connection has carried some.

        A sender uses the link if a data connection is slow to open, as on a loaded machine. The
        link's buffers then fill, and the rest of the transfer is left for the data connection.
        """
        known = len(self.data_flows())
        before = {flow: flow.carried for flow in self.relay.flows}

        def forward(flow, chunk):
            if flow.carried - before.get(flow, 0) > MiB:
                self.relay.hold_until(lambda: len(self.data_flows()) > known)
            flow.send(chunk)

        self.on_link = forward

    def stall_data_connections(self):
        """Stops each data connection within its first frame, until the returned Event is set."""
        released = threading.Event()

        def forward(flow, chunk):
            if flow.carried >= PART_OF_A_FRAME:
                self.relay.hold_until(released.is_set)
            flow.send(chunk)

        self.on_data_connection = forward
        self.await_data_connection()
        return released


@pytest.fixture
def make_pair(endpoints):
    with contextlib.ExitStack() as stack:

        def make_pair(**options):
            dialer, acceptor = endpoints(2, backend="tcp", **options)
            relay = stack.enter_context(Relay(acceptor.address, record=False))
            return Pair(dialer, acceptor, relay)

        yield make_pair


@pytest.fixture
def pair(make_pair):
    return make_pair()


def socket_count():
    return sum(name.startswith("socket:") for name in descriptors())


def library_thread_count():
    """The relay's threads come and go, so the library's are told by their names."""
    count = 0
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            count += name.read_text().startswith("tx-")
    return count


# ---- What uses a data connection ----

ROWS = np.random.default_rng(0).permutation(6144)[:3072]
LAYOUTS = {  # of a grid with 6144 rows of 8 KiB
    "contiguous": np.s_[:3072],
    "long runs": np.s_[:, :512],
    "short runs": np.s_[:, ::2],
    "indexed": np.s_[ROWS],
}


@pytest.fixture(scope="module")
def grid():
    return numbered(1, 2 * SPREAD).reshape(6144, -1)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("call", ["send", "answer", "fetch", "write"])
def test_a_large_transfer_uses_a_data_connection_from_the_dialer(pair, grid, call, layout):
    target = marked(grid.nbytes).reshape(grid.shape)
    source, into = tx.at(grid, layout), tx.at(target, layout)
    pair.await_data_connection()
    if call == "fetch":
        ticket = pair.relay.reroute(pair.acceptor.publish(grid))
        pair.dialer.fetch(ticket, select=layout, into=into)
    elif call == "write":
        ticket = pair.relay.reroute(pair.acceptor.publish(target, writable=True))
        pair.dialer.write(ticket, source, select=layout)
    else:
        sender, receiver, to = pair.connect().ends(call == "send")
        receive = receiver.irecv(into=into)
        sender.send(source, to)
        receive.wait()
        assert receive.routes == {"tcp": SPREAD}
    assert np.array_equal(target[layout], grid[layout])
    assert np.count_nonzero(target != -1) == SPREAD // 8
    assert {flow.inward for flow in pair.data_flows()} == {call in ("send", "write")}
    assert pair.dialer.stats()["connections"] == pair.acceptor.stats()["connections"] == 1


def test_many_tensors_of_odd_sizes_cross_in_one_large_message(pair):
    value = [numbered(n, 70_000 + 8 * n * n) for n in range(200)]
    pair.await_data_connection()
    receive = pair.acceptor.irecv()
    pair.dialer.send(value, pair.relay.address)
    assert [number_of(tensor) for tensor in receive.wait()] == list(range(200))
    assert pair.data_flows()


def test_small_transfers_open_no_data_connection(pair):
    for number in range(20):
        pair.transfer(number, size=128 * KiB)
    assert {flow.number for flow in pair.relay.flows} == {0}


# ---- A data connection that is held up ----


@each_direction
def test_small_messages_overtake_a_large_one_but_not_in_its_lane(pair, inward):
    sender, receiver, to = pair.connect().ends(inward)
    released = pair.stall_data_connections()
    large, behind = receiver.irecv(), receiver.irecv()
    sends = [sender.isend(numbered(1, SPREAD), to), sender.isend(numbered(2), to)]
    assert eventually(pair.data_flows)
    for number, size in enumerate([80, 128 * KiB]):
        small = receiver.irecv(tag="other")
        sender.send(numbered(number, size), to, tag="other")
        assert number_of(small.wait()) == number
    pair.transfer(3, not inward, size=80)
    assert not any(transfer.done() for transfer in (large, behind, sends[0]))
    released.set()
    assert [number_of(one.wait()) for one in (large, behind)] == [1, 2]
    assert all(map(succeeded, sends))


@each_direction
def test_a_cancelled_send_never_arrives_although_its_bytes_were_on_their_way(pair, inward):
    sender, receiver, to = pair.connect().ends(inward)
    released = pair.stall_data_connections()
    receive, tensor = receiver.irecv(into=marked(SPREAD)), numbered(1, SPREAD)
    sent = sender.isend(tensor, to)
    assert eventually(pair.data_flows)
    sent.cancel()
    assert not succeeded(sent)
    tensor[:] = 0
    following = sender.isend(numbered(2, SPREAD), to)
    released.set()
    assert number_of(receive.wait()) == 2
    following.wait()


@each_direction
def test_no_byte_lands_in_the_target_of_a_cancelled_receive(pair, inward):
    sender, receiver, to = pair.connect().ends(inward)
    released = pair.stall_data_connections()
    target = marked(SPREAD)
    receive, sent = receiver.irecv(into=target), sender.isend(numbered(1, SPREAD), to)
    assert eventually(pair.data_flows)
    receive.cancel()
    assert not succeeded(receive)
    target[:] = 0
    released.set()
    assert number_of(receiver.recv()) == 1
    sent.wait()
    assert not target.any()


def test_no_byte_of_a_write_lands_from_a_data_connection_after_release(pair):
    released = pair.stall_data_connections()
    target = marked(SPREAD)
    ticket = pair.acceptor.publish(target, writable=True)
    other = pair.acceptor.publish(marked(SPREAD), writable=True)
    write = pair.dialer.iwrite(pair.relay.reroute(ticket), numbered(1, SPREAD))
    assert eventually(pair.data_flows)
    pair.acceptor.release(ticket)
    target[:] = 0
    released.set()
    with pytest.raises(tx.TicketExpired):
        write.wait()
    pair.dialer.write(pair.relay.reroute(other), numbered(2, SPREAD))
    assert not target.any()


def test_close_delivers_a_message_that_is_on_a_data_connection(pair):
    pair.await_data_connection()
    receive = pair.acceptor.irecv()
    sent = pair.dialer.isend(numbered(1, SPREAD), pair.relay.address)
    pair.dialer.close()
    assert (number_of(receive.wait()), succeeded(sent)) == (1, True)


# ---- A data connection that is cut, or never opens ----


@each_direction
@pytest.mark.parametrize("after", [PART_OF_A_FRAME, 3 * MiB], ids=["first frame", "later frame"])
@pytest.mark.parametrize("cuts", [1, 1000], ids=["once", "every one"])
def test_a_cut_data_connection_gives_the_right_bytes(pair, inward, after, cuts):
    cut = []

    def forward(flow, chunk):
        if flow.carried < after or len(cut) >= cuts:
            flow.send(chunk)
        else:
            cut.append(flow)
            flow.cut()

    pair.connect().on_data_connection = forward
    pair.await_data_connection()
    for number in range(2):
        pair.transfer(number, inward)
    assert cut
    assert pair.dialer.stats()["failures"] == pair.acceptor.stats()["failures"] == 0


@pytest.mark.parametrize("call", ["fetch", "write"])
def test_a_fetch_and_a_write_survive_a_cut_data_connection(pair, call):
    def forward(flow, chunk):
        flow.send(chunk) if flow.carried < 3 * MiB else flow.cut()

    pair.on_data_connection = forward
    pair.await_data_connection()
    published, own = numbered(1, SPREAD), numbered(2, SPREAD)
    ticket = pair.relay.reroute(pair.acceptor.publish(published, writable=True))
    pair.dialer.fetch(ticket, into=own) if call == "fetch" else pair.dialer.write(ticket, own)
    assert number_of(own) == number_of(published) == (1 if call == "fetch" else 2)


@each_direction
def test_bytes_that_a_cut_loses_after_the_sender_has_written_them_are_sent_again(pair, inward):
    """The relay swallows every byte, and cuts only once none is left to send."""
    sender, receiver, to = pair.connect().ends(inward)
    swallowed = Counter()

    def forward(flow, chunk):
        if flow.carried < PART_OF_A_FRAME:
            flow.send(chunk)
        else:
            swallowed[flow] += len(chunk)

    pair.on_data_connection = forward
    pair.await_data_connection()
    receive, sent = receiver.irecv(), sender.isend(numbered(1, SPREAD), to)
    assert eventually(lambda: swallowed and sent.progress[0] == SPREAD)
    pair.relay.stop_listening()
    for flow in pair.relay.flows[2:]:
        flow.cut()
    assert number_of(receive.wait()) == 1
    sent.wait()


@each_direction
def test_a_cut_link_fails_its_transfer_and_the_next_link_has_data_connections(pair, inward):
    sender, receiver, to = pair.connect().ends(inward)
    released = pair.stall_data_connections()
    transfers = [receiver.irecv(), sender.isend(numbered(1, SPREAD), to)]
    assert eventually(pair.data_flows)
    pair.relay.flows[0].cut()
    for transfer in transfers:
        with pytest.raises(tx.PeerLost):
            transfer.wait()
    released.set()
    pair.connect().transfer(2, inward)


@each_direction
@pytest.mark.parametrize("later", ["refused", "reset", "never answered"])
def test_a_relay_that_serves_only_the_first_connection_carries_everything(pair, inward, later):
    pair.connect()
    if later == "refused":
        pair.relay.stop_listening()
    pair.on_data_connection = lambda flow, _: flow.cut() if later == "reset" else None
    for number in range(3):
        pair.transfer(number, inward)
    assert pair.relay.flows[not inward].carried > 3 * SPREAD


def test_a_connection_that_cannot_prove_the_key_does_not_join_the_link(pair):
    def damage_the_proof(flow, chunk):
        if flow.inward and flow.carried:  # the proof follows 9 bytes of the second message
            chunk = chunk[:9] + bytes([chunk[9] ^ 1]) + chunk[10:]
        flow.send(chunk)

    pair.on_data_connection = damage_the_proof
    pair.connect().transfer(1)
    assert eventually(lambda: pair.acceptor.stats()["refused_connections"] > 0)
    pair.transfer(2)
    assert not pair.data_flows()


def test_a_link_number_alone_does_not_let_another_dialer_join_a_link(make_pair, endpoints):
    """One dialer's data connection is made to name the link of another dialer."""
    first = make_pair()
    hellos = []

    def record(flow, chunk):
        if flow.inward and not flow.carried:
            hellos.append(chunk)
        flow.send(chunk)

    first.on_data_connection = record
    first.await_data_connection()
    first.transfer(1)
    with Relay(first.acceptor.address, record=False) as relay:
        second = Pair(*endpoints(1, backend="tcp"), first.acceptor, relay)
        second.on_data_connection = lambda flow, chunk: flow.send(
            hellos[0] if flow.inward and not flow.carried else chunk
        )
        second.transfer(2)
        assert eventually(lambda: first.acceptor.stats()["refused_connections"] > 0)
        assert not second.data_flows()
    first.transfer(3)


@pytest.mark.parametrize("limited", ["dialer", "acceptor"])
@pytest.mark.parametrize("spare", [0, 1])
def test_a_process_with_no_descriptor_for_a_data_connection_uses_the_link(spawn, limited, spare):
    a, b = (spawn().open("tcp", timeout=30) for _ in range(2))
    connect(a, b)
    with DESCRIPTORS.applied_to(a if limited == "dialer" else b, spare):
        for sender, receiver in (a, b), (b, a):
            receiver.start(lambda ep: number_of(ep.recv()))
            sender.run(lambda ep, to: ep.send(numbered(1, SPREAD), to), receiver.address)
            assert receiver.result() == 1


# ---- How many there are ----


@each_direction
def test_more_connections_open_where_each_flow_is_limited_and_no_thread_starts(pair, inward):
    def throttle(flow, chunk):
        if len(pair.data_flows()) < 3:
            time.sleep(len(chunk) / (10 * MiB))
        flow.send(chunk)

    pair.connect().on_data_connection = throttle
    pair.transfer(0, inward, size=MiB)
    threads = library_thread_count()
    assert eventually(lambda: pair.transfer(1, inward) or len(pair.data_flows()) >= 3)
    assert library_thread_count() <= threads
    assert pair.dialer.stats()["connections"] == 1


@pytest.mark.slow
def test_idle_data_connections_close_and_open_again_for_the_next_transfer(make_pair):
    pairs = {inward: make_pair().connect() for inward in (True, False)}
    sockets = socket_count()
    for inward, pair in pairs.items():
        pair.await_data_connection()
        pair.transfer(1, inward)
    assert eventually(lambda: socket_count() <= sockets)
    for inward, pair in pairs.items():
        used = len(pair.data_flows())
        pair.await_data_connection()
        pair.transfer(2, inward)
        assert len(pair.data_flows()) > used


@pytest.mark.slow
def test_a_peer_that_closes_an_idle_data_connection_first_is_not_taken_for_a_cut(spawn, endpoints):
    """The dialer is stopped, so it has had no chance to find the connection idle itself."""
    dialer, (acceptor,) = spawn().open("tcp", timeout=30), endpoints(1, backend="tcp")
    with Relay(acceptor.address, record=False) as relay:
        pair = Pair(dialer.ep, acceptor, relay).connect()
        sockets = socket_count()
        pair.await_data_connection()
        pair.transfer(1)
        dialer.pause()
        answers = relay.flows[1]  # the link's next frame to the dialer is DataClosed
        before = answers.carried
        assert eventually(lambda: answers.carried > before or socket_count() <= sockets)
        dialer.resume()
        assert eventually(lambda: socket_count() <= sockets)
        used = len(pair.data_flows())
        pair.await_data_connection()
        pair.transfer(2)
        assert len(pair.data_flows()) > used


def test_closing_an_endpoint_closes_the_data_connections_at_both_ends(spawn):
    a, b = (spawn().open("tcp", timeout=30) for _ in range(2))
    before = b.run(lambda _: socket_count())
    b.start(lambda ep: number_of(ep.recv()))
    a.run(lambda ep: ep.send(numbered(1, SPREAD), b.address))
    assert b.result() == 1
    a.close()
    assert eventually(lambda: b.run(lambda _: socket_count()) <= before)


# ---- Pulling a lane's next messages ahead ----

FRAME = struct.Struct("<HHIQQQ")  # as in csrc/protocol/wire.h: the type, the flags, the size...
ACK = 7
AHEAD = KiB  # so small that the bytes in flight in any round trip cover several


def hold_answers(pair):
    """Holds what the acceptor sends until the first Event is set, and then from its first Ack on
    until the second is set. The link must be between frames."""
    pulls_released, acks_released = threading.Event(), threading.Event()
    unsent = bytearray()

    def forward(flow, chunk):
        if flow.inward:
            flow.send(chunk)
            return
        pair.relay.hold_until(pulls_released.is_set)
        unsent.extend(chunk)
        while len(unsent) >= FRAME.size:
            kind, _, size, *_ = FRAME.unpack_from(unsent)
            if len(unsent) < FRAME.size + size:
                break
            if kind == ACK:
                pair.relay.hold_until(acks_released.is_set)
            flow.send(unsent[: FRAME.size + size])
            del unsent[: FRAME.size + size]

    pair.on_link = forward
    return pulls_released, acks_released


def start_lane(pair, count, **options):
    """Returns once every head has arrived, and before the sender has read any Pull."""
    pair.connect().transfer(0, inward=False, size=8)
    events = hold_answers(pair)
    first = pair.acceptor.irecv(**options)
    sends = [pair.dialer.isend(numbered(n, AHEAD), pair.relay.address) for n in range(count)]
    pair.dialer.send(None, pair.relay.address, tag="behind the heads")
    pair.acceptor.recv(tag="behind the heads")
    return first, sends, *events


@pytest.mark.parametrize("tag", [0, tx.ANY_TAG], ids=["one tag", "any tag"])
def test_later_messages_arrive_before_the_first_is_acknowledged(make_pair, tag):
    pair = make_pair(inline_bytes=8)
    first, sends, pulls, acks = start_lane(pair, 5, tag=tag)
    pulls.set()
    assert number_of(first.wait()) == 0
    assert [number_of(pair.acceptor.recv(into=marked(AHEAD))) for _ in range(4)] == [1, 2, 3, 4]
    assert not any(sent.done() for sent in sends)
    assert pair.acceptor.stats()["pulled_early_bytes"] == 0
    acks.set()
    assert all(map(succeeded, sends))


@pytest.mark.parametrize("cancelled", [[0], [2], [1, 4], [0, 1, 2, 3]], ids=str)
def test_messages_that_are_pulled_ahead_keep_their_order_when_sends_are_cancelled(
    make_pair, cancelled
):
    pair = make_pair(inline_bytes=8)
    first, sends, pulls, acks = start_lane(pair, 5, into=marked(AHEAD))
    for number in cancelled:
        sends[number].cancel()
        assert not succeeded(sends[number])
    pulls.set()
    acks.set()
    pair.dialer.send(numbered(5, AHEAD), pair.relay.address)
    expected = [number for number in range(6) if number not in cancelled]
    received = [first.wait(), *(pair.acceptor.recv() for _ in expected[1:])]
    assert [number_of(tensor) for tensor in received] == expected


def test_messages_that_are_pulled_ahead_keep_their_order_when_a_receive_is_cancelled(make_pair):
    pair = make_pair(inline_bytes=8)
    first, sends, pulls, acks = start_lane(pair, 5, into=marked(AHEAD))
    first.cancel()
    assert not succeeded(first)
    pulls.set()
    acks.set()
    assert [number_of(pair.acceptor.recv()) for _ in sends] == [0, 1, 2, 3, 4]


def test_pulling_ahead_stays_within_the_recv_budget(make_pair):
    pair = make_pair(inline_bytes=8, recv_budget=0)
    first, sends, pulls, acks = start_lane(pair, 3)
    pulls.set()
    acks.set()
    assert number_of(first.wait()) == 0
    sends[0].wait()
    for sent in sends[1:]:
        sent.cancel()
        assert not succeeded(sent)
