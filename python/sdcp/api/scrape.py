"""One page of metrics for a whole cluster, whose other roles answer only over mutual TLS."""

import asyncio
from collections.abc import Iterable, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from sdcp.router.registry import Instance
from sdcp.router.service import Router
from sdcp.transport.base import NoResponse

_TIMEOUT_S = 2.0
_MAX_PAGE_BYTES = 256 << 10


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = list(families)

    def collect(self) -> Iterable[Metric]:
        return self._families


async def scrape(router: Router) -> bytes:
    instances = [
        instance
        for instance in router.registry.instances.values()
        if not instance.lost and "metrics" in instance.status.get("x_features", ())
    ]
    pages = await asyncio.gather(*(_fetch(router, instance) for instance in instances))
    own = list(router.metrics.collect())
    return await asyncio.to_thread(_merge, own, instances, pages)


async def _fetch(router: Router, instance: Instance) -> bytes | None:
    try:
        response = await router.host.client.request(
            "GET", f"{instance.uri}/x-metrics", role=instance.identity.role, timeout_s=_TIMEOUT_S
        )
    except NoResponse:
        return None
    usable = response.status == 200 and len(response.body) <= _MAX_PAGE_BYTES
    return response.body if usable else None


def _merge(own: list[Metric], instances: Sequence[Instance], pages: list[bytes | None]) -> bytes:
    up = GaugeMetricFamily(
        "sdcp_scrape_up", "Whether the instance gave its metrics.", labels=["instance", "role"]
    )
    merged = {family.name: family for family in [*own, up]}
    for instance, page in zip(instances, pages, strict=True):
        families = _parse(page)
        up.add_metric([instance.uri, instance.identity.role], families is not None)
        # These override the instance's own, so that none can report in another's name.
        labels = {"instance": instance.uri, "role": instance.identity.role}
        for family in families or ():
            into = merged.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            if into.type == family.type and into is not up:
                for sample in family.samples:
                    into.add_sample(sample.name, sample.labels | labels, sample.value)
    for family in merged.values():
        family.samples = [s for s in family.samples if not s.name.endswith("_created")]
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Families(merged.values()))
    return generate_latest(registry)


def _parse(page: bytes | None) -> list[Metric] | None:
    if page is None:
        return None
    try:
        families = list(text_string_to_metric_families(page.decode()))
    except (ValueError, IndexError, KeyError, OverflowError):
        return None
    return [f for f in families if f.name.startswith("sdcp_") and not f.name.endswith("_created")]
