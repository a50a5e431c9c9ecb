"""One page of metrics for a whole cluster, whose other roles answer only over mutual TLS."""

import asyncio
from collections.abc import Iterable

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from sdcp.protocol.codes import Feature
from sdcp.router.registry import Instance
from sdcp.router.service import Router
from sdcp.transport.base import NoResponse

_TIMEOUT_S = 2.0
_MAX_PAGE_BYTES = 256 << 10


class _Page(Collector):
    """The metrics of many instances, merged by name."""

    def __init__(self) -> None:
        self._up = GaugeMetricFamily(
            "sdcp_scrape_up", "Whether the instance gave its metrics.", labels=["instance", "role"]
        )
        self._merged: dict[str, Metric] = {self._up.name: self._up}

    def add(self, uri: str, role: str, families: list[Metric] | None) -> None:
        """Adds an instance's metrics, which are None if it gave nothing readable."""
        self._up.add_metric([uri, role], families is not None)
        # These override the instance's own, so that none can report in another's name.
        labels = {"instance": uri, "role": role}
        for family in families or ():
            empty = Metric(family.name, family.documentation, family.type)
            into = self._merged.setdefault(family.name, empty)
            if into.type == family.type and into is not self._up:
                for sample in family.samples:
                    if not sample.name.endswith("_created"):
                        into.add_sample(sample.name, sample.labels | labels, sample.value)

    def collect(self) -> Iterable[Metric]:
        return self._merged.values()


async def scrape(router: Router) -> bytes:
    instances = [
        instance
        for instance in router.registry.instances.values()
        if not instance.lost and instance.has(Feature.METRICS)
    ]
    pages = await asyncio.gather(*(_fetch(router, instance) for instance in instances))
    own = list(router.metrics.collect())

    def render() -> bytes:
        merged = _Page()
        merged.add(router.host.uri, "router", own)
        for instance, page in zip(instances, pages, strict=True):
            merged.add(instance.uri, instance.identity.role, _parse(page))
        return generate_latest(merged)

    return await asyncio.to_thread(render)


async def _fetch(router: Router, instance: Instance) -> bytes | None:
    try:
        response = await router.host.client.request(
            "GET", f"{instance.uri}/x-metrics", role=instance.identity.role, timeout_s=_TIMEOUT_S
        )
    except NoResponse:
        return None
    usable = response.status == 200 and len(response.body) <= _MAX_PAGE_BYTES
    return response.body if usable else None


def _parse(page: bytes | None) -> list[Metric] | None:
    if page is None:
        return None
    try:
        families = list(text_string_to_metric_families(page.decode()))
    except (ValueError, IndexError, KeyError, OverflowError):
        return None
    return [f for f in families if f.name.startswith("sdcp_") and not f.name.endswith("_created")]
