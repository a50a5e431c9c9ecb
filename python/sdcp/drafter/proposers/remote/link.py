"""JSON over HTTP to one draft server."""

import asyncio
import json
import os
import ssl
from typing import Any

import httpx

from sdcp.drafter.proposers.remote.address import Address, ServerOptions
from sdcp.errors import SdcpError

_REPLY_BYTES = 256 << 10  # beside twice the request, since vLLM sends the prompt back
_HINTS = {
    3: "; redirects are not followed",
    401: "; check draft_server.api_key",
    403: "; check draft_server.api_key",
    404: "; check the URL's path and draft_server.model",
}


class Failed(Exception):
    """A call that failed. Its text quotes nothing of the server's, which could be a secret."""


class Refused(Failed):
    """The server works, but not for this request."""


class Link:
    """An HTTP client without redirects, cookies, proxies or decompression. Making one blocks."""

    def __init__(self, address: Address, options: ServerOptions) -> None:
        self._base = address.base
        self._timeout_s = options.timeout_s
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if address.basic is not None:
            self._headers["authorization"] = f"Basic {address.basic}"
        elif (key := options.key()) is not None:
            self._headers["authorization"] = f"Bearer {key}"
        try:
            httpx.URL(self._base)
            tls = ssl.create_default_context(cafile=options.ca)
        except httpx.InvalidURL:
            raise SdcpError(f"{self._base} does not name a valid host") from None
        except OSError as error:
            raise SdcpError(f"cannot use draft_server.ca, {options.ca}: {error}") from None
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2.0)
        self._transport = httpx.AsyncHTTPTransport(verify=tls, limits=limits, trust_env=False)

    async def close(self) -> None:
        await self._transport.aclose()

    async def call(self, route: str, body: bytes = b"") -> Any:
        """Posts `body`, or with none gets the route, and returns the JSON. Raises only Failed."""
        request = httpx.Request(
            "POST" if body else "GET", f"{self._base}/{route}", headers=self._headers, content=body
        )
        try:
            async with asyncio.timeout(self._timeout_s):
                response = await self._transport.handle_async_request(request)
                try:
                    data = await _read(route, response, _REPLY_BYTES + 2 * len(body))
                finally:
                    await response.aclose()
        except TimeoutError:
            raise Failed(f"/{route} did not answer in {self._timeout_s:g} s") from None
        except (httpx.HTTPError, OSError) as error:
            raise Failed(_cause(error)) from None
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise Failed(f"the answer of /{route} is not JSON") from None


async def _read(route: str, response: httpx.Response, most: int) -> bytearray:
    status = response.status_code
    if status != 200:
        kind = Refused if status in (400, 413, 422, 500, 501) else Failed
        raise kind(f"/{route} answered {status}{_HINTS.get(status, _HINTS.get(status // 100, ''))}")
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > most:
            raise Failed(f"the answer of /{route} is over {most} bytes")
    return data


def _cause(error: BaseException) -> str:
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, ssl.SSLCertVerificationError):
            return f"its certificate is not trusted ({inner.verify_message}); see draft_server.ca"
        if isinstance(inner, ssl.SSLError):
            return f"TLS failed ({inner.reason})"
        if isinstance(inner, OSError) and inner.errno:
            return os.strerror(inner.errno) if inner.errno > 0 else "its name does not resolve"
        inner = inner.__cause__ or inner.__context__
    return f"the connection failed ({type(error).__name__})"
