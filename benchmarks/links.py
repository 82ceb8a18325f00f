"""Makes loopback behave like a slower network: one that limits each flow, or one with a delay."""

import queue
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from benchmarks.pair import forked

PORT_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")
DIALING_PORTS = range(61000, 61064)  # These lie above Linux's default range.


class CannotShape(Exception):
    """`ip` or `tc` is missing, or the kernel has refused it."""


@contextmanager
def limited_flows(link_mbit: int, flow_mbit: int) -> Iterator[None]:
    """Limit loopback, and each TCP connection that is dialed meanwhile, in each direction.

    Dialers get their ports from a small range, in which each port has an `htb` class for each
    direction. So no two connections to one listener share a class. Listeners must already be open,
    or they would get ports from that range too.
    """
    commands = ["qdisc add dev lo root handle 1: htb"]
    share = f"rate {1000 * link_mbit // len(DIALING_PORTS)}kbit ceil {flow_mbit}mbit"
    for direction, field in enumerate(["sport", "dport"], 1):
        add_class = "class add dev lo parent 1:{} classid 1:{} htb {} quantum 60000"
        link = f"rate {link_mbit}mbit burst 256k cburst 256k"
        commands.append(add_class.format("", direction, link))
        for number, port in enumerate(DIALING_PORTS, 100 * direction):
            commands += [
                add_class.format(direction, number, f"{share} burst 64k cburst 64k"),
                f"filter add dev lo parent 1: protocol ip prio 1 u32 "
                f"match ip {field} {port} 0xffff flowid 1:{number}",
            ]
    with ExitStack() as undo:
        _run("ip link set lo mtu 1500")
        undo.callback(_run, "ip link set lo mtu 65536")
        _run(f"tc {commands[0]}")
        undo.callback(_run, "tc qdisc del dev lo root")
        _run("tc -batch -", "\n".join(commands[1:]) + "\n")
        undo.callback(PORT_RANGE.write_text, PORT_RANGE.read_text())
        PORT_RANGE.write_text(f"{DIALING_PORTS[0]} {DIALING_PORTS[-1]}")
        yield


def _run(command: str, text: str = "") -> None:
    try:
        subprocess.run(command.split(), input=text, text=True, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CannotShape(f"`{command}` failed: {getattr(error, 'stderr', error)}") from error


@contextmanager
def delaying_relay(port: int, seconds: float) -> Iterator[int]:
    """Yield a port whose connections reach `port`, with a delay in each direction.

    The relay acknowledges bytes at once, so TCP's own windows do not see the delay.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        forked(_relay, listener, port, seconds),
    ):
        yield listener.getsockname()[1]


def _relay(listener: socket.socket, port: int, seconds: float) -> None:
    while True:
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for source, sink in (near, far), (far, near):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            chunks = queue.SimpleQueue()
            threading.Thread(target=_read, args=(source, chunks, seconds)).start()
            threading.Thread(target=_write, args=(sink, chunks)).start()


def _read(source: socket.socket, chunks: queue.SimpleQueue, seconds: float) -> None:
    with suppress(OSError):
        while chunk := source.recv(2**20):
            chunks.put((time.monotonic() + seconds, chunk))
    chunks.put(None)


def _write(sink: socket.socket, chunks: queue.SimpleQueue) -> None:
    with suppress(OSError):
        for due, chunk in iter(chunks.get, None):
            if (remaining := due - time.monotonic()) > 0:
                time.sleep(remaining)
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)
