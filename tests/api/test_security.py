"""Authentication: a connection without the secret gets nothing, and the secret is never shown."""

import contextlib
import pickle
import random
import resource
import socket
import struct
import threading
import traceback

import pytest

import tensorxfer as tx
from tests.support.messaging import PROTOCOL, greeting, port_of, recv, secret_of, send
from tests.support.processes import eventually, mapped_bytes
from tests.support.relay import Relay
from tests.support.tensors import LARGE, number_of, numbered


def with_secret(address_or_ticket, secret):
    return str(address_or_ticket).replace(secret_of(address_or_ticket), secret)


@pytest.mark.parametrize("connected", [False, True], ids=["unconnected", "connected"])
def test_a_wrong_secret_gets_nothing(a, b, connected):
    ticket = b.ep.publish("private")
    if connected:
        a.ep.send(a.ep.fetch(ticket), b.address, tag="connect")
    with pytest.raises(tx.Unauthorized):
        a.ep.send("forged", with_secret(b.address, "0" * 32))
    with pytest.raises(tx.Unauthorized):
        a.ep.fetch(with_secret(ticket, "0" * 32))
    send(a, b, 1)
    assert recv(b) == 1


@pytest.mark.parametrize("connected", [False, True], ids=["unconnected", "connected"])
def test_a_ticket_grants_only_its_own_fetch(a, b, connected):
    granted, other = b.ep.publish("granted"), b.ep.publish("other")
    if connected:
        assert a.ep.fetch(granted) == "granted"
    with pytest.raises(tx.Unauthorized):
        a.ep.fetch(with_secret(other, secret_of(granted)))
    with pytest.raises(tx.Unauthorized):
        a.ep.send("forged", with_secret(b.address, secret_of(granted)))
    fetch = a.keep(lambda ep: ep.ifetch(granted))
    assert fetch.wait() == "granted"
    assert secret_of(b.address) not in f"{granted} {a.run(lambda _: fetch.peer)}"


def test_a_bad_ticket_does_not_fail_a_good_one_that_waits_with_it(a, b):
    good = b.ep.publish("value")
    b.pause()
    bad_fetch = a.keep(lambda ep: ep.ifetch(with_secret(good, "0" * 32)))
    good_fetch = a.keep(lambda ep: ep.ifetch(good))
    b.resume()
    assert good_fetch.wait() == "value"
    with pytest.raises(tx.Unauthorized):
        bad_fetch.wait()


def test_endpoints_that_share_a_token_reach_each_other_by_host_and_port(peer, route):
    a, b = peer(token="shared"), peer(token=b"shared\n")
    a.ep.send(numbered(1, LARGE), f"127.0.0.1:{port_of(b.address)}")
    receive = b.keep(lambda ep: ep.irecv(f"127.0.0.1:{port_of(a.address)}"))
    assert number_of(receive.wait()) == 1
    assert b.run(lambda _: (receive.peer, receive.routes)) == (a.address, {route.backend: LARGE})


@pytest.mark.parametrize(("at_a", "at_b"), [("x", "y"), (None, "y"), ("x", None), (None, None)])
def test_host_and_port_are_not_enough_without_the_token(at_a, at_b):
    with tx.Endpoint(token=at_a) as a, tx.Endpoint(token=at_b) as b:
        with pytest.raises(tx.Unauthorized, match="token"):
            a.send("forged", f"127.0.0.1:{port_of(b.address)}")
        a.send("by address", b.address)
        assert b.recv() == "by address"


def answer_to(endpoint, greeting):
    """Returns all that an endpoint sends on a connection before it closes the connection."""
    answer = b""
    with socket.create_connection(("127.0.0.1", port_of(endpoint.address)), 30) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(greeting)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionError):
            while chunk := connection.recv(4096):
                answer += chunk
    return answer


def test_a_malformed_handshake_is_refused(spawn):
    a, b = spawn().open("tcp"), spawn().open("tcp")
    rng = random.Random(4)
    junk = [b"", b"TX", b"GET / HTTP/1.1\r\n\r\n", rng.randbytes(10**5), greeting(b"", size=65535)]
    junk += [greeting(bytes([status]) + rng.randbytes(60)) for status in (1, 7, 11, 255)]
    junk += [greeting(bytes(size)) + greeting(b"\0" + rng.randbytes(size)) for size in range(80)]
    for one in junk:
        assert secret_of(b.address).encode() not in answer_to(b, one)
    assert b.ep.stats()["refused_connections"] == len(junk)
    send(a, b, 1)
    assert recv(b) == 1


@pytest.mark.slow
def test_silent_connections_block_nobody_and_are_closed(spawn):
    slow = spawn().open("tcp")
    with tx.Endpoint("tcp") as a, tx.Endpoint("tcp") as b, contextlib.ExitStack() as stack:
        relay = stack.enter_context(Relay(b.address))
        go_ahead, stopped = threading.Event(), threading.Event()

        def stop_the_dialer_once(chunk):
            go_ahead.wait()
            if not stopped.is_set():
                slow.pause()
                stopped.set()
            return chunk

        relay.tamper, address = stop_the_dialer_once, relay.address
        sent = slow.keep(lambda ep: ep.isend("late", address))
        go_ahead.set()
        assert stopped.wait(30)

        listener = "127.0.0.1", port_of(b.address)
        silent = [stack.enter_context(socket.create_connection(listener, 20)) for _ in range(100)]
        a.send("hello", b.address)
        assert b.recv() == "hello"
        assert [connection.recv(1) for connection in silent] == [b""] * 100

        slow.resume()  # its connection was closed too, so it dials again
        sent.wait()
        assert (b.recv(), b.stats()["refused_connections"]) == ("late", 101)


def test_another_protocol_version_is_named_as_the_cause():
    with tx.Endpoint("tcp") as a, tx.Endpoint("tcp") as b, Relay(b.address) as relay:
        assert b"versions 2 and %d" % PROTOCOL in answer_to(b, greeting(b"", version=2))
        ours, other = (greeting(b"", version=version)[:6] for version in (PROTOCOL, 2))
        relay.tamper = lambda chunk: chunk.replace(ours, other)
        with pytest.raises(tx.TransferError, match="install the same tensorxfer"):
            a.send("hello", relay.address)


@pytest.mark.parametrize("says", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"], ids=["silent", "http"])
def test_dialling_something_that_is_no_endpoint_fails(says):
    with tx.Endpoint("tcp", token="x") as ep, socket.create_server(("127.0.0.1", 0)) as server:
        sent = ep.isend("hello", f"127.0.0.1:{server.getsockname()[1]}")
        with server.accept()[0] as connection:
            connection.sendall(says)
            with pytest.raises(tx.PeerLost if says else tx.TransferTimeout):
                sent.wait(30 if says else 0.1)
            sent.cancel()


def test_a_damaged_frame_costs_at_most_its_own_connection(spawn):
    b, rng = spawn(fresh=True).open("tcp"), random.Random(5)

    def damage(chunk):
        chunk = bytearray(chunk)
        chunk[rng.randrange(min(len(chunk), 120))] = rng.choice([0, 1, 127, 255])
        return chunk

    def receive_whatever_came(ep):
        with contextlib.suppress(tx.TransferError):
            ep.recv(timeout=0.005)

    with tx.Endpoint("tcp") as bystander, Relay(b.address) as relay:
        for n in range(100):
            with tx.Endpoint("tcp", inline_bytes=100) as a:
                relay.tamper = bytes
                a.send(None, relay.address, tag="connect")
                b.ep.recv(tag="connect")
                relay.tamper = damage
                sent = a.isend({"x": [numbered(1), numbered(2, 800)], "y": "text"}, relay.address)
                b.run(receive_whatever_came)
                relay.cut()
                assert eventually(sent.done)
            bystander.send(n, b.address, tag="bystander")
            assert b.ep.recv(tag="bystander") == n


def head(*arrays, size=None):
    body = b"".join(struct.pack("<I", len(array)) + array for array in arrays)
    return struct.pack("<HHIQQQ", 0, 0, len(body) if size is None else size, 1, 1, 0) + body


def offer(size, *shape):
    node = struct.pack("<BBHIQ", 10, 0, 0, 1, 0)
    spec = struct.pack("<QIIIIIHh", size, 0, 5, 8, 0, len(shape), 0, -1)
    return head(b"0", node, spec, struct.pack(f"<{len(shape)}Q", *shape), b"int64", bytes(8))


BAD_FRAMES = {
    "a truncated header": (head(b"0")[:10], "dropped the connection"),
    "a truncated body": (head(b"0", size=1000), "dropped the connection"),
    "a body of 4 GiB": (head(size=2**32 - 1), "malformed"),
    "an array beyond its frame": (head(b"0")[:-5] + b"\xff\xff\xff\xff0", "malformed"),
    "a shape that overflows": (offer(0, 2**32, 2**32), "a shape overflows"),
    "a size that overflows": (offer(2**62, 2**59), "the sizes overflow"),
    "a tensor of a petabyte": (offer(2**50, 2**47), "memory"),
}


@pytest.mark.parametrize(("frame", "cause"), BAD_FRAMES.values(), ids=BAD_FRAMES)
def test_a_bad_frame_is_refused_under_a_cap_on_memory(spawn, frame, cause):
    def cap_memory(_):
        resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes() + 2**27,) * 2)

    b = spawn(fresh=True).open("tcp")
    with tx.Endpoint("tcp") as a, tx.Endpoint("tcp") as bystander, Relay(b.address) as relay:
        a.send(None, relay.address, tag="connect")
        b.ep.recv(tag="connect")
        b.run(cap_memory)
        sender = a.address
        receive = b.keep(lambda ep: ep.irecv(sender))
        relay.tamper = lambda _: frame
        a.send("replaced by the frame", relay.address)
        if cause == "dropped the connection":
            assert eventually(lambda: b"replaced by the frame" in relay.seen)
            relay.cut()
        with pytest.raises(tx.TransferError, match=cause):
            receive.wait()
        bystander.send(numbered(1, LARGE), b.address, tag="bystander")
        assert recv(b, tag="bystander") == 1


@pytest.mark.parametrize("whose", ["sender", "receiver", "ticket"])
def test_no_secret_crosses_the_wire(whose):
    token = "correct horse battery staple"
    with tx.Endpoint("tcp") as a, tx.Endpoint("tcp", token=token) as b, Relay(b.address) as relay:
        ticket = b.publish("in the clear")
        a.send(a.fetch(relay.reroute(ticket)), relay.address)
        b.recv()
    assert b"in the clear" in relay.seen
    assert token.encode() not in relay.seen
    half = secret_of({"sender": a.address, "receiver": b.address, "ticket": ticket}[whose])[:16]
    for form in half.encode(), bytes.fromhex(half), bytes.fromhex(half)[::-1]:
        assert form not in relay.seen


def test_no_secret_shows_in_what_people_print_or_log():
    with tx.Endpoint(timeout=30) as a, tx.Endpoint(recv_budget=0) as b:
        ticket, expired = b.publish(1), b.publish(2)
        b.release(expired)
        shown = [a, a.address, ticket, a.irecv(b.address), a.ifetch(ticket), a.stats()]
        shown += [a.explain(b.address), pickle.loads(pickle.dumps(b.address))]

        def fail(call, *args, **options):
            with pytest.raises((tx.TransferError, TypeError, ValueError)) as caught:
                call(*args, **options)
            shown.extend([caught.value, traceback.format_exception(caught.value)])

        fail(a.recv, b.address, tag="never", timeout=0)
        fail(a.send, numbered(1, LARGE), b.address, timeout=0.01)
        fail(a.send, 1, b.address[:-1])
        fail(a.send, 1, str(ticket))
        fail(a.send, 1, b.address.encode())
        fail(a.fetch, b.address)
        fail(a.fetch, expired)
        fail(a.release, ticket)
        fail(b.release, with_secret(ticket, secret_of(expired)))
        b.close()
        fail(a.recv, b.address)
        fail(a.fetch, ticket)
    for secret in map(secret_of, [a.address, b.address, ticket, expired]):
        assert secret not in repr(shown)
