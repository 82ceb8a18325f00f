"""Kinds of address, and two network namespaces as two hosts."""

import socket
from urllib.parse import urlsplit

import pytest

import tensorxfer as tx
from tests.conftest import unavailable
from tests.support import two_hosts
from tests.support.hosts import shell
from tests.support.messaging import await_stats, port_of, recv, send
from tests.support.tensors import LARGE, number_of, numbered
from tests.support.two_hosts import LEFT, RIGHT

host_processes, hosts = two_hosts.host_processes, two_hosts.hosts

LEFT6, RIGHT6 = "2001:db8::1", "2001:db8::2"  # reserved for documentation


def need_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        unavailable(f"no IPv6: {error}")


def exchange(a, b):
    """Sends both ways and fetches. Gives the routes that were used."""
    send(a, b, 1, LARGE)
    assert recv(b, a.address) == 1
    send(b, a, 2)
    assert recv(a, b.address) == 2
    assert number_of(a.ep.fetch(b.ep.publish(numbered(3, LARGE)))) == 3
    return {route for route, count in a.ep.stats()["bytes_received"].items() if count}


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "::1", "[::1]"])
def test_every_kind_of_host_can_be_listened_on_and_dialled(spawn, host):
    if ":" in host:
        need_ipv6()
    a, b = (spawn().open("tcp", host=host, token="shared") for _ in range(2))
    assert exchange(a, b) == {"tcp"}
    a.open("tcp", token="shared").ep.send("by name", urlsplit(b.address).netloc.partition("@")[2])
    assert b.ep.recv() == "by name"


def test_a_port_that_is_taken_is_named():
    with tx.Endpoint() as ep, pytest.raises(tx.TransferError, match=str(port_of(ep.address))):
        tx.Endpoint(port=port_of(ep.address))


@pytest.mark.parametrize("wildcard", [False, True], ids=["address", "wildcard"])
@pytest.mark.parametrize("family", [4, 6])
def test_two_hosts_talk_over_tcp(hosts, family, wildcard):
    left, right = hosts
    addresses = (LEFT, RIGHT) if family == 4 else (LEFT6, RIGHT6)
    if family == 6:
        need_ipv6()
        shell(left, f"ip addr replace {LEFT6}/64 dev eth0 nodad")
        shell(right, f"ip addr replace {RIGHT6}/64 dev eth0 nodad")
    for host, address in zip(hosts, addresses, strict=True):
        host.open(host={4: "0.0.0.0", 6: "::"}[family] if wildcard else address)
    assert exchange(left, right) == {"tcp"}
    assert "another host" in left.ep.explain(right.address)


def test_a_client_that_listens_only_on_loopback_can_be_answered(hosts):
    client, server = hosts[0].open(), hosts[1].open(host=RIGHT)
    assert exchange(client, server) == {"tcp"}
    client.ep.close()
    await_stats(server, connections=0)
    with pytest.raises(tx.PeerLost):
        server.ep.recv(client.address)


def test_a_receive_may_name_a_loopback_client_before_it_calls(hosts):
    client, server = hosts[0].open(), hosts[1].open(host=RIGHT)
    receive = server.keep(lambda ep: ep.irecv(client.address))
    client.ep.send("hello", server.address)
    assert receive.wait() == "hello"


def test_by_default_another_host_cannot_connect_and_is_told_the_remedy(hosts):
    left, right = hosts[0].open(token="shared"), hosts[1].open(token="shared")
    with pytest.raises(tx.PeerLost, match="host="):
        left.ep.send("hello", right.address)
    with pytest.raises(tx.PeerLost):
        left.ep.send("hello", f"{RIGHT}:{port_of(right.address)}")


def test_shm_by_name_does_not_fall_back_between_hosts(hosts):
    left, right = hosts[0].open("shm", host=LEFT), hosts[1].open(host=RIGHT)
    with pytest.raises(tx.BackendUnavailable, match="another host"):
        left.ep.send("hello", right.address)


def test_hosts_that_do_not_exist_are_named(hosts):
    left = hosts[0].open(token="shared")
    with pytest.raises(tx.PeerLost, match=r"nowhere\.invalid"):
        left.ep.send("hello", "nowhere.invalid:1")
    with pytest.raises(tx.PeerLost, match=r"198\.51\.100\.1"):
        left.ep.send("hello", "198.51.100.1:1")
    for host in "nowhere.invalid", RIGHT:
        with pytest.raises((ValueError, tx.TransferError), match=host):
            left.open(host=host)
