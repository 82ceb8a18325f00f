"""The native loops that find, encode and apply deltas, compared with NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorxfer import _core

LONGEST_GAP = 0xFFFF
LARGEST = np.iinfo(np.int64).max


def zeros(size, dtype=np.uint8):
    return np.zeros(size, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def versions(size, density, seed=0):
    """Returns two buffers in which about that share of the bytes differ, each in one bit."""
    random = np.random.default_rng(seed)
    old = random.integers(0, 256, size, np.uint8)
    flips = (random.random(size) < density) << random.integers(0, 8, size)
    return read_only(old), read_only(old ^ flips.astype(np.uint8))


def mask_of(old, new):
    return read_only(np.packbits(old.view("u2") != new.view("u2"), bitorder="little"))


def table_of(*spans):
    return read_only(np.array(spans, np.int64).reshape(-1, 4))


def expected_entries(changed_bytes, packed):
    values = np.pad(packed, (0, len(packed) % 2)).view("u2")
    entries, following = [], 0
    for word in np.unique(np.flatnonzero(changed_bytes) // 2).tolist():
        while following <= word:
            gap = min(word - following, LONGEST_GAP)
            entries.append(gap | int(values[following + gap]) << 16)
            following += gap + 1
    return entries


def check_round_trip(old, new, spans):
    """Returns the entries, having checked them and that they fit no smaller array."""
    runs = [
        start + row * pitch + np.arange(width)
        for start, pitch, rows, width in spans
        for row in range(rows)
    ]
    offsets = np.concatenate([zeros(0, int), *runs])
    mask, table, packed = mask_of(old, new), table_of(*spans), read_only(new[offsets])
    changed_words = old.view("u2") != new.view("u2")
    expected = expected_entries(changed_words[offsets // 2], packed)

    entries = zeros(len(expected), np.uint32)
    assert _core.encode_delta(mask, table, packed, entries) == len(expected)
    assert entries.tolist() == expected
    if expected:
        too_few = zeros(len(expected), np.uint32)
        assert _core.encode_delta(mask, table, packed, too_few[:-1]) == -1
        assert too_few[-1] == 0

    guarded = np.append(old[offsets], np.uint8(0xA5))
    assert _core.apply_delta(read_only(entries), guarded[:-1])
    np.testing.assert_array_equal(guarded, np.append(packed, 0xA5))
    return expected


@st.composite
def spans_within(draw, size):
    start = draw(st.integers(0, size))
    width = draw(st.integers(0, size - start) | st.integers(0, min(3, size - start)))
    pitch = draw(st.just(width) | st.integers(0, 150))
    most_rows = (size - start - width) // pitch + 1 if pitch else 3
    return start, pitch, draw(st.integers(0, most_rows)), width


@pytest.mark.parametrize("misalignment", [0, 1])
def test_the_mask_has_a_bit_for_each_word_that_differs(misalignment):
    for size in (0, 64, 192, 1 << 16):
        for density in (0, 0.01, 0.5, 1):
            old, new = (each[misalignment:] for each in versions(size + misalignment, density))
            guarded = np.full(size // 16 + 2, 0xA5, np.uint8)
            _core.find_changes(old, new, guarded[1:-1])
            np.testing.assert_array_equal(guarded, [0xA5, *mask_of(old, new), 0xA5])


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data(), st.integers(1, 40), st.sampled_from([0, 0.02, 0.3, 1]), st.integers(0, 99))
def test_a_delta_holds_exactly_the_changed_words_of_any_spans(data, mask_size, density, seed):
    size = 16 * mask_size
    spans = data.draw(st.lists(spans_within(size), max_size=5))
    check_round_trip(*versions(size, density, seed), spans)


@pytest.mark.parametrize(
    ("gap", "count"), [(65535, 1), (65536, 2), (65537, 2), (131071, 2), (131072, 3)]
)
def test_a_long_gap_is_bridged_by_unchanged_words(gap, count):
    old, _ = versions(1 << 20, 0)
    new = old.copy()
    new[[2 * gap, 2 * (2 * gap + 1)]] ^= 1
    assert len(check_round_trip(old, new, [(0, 0, 1, len(old))])) == 2 * count


@pytest.mark.parametrize("sizes", [(32, 32, 2), (64, 128, 4), (128, 64, 8), (64, 64, 3), (0, 0, 1)])
def test_buffers_of_the_wrong_sizes_are_not_compared(sizes):
    with pytest.raises(ValueError, match="cannot be compared"):
        _core.find_changes(*map(zeros, sizes))


def test_a_span_outside_the_mask_is_refused():
    for span in [
        (-1, 0, 1, 8),
        (8, -4, 2, 4),
        (0, 0, -1, -8),
        (57, 0, 1, 8),
        (0, 61, 2, 4),
        (LARGEST, 0, 1, 8),
        (0, LARGEST, 2, 4),
        (0, 1 << 62, 5, 1),
        (LARGEST, LARGEST, LARGEST, LARGEST),
    ]:
        with pytest.raises(ValueError, match="outside the 64 bytes"):
            _core.encode_delta(zeros(4), table_of(span), zeros(8), zeros(4, np.uint32))


def test_spans_must_add_up_to_the_packed_bytes():
    wraps_around_to_8 = (0, 0, (1 << 61) + 1, 8)
    for spans in [[], [(0, 0, 1, 7)], [(0, 0, 1, 8), (0, 0, 1, 1)], [wraps_around_to_8]]:
        with pytest.raises(ValueError, match="do not add up"):
            _core.encode_delta(zeros(4), table_of(*spans), zeros(8), zeros(4, np.uint32))
    with pytest.raises(ValueError, match="needs 4"):
        _core.encode_delta(zeros(4), zeros((4, 3), np.int64), zeros(0), zeros(4, np.uint32))


def test_the_rows_of_an_empty_span_are_not_walked():
    spans = table_of((0, 1, LARGEST, 0))
    assert _core.encode_delta(zeros(4), spans, zeros(0), zeros(0, np.uint32)) == 0


@pytest.mark.parametrize(("size", "gaps"), [(0, [0]), (4, [2]), (4, [0, 0, 0]), (5, [0, 2])])
def test_an_entry_outside_the_chunk_writes_nothing(size, gaps):
    chunk = zeros(size)
    assert not _core.apply_delta(np.array(gaps, np.uint32) | np.uint32(0xFFFF0000), chunk)
    assert not chunk.any()


def test_arrays_are_never_converted():
    entries = zeros(1, np.uint32)
    for chunk in (zeros(8)[::2], zeros(8, np.int8), zeros((2, 4)), read_only(zeros(8))):
        with pytest.raises(TypeError):
            _core.apply_delta(entries, chunk)
    with pytest.raises(ValueError, match="not aligned"):
        _core.apply_delta(zeros(9)[1:].view(np.uint32), zeros(8))
