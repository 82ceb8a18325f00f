"""The soak of weight sync passes on the library as it is, and fails on each kind of fault."""

import json
import re

import pytest

from tests.support import bench
from tests.support.bench import NUMPY_ALONE_SITE, finish

start = bench.start

PAIR = "soak --weights --size 64k --trainers 1 --workers 1 --kills 0"
# Stands in for a faulty library: `fault` runs in a worker in place of each update.
FAULTY = """
import os, threading, numpy as np, tensorxfer as tx
init, real, targets, kept = tx.Subscriber.__init__, tx.Subscriber.update, [], []
def remember(*arguments, **options):
    targets.extend(arguments[3].values())
    init(*arguments, **options)
def faulty(*arguments, **options):
    update = lambda: real(*arguments, **options)
    return {fault}
tx.Subscriber.__init__, tx.Subscriber.update = remember, faulty

def flip_last_bit():
    targets[0].tensor.view(np.uint16)[-1, -1] ^= 1

def time_out():
    raise tx.TransferTimeout("Too slow.")

def leak():
    kept.append(([os.dup(2) for _ in range(8)], b"x" * 2**25))
    for _ in range(4):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
"""


@pytest.mark.slow
def test_a_soak_with_faults_passes_with_numpy_alone(start):
    job = "--size 1M --trainers 2 --workers 4 --steps 30 --kills 5 --seed 11"
    out, table = finish(start(f"soak --weights {job} --json -", site=NUMPY_ALONE_SITE))
    report = json.loads(out)
    assert table.endswith("# Passed: no wrong byte, hang, crash or growth.\n")
    assert (report["format"], report["error"]) == ("tensorxfer-weights-soak", None)
    assert min(report["totals"][name] for name in ("updates", "kills", "stops", "restarts")) > 0
    assert min(report["rounds"][-1]["leader"].values()) > 0


FAULTS = {
    "wrong bit": ("(update(), flip_last_bit())[0]", r"wrong weights: after update, 1 elements"),
    "wrong number": ("update() + 1", r"wrong version: .* it returned"),
    "write before an error": (
        "flip_last_bit(), time_out()",
        r"wrong weights: after TransferTimeout, 1 elements",
    ),
    "no progress": ("time_out()", r"stuck: .*Too slow"),
}


@pytest.mark.parametrize(("fault", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_fault_fails_the_soak(start, fault, reason):
    _, err = finish(start(f"{PAIR} --steps 3", site=FAULTY.format(fault=fault)), code=1)
    assert re.search(reason, err)


@pytest.mark.slow
def test_a_leak_fails_the_soak(start):
    site = FAULTY.format(fault="(options['timeout'] > 10 and leak(), update())[1]")
    _, err = finish(start(f"{PAIR} --steps 30", site=site), code=1)
    assert re.search(r"leak: in worker 0, memory grew .* threads grew .* descriptors grew", err)
