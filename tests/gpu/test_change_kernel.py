"""The kernel that finds changed words, and the libraries' calls that fill its buffers."""

import numpy as np
import pytest

from tensorxfer import _core
from tests.gpu.conftest import on_stand_in
from tests.gpu.test_graph_capture import assert_mode_is_restored
from tests.support import cuda, gpu
from tests.support.cuda.arrays import runtime
from tests.support.gpu import CUPY, address_of, make, read, side_stream
from tests.weights.test_delta_loops import mask_of, versions

SIZE = 1 << 16


def buffers(size=SIZE, density=0.01, place=CUPY):
    """Returns two versions and a mask with a guard byte after it, and the expected mask."""
    old, new = versions(size, density)
    mask = np.full(size // 16 + 1, 0xA5, np.uint8)
    return [make(array, place) for array in (old, new, mask)], [*mask_of(old, new), 0xA5]


def find_changes(arrays):
    _core.find_changes_on_gpu(arrays[0].device.id, *map(address_of, arrays), arrays[0].size)


def test_the_mask_has_a_bit_for_each_word_that_differs(spawn):
    def check(_):
        for size in (0, 64, 4096 + 64, 16384, 3 * 16384 + 64, 1 << 20):
            for density in (0, 0.01, 0.5, 1):
                arrays, expected = buffers(size, density)
                _core.find_changes_on_gpu(0, *map(address_of, arrays), size)
                np.testing.assert_array_equal(read(arrays[2]), expected)

    spawn().run(check)


def test_it_waits_for_no_stream_of_the_application(spawn):
    def check(_):
        arrays, _ = buffers()
        find_changes(arrays)
        with gpu.default_stream() as stream:
            assert gpu.overtakes(stream, lambda: find_changes(arrays))

    spawn().run(check)


def test_it_leaves_a_capture_and_the_capture_mode_alone(spawn):
    def check(_):
        arrays, expected = buffers()
        with side_stream() as stream, gpu.capturing(stream):
            find_changes(arrays)
            assert_mode_is_restored()
        np.testing.assert_array_equal(read(arrays[2]), expected)

    spawn(fresh=True).run(check)


def test_a_bad_address_or_size_is_refused(spawn):
    def check(_):
        arrays, _ = buffers()
        old, new, mask = map(address_of, arrays)
        on_host = np.zeros(SIZE, np.uint8)
        for arguments in [
            (old + 2, new, mask, 64),
            (old, new, mask, 48),
            (old, 0, mask, SIZE),
            (old, new, on_host.ctypes.data, SIZE),
            (old, new, mask, 2**64 - 64),
        ]:
            with pytest.raises(ValueError, match="bytes at address"):
                _core.find_changes_on_gpu(0, *arguments)
            assert_mode_is_restored()

    spawn().run(check)


@on_stand_in
def test_each_device_loads_the_kernel_once_and_has_finished_on_return(spawn):
    def check(_):
        for place in ("cupy:0", "cupy:1") * 2:
            arrays, expected = buffers(place=place)
            before = cuda.calls()
            find_changes(arrays)
            made = cuda.calls() - before
            assert made["cuLaunchKernel"] == made["cuStreamSynchronize"] == 1
            assert not [name for name in made if name.startswith("cuMem")]
            np.testing.assert_array_equal(read(arrays[2]), expected)
        assert cuda.calls()["cuModuleLoadData"] == 2

    spawn(fresh=True).run(check)


def values():
    return np.random.default_rng(0).normal(size=(6, 10)).astype(np.float32)


def test_cupy_queues_a_strided_cast_and_an_event_follows_it(spawn):
    def check(_):
        import cupy

        source, target = make(values()), make(np.zeros((5, 6), np.float16))
        events = []

        def queue():
            cupy.copyto(target, source.T[::-2], casting="unsafe")
            events.append(cupy.cuda.get_current_stream().record())

        with side_stream() as stream:
            assert gpu.overtakes(stream, queue)
            target.fill(0)
            gpu.delay(stream)
            queue()
        events[-1].synchronize()
        assert events[-1].done
        np.testing.assert_array_equal(read(target), values().T[::-2].astype(np.float16))

    spawn().run(check)


def test_torch_queues_copies_within_a_gpu_and_waits_for_those_to_the_host(spawn):
    def check(_):
        import torch

        host = torch.from_numpy(values())
        dtypes = torch.bfloat16, torch.float16, torch.float32, torch.float64
        source = torch.empty(6, 10, device="cuda:0")
        targets = [torch.empty(5, 6, dtype=dtype, device="cuda:0") for dtype in dtypes]
        results = [torch.empty(5, 6) for _ in dtypes]

        def queue():
            with torch.inference_mode():
                torch._foreach_copy_([source], [host], non_blocking=True)
                torch._foreach_copy_(targets, [source.T[::2]] * len(targets))

        with side_stream(gpu.TORCH) as stream:
            assert gpu.overtakes(stream, queue)
            gpu.delay(stream)
            torch.cuda.current_stream().record_event().synchronize()
            assert runtime.is_idle(0, stream)
            gpu.delay(stream)
            torch._foreach_copy_(results, targets)
        for result, dtype in zip(results, dtypes, strict=True):
            assert torch.equal(result, host.T[::2].to(dtype).float())

    spawn().run(check)
