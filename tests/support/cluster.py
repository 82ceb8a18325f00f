"""A real Ray cluster, shared by the tests and the benchmarks.

Its driver is a Remote in its own network and PID namespaces, where it is the first process. So Ray
can reach nothing outside, and all of Ray's processes end with the driver, however the driver ends.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile

from tests.support.processes import eventually
from tests.support.remote import HANG_TIMEOUT, ROOT, Remote
from tests.support.sandbox import SandboxUnavailable
from tests.support.tensors import MiB

HEAD, OTHER = "192.0.2.1", "192.0.2.2"  # reserved for documentation
ISOLATED = "unshare --user --map-root-user --net --pid --mount-proc --fork --kill-child".split()  # noqa: SIM905
VETH_PAIR = "ip link add name head type veth peer name other"
SMALLEST_STORE = 80 * MiB

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    # On a busy machine, Ray must wait rather than kill a process that it finds slow or large.
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_local_fs_capacity_threshold": "1",
    "RAY_health_check_failure_threshold": "1000",
    "RAY_raylet_start_wait_time_s": str(HANG_TIMEOUT),
    "RAY_worker_register_timeout_seconds": str(HANG_TIMEOUT),
    "RAY_agent_register_timeout_ms": str(HANG_TIMEOUT * 1000),
    "RAY_rdt_fetch_fail_timeout_milliseconds": str(HANG_TIMEOUT * 1000),
}


@contextlib.contextmanager
def driver(store_bytes=SMALLEST_STORE, env=None, python=sys.executable):
    """Gives a Remote that has started a cluster of one node, and is connected to it."""
    try:
        subprocess.run([*ISOLATED, *VETH_PAIR.split()], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SandboxUnavailable(f"cannot make namespaces for Ray: {error}") from error
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
        own = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": directory,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),  # or Ray would leave one in the home directory
        }
        process = Remote(prefix=ISOLATED, env=SETTINGS | own | (env or {}), python=python)
        try:
            process.run(_start, store_bytes)
            yield process
        finally:
            process.kill()


def output_of(driver, *arguments):
    """Runs Python with these arguments as a child of the driver, so that it joins the cluster."""
    command = [sys.executable, *arguments]
    driver.start(lambda _: subprocess.run(command, capture_output=True, text=True))
    driver.finished(within=HANG_TIMEOUT)  # Starting a script's actors may take as long again.
    script = driver.result()
    assert script.returncode == 0, script.stderr
    return script.stdout


def _start(_, store_bytes):
    import ray

    setup = f"{VETH_PAIR} && ip link set other up && {_bring_up('head', HEAD)}"
    subprocess.run(setup, shell=True, check=True)
    _await_link_up()
    context = ray.init(
        num_cpus=8,
        num_gpus=0,
        object_store_memory=store_bytes,
        include_dashboard=False,
        _node_ip_address=HEAD,
    )
    os.environ["RAY_ADDRESS"] = context.address_info["gcs_address"]  # for the driver's children


def add_node():
    """In the driver: starts a node at OTHER, in another network, with the resource "other"."""
    import ray

    start = (
        f"{sys.executable} -m ray.scripts.scripts start --address=$RAY_ADDRESS --block "
        f"--node-ip-address={OTHER} --object-store-memory={SMALLEST_STORE} "
        """--num-cpus=1 --num-gpus=0 --resources='{"other": 1}'"""
    )
    apart = "export UCX_TLS=tcp"  # or UCX would see that the nodes share memory
    script = f"echo; read _; {apart} && {_bring_up('other', OTHER)} && {start}"
    node = subprocess.Popen(
        ["unshare", "--net", "--mount", "sh", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    node.stdout.readline()  # the node's namespace exists now
    subprocess.run(["ip", "link", "set", "other", "netns", str(node.pid)], check=True)
    node.stdin.close()
    assert eventually(lambda: "other" in ray.cluster_resources(), HANG_TIMEOUT)
    _await_link_up()
    return node


def _await_link_up():
    """Waits for the link to be up, because UCX ignores a device that is down when UCX starts."""
    show = ["ip", "link", "show", "head"]
    assert eventually(lambda: b"state UP" in subprocess.check_output(show), HANG_TIMEOUT)


def _bring_up(device, address):
    return (
        f"ip link set lo up && ip addr add {address}/24 dev {device} && ip link set {device} up "
        "&& mount -t sysfs sys /sys"  # where UCX looks for this namespace's devices
    )
