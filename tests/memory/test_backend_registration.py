"""When a backend is asked to register memory and attach keys, and what is staged instead."""

import numpy as np
import pytest

from tests.support import remote, scripted_peers
from tests.support.backends import scripted
from tests.support.messaging import recv, send
from tests.support.processes import eventually
from tests.support.relay import Relay
from tests.support.scripted_peers import number_in, publish
from tests.support.tensors import LARGE, MiB, marked, number_of, numbered

host, a, b = scripted_peers.host, scripted_peers.a, scripted_peers.b


@pytest.mark.parametrize("refuser", ["owner", "reader"])
def test_memory_that_cannot_be_registered_is_staged_and_counted(a, b, refuser):
    process, size = a if refuser == "owner" else b, 20 * MiB  # the bounce pool cannot grow either
    process.controls.fail("register")
    before = process.ep.stats()["staged_bytes"]["refused"]
    receive = b.keep(lambda ep: ep.irecv(into=marked(size)))
    send(a, b, 1, size)
    assert number_in(b, receive) == 1
    assert b.run(lambda _: receive.routes) == {"scripted": size}
    stats = process.ep.stats()
    assert stats["staged_bytes"]["refused"] - before == size
    assert stats["last_refusal"] == "injected failure in register"


def test_a_key_is_attached_once_and_dropped_after_its_memory(a, b):
    def attached(_):
        return {int(each.key.split()[0]) for each in scripted.controls.attached}

    def send_again(name):
        receive = b.keep(lambda ep: ep.irecv())
        a.run(lambda ep: ep.send(getattr(remote.kept, name), b.address))
        b.run(lambda _: number_of(receive.wait()))

    a.run(lambda _: vars(remote.kept).update(first=numbered(1, LARGE), second=numbered(2, LARGE)))
    address = a.run(lambda _: remote.kept.first.ctypes.data)
    send_again("first")
    counts = a.controls.count("register"), b.controls.count("attach")
    for _ in range(3):
        send_again("first")
    assert (a.controls.count("register"), b.controls.count("attach")) == counts
    assert address in b.run(attached)

    a.run(lambda _: delattr(remote.kept, "first"))
    assert a.run(lambda _: eventually(lambda: address not in scripted.controls.registered))
    send_again("second")  # the next lease reports the deregistration
    assert address not in b.run(attached)


def test_a_key_crosses_once(host):
    a, b = host().open("scripted,tcp"), host().open("scripted,tcp")
    source = a.keep(lambda _: numbered(1, LARGE))
    with Relay(b.address) as relay:
        for _ in range(3):
            sending = a.keep(lambda ep, to=relay.address: ep.isend(source, to))
            assert recv(b) == 1
            sending.wait()
        assert relay.seen.count(a.run(lambda _: b"%d " % source.ctypes.data)) == 1


def test_the_views_of_a_refused_storage_try_it_once(a, b):
    a.controls.fail("register")
    before = a.controls.count("register")
    sent = a.keep(lambda ep: ep.isend(np.split(numbered(1, LARGE), 16), b.address))
    assert b.run(lambda ep: number_of(np.concatenate(ep.recv()))) == 1
    sent.wait()
    assert a.controls.count("register") == before + 1


@pytest.mark.slow
def test_a_reader_that_holds_the_only_bounce_buffer_loses_it_and_reads_again(host, a, b):
    other = host().open("scripted")
    publish(a, b, 0), publish(a, other, 0)
    first, second = a.run(lambda ep: [ep.publish(numbered(n, MiB).repeat(2)[::2]) for n in (1, 2)])
    a.controls.fail("register")  # so the pool cannot grow
    b.controls.hold()
    fetch = b.keep(lambda ep: ep.ifetch(first))
    b.controls.await_read()
    assert other.run(lambda ep: number_of(ep.fetch(second))) == 2
    assert number_of(np.frombuffer(b.controls.complete(), np.int64)) == 2
    b.controls.complete_all()
    assert number_in(b, fetch) == 1


@pytest.mark.parametrize("written", [0, 1], ids=["as read", "with its first page written"])
def test_a_private_file_mapping_is_staged(a, b, tmp_path, written):
    """Registering it would copy all of it into RAM."""

    def send(ep):
        weights = np.memmap(tmp_path / "weights", np.int64, "c")
        weights[:written] += 0
        return ep.isend(weights, b.address)

    numbered(1, LARGE).tofile(tmp_path / "weights")
    before = a.controls.count("register")
    a.keep(send)
    assert recv(b) == 1
    assert a.ep.stats()["staged_bytes"]["file_mapping"] == LARGE
    assert a.controls.count("register") == before
