"""Session identifiers in paths (section 5.1), and the names of a session's cache objects."""

import base64
import re

_SESSION_SEGMENT = re.compile(r"[A-Za-z0-9_-]{21}[AQgw]")


def base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def from_base64url(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))


def parse_session(segment: str) -> bytes | None:
    """The identifier, if `segment` is its one canonical spelling."""
    return from_base64url(segment) if _SESSION_SEGMENT.fullmatch(segment) else None


def session_url(base_uri: str, session: bytes) -> str:
    return f"{base_uri}/sessions/{base64url(session)}"


def belongs_to(ref: str, session: bytes, scope: bytes | None) -> bool:
    """Whether a reference names an object of this session or of its scope (section 9).

    Which caches are trusted is for the daemon to check.
    """
    folder = ref.rpartition("/")[0]
    if folder.endswith(f"/sessions/{base64url(session)}"):
        return True
    return scope is not None and folder.endswith(f"/scopes/{base64url(scope)}")
