"""tensorxfer-bench, run as people run it. Nothing here depends on speed."""

import contextlib
import json
import os
import pty
import re
import signal
import socket
import time

import pytest

from tensorxfer.bench._options import parse
from tensorxfer.bench._sizes import parse_size
from tensorxfer.bench.workloads import WORKLOADS
from tests.conftest import BACKENDS
from tests.support import bench, two_hosts
from tests.support.bench import (
    NO_GPU,
    ONCE,
    SMALL,
    TWO_LAYERS,
    children_of,
    connect_flags,
    entering,
    finish,
    is_running,
    results,
    rows,
)
from tests.support.remote import ROOT
from tests.support.two_hosts import RIGHT

start = bench.start
host_processes, hosts = two_hosts.host_processes, two_hosts.hosts

LONG = "-b 1k -e 2k -f 1.001"  # minutes of rows, for tests that end it early
# Readers of stored results count on these. Others may be added.
FIELDS_OF_VERSION_1 = """
    format version sender receiver settings started results skipped error
    host cpus available_bytes platform python tensorxfer
    backend library workloads iters warmup_iters check min_gbps
    name bytes tensors into rounds cold_us p50_us p99_us gbps route direct_copy
    checked_rounds wrong_bytes
"""

NUMPY_ALONE = "sys.modules.update(torch=None, matplotlib=None)"
# Stands in for a faulty route: `damage` changes each tensor on its way out.
FAULTY = """
import numpy as np, tensorxfer as tx
send, sent = tx.Endpoint.send, []
def faulty(self, value, *args, **options):
    if isinstance(value, np.ndarray):
        value = value.copy()
        {damage}
        sent.append(value)
    send(self, value, *args, **options)
tx.Endpoint.send = faulty
"""
# Replaces the sender's array of `pages` with an expression.
OTHER_PAGES = """
import numpy as np, tensorxfer as tx
at = tx.at
def other(layer, index):
    pages = index[1]
    return at(layer, np.s_[:, {}])
tx.at = other
"""


def wait_for_a_row(process):
    assert any(not line.startswith("#") for line in process.stdout)


@pytest.mark.slow
def test_no_arguments_sweep_with_numpy_alone(start):
    unhurried = "import time; time.monotonic = lambda: 0.0"
    out, err = finish(start(prelude=f"{NUMPY_ALONE}\n{unhurried}"))
    assert err == ""  # no progress bar, since this is no terminal
    assert re.search(r"cold \(us\) +p50 \(us\)", out)
    assert [int(row[2]) for row in rows(out)] == [8 << i for i in range(len(rows(out)))]
    assert {(row[8], row[-1]) for row in rows(out)} == {("shm", "ok")}
    assert rows(out)[-1][:2] == ["128", "MiB"]
    assert "Out of time" not in out


def test_only_the_default_sweep_is_cut_short_by_time(start):
    hurried = "import itertools, time; time.monotonic = itertools.count(0.0, 5).__next__"
    out, table = finish(start("--json -", prelude=hurried))
    assert "Out of time before 16 B" in table
    report = json.loads(out)
    assert len(report["results"]) == 1
    assert report["skipped"][-1] == "128 MiB"
    assert len(results(start("-e 16 --json -", prelude=hurried))) == 2


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_json_holds_what_the_flags_asked_for(start, backend):
    flags = "--minbytes 81 --maxbytes 1M --stepfactor 100 --iters 7 --warmup_iters 0 --check 3"
    out, err = finish(start(f"{flags} --backend {backend} --json -"))
    report = json.loads(out)
    assert (report["format"], report["version"], report["error"]) == ("tensorxfer-bench", 1, None)
    assert [row["bytes"] for row in report["results"]] == [81, 8100, 810000]
    assert len(rows(err)) == 3
    for row in report["results"]:
        assert (row["rounds"], row["checked_rounds"], row["wrong_bytes"]) == (7, 3, 0)
        assert row["route"] == backend
        assert 0 < row["p50_us"] <= row["p99_us"]
        assert row["gbps"] == pytest.approx(row["bytes"] / row["p50_us"] / 1000)

    manual = (ROOT / "docs/bench.md").read_text()
    fields = {*report, *report["sender"], *report["settings"], *report["results"][0]}
    assert {name for name in fields if f"`{name}`" not in manual} == set()
    assert set(FIELDS_OF_VERSION_1.split()) <= fields


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_route_is_the_one_that_moved_the_bytes(start, backend):
    found = results(start(f"-b 1k -e 1M -f 1024 {ONCE} --backend {backend} --json -"))
    assert [(row["route"], row["wrong_bytes"]) for row in found] == [("shm", 0), (backend, 0)]


@pytest.mark.parametrize(("warm_up", "timed"), [(2, False), (0, True)])
def test_the_first_round_is_shown_apart(start, warm_up, timed):
    # By this clock the first round takes 1000 s more than it did.
    prelude = FAULTY.format(damage="pass") + (
        "import time; clock = time.perf_counter\n"
        "time.perf_counter = lambda: clock() + 1000 * bool(sent)"
    )
    (row,) = results(start(f"-b 80 -e 80 -n 3 -w {warm_up} --json -", prelude=prelude))
    assert [row[name] > 1e9 for name in ("cold_us", "p50_us", "p99_us")] == [True, False, timed]


@pytest.mark.slow
def test_workloads_with_torch_and_a_plot(start, tmp_path):
    flags = f"--workload tiny,batch mid --library torch {ONCE} --json - --plot out.png"
    found = [(row["name"], row["tensors"], row["into"]) for row in results(start(flags))]
    assert found == [("tiny", 1, True), ("batch", 64, False), ("mid", 1, True)]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_all_is_the_dense_workloads_and_then_paged():
    assert list(WORKLOADS) == ["tiny", "batch", "mid", "bulk", "fresh", "weights"]
    assert parse(["--workload", "all"]).workloads == [*WORKLOADS, "paged"]


@pytest.mark.slow
def test_the_paged_workload_counts_the_bytes_that_move(start):
    (row,) = results(start(f"--workload paged {ONCE} --json -"))
    assert (row["bytes"], row["tensors"], row["into"]) == (24 * 2 * 320 * 8192, 24, True)
    assert (row["checked_rounds"], row["wrong_bytes"]) == (1, 0)


@pytest.mark.parametrize("backend", ["tcp", *BACKENDS])
def test_each_paged_round_has_other_pages(start, backend):
    prelude = TWO_LAYERS + OTHER_PAGES.format("print(*pages, file=sys.stderr) or pages")
    flags = f"--workload paged -n 2 -w 1 -c 2 --backend {backend}"
    out, drawn = finish(start(flags, prelude=prelude))
    assert rows(out)[0][-2:] == [backend, "ok"]
    draws = {frozenset(line.split()) for line in drawn.splitlines()}
    assert [len(pages) for pages in draws] == [320] * 5


def test_misplaced_pages_fail_the_run(start):
    prelude = TWO_LAYERS + OTHER_PAGES.format("np.r_[pages[1], pages[0], pages[2:]]")
    _, err = finish(start(f"--workload paged {ONCE}", prelude=prelude), code=1)
    assert "wrong bytes arrived in paged" in err


def test_the_whole_pools_must_fit_in_memory(start):
    prelude = "from tensorxfer.bench import _machine; _machine._memory_limits = lambda: [2**29]"
    _, err = finish(start("--workload paged", prelude=prelude), code=2)
    assert "paged needs 768 MiB of memory" in err


@pytest.mark.slow
def test_plot_of_a_sweep(start, tmp_path):
    finish(start(f"-e 1k {ONCE} --plot out.svg"))
    assert "tensor size" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("80", 80),
        ("80B", 80),
        ("4k", 4096),
        ("16M", 2**24),
        ("16MB", 2**24),
        ("16 mib", 2**24),
        ("1GiB", 2**30),
        ("1.5G", 3 * 2**29),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("damage", "wrong"),
    [
        ("value[-1] ^= 1", 1),
        ("value = sent[0] if sent else value", 1_000_000),
        ("value = np.roll(value, 4096)", None),
    ],
    ids=["one bit", "stale", "misplaced"],
)
def test_wrong_bytes_fail_the_run(start, tmp_path, damage, wrong):
    flags = f"-b 1000000 -e 1000000 {ONCE} --json out.json"
    out, err = finish(start(flags, prelude=FAULTY.format(damage=damage)), code=1)
    assert "WRONG" in out
    assert "wrong bytes" in err
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert wrong in (row["wrong_bytes"], None)


def test_checking_can_be_turned_off(start):
    out, _ = finish(start(f"{SMALL} -c 0", prelude=FAULTY.format(damage="value[0] ^= 1")))
    assert rows(out)[0][-1] == "off"


def test_min_gbps(start):
    finish(start(f"{SMALL} --min-gbps 1e-12"))
    out, err = finish(start(f"{SMALL} --min-gbps 1e9"), code=1)
    assert "--min-gbps" in err
    assert len(rows(out)) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-b 4x", "not a size"),
        ("-b 0", "less than a byte"),
        ("-b 2M -e 1M", "larger than -e"),
        ("-f 1", "above 1"),
        ("-f 1.0000001", "sizes"),
        ("-n 0", "at least 1"),
        ("-e 1000T", "of memory"),
        ("--backend pigeon", "no such backend"),
        ("--workload huge", "tiny, batch"),
        ("--workload tiny -e 1M", "its own sizes"),
        ("--json missing/out.json", "cannot write"),
        ("--json .", "cannot write"),
        ("--plot out.png", "needs matplotlib"),
        ("--library torch", "needs torch"),
        ("--library cupy", "add --device cuda"),
        ("--device gpu0", "not cpu, cuda"),
        ("--device cuda", "cannot use cuda:0: there is no GPU"),
        ("--peer-device cuda:1", "cannot use cuda:1: there is no GPU"),
        ("--listen --device cuda", "go with --connect"),
        ("--connect nonsense", "not an address"),
        ("--listen -n 5", "go with --connect"),
        ("--kills 3", "goes with the soak command"),
        ("soak -n 5", "only its own flags"),
        ("soak --processes 2", "never killed"),
        ("soak --backend pigeon", "no such backend"),
    ],
)
def test_bad_input_is_refused_before_the_run(start, tmp_path, flags, message):
    out, err = finish(start(flags, prelude=NUMPY_ALONE, env=NO_GPU), code=2)
    assert message in err
    assert out == ""
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("ending", "code"), [("Ctrl-C", 130), ("SIGTERM", 143), ("dead peer", 1), ("closed pipe", 1)]
)
def test_an_early_end_keeps_the_results_and_leaves_no_child(start, tmp_path, ending, code):
    # A suite that runs in the background inherits an ignored SIGINT.
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = start(f"{LONG} --json out.json", prelude=prelude)
    wait_for_a_row(process)
    [child] = children_of(process)
    if ending == "dead peer":
        os.kill(child, signal.SIGKILL)
    elif ending == "closed pipe":
        process.stdout.close()
    else:
        process.send_signal(code - 128)
    _, err = finish(process, code)
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["results"]
    assert report["error"] in err
    assert not is_running(child)


def test_the_child_of_a_killed_run_ends(start):
    process = start(LONG)
    wait_for_a_row(process)
    [child] = children_of(process)
    process.kill()
    deadline = time.monotonic() + 30
    while is_running(child):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_progress_bar_on_a_terminal(start):
    parent_end, child_end = pty.openpty()
    out, _ = start(f"-e 16 {ONCE}", stderr=child_end, env={"TERM": "xterm"}).communicate(
        timeout=120
    )
    os.close(child_end)
    shown = b""
    with open(parent_end, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while data := terminal.read(4096):
            shown += data
    assert b"50%  16 B" in shown
    assert shown.endswith(b"\r\x1b[K")
    assert "\x1b" not in out


def test_the_listener_prints_the_command_for_the_other_side(start):
    listener = start("--listen --backend tcp")
    flags = connect_flags(listener)
    assert "127.0.0.1" in flags
    (row,) = results(start(f"{flags} {SMALL} --json -"))
    assert (row["route"], row["wrong_bytes"]) == ("tcp", 0)
    finish(listener)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_named_backend_between_two_hosts(start, hosts, backend):
    left, right = map(entering, hosts)
    only_tcp = {"UCX_TLS": "tcp"}  # the two share a kernel, and UCX would notice
    listener = start(f"--listen {RIGHT} --backend {backend}", prefix=right, env=only_tcp)
    flags = f"{connect_flags(listener)} -b 1M -e 1M {ONCE} --json -"
    (row,) = results(start(flags, prefix=left, env=only_tcp))
    assert (row["route"], row["wrong_bytes"]) == (backend, 0)
    finish(listener)


def test_a_shared_token_needs_only_host_and_port(start):
    token = {"TENSORXFER_TOKEN": "open sesame"}
    listener = start("--listen 127.0.0.1:0", env=token)
    flags = connect_flags(listener)
    assert re.fullmatch(r"--connect 127\.0\.0\.1:\d+", flags)
    _, err = finish(start(f"{flags} {SMALL}", env={"TENSORXFER_TOKEN": "another"}), code=1)
    assert "token" in err
    finish(start(f"{flags} {SMALL}", env=token))
    finish(listener)


def test_the_listeners_failure_reaches_the_sender(start):
    listener = start("--listen", prelude=NUMPY_ALONE)
    no_wait = "import numpy; sys.modules['torch'] = numpy"  # importing torch takes seconds
    _, err = finish(start(f"{connect_flags(listener)} --library torch", prelude=no_wait), code=1)
    assert "the receiver stopped: --library torch needs torch" in err
    finish(listener, code=2)


def test_connecting_to_nobody(start):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        flags = f"--connect 127.0.0.1:{reserved.getsockname()[1]}"
        _, err = finish(start(flags, env={"TENSORXFER_TOKEN": "open sesame"}), code=1)
    assert "no receiver answers" in err
