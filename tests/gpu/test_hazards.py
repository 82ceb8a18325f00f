"""The hazards that the other GPU tests rely on are real, on the stand-ins as on a GPU."""

import pytest

from tests.support import gpu
from tests.support.gpu import CUPY, TORCH, marked, numbered
from tests.support.tensors import LARGE

pytestmark = pytest.mark.parametrize("place", [CUPY, TORCH])


def test_a_reader_that_does_not_wait_sees_the_old_values(spawn, place):
    def write_and_read(_):
        source, seen = numbered(1, LARGE, place), []

        def race():
            target = targets.pop()
            target[...] = source
            with gpu.default_stream(place):
                seen.append(gpu.is_marked(target))

        targets = [marked(LARGE, place) for _ in range(4)]
        with gpu.side_stream(place) as stream:
            return gpu.overtakes(stream, race) and seen[-1]

    assert spawn().run(write_and_read)


def test_a_freed_block_is_reused_at_once(spawn, place):
    def addresses(_):
        return {gpu.address_of(marked(LARGE, place)) for _ in range(3)}

    assert len(spawn().run(addresses)) == 1
