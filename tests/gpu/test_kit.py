"""The other tests can fail only if these hazards are real, on the stand-ins as on a GPU."""

import pytest

from tests.gpu import kit
from tests.gpu.kit import CUPY, TORCH, marked, numbered
from tests.support.traffic import LARGE

pytestmark = pytest.mark.parametrize("place", [CUPY, TORCH])


def test_a_reader_that_does_not_wait_sees_the_old_values(spawn, place):
    def write_and_read(_):
        source, seen = numbered(1, LARGE, place), []

        def race():
            target = targets.pop()
            target[...] = source
            with kit.default_stream(place):
                seen.append(kit.is_marked(target))

        targets = [marked(LARGE, place) for _ in range(4)]
        with kit.side_stream(place) as stream:
            return kit.overtakes(stream, race) and seen[-1]

    assert spawn().run(write_and_read)


def test_a_freed_block_is_reused_at_once(spawn, place):
    def addresses(_):
        return {kit.address_of(marked(LARGE, place)) for _ in range(3)}

    assert len(spawn().run(addresses)) == 1
