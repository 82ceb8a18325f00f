"""Sizes as people type them, limits that follow the container, and settings that cannot work."""

import socket
import warnings

import numpy as np
import pytest

import tensorxfer as tx
from tensorxfer._system import settings
from tests.support.tensors import LARGE, GiB, MiB, numbered


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("2G", 2 * GiB),
        ("2Gi", 2 * GiB),
        (" 1.5 GB\n", 3 * GiB // 2),
        ("2e9", 2 * 10**9),
        ("1.5E3k", 1500 * 1024),
        ("1_000_000", 10**6),
        ("512 bytes", 512),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_sizes(text, size):
    assert settings.parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1", "2X", "1,5G", "nan", "1e999", "2 G G"])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match=repr(text)):
        settings.parse_size(text)


@pytest.mark.parametrize("budget", ["1M", "1e6", 1e6, np.int64(10**6)])
def test_an_argument_takes_a_size(budget):
    with tx.Endpoint(inline_bytes="1 KiB", recv_budget=budget) as ep:
        ep.send(np.zeros(1024, np.uint8), ep.address)
        ep.send(np.zeros(1025, np.uint8), ep.address)
        assert ep.stats()["pulled_early_bytes"] == 1025
        with pytest.raises(tx.TransferTimeout):
            ep.send(numbered(1, LARGE), ep.address, timeout=0.05)


@pytest.mark.parametrize("backend", ["tcp", "ucx,tcp"])
@pytest.mark.parametrize("name", ["CACHE_BYTES", "POOL_BYTES", "TORCH_DELETER_EXCHANGE"])
def test_a_bad_variable_raises_when_the_endpoint_opens(monkeypatch, name, backend):
    monkeypatch.setenv(f"TENSORXFER_{name}", "plenty")
    with pytest.raises(ValueError, match=f"TENSORXFER_{name}.*'plenty'"):
        tx.Endpoint(backend)


def send_to_itself(_, backend):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with tx.Endpoint(backend) as ep:
            sent = ep.isend(numbered(1, LARGE), ep.address)
            ep.recv()
            sent.wait()
    return list(sent.routes), [str(warning.message) for warning in caught]


def test_a_cache_limit_with_a_unit_leaves_ucx_on(spawn):
    process = spawn(env={"TENSORXFER_CACHE_BYTES": "2G"})
    assert process.run(send_to_itself, "ucx,tcp") == (["ucx"], [])


@pytest.mark.parametrize(("name", "why"), [("ucx", "/no/libucp.so"), ("pigeon", "no such backend")])
def test_a_named_backend_that_is_skipped_is_a_warning(spawn, name, why):
    process = spawn(env={"TENSORXFER_UCX_LIBRARY": "/no/libucp.so"})
    routes, (warning,) = process.run(send_to_itself, f"{name},tcp")
    assert routes == ["tcp"]
    assert name in warning
    assert why in warning
    assert process.run(send_to_itself, "auto") == (["shm"], [])


def test_a_host_name_that_leads_to_loopback_is_a_warning(spawn, tmp_path):
    def open_on(_, host):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tx.Endpoint(host=host or socket.gethostname()).close()
        return [str(warning.message) for warning in caught]

    (hosts := tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 trainer-3\n")
    setup = f'hostname trainer-3 && mount --bind {hosts} /etc/hosts && exec "$@"'
    process = spawn(prefix=["unshare", "-r", "--mount", "--uts", "sh", "-c", setup, "sh"])
    (warning,) = process.run(open_on, None)
    assert "'trainer-3' resolves to the loopback address 127.0.1.1" in warning
    assert process.run(open_on, "localhost") == process.run(open_on, "127.0.1.1") == []


CGROUPS = {
    "v2, its own as the root": ("0::/", {"/memory.max": GiB}),
    "v2, limited above": (
        "0::/pods/a:b",
        {"/pods/a:b/memory.max": "max", "/pods/memory.max": GiB},
    ),
    "v2, throttled": ("0::/job", {"/job/memory.max": 2 * GiB, "/job/memory.high": GiB}),
    "v1, mounted at its own": (
        "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1",
        {"/memory/memory.limit_in_bytes": GiB},
    ),
}


@pytest.mark.parametrize(("membership", "files"), CGROUPS.values(), ids=CGROUPS)
def test_the_memory_limit_is_the_cgroups(monkeypatch, membership, files):
    def lines(path):
        name = path.removeprefix("/sys/fs/cgroup").replace("//", "/")
        return str(membership if path == "/proc/self/cgroup" else files.get(name, "")).splitlines()

    monkeypatch.setattr(settings, "_lines", lines)
    assert settings.memory_limit() == GiB
    assert settings.pool_limit() == GiB // 8


@pytest.mark.parametrize(("limit", "kept"), [("0", 0), ("10M", 8 * MiB)])
def test_the_pool_keeps_to_its_setting(spawn, limit, kept):
    def fill_the_pool(ep):
        ticket = ep.publish([numbered(n, 4 * MiB) for n in range(6)])
        ep.fetch(ticket)
        return ep.stats()["pool_bytes"]

    assert spawn(env={"TENSORXFER_POOL_BYTES": limit}).open().run(fill_the_pool) == kept
