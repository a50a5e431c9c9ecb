"""The router's record of escalations, failovers and lost instances."""

import logging
import time
from collections import deque
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter

from sdcp.router.effects import IncidentKind
from sdcp.router.registry import Instance

log = logging.getLogger(__name__)

_WARNINGS = ("failover", "instance_lost", "failed")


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
        self._losses = Counter(
            "sdcp_instances_lost", "Instances that went away.", ["role"], registry=metrics
        )

    def note(self, kind: IncidentKind, session: str | None, detail: str) -> None:
        self._count += 1
        self.recent.append(Incident(self._count, time.time(), kind, session, detail))
        if kind == "failover":
            self._failovers.inc()
        level = logging.WARNING if kind in _WARNINGS else logging.INFO
        log.log(level, "%s: %s", kind, detail, extra={"session": session})

    def note_loss(self, instance: Instance, reason: str) -> None:
        self._losses.labels(instance.identity.role).inc()
        reason = reason.removeprefix(f"{instance.uri}: ")
        self.note("instance_lost", None, f"{instance.identity.role} {instance.uri}: {reason}")
