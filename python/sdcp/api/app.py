"""The routes of the public port."""

import time
from collections.abc import Sequence
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from sdcp.api import status
from sdcp.api.http.auth import Auth
from sdcp.api.metrics import RequestMetrics
from sdcp.api.openai.errors import ApiError, json_response
from sdcp.api.openai.replies import Json
from sdcp.api.openai.schema import ChatBody, Generate, SamplingUpdate, TextBody
from sdcp.api.options import ApiOptions
from sdcp.api.scrape import scrape
from sdcp.errors import SdcpError
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.jobs import Jobs, WhileConnected
from sdcp.frontend.prepare import Preparer
from sdcp.router.request import NotReady
from sdcp.router.service import Router

# These hold no data, so they need no key: the page asks for one.
_DASHBOARD = {
    "/": ("index.html", "text/html"),
    "/dashboard/style.css": ("style.css", "text/css"),
    "/dashboard/icon.svg": ("icon.svg", "image/svg+xml"),
    **{
        f"/dashboard/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("main", "common", "plot", "playground")
    },
}
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class App:
    def __init__(self, router: Router, models: Sequence[ServedModel], options: ApiOptions) -> None:
        self._router = router
        self._models = models
        self._options = options
        self._preparer = Preparer(router, models, options)
        self._metrics = RequestMetrics(router.metrics)
        self._jobs = Jobs(router, self._preparer.model, self._metrics, options.api_keys)
        self._started_at = time.monotonic()
        self._created = int(time.time())

    def asgi(self, loopback: bool) -> ASGIApp:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.post("/v1/chat/completions")(self._chat)
        app.post("/v1/completions")(self._text)
        app.get("/v1/models")(self._list_models)
        app.get("/v1/models/{name:path}")(self._one_model)
        app.post("/sdcp/requests/{request_id}/sampling")(self._update)
        app.get("/sdcp/requests/{request_id}/stream")(self._resume)
        app.get("/sdcp/status")(self._status)
        app.get("/metrics")(self._scrape)
        app.api_route("/health", methods=["GET", "HEAD"])(self._health)
        for path in _DASHBOARD:
            app.get(path)(_dashboard_file)
        for kind in (SdcpError, HTTPException, Exception):
            app.add_exception_handler(kind, self._refuse)
        return Auth(app, self._options, loopback, {"/health", *_DASHBOARD})

    def abort(self) -> None:
        self._jobs.abort()

    def close(self) -> None:
        self._preparer.close()
        self._metrics.close()

    async def _refuse(self, request: Request, error: Exception) -> Response:
        refusal = ApiError.of(error)
        if isinstance(error, HTTPException):
            refusal = ApiError(refusal.status, f"{refusal}: {request.method} {request.url.path}")
        self._metrics.errors.labels(refusal.status).inc()
        response = refusal.response()
        if isinstance(error, HTTPException):
            response.headers.update(error.headers or {})
        return response

    async def _chat(self, request: Request) -> Response:
        return await self._complete(request, ChatBody)

    async def _text(self, request: Request) -> Response:
        return await self._complete(request, TextBody)

    async def _complete(self, request: Request, body: type[Generate]) -> Response:
        arrived_at = time.monotonic()
        data = await self._preparer.read(request)

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            order = await self._preparer.order(body, data)
            await self._jobs.serve(order, arrived_at, scope, receive, send)

        return WhileConnected(serve)

    async def _resume(self, request: Request, request_id: str) -> Response:
        event_id = request.headers.get("last-event-id", "")
        return WhileConnected(
            lambda _scope, _receive, send: self._jobs.resume(
                request_id, event_id, request.auth, send
            )
        )

    async def _update(self, request: Request, request_id: str) -> Response:
        update = SamplingUpdate.parse(await self._preparer.read(request))
        return json_response(await self._jobs.update(request_id, request.auth, update))

    async def _list_models(self) -> Response:
        return json_response({"object": "list", "data": [self._card(m) for m in self._models]})

    async def _one_model(self, name: str) -> Response:
        return json_response(self._card(self._preparer.model(name)))

    def _card(self, model: ServedModel) -> Json:
        return {
            "id": model.target.name,
            "object": "model",
            "created": self._created,
            "owned_by": "sdcp",
            "max_model_len": self._preparer.context(model),
        }

    async def _health(self) -> Response:
        """One model's outage must not take the router, and the others, out of a load balancer."""
        ready = [self._router.ready(model.target) for model in self._models]
        if any(ready):
            return json_response({"status": "ok" if all(ready) else "degraded"})
        # It names no model, since it needs no key.
        return ApiError.of(NotReady("there is no verifier at the moment")).response()

    async def _status(self) -> Response:
        uptime_s = time.monotonic() - self._started_at
        totals = self._metrics.totals
        return json_response(status.describe(self._router, self._models, totals, uptime_s))

    async def _scrape(self) -> Response:
        return Response(await scrape(self._router), media_type=_METRICS_TYPE)


async def _dashboard_file(request: Request) -> Response:
    name, media_type = _DASHBOARD[request.scope["path"]]
    return Response((files("sdcp.api") / "dashboard" / name).read_bytes(), media_type=media_type)
