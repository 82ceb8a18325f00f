"""UCX's settings for RDMA devices that the tests cannot have. A fake sysfs describes them."""

import re
from collections import Counter
from unittest import mock

import pytest

from tensorxfer._system import libucp, rdma
from tests.support.registration import cache_counts, in_mapping, in_numpy, keep, send_value
from tests.support.tensors import LARGE


def install_devices(root, **drivers):
    """Each device has one port, which is active unless the device's name starts with "idle"."""
    for device, driver in drivers.items():
        (port := root / device / "ports/1").mkdir(parents=True)
        (port / "state").write_text("1: DOWN" if device.startswith("idle") else "4: ACTIVE")
        (root / device / "device").mkdir()
        (root / device / "device/driver").symlink_to(driver)


@pytest.fixture
def settings_with(spawn, tmp_path):
    """Gives UCX's settings on a host with these devices."""

    def prepare(_):
        with (
            mock.patch.object(rdma, "_DEVICES", str(tmp_path)),
            mock.patch.object(libucp, "rdma_obstacle", return_value=""),
        ):
            return libucp.prepare(libucp.load(), "127.0.0.1", rdma_only=True).settings

    def settings_with(**drivers):
        install_devices(tmp_path, **drivers)
        return spawn(fresh=True).run(prepare)

    return settings_with


def test_reads_take_two_rails(settings_with):
    settings = settings_with(mlx5_0="mlx5_core", mlx5_1="mlx5_core")
    assert (settings["NET_DEVICES"], settings["MAX_RMA_RAILS"]) == ("mlx5_0:1,mlx5_1:1", "2")


def test_all_the_devices_of_an_efa_host_fit(settings_with):
    settings = settings_with(**{f"rdmap{number}": "efa" for number in range(32)})
    assert len(settings["NET_DEVICES"].split(",")) == int(settings["MAX_COMPONENT_MDS"]) == 32
    assert settings["ADDRESS_VERSION"] == "v2"


@pytest.mark.parametrize(
    ("driver", "version", "own_verbs", "obstacle"),
    [
        ("efa", (1, 19, 1), False, "cannot read over EFA"),
        ("efa", (1, 20, 0), False, "^$"),
        ("efa", (1, 21, 0), True, "no provider for nic"),
        ("mlx5_core", (1, 13, 0), True, "^$"),
    ],
)
def test_a_ucx_that_cannot_drive_the_devices_says_why(
    monkeypatch, tmp_path, driver, version, own_verbs, obstacle
):
    install_devices(tmp_path / "sysfs", nic=driver)
    (tmp_path / "ucx").mkdir()
    (tmp_path / "ucx/libuct_ib.so").touch()
    if own_verbs:
        (tmp_path / "libibverbs-0.so").touch()
    monkeypatch.setattr(rdma, "_DEVICES", str(tmp_path / "sysfs"))
    monkeypatch.setattr(rdma, "obstacle", lambda: "")
    monkeypatch.setattr(libucp, "_version", lambda _: version)
    assert re.search(obstacle, libucp.rdma_obstacle(tmp_path / "libucp.so"))


def test_a_device_with_no_active_port_changes_nothing(settings_with):
    assert settings_with(rxe0="rxe") == settings_with(idle0="mlx5_core", idle1="efa")


@pytest.fixture
def owner_and_reader(spawn):
    """The owner's transport has opened two devices, as far as it can tell."""

    def open_two_devices(_):
        mock.patch.object(rdma, "opened", side_effect=[Counter(), Counter("ab")]).start()

    owner = spawn(fresh=True)
    owner.run(open_two_devices)
    return owner.open("ucx"), spawn().open("ucx")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (in_numpy, [{"seen_once": LARGE}, {"misses": 1}, {"hits": 1}]),
        (in_mapping, [{"seen_once": LARGE}] * 3),
    ],
    ids=["cacheable", "with no free hook"],
)
def test_with_several_devices_only_memory_that_is_seen_again_is_registered(
    owner_and_reader, make, expected
):
    owner, reader = owner_and_reader
    keep(owner, lambda: make(1))
    for growth in expected:
        with cache_counts(owner) as counted:
            assert send_value(owner, reader) == 1
        assert counted == growth
