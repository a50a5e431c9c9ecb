"""The tiers' counts for Prometheus, labelled by tier."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sdcp.cache.tiers.base import TierStats

_COUNTERS = {
    "hits": "Lookups of a scope's object that the tier served.",
    "misses": "Lookups that reached the tier and were not served.",
    "damaged": "Objects that failed their checks.",
    "errors": "Calls to the tier that failed.",
    "dropped_writes": "Objects that the tier could not take.",
    "read_bytes": "Bytes served.",
    "written_bytes": "Bytes written.",
}
_GAUGES = {
    "up": "Whether the tier answers.",
    "bytes": "Bytes held.",
    "queued_bytes": "Bytes waiting to be written.",
    "mbps": "Measured megabits a second into shared memory.",
}


class TierMetrics(Collector):
    """A Prometheus collector that reads the tiers' counts at each scrape."""

    def __init__(self, read: Callable[[], Mapping[str, TierStats]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        tiers = self._read()
        for name, text in (_COUNTERS | _GAUGES).items():
            kind = CounterMetricFamily if name in _COUNTERS else GaugeMetricFamily
            family = kind(f"sdcp_cache_tier_{name}", text, labels=["tier"])
            for tier, stats in tiers.items():
                family.add_metric([tier], getattr(stats, name))
            yield family
