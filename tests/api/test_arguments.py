"""Arguments, defaults, errors, the choice of route, and the accounts given of it."""

import json
import pickle
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest

import tensorxfer as tx
from tests.support.traffic import (
    LARGE,
    SMALL,
    await_stats,
    numbered,
    port_of,
    recv,
    secret_of,
    send,
)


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
def test_only_a_ticket_is_a_ticket(ep, call):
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


def test_importing_loads_no_array_library_but_numpy():
    check = "import sys, tensorxfer; print({'torch', 'jax', 'tensordict'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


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


def route_between(sender, receiver):
    sent = sender.isend(numbered(1, LARGE), receiver.address)
    sent.wait()
    receiver.recv()
    (route,) = sent.routes
    return route


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("auto", "auto", "shm"),
        ("auto", "tcp", "tcp"),
        ("tcp", "auto", "tcp"),
        ("auto", "shm", "shm"),
        (["tcp", "shm"], "auto", "tcp"),
        (("tcp", "shm"), "shm", "shm"),
        (["not-installed", "tcp"], "auto", "tcp"),
    ],
)
@pytest.mark.filterwarnings("ignore:The backend 'not-installed' is skipped")
def test_the_route_is_the_senders_first_choice_that_both_allow(ours, theirs, expected):
    with tx.Endpoint(ours) as a, tx.Endpoint(theirs) as b:
        assert route_between(a, b) == expected
        fetch = a.ifetch(b.publish(numbered(1)))
        fetch.wait()
        assert fetch.routes == {expected: SMALL}
        account = a.explain(b.address)
        assert f"host memory: {expected}" in account
        assert ("not shm" in account) == (expected == "tcp")


@pytest.mark.parametrize(("ours", "theirs"), [("shm", "tcp"), ("tcp", "shm")])
def test_a_backend_that_is_asked_for_by_name_does_not_fall_back(ours, theirs):
    with tx.Endpoint(ours) as a, tx.Endpoint(theirs) as b:
        with pytest.raises(tx.BackendUnavailable, match=ours):
            a.send("hello", b.address)
        with pytest.raises(tx.BackendUnavailable, match=ours):
            a.fetch(b.publish("hello"))
        assert "no route" in a.explain(b.address)


def test_explain_agrees_with_the_way_that_the_bytes_took(a, b, route):
    account = b.ep.explain(a.address)
    send(a, b, 1, LARGE)
    direct = b.ep.stats()["direct_copy_bytes"] == LARGE
    assert ("one direct copy" in account) == direct
    if route.backend == "shm" and not route.direct_copy:
        assert "process_vm_readv" in account
        assert not direct


def test_stats_count_what_happened_as_plain_json(a, b, route):
    send(a, b, 1)
    send(a, b, 2, LARGE)
    assert recv(b) == 1
    b.ep.fetch(a.ep.publish(numbered(3, LARGE)))
    nothing = {"shm": 0, "tcp": 0}
    sent = nothing | route.carrying(SMALL, LARGE, LARGE)
    await_stats(a, messages_sent=2, fetches_served=1, publications=1, bytes_sent=sent, failures=0)
    received = nothing | route.carrying(SMALL, LARGE)
    await_stats(b, messages_received=1, fetches=1, queued_messages=1, bytes_received=received)
    stats = b.ep.stats()
    assert json.loads(json.dumps(stats)) == stats


@pytest.mark.parametrize(("inline_bytes", "offered"), [(0, SMALL), (SMALL - 1, SMALL), (SMALL, 0)])
def test_inline_bytes_is_the_largest_tensor_that_is_not_offered(inline_bytes, offered):
    with tx.Endpoint(inline_bytes=inline_bytes) as ep:
        ep.send(numbered(1), ep.address)
        assert ep.stats()["pulled_early_bytes"] == offered
