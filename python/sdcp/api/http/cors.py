"""Lets pages on listed origins call the API from a browser."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from sdcp.api.options import ANY_ORIGIN, canonical_origin
from sdcp.errors import SdcpError


class Cors:
    """ASGI middleware that answers the preflights of listed origins, and marks their replies.

    It goes outside all else, since a preflight has no key and a page must be able to read errors.
    """

    def __init__(self, app: ASGIApp, origins: Collection[str], has_keys: bool) -> None:
        if ANY_ORIGIN in origins and not has_keys:
            raise SdcpError(
                "api.cors_origins has *, with which any web page could use a server without keys; "
                "set api.keys or api.keys_file, or list the origins"
            )
        self.app = app
        self._sharing = CORSMiddleware(
            app,
            allow_origins=[*map(canonical_origin, origins)],
            allow_methods=("GET", "HEAD", "POST", "DELETE"),
            allow_headers=("*",),  # the SDKs' x-stainless-* differ from release to release
            expose_headers=("x-request-id", "request-id", "retry-after"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette would send the other origins some of its headers too.
        origin = Headers(scope=scope).get("origin")
        listed = origin is not None and self._sharing.is_allowed_origin(origin)
        await (self._sharing if listed else self.app)(scope, receive, send)
