"""Fixtures that run a test on every route, between real processes."""

import contextlib
import os
import random
import signal
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from tests.support import sandbox

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        choices=SAMPLES,
        help="quick: one case of each test that is not slow; "
        "routes: each test on several routes, and each of its cases on at least one",
    )


def pytest_collection_modifyitems(config, items):
    if not (sample := SAMPLES.get(config.getoption("sample"))):
        return
    cases_by_test = defaultdict(list)
    for item in items:
        cases_by_test[item.nodeid.partition("[")[0]].append(item)
    kept = {case for test, cases in cases_by_test.items() for case in sample(test, cases)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def parameter(case, name):
    return case.callspec.params.get(name) if hasattr(case, "callspec") else None


def quick_sample(test, cases):
    """The tests of one file prefer the same route, since they can then share their processes."""

    def rank(case):
        route = [parameter(case, name) for name in ("route", "backend", "actors")]
        seeds = f"{case.path.name} {route}", case.nodeid
        return [random.Random(seed).random() for seed in seeds]

    return sorted((case for case in cases if not case.get_closest_marker("slow")), key=rank)[:1]


def routes_sample(test, cases):
    """Divides the test's cases among its routes, which for most files are shm, tcp and one more."""
    by_route = defaultdict(list)
    for case in cases:
        if parameter(case, "actors") != "ucx":  # Ray needs a new cluster for each backend
            by_route[parameter(case, "route")].append(case)
    yield from by_route.pop(None, [])
    if set(by_route) == set(ROUTES.values()) and not test.startswith(ON_EVERY_ROUTE):
        for name in random.Random(cases[0].path.name).sample(["shm-ring", *BACKENDS], 2):
            del by_route[ROUTES[name]]
    for offset, on_route in enumerate(by_route.values()):
        random.Random(test).shuffle(on_route)
        stride = min(len(on_route), len(by_route))
        yield from (case for n, case in enumerate(on_route, offset) if n % stride == 0)


ON_EVERY_ROUTE = ("tests/faults/", "tests/transports/")
SAMPLES = {"quick": quick_sample, "routes": routes_sample}


def pytest_configure():
    for variable in [name for name in os.environ if name.startswith("TENSORXFER_")]:
        del os.environ[variable]
    # UCX opens unauthenticated ports. This has to come before NumPy's import starts threads.
    with contextlib.suppress(sandbox.SandboxUnavailable):
        sandbox.enter_private_network()


class Route(NamedTuple):
    backend: str
    direct_copy: bool = True

    @property
    def link(self):
        """The route of the inline tensors."""
        return "tcp" if self.backend == "tcp" else "shm"

    def bytes_by_route(self, *sizes):
        """The bytes by route, for tensors of these sizes."""
        counts = Counter()
        for size in sizes:
            counts[self.link if size <= 2**16 else self.backend] += size
        return dict(counts)


BACKENDS = ["ucx", "nixl"]
ROUTES = {
    "shm": Route("shm"),
    "shm-ring": Route("shm", direct_copy=False),
    "tcp": Route("tcp"),
    **{name: Route(name) for name in BACKENDS},
}


LINKS = {name: route for name, route in ROUTES.items() if route.backend == route.link}
on_links = pytest.mark.parametrize("route", LINKS.values(), ids=LINKS)
"""For a test that is not to run through the backends too."""


@pytest.fixture(params=ROUTES.values(), ids=ROUTES)
def route(request):
    return request.param


@pytest.fixture(scope="module")
def _idle_processes():
    """Importing torch takes seconds, so processes serve one test after another. Each file has its
    own, or an outcome could depend on which files ran before: a process with JAX cannot fork."""
    idle = {True: [], False: []}
    yield idle
    for process in idle[True] + idle[False]:
        process.kill()


@pytest.fixture
def spawn(_idle_processes):
    """Gives a process with no endpoint yet. Ask for a `fresh` one if the test changes it."""
    from tests.support.remote import Remote  # imports NumPy

    reusable, disposable = [], []

    def spawn(*, direct_copy=True, fresh=False, **options):
        idle = _idle_processes[direct_copy]
        if fresh or options:
            disposable.append(Remote(direct_copy=direct_copy, **options))
            return disposable[-1]
        reusable.append((idle.pop() if idle else Remote(direct_copy=direct_copy), idle))
        return reusable[-1][0]

    yield spawn
    for process in disposable:
        process.kill()
    for process, _ in reusable:
        process.signal(signal.SIGCONT) if process.reusable else process.kill()
    for process, idle in reusable:
        if process.reusable:
            process.close()
            idle.append(process)


@pytest.fixture
def peer(spawn, route):
    """Gives a process with an endpoint on the test's route. Takes the Endpoint's options."""

    def peer(*, fresh=False, timeout=30, **options):
        process = spawn(direct_copy=route.direct_copy, fresh=fresh)
        return process.open(route.backend, timeout=timeout, **options)

    return peer


@pytest.fixture
def a(peer):
    return peer()


@pytest.fixture
def b(peer):
    return peer()


@pytest.fixture
def endpoints():
    """Opens endpoints in this process."""
    import tensorxfer as tx  # imports NumPy

    opened = []

    def open_some(count, **options):
        opened.extend(tx.Endpoint(timeout=30, **options) for _ in range(count))
        return opened[-count:]

    yield open_some
    for ep in opened:
        with contextlib.suppress(tx.TransferError):
            ep.close(timeout=0)


@pytest.fixture(scope="session")
def cuda_environment():
    """Variables under which a process has the stand-in driver."""
    from tests.support.cuda import build  # imports NumPy

    try:
        return build.environment()
    except build.CannotBuildError as error:
        unavailable(str(error))


def unavailable(reason):
    """Skips a test for what this machine lacks. CI has everything, so there it fails."""
    pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
