"""tensorxfer-bench soak passes on the library as it is, and fails on each kind of fault."""

import json
import math
import os
import re
import signal

import pytest

from tensorxfer.bench._soak.growth import Usage, growth
from tensorxfer.bench._soak.plan import LAYOUTS, make_plan
from tests.support import bench
from tests.support.bench import NUMPY_ALONE_SITE, children_of, finish, is_running

start = bench.start

PAIR = "soak --processes 2 --kills 0"
# Stands in for a faulty library. Each process sends its tensors as `fault` says.
FAULTY = """
import os, threading, types, numpy as np, tensorxfer as tx
send, kept = tx.Endpoint.send, []
def faulty(self, value, to, tag, **options):
    deliver = lambda value: send(self, value, to, tag=tag, **options)
    if tag == 0 and "tensors" in value and getattr(value["tensors"][0], "size", 0):
        {fault}
    else:
        deliver(value)
    return types.SimpleNamespace(wait=lambda: None)
tx.Endpoint.send = tx.Endpoint.isend = faulty

def flip_last_bit(value):
    first, *rest = value["tensors"]
    first = first.copy()
    first.reshape(-1).view(np.uint8)[-1] ^= 1
    return value | dict(tensors=[first, *rest])

def in_stream(value):  # where messages are so alike that no `into` can tell them apart
    return value["index"] > 50

def hold_or_overtake(value, deliver):
    kept.append(value | dict(tensors=[tensor.copy() for tensor in value["tensors"]]))
    if len(kept) == 2:
        deliver(kept.pop()), deliver(kept.pop())

def leak():
    kept.append((os.dup(2), b"x" * 2**20))
    threading.Thread(target=threading.Event().wait, daemon=True).start()
"""


@pytest.fixture
def soak(start):
    """Starts a soak, each of whose processes first runs `site`."""
    return lambda flags, site=None: start(flags, site=site)


def test_a_soak_with_kills_passes_with_numpy_alone(soak):
    flags = "soak --messages 3000 --kills 3 --processes 3 --json -"
    out, table = finish(soak(flags, NUMPY_ALONE_SITE))
    report = json.loads(out)
    assert table.endswith("# Passed: no wrong byte, hang, crash or growth.\n")
    assert report["error"] is None
    assert [each["kills"] for each in report["rounds"]] == [1, 2, 3]
    assert report["totals"]["messages"] >= 3000 > report["totals"]["fetches"] > 0
    assert report["totals"]["writes"] > 0
    assert all(min(held.values()) > 0 for held in report["rounds"][-1]["survivors"])


FAULTS = {
    "wrong byte": (
        "deliver(flip_last_bit(value))",
        r"wrong bytes: tensor 0 of message \d+ of exchange \d+ differs in 1 of its \d+ bytes",
    ),
    "reordering": (
        "hold_or_overtake(value, deliver) if in_stream(value) else deliver(value)",
        r"loss: process \d is alive, .* came in place of message \d+",
    ),
    "repeat": (
        "deliver(value), in_stream(value) and deliver(value)",
        r"out of order: message \d+ .* on tag 0 after",
    ),
    "error": ("raise tx.LimitExceeded('No room.')", r"unexpected LimitExceeded: No room\."),
    "crash": ("os.kill(os.getpid(), 9)", r"crash: process \d ended with signal 9"),
}


@pytest.mark.parametrize(("fault", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_fault_fails_the_soak(soak, tmp_path, fault, reason):
    _, err = finish(soak(f"{PAIR} --json out.json", FAULTY.format(fault=fault)), code=1)
    assert re.search(reason, err)
    assert json.loads((tmp_path / "out.json").read_text())["error"] in err


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("tx.Endpoint.write = lambda *arguments: None", " written "),
        ("tx.at = lambda tensor, index: tensor", " by index "),
    ],
    ids=["lost write", "ignored index"],
)
def test_a_fault_in_writes_or_indices_fails_the_soak(soak, fault, reason):
    _, err = finish(soak(PAIR, f"import tensorxfer as tx; {fault}"), code=1)
    assert re.search(f"wrong bytes: .*{reason}", err)


def test_a_poll_that_loses_messages_fails_the_soak(soak):
    site = """
from tensorxfer import transfer
def collect_and_raise(self, error):
    self.done() or self._operation.abandon()
    raise error
transfer._Receive.throw = collect_and_raise
"""
    process = soak(f"{PAIR} --timeout 10", site)
    reason = process.communicate(timeout=120)[1].splitlines()[-1]
    assert process.returncode == 1
    assert re.match(r"tensorxfer-bench: (loss|hang): ", reason)


def test_a_hang_fails_the_soak_and_shows_the_stacks(soak):
    process = soak(f"{PAIR} --timeout 1", FAULTY.format(fault="threading.Event().wait()"))
    *stacks, reason = process.communicate(timeout=120)[1].splitlines()
    assert process.returncode == 1
    assert re.match(r"tensorxfer-bench: hang: after 1 s, process \d is still \w+ing exch", reason)
    assert any("member.py" in line for line in stacks)


def test_a_leak_fails_the_soak(soak):
    site = FAULTY.format(fault="deliver(value), value['index'] % 3 or leak()")
    _, err = finish(soak(f"{PAIR} --messages 3000", site), code=1)
    assert re.search(r"leak: in process \d, memory grew .* threads grew .* descriptors grew", err)


@pytest.mark.parametrize(
    ("descriptors", "grows"),
    [
        ([10, 12, 14, 16, 18, 20], True),
        ([10, 30, 30, 30, 30, 30], False),  # warming up
        ([10, 10, 10, 10, 10, 90], False),  # one high sample
        ([10, 10, 12, 14, 14, 14], False),  # a few more links
        ([10, 90], False),
    ],
)
def test_what_counts_as_growth(descriptors, grows):
    assert any(growth([Usage(2**25, 8, count) for count in descriptors], peers=1)) == grows


def test_ctrl_c_leaves_no_child(start):
    # A suite that runs in the background inherits an ignored SIGINT.
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = start(f"{PAIR} --messages 1000000000", prelude=prelude)
    assert process.stdout.readline().startswith("#")
    first, second = children_of(process)
    os.kill(first, signal.SIGSTOP)  # so that the child cannot exit by itself
    process.send_signal(signal.SIGINT)
    finish(process, code=130)
    assert not is_running(first)
    assert not is_running(second)


def test_the_seed_decides_the_plan_which_has_every_kind_of_message():
    plans = [make_plan(7, number) for number in range(100)]
    assert plans[3] == make_plan(7, 3) != make_plan(8, 3)
    messages = [message for plan in plans for message in plan.messages]
    tensors = [tensor for message in messages for tensor in message.tensors]
    sizes = [math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors]
    assert min(sizes) == 0
    assert max(sizes) > 2**23
    assert len({(t.source_layout, t.target_layout) for t in tensors}) == len(LAYOUTS) ** 2
    assert len({(message.into, message.published) for message in messages}) == 4
    by_index = [message for message in messages if any(t.indexed for t in message.tensors)]
    assert len({(m.published, m.written, m.shared) for m in by_index}) == 4
