"""Writes to a publication."""

import asyncio
import ctypes
import os
from collections import OrderedDict

import numpy as np
import pytest

import tensorxfer as tx
from tests.api.test_indices import RUNS, Pages, Strided, assert_same, noise, pick, random_cases
from tests.conftest import on_links
from tests.support import stepping
from tests.support.messaging import await_stats, secret_of
from tests.support.relay import Relay
from tests.support.tensors import (
    LARGE,
    SMALL,
    KiB,
    is_marked,
    marked,
    number_of,
    numbered,
    small_and_large,
)


def publish_marked(owner, size):
    """Returns a handle on a marked tensor, and a ticket that allows writes to it."""
    target = owner.keep(lambda _: marked(size))
    return target, owner.ep.publish(target, writable=True)


def iwrite(writer, ticket, number, size):
    return writer.keep(lambda ep: ep.iwrite(ticket, numbered(number, size)))


def number_in(owner, target):
    return owner.run(lambda _: number_of(target))


@pytest.fixture
def pair(endpoints):
    return endpoints(2)


# Where the bytes go


def test_a_write_is_in_place_when_it_returns_and_both_sides_count_it(a, b, route):
    def start(ep):
        writing = ep.iwrite(ticket, [numbered(1), numbered(2, LARGE)])
        assert writing.wait() is None
        return writing.routes, writing.progress, writing.tag

    target = a.keep(lambda _: [marked(SMALL), marked(LARGE)])
    ticket = a.ep.publish(target, writable=True)
    routes = route.bytes_by_route(SMALL, LARGE)
    assert b.run(start) == (routes, (SMALL + LARGE, SMALL + LARGE), None)
    assert a.run(lambda _: list(map(number_of, target))) == [1, 2]
    assert b.run(lambda ep: list(map(number_of, ep.ifetch(ticket).wait()))) == [1, 2]

    quiet = {"messages_sent": 0, "messages_received": 0, "failures": 0, "pending_transfers": 0}
    await_stats(a, writes=0, writes_served=1, fetches_served=1, **quiet)
    await_stats(b, writes=1, writes_served=0, fetches=1, **quiet)
    for process, count, sizes in (
        (a, "writes_served", "bytes_received"),
        (b, "writes", "bytes_sent"),
    ):
        stats = process.ep.stats()
        assert {name: size for name, size in stats[sizes].items() if size} == routes
        assert sum(peer[count] for peer in stats["peers"].values()) == 1


@pytest.mark.parametrize("inline_bytes", [2**16, 0], ids=["inline", "offered"])
def test_a_write_with_select_assigns_as_numpy_does(endpoints, inline_bytes):
    owner, writer = endpoints(2, inline_bytes=inline_bytes)
    for rng, base, view, index in random_cases(200, repeats=False):
        layout = Strided(rng, pick(view(base), index).shape)
        value, expected = layout(noise(rng, layout.base_shape, base.dtype)), base.copy()
        view(expected)[index] = value
        ticket = owner.publish(view(base), writable=True)
        writer.write(ticket, value, select=index)
        owner.release(ticket)
        assert_same(base, expected, index)


def test_pages_of_any_length_are_written_and_no_others(a, b):
    def serve(ep):
        for run in RUNS[::2]:
            pages = Pages(run)
            pools = [pages.target.copy() for _ in range(3)]
            values = pools[0], tx.at(pools[1], pages.mine), tx.at(pools[2], pages.mine)
            ep.send([ep.publish(value, writable=True) for value in values], b.address)
            ep.recv()
            for pool in pools:
                assert_same(pool, pages.expected, run)

    def write_pages(ep):
        for pages in map(Pages, RUNS[::2]):
            pool, part, other_part = ep.recv()
            ep.write(pool, tx.at(pages.source, pages.theirs), select=pages.mine)
            ep.write(part, pages.picked)
            order = np.random.default_rng(0).permutation(pages.picked.shape[1])
            value = tx.at(tx.at(pages.source, pages.theirs), np.s_[:, order])
            ep.write(other_part, value, select=np.s_[:, order])
            ep.send(None, a.address)

    a.start(serve)
    b.run(write_pages)
    a.result()


def test_a_ticket_for_some_pages_reaches_no_others(pair):
    owner, writer = pair
    pool = np.zeros((10, 4), int)
    ticket = owner.publish(tx.at(pool, [7, 2, 3]), writable=True)
    for select in 3, [3], [-4], [7], [0, 1, 9]:
        with pytest.raises(tx.Mismatch, match="but axis 0 has 3"):
            writer.write(ticket, np.ones_like(pool)[select], select=select)
    with pytest.raises(tx.Mismatch):
        writer.write(ticket, np.ones_like(pool), select=np.s_[:10])
    assert not pool.any()
    writer.write(ticket, np.ones((2, 4), int), select=np.s_[1:10])
    assert np.flatnonzero(pool.any(axis=1)).tolist() == [2, 3]


def test_a_write_fills_the_tensors_of_any_container_and_leaves_plain_leaves_alone(pair):
    def value(number):
        tensors = [numbered(number + n) for n in range(3)]
        blob = bytes([number]) * 100 * KiB
        layers = (tensors[0], [tensors[1], number], np.zeros((0, 3)))
        return OrderedDict(layers=layers, bias=tensors[2], step=number, blob=blob)

    owner, writer = pair
    target = value(1)
    ticket = owner.publish(target, writable=True)
    writer.write(ticket, dict(reversed(value(4).items())))
    writer.write(ticket, {"layers": {0: numbered(9)}}, select={"layers": {0: ...}})
    for got in target, writer.fetch(ticket):
        first, (keys, length), _ = got["layers"]
        assert [number_of(one) for one in (first, keys, got["bias"])] == [9, 5, 6]
        assert (got["step"], length, set(got["blob"])) == (1, 1, {1})


@small_and_large
def test_tied_tensors_are_written_as_into_fills_them(pair, size):
    owner, writer = pair
    tied, apart, one = marked(size), [marked(size), marked(size)], numbered(1, size)
    writer.write(owner.publish(apart, writable=True), [one, one])
    assert list(map(number_of, apart)) == [1, 1]

    ticket = owner.publish([tied, tied], writable=True)
    with pytest.raises(tx.Mismatch):
        writer.write(ticket, [one, numbered(2, size)])
    assert is_marked(tied)
    writer.write(ticket, [one, one.copy()])
    assert number_of(tied) == 1


@small_and_large
def test_a_write_to_a_snapshot_leaves_the_original_alone(pair, size):
    owner, writer = pair
    original = marked(size)
    ticket = owner.publish(original, copy=True, writable=True)
    writer.write(ticket, numbered(1, size))
    assert number_of(writer.fetch(ticket)) == 1
    assert is_marked(original)


@small_and_large
def test_an_endpoint_writes_to_its_own_publication(endpoints, size):
    (ep,) = endpoints(1)
    ep.write(str(ep.publish(target := marked(size), writable=True)), numbered(1, size))
    assert number_of(target) == 1


def test_a_write_takes_none_of_the_owners_receive_budget(endpoints):
    (owner,), (writer,) = endpoints(1, recv_budget=2**20), endpoints(1)
    ticket = owner.publish(target := marked(60 * KiB), writable=True)
    for number in range(200):
        writer.write(ticket, numbered(number, 60 * KiB))
    assert number_of(target) == 199
    assert owner.stats()["queued_bytes"] == 0


def test_a_selection_and_a_head_of_several_frames_are_written(pair):
    owner, writer = pair
    rng = np.random.default_rng(0)
    ids, target = rng.permutation(300_000), np.zeros(300_000, np.int32)
    writer.write(owner.publish(target, writable=True), ids.astype(np.int32), select=ids)
    assert_same(target, np.arange(300_000, dtype=np.int32))

    rows = np.zeros((30_000, 2), int)
    ticket = owner.publish(list(rows), writable=True)
    with pytest.raises(tx.Unauthorized):
        writer.write(owner.publish(list(rows)), list(rows + 2))
    writer.write(ticket, list(rows + 1))
    assert (rows == 1).all()


# Refusals


@stepping.on_routes("shm", "shm-ring", "tcp", "nixl", "ucx-pushed")
def test_a_refused_write_writes_nothing_and_the_next_one_lands(a, b):
    def be_refused(ep, size):
        good = {"x": numbered(1, size), "y": numbered(2, size)}
        forged = ticket.replace(secret_of(ticket), secret_of(released))
        for error, text, one, value, select in [
            (tx.Unauthorized, "writable=True", read_only, good, None),
            (tx.Unauthorized, "did not issue", forged, good, None),
            (tx.TicketExpired, "released", released, good, None),
            (tx.Mismatch, r'\["y"\] is int64', ticket, good | {"y": good["y"][1:]}, None),
            (tx.Mismatch, "float64", ticket, good | {"y": good["y"].astype(float)}, None),
            (tx.Mismatch, "no such key", ticket, {"x": good["x"]}, None),
            (tx.Mismatch, "not in the value", ticket, good, {"x": ..., "z": ...}),
            (tx.Mismatch, "has the index", ticket, good, {"x": ..., "y": [0, size]}),
            (tx.Mismatch, "twice", ticket, good | {"y": good["y"][:2]}, {"x": ..., "y": [1, 1]}),
        ]:
            with pytest.raises(error, match=text):
                ep.write(one, value, select=select)
        assert all(map(is_marked, ep.fetch(ticket).values()))
        ep.write(ticket, good)

    for size in SMALL, LARGE:
        target = a.keep(lambda _, size=size: {"x": marked(size), "y": marked(size)})
        ticket, released = (str(a.ep.publish(target, writable=True)) for _ in range(2))
        read_only = a.ep.publish(target)
        a.ep.release(released)
        b.run(be_refused, size)
        assert a.run(lambda _, target: list(map(number_of, target.values())), target) == [1, 2]
    await_stats(a, writes_served=2, pending_transfers=0)
    await_stats(b, writes=2, failures=18, pending_transfers=0)


def test_values_that_peers_could_not_write_are_refused(pair):
    owner, _ = pair
    frozen = np.arange(5)
    frozen.flags.writeable = False
    for value, text in [
        (frozen, "read-only"),
        (np.lib.stride_tricks.as_strided(np.arange(1), (5,), (0,)), "expanded"),
        (tx.at(np.arange(5), [1, 4, 1]), "twice"),
        (np.array(["a", None]), "only to dense tensors"),
    ]:
        with pytest.raises(ValueError, match=rf'value\["x"\] .*{text}'):
            owner.publish({"x": value}, writable=True)
    assert owner.stats()["publications"] == 0


def test_torch_tensors_are_written_as_an_in_place_operation_would_write_them(endpoints):
    import torch

    (ep,) = endpoints(1)
    weight = torch.nn.Parameter(torch.ones(4, 3))
    unwritten = torch.ones(3)
    ticket = ep.publish({"w": tx.at(weight, [3, 0, 1]), "other": unwritten}, writable=True)
    loss = (weight * weight).sum()
    ep.fetch(ticket)
    with pytest.raises(tx.Mismatch):
        ep.write(ticket, {"w": torch.zeros(2)}, select={"w": ...})
    loss.backward(retain_graph=True)
    ep.write(ticket, {"w": np.zeros((3, 3), np.float32)}, select={"w": ...})
    assert weight.sum(1).tolist() == [0, 0, 3, 0]
    assert unwritten._version == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    with torch.inference_mode():
        cache = torch.zeros(3)
    ep.write(ep.publish(cache, writable=True), torch.ones(3))
    assert cache.tolist() == [1, 1, 1]

    for count in 4, 40_000:
        z = torch.arange(float(count)) * (1 + 2j)
        for target, value in (z * 0, z.conj()), ((z * 0).conj(), z), ((z * 0).conj(), z.conj()):
            ep.write(ep.publish(target, writable=True), value)
            assert torch.equal(target, value)

    for value in torch.eye(3).to_sparse(), torch.ones(1).expand(3):
        with pytest.raises(ValueError, match=r"dense tensors|expanded"):
            ep.publish(value, writable=True)

    for size in SMALL, LARGE:
        moved = torch.from_numpy(marked(size)).clone()
        ticket = ep.publish(moved, writable=True)
        moved.untyped_storage().resize_(4 * size)
        ep.write(ticket, numbered(1, size))
        assert number_of(moved.numpy().copy()) == 1
        freed = moved.clone()
        ticket = ep.publish(freed, writable=True)
        freed.untyped_storage().resize_(0)
        with pytest.raises(tx.TransferError, match="lost its memory"):
            ep.write(ticket, numbered(1, size))


# Order, and many at once


@stepping.on_routes("shm", "shm-ring", "tcp", "nixl", "ucx-pushed")
def test_the_writes_with_one_ticket_land_in_order(a, b):
    """Each write covers one row fewer than the last, so the rows show any that was overtaken.

    There are more than a link lets start at once, and inline ones follow offered ones.
    """
    count, wide = 150, 80 * KiB // 8

    def write_all(ep):
        writes = []
        for number in range(count):
            value = {"rows": np.full(count - number, number)}
            select = {"rows": np.s_[number:]}
            if number % 3 == 0:
                value["wide"], select["wide"] = np.full(wide, number), ...
            writes.append(ep.iwrite(ticket, value, select=select))
        for writing in reversed(writes):
            writing.wait()

    target = a.keep(lambda _: {"rows": marked(8 * count), "wide": marked(8 * wide)})
    ticket = a.ep.publish(target, writable=True)
    b.run(write_all)
    assert a.run(lambda _: target["rows"].tolist()) == list(range(count))
    assert a.run(lambda _: set(target["wide"].tolist())) == {count - 3}


def test_many_writers_and_tickets_share_a_pool(endpoints):
    owner, *writers = endpoints(4)
    pool = np.zeros((300, 70 * KiB), np.uint8)
    whole = owner.publish(pool, writable=True)
    writes = []
    for number, page in enumerate(pool):
        writer, value = writers[number % 3], np.full_like(page, number % 251)
        if number % 2:
            writes.append(writer.iwrite(whole, value, select=number))
        else:
            writes.append(writer.iwrite(owner.publish(page, writable=True), value))
    for writing in writes:
        writing.wait()
    assert (pool == np.arange(300)[:, None] % 251).all()


@on_links
@small_and_large
def test_close_delivers_writes_and_fails_fetches(a, b, peer, size):
    def start_and_close(ep):
        fetching = ep.ifetch(elsewhere)
        writes = [ep.iwrite(ticket, numbered(n), select=np.s_[: SMALL // 8]) for n in range(69)]
        writes.append(ep.iwrite(ticket, numbered(69, size)))
        ep.close()
        assert [writing.wait(0) for writing in writes] == [None] * 70
        with pytest.raises(tx.Closed):
            fetching.wait(0)
        with pytest.raises(tx.Closed):
            ep.write(ticket, numbered(1, size))

    target, ticket = publish_marked(a, size)
    silent = peer()
    elsewhere = silent.ep.publish(None)
    silent.pause()
    b.run(start_and_close)
    assert number_in(a, target) == 69


@on_links
def test_close_delivers_a_write_while_a_fetch_from_its_owner_is_under_way(a, b):
    def start_and_close(ep):
        ep.describe(ticket)
        transfers = ep.ifetch(ticket), ep.iwrite(ticket, numbered(1, LARGE)), ep.ifetch(ticket)
        ep.close()
        assert all(transfer.done() for transfer in transfers)
        transfers[1].wait()

    target, ticket = publish_marked(a, LARGE)
    b.run(start_and_close)
    assert number_in(a, target) == 1


# The handle


@on_links
@small_and_large
def test_a_write_that_waits_for_its_owner_is_pending(a, b, size):
    target, ticket = publish_marked(a, size)
    b.ep.describe(ticket)
    a.pause()
    writing = iwrite(b, ticket, 1, size)
    (entry,) = b.ep.pending()
    assert (entry["kind"], entry["tag"]) == ("write", None)
    assert secret_of(ticket) not in str(entry)
    with pytest.raises(tx.TransferTimeout, match="write"):
        writing.wait(0.01)
    assert b.run(lambda _: writing.progress[1]) == size
    assert not writing.done()
    a.resume()
    writing.wait()
    assert number_in(a, target) == 1
    assert b.ep.pending() == a.ep.pending() == []


@small_and_large
def test_a_write_can_be_awaited_and_waited_for_among_others(pair, size):
    async def write_twice():
        await writer.iwrite(ticket, numbered(1, size))
        assert number_of(target) == 1
        with pytest.raises(tx.Mismatch):
            await writer.iwrite(ticket, None)

    owner, writer = pair
    ticket = owner.publish(target := marked(size), writable=True)
    asyncio.run(write_twice())
    writing = writer.iwrite(ticket, numbered(2, size))
    assert tx.wait_any([writer.irecv(), writing]) is writing
    assert number_of(target) == 2


@small_and_large
def test_a_write_whose_handle_is_dropped_still_lands(pair, size):
    owner, writer = pair
    targets = [marked(size), marked(SMALL)]
    ticket = owner.publish(targets, writable=True)
    writer.iwrite(ticket, {0: numbered(1, size)}, select={0: ...})
    writer.write(ticket, {1: numbered(2)}, select={1: ...})
    assert list(map(number_of, targets)) == [1, 2]


@on_links
def test_an_owner_that_holds_the_gil_still_takes_writes(a, b, tmp_path):
    def hold_the_gil(_):
        with open(fifo, "rb") as pipe:
            ctypes.PyDLL(None).read(pipe.fileno(), ctypes.create_string_buffer(1), 1)

    os.mkfifo(fifo := tmp_path / "fifo")
    target = a.keep(lambda _: [marked(SMALL), marked(LARGE)])
    ticket = a.ep.publish(target, writable=True)
    a.start(hold_the_gil)
    with open(fifo, "wb"):
        b.run(lambda ep: ep.write(ticket, [numbered(1), numbered(2, LARGE)]))
    a.result()
    assert a.run(lambda _: list(map(number_of, target))) == [1, 2]


@small_and_large
def test_neither_side_of_a_write_learns_the_others_secret(endpoints, size):
    owner, writer = endpoints(2, backend="tcp")
    ticket = owner.publish(marked(size), writable=True)
    with Relay(owner.address) as relay:
        writing = writer.iwrite(relay.reroute(ticket), numbered(1, size))
        writing.wait()
    for secret in map(secret_of, (owner.address, writer.address, ticket)):
        assert secret.encode() not in relay.seen
        assert bytes.fromhex(secret) not in relay.seen
    assert secret_of(owner.address) not in f"{ticket} {writing.peer} {writer.stats()}"
    assert secret_of(writer.address) not in f"{owner.stats()} {owner.pending()}"
    with pytest.raises((tx.Unauthorized, ValueError)):
        writer.send("hello", writing.peer)
