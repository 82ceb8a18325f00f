"""JAX arrays on a GPU, for which there is no stand-in."""

import importlib.util

import numpy as np
import pytest

from tests.gpu import REAL
from tests.gpu.conftest import on_routes
from tests.gpu.delivery import deliver, each_way
from tests.support import gpu, tensors
from tests.support.gpu import CUPY, TORCH
from tests.support.tensors import LARGE

pytestmark = [
    pytest.mark.skipif(not REAL, reason="needs a GPU"),
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX for CUDA"),
    on_routes("auto", "nccl", "tcp"),
]

CASES = [(shape, dtype) for shape in [(), (0, 2), (700, 701)] for dtype in ["int8", "bfloat16"]]


def arrays():
    import jax.numpy as jnp

    return [(jnp.arange(int(np.prod(shape))) % 99).reshape(shape).astype(to) for shape, to in CASES]


@each_way
@pytest.mark.parametrize(("device", "platform"), [(None, "gpu"), ("cpu", "cpu")])
def test_arrays_arrive_as_they_were(a, b, device, platform, way):
    def check(got):
        for array, expected in zip(got, arrays(), strict=True):
            assert (type(array), array.dtype) == (type(expected), expected.dtype)
            assert array.device.platform == platform
            assert np.array_equal(array, expected)

    deliver(a, b, arrays, check, device=device, way=way)


def test_a_send_follows_the_computation_of_its_array(a, b):
    def computed_slowly():
        import jax

        start = jax.numpy.zeros(LARGE // 4, "int32")
        return jax.lax.fori_loop(0, 20_000, lambda _, counts: counts + 1, start)

    assert deliver(a, b, computed_slowly, lambda got: np.unique(got).tolist()).value == [20_000]


@pytest.mark.parametrize("place", [CUPY, TORCH])
def test_an_array_fills_a_tensor_of_another_library(a, b, place):
    def make():
        import jax

        return jax.device_put(tensors.numbered(1, LARGE).view("int32"))

    def into():
        return gpu.make(tensors.marked(LARGE).view("int32"), place)

    got = deliver(a, b, make, lambda got: tensors.number_of(gpu.read(got).view("int64")), into=into)
    assert got.value == 1


def test_a_buffer_can_be_donated_once_its_transfer_has_ended(a, b):
    def is_donated(array):
        import jax

        address = array.unsafe_buffer_pointer()
        return jax.jit(lambda x: x + 1, donate_argnums=0)(array).unsafe_buffer_pointer() == address

    def send(ep):
        import jax

        array = jax.numpy.arange(LARGE // 4, dtype="int32")
        ep.send(array, b.address)
        return is_donated(array)

    b.start(lambda ep: is_donated(ep.recv()))
    assert (a.run(send), b.result()) == (True, True)


def test_an_array_is_no_target(a):
    with pytest.raises(ValueError, match="JAX"):
        a.run(lambda ep: ep.irecv(into=arrays()))
