"""What keeps an instance from serving at the moment: for its probes, its log and its metrics."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Literal, NoReturn, get_args

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

log = logging.getLogger(__name__)

Cause = Literal["cache", "certificate", "api_certificate", "engine"]

_PERIOD_S = 0.5


class Health(Collector):
    """An instance's troubles, at most one for each cause. Whoever finds one also ends it."""

    def __init__(self) -> None:
        self.on_change: Callable[[Cause, str | None], None] = lambda cause, trouble: None
        self._troubles: dict[Cause, str] = {}

    @property
    def trouble(self) -> str | None:
        return "; ".join(self._troubles.values()) or None

    def of(self, cause: Cause) -> str | None:
        return self._troubles.get(cause)

    def set(self, cause: Cause, trouble: str | None) -> None:
        """Records a trouble, or with None its end. Only the start and the end are announced."""
        before = self._troubles.pop(cause, None)
        if trouble is not None:
            self._troubles[cause] = trouble
        if (before is None) == (trouble is None):
            return
        if trouble is None:
            log.info("the trouble with the %s is over", cause.replace("_", " "))
        else:
            log.warning("cannot serve: %s", trouble)
        self.on_change(cause, trouble)

    def collect(self) -> Iterator[Metric]:
        gauge = GaugeMetricFamily(
            "sdcp_trouble", "Whether this keeps the instance from serving.", labels=["cause"]
        )
        for cause in get_args(Cause):
            gauge.add_metric([cause], cause in self._troubles)
        yield gauge

    async def follow(self, cause: Cause, check: Callable[[], Awaitable[str | None]]) -> NoReturn:
        """Sets a cause by what `check` returns, twice a second."""
        while True:
            self.set(cause, await check())
            await asyncio.sleep(_PERIOD_S)
