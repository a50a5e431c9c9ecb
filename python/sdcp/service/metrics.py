"""Gauges that are read off a role when its metrics are scraped."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector


class Reading(NamedTuple):
    """A gauge's name without the `sdcp_` prefix, its help text and its value."""

    name: str
    text: str
    value: float


class Readings(Collector):
    """A Prometheus collector of whatever `read` returns."""

    def __init__(self, read: Callable[[], Iterable[Reading]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        for name, text, value in self._read():
            yield GaugeMetricFamily(f"sdcp_{name}", text, value)
