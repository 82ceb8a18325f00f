"""The log, stats(), explain(), and errors that state their cause."""

import contextlib
import json
import logging
import socket
import subprocess
import sys

import pytest

import tensorxfer as tx
from tests.support.messaging import await_stats, greeting, port_of, recv, secret_of, send
from tests.support.processes import eventually
from tests.support.tensors import LARGE, SMALL, numbered


def name_of(endpoint):
    return str(endpoint.address).replace(secret_of(endpoint.address), "***")


def send_raw(endpoint, data):
    with socket.create_connection(("127.0.0.1", port_of(endpoint.address)), 30) as connection:
        connection.sendall(data)
        with contextlib.suppress(ConnectionError):
            connection.recv(1)


def refusal(text):
    return greeting(b"\1" + text.encode())


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "tensorxfer")

    def logged(level, *parts):
        def is_there():
            return any(
                (name, at) == ("tensorxfer", level) and all(part in text for part in parts)
                for name, at, text in caplog.record_tuples
            )

        return eventually(is_there)

    return logged


def test_the_log_reports_peers_that_connect_and_disconnect(logged, caplog, peer, route):
    closed, killed = peer(), peer()
    with tx.Endpoint(route.backend) as ep:
        for other in closed, killed:
            other.ep.send(numbered(1, LARGE), ep.address)
            ep.recv()
            assert logged(logging.INFO, f"Connected to {name_of(other)} over {route.link}")
        if route.backend != route.link:
            assert logged(logging.INFO, name_of(closed), f"by {route.backend}")
        closed.ep.close()
        assert logged(logging.INFO, name_of(closed), "closed its endpoint")
        killed.kill()
        assert logged(logging.WARNING, name_of(killed), "its process ended")
        for address in ep.address, closed.address, killed.address:
            assert secret_of(address) not in caplog.text


def test_a_reader_that_closes_is_no_cause_for_a_warning(logged):
    with tx.Endpoint() as owner:
        with tx.Endpoint() as reader:
            reader.fetch(owner.publish(1))
        assert logged(logging.INFO, name_of(reader), "closed its endpoint")


def test_an_unauthenticated_peer_cannot_forge_a_line_of_the_log(logged):
    with tx.Endpoint() as ep:
        send_raw(ep, refusal("one\ntwo"))
        assert logged(logging.WARNING, "Refused a connection from 127.0.0.1: one two")


@pytest.mark.parametrize("imports", ["", "import logging"])
def test_a_program_that_keeps_no_log_prints_nothing(imports):
    script = f"""{imports}
import contextlib, tensorxfer as tx
with tx.Endpoint(token="a") as a, tx.Endpoint(token="b") as b, contextlib.suppress(tx.Unauthorized):
    a.isend(1, b.address.split("@")[1].split("/")[0]).wait()
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert ran.stdout + ran.stderr == b""


def test_the_event_log_is_bounded_and_keeps_each_peers_history(spawn):
    a, b = spawn().open("tcp"), spawn(fresh=True).open("tcp")
    send(a, b, 1)
    assert recv(b) == 1
    for number in range(1500):
        send_raw(b, refusal(f"number {number}"))
    with pytest.raises(tx.TransferTimeout, match=r"(?s)Connected to.*number 1499") as caught:
        b.ep.recv(a.address, timeout=0)
    assert len(str(caught.value)) < 1000

    def log_at_last(ep):
        lines = []
        logging.getLogger("tensorxfer").addHandler(handler := logging.Handler())
        handler.emit = lambda record: lines.append(record.getMessage())
        ep.close()
        return lines

    first, *rest = b.run(log_at_last)
    assert (first, len(rest)) == ("477 events were dropped unlogged.", 1024)


def test_each_peer_has_its_own_counters(a, b, peer, route):
    reader = peer()
    send(a, b, 1, LARGE)
    send(b, a, 2)
    assert (recv(b), recv(a)) == (1, 2)
    reader.ep.fetch(a.ep.publish(numbered(3, LARGE)))
    with pytest.raises(tx.TransferTimeout):
        a.ep.recv(b.address, timeout=0)
    await_stats(a, fetches_served=1)
    reader.kill()
    await_stats(a, connections=1)

    def nonzero(counts):
        kept = {key: nonzero(n) if isinstance(n, dict) else n for key, n in counts.items()}
        return {key: n for key, n in kept.items() if n}

    assert nonzero(json.loads(json.dumps(a.ep.stats()["peers"]))) == {
        name_of(b): {
            "connections": 1,
            "link": route.link,
            "messages_sent": 1,
            "messages_received": 1,
            "failures": 1,
            "bytes_sent": {route.backend: LARGE},
            "bytes_received": {route.link: SMALL},
        },
        name_of(reader): {
            "link": route.link,
            "fetches_served": 1,
            "bytes_sent": {route.backend: LARGE},
        },
    }


def test_only_the_latest_of_former_peers_are_remembered():
    with tx.Endpoint() as ep, tx.Endpoint() as connected:
        connected.send(0, ep.address, tag="hello")
        names = []
        for _ in range(100):
            with tx.Endpoint() as short_lived:
                short_lived.send(1, ep.address)
                ep.recv()
                names.append(name_of(short_lived))
        assert eventually(lambda: set(ep.stats()["peers"]) == {name_of(connected), *names[-64:]})


@pytest.mark.parametrize("backend", ["auto", "tcp", "ucx"])
def test_explain_takes_a_ticket_and_the_peer_of_a_fetch(spawn, backend):
    def explain(ep):
        of_ticket = ep.explain(ticket)
        (fetch := ep.ifetch(ticket)).wait()
        return of_ticket, ep.explain(str(ticket)), ep.explain(fetch.peer), ep.explain(a.address)

    a, b = spawn().open(backend), spawn().open(backend)
    ticket = a.ep.publish(1)
    texts = b.run(explain)
    assert len({text.partition("\n")[2] for text in texts}) == 1
    assert not any(secret_of(ticket) in text for text in texts)


def test_a_receive_that_times_out_names_the_tags_that_are_waiting():
    with tx.Endpoint() as ep:
        with pytest.raises(tx.TransferTimeout, match="No message is waiting"):
            ep.recv(timeout=0)
        for tag in "1", "1", 2:
            ep.send(None, ep.address, tag=tag)
        assert eventually(lambda: ep.stats()["queued_messages"] == 3)
        with pytest.raises(tx.TransferTimeout, match=r'tag 1 timed out.* such as "1", 2\.'):
            ep.recv(tag=1, timeout=0)


def test_a_receive_that_times_out_tells_of_a_sender_that_died_or_was_refused(spawn):
    a, b = spawn().open(token="a"), spawn().open(token="b")
    send(a, b, 1)
    with pytest.raises(tx.Unauthorized):
        a.ep.send(2, f"127.0.0.1:{port_of(b.address)}")
    a.kill()
    await_stats(b, connections=0)
    with pytest.raises(tx.TransferTimeout, match=r"(?s)Refused .* same token.*process ended"):
        b.ep.recv(tag="other", timeout=0)


def test_a_send_to_a_dead_peer_tells_how_it_was_lost(a, b):
    send(a, b, 1)
    b.kill()
    await_stats(a, connections=0)
    with pytest.raises(tx.PeerLost, match=r"(?s)Cannot reach.*s ago: Connected.*s ago: Lost"):
        send(a, b, 2)


def test_stats_count_what_happened_as_plain_json(a, b, route):
    send(a, b, 1)
    send(a, b, 2, LARGE)
    assert recv(b) == 1
    b.ep.fetch(a.ep.publish(numbered(3, LARGE)))
    nothing = {"shm": 0, "tcp": 0}
    sent = nothing | route.bytes_by_route(SMALL, LARGE, LARGE)
    await_stats(a, messages_sent=2, fetches_served=1, publications=1, bytes_sent=sent, failures=0)
    received = nothing | route.bytes_by_route(SMALL, LARGE)
    await_stats(b, messages_received=1, fetches=1, queued_messages=1, bytes_received=received)
    stats = b.ep.stats()
    assert json.loads(json.dumps(stats)) == stats
