"""What was written for release 0.1.0 runs unchanged. The files come from that release's commit."""

import ast
import importlib
import inspect
import json
import re
import subprocess

import pytest

import tensorxfer as tx
from tests.conftest import unavailable
from tests.support import bench, cluster
from tests.support.remote import ROOT
from tests.support.sandbox import SandboxUnavailable
from tests.support.scripts import check_example_backend, check_page, lines_of

RELEASE = "0e62c59"

pytestmark = pytest.mark.slow
start = bench.start


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the release's files. No script is at its top, so none imports its package."""
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "archive", RELEASE, "README.md", "docs", "examples", "tensorxfer"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        unavailable(f"this needs git and a clone that has commit {RELEASE}: {error}")
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize(
    "page", ["README", "docs/guide", "docs/backends", "docs/registration", "docs/troubleshooting"]
)
def test_a_page_runs_and_prints_what_it_shows(release, page, tmp_path):
    check_page(release / f"{page}.md", tmp_path)


FIRST_AND_LAST_LINES = {
    "event_loop.py": ["answers: 0 1 2 3 4 5 6 7"],
    "processes.py": ["found the true weights: True"],
    "resharding.py": ["every generator has its columns: True", "bytes moved, in models: 1.0"],
    "state_dict.py": ["same output before: False", "same output after: True"],
}


@pytest.mark.parametrize("example", FIRST_AND_LAST_LINES)
def test_an_example_prints_what_it_did(release, example):
    first, *rest = lines_of(release / "examples" / example)
    assert [first, *rest[-1:]] == FIRST_AND_LAST_LINES[example]


def test_the_torch_distributed_example_runs(release):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port=29733"
    script = release / "examples/torch_distributed.py"
    assert {
        "rank 0 has episodes of [20, 21] steps from rank 1",
        "rank 1 has episodes of [10, 11] steps from rank 0",
    } <= set(lines_of(*torchrun, script, GLOO_SOCKET_IFNAME="lo"))


def test_the_example_backend_installs_and_passes(release, tmp_path):
    check_example_backend(release / "examples/backend", tmp_path)


@pytest.fixture(scope="module")
def driver():
    try:
        with cluster.driver() as driver:
            yield driver
    except SandboxUnavailable as error:
        unavailable(str(error))


def test_the_reward_rises_in_the_grpo_example(release, driver):
    output = cluster.output_of(driver, release / "examples/grpo.py")
    first, *_, last = map(float, re.findall(r"reward (\S+)", output))
    assert first < 0.3
    assert last > 0.8


def public_definitions(release, module):
    """The syntax trees of the functions and classes in a module's `__all__`."""

    def statements(module):
        path = release / module.replace(".", "/")
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        return ast.parse(file.read_text()).body

    def find(module, name):
        for node in statements(module):
            if getattr(node, "name", None) == name:
                return node
            if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
                return find(node.module, name)
        raise AssertionError(f"{module} has no {name}")

    [names] = (node.value for node in statements(module) if ast.unparse(node).startswith("__all__"))
    return [find(module, name) for name in ast.literal_eval(names)]


def check_definition(old, new):
    """A class still has its public methods, and a function takes every call that it took."""
    if isinstance(old, ast.ClassDef):
        for member in old.body:
            if not isinstance(member, ast.FunctionDef):
                continue
            # Only an endpoint makes a Transfer.
            if member.name[0] != "_" or (member.name[:2] == "__" and old.name != "Transfer"):
                method = getattr(new, member.name)
                if not member.decorator_list:
                    check_definition(member, method)
        return
    signature = inspect.signature(new)
    positional = [argument.arg for argument in old.args.args]
    names = positional + [argument.arg for argument in old.args.kwonlyargs]
    defaults = [None] * (len(positional) - len(old.args.defaults))
    defaults += old.args.defaults + old.args.kw_defaults
    assert list(signature.parameters)[: len(positional)] == positional, new
    signature.bind(*positional, **dict.fromkeys(names[len(positional) :]))
    signature.bind(**{name: 0 for name, value in zip(names, defaults, strict=True) if not value})


@pytest.mark.parametrize("module", ["", ".backends", ".testing", ".integrations.ray"])
def test_public_functions_and_methods_keep_their_arguments(release, module):
    today = importlib.import_module(f"tensorxfer{module}")
    for definition in public_definitions(release, today.__name__):
        assert definition.name in today.__all__
        check_definition(definition, getattr(today, definition.name))


def table(page, heading):
    """Maps each name in a section's first columns to the names in the rest of its row."""
    section = page.read_text().partition(f"\n## {heading}\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| (`.*?) \|(.*)", section, re.M)
    assert rows
    names = re.compile(r"`([\w-]+)[^`]*`").findall
    return {name: names(rest) for first, rest in rows for name in names(first)}


def test_every_counter_remains(release):
    with tx.Endpoint() as ep:
        assert table(release / "docs/api.md", "Counters").keys() <= ep.stats().keys()


def test_the_benchmark_keeps_its_flags_and_the_fields_of_its_json(release, start):
    page = release / "docs/bench.md"
    flags = table(page, "Flags") | table(page, "soak")
    usage = bench.finish(start("--help"))[0]
    assert flags.keys() <= set(re.findall(r"-[\w-]+", usage))

    document = json.loads(bench.finish(start(f"{bench.SMALL} --json -"))[0])
    assert (document["format"], document["version"]) == ("tensorxfer-bench", 1)
    assert table(page, "JSON").keys() <= document.keys()
    document["results"] = document["results"][0]
    for field in "sender", "receiver", "settings", "results":
        assert set(table(page, "JSON")[field]) <= document[field].keys()
