"""The planner and the other pure modules, compared with gathering and slicing in NumPy.

Here a tensor is an array of bytes, with one more axis for the bytes of an element.
"""

import itertools
import math
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

import tensorxfer as tx
from tensorxfer.weights import _boxes, _layout, _plan
from tensorxfer.weights._boxes import Box, Split
from tensorxfer.weights._layout import Block
from tensorxfer.weights._relays import Relays
from tensorxfer.weights._snapshots import choose_victim

ITEM_SIZES = [1, 1, 2, 2, 3, 4, 8, 12, 16]


def seeded(count):
    """Yields generators. pytest shows what was printed, so a failure ends with its seed."""
    for seed in range(count):
        print("seed", seed)
        yield random.Random(seed)


def any_shape(rng, extents=(0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11)):
    return tuple(rng.choice(extents) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 4])))


def any_box(rng, shape, least=0):
    extents = [rng.choice([n, rng.randint(min(max(least, n // 4), n), n)]) for n in shape]
    start = (rng.randint(0, n - extent) for n, extent in zip(shape, extents, strict=True))
    return Box(tuple(start), tuple(extents))


def any_grid(rng, shape):
    """Disjoint boxes that cover the shape. They are uneven, and some are empty."""
    axes = []
    for extent in shape:
        cuts = sorted(rng.randint(0, extent) for _ in range(rng.choice([0, 0, 1, 2])))
        axes.append(list(itertools.pairwise([0, *cuts, extent])))
    return [
        Box(tuple(low for low, _ in cell), tuple(high - low for low, high in cell))
        for cell in itertools.product(*axes)
    ]


def any_bytes(rng, shape):
    return np.frombuffer(rng.randbytes(math.prod(shape)), np.uint8).reshape(shape)


def cover_counts(shape, boxes):
    counts = np.zeros(shape, int)
    for box in boxes:
        counts[box.slices] += 1
    return counts


def bytes_at(memory, spans):
    return b"".join(
        memory[start + row * pitch :][:width].tobytes()
        for start, pitch, rows, width in spans
        for row in range(rows)
    )


# Boxes


def test_an_intersection_has_the_elements_of_both_boxes():
    for rng in seeded(300):
        shape = any_shape(rng)
        a, b = any_box(rng, shape), any_box(rng, shape)
        both = cover_counts(shape, [a, b]) == 2
        common = _boxes.intersect(a, b)
        assert (common is not None) == both.any()
        assert np.array_equal(cover_counts(shape, [common] if common else []), both)


def test_a_difference_and_the_inner_box_cover_the_outer_box_once():
    for rng in seeded(300):
        shape = any_shape(rng, range(1, 8))
        outer = any_box(rng, shape, 1)
        inner = any_box(rng, outer.extents, 1).moved((0,) * len(shape), outer.start)
        rest = list(_boxes.subtract(outer, inner))
        assert np.array_equal(cover_counts(shape, [inner, *rest]), cover_counts(shape, [outer]))
        assert all(math.prod(box.extents) for box in rest)


def test_slabs_are_within_the_limit_and_in_row_major_order():
    for rng in seeded(300):
        shape = any_shape(rng, range(1, 7))
        box, limit = any_box(rng, shape, 1), rng.choice([1, 2, 3, 7, 20, 10**6])
        numbers = np.arange(math.prod(shape)).reshape(shape)
        slabs = [numbers[slab.slices].ravel() for slab in _boxes.slabs(box, limit)]
        assert all(0 < slab.size <= limit for slab in slabs)
        assert np.array_equal(np.concatenate(slabs), numbers[box.slices].ravel())


def test_spans_have_the_bytes_of_a_box_in_order():
    for rng in seeded(300):
        shape, itemsize = any_shape(rng, range(1, 7)), rng.choice(ITEM_SIZES)
        box, position = any_box(rng, shape, 1), rng.randrange(100)
        memory = any_bytes(rng, (position + math.prod(shape) * itemsize,))
        expected = memory[position:].reshape(*shape, itemsize)[box.slices]
        assert bytes_at(memory, _boxes.spans(box, shape, itemsize, position)) == expected.tobytes()


def chunk_of(array, axis, number, count):
    """One of the parts that `torch.chunk` makes, or an empty one if it makes fewer."""
    size = -(-array.shape[axis] // count)
    return array[(slice(None),) * axis + (slice(number * size, (number + 1) * size),)]


def test_shard_boxes_agree_with_chunking_and_cover_the_whole_once():
    for rng in seeded(150):
        shape = tuple(rng.randint(0, 13) for _ in range(rng.randint(1, 3)))
        mesh = [
            (rng.randrange(len(shape)), rng.randint(1, 3), rng.choice([1, 1, 2, 3]))
            for _ in range(rng.randint(0, 3))
        ]
        whole, held = np.arange(math.prod(shape)).reshape(shape), []
        for coordinate in itertools.product(*(range(ranks) for _, ranks, _ in mesh)):
            splits = [
                Split(axis, rank, ranks, groups)
                for (axis, ranks, groups), rank in zip(mesh, coordinate, strict=True)
            ]
            local = whole
            for axis, rank, ranks, groups in splits:
                parts = (chunk_of(local, axis, group, groups) for group in range(groups))
                local = np.concatenate([chunk_of(one, axis, rank, ranks) for one in parts], axis)
            local_shape, boxes = _boxes.shard_boxes(shape, splits)
            assert local_shape == local.shape
            assert boxes, "an empty shard still says that the rank has the name"
            assert (cover_counts(local_shape, [part for _, part in boxes]) == 1).all()
            for in_whole, in_local in boxes:
                assert np.array_equal(whole[in_whole.slices], local[in_local.slices])
                held.append(in_whole)
        assert (cover_counts(shape, held) == 1).all()


# Layouts and plans


class Job:
    """Random tensors, the layouts of a trainer's ranks, and the ranks' snapshots.

    A name that ends in a prime has the values of the name without it, and on some ranks its memory.
    """

    def __init__(self, rng, overlapping=False, holes=False):
        self.rng, self.wholes = rng, {}
        ranks = [[] for _ in range(rng.randint(1, 4))]
        for name in "abcde"[: rng.randint(1, 5)]:
            shape = any_shape(rng)[:3]
            whole = any_bytes(rng, (*shape, rng.choice(ITEM_SIZES)))
            boxes = any_grid(rng, shape)
            if holes and len(boxes) > 1:
                boxes.pop(rng.randrange(len(boxes)))
            if overlapping:
                boxes += [any_box(rng, shape) for _ in range(rng.randint(0, 3))]
            for alias in [name, name + "'"][: rng.choice([1, 1, 2])]:
                self.wholes[alias] = whole
                memory = rng.choice([name, alias])
                for box in boxes:
                    for rank in rng.sample(ranks, rng.choice([1, rng.randint(1, len(ranks))])):
                        rank.append((alias, box, (memory, box)))
        for entries in ranks:
            rng.shuffle(entries)
        self.layouts = [self.layout(entries) for entries in ranks]
        self.positions = [_layout.positions(layout) for layout in self.layouts]
        self.snapshots = [np.zeros(positions[-1], np.uint8) for positions in self.positions]
        for rank, layout in enumerate(self.layouts):
            for block in layout:
                values = self.values(block)
                self.slot(rank, block.slot, values.shape)[...] = values

    def layout(self, entries):
        """Takes a name, a box and a key for each block. Equal keys mean the same memory."""
        slots, layout = {}, []
        for name, box, memory in entries:
            *shape, size = self.wholes[name].shape
            slot = slots.setdefault(memory, len(slots))
            layout.append(Block(name, f"V{size}", size, tuple(shape), *box, slot))
        return layout

    def any_entries(self):
        """Entries for `into`, in which some names are left out and some are tied."""
        rng, entries = self.rng, []
        for name in sorted({name.rstrip("'") for name in self.wholes}):
            shape = self.wholes[name].shape[:-1]
            boxes = [any_box(rng, shape) for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))]
            for number, box in enumerate(boxes):
                for alias in sorted({name, name + "'"} & self.wholes.keys()):
                    if rng.random() < 0.8:
                        entries.append((alias, box, (rng.choice([name, alias]), number)))
        return entries

    def values(self, block):
        return self.wholes[block.name][block.box.slices]

    def slot(self, rank, slot, shape):
        return self.snapshots[rank][self.positions[rank][slot] :][: math.prod(shape)].reshape(shape)

    def read(self, read, rank):
        source = read.source
        slot = source.slots[source.ranks.index(rank)]
        return self.slot(rank, slot, (*source.extents, source.itemsize))[read.box.slices]

    def plan(self, into, places=None):
        return _plan.make_plan(self.layouts, into, places or [None] * len(into))

    def staged(self, section):
        """The section's staging copy. Each chunk comes from a random one of its replicas."""
        staging = np.zeros(section.size, np.uint8)
        for chunk in section.chunks:
            rank = self.rng.choice(chunk.ranks)
            for read, position in chunk.placed(chunk.position):
                staging[position : position + read.size] = self.read(read, rank).ravel()
        return staging


def reads_of(sections):
    return [read for section in sections for chunk in section.chunks for read in chunk.reads]


def in_staging(staging, read, position):
    return staging[position:][: read.size].reshape(*read.box.extents, read.source.itemsize)


@pytest.fixture(params=[24, 2**17])
def chunk_limit(request, monkeypatch):
    monkeypatch.setattr(_plan, "_SMALLEST_CHUNK", request.param)
    monkeypatch.setattr(_plan, "_LARGEST_CHUNK", request.param)
    return request.param


def test_a_layout_survives_encoding_and_its_slots_are_aligned_and_disjoint():
    for rng in seeded(60):
        for layout in Job(rng, overlapping=True).layouts:
            layout = [block._replace(name=block.name + 'ü"\udc80') for block in layout]
            assert _layout.decode(_layout.encode(layout)) == layout
            positions = _layout.positions(layout)
            assert len(positions) == len({block.slot for block in layout}) + 1
            for block in layout:
                start, size = positions[block.slot], math.prod(block.extents) * block.itemsize
                assert start % math.gcd(block.itemsize, 64) == 0
                assert 0 <= positions[block.slot + 1] - (start + size) < _layout.ALIGNMENT


def test_a_plan_fills_into_with_slices_of_the_wholes(chunk_limit):
    for rng in seeded(120):
        job = Job(rng, overlapping=True)
        into = job.layout(job.any_entries())
        places = [rng.choice(["host", "host", "gpu"]) for _ in into]
        slots = {block.slot: np.zeros_like(job.values(block)) for block in into}
        writes = {block.slot: np.zeros(block.extents, int) for block in into}
        compared = set()
        for section in job.plan(into, places):
            staging = job.staged(section)
            for chunk in section.chunks:
                for read, position in chunk.placed(chunk.position):
                    for block, box in read.targets:
                        assert places[block.slot] == section.place
                        slots[block.slot][box.slices] = in_staging(staging, read, position)
                        writes[block.slot][box.slices] += 1
                        compared |= {block.slot} if section.has_ties else set()
        for block in into:
            assert np.array_equal(slots[block.slot], job.values(block))
            assert (writes[block.slot] == (2 if block.slot in compared else 1)).all()


def test_chunks_are_small_aligned_and_fit_one_fetch(chunk_limit):
    for rng in seeded(80):
        job = Job(rng, overlapping=True)
        for section in job.plan(job.layout(job.any_entries())):
            end = 0
            for chunk in section.chunks:
                assert chunk.position == end
                end += _layout.round_up(chunk.size)
                assert 0 < chunk.size == sum(read.size for read in chunk.reads) <= chunk_limit
                assert {read.source.ranks for read in chunk.reads} == {chunk.ranks}
                for slots in zip(*(read.source.slots for read in chunk.reads), strict=True):
                    assert len(set(slots)) == len(slots), "a fetch selects one box of each slot"
                for read, position in chunk.placed(chunk.position):
                    assert position % math.gcd(read.source.itemsize, 64) == 0
            assert end == section.size


def test_spans_have_the_same_bytes_as_reads_at_every_replica(chunk_limit):
    for rng in seeded(80):
        job = Job(rng, overlapping=True)
        for section in job.plan(job.layout(job.any_entries())):
            for chunk in section.chunks:
                for rank in chunk.ranks:
                    spans = chunk.spans(rank, job.positions[rank])
                    expected = b"".join(job.read(read, rank).tobytes() for read in chunk.reads)
                    assert bytes_at(job.snapshots[rank], spans) == expected


def test_each_needed_byte_is_read_once_and_no_other_is(chunk_limit):
    for rng in seeded(80):
        job = Job(rng, overlapping=True)
        entries = []
        for name, whole in job.wholes.items():
            boxes = [box for box in any_grid(rng, whole.shape[:-1]) if rng.random() < 0.6]
            entries += [(name, box, (name, n)) for n, box in enumerate(boxes) if "'" not in name]
        into = job.layout(entries)
        counts = defaultdict(int)
        for read in reads_of(job.plan(into)):
            rank, slot = read.source.ranks[0], read.source.slots[0]
            held = next(block for block in job.layouts[rank] if block.slot == slot)
            box = read.box.moved((0,) * len(held.start), held.start)
            counts[held.name.rstrip("'")] += cover_counts(held.shape, [box])
        for name, whole in job.wholes.items():
            needed = cover_counts(whole.shape[:-1], [one.box for one in into if one.name == name])
            assert (counts[name] == needed).all()


def block_of(name, size, slot):
    return Block(name, "uint8", 1, (size,), (0,), (size,), slot)


@pytest.mark.parametrize(
    ("at_trainer", "in_into", "size"),
    [((0, 0), (0, 0), 100), ((0, 0), (0, 1), 100), ((0, 1), (0, 0), 200), ((0, 1), (0, 1), 200)],
)
def test_what_is_tied_at_the_trainer_is_read_once(at_trainer, in_into, size):
    trainer, into = (
        [block_of(name, 100, slot) for name, slot in zip("ab", slots, strict=True)]
        for slots in (at_trainer, in_into)
    )
    sections = _plan.make_plan([trainer], into, [None, None])
    assert sum(read.size for read in reads_of(sections)) == size


def test_overlaps_find_any_byte_in_which_tied_tensors_differ(chunk_limit):
    def all_equal(job, sections):
        return all(
            np.array_equal(
                *(in_staging(staging, one.read, one.position)[one.box.slices] for one in pair)
            )
            for section, staging in zip(sections, map(job.staged, sections), strict=True)
            for pair in _plan.overlaps(section)
        )

    checked = 0
    for rng in seeded(60):
        job = Job(rng)
        sections = [one for one in job.plan(job.layout(job.any_entries())) if one.has_ties]
        if not sections or len(reads := reads_of(sections)) > 100:
            continue
        assert all_equal(job, sections)
        read = rng.choice(reads)
        index = tuple(map(rng.randrange, job.read(read, read.source.ranks[0]).shape))
        for rank in read.source.ranks:
            job.read(read, rank)[index] ^= 1
        # A rank may have the two names in one memory, and then both have changed.
        sharing = [other for other in reads if {*slots_of(other)} & {*slots_of(read)}]
        if len({block.name for other in sharing for block, _ in other.targets}) == 1:
            assert not all_equal(job, sections)
            checked += 1
    assert checked


def slots_of(read):
    return zip(read.source.ranks, read.source.slots, strict=True)


def test_a_hole_is_a_mismatch_only_if_into_needs_it():
    outcomes = Counter()
    for rng in seeded(200):
        job = Job(rng, overlapping=rng.random() < 0.3, holes=True)
        into, uncovered = job.layout(job.any_entries()), []
        for block in into:
            held = [one.box for layout in job.layouts for one in layout if one.name == block.name]
            if not cover_counts(block.shape, held)[block.box.slices].all():
                uncovered.append(block.name)
        outcomes[bool(uncovered)] += 1
        if uncovered:
            with pytest.raises(tx.Mismatch, match=rf'into\["{uncovered[0]}"\] needs \[\d+:\d+'):
                job.plan(into)
        else:
            job.plan(into)
    assert min(outcomes[True], outcomes[False]) > 20


def chunking_of(section):
    return [
        (chunk.position, [(read.source, read.box) for read in chunk.reads])
        for chunk in section.chunks
    ]


def test_sections_do_not_depend_on_the_order_of_into(chunk_limit):
    for rng in seeded(80):
        job = Job(rng, overlapping=True)
        entries = job.any_entries()
        first, second = (
            {one.signature: chunking_of(one) for one in job.plan(job.layout(order))}
            for order in (entries, rng.sample(entries, len(entries)))
        )
        assert first == second


def test_sections_with_one_signature_have_the_same_bytes_in_the_same_chunks(chunk_limit):
    """A relay's reader takes the relay's staging copy for its own, with no further check."""
    for rng in seeded(40):
        job, seen = Job(rng), {}
        names = sorted({name.rstrip("'") for name in job.wholes})
        boxes = {name: any_box(rng, job.wholes[name].shape[:-1]) for name in names}
        for _ in range(4):
            aliases = [rng.choice(sorted({one, one + "'"} & job.wholes.keys())) for one in names]
            into = job.layout([(alias, boxes[alias.rstrip("'")], alias) for alias in aliases])
            for section in job.plan(into):
                content = [chunk.size for chunk in section.chunks], job.staged(section).tobytes()
                assert seen.setdefault(section.signature, content) == content


def test_a_tied_name_with_other_replicas_does_not_share_a_signature_with_other_chunks():
    first_stage = [block_of("norm", 10, 0), block_of("embed", 100, 1), block_of("head", 100, 1)]
    layouts = [first_stage, [block_of("head", 100, 0)]]
    (a,), (b,) = (
        _plan.make_plan(layouts, [block_of("norm", 10, 0), block_of(name, 100, 1)], [None, None])
        for name in ("embed", "head")
    )
    sizes = [[chunk.size for chunk in section.chunks] for section in (a, b)]
    assert a.signature != b.signature or sizes[0] == sizes[1]


def test_tensor_parallel_workers_share_a_section_of_the_tensors_that_all_need_whole():
    trainer = [block_of("replicated", 1000, 0), block_of("split", 4000, 1)]
    first, second = (
        {
            section.signature
            for section in _plan.make_plan(
                [trainer], [trainer[0], trainer[1]._replace(start=at, extents=(2000,))], [0, 0]
            )
        }
        for at in [(0,), (2000,)]
    )
    assert (len(first & second), len(first | second)) == (1, 3)


def test_the_ranks_take_turns(monkeypatch):
    monkeypatch.setattr(_plan, "_SMALLEST_CHUNK", 100)
    whole = block_of("w", 3000, 0)
    layouts = [[whole._replace(start=(1000 * rank,), extents=(1000,))] for rank in range(3)]
    (section,) = _plan.make_plan(layouts, [whole], [None])
    order = [chunk.ranks for chunk in section.chunks]
    assert sorted(order[:3]) == [(0,), (1,), (2,)]
    assert order == order[:3] * 10


# Which snapshot is overwritten


def test_a_rank_holds_one_more_than_keep_at_most_and_never_drops_the_complete_version():
    for rng in seeded(200):
        keep, held, complete = rng.randint(1, 4), [], None
        for version in range(30):
            older = [one for one in held if complete is not None and one < complete]
            protected = rng.choice([None, *older])
            victim = choose_victim(held, keep, complete, protected)
            if victim is not None:
                assert victim != complete
                assert len(held) >= keep
                held.remove(victim)
            held.append(version)
            assert len(held) <= keep + 1
            newer = [one for one in held if complete is None or one > complete]
            complete = rng.choice([complete, version, rng.choice(newer)])


@pytest.mark.parametrize("keep", [2, 3, 5])
def test_ranks_in_step_hold_the_last_versions_and_one_that_is_being_read(keep):
    for reading in None, 0:
        held = []
        for version in range(12):
            complete = held[-1] if held else None
            protected = None if reading == complete else reading
            if (victim := choose_victim(held, keep, complete, protected)) is not None:
                held.remove(victim)
            held.append(version)
        assert held == [*([] if reading is None else [reading]), *range(12 - keep, 12)]


# Relays


def address_on(host, ip="192.0.2.1"):
    return f"tx://secret@{ip}:1/{host:08x}00000000"


def test_relays_never_form_a_cycle():
    for rng in seeded(150):
        relays, tickets = Relays(rng.choice([1, 4, 128])), itertools.count()
        hosts = [rng.randrange(4) for _ in range(8)]
        ticket_of, reads_from, finished = {}, {}, set()
        for _ in range(80):
            client, action = rng.randrange(8), rng.choice("jjjjjfir")
            reads_from.pop(client, None)
            if action == "j":
                # A subscriber that starts a section again has released its earlier ticket.
                if client not in ticket_of or client in finished or rng.random() < 0.2:
                    ticket_of[client] = f"t{next(tickets)}" if rng.random() < 0.8 else None
                finished.discard(client)
                live = [ticket for ticket in ticket_of.values() if ticket]
                avoid = rng.choice([None, [], [], [], rng.sample(live, min(len(live), 1))])
                base = rng.choice([None, "old", "older"])
                address = address_on(hosts[client])
                relay = relays.join(str(client), address, ticket_of[client], base, avoid)
                assert relay is None or (avoid is not None and relay in {*live} - {*avoid})
                reads_from[client] = relay
            elif action == "f" and client in ticket_of:
                relays.finish(str(client))
                finished.add(client)
            elif action in "ir":
                (relays.interrupt if action == "i" else relays.remove)(str(client))
                if action == "r" or client not in finished:
                    ticket_of.pop(client, None)
                    finished.discard(client)
            owners = {ticket: owner for owner, ticket in ticket_of.items() if ticket}
            path = [client]
            while (owner := owners.get(reads_from.get(path[-1]))) is not None:
                assert owner not in path
                path.append(owner)


def test_the_trainer_and_each_host_carry_a_section_once():
    for rng in seeded(50):
        relays, hosts = Relays(128), [rng.randrange(8) for _ in range(24)]
        sent, received = Counter(), Counter()
        for client, host in enumerate(hosts):
            relay = relays.join(str(client), address_on(host), str(client), None, [])
            if (source := "trainer" if relay is None else hosts[int(relay)]) != host:
                sent[source] += 1
                received[host] += 1
        assert received == Counter(set(hosts))
        assert set(sent.values()) == {1}


def test_a_long_chain_branches():
    relays, depths = Relays(16), {None: 0}
    for client in map(str, range(256)):
        relay = relays.join(client, address_on(int(client)), client, None, [])
        depths[client] = depths[relay] + 1
    assert max(depths.values()) < 40


def test_a_relay_on_loopback_serves_only_its_own_host():
    relays = Relays(8)
    assert relays.join("a", address_on(1, "127.0.0.1"), "a", None, []) is None
    assert relays.join("b", address_on(2), None, None, []) is None
    assert relays.join("c", address_on(1), None, None, []) == "a"


def test_a_subscriber_that_wants_a_delta_crosses_hosts_only_to_a_relay_with_its_base():
    relays = Relays(8)
    assert relays.join("a", address_on(1), "a", None, []) is None
    assert relays.join("b", address_on(2), "b", "old", []) is None
    assert relays.join("c", address_on(3), "c", "old", []) == "b"
