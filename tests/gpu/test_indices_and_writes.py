"""Index lists and writes, with GPU tensors as sources and targets."""

import numpy as np
import pytest

import tensorxfer as tx
from tests.api.test_indices import Pages, assert_same, noise, pick, random_cases, random_index
from tests.faults.test_late_writes import SteppedWrite
from tests.gpu.conftest import on_routes, on_stand_in
from tests.support import cuda, gpu
from tests.support.gpu import CUPY, NUMPY, TORCH, make, read
from tests.support.processes import eventually
from tests.support.tensors import LARGE, MARK, SMALL, KiB, MiB

RUNS = [1, 6, 16, 255, 4 * KiB, 8 * KiB + 4, 100 * KiB]
PLACES = [(CUPY, CUPY), (CUPY, NUMPY), (NUMPY, CUPY)]


def launches(process):
    return process.run(lambda _: cuda.calls()["cuLaunchKernel"])


def test_pages_move_to_other_pages_by_fetch_send_and_write(a, b, route):
    cases = [(run, *PLACES[0]) for run in RUNS]
    cases += [(run, *places) for run in (6, 8 * KiB + 4) for places in PLACES[1:]]

    def serve(ep):
        for run, there, _ in cases:
            pages = Pages(run)
            source = make(pages.source, there)
            part = tx.at(source, pages.theirs)
            tickets = [ep.publish(source), ep.publish(part)]
            ep.send(tickets, b.address)
            ep.send(part, b.address)
            pool, granted = ep.recv()
            ep.write(pool, part, select=pages.mine)
            ep.write(granted, make(pages.picked, there))
            ep.send(None, b.address)
            for ticket in tickets:
                ep.release(ticket)

    def take(ep):
        for case in cases:
            run, there, here = case
            pages = Pages(run)
            targets = [make(pages.target, here) for _ in range(4)]
            parts = [tx.at(target, pages.mine) for target in targets]
            pool, part = ep.recv()
            ep.recv(into=parts[0])
            fetching = ep.ifetch(pool, select=pages.theirs, into=parts[1])
            assert fetching.wait() is parts[1]
            if there == here:
                assert fetching.routes == {route.gpu: pages.picked.nbytes}, case
            again = np.s_[::-1, [6, 0, 0, 3]]
            got = ep.fetch(part, select=again)
            assert gpu.place_of(got) == there
            assert_same(read(got), pages.picked[again], case)

            tickets = [ep.publish(value, writable=True) for value in (targets[2], parts[3])]
            ep.send(tickets, a.address)
            ep.recv()
            for ticket in tickets:
                ep.release(ticket)
            for number, target in enumerate(targets):
                assert_same(read(target), pages.expected, (case, number))

    a.start(serve)
    b.run(take)
    a.result()


@on_routes("auto")
def test_any_index_of_any_layout_is_numpys(a):
    def check(ep):
        for rng, base, view, index in random_cases(80, repeats=False):
            if base.dtype.kind == "S":
                continue
            on_gpu, expected = make(base), pick(view(base), index)
            ticket = ep.publish(view(on_gpu), writable=True)
            assert_same(read(ep.fetch(ticket, select=index)), expected, index)
            again = random_index(rng, expected.shape)
            part = ep.publish(tx.at(view(on_gpu), index))
            assert_same(read(ep.fetch(part, select=again)), pick(expected, again), (index, again))
            ep.release(part)
            value = noise(rng, expected.shape, base.dtype)
            ep.write(ticket, make(value), select=index)
            ep.release(ticket)
            view(base)[index] = value
            assert_same(read(on_gpu), base, index)

    a.run(check)


@on_routes("auto", "nccl", "tcp", "ucx")
@pytest.mark.parametrize("shape", [(70_001, 3), (3, 40_000, 2), (2, 33_000, 136)], ids=str)
def test_a_list_that_is_longer_than_the_kernels_table(a, b, shape):
    axis = len(shape) - 2

    def make_case():
        rng = np.random.default_rng(0)
        indices = [np.s_[..., rng.permutation(shape[axis])[5:], :] for _ in range(2)]
        return noise(rng, shape), noise(rng, shape), *indices

    def fetch(ep):
        source, target, theirs, mine = make_case()
        on_gpu = make(target)
        ep.fetch(ticket, select=theirs, into=tx.at(on_gpu, mine))
        target[mine] = source[theirs]
        assert_same(read(on_gpu), target)

    ticket = a.run(lambda ep: ep.publish(make(make_case()[0])))
    b.run(fetch)


@on_routes("auto")
def test_two_long_lists_on_two_axes(a):
    def check(ep):
        rng = np.random.default_rng(0)
        source = noise(rng, (9, 40_000))
        rows, columns = [8, 0, 3, 3], rng.integers(0, 40_000, 50_000)
        ticket = ep.publish(tx.at(make(source), rows))
        assert_same(read(ep.fetch(ticket, select=np.s_[:, columns])), source[rows][:, columns])

    a.run(check)


@on_stand_in
@on_routes("auto", "nccl", "tcp")
def test_one_launch_on_each_side_serves_the_pages_of_many_layers(a, b):
    def layers(first):
        return [make(np.full((2, 200, 256), first + n, np.uint8)) for n in range(12)]

    theirs, mine = (np.random.default_rng(seed).permutation(200)[:100] for seed in range(2))
    ticket = a.run(lambda ep: ep.publish(layers(1)))
    targets = b.keep(lambda _: layers(100))

    def fetch(ep):
        into = [tx.at(target, np.s_[:, mine]) for target in targets]
        ep.fetch(ticket, select=[np.s_[:, theirs]] * 12, into=into)

    b.run(fetch)
    before = launches(a), launches(b)
    b.run(fetch)
    assert (launches(a) - before[0], launches(b) - before[1]) == (1, 1)
    got = b.run(lambda _: [np.unique(read(target)[:, mine]).tolist() for target in targets])
    assert got == [[n] for n in range(1, 13)]


@on_routes("auto")
def test_a_snapshot_of_a_part_waits_for_its_stream_and_keeps_only_that_part(a, b):
    def publish(ep):
        pool, whole = make(np.zeros((9, 1000), np.int64)), gpu.numbered(1)
        with gpu.side_stream() as stream:
            gpu.delay(stream, 0.05)
            pool.fill(7)
            ticket = ep.publish([tx.at(pool, [8, 0, 1]), whole], copy=True, writable=True)
            pool.fill(MARK)
            whole.fill(MARK)
            gpu.synchronize(stream)
        return ticket

    def check(ep):
        ep.write(ticket, {0: np.full(1000, 8)}, select={0: 1})
        part, whole = ep.fetch(ticket)
        assert gpu.place_of(part) == CUPY
        assert_same(read(part), np.repeat([[7], [8], [7]], 1000, axis=1))
        assert gpu.number_of(whole) == 1

    ticket = a.run(publish)
    b.run(check)


@on_routes("auto", "tcp")
@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])
def test_a_write_follows_the_work_that_both_sides_had_queued(a, b, size):
    def publish(ep):
        with gpu.side_stream() as stream:
            gpu.delay(stream, 0.1)
            target.fill(MARK)
            return ep.publish(target, writable=True)

    def write(ep):
        with gpu.side_stream() as stream:
            gpu.delay(stream, 0.02)
            source.fill(5)
            ep.write(ticket, source)

    def values(_):
        with gpu.side_stream():
            return np.unique(read(target)).tolist()

    target, source = (process.keep(lambda _: gpu.numbered(1, size)) for process in (a, b))
    ticket = a.run(publish)
    b.run(write)
    assert a.run(values) == [5]


@on_routes("auto")
def test_torch_tensors_on_a_gpu_are_indices_sources_and_targets(a):
    def check(ep):
        values = np.arange(60, dtype=np.float32).reshape(10, 6)
        source, pool = make(values, TORCH), make(np.zeros_like(values), TORCH)
        version, ticket = pool._version, ep.publish(pool, writable=True)
        for place in TORCH, CUPY:
            theirs, mine = (make(np.array(ids), place) for ids in ([9, 0, 1], [2, -1, 4]))
            ep.write(ticket, tx.at(source, theirs), select=mine)
        expected = np.zeros_like(values)
        expected[[2, -1, 4]] = values[[9, 0, 1]]
        assert_same(read(pool), expected)
        assert pool._version > version

    a.run(check)


@on_stand_in
@on_routes("auto", "nccl", "tcp")
def test_release_waits_for_a_copy_that_the_gpu_has_not_made_yet(a, b):
    def release(ep):
        def copies():
            return sum(n for name, n in cuda.calls().items() if name.startswith("cuMemcpy"))

        with cuda.holding("a copy"):
            before = copies()
            ep.send(None, b.address)
            assert eventually(lambda: copies() > before)
            with pytest.raises(tx.TransferTimeout):
                ep.release(ticket, timeout=0.05)
        ep.release(ticket)
        target.fill(MARK)

    def write(ep):
        ep.recv()
        with pytest.raises(tx.TicketExpired):
            ep.write(ticket, np.ones(MiB // 8, np.int64))

    target = a.keep(lambda _: gpu.marked(MiB))
    ticket = a.ep.publish(target, writable=True)
    b.run(lambda ep: ep.write(ticket, np.zeros(MiB // 8, np.int64)))
    b.start(write)
    a.run(release)
    b.result()
    assert a.run(lambda _: gpu.is_marked(target))


@on_routes("auto", "nccl", "tcp", "ucx")
@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("fate", ["stopped", "cancelled"])
def test_nothing_lands_on_a_gpu_after_release(a, b, fate, turns):
    write = SteppedWrite(a, b, turns, LARGE, gpu)
    if fate == "cancelled":
        a.pause()
        b.resume()
        write.writing.cancel()
    b.pause()
    write.release()
    b.resume()
    assert write.outcome() in (None, tx.TicketExpired, tx.Cancelled)
    write.assert_nothing_lands(b)


@on_routes("auto", "nccl")
@pytest.mark.parametrize("turns", [1, 2])
def test_nothing_lands_on_a_gpu_after_release_when_the_writer_is_killed(a, b, peer, turns):
    write = SteppedWrite(a, b, turns, LARGE, gpu)
    b.kill()
    write.release()
    write.assert_nothing_lands(peer())
