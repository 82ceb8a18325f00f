"""Fixtures and helpers for processes that use the scripted backend.

A test file takes a fixture by assigning it to a name of its own: `host = scripted_peers.host`.
"""

import sys

import pytest

import tensorxfer as tx
from tests.support.backends import SITE, scripted
from tests.support.messaging import close_now, connect, isend
from tests.support.processes import eventually
from tests.support.tensors import LARGE, MiB, number_of, numbered


class RemoteControls:
    """Calls the methods of `scripted.controls` in another process."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, name):
        return lambda *args: self._process.run(lambda _: getattr(scripted.controls, name)(*args))


@pytest.fixture
def host(spawn):
    """Gives a process that has the tests' backends, and no endpoint yet."""

    def install(_):
        sys.path.append(SITE)
        scripted.controls = scripted.Controls()

    def uninstall(ep):
        sys.path.remove(SITE)
        scripted.controls.complete_all()
        if ep:
            close_now(ep)
        assert eventually(lambda: not scripted.controls.registered)
        assert scripted.controls.violations == []

    def host():
        hosts.append(process := spawn())
        process.run(install)
        process.controls = RemoteControls(process)
        return process

    hosts = []
    yield host
    for process in reversed(hosts):  # the reader first, while there is memory to read
        if process.reusable:
            process.run(uninstall)


@pytest.fixture
def a(host):
    return host().open("scripted", timeout=30)


@pytest.fixture
def b(host, a):
    """A reader that has read from `a` already. Its budget is too small to pull an offer early."""
    b = host().open("scripted", timeout=30, recv_budget=MiB)
    assert routes_taken(a, b) == {"scripted": LARGE}
    return b


def routes_taken(sender, receiver):
    """Sends one large message, and returns its routes, on which both sides must agree."""
    receive = receiver.keep(lambda ep: ep.irecv())
    sending = isend(sender, receiver, 7, LARGE)
    assert number_in(receiver, receive) == 7
    sending.wait()
    routes = receiver.run(lambda _: receive.routes)
    assert sender.run(lambda _: sending.routes) == routes
    return routes


def number_in(process, transfer):
    return process.run(lambda _: number_of(transfer.wait()))


def flush(sender, receiver):
    """Afterwards the receiver has seen every frame so far, and has acted on them."""
    connect(sender, receiver)
    receiver.ep.explain(sender.address)


def publish(owner, reader, number):
    """Returns a tensor and its ticket, after a fetch that gets the link's trial read done."""
    source = owner.keep(lambda _: numbered(number, LARGE))
    ticket = owner.ep.publish(source)
    assert reader.run(lambda ep: number_of(ep.fetch(ticket))) == number
    return source, ticket


def fails_on_both_sides(sender, receiver, match, make=lambda: numbered(1, LARGE)):
    receive = receiver.keep(lambda ep: ep.irecv())
    with pytest.raises(tx.BackendUnavailable, match=match):
        sender.run(lambda ep: ep.send(make(), receiver.address))
    with pytest.raises(tx.BackendUnavailable, match=match):
        receive.wait()
