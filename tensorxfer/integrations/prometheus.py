"""Shows an endpoint's `stats()` to Prometheus. It needs the "prometheus" extra."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

import tensorxfer as tx

__all__ = ["Collector"]

# Each key of stats() with its help text, and the label of its entries if it is a dict.
_COUNTERS = {
    "messages_sent": ("Sends that succeeded.", None),
    "messages_received": ("Receives that succeeded.", None),
    "fetches": ("Fetches that succeeded.", None),
    "fetches_served": ("Fetches of this endpoint's publications that succeeded.", None),
    "writes": ("Writes that succeeded.", None),
    "writes_served": ("Writes to this endpoint's publications that succeeded.", None),
    "failures": ("Transfers that failed, timed out or were cancelled.", None),
    "bytes_sent": ("Tensor bytes sent.", "route"),
    "bytes_received": ("Tensor bytes received.", "route"),
    "direct_copy_bytes": ("Bytes read straight from the memory of a peer on this host.", None),
    "pulled_early_bytes": ("Bytes pulled before a receive was posted for them.", None),
    "refused_connections": ("Incoming connections that did not authenticate.", None),
    "cache_hits": ("Tensors whose memory was registered already.", None),
    "cache_misses": ("Calls to register memory.", None),
    "cache_evictions": ("Registrations ended to keep the cache within its limit.", None),
    "staged_bytes": ("Bytes that went through bounce buffers.", "reason"),
}
_GAUGES = {
    "connections": ("Open connections.", None),
    "pending_transfers": ("Unfinished transfers.", None),
    "publications": ("Values that are published.", None),
    "queued_messages": ("Messages that wait to be received.", None),
    "queued_bytes": ("Bytes that waiting messages count against recv_budget.", None),
    "pool_bytes": ("Freed receive memory that the process keeps for reuse.", None),
    "shared_bytes": ("Memory that the process has in its shared pool.", None),
    "registered_bytes": ("Bytes in the registration cache.", None),
    "arena_bytes": ("Bytes of bounce buffers.", None),
}


class Collector(registry.Collector):
    """`prometheus_client.REGISTRY.register(Collector(ep))` exports the endpoint's counters.

    A key of `stats()` becomes the metric `tensorxfer_KEY`, and a key of one of its `peers` becomes
    `tensorxfer_peer_KEY` with the label `peer`.
    """

    def __init__(self, ep: tx.Endpoint) -> None:
        self._endpoint = ep

    def collect(self) -> Iterable[Metric]:
        stats = self._endpoint.stats()
        peers = {(name,): peer for name, peer in stats["peers"].items()}
        yield from _families("tensorxfer_", [], {(): stats})
        yield from _families("tensorxfer_peer_", ["peer"], peers)


def _families(
    prefix: str, labels: list[str], rows: Mapping[Any, dict[str, Any]]
) -> Iterator[Metric]:
    """`rows` has the counters for each combination of the labels' values."""
    for key, (text, label) in (_COUNTERS | _GAUGES).items():
        kind = CounterMetricFamily if key in _COUNTERS else GaugeMetricFamily
        family = kind(prefix + key, text, labels=[*labels, label] if label else labels)
        for values, row in rows.items():
            if key not in row:
                continue
            for entry, number in row[key].items() if label else [(None, row[key])]:
                family.add_metric([*values, entry] if label else values, number)
        if family.samples:
            yield family
