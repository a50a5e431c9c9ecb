"""Liveness and readiness probes. Each returns what is wrong, or None if nothing is."""

from sdcp.cache.daemon.main import CacheDaemon
from sdcp.drafter.service import Drafter
from sdcp.router.service import Router
from sdcp.verifier.service import Verifier

Service = CacheDaemon | Router | Verifier | Drafter


async def live(service: Service) -> str | None:
    """Reports only what a restart would cure. A blocked event loop fails by not answering."""
    if isinstance(service, Verifier | Drafter) and service.reporter.stuck:
        return "the engine is stuck in a pass"
    return None


async def ready(service: Service) -> str | None:
    if isinstance(service, CacheDaemon):
        return await service.trouble()
    if isinstance(service, Router):
        known = service.registry.instances.values()
        served = any(each.identity.role == "verifier" and not each.lost for each in known)
        return None if served else "no verifier reports to this router"
    if service.reporter.draining:
        return "it is draining"
    return await live(service) or (None if service.reporter.heard else "no router has heard it")
