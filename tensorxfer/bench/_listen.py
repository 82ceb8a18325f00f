"""Serves `--listen`, and works out each side's address for a run between two hosts."""

import ipaddress
import os
import re
import shlex
import socket

import tensorxfer as tx
from tensorxfer.bench._child import LOOPBACK
from tensorxfer.bench._errors import BenchError
from tensorxfer.bench._receiver import serve


def parse_location(text: str) -> tuple[str | None, int]:
    """The host and port in HOST, PORT, HOST:PORT or [HOST]:PORT. Either may be left to default."""
    match = re.fullmatch(r"(?:(\[.+\]|[^:]*):)?(\d+)", text)
    if match:
        return match[1] or None, int(match[2])
    if text.count(":") == 1:
        raise ValueError(f"{text!r} is not HOST, PORT or HOST:PORT.")
    return text or None, 0


def host_facing(address: str) -> str:
    """This machine's address on the interface that leads to a listener."""
    try:
        host, port = parse_location(location_in(address))
        found = socket.getaddrinfo(host and host.strip("[]"), port, type=socket.SOCK_DGRAM)
        # Prefer IPv4, since the listener may not be bound to the name's IPv6 address.
        family, kind, _, _, destination = min(found, key=lambda one: one[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(destination)  # sends nothing
            return str(probe.getsockname()[0])
    except (OSError, ValueError):
        return LOOPBACK  # connecting will fail too, and say why


def listen(host: str | None, port: int, backend: str | None) -> None:
    with tx.Endpoint(backend, host=host, port=port, timeout=None) as endpoint:
        print(instructions(endpoint.address, backend), flush=True)
        wrong = serve(endpoint)
    if wrong:
        raise BenchError(f"wrong bytes arrived: {wrong}.")
    print("The run has ended. Its results are on the other side.")


def instructions(address: str, backend: str | None, workers: int = 0) -> str:
    """Says how to connect: as the sender or, for `weights`, as each of its workers."""
    location = location_in(address)
    # With a shared token the secret need not be shown, nor end up in a CI log.
    shared = os.environ.get("TENSORXFER_TOKEN", "").strip()
    command = ["tensorxfer-bench", *["weights"] * bool(workers)]
    command += ["--connect", location if shared else address]
    if backend := backend or os.environ.get("TENSORXFER_BACKEND", "").strip():
        command += ["--backend", backend]
    how = f"once for each worker, {workers} in all" if workers else "and any flags you like"
    lines = [
        f"Listening on {location}. On the other side, "
        f"{'with the same TENSORXFER_TOKEN, ' if shared else ''}run this {how}:",
        f"\n    {shlex.join(command)}\n",
    ]
    if _is_loopback(location.rpartition(":")[0].strip("[]")):
        lines.append("Only this host can connect. To let others in, use --listen 0.0.0.0.")
    return "\n".join(lines)


def location_in(address: str) -> str:
    return address.strip().rpartition("@")[2].partition("/")[0]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
