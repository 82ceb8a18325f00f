"""The private hook for relays: a fetch that its owner holds until it has raised a watermark."""

import numpy as np
import pytest

import tensorxfer as tx
from tests.support import remote

SIZE = 2**20


def publish_zeros(ep):
    remote.kept.rows = np.zeros((2, SIZE), np.uint8)
    return str(ep.publish(remote.kept.rows))


def hold(reader, ticket, watermark, row):
    """Starts a fetch. The owner answers in order, so it has this one once a later one has ended."""
    fetch = reader.keep(lambda ep: ep._ifetch_after(ticket, watermark, row))
    reader.run(lambda ep: ep.describe(ticket))
    assert not fetch.done()
    return fetch


def test_a_fetch_reads_what_the_tensor_holds_once_its_watermark_is_reached(a, b):
    ticket = a.run(publish_zeros)
    fetches = [hold(b, ticket, row + 1, row) for row in range(2)]
    for row, fetch in enumerate(fetches):
        assert not fetch.done()
        a.run(
            lambda ep, row=row: (
                remote.kept.rows[row].fill(7 + row),
                ep._raise_watermark(ticket, row + 1),
            )
        )
        assert set(np.unique(fetch.wait())) == {7 + row}
    a.run(lambda ep: ep._raise_watermark(ticket, 0))  # it does not fall
    assert b.run(lambda ep: ep._ifetch_after(ticket, 2, 1).wait()[0]) == 8


@pytest.mark.parametrize("end", ["release", "close", "cancel"])
def test_a_held_fetch_ends_as_any_other_does(a, b, end):
    ticket = a.run(publish_zeros)
    fetch = hold(b, ticket, 1, 0)
    action, error = {
        "release": (lambda: a.ep.release(ticket), tx.TicketExpired),
        "close": (a.ep.close, tx.PeerLost),
        "cancel": (fetch.cancel, tx.Cancelled),
    }[end]
    action()
    with pytest.raises(error):
        fetch.wait()
