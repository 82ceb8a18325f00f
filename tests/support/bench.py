"""Running tensorxfer-bench as a command, and reading its output.

A test file takes the fixture by assigning it to a name of its own: `start = bench.start`.
"""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import unavailable

ONCE = "-n 1 -w 0"
SMALL = f"-b 80 -e 80 {ONCE}"

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
NUMPY_ALONE_SITE = "import sys; sys.modules.update(torch=None, jax=None, ml_dtypes=None)"
# The sender describes each case to the receiver, so this shrinks both pools.
TWO_LAYERS = """
import dataclasses
from tensorxfer.bench.workloads import ALL_WORKLOADS, PAGED
ALL_WORKLOADS["paged"] = dataclasses.replace(PAGED, shapes=PAGED.shapes[:2])
"""


@pytest.fixture
def start(tmp_path):
    """Starts the command in a folder of its own, after any `prelude` of Python.

    `site` is Python that the command and each of its child processes run first.
    """
    with contextlib.ExitStack() as stack:

        def start(flags="", *, prelude=None, site=None, prefix=(), env=(), stderr=subprocess.PIPE):
            if site:
                (tmp_path / "sitecustomize.py").write_text(site)
                path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
                env = {**dict(env), "PYTHONPATH": path}
            program = ["-m", "tensorxfer.bench"]
            if prelude:
                entry = "from tensorxfer.bench.cli import main; sys.exit(main())"
                program = ["-c", f"import sys\n{prelude}\n{entry}"]
            process = subprocess.Popen(
                [*prefix, sys.executable, *program, *shlex.split(flags)],
                cwd=tmp_path,
                env={**os.environ, **dict(env)},
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def finish(process, code=0):
    """Returns what it printed. A failure must be one line."""
    out, err = process.communicate(timeout=120)
    if "cannot install a seccomp filter" in err:
        unavailable(err)
    assert process.returncode == code, err
    if code:
        assert re.fullmatch(r"tensorxfer-bench: [^\n]+\n", err)
    return out, err


def rows(out):
    return [line.split() for line in out.splitlines() if not line.startswith("#")]


def results(process):
    return json.loads(finish(process)[0])["results"]


def children_of(process):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == process.pid:
                yield int(stat.parent.name)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def entering(host):
    """The command that runs another on a host, with that host's /sys, where UCX looks."""
    enter = f"nsenter --target={host.pid} --user --net --preserve-credentials unshare --mount"
    command = [*enter.split(), "sh", "-c", 'mount -t sysfs sys /sys && exec "$@"', "sh"]
    if error := subprocess.run([*command, "true"], capture_output=True, text=True).stderr:
        unavailable(f"cannot mount sysfs: {error}")
    return command


def connect_flags(listener):
    """The flags of the command that a listener prints."""
    line = next(line for line in listener.stdout if "--connect" in line)
    return line.strip().removeprefix("tensorxfer-bench ")
