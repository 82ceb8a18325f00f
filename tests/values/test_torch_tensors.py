"""torch's special tensors: lazy views, subclasses, copy-on-write, and those with no memory."""

import pytest
import torch

from tests.support import remote
from tests.support.storages import LARGE, LOSSES, each, each_size
from tests.support.values import (
    WAYS,
    assert_same,
    complex_counting,
    counting,
    deliver,
    model,
    noise,
)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("count", [6, 150_000])
def test_lazy_views_arrive_with_their_visible_values(a, b, count, way):
    def views():
        value = [counting(count)._neg_view(), counting(count).bfloat16()._neg_view()]
        for dtype in (torch.complex32, torch.complex64, torch.complex128):
            z = complex_counting(count, dtype)
            value += [z, z.conj(), z.conj().imag, z._neg_view(), z.view(2, -1).mH]
        return [*value, z.conj()._neg_view()]

    def check(got):
        assert not any(tensor.is_conj() or tensor.is_neg() for tensor in got)
        assert_same(got, views())

    deliver(a, b, views, check, way=way)


class Tagged(torch.Tensor):
    """A subclass that holds its own data."""


def test_parameters_and_subclasses_arrive_as_detached_tensors(a, b):
    def make():
        weight = torch.nn.Parameter(counting(6))
        return [weight, weight * 2, counting(6).as_subclass(Tagged).requires_grad_()]

    def check(got):
        assert {(type(one), one.requires_grad) for one in got} == {(torch.Tensor, False)}
        assert_same(got, [counting(6), counting(6) * 2, counting(6)])

    deliver(a, b, make, check)


def test_a_default_device_does_not_capture_received_tensors(a, b):
    def make():
        return [counting(3), torch.empty(0, 2), noise("torch", 3, dtype="bits16")]

    def receive(ep):
        with torch.device("meta"):
            got = ep.recv()
        assert_same(got, make())

    a.run(lambda ep: ep.send(make(), b.address))
    b.run(receive)


class Wrapper(torch.Tensor):
    """Built as DTensor is: a shape and a dtype, with the data in an attribute."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return cls(function(args[0].inner, *args[1:], **(kwargs or {})))


def fake(use):
    from torch._subclasses import FakeTensorMode

    use(FakeTensorMode().from_tensor(counting(4)))


def after(name, view=lambda tensor: tensor):
    def call(use):
        tensor = counting(4)
        shown = view(tensor)
        LOSSES[name](tensor)
        use(shown)

    return call


def inside(transform):
    return lambda use: transform(lambda x: (use(x), x.sum())[1])(torch.ones(4, 4))


WITHOUT_MEMORY = {
    "freed": after("freed"),
    "freed-view": after("freed", lambda tensor: tensor[2:]),
    "shrunk": after("shrunk"),
    "shrunk-view": after("shrunk", lambda tensor: tensor[1::2]),
    "shrunk-adapter": after("shrunk", lambda tensor: tensor.view(torch.bits16)),
    "wrapper": lambda use: use(Wrapper(counting(4))),
    "wrapper-parameter": lambda use: use(torch.nn.Parameter(Wrapper(counting(4)))),
    "fake": fake,
    "zero-tensor": lambda use: use(torch._efficientzerotensor(4)),
    "vmap": inside(torch.func.vmap),
    "grad": inside(torch.func.grad),
    "functionalize": inside(torch.func.functionalize),
}


def refuse_tensor_without_memory(ep, name):
    def use(tensor):
        with pytest.raises(TypeError, match=r'value\["x"\] is a'):
            ep.send({"x": tensor}, ep.address)
        with pytest.raises(TypeError, match=r'value\["x"\] is a'):
            ep.publish({"x": tensor})
        with pytest.raises((TypeError, ValueError), match=r'into\["x"\] is a'):
            ep.irecv(into={"x": tensor})

    WITHOUT_MEMORY[name](use)


@each(WITHOUT_MEMORY)
def test_a_tensor_with_no_memory_is_refused(spawn, name):
    spawn().open().run(refuse_tensor_without_memory, name)


def receive_into_lazy_clones(a, b, count):
    def into():
        remote.kept.originals = [torch.zeros(count), torch.zeros(count)]
        clones = [original._lazy_clone() for original in remote.kept.originals]
        remote.kept.bystanders = [remote.kept.originals[0], clones[1]]
        return [clones[0], remote.kept.originals[1]]

    def make():
        return [counting(count)._lazy_clone(), counting(count, 9)]

    def check(got):
        assert_same(got, make())
        assert_same(remote.kept.bystanders, [torch.zeros(count)] * 2)

    deliver(a, b, make, check, into=into)


@each_size
def test_a_write_to_a_copy_on_write_tensor_leaves_its_clone_alone(a, b, count):
    receive_into_lazy_clones(a, b, count)


@each_size
def test_inference_tensors(a, b, count):
    make = torch.inference_mode()(counting)

    def receive(ep):
        with torch.inference_mode():
            assert_same(ep.recv(into=torch.zeros(count)), counting(count))

    deliver(a, b, lambda: make(count), into=lambda: make(count, -9))
    a.run(lambda ep: ep.send(make(count), b.address))
    b.run(receive)


@pytest.mark.slow
def test_a_torch_with_no_exchange_table(spawn):
    def remove_table(_):
        del torch.Tensor.__dlpack_c_exchange_api__

    def assert_table_unused(_):
        from tensorxfer._values.arrays.torch import EXCHANGE_TABLE

        assert EXCHANGE_TABLE is None

    def make():
        z = complex_counting(LARGE)
        return [model(0).state_dict(), z.conj(), z.conj().imag, z.view(4, -1).T, torch.empty(0, 2)]

    def zeros():
        return [model(1).state_dict(), *(tensor.zero_() for tensor in make()[1:])]

    old = spawn(fresh=True)
    old.run(remove_table)
    for backend in ("shm", "tcp"):
        old.open(backend)
        new = spawn().open(backend)
        for a, b in [(old, new), (new, old)]:
            deliver(a, b, make)
            deliver(a, b, make, into=zeros, way="fetch")
        receive_into_lazy_clones(new, old, LARGE)
    for name in WITHOUT_MEMORY:
        old.run(refuse_tensor_without_memory, name)
    old.run(assert_table_unused)
