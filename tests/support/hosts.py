"""Network namespaces as hosts, joined by a bridge on which links can be cut or throttled."""

import contextlib
import ctypes
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.conftest import unavailable
from tests.support.processes import eventually
from tests.support.remote import Remote

_NEW_HOST = ["unshare", "--user", "--map-root-user", "--net"]


def ip_of(number):
    return f"192.0.2.{number + 1}"  # reserved for documentation


def _mac_of(number):
    return f"02:00:00:00:00:{number + 1:02x}"


def shell(host, *commands):
    """Runs commands in a process that has a network of its own. Gives the last one's output."""
    test_namespace = os.readlink("/proc/self/ns/net")

    def run(_):
        assert os.readlink("/proc/self/ns/net") != test_namespace
        return [subprocess.check_output(command.split()) for command in commands][-1]

    return host.run(run)


def enter(pid):
    """Moves this process, which must have one thread, to the host whose process has that id."""
    libc = ctypes.CDLL(None, use_errno=True)
    for kind in "user", "net":
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter a host's {kind} namespace")


class Traffic(NamedTuple):
    received: int
    sent: int


def traffic(host):
    """The bytes that have crossed the host's interface."""
    counters = Path(f"/proc/{host.pid}/net/dev").read_text().partition("eth0:")[2].split()
    return Traffic(received=int(counters[0]), sent=int(counters[8]))


class Network:
    """Each of `hosts` is a process with one interface, eth0, whose address is its `ip`."""

    def __init__(self, count):
        try:
            trial = "ip link add type veth && ip link add type bridge"
            subprocess.run([*_NEW_HOST, "sh", "-c", trial], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            unavailable(f"cannot make network namespaces with a bridge: {error}")
        self._switch = Remote(prefix=_NEW_HOST)
        beside = ["nsenter", f"--target={self._switch.pid}", "--user", "--preserve-credentials"]
        apart = {"UCX_TLS": "tcp"}  # or UCX would see that they share memory
        self.hosts = [Remote(prefix=[*beside, "unshare", "--net"], env=apart) for _ in range(count)]
        shell(self._switch, "ip link add switch up type bridge")
        for number in range(count):
            self._plug_in(number)
        for number, host in enumerate(self.hosts):
            assert eventually(lambda host=host: b"state UP" in shell(host, "ip link show eth0"))
            port = f"bridge link show dev port{number}"
            assert eventually(lambda port=port: b"forwarding" in shell(self._switch, port))

    def _plug_in(self, number):
        host = self.hosts[number]
        host.ip = ip_of(number)
        far_end = f"eth0 address {_mac_of(number)} netns {host.pid}"
        shell(self._switch, f"ip link add port{number} up master switch type veth peer {far_end}")
        shell(
            host, "ip link set lo up", f"ip addr add {host.ip}/24 dev eth0", "ip link set eth0 up"
        )
        # Otherwise a failed ARP request would tell a host that another has gone.
        for other in {*range(len(self.hosts))} - {number}:
            shell(host, f"ip neigh add {ip_of(other)} lladdr {_mac_of(other)} dev eth0")

    def close(self):
        for process in [*self.hosts, self._switch]:
            process.kill()

    def limit_links(self, rate):
        """Holds each host's link to a rate in each direction, with a queue of 50 ms."""
        # The burst is larger than an offloaded segment, which tbf would otherwise have to split.
        bucket = f"root tbf rate {rate} burst 128k latency 50ms"
        for number, host in enumerate(self.hosts):
            shell(host, f"tc qdisc add dev eth0 {bucket}")
            shell(self._switch, f"tc qdisc add dev port{number} {bucket}")

    def cut(self, host, other):
        """Resets the connections between two hosts."""
        shell(host, f"ss --kill --tcp dst {other.ip}")

    @contextlib.contextmanager
    def partition(self, host):
        """Silently drops all packets to and from the host."""
        port = f"port{self.hosts.index(host)}"
        shell(self._switch, f"ip link set {port} nomaster")
        try:
            yield
        finally:
            shell(self._switch, f"ip link set {port} master switch")

    @contextlib.contextmanager
    def bottleneck(self, host, rate):
        """Drops packets for the host beyond a rate. Yields a function that reads the statistics."""
        port = f"dev port{self.hosts.index(host)}"
        shell(self._switch, f"tc qdisc add {port} root tbf rate {rate} burst 16k limit 48k")
        try:
            yield lambda: json.loads(shell(self._switch, f"tc -json -stats qdisc show {port}"))[0]
        finally:
            shell(self._switch, f"tc qdisc del {port} root")
