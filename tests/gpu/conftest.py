"""Gives the fixtures of tests/conftest.py a GPU, and the routes that there are for one."""

import os
import signal
import uuid
from collections import defaultdict

import pytest

from tests import conftest
from tests.gpu import REAL
from tests.support.cuda import arrays, build
from tests.support.cuda.arrays import runtime

on_stand_in = pytest.mark.skipif(REAL, reason="needs the stand-in's controls, or its two devices")

# Time on a real GPU is short, so a run there begins with the most informative files.
RUN_FIRST = ["hazards", "routes", "streams", "torch", "memory", "graph_capture", "jax", "values"]


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}": rank for rank, name in enumerate(RUN_FIRST)}
    if REAL:
        items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def why_absent(backend):
    """Returns why this machine lacks the backend, or "" if it has it."""
    from tensorxfer import _core  # imports NumPy
    from tensorxfer._system import libucp

    if backend in ("ucx", "nixl") and not libucp.nixl_package():
        return "NIXL, whose package has the UCX that knows of GPUs, is not installed"
    if backend == "ucx" and not hasattr(_core, "start_ucx"):
        return "tensorxfer was built without UCX's headers"
    return ""


class Route(conftest.Route):
    @property
    def gpu(self):
        """The route of a tensor from one GPU to another."""
        return "cuda_ipc" if self.backend == "auto" else self.backend

    @property
    def host(self):
        """The route of a large tensor from host memory to host memory."""
        return self.link if self.gpu in ("cuda_ipc", "nccl") else self.backend


ROUTES = {
    "auto": Route("auto"),
    "nccl": Route("nccl"),
    **{name: Route(*route) for name, route in conftest.ROUTES.items()},
}


def on_routes(*names):
    """Limits a test to these routes."""
    return pytest.mark.parametrize("route", names, indirect=True)


@pytest.fixture(params=ROUTES)
def route(request):
    if reason := why_absent(request.param):
        pytest.skip(reason) if REAL else conftest.unavailable(reason)
    return ROUTES[request.param]


@pytest.fixture(scope="session")
def environment():
    if not REAL:
        try:
            return arrays.environment()
        except build.CannotBuildError as error:
            conftest.unavailable(str(error))
    try:
        runtime.ask("cuDeviceGet", 0)
    except (OSError, runtime.CudaError) as error:
        pytest.fail(f"TX_TEST_GPU is set, but there is no GPU: {error}", pytrace=False)
    search_path = filter(None, [str(build.ROOT), os.environ.get("PYTHONPATH")])  # if not installed
    return {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": ":".join(search_path)}


def as_another_host():
    """NCCL lets two ranks share a GPU only if it takes them to be on different hosts."""
    return {"NCCL_HOSTID": uuid.uuid4().hex, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@pytest.fixture(scope="module")
def _idle_processes():
    """The processes that later tests can reuse, by their settings."""
    idle = defaultdict(list)
    yield idle
    for processes in idle.values():
        for process in processes:
            process.kill()


@pytest.fixture
def spawn(environment, _idle_processes):
    """Gives a process with no endpoint yet. After the test, each must pass `assert_clean`."""
    from tests.support import gpu  # imports NumPy
    from tests.support.remote import Remote

    spawned = []

    def spawn(*, direct_copy=True, fresh=False, env=None):
        idle = [] if fresh else _idle_processes[direct_copy, str(env)]
        env = environment | as_another_host() | (env or {})
        process = idle.pop() if idle else Remote(direct_copy=direct_copy, env=env)
        spawned.append((process, None if fresh else idle))
        return process

    yield spawn
    clean = False
    try:
        for process, _ in spawned:
            process.signal(signal.SIGCONT) if process.reusable else process.kill()
        survivors = [process for process, _ in spawned if process.reusable]
        for process in survivors:
            process.close()
        for process in survivors:
            process.run(lambda _: gpu.assert_clean())
        clean = True
    finally:
        for process, idle in spawned:
            if clean and process.reusable and idle is not None:
                idle.append(process)
            else:
                process.kill()


@pytest.fixture
def peer(spawn, route):
    """Gives a process with an endpoint on the test's route. Takes the Endpoint's options."""

    def peer(*, fresh=False, env=None, **options):
        process = spawn(direct_copy=route.direct_copy, fresh=fresh, env=env)
        return process.open(route.backend, timeout=60, **options)

    return peer
