"""A role's access to the outside world. A test or the simulator can replace any of it."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sdcp._native import wire
from sdcp.cache.base import Cache, CacheError, Unavailable
from sdcp.protocol.codes import MEDIA_TYPE
from sdcp.protocol.messages import without_extensions
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import belongs_to
from sdcp.tracing import HEADER, NO_TRACER, Tracer
from sdcp.transport.base import Client, Role

_CBOR_HEADERS = {"content-type": MEDIA_TYPE}


@dataclass(frozen=True)
class Host:
    """A role's base URI, HTTP client, cache, clock, source of randomness and tracer."""

    uri: str
    client: Client
    cache: Cache
    extensions: bool = True
    now: Callable[[], float] = time.monotonic
    entropy: Callable[[int], bytes] = os.urandom
    tracer: Tracer = NO_TRACER

    def understood(self, message: Any) -> Any:
        """A received message, without its `x_` keys if this host speaks only the draft."""
        return message if self.extensions else without_extensions(message)

    async def call(
        self,
        role: Role,
        method: str,
        url: str,
        message: object = None,
        *,
        reply: str | None = None,
        timeout_s: float = 10.0,
        lane: str = "",
        trace: str = "",
    ) -> Any:
        """Sends a message and decodes the reply as kind `reply`. Raises Problem or NoResponse."""
        headers = None if message is None else _CBOR_HEADERS
        if trace and self.extensions:
            headers = {**(headers or {}), HEADER: trace}
        response = await self.client.request(
            method,
            url,
            role=role,
            body=b"" if message is None else wire.encode(message),
            headers=headers,
            timeout_s=timeout_s,
            lane=lane,
        )
        if not 200 <= response.status < 300:
            raise Problem.parse(response.status, response.body)
        try:
            return None if reply is None else wire.decode(reply, response.body)
        except wire.DecodeError as error:
            raise Problem(502, f"{url} sent a bad {reply}: {error}") from error

    async def tokens(
        self, source: list[int] | str, session: bytes, scope: bytes | None
    ) -> list[int]:
        """Tokens that a message carries inline or by reference."""
        if not isinstance(source, str):
            return source
        if not belongs_to(source, session, scope):
            raise Problem(Kind.BAD_CONTRACT, f"{source} is outside the session's scope")
        try:
            tokens: list[int] = wire.decode("tokens", await self.cache.get(source))
        except Unavailable as error:
            raise Problem(503, f"cannot fetch {source}: {error}") from error
        except (CacheError, wire.DecodeError) as error:
            raise Problem(Kind.BAD_CONTRACT, f"cannot use {source}: {error}") from error
        return tokens
