"""Isolates the run from the network, gathers its results, and reports them at the end."""

import ctypes.util
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.actors import Actor
from benchmarks.downloads import Downloader
from tests.support.sandbox import SandboxUnavailable, enter_private_network

RESULTS = pytest.StashKey[report.Results]()
DOWNLOADER = pytest.StashKey[Downloader]()


def pytest_addoption(parser):
    parser.addoption(
        "--write-docs", action="store_true", help="rewrite the figures in docs/performance.md"
    )


def pytest_configure(config):
    if config.option.write_docs and (problem := _why_not_write()):
        raise pytest.UsageError(f"--write-docs: {problem}")
    config.stash[DOWNLOADER] = Downloader()
    config.add_cleanup(config.stash[DOWNLOADER].close)
    # UCX and MPI open unauthenticated ports, so the run gets a network namespace of its own. The
    # namespace also keeps other programs' traffic out of the loopback byte counters.
    try:
        enter_private_network()
    except SandboxUnavailable as error:
        # A GPU machine may forbid namespaces, and the GPU benchmarks open no such port.
        if not all(argument.endswith("test_gpu.py") for argument in config.args):
            raise pytest.UsageError(str(error)) from error
    config.option.benchmark_quiet = True  # report.py's tables replace pytest-benchmark's
    config.stash[RESULTS] = report.Results()


def _is_whole_run(config):
    filtered = config.option.keyword or config.option.markexpr or config.option.deselect
    return not filtered and all(Path(argument).is_dir() for argument in config.args)


def _why_not_write():
    for begin, end in report.MARKERS:
        if not report.block_between(begin, end):
            return f"{report.PAGE} must hold the lines {begin} and {end}"
    # A run in which any benchmark fails writes nothing, so this is checked before it starts.
    if not ctypes.util.find_library("ibverbs"):
        return "Mooncake needs libibverbs even for TCP; on Debian, install libibverbs1"
    return None


@pytest.fixture
def results(pytestconfig):
    return pytestconfig.stash[RESULTS]


@pytest.fixture
def downloader(pytestconfig):
    return pytestconfig.stash[DOWNLOADER]


@pytest.fixture(scope="module")
def network():
    """Nine hosts on a bridge, whose links are limited."""
    from benchmarks.weights import LINK_MBIT
    from tests.support.hosts import Network

    with closing(Network(9)) as network:
        network.limit_links(f"{LINK_MBIT}mbit")
        yield network


@pytest.fixture
def spawn():
    """A function that starts an `Actor`, which is killed when the test ends."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(Actor(*args, **options)))


@pytest.fixture
def measure(benchmark):
    """Call a function that returns the times of its rounds, and record them in pytest-benchmark."""

    def measure(function):
        times = benchmark.pedantic(function)
        if benchmark.enabled:
            benchmark.stats.stats.data[:] = times  # rather than the time of the whole call
        return times

    return measure


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    results = config.stash[RESULTS]
    if tables := report.tables(results):
        terminalreporter.section("results")
        terminalreporter.write_line(tables)
    if config.option.write_docs and exitstatus == pytest.ExitCode.OK and tables:
        if _is_whole_run(config):
            report.write_docs(results)
            terminalreporter.write_line(f"\nWrote {report.PAGE} and {report.CHART}")
        else:
            titles = report.update_docs(results) or ["nothing, since no table was measured in full"]
            terminalreporter.write_line("\n  ".join([f"\nWrote in {report.PAGE}:", *titles]))
