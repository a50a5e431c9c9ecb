"""Sends requests to the instance under test, and checks the form of what it sends."""

import asyncio
import base64
import json
import time
from dataclasses import dataclass
from typing import Any

import cbor2

from sdcp._native import wire
from sdcp.conformance.checks import Failed, require, same
from sdcp.protocol.codes import MEDIA_TYPE
from sdcp.protocol.problems import TYPE_PREFIX
from sdcp.protocol.refs import base64url
from sdcp.transport.base import Client, Request, Response, Role

Message = dict[str, Any]

# Table 2 again, so that a mistake in the roles' own table does not go unseen.
PROBLEM_STATUS = {
    "sdcp-not-assigned": 403,
    "sdcp-q-unavailable": 409,
    "sdcp-stale-base": 409,
    "sdcp-stale-epoch": 409,
    "sdcp-session-closed": 410,
    "sdcp-bad-contract": 422,
    "sdcp-bad-proposal": 422,
    "sdcp-limit": 422,
}
UNKNOWN_KEYS = {"not_in_the_draft": [1.5, None, {"nested": b"\0"}]}


def read(kind: str, carrier: Request | Response) -> Message:
    """Decodes a body, and fails the check unless it fits the draft's CDDL."""
    same(f"the {kind}'s media type", _media_type(carrier), MEDIA_TYPE)
    try:
        message: Message = wire.decode(kind, cbor2.dumps(plain(cbor2.loads(carrier.body))))
    except (ValueError, RecursionError, cbor2.CBORError) as error:
        raise Failed(f"the {kind} does not fit the CDDL: {error}") from None
    return message


def plain(value: object) -> object:
    """Drops `x_` keys: our decoder knows some, but another party may use them differently."""
    if not isinstance(value, dict):
        return value
    return {k: plain(v) for k, v in value.items() if isinstance(k, str) and k[:2] != "x_"}


def spellings(digest: bytes) -> list[object]:
    """Every way to write a digest in a problem document, since the draft does not choose one."""
    padded = [base64.b64encode(digest).decode(), base64.urlsafe_b64encode(digest).decode()]
    unpadded = [padded[0].rstrip("="), base64url(digest)]
    return [digest, list(digest), digest.hex(), digest.hex().upper(), *padded, *unpadded]


def _media_type(carrier: Request | Response) -> str:
    return carrier.headers.get("content-type", "").partition(";")[0].strip().lower()


@dataclass(frozen=True)
class Reply:
    """A response, with methods that fail the check unless it is the expected kind."""

    asked: str  # names the request in a reason
    response: Response

    @property
    def status(self) -> int:
        return self.response.status

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def __str__(self) -> str:
        document = self._document() or {}
        suffix = str(document.get("type", "")).removeprefix(TYPE_PREFIX).replace("about:blank", "")
        detail = f"({str(document['detail'])[:160]})" if "detail" in document else ""
        return " ".join(filter(None, [self.asked, "got", str(self.status), suffix, detail]))

    def success(self) -> None:
        require(self.ok, str(self))

    def message(self, kind: str) -> Message:
        self.success()
        return read(kind, self.response)

    def refusal(self) -> Message:
        """Requires any client error, for cases to which the draft gives no problem type."""
        require(400 <= self.status < 500, f"{self}, not a refusal")
        document = self._document()
        if document is None:
            raise Failed(f"{self} without a problem document")
        same("the problem's `status`", document.get("status", self.status), self.status)
        return document

    def problem(self, suffix: str) -> Message:
        status = PROBLEM_STATUS[suffix]
        found = (self.status, (self._document() or {}).get("type"))
        require(found == (status, TYPE_PREFIX + suffix), f"{self}, not {status} {suffix}")
        return self.refusal()

    def _document(self) -> Message | None:
        media_type, body = _media_type(self.response), self.response.body
        try:
            if media_type == "application/problem+json":
                document = json.loads(body)
            else:
                document = cbor2.loads(body) if media_type.endswith("cbor") else None
        except (ValueError, RecursionError, cbor2.CBORError):
            return None
        return document if isinstance(document, dict) else None


@dataclass(frozen=True)
class Actor:
    """An HTTP client with the certificate of one of the roles that the checker plays."""

    uri: str
    client: Client
    timeout_s: float

    async def send(
        self,
        role: Role,
        method: str,
        url: str,
        body: Message | bytes = b"",
        *,
        asked: str,
        headers: dict[str, str] | None = None,
    ) -> Reply:
        """Sends a request, again if rate-limited (section 9). Raises NoResponse."""
        data = body if isinstance(body, bytes) else cbor2.dumps(body)
        if headers is None and data:
            headers = {"content-type": MEDIA_TYPE}
        deadline = time.monotonic() + self.timeout_s
        while True:
            response = await self.client.request(
                method, url, role=role, body=data, headers=headers, timeout_s=self.timeout_s
            )
            busy = response.status == 429 or (
                response.status == 503 and "retry-after" in response.headers
            )
            if not busy or time.monotonic() > deadline:
                return Reply(asked, response)
            await asyncio.sleep(0.25)
