"""The public port: FastAPI on uvicorn, inside the caller's event loop."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator, Sequence
from typing import Self

import uvicorn
from fastapi import FastAPI, Response

from sdcp.api.completion import ServedModel
from sdcp.api.options import ApiOptions
from sdcp.router.service import Router

__all__ = ["ApiOptions", "ApiServer"]


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever owns the process."""
        yield


class ApiServer:
    def __init__(self, server: _Uvicorn, serving: asyncio.Task[None], url: str) -> None:
        self.url = url
        self._server = server
        self._serving = serving

    @classmethod
    async def start(
        cls,
        router: Router,
        models: Sequence[ServedModel],
        options: ApiOptions,
        listen: socket.socket,
    ) -> Self:
        """Takes over `listen`, a bound socket, and returns once it accepts requests."""
        app = FastAPI(openapi_url=None)

        @app.get("/health")
        async def health() -> Response:
            return Response(status_code=200 if all(router.ready(m.target) for m in models) else 503)

        config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False)
        server = _Uvicorn(config)
        host, port = listen.getsockname()[:2]
        serving = asyncio.create_task(server.serve([listen]))
        while not server.started:
            if serving.done():
                serving.result()
            await asyncio.sleep(0.001)
        return cls(server, serving, f"http://{host}:{port}")

    async def close(self) -> None:
        self._server.should_exit = True
        await self._serving
