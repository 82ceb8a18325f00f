"""Processes that stand for hosts, in the guest that tests/rdma/vm boots.

Each has a network of its own and can reach no other's memory, so bytes cross by TCP or through the
Soft-RoCE device. That one device serves them all: this kernel's driver knows only one namespace.
"""

import contextlib
import itertools
import os
import re
import resource
import subprocess
import tempfile
from pathlib import Path

from tests.support.remote import Remote

COUNTERS = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
PACKET_BYTES = 4096
NOBODY = 65534

_numbers = itertools.count(2)


class Host(Remote):
    def __init__(self, **env):
        super().__init__(direct_copy=False, prefix=["unshare", "--net", "--ipc"], env=env)
        self.ip = f"192.0.2.{next(_numbers)}"
        # The network outlives the process, as a real host's does.
        os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY)
        self._log = Path(tempfile.mkdtemp(), "log")
        self.run(_print_to, self._log)
        _ip(f"link add link dummy0 name new netns {self.pid} type macvlan mode bridge")
        self.run(_bring_up, self.ip)

    def open(self, backend, **options):
        return super().open(backend, host=self.ip, **options)

    def take_output(self):
        output = self._log.read_text()
        self._log.write_text("")
        return output

    def pinned_bytes(self):
        """The memory that the kernel has pinned for devices."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(r"VmPin:\s*(\d+)", status)[1]) * 1024

    def listening_ports(self):
        rows = map(str.split, Path(f"/proc/{self.pid}/net/tcp").read_text().splitlines())
        return {int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A"}

    def become_nobody(self, lockable):
        """Root is exempt from RLIMIT_MEMLOCK, and from a device's permissions."""
        self.run(lambda _: resource.setrlimit(resource.RLIMIT_MEMLOCK, (lockable, -1)))
        self.run(lambda _: os.setresuid(NOBODY, NOBODY, 0))

    def become_root(self):
        self.run(lambda _: os.setresuid(0, 0, 0))


def packets():
    """How many packets the device has received."""
    return _counter("rcvd_pkts")


@contextlib.contextmanager
def read_by_the_device(size):
    """Fails unless this many bytes cross the device meanwhile, and as reads, not as messages."""
    # UCX sends messages of its own at any time. In this order, a message is subtracted only if its
    # packet is counted.
    before = packets()
    messages_before = _counter("rdma_recvs")
    yield
    messages = _counter("rdma_recvs") - messages_before
    assert packets() - before - messages >= size // PACKET_BYTES


def _counter(name):
    (COUNTERS / "lifespan").write_text("0")  # or the kernel may give the last value again
    return int((COUNTERS / name).read_text())


def _print_to(_, path):
    with open(path, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _bring_up(_, ip):
    # UCX looks for the device's interface by name, to see which peers it can reach.
    _ip("link set lo up", "link set new name dummy0 up", f"address add {ip}/24 dev dummy0")


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
