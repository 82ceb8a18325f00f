"""The CPU time per transfer when many are unfinished at once, against a tenth as many."""

import contextlib
import socket
import time

import numpy as np
import pytest

import tensorxfer as tx
from benchmarks.report import BACKLOG_COSTS, duration

OFFERED = np.ones(72 * 2**10, np.uint8)


def reverse_order(sender, receiver, count):
    receives = [receiver.irecv(tag=tag) for tag in range(count)]
    for tag in reversed(range(count)):
        sender.isend(None, receiver.address, tag=tag)
    for receive in receives:
        receive.wait()


def behind_a_full_budget(sender, receiver, count):
    for _ in range(2000):
        sender.isend(None, receiver.address, tag="backlog")
    reverse_order(sender, receiver, count)


def at_the_budgets_edge(sender, receiver, count):
    idle = [receiver.irecv(tag=tag) for tag in range(count)]
    for _ in range(count):
        sender.isend(None, receiver.address, tag="backlog")
    for _ in range(count):
        receiver.recv(tag="backlog")
    del idle


def any_tag_between_others(sender, receiver, count):
    sources = [sender.address, receiver.address]
    receives = [receiver.irecv(sources, tag=tx.ANY_TAG) for _ in range(count // 2)]
    receives += [receiver.irecv(tag=tag) for tag in range(count // 2, count)]
    for tag in range(count):
        sender.isend(None, receiver.address, tag=tag)
    for receive in receives:
        receive.wait()


def offered_at_once(sender, receiver, count):
    target = np.empty_like(OFFERED)
    sends = [sender.isend(OFFERED, receiver.address, tag=tag) for tag in range(count)]
    receives = [receiver.irecv(tag=tag, into=target) for tag in range(count)]
    for transfer in sends + receives:
        transfer.wait()


def released_under_fetches(sender, receiver, count):
    target = np.empty_like(OFFERED)
    tickets = [sender.publish(OFFERED) for _ in range(count)]
    fetches = [receiver.ifetch(ticket, into=target) for ticket in tickets]
    for ticket, fetch in zip(tickets, fetches, strict=True):
        fetch.wait()
        sender.release(ticket)


def cancelled_while_dialling(sender, receiver, count):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        for send in reversed([sender.isend(None, address) for _ in range(count)]):
            send.cancel()


def put_back(sender, receiver, count):
    receives = dict(enumerate(receiver.irecv() for _ in range(count)))
    for _ in range(count):
        sender.send(None, receiver.address)
    for position in range(0, count, 2):
        del receives[position]
    for receive in receives.values():
        receive.wait()


# By the row's title: the function to run, the number of transfers, `recv_budget`, and the route.
JOBS = {
    "Receives on distinct tags, sent to in reverse order": (reverse_order, 100_000, "1G", "shm"),
    "The same, with `recv_budget` filled by another tag": (behind_a_full_budget, 100_000, 0, "shm"),
    "Idle receives, while a backlog keeps filling the budget": (
        at_the_budgets_edge,
        100_000,
        "64k",
        "shm",
    ),
    "Receives for any tag from a list, ahead of others on distinct tags": (
        any_tag_between_others,
        100_000,
        "1G",
        "shm",
    ),
    "Sends that are cancelled while they connect": (cancelled_while_dialling, 100_000, "1G", "shm"),
    "Receives on one tag, of which half are dropped": (put_back, 100_000, "1G", "shm"),
    **{
        f"Messages of 72 KiB on distinct tags, {route}": (offered_at_once, 20_000, 0, route)
        for route in ("shm", "tcp", "ucx", "nixl")
    },
    "Fetches of distinct publications, each then released": (
        released_under_fetches,
        20_000,
        "1G",
        "shm",
    ),
}


def cpu_time_of_each(job, count, budget, route):
    with contextlib.ExitStack() as stack:
        sender, receiver = (tx.Endpoint(route, recv_budget=budget) for _ in range(2))
        stack.callback(sender.close)
        stack.callback(receiver.close)
        reverse_order(sender, receiver, 1)
        offered_at_once(sender, receiver, 1)
        start = time.process_time()
        job(sender, receiver, count)
        return (time.process_time() - start) / count


@pytest.mark.parametrize("name", JOBS, ids=[f"{job[0].__name__}-{job[3]}" for job in JOBS.values()])
def test_backlog(results, name):
    job, count, *options = JOBS[name]
    few, many = (
        min(cpu_time_of_each(job, n, *options) for _ in range(3)) for n in (count // 10, count)
    )
    results.add_cost(
        name,
        f"{duration(many)} each among {count:,}; {many / few:.2f} times that among {count // 10:,}",
        table=BACKLOG_COSTS,
    )
