"""Moves one value between two processes: by a posted receive, an early send, or a fetch."""

from itertools import cycle, repeat
from typing import Any, NamedTuple

import pytest

from tests.support import remote
from tests.support.gpu import describe

WAYS = ("posted", "early", "fetch")
"""A receive that waits for its message, a message that waits for its receive, and a ticket."""
each_way = pytest.mark.parametrize("way", WAYS)


def each_way_and(*routes):
    """Runs every way on the default route and, to save time, one way on each of these routes."""
    cases = [*zip(repeat("auto"), WAYS), *zip(routes, cycle(WAYS))]
    return pytest.mark.parametrize(("route", "way"), cases, indirect=["route"])


class Delivery(NamedTuple):
    value: Any
    routes: dict


def deliver(a, b, make, look=describe, *, into=lambda: None, device=None, way="posted"):
    """Moves `make()` from a to b, and gives what `look` makes of it there.

    `into()` stays in `remote.kept.into`.
    """

    def start(ep, ticket):
        options = {"into": remote.kept.into, "device": device() if callable(device) else device}
        remote.kept.transfer = ep.ifetch(ticket, **options) if ticket else ep.irecv(**options)

    def finish(_):
        transfer = vars(remote.kept).pop("transfer")
        return Delivery(look(transfer.wait()), transfer.routes)

    b.run(lambda _: setattr(remote.kept, "into", into()))
    if way == "posted":
        b.run(start, None)
    ticket = a.run(lambda ep: ep.publish(make()) if way == "fetch" else ep.send(make(), b.address))
    if way != "posted":
        b.run(start, ticket)
    delivery = b.run(finish)
    if ticket:
        a.ep.release(ticket)
    return delivery
