"""tensorxfer-bench weights, run as people run it. Nothing here depends on speed."""

import contextlib
import json
import os
import signal

import numpy as np
import pytest

from tensorxfer.bench._array_ops import array_ops
from tensorxfer.bench._errors import UsageError
from tensorxfer.bench._options import parse
from tensorxfer.bench._weights.model import Shards, model_bytes
from tests.support import bench
from tests.support.bench import (
    NO_GPU,
    NUMPY_ALONE_SITE,
    children_of,
    connect_flags,
    entering,
    finish,
    is_running,
    rows,
)
from tests.support.hosts import Network
from tests.support.remote import ROOT

start = bench.start

PAIR = "weights --size 1M --trainers 1 --workers 1"
# Stands in for a faulty library: `fault` runs in a worker after each update.
FAULTY = """
import numpy as np, tensorxfer as tx
init, update, endpoints, targets = tx.Subscriber.__init__, tx.Subscriber.update, [], []
def remember(self, endpoint, leader, into):
    endpoints.append(endpoint), targets.extend(into.values())
    init(self, endpoint, leader, into)
def faulty(*arguments, **options):
    update(*arguments, **options)
    {fault}
tx.Subscriber.__init__, tx.Subscriber.update = remember, faulty
"""


def test_uneven_shards_arrive_whole_and_then_as_deltas(start):
    flags = "weights --size 1001k --trainers 3 --workers 2 --steps 2 --changed 2% --deltas on"
    out, table = finish(start(f"{flags} --json -", site=NUMPY_ALONE_SITE))
    assert [row[-2:] for row in rows(table)] == [["no", "ok"], ["yes", "ok"]]
    report = json.loads(out)
    assert (report["format"], report["version"], report["error"]) == ("tensorxfer-weights", 1, None)
    whole, delta = report["steps"]
    assert delta["trainer_bytes"] < report["model_bytes"] / 4
    assert whole["trainer_bytes"] >= report["model_bytes"]
    assert 0 < whole["pause_ms"] <= whole["sync_ms"]

    manual = (ROOT / "docs/bench.md").read_text()
    assert {
        name for name in {*report, *report["settings"], *whole} if f"`{name}`" not in manual
    } == set()


def test_one_wrong_bit_fails_the_run(start):
    site = FAULTY.format(fault="targets[0].tensor.view(np.uint16)[-1, -1] ^= 1")
    out, err = finish(start(f"{PAIR} --steps 1", site=site), code=1)
    assert rows(out)[0][-2:] == ["1", "WRONG"]
    assert "wrong weights arrived in step 1" in err


def test_a_workers_error_reaches_the_trainer_side(start):
    site = FAULTY.format(fault="raise tx.LimitExceeded('No room.')")
    _, err = finish(start(PAIR, site=site), code=1)
    assert "worker 0 on " in err
    assert "stopped: No room." in err


def test_a_dead_process_ends_the_run_and_its_results_are_kept(start, tmp_path):
    process = start(f"{PAIR} --steps 1000000000 --json out.json")
    assert any(not line.startswith("#") for line in process.stdout)
    first, second = children_of(process)
    os.kill(first, signal.SIGKILL)
    _, err = finish(process, code=1)
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["steps"]
    assert report["error"] in err
    assert not is_running(second)


@pytest.mark.slow
def test_workers_on_other_hosts_listen_where_they_can_relay(start, tmp_path):
    show_address = FAULTY.format(fault="print(endpoints[0].address)")
    with contextlib.closing(Network(2)) as network:
        trainer, worker = network.hosts
        job = "--size 1M --trainers 1 --workers 2 --tp 1 --steps 1 --json out.json"
        listener = start(f"weights --listen {trainer.ip} {job}", prefix=entering(trainer))
        flags = connect_flags(listener)
        first = start(flags, prefix=entering(worker), site=show_address)
        second = start(flags, prefix=entering(trainer))
        assert f"@{worker.ip}:" in finish(first)[0]
        finish(second)
        finish(listener)
    [step] = json.loads((tmp_path / "out.json").read_text())["steps"]
    assert step["wrong_elements"] == 0


def test_a_worker_notices_that_the_trainer_side_has_gone(start):
    token = {"TENSORXFER_TOKEN": "open sesame"}
    listener = start(f"{PAIR} --steps 1000000000 --listen 127.0.0.1", env=token)
    flags = connect_flags(listener)
    assert "@" not in flags
    worker = start(flags, env=token)
    assert any(line.endswith(" ok\n") for line in listener.stdout)
    listener.kill()
    finish(worker, code=1)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_a_step_changes_the_share_that_was_asked_for(share):
    shards = Shards(array_ops("numpy"), 2**20, 0, 1, is_trainer=False)
    shards.fill(seed=3, changes=7 * share)
    changed = shards.count_wrong(seed=3, changes=8 * share)
    assert changed == pytest.approx(share * model_bytes(2**20) / 2, rel=0.05)
    assert shards.count_wrong(seed=4, changes=7 * share) > 0.99 * 2**19


def test_every_sharding_is_of_the_same_model():
    whole = Shards(array_ops("numpy"), 9000, 0, 1, is_trainer=False)
    whole.fill(seed=1, changes=0.3)
    for is_trainer, rank in np.ndindex(2, 3):  # one of the three has no row of a tensor
        part = Shards(array_ops("numpy"), 9000, rank, 3, is_trainer)
        part.fill(seed=1, changes=0.3)
        for name, shard in part.state.items():
            box = tuple(map(slice, shard.offset, np.add(shard.offset, shard.tensor.shape)))
            assert np.array_equal(whole.state[name].tensor[box], shard.tensor)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("weights --changed 5", "not a share"),
        ("weights --changed nan", "not a share"),
        ("weights --workers 3 --tp 2", "not a multiple"),
        ("weights --trainers 0", "at least 1"),
        ("weights --deltas yes", "invalid choice"),
        ("weights --min-gbps 1", "does not take --min-gbps"),
        ("weights --connect node1:7000 --size 1G", "go with --listen"),
        ("--steps 3", "goes with the weights command"),
        ("--weights", "goes with the soak command"),
        ("soak --workers 3", "goes with the weights command"),
        ("soak --weights --messages 5", "does not take --messages"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        parse(flags.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size 1000T", "of memory"),
        ("--backend pigeon", "no such backend"),
        ("--device cuda", "there is no GPU"),
        ("--library torch", "needs torch"),
        ("--connect nonsense", "not an address"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_run(start, flags, message):
    out, err = finish(start(f"weights {flags}", env=NO_GPU, site=NUMPY_ALONE_SITE), code=2)
    assert message in err
    assert out == ""


def test_the_flags_of_weights_make_no_abbreviation_of_another_flag_ambiguous():
    from tensorxfer.bench._options import parse

    assert parse(["--step", "4", "--ch", "0", "--t", "9"]).stepfactor == 4
    assert parse(["--work", "weights"]).workloads == ["weights"]
    assert parse(["weights", "--steps", "4"]).steps == 4
