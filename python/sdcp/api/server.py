"""Assembles the public port, and serves it inside the caller's event loop."""

import asyncio
import ipaddress
import logging
import math
import socket
from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Scope

from sdcp.api import dashboard, openapi, status
from sdcp.api.anthropic import errors as anthropic_errors
from sdcp.api.anthropic.routes import AnthropicRoutes, is_anthropic
from sdcp.api.http.access import Access, Refusals
from sdcp.api.http.auth import Auth
from sdcp.api.http.body import Uploads
from sdcp.api.http.connections import bounded_protocol
from sdcp.api.http.cors import Cors
from sdcp.api.http.responses import ApiError, to_json
from sdcp.api.http.server import HttpServer, tls_context
from sdcp.api.openai import errors
from sdcp.api.openai.routes import OpenAiRoutes
from sdcp.api.options import ApiOptions
from sdcp.api.responses.routes import ResponsesRoutes
from sdcp.errors import SdcpError
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.jobs import Jobs
from sdcp.frontend.prepare import Preparer
from sdcp.frontend.tenants import Tenants
from sdcp.router.service import Router

log = logging.getLogger(__name__)

_KEEP_ALIVE_S = 75  # longer than clients' and load balancers', so that they close first


def _refusal(error: Exception, scope: Scope) -> Response:
    """An error's response, in the shape of the API that was called."""
    if is_anthropic(scope):
        return anthropic_errors.response(error, scope)
    return errors.response(error)


def application(jobs: Jobs, options: ApiOptions, loopback: bool, refusals: Refusals) -> ASGIApp:
    """Each API's routes, the operators' and the dashboard, behind the check of API keys."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    uploads = Uploads(options, jobs.tenants)
    AnthropicRoutes(app, uploads, jobs)
    OpenAiRoutes(app, uploads, jobs)
    ResponsesRoutes(app, uploads, jobs)
    status.add_routes(app, jobs, refusals)
    openapi.add_route(app)
    for path in dashboard.FILES:
        app.get(path)(dashboard.serve_file)

    @app.exception_handler(Exception)
    @app.exception_handler(HTTPException)
    @app.exception_handler(SdcpError)
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):  # no such route or method
            message = f"{error.detail}: {request.method} {request.url.path}"
            response = _refusal(ApiError(error.status_code, message), request.scope)
            response.headers.update(error.headers or {})
        else:
            response = _refusal(error, request.scope)
        return response

    open_paths = {"/health", *dashboard.FILES}
    guarded = Auth(app, options, jobs.tenants, loopback, open_paths, _refusal)
    noted = Access(guarded, refusals, jobs.router.host.tracer, _refusal)
    return Cors(noted, options.cors_origins, jobs.tenants.need_keys)


class ApiServer(HttpServer):
    """The public port of a router, at `url`."""

    def __init__(
        self,
        router: Router,
        models: Sequence[ServedModel],
        options: ApiOptions,
        listen: socket.socket,
    ) -> None:
        if not models:
            raise SdcpError("the API needs at least one model to serve")
        self.tls = context = tls_context(options)  # bad files are an error before the app is made
        host, port = listen.getsockname()[:2]
        loopback = ipaddress.ip_address(host).is_loopback
        scheme = "http" if context is None else "https"
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        tenants = Tenants(router.metrics, router.max_sessions, options.api_keys, options.keys_file)
        if not loopback and not tenants.need_keys:
            log.warning("%s has no API key: anyone who can reach it can use it", self.url)
        # Accepted sockets inherit this; asyncio sets it only on those made with IPPROTO_TCP.
        listen.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._jobs = Jobs(
            Preparer(router, models, options.max_choices, options.reply_bytes), tenants
        )
        self._refusals = Refusals(router.metrics)
        self._drain_s = options.drain_s
        super().__init__(
            application(self._jobs, options, loopback, self._refusals),
            listen,
            context,
            http=bounded_protocol(options.body_timeout_s, self._crowded, self._malformed),
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(options.drain_s) + 2,
        )

    def _crowded(self) -> bytes:
        error = ApiError(503, "the server has too many connections", "too_many_connections")
        self._refusals.note("a connection", error)
        return to_json(errors.document(error))

    def _malformed(self) -> None:
        self._refusals.note("a request", ApiError(400, "", "invalid_http"))

    async def close(self) -> None:
        """Refuses new connections, and gives running requests `drain_s` to finish."""
        deadline = asyncio.get_running_loop().call_later(self._drain_s, self._jobs.abort)
        try:
            await super().close()
            await self._jobs.drain()
        finally:
            deadline.cancel()
            self._jobs.preparer.close()
