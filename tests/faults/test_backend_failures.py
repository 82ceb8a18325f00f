"""A backend that fails is retried, or replaced by a fallback, or explained on both sides."""

import re

import pytest

import tensorxfer as tx
from tests.support import scripted_peers
from tests.support.messaging import isend
from tests.support.processes import eventually
from tests.support.scripted_peers import fails_on_both_sides, number_in, routes_taken
from tests.support.tensors import LARGE, MiB, numbered

host, a, b = scripted_peers.host, scripted_peers.a, scripted_peers.b


each_setup_failure = pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (("fail", "start"), "injected failure in start"),
        (
            ("fail", "register"),
            "it cannot register its bounce buffers: injected failure in register",
        ),
        (("fail", "connect"), "it cannot connect to the peer: injected failure in connect"),
        (("fail", "attach"), "its first read failed: injected failure in attach"),
        (("fail", "read"), "its first read failed: injected failure in read"),
        (("fail", "poll"), "its first read failed: injected failure in poll"),
        (("corrupt",), "its first read failed: wrong bytes arrived"),
    ],
    ids=["start", "bounce pool", "connect", "attach", "read", "poll", "wrong bytes"],
)


@each_setup_failure
@pytest.mark.parametrize("fallback", ["plain", "tcp"])
def test_an_unusable_backend_is_skipped_with_its_reason(host, fault, reason, fallback):
    a, b = host(), host()
    getattr(b.controls, fault[0])(*fault[1:])
    a.open(["scripted", fallback]), b.open(["scripted", fallback])
    assert routes_taken(a, b) == {fallback: LARGE}
    explanation = b.ep.explain(a.address)
    assert f"host memory: {fallback}" in explanation
    assert f"not scripted: {reason}" in explanation


@each_setup_failure
def test_an_unusable_backend_with_no_fallback_raises(host, fault, reason):
    a, b = host().open("scripted"), host()
    getattr(b.controls, fault[0])(*fault[1:])
    if fault[-1] in ("start", "register"):
        with pytest.raises(tx.BackendUnavailable, match=f"scripted: {reason}"):
            b.open("scripted")
    else:
        fails_on_both_sides(a, b.open("scripted"), f"scripted: {reason}")
        assert f"no route\n  not scripted: {reason}" in b.ep.explain(a.address)


def stop_the_owner_during_the_trial(host):
    owner, reader = host().open("scripted"), host().open("scripted")
    reader.controls.hold()
    receive = reader.keep(lambda ep: ep.irecv())
    isend(owner, reader, 1, LARGE)
    reader.controls.await_read()
    owner.pause()
    return owner, reader, receive


def test_a_backend_is_not_blamed_for_the_death_of_the_owner(host):
    """A dying process loses its memory before its sockets, so a read may fail first."""
    owner, reader, receive = stop_the_owner_during_the_trial(host)
    reader.controls.fail("poll")
    reader.controls.complete_all()
    assert eventually(lambda: reader.controls.count("disconnect"))
    owner.kill()
    with pytest.raises(tx.PeerLost):
        receive.wait()


@pytest.mark.slow
def test_a_backend_is_not_blamed_for_an_owner_that_is_stopped_during_its_trial(host):
    owner, reader, receive = stop_the_owner_during_the_trial(host)
    with pytest.raises(tx.TransferTimeout):
        receive.wait(16)  # a trial read may take 15 s
    reader.controls.complete_all()
    owner.resume()
    assert number_in(reader, receive) == 1
    assert reader.controls.count("connect") == 1


def test_a_backend_that_fails_at_the_owner_is_skipped(host):
    a, b = host(), host()
    a.controls.fail("start")
    a.open(["scripted", "shm"]), b.open(["scripted", "shm"])
    assert routes_taken(a, b) == {"shm": LARGE}
    assert "not scripted: at the peer, injected failure in start" in b.ep.explain(a.address)


@pytest.mark.parametrize("method", ["attach", "read", "poll"])
def test_a_read_that_fails_once_is_tried_again_on_a_new_connection(a, b, method):
    b.controls.fail(method, 1)
    assert routes_taken(a, b) == {"scripted": LARGE}
    assert b.controls.count("connect") == 2


def test_a_read_that_fails_does_not_spoil_one_that_is_in_flight(a, b):
    b.controls.hold()
    late = b.keep(lambda ep: ep.irecv(tag="late"))
    a.keep(lambda ep: ep.isend(numbered(1, 20 * MiB).repeat(2)[::2], b.address, tag="late"))
    b.controls.await_read()  # the first of several, since the owner stages it
    b.controls.hold(False)
    b.controls.fail("read", 1)
    assert routes_taken(a, b) == {"scripted": LARGE}
    b.controls.complete()
    assert number_in(b, late) == 1


def test_a_read_that_keeps_failing_is_explained_on_both_sides(a, b):
    b.controls.fail_above(MiB)
    fails_on_both_sides(
        a,
        b,
        r"""scripted: reading value\["layers"\]\[1\] failed: the read is too large""",
        lambda: {"step": numbered(0), "layers": [None, numbered(1, LARGE)]},
    )
    b.controls.fail_above(None)
    assert routes_taken(a, b) == {"scripted": LARGE}


def test_a_backend_that_breaks_for_good_is_explained_on_both_sides(a, b):
    b.controls.fail("poll")
    fails_on_both_sides(
        a,
        b,
        r"""scripted: reading value\["weight"\] failed: injected failure in poll""",
        lambda: {"weight": numbered(1, LARGE)},
    )


@pytest.mark.parametrize("fallback", ["plain", "shm"])
def test_a_read_that_keeps_failing_goes_by_the_fallback(host, fallback):
    a, b = host().open(["scripted", fallback]), host().open(["scripted", fallback])
    assert routes_taken(a, b) == {"scripted": LARGE}
    b.controls.fail_above(MiB)
    assert routes_taken(a, b) == {fallback: LARGE}
    assert "not scripted: reading value failed: the read is too large" in b.ep.explain(a.address)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("no-module", "No module named 'tests.support.backends.absent'"),
        ("no-class", "has no attribute 'Absent'"),
        ("no-backend", "its entry point, builtins:str, is no tensorxfer.Backend"),
        ("unfinished", "abstract"),
    ],
)
def test_a_broken_entry_point_is_explained(host, name, reason):
    a, b = host(), host()
    with pytest.raises(tx.BackendUnavailable, match=f"{name}: .*{reason}"):
        a.open(name)
    a.open([name, "shm"]), b.open([name, "shm"])
    assert routes_taken(a, b) == {"shm": LARGE}
    assert re.search(f"not {name}: .*{reason}", b.ep.explain(a.address))
