"""The promises hold, and failures are explained, whatever a backend does."""

import asyncio
import contextlib
import gc
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import tensorxfer as tx
from tests.support import remote
from tests.support.backends import SITE, puppet
from tests.support.relay import Relay
from tests.support.traffic import (
    LARGE,
    MARK,
    SMALL,
    MiB,
    await_stats,
    connect,
    eventually,
    is_marked,
    isend,
    marked,
    number_of,
    numbered,
    recv,
    send,
)


class Strings:
    """Calls the methods of `puppet.strings` in a process."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, name):
        return lambda *args: self._process.run(lambda _: getattr(puppet.strings, name)(*args))


@pytest.fixture
def host(spawn):
    """Gives a process that has the tests' backends, and no endpoint yet."""

    def install(_):
        sys.path.append(SITE)
        puppet.strings = puppet.Strings()

    def uninstall(ep):
        sys.path.remove(SITE)
        puppet.strings.let_go()
        if ep:
            close_now(ep)
        assert eventually(lambda: not puppet.strings.registered)
        assert puppet.strings.breaches == []

    def host():
        hosts.append(process := spawn())
        process.run(install)
        process.strings = Strings(process)
        return process

    hosts = []
    yield host
    for process in reversed(hosts):  # the reader first, while there is memory to read
        if process.reusable:
            process.run(uninstall)


@pytest.fixture
def a(host):
    return host().open("puppet", timeout=30)


@pytest.fixture
def b(host, a):
    """Has read from `a` already. Its budget is too small to read a large message unasked."""
    b = host().open("puppet", timeout=30, recv_budget=MiB)
    assert carry(a, b) == {"puppet": LARGE}
    return b


def close_now(ep):
    with contextlib.suppress(tx.TransferTimeout):
        ep.close(timeout=0)


def carry(sender, receiver):
    """Gives the routes of one large message, on which both sides agree."""
    receive = receiver.keep(lambda ep: ep.irecv())
    sending = isend(sender, receiver, 7, LARGE)
    assert number_in(receiver, receive) == 7
    sending.wait()
    routes = receiver.run(lambda _: receive.routes)
    assert sender.run(lambda _: sending.routes) == routes
    return routes


def number_in(process, transfer):
    return process.run(lambda _: number_of(transfer.wait()))


def flush(sender, receiver):
    """Afterwards the receiver has seen every frame so far, and has acted on them."""
    connect(sender, receiver)
    receiver.ep.explain(sender.address)


def publish(owner, reader, number):
    """Gives the tensor and its ticket. A ticket's link has a trial read, which is over by then."""
    source = owner.keep(lambda _: numbered(number, LARGE))
    ticket = owner.ep.publish(source)
    assert reader.run(lambda ep: number_of(ep.fetch(ticket))) == number
    return source, ticket


# ---- Reads that cannot be cancelled, and land late ----


@pytest.mark.parametrize("call", ["recv", "fetch"])
def test_a_timeout_gives_the_live_transfer(a, b, call):
    ticket = publish(a, b, 1)[1]
    b.strings.hold()
    isend(a, b, 1, LARGE)
    flush(a, b)

    def time_out(ep):
        into, args = marked(LARGE), [ticket] if call == "fetch" else []
        while True:  # on a busy machine, the time may be up before the read has started
            with pytest.raises(tx.TransferTimeout) as caught:
                getattr(ep, call)(*args, into=into, timeout=0.1)
            transfer = caught.value.transfer
            assert eventually(lambda t=transfer: puppet.strings.in_flight or not t or t.done())
            if puppet.strings.in_flight:
                break
        puppet.strings.await_read()
        assert not transfer.done()
        assert is_marked(into)

        puppet.strings.land()
        with pytest.raises(tx.TransferTimeout):
            transfer.wait()
        assert transfer.done()
        puppet.strings.let_go()

    b.run(time_out)
    assert recv(b) == 1


@pytest.mark.parametrize("step", [1, 2], ids=["in place", "staged"])
def test_a_cancelled_receive_is_done_after_its_last_write_and_loses_no_message(a, b, step):
    b.strings.hold()
    into = b.keep(lambda _: marked(step * LARGE)[::step])
    receive = b.keep(lambda ep: ep.irecv(into=into))
    sending = isend(a, b, 1, LARGE)
    b.strings.await_read()
    receive.cancel()
    b.strings.await_read()
    assert not receive.done()

    b.strings.land()
    with pytest.raises(tx.Cancelled):
        receive.wait()
    into.fill(MARK)
    assert not sending.done()
    b.strings.let_go()
    assert recv(b) == 1
    sending.wait()
    assert b.run(lambda _: is_marked(into))


def test_a_receive_outlasts_the_read_of_a_withdrawn_message(a, b):
    b.strings.hold()
    receive = b.keep(lambda ep: ep.irecv(into=marked(LARGE)))
    source = a.keep(lambda _: numbered(1, LARGE))
    sending = a.keep(lambda ep: ep.isend(source, b.address))
    b.strings.await_read()
    sending.cancel()
    with pytest.raises(tx.Cancelled):
        sending.wait()
    source.fill(MARK)

    # Were this read before the other has landed, that one would write over it.
    reads = b.strings.count("read")
    isend(a, b, 2, LARGE)
    flush(a, b)
    b.strings.await_read()
    assert b.strings.count("read") == reads
    assert is_marked(np.frombuffer(b.strings.land(), np.int64))
    b.strings.await_read()
    assert not receive.done()
    b.strings.land()
    assert number_in(b, receive) == 2


def test_a_target_is_not_filled_while_a_cancelled_receive_may_still_write_to_it(a, b):
    async def give_up(receive):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(receive, 0)

    target = b.keep(lambda _: marked(LARGE))
    first = b.keep(lambda ep: ep.irecv(into=target))
    b.strings.hold()
    isend(a, b, 1, LARGE)
    b.strings.await_read()
    b.run(lambda _: asyncio.run(give_up(first)))
    second = b.keep(lambda ep: ep.irecv(into=target[:10], tag="small"))
    a.ep.send(numbered(2), b.address, tag="small")
    flush(a, b)
    assert not second.done()
    b.strings.land()
    assert number_in(b, second) == 2


@pytest.mark.parametrize("ending", ["release", "close"])
def test_a_publication_that_ends_under_a_read_is_not_received(a, b, ending):
    source, ticket = publish(a, b, 1)
    b.strings.hold()
    fetch = b.keep(lambda ep: ep.ifetch(ticket))
    b.strings.await_read()
    a.ep.release(ticket) if ending == "release" else a.run(close_now)
    source.fill(MARK)
    b.strings.await_read()
    assert not fetch.done()
    assert is_marked(np.frombuffer(b.strings.land(), np.int64))
    with pytest.raises(tx.TicketExpired if ending == "release" else tx.PeerLost):
        fetch.wait()


def test_a_send_whose_endpoint_closes_under_a_read_is_not_received(a, b):
    b.strings.hold()
    receive = b.keep(lambda ep: ep.irecv(a.address))
    source = a.keep(lambda _: numbered(1, LARGE))
    sending = a.keep(lambda ep: ep.isend(source, b.address))
    b.strings.await_read()
    with pytest.raises(tx.TransferTimeout):
        a.ep.close(timeout=0)
    assert sending.done()
    source.fill(MARK)
    b.strings.await_read()
    assert not receive.done()
    assert is_marked(np.frombuffer(b.strings.land(), np.int64))
    with pytest.raises(tx.PeerLost):
        receive.wait()


@pytest.mark.parametrize("ending", ["cancel", "release"])
def test_lent_memory_outlives_every_reference_to_it(a, b, ending):
    def offer(ep):
        tensor = numbered(1, LARGE)
        remote.kept.tensor, remote.kept.address = weakref.ref(tensor), tensor.ctypes.data
        if ending == "release":
            return ep.publish(tensor)
        remote.kept.sending = ep.isend(tensor, b.address)
        return None

    def withdraw(ep):
        if ending == "release":
            ep.release(ticket)
        else:
            remote.kept.sending.cancel()
            assert eventually(remote.kept.sending.done)
            del remote.kept.sending
        gc.collect()

    def is_held(_):
        return remote.kept.tensor() is not None, remote.kept.address in puppet.strings.registered

    publish(a, b, 0)
    b.strings.hold()
    ticket = a.run(offer)
    b.keep(lambda ep: ep.ifetch(ticket) if ticket else ep.irecv())
    b.strings.await_read()
    a.run(withdraw)
    flush(b, a)
    assert a.run(is_held) == (True, True)
    assert number_of(np.frombuffer(b.strings.land(), np.int64)) == 1
    assert eventually(lambda: a.run(is_held) == (False, False))


def test_a_target_outlives_every_reference_to_it(a, b):
    def abandon(ep):
        into = marked(LARGE)
        target, receive = weakref.ref(into), ep.irecv(into=into)
        puppet.strings.await_read()
        receive.cancel()
        del into, receive
        gc.collect()
        puppet.strings.await_read()
        assert target() is not None
        puppet.strings.land()
        assert eventually(lambda: target() is None)

    b.strings.hold()
    isend(a, b, 1, LARGE)
    b.run(abandon)


def test_order_is_kept_through_cancels_on_both_sides(a, b):
    b.strings.hold()
    receives = [b.keep(lambda ep: ep.irecv(into=marked(LARGE)))]
    receives += [b.keep(lambda ep: ep.irecv()) for _ in range(4)]
    sizes = [LARGE, SMALL, LARGE, LARGE, SMALL, LARGE]
    sends = [isend(a, b, number, size) for number, size in enumerate(sizes)]
    flush(a, b)
    b.strings.await_read()
    assert not any(receive.done() for receive in receives)  # a small one may not overtake

    receives[0].cancel()
    sends[3].cancel()  # which waits its turn
    b.strings.land()  # for the cancelled receive
    b.strings.land()  # the same message, for the next
    assert [number_in(b, receive) for receive in receives[1:3]] == [0, 1]
    b.strings.await_read()
    sends[2].cancel()  # which is being read
    assert eventually(sends[2].done)
    b.strings.let_go()
    assert [number_in(b, receive) for receive in receives[3:]] == [4, 5]


def test_a_late_read_holds_up_no_other_tag(a, b):
    b.strings.hold()
    late = b.keep(lambda ep: ep.irecv(tag="late"))
    isend(a, b, 1, LARGE, tag="late")
    b.strings.await_read()
    b.strings.hold(False)
    assert carry(a, b) == {"puppet": LARGE}
    assert not late.done()
    b.strings.land()
    assert number_in(b, late) == 1


def test_closing_under_a_read_keeps_the_target_and_the_backend_until_it_lands(a, b):
    def close_under_a_read(ep):
        into = marked(LARGE)
        target, receive = weakref.ref(into), ep.irecv(into=into)
        del into
        puppet.strings.await_read()
        closing = threading.Thread(target=close_now, args=[ep])
        closing.start()
        assert eventually(lambda: puppet.strings.count("disconnect"))
        puppet.strings.await_read()
        assert not receive.done()
        assert target() is not None
        assert puppet.strings.count("close") == 0

        puppet.strings.land()
        with pytest.raises(tx.Closed):
            receive.wait()
        assert eventually(lambda: puppet.strings.count("close") == 1)
        closing.join()

    b.strings.hold()
    sending = isend(a, b, 1, LARGE)
    b.run(close_under_a_read)
    with pytest.raises(tx.PeerLost):
        sending.wait()


def test_a_late_read_does_not_keep_close_past_its_deadline(a, b):
    def closes_within_four_seconds(ep):
        """They are counted in short waits, so that a stall of this process does not use them up."""
        with ThreadPoolExecutor() as threads:
            closing = threads.submit(close_now, ep)
            assert eventually(lambda: puppet.strings.count("disconnect"))
            if any(wait([closing], 0.05).done for _ in range(80)):
                return closing.result() is None
            puppet.strings.let_go()
            return False

    b.strings.hold()
    receive = b.keep(lambda ep: ep.irecv())
    isend(a, b, 1, LARGE)
    b.strings.await_read()
    assert b.run(closes_within_four_seconds)  # with time left, it would wait five for the read
    assert not receive.done()


def test_closing_ends_no_blocked_receive_under_its_read(a, b):
    def close_under_a_receive(ep):
        with ThreadPoolExecutor(2) as threads:
            receive = threads.submit(ep.recv, into=marked(LARGE))
            puppet.strings.await_read()
            threads.submit(close_now, ep)
            assert eventually(lambda: puppet.strings.count("disconnect"))
            puppet.strings.await_read()
            error = receive.exception() if receive.done() else None
            assert not receive.done() or (error.transfer and not error.transfer.done())
            puppet.strings.land()
        assert isinstance(receive.exception(), tx.Closed)

    b.strings.hold()
    isend(a, b, 1, LARGE)
    b.run(close_under_a_receive)


# ---- Backends that fail ----

unfit = pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (("fail", "start"), "the string of start snapped"),
        (("fail", "register"), "it cannot register its staging arena: the string of register"),
        (("fail", "connect"), "it cannot connect to the peer: the string of connect"),
        (("fail", "attach"), "its first read failed: the string of attach"),
        (("fail", "read"), "its first read failed: the string of read"),
        (("fail", "poll"), "its first read failed: the string of poll"),
        (("corrupt",), "its first read failed: wrong bytes arrived"),
    ],
    ids=["start", "arena", "connect", "attach", "read", "poll", "wrong bytes"],
)


def fails_on_both_sides(sender, receiver, match, make=lambda: numbered(1, LARGE)):
    receive = receiver.keep(lambda ep: ep.irecv())
    with pytest.raises(tx.BackendUnavailable, match=match):
        sender.run(lambda ep: ep.send(make(), receiver.address))
    with pytest.raises(tx.BackendUnavailable, match=match):
        receive.wait()


@unfit
@pytest.mark.parametrize("fallback", ["plain", "tcp"])
def test_an_unfit_backend_is_skipped_with_its_reason(host, fault, reason, fallback):
    a, b = host(), host()
    getattr(b.strings, fault[0])(*fault[1:])
    a.open(["puppet", fallback]), b.open(["puppet", fallback])
    assert carry(a, b) == {fallback: LARGE}
    account = b.ep.explain(a.address)
    assert f"host memory: {fallback}" in account
    assert f"not puppet: {reason}" in account


@unfit
def test_an_unfit_backend_with_no_fallback_raises(host, fault, reason):
    a, b = host().open("puppet"), host()
    getattr(b.strings, fault[0])(*fault[1:])
    if fault[-1] in ("start", "register"):
        with pytest.raises(tx.BackendUnavailable, match=f"puppet: {reason}"):
            b.open("puppet")
    else:
        fails_on_both_sides(a, b.open("puppet"), f"puppet: {reason}")
        assert f"no route\n  not puppet: {reason}" in b.ep.explain(a.address)


def stop_the_owner_during_the_trial(host):
    owner, reader = host().open("puppet"), host().open("puppet")
    reader.strings.hold()
    receive = reader.keep(lambda ep: ep.irecv())
    isend(owner, reader, 1, LARGE)
    reader.strings.await_read()
    owner.pause()
    return owner, reader, receive


def test_a_backend_is_not_blamed_for_the_death_of_the_owner(host):
    """A dying process loses its memory before its sockets, so a read may fail first."""
    owner, reader, receive = stop_the_owner_during_the_trial(host)
    reader.strings.fail("poll")
    reader.strings.let_go()
    assert eventually(lambda: reader.strings.count("disconnect"))
    owner.kill()
    with pytest.raises(tx.PeerLost):
        receive.wait()


def test_a_backend_is_not_blamed_for_an_owner_that_is_stopped_during_its_trial(host):
    owner, reader, receive = stop_the_owner_during_the_trial(host)
    with pytest.raises(tx.TransferTimeout):
        receive.wait(16)  # a trial has 15 s
    reader.strings.let_go()
    owner.resume()
    assert number_in(reader, receive) == 1
    assert reader.strings.count("connect") == 1


def test_a_backend_that_fails_at_the_owner_is_skipped(host):
    a, b = host(), host()
    a.strings.fail("start")
    a.open(["puppet", "shm"]), b.open(["puppet", "shm"])
    assert carry(a, b) == {"shm": LARGE}
    assert "not puppet: at the peer, the string of start snapped" in b.ep.explain(a.address)


@pytest.mark.parametrize("method", ["attach", "read", "poll"])
def test_a_read_that_fails_once_is_tried_again_on_a_new_connection(a, b, method):
    b.strings.fail(method, 1)
    assert carry(a, b) == {"puppet": LARGE}
    assert b.strings.count("connect") == 2


def test_a_read_that_fails_does_not_spoil_one_that_is_in_flight(a, b):
    b.strings.hold()
    late = b.keep(lambda ep: ep.irecv(tag="late"))
    a.keep(lambda ep: ep.isend(numbered(1, 20 * MiB).repeat(2)[::2], b.address, tag="late"))
    b.strings.await_read()  # the first of several, since the owner stages it
    b.strings.hold(False)
    b.strings.fail("read", 1)
    assert carry(a, b) == {"puppet": LARGE}
    b.strings.land()
    assert number_in(b, late) == 1


def test_a_read_that_keeps_failing_is_explained_on_both_sides(a, b):
    b.strings.fail_above(MiB)
    fails_on_both_sides(
        a,
        b,
        r"""puppet: reading value\["layers"\]\[1\] failed: the read is too heavy""",
        lambda: {"step": numbered(0), "layers": [None, numbered(1, LARGE)]},
    )
    b.strings.fail_above(None)
    assert carry(a, b) == {"puppet": LARGE}


def test_a_backend_that_breaks_for_good_is_explained_on_both_sides(a, b):
    b.strings.fail("poll")
    fails_on_both_sides(
        a,
        b,
        r"""puppet: reading value\["weight"\] failed: the string of poll snapped""",
        lambda: {"weight": numbered(1, LARGE)},
    )


@pytest.mark.parametrize("fallback", ["plain", "shm"])
def test_a_read_that_keeps_failing_goes_by_the_fallback(host, fallback):
    a, b = host().open(["puppet", fallback]), host().open(["puppet", fallback])
    assert carry(a, b) == {"puppet": LARGE}
    b.strings.fail_above(MiB)
    assert carry(a, b) == {fallback: LARGE}
    assert "not puppet: reading value failed: the read is too heavy" in b.ep.explain(a.address)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("no-module", "No module named 'tests.support.backends.absent'"),
        ("no-class", "has no attribute 'Absent'"),
        ("no-backend", "its entry point, builtins:str, is no tensorxfer.Backend"),
        ("unfinished", "abstract"),
    ],
)
def test_a_broken_entry_point_is_explained(host, name, reason):
    a, b = host(), host()
    with pytest.raises(tx.BackendUnavailable, match=f"{name}: .*{reason}"):
        a.open(name)
    a.open([name, "shm"]), b.open([name, "shm"])
    assert carry(a, b) == {"shm": LARGE}
    assert re.search(f"not {name}: .*{reason}", b.ep.explain(a.address))


# ---- Registrations and keys ----


@pytest.mark.parametrize("refuser", ["owner", "reader"])
def test_memory_that_cannot_be_registered_is_staged_and_counted(a, b, refuser):
    process, size = a if refuser == "owner" else b, 20 * MiB  # the arena cannot grow either
    process.strings.fail("register")
    before = process.ep.stats()["staged_bytes"]["refused"]
    receive = b.keep(lambda ep: ep.irecv(into=marked(size)))
    send(a, b, 1, size)
    assert number_in(b, receive) == 1
    assert b.run(lambda _: receive.routes) == {"puppet": size}
    stats = process.ep.stats()
    assert stats["staged_bytes"]["refused"] - before == size
    assert stats["last_refusal"] == "the string of register snapped"


def test_a_key_is_attached_once_and_dropped_after_its_memory(a, b):
    def attached(_):
        return {int(each.key.split()[0]) for each in puppet.strings.attached}

    def send_again(name):
        receive = b.keep(lambda ep: ep.irecv())
        a.run(lambda ep: ep.send(getattr(remote.kept, name), b.address))
        b.run(lambda _: number_of(receive.wait()))

    a.run(lambda _: vars(remote.kept).update(first=numbered(1, LARGE), second=numbered(2, LARGE)))
    address = a.run(lambda _: remote.kept.first.ctypes.data)
    send_again("first")
    counts = a.strings.count("register"), b.strings.count("attach")
    for _ in range(3):
        send_again("first")
    assert (a.strings.count("register"), b.strings.count("attach")) == counts
    assert address in b.run(attached)

    a.run(lambda _: delattr(remote.kept, "first"))
    assert a.run(lambda _: eventually(lambda: address not in puppet.strings.registered))
    send_again("second")  # the news travels with the next lease
    assert address not in b.run(attached)


def test_a_key_crosses_once(host):
    a, b = host().open("puppet,tcp"), host().open("puppet,tcp")
    source = a.keep(lambda _: numbered(1, LARGE))
    with Relay(b.address) as relay:
        for _ in range(3):
            sending = a.keep(lambda ep, to=relay.address: ep.isend(source, to))
            assert recv(b) == 1
            sending.wait()
        assert relay.seen.count(a.run(lambda _: b"%d " % source.ctypes.data)) == 1


# ---- Peers whose settings differ ----


@pytest.mark.parametrize(
    ("ours", "theirs", "route"),
    [
        ("auto", "auto", "shm"),
        ("auto", "ucx", "ucx"),
        ("auto", "nixl", "nixl"),
        ("auto", "puppet,shm", "shm"),
        ("puppet,tcp", "tcp", "tcp"),
        ("plain,puppet", "puppet", "puppet"),
        ("puppet,shm", "shm,puppet", "puppet"),
    ],
)
def test_peers_take_a_route_that_both_allow(host, ours, theirs, route):
    a, b = host().open(ours), host().open(theirs)
    assert carry(a, b) == carry(b, a) == {route: LARGE}
    assert f"host memory: {route}" in a.ep.explain(b.address)
    assert f"host memory: {route}" in b.ep.explain(a.address)


@pytest.mark.parametrize("other", ["tcp", "auto", "plain"])
def test_a_named_backend_is_never_replaced_in_silence(host, other):
    a, b = host().open("puppet"), host().open(other)
    fails_on_both_sides(a, b, "puppet: this endpoint's backend setting rules it out")
    fails_on_both_sides(b, a, "puppet: the peer's backend setting rules it out")
    assert "host memory: no route" in a.ep.explain(b.address)
    send(a, b, 2)
    assert recv(b) == 2  # an inline tensor needs no backend


@pytest.mark.parametrize(
    ("owner", "holder", "route"),
    [("auto", "auto", "shm"), ("auto", "ucx,shm", "shm"), ("ucx", "auto", "ucx")],
)
def test_a_ticket_is_served_by_a_backend_only_if_its_owner_names_it(host, owner, holder, route):
    a, b = host().open(owner), host().open(holder)
    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE)))
    fetch = b.keep(lambda ep: ep.ifetch(ticket))
    assert number_in(b, fetch) == 1
    assert b.run(lambda _: fetch.routes) == {route: LARGE}


def test_a_ticket_cannot_make_its_owner_start_a_backend(host):
    a, b = host().open("auto"), host().open("ucx")
    ticket = a.run(lambda ep: ep.publish(numbered(1, LARGE)))
    with pytest.raises(tx.BackendUnavailable, match=r"ucx: at the peer, .*only over RDMA; name it"):
        b.ep.fetch(ticket)
    await_stats(a, arena_bytes=0)


def test_the_views_of_a_refused_storage_try_it_once(a, b):
    a.strings.fail("register")
    before = a.strings.count("register")
    sent = a.keep(lambda ep: ep.isend(np.split(numbered(1, LARGE), 16), b.address))
    assert b.run(lambda ep: number_of(np.concatenate(ep.recv()))) == 1
    sent.wait()
    assert a.strings.count("register") == before + 1


def test_a_reader_that_holds_the_only_bounce_buffer_loses_it_and_reads_again(host, a, b):
    other = host().open("puppet")
    publish(a, b, 0), publish(a, other, 0)
    first, second = a.run(lambda ep: [ep.publish(numbered(n, MiB).repeat(2)[::2]) for n in (1, 2)])
    a.strings.fail("register")  # so the pool cannot grow
    b.strings.hold()
    fetch = b.keep(lambda ep: ep.ifetch(first))
    b.strings.await_read()
    assert other.run(lambda ep: number_of(ep.fetch(second))) == 2
    assert number_of(np.frombuffer(b.strings.land(), np.int64)) == 2
    b.strings.let_go()
    assert number_in(b, fetch) == 1


@pytest.mark.parametrize("written", [0, 1], ids=["as read", "with its first page written"])
def test_a_private_file_mapping_is_staged(a, b, tmp_path, written):
    """Registering it would copy all of it into RAM."""

    def send(ep):
        weights = np.memmap(tmp_path / "weights", np.int64, "c")
        weights[:written] += 0
        return ep.isend(weights, b.address)

    numbered(1, LARGE).tofile(tmp_path / "weights")
    before = a.strings.count("register")
    a.keep(send)
    assert recv(b) == 1
    assert a.ep.stats()["staged_bytes"]["file_mapping"] == LARGE
    assert a.strings.count("register") == before
