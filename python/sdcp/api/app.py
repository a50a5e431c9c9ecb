"""Assembles the public port: the front end, each API's routes, and the check of API keys."""

from collections.abc import Sequence
from contextlib import suppress

from fastapi import FastAPI, Request, Response
from prometheus_client import Counter
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from sdcp.api import dashboard, status
from sdcp.api.http.auth import Auth
from sdcp.api.http.responses import ApiError
from sdcp.api.http.uploads import Uploads
from sdcp.api.openai import errors
from sdcp.api.openai.routes import OpenAiRoutes
from sdcp.api.options import ApiOptions
from sdcp.errors import SdcpError
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.jobs import Jobs
from sdcp.frontend.prepare import Preparer
from sdcp.router.service import Router


class App:
    """The ASGI application in front of a router."""

    def __init__(self, router: Router, models: Sequence[ServedModel], options: ApiOptions) -> None:
        self._options = options
        self._registry = registry = router.metrics
        self._errors = Counter("sdcp_http_errors", "Error replies.", ["status"], registry=registry)
        self._preparer = Preparer(router, models, options.max_choices)
        self.jobs = Jobs(router, self._preparer, options.api_keys)
        self._app = FastAPI(openapi_url=None, redirect_slashes=False)
        OpenAiRoutes(self._app, Uploads(options), self._preparer, self.jobs)
        status.add_routes(self._app, router, models, self.jobs.metrics.totals)
        for path in dashboard.FILES:
            self._app.get(path)(dashboard.serve_file)
        for kind in (SdcpError, HTTPException, Exception):
            self._app.add_exception_handler(kind, self._refuse)

    def asgi(self, loopback: bool) -> ASGIApp:
        open_paths = {"/health", *dashboard.FILES}
        return Auth(self._app, self._options, loopback, open_paths, errors.response)

    def close(self) -> None:
        self._preparer.close()
        self.jobs.metrics.close()
        with suppress(KeyError):  # closed before
            self._registry.unregister(self._errors)

    async def _refuse(self, request: Request, error: Exception) -> Response:
        headers = None
        if isinstance(error, HTTPException):  # no such route or method
            message = f"{error.detail}: {request.method} {request.url.path}"
            headers = error.headers
            error = ApiError(error.status_code, message)
        response = errors.response(error)
        response.headers.update(headers or {})
        self._errors.labels(response.status_code).inc()
        return response
