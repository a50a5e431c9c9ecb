"""Decides who may call: holders of a key or, with no keys set, anything but another site's page."""

import ipaddress
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdcp.api.http.responses import ApiError
from sdcp.api.options import ApiOptions
from sdcp.frontend.tenants import Caller, Tenant, Tenants

_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'"
)
_SAFETY_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]


class Auth:
    """ASGI middleware that checks API keys. `scope["auth"]` gets the `Caller`."""

    def __init__(
        self,
        app: ASGIApp,
        options: ApiOptions,
        tenants: Tenants,
        loopback: bool,
        open_paths: Collection[str],
        refuse: Callable[[ApiError, Scope], Response],
    ) -> None:
        self._refuse = refuse
        self.app = app
        self._tenants = tenants
        self._hosts = {"localhost", *(host.lower() for host in options.allowed_hosts)}
        self._loopback = loopback
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SAFETY_HEADERS]
            await send(message)

        app = self.app
        try:
            scope["auth"] = Caller(self._admit(scope), scope["request_id"], scope["trace"])
        except ApiError as error:
            app = self._refuse(error, scope)
        await app(scope, receive, send_safely)

    def _admit(self, scope: Scope) -> Tenant:
        if scope["path"] in self._open_paths:
            return self._tenants.anonymous
        headers = Headers(scope=scope)
        if self._tenants.need_keys:
            return self._holder(headers)
        # A page can point its own name at 127.0.0.1, but cannot choose the Host header.
        if self._loopback and not self._knows(headers.get("host", "localhost")):
            raise ApiError(
                403,
                "without an API key this server answers only to localhost and IP addresses; "
                "set a key, or add the name in the Host header to the allowed hosts",
                "host_not_allowed",
            )
        # A browser asks permission before it sends this type to another site. See `Cors`.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        has_body = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        if scope["method"] == "POST" and has_body and media_type != "application/json":
            raise ApiError(415, "Content-Type must be application/json", "unsupported_media_type")
        return self._tenants.anonymous

    def _holder(self, headers: Headers) -> Tenant:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        key = bearer.strip() if scheme.lower() == "bearer" else headers.get("x-api-key")
        if not key:
            message = "an API key is needed: send the header 'Authorization: Bearer KEY'"
            raise ApiError(401, message, "missing_api_key")
        if (tenant := self._tenants.find(key)) is None:
            raise ApiError(401, "the API key is wrong", "invalid_api_key")
        return tenant

    def _knows(self, authority: str) -> bool:
        try:
            name = (urlsplit(f"//{authority}").hostname or "").removesuffix(".")
            if name not in self._hosts and not name.endswith(".localhost"):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
