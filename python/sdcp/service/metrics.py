"""Gauges that are read off a role when its metrics are scraped."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sdcp.service.status import LoadMeter


class Reading(NamedTuple):
    """A gauge's name without the `sdcp_` prefix, its help text and its value."""

    name: str
    text: str
    value: float


def gauges(readings: Iterable[Reading]) -> Iterator[Metric]:
    for name, text, value in readings:
        yield GaugeMetricFamily(f"sdcp_{name}", text, value)


class Readings(Collector):
    """A Prometheus collector of whatever `read` returns."""

    def __init__(self, read: Callable[[], Iterable[Reading]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        return gauges(self._read())


def role_readings(sessions: int, queue: int, load: LoadMeter) -> list[Reading]:
    return [
        Reading("sessions", "Sessions in progress.", sessions),
        Reading("queue", "Sessions waiting for the engine.", queue),
        Reading("load_percent", "Share of recent time that the engine was busy.", load.percent),
        Reading("engine_busy_seconds", "Time that the engine has been busy.", load.busy_s),
    ]
