"""Parses URLs, gives each base URI one spelling, and tests what is under it (sections 5.1, 9)."""

import ipaddress
import re
from functools import lru_cache
from urllib.parse import unquote, urlsplit

_MAX_URL_CHARS = 4096
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)([^?#]*)(?:\?([^#]*))?(#.*)?", re.DOTALL)
_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*)(?::(\d{0,5}))?")
_PATH = re.compile(r"(?:[\w.~!$&'()*+,;=:@/-]++|%[0-9A-Fa-f]{2})*+", re.ASCII)
_QUERY = re.compile(r"[!-~]*")
_DOT_SEGMENT = re.compile(r"[/\\]\.\.?(?:[/\\;]|$)")


def normalise(uri: str) -> str:
    """The canonical form of a base URI. Raises ValueError with the cause."""
    origin, path, _ = split(uri)
    if "?" in uri:
        raise ValueError(f"{uri!r} has a query")
    return origin + path.rstrip("/")


def below(base: str, url: str) -> str | None:
    """The path of `url` under `base`, without leading slash or query; None if not safely there."""
    try:
        origin, path, _ = split(url)
        return relative(_normalised(base), origin + path)
    except ValueError:
        return None


def relative(prefix: str, path: str) -> str | None:
    """What follows `prefix` in `path`, when `prefix` is a whole number of its segments."""
    if path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/"):
        return path[len(prefix) + 1 :]
    return None


def split(url: str) -> tuple[str, str, str]:
    """The normalised origin, the path and the query. Raises ValueError with the cause."""
    if len(url) > _MAX_URL_CHARS:
        raise ValueError(f"{url[:60]!r}... is longer than {_MAX_URL_CHARS} characters")
    match = _URL.fullmatch(url)
    if match is None or match[1].lower() != "https":
        raise ValueError(f"{url!r} does not start with https://")
    _, authority, path, query, fragment = match.groups("")
    try:
        if fragment:
            raise ValueError("has a fragment")
        if query and not _QUERY.fullmatch(query):
            raise ValueError("has a character that must be percent-encoded")
        check_path(path)
        return _origin(authority), path, query
    except ValueError as error:
        raise ValueError(f"{url!r} {error}") from None


def check_path(path: str) -> None:
    """Raises ValueError for a path that some server could resolve to another place."""
    if not _PATH.fullmatch(path):
        raise ValueError("has a character that must be percent-encoded")
    if "//" in path:
        raise ValueError("has an empty path segment")
    if _DOT_SEGMENT.search(unquote(path)):
        raise ValueError("has a dot segment")


def address(url: str) -> tuple[str, int]:
    """The host (without brackets) and port to connect to."""
    origin = urlsplit(split(url)[0])
    return origin.hostname or "", origin.port or 443


_normalised = lru_cache(maxsize=1024)(normalise)


@lru_cache(maxsize=1024)
def _origin(authority: str) -> str:
    if "@" in authority:
        raise ValueError("has a user name")
    match = _AUTHORITY.fullmatch(authority.lower()) if authority.isascii() else None
    if match is None:
        raise ValueError("has no valid host and port")
    host, port = match[1], int(match[2] or 443)
    if not 0 < port < 65536:
        raise ValueError("has a port outside 1 to 65535")
    if host.startswith("["):
        try:
            host = f"[{ipaddress.IPv6Address(host[1:-1])}]"
        except ValueError:
            raise ValueError("has no valid IPv6 address") from None
    return f"https://{host}" if port == 443 else f"https://{host}:{port}"
