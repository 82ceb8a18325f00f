"""The registration cache against a model, with no backend, thread or real memory.

The model is a list in the order of last use. The rules that keep memory safe do not rest on it:
they are checked against what the backends have registered.
"""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tensorxfer.memory import cache

# Small numbers, so that ranges often touch, and sizes often just meet a limit.
ADDRESSES = range(100, 160)
LARGEST_UNREGISTERED = 2
MOST_ENTRIES = 4


def within(inner, outer):
    return outer.start <= inner.start and inner.stop <= outer.stop


def overlap(one, other):
    return one.start < other.stop and other.start < one.stop


def part_of(span, random):
    start = random.choice([span.start, random.choice(span)])
    return range(start, random.choice([span.stop, random.randint(start + 1, span.stop)]))


class Watch:
    pass


@dataclass(eq=False)
class Block:
    """An allocation. Once freed, it keeps its addresses only for as long as it is watched."""

    span: range
    watchable: bool
    freed: bool = False
    watches: weakref.WeakSet = field(default_factory=weakref.WeakSet)


@dataclass(eq=False)
class Tensor:
    """It keeps a `window` of its block alive: all of it, or the part that a buffer exposes."""

    block: Block
    window: range
    watchable: bool
    span: range

    def allocation(self, _):
        return self.window.start, len(self.window), self.watchable

    def watch(self, _):
        assert self.watchable
        self.block.watches.add(watch := Watch())
        return watch


class Backend:
    def __init__(self, blocks):
        self.spans = []
        self.refuses = False
        self.faults = []  # the cache would swallow an assertion
        self._blocks = blocks

    def register(self, address, size):
        if self.refuses:
            raise RuntimeError("no more")
        self.spans.append(span := range(address, address + size))
        return span, b"key"

    def deregister(self, span):
        if span not in self.spans:
            self.faults.append(f"{span} was not registered")
        if not any(within(span, block.span) for block in self._blocks()):
            self.faults.append(f"{span} was deregistered after its memory had gone")
        self.spans.remove(span)


@dataclass(eq=False)
class Entry:
    span: range
    watched: bool
    users: int = 0
    freed: bool = False
    backends: set = field(default_factory=set)


class Model:
    def __init__(self, limit, pin_state):
        self.limit, self.pin_state = limit, pin_state
        self.entries = []
        self.hits = self.misses = self.evictions = 0
        self.last_refusal = ""

    def acquire(self, backend, tensor, total):
        entry = next((entry for entry in self.entries if within(tensor.span, entry.span)), None)
        if entry and not entry.watched and not within(entry.span, tensor.window):
            return "overlap"
        entry = entry or self.add(tensor, total)
        if isinstance(entry, str):
            return entry
        entry.users += 1
        if backend in entry.backends:
            self.hits += 1
            return entry
        if self.pin_state(entry.span.start, len(entry.span)) == "partial":
            self.release(entry)
            return "partly_pinned"
        self.misses += 1
        if backend.refuses:
            self.last_refusal = "no more"
            self.release(entry)
            return "refused"
        entry.backends.add(backend)
        return entry

    def add(self, tensor, total):
        span = tensor.window if tensor.watchable or 4 * total >= len(tensor.window) else tensor.span
        if len(span) <= LARGEST_UNREGISTERED:
            return "small"
        if any(overlap(span, entry.span) for entry in self.entries):
            return "overlap"

        def fits_beside(entries):
            size = len(span) + sum(len(entry.span) for entry in entries)
            return size <= self.limit and len(entries) < MOST_ENTRIES

        if not fits_beside([entry for entry in self.entries if entry.users]):
            return "over_limit"
        while not fits_beside(self.entries):
            self.entries.remove(next(entry for entry in self.entries if not entry.users))
            self.evictions += 1
        self.entries.append(Entry(span, tensor.watchable))
        return self.entries[-1]

    def release(self, entry):
        entry.users -= 1
        self.entries.sort(key=lambda other: other is entry)
        self.tidy()

    def on_freed(self, address):
        for entry in self.entries:
            entry.freed |= entry.span.start == address
        self.tidy()

    def forget(self, backend):
        for entry in self.entries:
            entry.backends.discard(backend)
        self.tidy()

    def tidy(self):
        self.entries = [
            entry
            for entry in self.entries
            if entry.users or (entry.watched and entry.backends and not entry.freed)
        ]


@dataclass(eq=False)
class Use:
    backend: Backend
    tensor: Tensor
    registration: cache.Registration
    modelled: Entry


class Machine(RuleBasedStateMachine):
    @initialize(limit=st.sampled_from([12, 24, 36, 60]), random=st.randoms(use_true_random=True))
    def start(self, limit, random):
        self.random = random
        self.blocks, self.uses = [], []
        self.notices = []  # of frees, which reach the cache late
        self.pinned = range(0)  # by another party
        self.backends = [Backend(self.mapped), Backend(self.mapped)]
        self.model = Model(limit, self.pin_state)
        self.cache = cache.Cache(self.pin_state)
        self.cache.limit = limit
        self.allocate()

    def mapped(self):
        return [block for block in self.blocks if not block.freed or block.watches]

    def living(self):
        return [block for block in self.blocks if not block.freed]

    def pin_state(self, address, size):
        span = range(address, address + size)
        if within(span, self.pinned):
            return "full"
        return "partial" if overlap(span, self.pinned) else "none"

    @rule()
    def allocate(self):
        """First fit, so that blocks touch and addresses are soon reused."""
        self.blocks = self.mapped()
        for _ in range(4):
            size = self.random.choice([2, 3, 6, 6, 7, 12, 12, 16])
            for start in ADDRESSES[:-size]:
                span = range(start, start + size)
                if not any(overlap(span, block.span) for block in self.blocks):
                    self.blocks.append(Block(span, watchable=self.random.random() < 0.7))
                    break

    @precondition(lambda self: self.living())
    @rule()
    def free(self):
        """A watched block may be freed while it is in use, as by torch's resize_."""
        block = self.random.choice(self.living())
        if block.watches or not any(use.tensor.block is block for use in self.uses):
            block.freed = True
            if block.watches:
                self.notices.append(block.span.start)

    @precondition(lambda self: self.notices)
    @rule()
    def hear_of_a_free(self):
        address = self.notices.pop(0)
        self.cache.on_freed(address)
        self.model.on_freed(address)

    @rule()
    def pin_something_else(self):
        self.pinned = part_of(self.random.choice(self.blocks).span, self.random)

    @precondition(lambda self: self.living())
    @rule()
    def acquire(self):
        random = self.random
        backend, block = random.choice(self.backends), random.choice(self.living())
        backend.refuses = random.random() < 0.1
        watchable = block.watchable and random.random() < 0.8
        window = block.span if watchable else part_of(block.span, random)
        tensor = Tensor(block, window, watchable, span := part_of(window, random))
        total = len(span) + random.choice([0, 0, 1, 100])

        found = self.cache.acquire(backend, span.start, len(span), tensor, 0, total)
        expected = self.model.acquire(backend, tensor, total)
        if isinstance(expected, str):
            assert found == expected
        else:
            assert found.handle == expected.span
            self.uses.append(Use(backend, tensor, found, expected))

    @precondition(lambda self: self.uses)
    @rule()
    def release(self):
        self.end(self.random.choice(self.uses))

    @precondition(lambda self: self.living())
    @rule()
    def transfer(self):
        earlier = len(self.uses)
        for _ in range(4):
            self.acquire()
            self.check()
        for use in self.uses[earlier:]:
            self.end(use)

    @rule()
    def close_a_backend(self):
        if self.random.random() < 0.3:  # or the cache would seldom fill
            self.close(self.random.choice(self.backends))

    def end(self, use):
        self.uses.remove(use)
        self.cache.release(use.registration.entry)
        self.model.release(use.modelled)

    def close(self, backend):
        for use in [use for use in self.uses if use.backend is backend]:
            self.end(use)
        self.cache.forget(backend)
        self.model.forget(backend)
        assert not backend.spans

    @invariant()
    def check(self):
        self.check_safety()
        self.check_against_the_model()

    def check_safety(self):
        spans = {span for backend in self.backends for span in backend.spans}
        assert sum(map(len, spans)) == len(set().union(*spans)) <= self.cache.limit
        watched = {block.span for block in self.blocks if block.watches}
        used = {use.registration.handle for use in self.uses}
        assert watched <= spans, "memory is held for no registration"
        assert spans <= watched | used, "a registration may outlive its memory"
        for use in self.uses:
            span = use.registration.handle
            assert span in use.backend.spans
            assert within(use.tensor.span, span)
            assert span in watched or within(span, use.tensor.window)
        assert not any(backend.faults for backend in self.backends)

    def check_against_the_model(self):
        model = self.model
        for backend in self.backends:
            expected = [entry.span for entry in model.entries if backend in entry.backends]
            assert Counter(backend.spans) == Counter(expected)
        counters = {
            "cache_hits": model.hits,
            "cache_misses": model.misses,
            "cache_evictions": model.evictions,
            "registered_bytes": sum(len(entry.span) for entry in model.entries),
            "last_refusal": model.last_refusal,
        }
        assert counters.items() <= self.cache.stats().items()


@mock.patch.multiple(cache, LARGEST_UNREGISTERED=LARGEST_UNREGISTERED, MOST_ENTRIES=MOST_ENTRIES)
def test_the_cache_behaves_as_its_model():
    run_state_machine_as_test(Machine, settings=settings(max_examples=150, stateful_step_count=80))
