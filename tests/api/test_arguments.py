"""Arguments, their defaults, and the error classes."""

import copy
import functools
import inspect
import pickle
import pydoc
import typing
import weakref
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import pytest

import tensorxfer as tx
from tests.support.messaging import port_of, route_between, secret_of
from tests.support.tensors import SMALL, numbered


@pytest.fixture
def ep():
    with tx.Endpoint(timeout=30) as endpoint:
        yield endpoint


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("backend", 3, TypeError),
        ("backend", [None], TypeError),
        ("backend", [], ValueError),
        ("backend", "carrier-pigeon", tx.BackendUnavailable),
        ("host", 127, TypeError),
        ("port", "80", TypeError),
        ("port", -1, ValueError),
        ("port", 65536, ValueError),
        ("token", 5, TypeError),
        ("token", "", ValueError),
        ("timeout", "soon", TypeError),
        ("timeout", -1, ValueError),
        ("timeout", float("nan"), ValueError),
        ("inline_bytes", 1.5, TypeError),
        ("inline_bytes", -1, ValueError),
        ("recv_budget", None, TypeError),
        ("recv_budget", -1, ValueError),
        ("partition_timeout", None, TypeError),
        ("partition_timeout", 0, ValueError),
        ("partition_timeout", float("nan"), ValueError),
    ],
)
def test_a_wrong_option_is_named(name, value, error):
    with pytest.raises(error, match=name):
        tx.Endpoint(**{name: value})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("address", 5, TypeError),
        ("address", b"127.0.0.1:1", TypeError),
        ("address", "", ValueError),
        ("address", "127.0.0.1", ValueError),
        ("address", "127.0.0.1:65536", ValueError),
        ("address", "http://127.0.0.1:1", ValueError),
        ("tag", None, TypeError),
        ("tag", 1.0, TypeError),
        ("tag", b"x", TypeError),
        pytest.param("tag", "x" * 10**6, ValueError, id="tag-long"),
        ("timeout", "soon", TypeError),
        ("timeout", -1, ValueError),
    ],
)
def test_a_wrong_argument_is_named_and_starts_nothing(ep, name, value, error):
    options = {"address": ep.address, name: value}
    address = options.pop("address")
    with pytest.raises(error, match=name):
        ep.send("hello", address, **options)
    with pytest.raises(error, match=name):
        ep.recv(address, **options)
    untouched = {"pending_transfers": 0, "connections": 0}
    assert untouched.items() <= ep.stats().items()


@pytest.mark.parametrize("call", ["fetch", "ifetch", "release"])
def test_a_call_that_takes_a_ticket_refuses_anything_else(ep, call):
    with pytest.raises(TypeError, match="ticket"):
        getattr(ep, call)(None)
    for text in ep.address, repr(ep.publish(1)):
        with pytest.raises(ValueError, match="ticket"):
            getattr(ep, call)(text)


def test_a_mangled_address_or_ticket_is_named_as_such(ep):
    def mangled(text):
        cuts = [text[:end] for end in range(len(text))]
        return cuts + [text[:at] + "\n" + text[at:] for at in range(1, len(text))]

    for address in mangled(str(ep.address)):
        with pytest.raises(ValueError, match="not an address"):
            ep.send(1, address)
    ticket = ep.publish(1)
    for text in mangled(str(ticket)):
        with pytest.raises(ValueError, match="not a ticket"):
            ep.fetch(text)
    assert ep.fetch(f" {ticket}\r\n") == 1


def test_arguments_may_be_numpy_scalars_plain_strings_and_infinity(ep):
    ep.send("hello", str(ep.address), tag=np.int64(3), timeout=np.float32(30))
    assert ep.recv(f"{ep.address}\n", tag=3, device="cpu", timeout=float("inf")) == "hello"


def test_a_wrong_device_consumes_nothing(ep):
    ep.send("hello", ep.address)
    with pytest.raises(ValueError, match="device"):
        ep.recv(device="abacus")
    assert ep.recv() == "hello"


def test_a_wrong_timeout_does_not_close(ep):
    with pytest.raises(ValueError, match="timeout"):
        ep.close(timeout=-1)
    assert ep.fetch(ep.publish("open")) == "open"


def test_an_address_is_a_string_that_pickles_and_an_endpoint_does_not(ep):
    assert isinstance(ep.address, str)
    assert {ep.address, str(ep.address), pickle.loads(pickle.dumps(ep.address))} == {ep.address}
    with pytest.raises(TypeError, match="address"):
        pickle.dumps(ep)


def test_the_environment_gives_defaults_and_arguments_override_them(monkeypatch):
    for name, value in {"BACKEND": "tcp", "HOST": "127.0.0.2", "TOKEN": "shared"}.items():
        monkeypatch.setenv(f"TENSORXFER_{name}", value)
    with tx.Endpoint() as a, tx.Endpoint("auto", host="127.0.0.1", token="own") as b:
        assert [urlsplit(one.address).hostname for one in (a, b)] == ["127.0.0.2", "127.0.0.1"]
        assert [route_between(one, one) for one in (a, b)] == ["tcp", "shm"]
        with tx.Endpoint(token="shared") as c:
            c.send("hello", f"127.0.0.2:{port_of(a.address)}")
        assert a.recv() == "hello"
        assert secret_of(a.address) != secret_of(b.address)


@pytest.mark.parametrize(
    ("error", "builtin"),
    [
        (tx.TransferError, Exception),
        (tx.TransferTimeout, TimeoutError),
        (tx.PeerLost, ConnectionError),
        (tx.Mismatch, ValueError),
        (tx.TicketExpired, Exception),
        (tx.Cancelled, Exception),
        (tx.Closed, Exception),
        (tx.Unauthorized, Exception),
        (tx.LimitExceeded, Exception),
        (tx.BackendUnavailable, Exception),
    ],
)
def test_errors_have_their_bases_and_pickle(error, builtin):
    loaded = pickle.loads(pickle.dumps(error("what happened")))
    assert (type(loaded), str(loaded)) == (error, "what happened")
    assert isinstance(loaded, tx.TransferError)
    assert isinstance(loaded, builtin)


def test_an_error_pickles_without_its_live_transfer(ep):
    with pytest.raises(tx.TransferTimeout) as caught:
        ep.irecv().wait(0)
    loaded = pickle.loads(pickle.dumps(caught.value))
    assert (str(loaded), loaded.transfer) == (str(caught.value), None)


@pytest.mark.parametrize(("inline_bytes", "offered"), [(0, SMALL), (SMALL - 1, SMALL), (SMALL, 0)])
def test_inline_bytes_is_the_largest_tensor_that_is_not_offered(inline_bytes, offered):
    with tx.Endpoint(inline_bytes=inline_bytes) as ep:
        ep.send(numbered(1), ep.address)
        assert ep.stats()["pulled_early_bytes"] == offered


# ---- send, recv and recv_from are built-in methods, which have to behave as Python's do ----

each_native_method = pytest.mark.parametrize("name", ["send", "recv", "recv_from"])


@each_native_method
def test_a_native_method_has_its_declared_signature_and_docstring(ep, name):
    method, unbound = getattr(ep, name), getattr(tx.Endpoint, name)
    bound_parameters = list(inspect.signature(method).parameters)
    assert list(inspect.signature(unbound).parameters) == ["self", *bound_parameters]
    assert typing.get_type_hints(method).keys() == {*bound_parameters, "return"}
    assert inspect.getdoc(method).splitlines()[0] in inspect.getsource(method)
    assert pickle.loads(pickle.dumps(unbound)) is copy.deepcopy(unbound) is unbound
    assert (method.__name__, method.__qualname__) == (name, f"Endpoint.{name}")
    assert method.__self__ is ep
    assert f"{name}(self, " in pydoc.plain(pydoc.render_doc(tx.Endpoint))


@pytest.mark.parametrize(
    ("name", "args", "options", "problem"),
    [
        ("send", (), {}, "missing.*'value'"),
        ("send", (1,), {}, "missing.*'to'"),
        ("send", (), {"to": "x"}, "missing.*'value'"),
        ("send", (1, "x", 0), {}, "positional"),
        ("send", (1, "x"), {"to": "x"}, "multiple values.*'to'"),
        ("send", (1, "x"), {"into": None}, "unexpected keyword.*'into'"),
        ("send", (1, "x"), {"\ud800": None}, "unexpected keyword"),
        ("recv", (None, 0), {}, "positional"),
        ("recv", (None,), {"source": None}, "multiple values.*'source'"),
        ("recv", (), {"share": True}, "unexpected keyword.*'share'"),
        ("recv_from", (None,) * 9, {}, "positional"),
        ("recv_from", (), {"tga": 1}, "unexpected keyword.*'tga'"),
    ],
    ids=ascii,
)
def test_a_call_that_does_not_fit_the_signature_is_a_type_error(ep, name, args, options, problem):
    with pytest.raises(TypeError, match=rf"{name}\(\).*{problem}"):
        getattr(ep, name)(*args, **options)
    assert ep.stats()["pending_transfers"] == 0


def test_every_parameter_can_be_passed_by_a_keyword_that_is_built_at_run_time(ep):
    def rebuilt(**options):
        return {"".join(list(name)): value for name, value in options.items()}

    ep.send(**rebuilt(timeout=..., share=0, tag="t", to=ep.address, value=numbered(1)))
    target = numbered(0)
    options = rebuilt(timeout=None, device=None, into=target, tag="t", source=ep.address)
    assert ep.recv(**options) is target


@pytest.mark.parametrize("share", [True, 1, np.True_, False, 0, None], ids=repr)
def test_share_is_taken_for_its_truth(ep, share):
    for send in ep.send, ep.isend:
        tensor = tx.empty(1, np.int64)
        tensor[0] = 1
        sent = send(tensor, ep.address, share=share)
        ep.recv()[0] = 2
        assert tensor[0] == (2 if share else 1), sent


def test_an_error_in_the_truth_of_share_is_raised_as_it_is(ep):
    with pytest.raises(ValueError, match="ambiguous"):
        ep.send(1, ep.address, share=np.ones(2))


def test_a_native_method_can_be_called_through_the_class(ep):
    tx.Endpoint.send(ep, "first", ep.address)
    functools.partial(tx.Endpoint.send, ep, to=ep.address)("second")
    assert (tx.Endpoint.recv(ep), tx.Endpoint.recv_from(ep).value) == ("first", "second")
    for wrong, error in ((), TypeError), ((None,), AttributeError):
        with pytest.raises(error):
            tx.Endpoint.recv(*wrong)


@each_native_method
def test_an_endpoint_that_was_never_initialised_raises(name):
    with pytest.raises(AttributeError):
        getattr(tx.Endpoint.__new__(tx.Endpoint), name)(*([1, "x"] if name == "send" else []))


def test_a_subclass_overrides_wraps_and_inherits_the_native_methods():
    class Doubling(tx.Endpoint):
        receive = tx.Endpoint.recv

        @functools.wraps(tx.Endpoint.send)
        def send(self, value, to, **options):
            super().send(2 * value, to, **options)

    with Doubling(timeout=30) as ep:
        for value in 1, 2:
            ep.send(value, ep.address, tag=5)
        assert (ep.recv(tag=5), ep.receive(tag=5)) == (2, 4)


@each_native_method
@pytest.mark.parametrize("autospec", [None, True], ids=["plain", "autospec"])
def test_a_native_method_can_be_patched_on_an_endpoint_and_on_the_class(ep, name, autospec):
    args = (1, "x") if name == "send" else ("x",)
    for target in ep, tx.Endpoint:
        with mock.patch.object(target, name, autospec=autospec, return_value="mocked") as patched:
            assert getattr(ep, name)(*args, tag=3) == "mocked"
        receiver = [ep] if autospec and target is tx.Endpoint else []
        patched.assert_called_once_with(*receiver, *args, tag=3)
    ep.send("real", ep.address)
    assert ep.recv() == "real"


def test_a_mock_of_an_endpoint_checks_the_arguments_of_the_native_methods():
    fake = mock.create_autospec(tx.Endpoint, instance=True)
    fake.send(1, "x", tag=2)
    fake.recv()
    fake.send.assert_called_once_with(1, to="x", tag=2)
    with pytest.raises(TypeError):
        fake.send(1)


def test_a_bound_native_method_keeps_its_endpoint_and_no_argument_alive():
    endpoint = tx.Endpoint(timeout=30)
    send, recv, address, alive = (
        endpoint.send,
        endpoint.recv,
        endpoint.address,
        weakref.ref(endpoint),
    )
    del endpoint
    tensor = numbered(1)
    argument = weakref.ref(tensor)
    send(tensor, address)
    recv(into=tensor)
    del tensor, send, recv
    assert (argument(), alive()) == (None, None)


@each_native_method
def test_a_native_method_raises_closed_after_close(ep, name):
    ep.close()
    with pytest.raises(tx.Closed):
        getattr(ep, name)(*([1, ep.address] if name == "send" else []))
