"""The roles that the checker plays: their certificates, clients and servers."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from sdcp.conformance.exchange import Actor
from sdcp.conformance.subject import Subject
from sdcp.transport.base import Handler, Request, Response, Role
from sdcp.transport.h2.client import Http2Client
from sdcp.transport.h2.server import Server, listen, serve
from sdcp.transport.tls.credentials import Credentials
from sdcp.transport.tls.pki import init_ca, issue
from sdcp.transport.uris import address

_Found = TypeVar("_Found")
_MAX_RECEIVED = 10_000


@dataclass
class Endpoint:
    """A server that the checker runs, for the instance under test to call."""

    handler: Handler
    credentials: Credentials
    server: Server

    @property
    def uri(self) -> str:
        return self.credentials.identity.uri

    async def restart(self) -> None:
        """Breaks every connection, so that the replies still owed are lost."""
        await self.server.close()
        self.server = await serve(self.handler, self.credentials, listen(*address(self.uri)))


class Stage:
    """The cluster around the instance under test: a router, two drafters and a verifier."""

    router: Actor
    router_credentials: Credentials
    drafter: Actor
    other_drafter: Actor
    verifier: Actor

    def __init__(self, subject: Subject, folder: Path, stack: AsyncExitStack) -> None:
        self.subject = subject
        self.received: list[tuple[float, Request]] = []  # by the router, with the time
        self._folder = folder
        self._stack = stack

    @classmethod
    @asynccontextmanager
    async def set_up(cls, subject: Subject) -> AsyncIterator["Stage"]:
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="sdcp-conformance-")))
            stage = cls(subject, folder, stack)
            router = await stage.serve("router", stage._receive, uri=subject.router)
            stage.router_credentials = router.credentials
            stage.router = stage.actor(router.credentials)
            # Nobody calls these three, so their URIs only have to differ.
            stage.drafter = stage.actor(stage.issue("drafter", f"{router.uri}/drafter"))
            stage.other_drafter = stage.actor(stage.issue("drafter", f"{router.uri}/other"))
            stage.verifier = stage.actor(stage.issue("verifier", f"{router.uri}/verifier"))
            yield stage

    def issue(self, role: Role, uri: str, *, foreign: bool = False) -> Credentials:
        """Makes a certificate. A `foreign` one is from an authority that the subject lacks."""
        prefix = self._folder / secrets.token_hex(8)
        if not foreign:
            return issue(self.subject.pki, role, uri, prefix, days=1)
        init_ca(prefix)
        credentials = issue(prefix, role, uri, prefix, days=1)
        both = prefix / "both.crt"
        both.write_bytes(credentials.ca.read_bytes() + (self.subject.pki / "ca.crt").read_bytes())
        return replace(credentials, ca=both)

    def actor(self, credentials: Credentials) -> Actor:
        client = Http2Client(credentials)
        self._stack.push_async_callback(client.close)
        return Actor(credentials.identity.uri, client, self.subject.timeout_s)

    async def serve(
        self, role: Role, handler: Handler, *, uri: str | None = None, foreign: bool = False
    ) -> Endpoint:
        """Serves a role until the run ends, at a URI whose path the subject must keep (5.1)."""
        host, port = (self.subject.host.strip("[]"), 0) if uri is None else address(uri)
        listener = self._stack.enter_context(listen(host, port))
        authority = f"[{host}]" if ":" in host else host
        uri = uri or f"https://{authority}:{listener.getsockname()[1]}/conformance/{role}"
        credentials = self.issue(role, uri, foreign=foreign)
        endpoint = Endpoint(handler, credentials, await serve(handler, credentials, listener))
        self._stack.push_async_callback(lambda: endpoint.server.close())  # `restart` replaces it
        return endpoint

    async def _receive(self, request: Request) -> Response:
        if len(self.received) < _MAX_RECEIVED:
            self.received.append((time.monotonic(), request))
        return Response(204, {})


async def eventually(look: Callable[[], _Found], timeout_s: float) -> _Found:
    """The first true result of `look`, or the last one once the time is up."""
    deadline = time.monotonic() + timeout_s
    while not (found := look()) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    return found
