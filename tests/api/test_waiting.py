"""connect, wait_any, and what progress and pending() say meanwhile."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorxfer as tx
from tests.conftest import on_links, unavailable
from tests.support import remote, sandbox
from tests.support.messaging import connect, isend, port_of, recv, secret_of, send
from tests.support.processes import await_idle, eventually
from tests.support.tensors import HUGE, LARGE, SMALL, marked, number_of, numbered, small_and_large

# connect


@pytest.fixture
def reserved():
    """A port that nothing else takes, and on which nothing listens yet."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder


def short_form(holder):
    return f"127.0.0.1:{holder.getsockname()[1]}"


def waiting_for(ep):
    return " | ".join(one["waiting_for"] for one in ep.pending())


def test_connect_waits_until_the_peer_listens(endpoints, reserved, caplog):
    (client,) = endpoints(1, token="shared")
    with ThreadPoolExecutor() as pool:
        connecting = pool.submit(client.connect, short_form(reserved))
        assert eventually(lambda: "to listen (nothing listens there" in waiting_for(client))
        assert client.pending()[0]["kind"] == "connect"
        (server,) = endpoints(1, token="shared", port=reserved.getsockname()[1])
        assert connecting.result() is None
    assert (client.stats()["connections"], client.stats()["failures"]) == (1, 0)
    client.send("hello", short_form(reserved))
    assert server.recv() == "hello"
    client.close()
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [text for text in warnings if f"Cannot reach {short_form(reserved)}" in text] == []


def test_connect_ends_at_its_timeout_or_with_its_endpoint(endpoints, reserved):
    (client,) = endpoints(1, token="shared")
    with ThreadPoolExecutor() as pool:
        connecting = pool.submit(client.connect, short_form(reserved), timeout=None)
        assert eventually(lambda: "to listen" in waiting_for(client))
        with pytest.raises(tx.TransferTimeout, match=short_form(reserved)):
            client.connect(short_form(reserved), timeout=0.05)
        client.close()
        assert isinstance(connecting.exception(), tx.Closed)


def test_connect_does_not_wait_for_a_listener_that_will_never_do(endpoints, reserved):
    (client,), (other,) = endpoints(1, token="shared"), endpoints(1, token="another")
    with pytest.raises(tx.Unauthorized):
        client.connect(f"127.0.0.1:{port_of(other.address)}", timeout=None)
    client.connect(other.publish(1))

    reserved.listen()
    with ThreadPoolExecutor() as pool:
        connecting = pool.submit(client.connect, short_form(reserved))
        with reserved.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            assert isinstance(connecting.exception(), tx.PeerLost)


def test_a_list_does_not_report_an_old_failure_to_reach_a_port(endpoints, reserved):
    (server,) = endpoints(1, token="shared")
    members = [server.address, short_form(reserved)]
    for call in (lambda: server.recv(members), lambda: server.send(1, members[1])):
        with pytest.raises(tx.PeerLost):
            call()
    (worker,) = endpoints(1, token="shared", port=reserved.getsockname()[1])
    with pytest.raises(tx.TransferTimeout):
        server.recv(timeout=0.15)  # longer than such a failure is relied on
    receive = server.irecv(members)
    worker.send("started", server.address)
    assert receive.wait() == "started"


def test_a_socket_that_reaches_itself_is_no_peer(spawn):
    def connect_from_the_only_free_port(_):
        sandbox.enter_private_network()
        with tx.Endpoint(token="shared") as ep:
            (ports := Path("/proc/sys/net/ipv4/ip_local_port_range")).write_text("20000 20000")
            with pytest.raises(tx.PeerLost, match="nothing listens there"):
                ep.send(1, "127.0.0.1:20000")
            ports.write_text("20000 30000")
            tx.Endpoint(port=20000).close()

    try:
        spawn(fresh=True).run(connect_from_the_only_free_port)
    except sandbox.SandboxUnavailable as error:
        unavailable(str(error))


# wait_any


@small_and_large
def test_wait_any_collects_only_what_it_returns(a, b, size):
    def wait(ep):
        remote.kept.receives = receives = [ep.irecv(tag=n, into=marked(size)) for n in range(3)]
        with pytest.raises(tx.TransferTimeout, match="None of the 3 transfers"):
            tx.wait_any(receives, timeout=0)
        done = tx.wait_any(iter(receives))
        return receives.index(done), number_of(done.wait(0))

    def drop_the_others(ep):
        assert eventually(lambda: not ep.pending())
        assert tx.wait_any(remote.kept.receives) is remote.kept.receives[0]
        del remote.kept.receives

    b.start(wait)
    await_idle(b)
    send(a, b, 7, size, tag=1)
    assert b.result() == (1, 7)
    for tag in (2, 0):
        send(a, b, tag, size, tag=tag)
    b.run(drop_the_others)
    assert recv(b, tag=tx.ANY_TAG) == 2


@pytest.mark.parametrize("reuse", ["written", "received into"])
def test_a_receive_that_wait_any_passed_over_keeps_its_message(endpoints, reuse):
    ep, sender = endpoints(2)
    first, second = ep.irecv(tag=0), ep.irecv(tag=1, into=(target := marked(LARGE)))
    for number, tag in enumerate([0, 1, 1]):
        sender.send(numbered(number, LARGE), ep.address, tag=tag)
    assert eventually(lambda: not ep.pending())
    assert tx.wait_any([first, second]) is first
    if reuse == "written":
        target[:] = 0
        del second
    assert [number_of(ep.recv(tag=1, into=target)) for _ in range(2)] == [1, 2]


def test_wait_any_takes_any_kind_of_transfer_of_any_endpoint(endpoints):
    first, second, gone = endpoints(3)
    gone.close()
    idle = first.irecv()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(tx.wait_any, [idle, foreign := second.irecv()], None)
        first.send("hello", second.address)
        assert waiting.result() is foreign
    for transfer in (second.ifetch(first.publish(1)), first.isend(1, gone.address)):
        assert tx.wait_any([idle, transfer]) is transfer
    first.close()
    assert tx.wait_any([second.irecv(), idle]) is idle


def test_wait_any_has_the_timeout_of_the_first_endpoint(endpoints):
    with tx.Endpoint(timeout=0.01) as hasty, pytest.raises(tx.TransferTimeout):
        tx.wait_any([hasty.irecv(), endpoints(1)[0].irecv()])


@on_links
def test_ctrl_c_ends_wait_any_and_cancels_nothing(a, b):
    def wait(ep):
        receive = ep.irecv()
        with pytest.raises(KeyboardInterrupt):
            tx.wait_any([receive], None)
        ep.send("interrupted", a.address)
        return number_of(receive.wait())

    b.start(wait)
    await_idle(b)
    b.signal(signal.SIGINT)
    assert a.ep.recv() == "interrupted"
    send(a, b, 1)
    assert b.result() == 1


@pytest.mark.parametrize(
    ("wrong", "error"), [([], ValueError), ([None], TypeError), (1, TypeError)]
)
def test_wait_any_needs_transfers(wrong, error):
    with pytest.raises(error):
        tx.wait_any(wrong)


# progress and pending()


@small_and_large
def test_progress_and_tag_before_and_after(a, b, size):
    def facts(transfer):
        return lambda _: (transfer.tag, transfer.progress)

    receive = b.keep(lambda ep: ep.irecv(tag="x", into=marked(size)))
    assert b.run(facts(receive)) == ("x", (0, None))
    sent = isend(a, b, 1, size, tag="x")
    ticket = a.ep.publish(numbered(1, size))
    fetch = b.keep(lambda ep: ep.ifetch(ticket))
    for process, transfer, tag in [(a, sent, "x"), (b, receive, "x"), (b, fetch, None)]:
        process.run(lambda _, transfer=transfer: transfer.wait() is None)
        assert process.run(facts(transfer)) == (tag, (size, size))


def test_progress_of_a_message_that_has_stopped_halfway(spawn):
    a, b = spawn(direct_copy=False).open(), spawn(direct_copy=False).open()
    connect(a, b)
    b.pause()
    sent = isend(a, b, 1, HUGE)
    await_idle(a)
    assert a.run(lambda _: sent.progress) == (0, HUGE)
    a.pause()
    b.resume()
    receive = b.keep(lambda ep: ep.irecv(tag=tx.ANY_TAG))
    assert eventually(lambda: b.run(lambda _: receive.progress) == (0, HUGE))
    await_idle(b)
    b.pause()
    a.resume()  # it fills the ring
    await_idle(a)
    a.pause()
    b.resume()
    assert eventually(lambda: 0 < b.run(lambda _: receive.progress[0]) < HUGE)
    (pending,) = b.ep.pending()
    assert (pending["tag"], pending["bytes"], pending["moved"] > 0) == (0, HUGE, True)
    assert pending["waiting_for"] == f"the rest of its bytes from {pending['peer']}"


@on_links
def test_pending_says_why_each_transfer_is_stuck(a, peer):
    full, stopped = peer(recv_budget=0), peer()
    ticket = stopped.ep.publish(1)
    stopped.pause()
    send(full, a, 0, tag="other")

    def start(ep):
        remote.kept.all = [
            ep.irecv(),
            ep.irecv([full.address, stopped.address], tag="wanted"),
            ep.isend(numbered(1, LARGE), full.address, tag=1),
            ep.isend(numbered(1, SMALL), stopped.address),
            ep.ifetch(ticket),
        ]
        for _ in range(100):
            ep.isend(None, full.address, tag=2)

    a.run(start)
    assert eventually(lambda: "such as" in a.ep.pending()[0]["waiting_for"])
    assert eventually(lambda: "to receive it" in a.ep.pending()[2]["waiting_for"])
    assert eventually(lambda: "recv_budget" in a.ep.pending()[-1]["waiting_for"])
    pending = a.ep.pending()
    full_name, stopped_name = (
        one.address.replace(secret_of(one.address), "***") for one in (full, stopped)
    )
    others = '; the messages that are waiting have other sources or tags, such as "other"'
    assert [tuple(one[key] for key in one if key != "seconds") for one in pending[:5]] == [
        ("recv", None, 0, None, 0, f"a message with tag 0 from any peer{others}"),
        (
            "recv",
            None,
            "wanted",
            None,
            0,
            f'a message with tag "wanted" from {full_name} or {stopped_name}{others}',
        ),
        (
            "send",
            full_name,
            1,
            LARGE,
            pending[2]["moved"],
            f"{full_name} to receive it, with tag 1",
        ),
        ("send", stopped_name, 0, SMALL, 0, f"{stopped_name} to accept a connection"),
        ("fetch", stopped_name, None, None, 0, f"{stopped_name} to accept a connection"),
    ]
    assert 0 < pending[-1]["seconds"] <= pending[0]["seconds"]
    assert json.loads(json.dumps(pending)) == pending


def test_a_send_whose_first_write_fails_is_not_left_pending(spawn):
    def send_in_vain(ep):
        sandbox.forbid_sending()
        with pytest.raises(tx.PeerLost) as caught:
            ep.send(1, b.address)
        return caught.value.peer, ep.pending()

    a, b = spawn(fresh=True).open("tcp"), spawn().open()
    connect(a, b)
    assert a.run(send_in_vain) == (b.address, [])
