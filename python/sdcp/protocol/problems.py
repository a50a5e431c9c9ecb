"""Errors on the wire: RFC 9457 documents with the types of section 7."""

import json
from enum import StrEnum
from http import HTTPStatus
from typing import Any

import cbor2

from sdcp.protocol.messages import SessionState
from sdcp.protocol.refs import base64url, from_base64url

MEDIA_TYPE = "application/problem+json"
TYPE_PREFIX = "https://iana.org/assignments/sdcp#"


class Kind(StrEnum):
    """The draft's problem types."""

    STALE_EPOCH = "sdcp-stale-epoch"
    STALE_BASE = "sdcp-stale-base"
    Q_UNAVAILABLE = "sdcp-q-unavailable"
    BAD_CONTRACT = "sdcp-bad-contract"
    LIMIT = "sdcp-limit"
    SESSION_CLOSED = "sdcp-session-closed"
    BAD_PROPOSAL = "sdcp-bad-proposal"
    NOT_ASSIGNED = "sdcp-not-assigned"


_STATUS_AND_TITLE = {
    Kind.STALE_EPOCH: (409, "Wrong epoch"),
    Kind.STALE_BASE: (409, "Wrong base"),
    Kind.Q_UNAVAILABLE: (409, "No draft rows"),
    Kind.BAD_CONTRACT: (422, "Bad contract"),
    Kind.LIMIT: (422, "Too many tokens"),
    Kind.SESSION_CLOSED: (410, "Session ended"),
    Kind.BAD_PROPOSAL: (422, "Bad proposal"),
    Kind.NOT_ASSIGNED: (403, "Not this session's drafter"),
}
_KIND_BY_TYPE = {TYPE_PREFIX + kind: kind for kind in Kind}


class Problem(Exception):
    """An HTTP error, raised or received: one of the draft's kinds, or a bare status."""

    def __init__(
        self,
        what: Kind | int,
        detail: str,
        *,
        state: SessionState | None = None,
        m_cap: int | None = None,
    ) -> None:
        super().__init__(detail)
        self.kind = what if isinstance(what, Kind) else None
        self.status = _STATUS_AND_TITLE[what][0] if isinstance(what, Kind) else what
        self.detail = detail
        self.state = state
        self.m_cap = m_cap

    @property
    def retryable(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status == 429 or self.status >= 500

    def document(self) -> bytes:
        members: dict[str, object] = {"status": self.status, "detail": self.detail}
        if self.kind is None:
            members |= {"type": "about:blank", "title": HTTPStatus(self.status).phrase}
        else:
            members |= {"type": TYPE_PREFIX + self.kind, "title": _STATUS_AND_TITLE[self.kind][1]}
        if self.state is not None:
            members["session_state"] = self.state
        if self.m_cap is not None:
            members["x_m_cap"] = self.m_cap
        return json.dumps(members, default=base64url).encode()

    @classmethod
    def parse(cls, status: int, body: bytes) -> "Problem":
        """Reads a peer's refusal, in JSON or CBOR. What cannot be read leaves the bare status."""
        try:
            members = json.loads(body) if body.lstrip()[:1] == b"{" else cbor2.loads(body)
            kind = _KIND_BY_TYPE.get(members.get("type"))
            m_cap, detail = members.get("x_m_cap"), members.get("detail")
            # JSON can spell a lone surrogate, which no message of ours could carry onwards.
            detail = detail[:500].encode(errors="replace").decode() if type(detail) is str else ""
            return cls(
                kind or status,
                detail or str(kind or f"status {status}"),
                state=_parse_state(members.get("session_state")),
                m_cap=m_cap if _is_uint(m_cap) else None,
            )
        except (ValueError, TypeError, AttributeError, RecursionError, cbor2.CBORError):
            return cls(status, f"status {status}")


def _is_uint(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**64


def _parse_state(members: Any) -> SessionState | None:
    """Reads `session_state` without coercing: a short CBOR decimal can have a billion digits."""

    def octets(value: Any) -> bytes:
        return from_base64url(value) if isinstance(value, str) else bytes(memoryview(value))

    def number(value: Any) -> int:
        if not _is_uint(value):
            raise ValueError
        return int(value)

    try:
        return {
            # Section 7 promises only the length and the digest.
            "session": octets(members.get("session", b"")),
            "epoch": number(members.get("epoch", 0)),
            "round": number(members.get("round", 0)),
            "committed": number(members["committed"]),
            "digest": octets(members["digest"]),
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
