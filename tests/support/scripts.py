"""Running the examples and the code in the docs, each in an interpreter of its own."""

import os
import re
import shutil
import subprocess
import sys

from tensorxfer.testing import BackendConformance
from tests.support.remote import ROOT


def lines_of(*arguments, cwd=ROOT / "examples", **env):
    """Runs Python with these arguments and variables, and returns what it printed."""
    run = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout.splitlines()


def code_in(page, language="python"):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


def check_page(page, tmp_path):
    """Runs a page's code, which has to print what the comment after each `print` shows."""
    source = code_in(page)
    (tmp_path / "page.py").write_text(source)
    output = "\n".join(lines_of("page.py", cwd=tmp_path))
    assert output
    for shown in re.findall(r"print\(.*\)\n *# (.*)", source):
        # Which copy is in use depends on the kernel's settings.
        assert shown.partition(", with")[0] in output


def check_example_backend(folder, tmp_path):
    """Installs the example backend, and runs its tests."""
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(folder, source)
    offline = ["--no-index", "--no-build-isolation", "--no-deps"]
    lines_of("-m", "pip", "install", *offline, "--target", site, source)
    (source / "tensorxfer_sockets.py").unlink()  # only the installed one is to be found

    env = {"PYTHONPATH": str(site), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    count = sum(name.startswith("test_") for name in vars(BackendConformance))
    assert f" {count} passed in" in lines_of("-m", "pytest", cwd=source, **env)[-1]
