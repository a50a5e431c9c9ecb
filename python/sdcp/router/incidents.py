"""The router's record of escalations, failovers, troubles and lost instances."""

import logging
import time
from collections import deque
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter

from sdcp.router.effects import IncidentKind
from sdcp.router.registry import Instance

log = logging.getLogger(__name__)

_WARNINGS = ("failover", "instance_lost", "failed", "trouble", "set_aside")


class Incident(NamedTuple):
    """One entry of the record, numbered from 1."""

    number: int
    unix_s: float
    kind: IncidentKind
    session: str | None
    detail: str


class Incidents:
    """Logs and counts incidents, and keeps the latest for `sdcp status` and the dashboard."""

    def __init__(self, metrics: CollectorRegistry) -> None:
        self.recent: deque[Incident] = deque(maxlen=200)
        self._count = 0
        self._failovers = Counter(
            "sdcp_failovers", "Sessions moved to a new epoch.", registry=metrics
        )
        self._incidents = Counter("sdcp_incidents", "Incidents.", ["kind"], registry=metrics)
        for kind in get_args(IncidentKind):
            self._incidents.labels(kind)
        self._losses = Counter(
            "sdcp_instances_lost", "Instances that went away.", ["role"], registry=metrics
        )

    def note(self, kind: IncidentKind, session: str | None, detail: str) -> None:
        self.record(kind, session, detail)
        level = logging.WARNING if kind in _WARNINGS else logging.INFO
        log.log(level, "%s: %s", kind, detail, extra={"session": session})

    def record(self, kind: IncidentKind, session: str | None, detail: str) -> None:
        """As `note`, for what has been logged already."""
        self._count += 1
        self.recent.append(Incident(self._count, time.time(), kind, session, detail))
        self._incidents.labels(kind).inc()
        if kind == "failover":
            self._failovers.inc()

    def note_on(self, instance: Instance, kind: IncidentKind, detail: str) -> None:
        self.note(kind, None, f"{instance.identity.role} {instance.uri}: {detail}")

    def note_loss(self, instance: Instance, reason: str) -> None:
        self._losses.labels(instance.identity.role).inc()
        self.note_on(instance, "instance_lost", reason.removeprefix(f"{instance.uri}: "))
