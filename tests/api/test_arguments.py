"""Arguments, their defaults, and the error classes."""

import pickle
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
    copy = pickle.loads(pickle.dumps(error("what happened")))
    assert (type(copy), str(copy)) == (error, "what happened")
    assert isinstance(copy, tx.TransferError)
    assert isinstance(copy, builtin)


def test_an_error_pickles_without_its_live_transfer(ep):
    with pytest.raises(tx.TransferTimeout) as caught:
        ep.irecv().wait(0)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.transfer) == (str(caught.value), None)


@pytest.mark.parametrize(("inline_bytes", "offered"), [(0, SMALL), (SMALL - 1, SMALL), (SMALL, 0)])
def test_inline_bytes_is_the_largest_tensor_that_is_not_offered(inline_bytes, offered):
    with tx.Endpoint(inline_bytes=inline_bytes) as ep:
        ep.send(numbered(1), ep.address)
        assert ep.stats()["pulled_early_bytes"] == offered
