"""A request's KV cache moves from random pages of one pool to random pages of another.

Each way to move pages is a function of a side and its pool. It prepares whatever does not depend on
the pages, and returns `move(sources, targets)`. Only one side's `move` starts the transfer.
"""

import os
import time
from contextlib import closing
from functools import partial
from statistics import median

import numpy as np
import pytest
import torch

import tensorxfer as tx
from benchmarks import rounds
from benchmarks.libraries import PASSES, UCX_TUNING, connected_pair
from benchmarks.pair import Pair
from benchmarks.report import PAGES, duration

LAYERS, POOL_PAGES, MOVED_PAGES, PAGE_BYTES = 24, 1024, 320, 8192
PAGE_ELEMENTS = PAGE_BYTES // 4
WARM_UP_ROUNDS, ROUNDS = 2, 9
MOONCAKE_SETTINGS = {
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    # With the default limit, a batch of this many pages fails because the queue is full.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": str(2 * LAYERS * MOVED_PAGES),
}


def fetch(side, pool, *, contiguous=False):
    endpoint = side.adapter.endpoint
    ticket = side.swap(endpoint.publish(pool) if side.sends else None)

    def move(sources, targets):
        into = [tx.at(layer, np.s_[:, targets]) for layer in pool]
        endpoint.fetch(ticket, select=[np.s_[:, sources]] * LAYERS, into=into)

    def move_slices(sources, targets):
        into = [layer[:, targets] for layer in pool]
        endpoint.fetch(ticket, select=[np.s_[:, sources]] * LAYERS, into=into)

    return None if side.sends else move_slices if contiguous else move


def write(side, pool):
    endpoint = side.adapter.endpoint
    ticket = side.swap(None if side.sends else endpoint.publish(pool, writable=True))

    def move(sources, targets):
        value = [tx.at(layer, np.s_[:, sources]) for layer in pool]
        endpoint.write(ticket, value, select=[np.s_[:, targets]] * LAYERS)

    return move if side.sends else None


def page_addresses(pool):
    """The address of every page, with a row for the keys and for the values of each layer."""
    starts = np.array([half.data_ptr() for layer in pool for half in layer], np.uint64)
    return starts[:, None] + np.arange(pool[0].shape[1], dtype=np.uint64) * PAGE_BYTES


def nixl(side, pool, *, threads):
    """Every page has a descriptor that is prepared once, and a request lists their numbers."""
    os.environ.update(UCX_TUNING)
    from nixl import nixl_agent, nixl_agent_config

    agent = nixl_agent(str(side.rank), nixl_agent_config(enable_prog_thread=False, backends=[]))
    # Detecting a peer's failure would rule out UCX's shared-memory transports.
    options = {"ucx_error_handling_mode": "none", "num_threads": str(0 if side.sends else threads)}
    agent.create_backend("UCX", options)
    agent.register_memory(pool)
    addresses, peer = page_addresses(pool), str(1 - side.rank)
    descriptors = np.zeros((addresses.size, 3), np.uint64)
    descriptors[:, 0], descriptors[:, 1] = addresses.ravel(), PAGE_BYTES
    metadata, peer_descriptors = side.swap((agent.get_agent_metadata(), descriptors))
    agent.add_remote_agent(metadata)

    def serve(sources, targets):
        while not agent.get_new_notifs():
            if threads:
                time.sleep(0.001)  # This leaves the core to the reader's threads.

    if side.sends:
        return serve
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", descriptors, "DRAM")
    remote = agent.prep_xfer_dlist(peer, peer_descriptors, "DRAM")
    firsts = np.arange(0, addresses.size, addresses.shape[1], dtype=np.int32)[:, None]

    def move(sources, targets):
        ours, theirs = ((firsts + pages.astype(np.int32)).ravel() for pages in (targets, sources))
        read = agent.make_prepped_xfer("READ", local, ours, remote, theirs, b"done")
        state = agent.transfer(read)
        while state == "PROC":
            state = agent.check_xfer_state(read)
        assert state == "DONE"
        read.release()

    return move


def mooncake(side, pool):
    """The pool is registered once, and one batched read moves all of a request's pages."""
    os.environ.update(MOONCAKE_SETTINGS)
    from mooncake.engine import TransferEngine

    engine, addresses = TransferEngine(), page_addresses(pool)
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    for layer in pool:
        assert engine.register_memory(layer.data_ptr(), layer.nbytes) == 0
    side.adapter = engine  # The owner's engine must outlive this call.
    peer, peer_addresses = side.swap((f"127.0.0.1:{engine.get_rpc_port()}", addresses))

    def move(sources, targets):
        ours = addresses[:, targets].ravel().tolist()
        theirs = peer_addresses[:, sources].ravel().tolist()
        assert engine.batch_transfer_sync_read(peer, ours, theirs, [PAGE_BYTES] * len(ours)) == 0

    return None if side.sends else move


def check(pool, sources, targets):
    """Fail unless the target pages hold what `rounds.fill` wrote in the source pages."""
    pages = pool[0].shape[1]
    first_half = torch.arange(1, 1 + pages * PAGE_ELEMENTS, dtype=torch.int32)
    expected = first_half.view(pages, -1)[sources]
    for layer in pool:
        for half in layer.view(torch.int32):
            assert torch.equal(half[targets], expected), "wrong bytes"
            expected += half.numel()


def page_times(side, prepare, scale, empty):
    """Return the median time to move pages, and for tensorxfer that for as many adjacent ones."""
    torch.set_num_threads(1)  # Idle OpenMP threads would spin during the first rounds.
    pages, count = POOL_PAGES * scale, MOVED_PAGES * scale
    pool = [empty((2, pages, PAGE_ELEMENTS), dtype=torch.float32).zero_() for _ in range(LAYERS)]
    if side.sends:
        rounds.fill(pool)
    random = np.random.default_rng(0)  # Both sides draw the same pages.

    def scattered():
        return random.choice(pages, count, replace=False)

    def adjacent():
        return slice(start := int(random.integers(pages - count)), start + count)

    kinds = [(prepare(side, pool), scattered, [])]
    if prepare in (fetch, write):
        kinds.append((fetch(side, pool, contiguous=True), adjacent, []))
    for number in range(WARM_UP_ROUNDS + ROUNDS):
        for move, draw, times in kinds:
            sources, targets = draw(), draw()
            side.swap()
            start = time.perf_counter()
            if move:
                move(sources, targets)
            times.append(time.perf_counter() - start)
            side.swap()
            if not side.sends and number == WARM_UP_ROUNDS + ROUNDS - 1:
                check(pool, sources, targets)
    return [median(times[WARM_UP_ROUNDS:]) for *_, times in kinds]


def measure_ours(setting, prepare, empty, scale):
    with connected_pair("tensorxfer", setting) as pair:
        sender, receiver = pair.run(page_times, prepare, scale, empty)
    return (sender if prepare is write else receiver)[0], receiver[1]


def measure_peer(prepare, scale):
    with closing(Pair()) as pair:
        return pair.run(page_times, prepare, scale, torch.empty)[1][0]


NIXL, NIXL_THREADS = "NIXL, prepared descriptor lists", "NIXL, the same with two threads"
PEERS = {
    NIXL: partial(nixl, threads=0),
    NIXL_THREADS: partial(nixl, threads=2),
    "Mooncake, batched read over its TCP transport": mooncake,
}
FETCH = "`fetch`"
OURS = {
    FETCH: ("same_host", fetch, torch.empty),
    "`write`": ("same_host", write, torch.empty),
    "`fetch`, pools from `tx.empty`": ("same_host", fetch, tx.empty),
    "`fetch`, ucx": ("via_ucx", fetch, torch.empty),
    "`fetch`, nixl": ("via_nixl", fetch, torch.empty),
}


@pytest.mark.parametrize(
    ("scale", "our_names", "peer_names", "passes"),
    [(1, OURS, PEERS, PASSES), (10, [FETCH], [NIXL, NIXL_THREADS], PASSES[:1])],
    ids=["small", "large"],
)
def test_pages(results, scale, our_names, peer_names, passes):
    ours, peers = {name: [] for name in our_names}, {name: [] for name in peer_names}
    for _ in passes:
        for name, times in ours.items():
            times.append(measure_ours(*OURS[name], scale))
        for name, times in peers.items():
            times.append(measure_peer(PEERS[name], scale))
    size = f"{MOVED_PAGES * scale:,} of {POOL_PAGES * scale:,} pages"
    best_peer = min(map(min, peers.values()))
    for name, times in ours.items():
        seconds, contiguous = min(times)
        results.add_cost(
            f"{size}: {name}",
            f"{duration(seconds)}; speed-up {best_peer / seconds:.2f}; "
            f"{seconds / contiguous:.2f} times the time for adjacent pages",
            table=PAGES,
        )
    for name, times in peers.items():
        results.add_cost(f"{size}: {name}", duration(min(times)), table=PAGES)
