"""Index lists in `select` and in tx.at(), compared with NumPy's indexing."""

import asyncio
import gc
import weakref

import numpy as np
import pytest

import tensorxfer as tx
from tests.conftest import ROUTES, on_links
from tests.support import stepping
from tests.support.processes import eventually
from tests.support.relay import Relay
from tests.support.tensors import MARK, KiB, is_marked

# The lengths of a run at which some route changes from gathering to reading in place.
THRESHOLDS = [256, 4 * KiB, 8 * KiB, 32 * KiB]
RUNS = [1, 4, 8, 24, *(run + more for run in THRESHOLDS for more in (-1, 0, 1)), 100 * KiB]
DTYPES = ["u1", "i2", "f4", "i8", "c16", "S3"]


def pick(array, index):
    """`array[index]`, as an array even where NumPy gives a scalar."""
    return np.asarray(array[index], array.dtype)


def assert_same(got, expected, case=""):
    assert type(got) is np.ndarray, case
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), case
    assert got.tobytes() == expected.tobytes(), case


def noise(rng, shape, dtype="u1"):
    dtype = np.dtype(dtype)
    size = int(np.prod(shape, dtype=int)) * dtype.itemsize
    words = rng.bit_generator.random_raw(size // 8 + 1)
    return words.view(np.uint8)[:size].view(dtype).reshape(shape)


class Strided:
    """A random layout for a shape. Calling it with an array of `base_shape` gives the view."""

    def __init__(self, rng, shape):
        self._order = rng.permutation(len(shape)) if rng.random() < 0.4 else np.arange(len(shape))
        steps = rng.choice([1, 1, 1, 2, -1], len(shape)).tolist()
        self._steps = (*(slice(None, None, step) for step in steps), ...)
        spans = [extent * abs(step) for extent, step in zip(shape, steps, strict=True)]
        self.base_shape = [spans[axis] for axis in np.argsort(self._order)]

    def __call__(self, base):
        return base.transpose(self._order)[self._steps]


def random_shape(rng):
    return tuple(rng.choice([1, 2, 3, 5, 7, 12], rng.integers(1, 5)).tolist())


def random_array(rng, extent, repeats):
    shape = rng.integers(rng.random() > 0.1, 7, rng.integers(1, 4))
    while np.prod(shape) > extent and not (repeats and extent):
        shape[shape.argmax()] -= 1
    picked = rng.choice(extent, np.prod(shape), replace=repeats) if extent else np.arange(0)
    if rng.random() < 0.3:
        picked.sort()
    picked -= extent * (rng.random(picked.shape) < 0.3)
    picked = picked.reshape(shape).astype(rng.choice(["i8", "i4", "i1", ">i2"]))
    return picked.tolist() if picked.ndim == 1 and rng.random() < 0.4 else picked


def random_index(rng, shape, *, repeats=True):
    """An index that has an array nine times in ten, among ints, slices, `...` and None."""
    listed = rng.integers(len(shape)) if shape and rng.random() < 0.9 else None
    items = []
    for axis, extent in enumerate(shape):
        if axis == listed:
            items.append(random_array(rng, extent, repeats))
        elif extent and rng.random() < 0.25:
            items.append(int(rng.integers(-extent, extent)))
        elif rng.random() < 0.6:
            items.append(slice(None))
        else:
            start, stop = (rng.choice([None, int(rng.integers(-9, 9))]) for _ in range(2))
            items.append(slice(start, stop, int(rng.choice([1, 1, 2, -1, -3]))))
    if rng.random() < 0.4:
        first = last = rng.integers(len(items) + 1)
        while last < len(items) and type(items[last]) is slice:
            last += 1
        items[first:last] = [...]
    if rng.random() < 0.2:
        items.insert(rng.integers(len(items) + 1), None)
    return tuple(items)


def random_cases(count, **options):
    """Yields a generator, a base, the function that gives a view of it, and an index for that."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        shape = random_shape(rng)
        view = Strided(rng, shape)
        base = noise(rng, view.base_shape, rng.choice(DTYPES))
        yield rng, base, view, random_index(rng, shape, **options)


class Pages:
    """Two pools of `[2, pages, run]` bytes, and some pages of each, which have over 64 KiB.

    Some of those pages are neighbours. Each process makes the same from the same arguments.
    """

    def __init__(self, run, seed=0):
        rng = np.random.default_rng([run, seed])
        count = max(7, 40 * KiB // run)
        self.source, self.target = (noise(rng, (2, count + 5, run)) for _ in range(2))
        theirs, mine = (rng.permutation(count + 5)[:count] for _ in range(2))
        theirs[count // 2 :].sort()
        mine[: 2 * count // 3].sort()
        self.theirs, self.mine = np.s_[:, theirs], np.s_[:, mine]
        self.picked = self.source[self.theirs]
        self.expected = self.target.copy()
        self.expected[self.mine] = self.picked


@pytest.fixture(scope="module")
def ep():
    with tx.Endpoint(timeout=30) as ep:
        yield ep


@pytest.fixture(scope="module", params=[2**16, 0], ids=["inline", "offered"])
def pair(request):
    """Two endpoints in this process, between which small tensors are inline or else offered."""
    options = {"timeout": 30, "inline_bytes": request.param}
    with tx.Endpoint(**options) as one, tx.Endpoint(**options) as other:
        yield one, other


def deliver(pair, value, into=None):
    sender, receiver = pair
    sending = sender.isend(value, receiver.address)
    got = receiver.recv(into=into)
    sending.wait()
    return got


def fetch(pair, value, **options):
    owner, reader = pair
    ticket = owner.publish(value)
    try:
        return reader.fetch(ticket, **options)
    finally:
        owner.release(ticket)


# Any index of any layout


def test_select_gives_what_numpy_gives(pair):
    for _, base, view, index in random_cases(250):
        assert_same(fetch(pair, view(base), select=index), pick(view(base), index), index)


def test_a_part_arrives_as_what_numpy_gives(pair):
    for _, base, view, index in random_cases(250):
        part, expected = tx.at(view(base), index), pick(view(base), index)
        assert part.shape == expected.shape, index
        assert_same(deliver(pair, part), expected, index)


def test_a_part_of_a_part_is_what_numpy_gives(pair):
    for rng, base, view, first in random_cases(200):
        second = random_index(rng, pick(view(base), first).shape)
        expected = pick(pick(view(base), first), second)
        third = random_index(rng, expected.shape)
        part = tx.at(tx.at(view(base), first), second)
        assert_same(deliver(pair, part), expected, (first, second))
        if expected.shape:
            assert_same(
                fetch(pair, part, select=third), pick(expected, third), (first, second, third)
            )


def test_a_part_in_into_is_assigned_as_numpy_assigns_it(pair):
    for rng, base, view, index in random_cases(250, repeats=False):
        shape = pick(view(base), index).shape
        layout = Strided(rng, shape)
        value = layout(noise(rng, layout.base_shape, base.dtype))
        expected = base.copy()
        view(expected)[index] = value
        target = tx.at(view(base), index)
        assert deliver(pair, value, into=target) is target
        assert_same(base, expected, index)


def test_a_part_of_a_part_in_into_changes_only_its_own_elements(pair):
    for rng, base, view, first in random_cases(150, repeats=False):
        second = random_index(rng, pick(view(base), first).shape, repeats=False)
        positions = pick(pick(view(np.arange(base.size).reshape(base.shape)), first), second)
        value, expected = noise(rng, positions.shape, base.dtype), base.copy()
        expected.reshape(-1)[positions] = value
        deliver(pair, value, into=tx.at(tx.at(view(base), first), second))
        assert_same(base, expected, (first, second))


def test_a_part_that_an_array_of_two_dimensions_has_picked_can_be_indexed_again(pair):
    source, ids = np.arange(60).reshape(10, 6), np.array([[7, 1, 4], [0, 9, 2]])
    for index in np.s_[..., 1:3], np.s_[1], np.s_[:, [2, 0]], np.s_[:]:
        assert_same(fetch(pair, tx.at(source, ids), select=index), source[ids][index], index)


def test_a_part_whose_pieces_interleave_is_a_target(ep):
    target, ids = np.zeros((2, 3, 10)).transpose(0, 2, 1), np.array([[7, 1, 4], [0, 9, 2]])
    value = np.arange(36.0).reshape(2, 2, 3, 3)
    fetch((ep, ep), value, into=tx.at(tx.at(target, np.s_[:, ids]), np.s_[:]))
    assert_same(target[:, ids], value)


@pytest.mark.parametrize(
    "index",
    [
        [3, 0, -1, 3],
        [2],
        [],
        [np.int64(3), np.int32(0), np.uint8(4)],
        [np.int64(3), 0, 4],
        [[3, 0], [1, 1]],
        [np.array([3, 0]), np.array([1, 1])],
        range(4, 0, -2),
        ((3, 0, 1),),
        np.array([3, 0, 1], np.uint64),
        np.array([3, 9, 0, 9, 1])[::2],
        np.array([[3, 0], [1, 4]]).T,
        np.array(3),
        np.zeros((0, 2), int),
    ],
    ids=lambda value: "".join(repr(value).split()),
)
def test_an_index_array_can_be_given_in_any_of_numpys_forms(ep, index):
    source = np.arange(30).reshape(5, 6)
    assert_same(fetch((ep, ep), tx.at(source, index)), source[index])
    assert_same(fetch((ep, ep), source, select=index), source[index])
    assert_same(fetch((ep, ep), [source], select=[index])[0], source[index])


def test_torch_tensors_are_sources_targets_and_indices(ep):
    import torch

    pair, ids = (ep, ep), torch.tensor([5, -1, 0, 2])
    source = torch.arange(8 * 9 * 2000.0).reshape(8, 9, 2000).to(torch.bfloat16)
    for index in ids, ids.int().reshape(2, 2), np.s_[:, ids], np.s_[..., ids], list(ids):
        expected = source[ids if type(index) is list else index]
        assert torch.equal(fetch(pair, source, select=index), expected)
        assert torch.equal(deliver(pair, tx.at(source, index)), expected)

    weight = torch.nn.Parameter(torch.zeros(8, 3, dtype=torch.complex64))
    z, version = torch.arange(24.0).reshape(8, 3) * (1 + 2j), weight._version
    deliver(pair, tx.at(z.conj(), [7, 1, 2, 4]), into=tx.at(weight, ids))
    assert torch.equal(weight[ids], z.conj()[[7, 1, 2, 4]])
    assert weight.count_nonzero() == 12
    assert weight._version > version

    for mask in ids > 0, torch.tensor(True):
        with pytest.raises(TypeError):
            tx.at(source, mask)


# Pages on every route


@stepping.on_routes(*ROUTES, "ucx-pushed")
def test_pages_of_any_length_move_to_other_pages(a, b):
    def offer(ep):
        for pages in map(Pages, RUNS):
            parts = tx.at(pages.source, pages.theirs)
            tickets = [ep.publish(value) for value in (pages.source, parts, pages.picked)]
            ep.send(tickets, b.address, tag="tickets")
            ep.send(parts, b.address)
            ep.send(parts, b.address)

    def take(ep):
        for run in RUNS:
            pages = Pages(run)
            pool, part, packed = ep.recv(tag="tickets")
            assert_same(ep.recv(), pages.picked, run)
            assert_same(ep.fetch(pool, select=pages.theirs), pages.picked, run)
            again = np.s_[::-1, np.arange(pages.picked.shape[1]) * 5 % 7]
            assert_same(ep.fetch(part, select=again), pages.picked[again], run)
            for ticket, select in (None, None), (pool, pages.theirs), (part, None), (packed, None):
                target = pages.target.copy()
                into = tx.at(target, pages.mine)
                ep.fetch(ticket, select=select, into=into) if ticket else ep.recv(into=into)
                assert_same(target, pages.expected, run)

    a.start(offer)
    b.run(take)
    a.result()


@stepping.on_routes("shm", "shm-ring", "tcp", "nixl", "ucx-pushed")
def test_many_layers_move_between_pools_whose_runs_differ(a, b):
    """The message is longer than a ring or a bounce buffer, so some run is cut at a chunk's end."""
    rng = np.random.default_rng(0)
    theirs, mine = rng.integers(-40, 40, 30), rng.permutation(40)[:30]
    halves = [16 * KiB + 8, 4 * KiB, 50, 16 * KiB + 8, 4 * KiB, 130, 40 * KiB, 40 * KiB]

    def layers(seed, padded):
        """In a layer with padding, each page is two runs."""
        rng = np.random.default_rng(seed)
        bases = [noise(rng, (2, 40, 2, half + 8 * padded(n))) for n, half in enumerate(halves)]
        return bases, [base[..., :half] for base, half in zip(bases, halves, strict=True)]

    def take(ep):
        (bases, targets), (expected, views) = (layers(2, lambda n: n % 3 == 0) for _ in range(2))
        for view, source in zip(views, layers(1, lambda n: n % 2)[1], strict=True):
            view[:, mine] = source[:, theirs]
        into = [tx.at(target, np.s_[:, mine]) for target in targets]
        fetching = ep.ifetch(ticket, select=[np.s_[:, theirs]] * len(halves), into=into)
        fetching.wait()
        for base, wanted in zip(bases, expected, strict=True):
            assert_same(base, wanted)
        return sum(fetching.routes.values())

    ticket = a.run(lambda ep: ep.publish(layers(1, lambda n: n % 2)[1]))
    assert b.run(take) == 2 * 30 * 2 * sum(halves)


@pytest.mark.parametrize("run", [24, 256, 4 * KiB + 1, 32 * KiB])
def test_pages_of_a_tensor_from_empty_are_copied_even_if_it_is_shared(endpoints, run):
    owner, reader = pair = endpoints(2)
    pages = Pages(run)
    pool, target = (tx.empty(pages.source.shape, np.uint8) for _ in range(2))
    pool[::-1], target[...] = pages.source, pages.target
    fetch(pair, pool[::-1], select=pages.theirs, into=tx.at(target, pages.mine))
    assert_same(target, pages.expected)

    sending = owner.isend(tx.at(pool[::-1], pages.theirs), reader.address, share=True)
    got = reader.recv()
    sending.wait()
    pool[...] = 0
    assert_same(got, pages.picked)


@pytest.mark.parametrize("run", [1000, 8 * KiB], ids=["gathered", "read in place"])
@pytest.mark.parametrize("call", ["fetch", "send"])
def test_one_list_for_many_layers_crosses_once(endpoints, call, run):
    """Each layer is given a list of its own, and those lists are equal."""
    near, far = endpoints(2, backend="tcp")
    ids = np.random.default_rng(0).integers(0, 9, 100)
    layers = [np.full((9, run), 100 + number, np.uint8) for number in range(6)]
    with Relay(far.address) as relay:
        if call == "fetch":
            near.fetch(relay.reroute(far.publish(layers)), select=[ids.copy() for _ in layers])
        else:
            receive = far.irecv()
            near.send([tx.at(layer, ids.copy()) for layer in layers], relay.address)
            receive.wait()
    in_request, in_head = call == "fetch", run >= 4 * KiB
    assert relay.seen.count(ids.tobytes()) == in_request + in_head


# When the indices and the elements are read


def test_the_indices_are_copied_at_the_call(pair):
    owner, reader = pair
    source, target = np.arange(10), np.full(10, MARK)
    theirs, mine = np.array([7, 1, 2]), [0, 9, 4]
    part, into = tx.at(source, theirs), tx.at(target, mine)
    fetching = reader.ifetch(owner.publish(source), select=theirs)
    theirs[:], mine[:] = 10**9, [10**9] * 3
    assert fetching.wait().tolist() == [7, 1, 2]
    deliver(pair, part, into=into)
    assert target.tolist() == [7, MARK, MARK, MARK, 2, MARK, MARK, MARK, MARK, 1]


@pytest.mark.parametrize("copy", [False, True])
def test_a_published_part_follows_its_tensor_unless_it_is_copied(pair, copy):
    owner, reader = pair
    pages = Pages(4 * KiB)
    ticket = owner.publish({"kv": tx.at(pages.source, pages.theirs)}, copy=copy)
    pages.source += 1
    expected = pages.picked + (not copy)
    assert reader.describe(ticket) == {"kv": tx.TensorInfo(expected.shape, "uint8", "cpu")}
    assert_same(reader.fetch(ticket)["kv"], expected)
    assert_same(
        reader.fetch(ticket, select={"kv": np.s_[1, [4, 0, 1]]})["kv"], expected[1, [4, 0, 1]]
    )


def test_a_publication_keeps_the_tensor_of_a_part_until_its_release(endpoints):
    owner, reader = endpoints(2)
    source = np.arange(100_000)
    alive, ticket = weakref.ref(source), owner.publish(tx.at(source, [5, 1, 2] * 9000))
    del source
    gc.collect()
    assert reader.fetch(ticket).tolist() == [5, 1, 2] * 9000
    owner.release(ticket)
    assert eventually(lambda: owner.stats() and alive() is None)


def test_parts_of_one_tensor_are_told_apart(pair):
    """They have the same first element and the same size."""
    source, target = np.arange(40).reshape(10, 4), np.full((10, 4), MARK)
    lists = [[0, 1, 5], [0, 2, 5], [0, 1, 5], [0, 1, 6]]
    for got in (
        deliver(pair, [tx.at(source, ids) for ids in lists]),
        fetch(pair, [source] * 4, select=lists),
    ):
        np.testing.assert_equal(got, [source[ids] for ids in lists])
    deliver(pair, [source[:3], source[3:6]], [tx.at(target, [0, 7, 2]), tx.at(target, [1, 8, 3])])
    assert_same(target[[0, 7, 2, 1, 8, 3]], source[:6])


def test_one_list_serves_axes_of_different_lengths(pair):
    layers, ids = [np.arange(5), np.arange(9), np.arange(5)], [-1, 0, -2]
    expected = [layer[ids] for layer in layers]
    np.testing.assert_equal(fetch(pair, layers, select=[ids] * 3), expected)
    np.testing.assert_equal(deliver(pair, [tx.at(layer, ids) for layer in layers]), expected)


@on_links
@pytest.mark.parametrize("run", [8, 32 * KiB])
def test_a_cancelled_await_into_a_part_puts_its_message_back(a, b, run):
    async def give_up(ep, receive):
        task = asyncio.ensure_future(receive)
        await asyncio.sleep(0)
        ep.send(None, a.address, tag="go")
        assert eventually(lambda: ep.stats()["pending_transfers"] == 0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    def send(ep):
        pages = Pages(run)
        for count in 3, None:
            ep.recv(tag="go")
            ep.send(tx.at(tx.at(pages.source, pages.theirs), np.s_[:, :count]), b.address)

    def receive(ep):
        for count in 3, None:
            pages = Pages(run)
            into = tx.at(tx.at(pages.target, pages.mine), np.s_[:, :count])
            asyncio.run(give_up(ep, ep.irecv(into=into)))
            pages.target[...] = 0
            assert_same(ep.recv(), pages.picked[:, :count])
            assert not pages.target.any()

    a.start(send)
    b.run(receive)
    a.result()


# Errors


@pytest.mark.parametrize(
    ("index", "error", "text"),
    [
        ([0, 5, 1], ValueError, "has the index 5, but axis 0 has 5"),
        (np.s_[:, [0, -7]], ValueError, "has the index -7, but axis 1 has 6"),
        (np.s_[[0, 1], 6], ValueError, "has the index 6, but axis 1 has 6"),
        (np.s_[:0, [6]], ValueError, "has the index 6, but axis 1 has 6"),
        ([0, -(2**63)], ValueError, "but axis 0 has 5"),
        (np.array([2**64 - 1], np.uint64), ValueError, "out of range"),
        (np.s_[0, 0, [0]], ValueError, "indexes 3 axes, but the tensor has 2"),
        (np.s_[[0, 1], [0, 1]], ValueError, "arrays on more than one axis"),
        (np.arange(5) > 2, TypeError, "is a mask"),
        ([True, False, True, False, True], TypeError, "is a mask"),
        (np.array([0.0, 1.0]), TypeError, "no array of integers"),
        ([0, [1, 2]], TypeError, "no array of integers"),
    ],
    ids=lambda value: "".join(repr(value).split()),
)
def test_a_bad_index_is_refused_and_nothing_is_written(ep, index, error, text):
    source, first = np.arange(30).reshape(5, 6), np.full(3, MARK)
    with pytest.raises(error, match=text):
        tx.at(source, index)
    with pytest.raises((error, tx.Mismatch), match=rf'select\["x"\] .*{text}'):
        fetch(
            (ep, ep),
            {"first": np.arange(3), "x": source},
            select={"first": ..., "x": index},
            into={"first": first, "x": source.copy()},
        )
    assert is_marked(first)


@pytest.mark.parametrize("ids", [[1, 3, 1], [2, 2, 2], [4, 0, -1], [[0, 1, 0]]], ids=repr)
def test_a_repeated_index_in_a_target_is_refused_and_the_message_stays(pair, ids):
    sender, receiver = pair
    target, value = np.full((5, 2), MARK), np.ones((*np.shape(ids), 2), int)
    sending = sender.isend({"x": value}, receiver.address)
    with pytest.raises(ValueError, match=r'into\["x"\] has the index \d twice'):
        receiver.recv(into={"x": tx.at(target, ids)})
    assert is_marked(target)
    assert_same(receiver.recv()["x"], value)
    sending.wait()


def test_a_part_in_into_is_checked_against_the_message(pair):
    target = np.full((5, 2), MARK)
    with pytest.raises(tx.Mismatch, match=r"int64\[3, 2\], but the message has int64\[2, 2\]"):
        fetch(pair, np.ones((5, 2), int), select=[0, 1], into=tx.at(target, [4, 0, 1]))
    assert is_marked(target)


def test_a_part_of_a_read_only_or_expanded_array_is_no_target(ep):
    frozen = np.arange(5)
    frozen.flags.writeable = False
    expanded = np.lib.stride_tricks.as_strided(np.arange(1), (5,), (0,))
    for target, text in (frozen, "read-only"), (expanded, "expanded"):
        with pytest.raises(ValueError, match=text):
            ep.irecv(into=tx.at(target, [3, 0, 1]))


@pytest.mark.parametrize("value", [[1, 2], {"x": np.ones(2)}, b"ab", None, np.float32(1)], ids=repr)
def test_only_a_tensor_has_parts(value):
    with pytest.raises(TypeError, match="takes a dense tensor"):
        tx.at(value, [0])


def test_a_part_is_checked_again_if_its_tensor_has_changed_shape(ep):
    source = np.arange(12)
    part = tx.at(source, [11, 0, 1])
    source.resize((3, 4))
    with pytest.raises(ValueError, match="has the index 11, but axis 0 has 3"):
        ep.publish(part)
