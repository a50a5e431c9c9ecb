"""The routes for operators: health, version, metrics, and the status that the dashboard shows."""

import time

from fastapi import FastAPI, Request, Response

from sdcp._native import __version__
from sdcp.api.http.access import Refusals
from sdcp.api.http.responses import ApiError, json_response
from sdcp.api.openai import errors
from sdcp.api.scrape import scrape
from sdcp.frontend.jobs import Jobs
from sdcp.frontend.request import Json
from sdcp.health import Cause
from sdcp.router.registry import Instance
from sdcp.router.request import NotReady

VERSION = 1
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_CAUSES: dict[Cause, str] = {
    "cache": "the log store is full or out of reach",
    "certificate": "the router's certificate is not valid",
    "api_certificate": "this port's certificate is not valid",
}


def add_routes(app: FastAPI, jobs: Jobs, refusals: Refusals) -> None:
    started_at = time.monotonic()

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        """Healthy while any model is, so that one's outage does not take the others out."""
        ready = [jobs.router.ready(model.target) for model in jobs.preparer.models.values()]
        if any(ready):
            return json_response({"status": "ok" if all(ready) else "degraded"})
        # It names no model, host or file, since it needs no key.
        causes = (why for cause, why in _CAUSES.items() if jobs.router.health.of(cause))
        return errors.response(NotReady(next(causes, "there is no verifier at the moment")))

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        _check_monitor(request)
        return Response(await scrape(jobs.router), media_type=_METRICS_TYPE)

    @app.get("/sdcp/status")
    async def status(request: Request) -> Response:
        _check_monitor(request)
        return json_response(_describe(jobs, refusals, time.monotonic() - started_at))


def _check_monitor(request: Request) -> None:
    if not request.auth.tenant.key.monitor:
        message = "this shows every key's usage, so it needs a key with monitor = true"
        raise ApiError(403, message, "not_a_monitor")


def _describe(jobs: Jobs, refusals: Refusals, uptime_s: float) -> Json:
    router, models = jobs.router, jobs.preparer.models.values()
    instances = sorted(
        router.registry.instances.values(), key=lambda i: (i.identity.role != "verifier", i.uri)
    )
    targets, serves = [model.target for model in models], router.registry.serves
    failovers = router.metrics.get_sample_value("sdcp_failovers_total") or 0
    return {
        "version": VERSION,
        "router": router.host.uri,
        "unix_s": time.time(),
        "uptime_s": round(uptime_s, 3),
        "sessions": len(router.generations),
        "trouble": router.health.trouble,
        "models": [
            {
                "name": model.target.name,
                "ready": router.ready(model.target),
                "chat": model.tokenizer.has_chat_template,
            }
            for model in models
        ],
        "instances": [
            _instance(instance, [target.name for target in targets if serves(instance, target)])
            for instance in instances
        ],
        "counters": {**jobs.metrics.totals, **refusals.totals, "failovers": int(failovers)},
        "latency_s": {
            "first_token": jobs.metrics.recent_first_token.quantiles(),
            "inter_token": jobs.metrics.recent_inter_token.quantiles(),
        },
        "incidents": [incident._asdict() for incident in router.incidents.recent],
    }


def _instance(instance: Instance, targets: list[str]) -> Json:
    head = instance.status.get("x_head")
    return {
        "role": instance.identity.role,
        "uri": instance.uri,
        "name": instance.name,
        "model": None if instance.model is None else instance.model.hex(),
        "precision": instance.variant.precision,
        "engine": instance.status.get("x_engine"),
        "device": instance.status.get("x_device"),
        "adapters": list(instance.adapters),
        "head": head and {"name": head["name"], "acceptance": _share(head.get("accept_milli"))},
        "targets": targets,
        "alive": not instance.lost,
        "trusted": instance.peer.trusted,
        "load": instance.status["load"],
        "queue": instance.status["queue"],
        "sessions": instance.sessions,
        "acceptance": _share(instance.status.get("accept_milli")),
        "kv_used": _share(instance.status.get("x_kv_milli")),
        "trouble": instance.fault,
    }


def _share(milli: int | None) -> float | None:
    return None if milli is None else milli / 1000
