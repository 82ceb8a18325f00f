"""Fixtures for two hosts, which a test file shares among its tests.

A test file takes both fixtures by assigning them to names of its own.
"""

import contextlib

import pytest

from tests.support.hosts import Network, ip_of

LEFT, RIGHT = ip_of(0), ip_of(1)


@pytest.fixture(scope="module")
def host_processes():
    with contextlib.closing(Network(2)) as network:
        yield network.hosts


@pytest.fixture
def hosts(host_processes):
    yield host_processes
    for host in host_processes:
        host.close()
