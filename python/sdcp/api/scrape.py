"""One page of metrics for a whole cluster, whose other roles answer only over mutual TLS."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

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


class _Source(NamedTuple):
    uri: str
    role: str
    families: list[Metric] | None  # None: it gave nothing readable


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = list(families)

    def collect(self) -> Iterable[Metric]:
        return self._families


async def scrape(router: Router) -> bytes:
    instances = [
        instance
        for instance in router.registry.instances.values()
        if not instance.lost and instance.has(Feature.METRICS)
    ]
    pages = await asyncio.gather(*(_fetch(router, instance) for instance in instances))
    own = _Source(router.host.uri, "router", list(router.metrics.collect()))

    def render() -> bytes:
        others = (
            _Source(instance.uri, instance.identity.role, _parse(page))
            for instance, page in zip(instances, pages, strict=True)
        )
        return _merge([own, *others])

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


def _merge(sources: Iterable[_Source]) -> bytes:
    up = GaugeMetricFamily(
        "sdcp_scrape_up", "Whether the instance gave its metrics.", labels=["instance", "role"]
    )
    merged: dict[str, Metric] = {up.name: up}
    for uri, role, families in sources:
        up.add_metric([uri, role], families is not None)
        # These override the instance's own, so that none can report in another's name.
        labels = {"instance": uri, "role": role}
        for family in families or ():
            into = merged.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            if into.type == family.type and into is not up:
                for sample in family.samples:
                    if not sample.name.endswith("_created"):
                        into.add_sample(sample.name, sample.labels | labels, sample.value)
    return generate_latest(_Families(merged.values()))


def _parse(page: bytes | None) -> list[Metric] | None:
    if page is None:
        return None
    try:
        families = list(text_string_to_metric_families(page.decode()))
    except (ValueError, IndexError, KeyError, OverflowError):
        return None
    return [f for f in families if f.name.startswith("sdcp_") and not f.name.endswith("_created")]
