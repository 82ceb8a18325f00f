"""A third party's backend reads GPU memory in place, or else through pinned host memory."""

import logging
import re
import sys

import pytest

import tensorxfer as tx
from tests.support.backends import SITE
from tests.support.backends.gpu import InPlace
from tests.support.gpu import CUPY, describe, numbered
from tests.support.processes import eventually
from tests.support.tensors import LARGE


@pytest.fixture
def process(spawn):
    process = spawn(fresh=True)
    process.run(lambda _: sys.path.append(SITE))
    return process.open("in-place")


def fetch(ep, ticket):
    """Returns how many of the fetch's reads had their source or destination on a GPU."""
    before = InPlace.gpu_reads
    transfer = ep.ifetch(ticket)
    assert (describe(transfer.wait()), transfer.routes) == ((CUPY, 1), {"in-place": LARGE})
    return InPlace.gpu_reads - before


def test_a_backend_that_registers_gpu_memory_reads_it_in_place(process):
    def fetch_once(ep):
        with tx.Endpoint("in-place") as owner:
            ticket = owner.publish(numbered(1, LARGE))
            return fetch(ep, ticket), sum(owner.stats()["staged_bytes"].values())

    assert process.run(fetch_once) == (1, 0)


def test_a_failed_read_of_gpu_memory_is_logged_and_tried_again_after_a_pause(process):
    def fail_and_recover(ep):
        def pauses():
            return re.findall(r"remote access error.*for the next (\d+) s", "\n".join(warnings))

        warnings, handler = [], logging.Handler(logging.WARNING)
        handler.emit = lambda record: warnings.append(record.getMessage())
        logging.getLogger("tensorxfer").addHandler(handler)
        with tx.Endpoint("in-place") as owner:
            ticket = owner.publish(numbered(1, LARGE))
            for fails in True, True, False, True:
                InPlace.fails_on_gpus = fails
                assert eventually(lambda: fetch(ep, ticket) > 0)
        assert eventually(lambda: len(pauses()) >= 3), warnings
        return pauses()

    assert process.run(fail_and_recover) == ["1", "2", "1"]
