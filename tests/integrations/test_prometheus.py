"""The collector shows all of stats() to the real prometheus_client."""

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import tensorxfer as tx
from tensorxfer.integrations.prometheus import Collector
from tests.support.messaging import secret_of


def test_a_scrape_has_every_number_of_stats_and_no_secret():
    with tx.Endpoint("tcp") as ep, tx.Endpoint() as peer:
        (registry := CollectorRegistry(auto_describe=True)).register(Collector(ep))
        assert registry.get_sample_value("tensorxfer_messages_sent_total") == 0
        ep.send(np.ones(10), peer.address)
        text, stats = generate_latest(registry).decode(), ep.stats()
        (name,) = stats["peers"]

        sample = registry.get_sample_value
        assert sample("tensorxfer_messages_sent_total") == sample("tensorxfer_connections") == 1
        assert sample("tensorxfer_bytes_sent_total", {"route": "tcp"}) == 80
        assert sample("tensorxfer_peer_bytes_sent_total", {"peer": name, "route": "tcp"}) == 80

    expected = {f"tensorxfer_{key}" for key in stats.keys() - {"peers", "last_refusal"}}
    expected |= {f"tensorxfer_peer_{key}" for key in stats["peers"][name].keys() - {"link"}}
    assert {family.name for family in text_string_to_metric_families(text)} == expected
    assert secret_of(peer.address) not in text
    assert generate_latest(registry)  # a closed endpoint does not break the scrape
