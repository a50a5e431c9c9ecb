"""Parses cache references, and admits only those of listed caches (section 9)."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from sdcp.cache.base import Denied, Malformed
from sdcp.transport.patterns import UriSet
from sdcp.transport.uris import below

LOG = "log"
MAX_REF_CHARS = 1024
PROBE_SPACE = "sessions/probe/"  # nothing is ever there: a read only shows that the store answers

# No percent signs and no dot segments, so that an object has one spelling.
# Nor a space within a space: roles tell whose an object is by the end of its reference.
_SEGMENT = r"(?!\.\.?(?:/|\Z)|(?:sessions|scopes)/)[A-Za-z0-9._~:@+=,-]+"
_PATH = re.compile(rf"((?:sessions|scopes)/{_SEGMENT})(?:/({_SEGMENT}(?:/{_SEGMENT})*))?")
_ANY_LOG = re.compile(rf"https://[^#\s]+/(sessions/{_SEGMENT}/{LOG})")


class Ref(NamedTuple):
    """A parsed reference to an object, a log, or a whole *space*: all of one session or scope."""

    peer: str  # the base URI of another cache; empty for this one
    space: str  # `sessions/{id}` or `scopes/{scope}`
    name: str  # empty for the space as a whole

    @property
    def shared(self) -> bool:
        """Whether this is in one of this cache's scopes, where a name stands for its content."""
        return not self.peer and self.space.startswith("scopes/")

    def __str__(self) -> str:
        return "/".join(part for part in self if part)


def parse_path(path: str, peer: str = "") -> Ref:
    match = _PATH.fullmatch(path) if len(path) <= MAX_REF_CHARS else None
    if match is None:
        raise Malformed(f"{path[:200]!r} is not sessions/ID/NAME or scopes/SCOPE/NAME")
    ref = Ref(peer, match[1], match[2] or "")
    if ref.name == LOG and ref.space.startswith("scopes/"):
        raise Malformed("a commit log belongs to a session, not to a scope")
    return ref


class Resolver:
    """Parses references to this cache and its listed peers, and denies all others."""

    def __init__(self, uri: str, peers: Sequence[str], any_log: bool = False) -> None:
        """With `any_log`, a log under any base URI is taken for this cache's own."""
        self._any_log = any_log
        self._uri = uri
        self._caches = UriSet([uri, *peers])
        # Every round of a session names the same log.
        self.resolve = lru_cache(maxsize=16384)(self._resolve)

    def _resolve(self, ref: str) -> Ref:
        if len(ref) > MAX_REF_CHARS:
            raise Malformed(f"a reference has at most {MAX_REF_CHARS} characters")
        if "?" in ref:
            raise Malformed("a cache reference has no query")
        matched = filter(None, (pattern.base_for(ref) for pattern in self._caches.patterns))
        # Longest first, since one base URI can lie below another.
        for base in sorted([*self._caches.named, *matched], key=len, reverse=True):
            path = below(base, ref)
            if path is not None:
                return parse_path(path, "" if base == self._uri else base)
        if self._any_log and (match := _ANY_LOG.fullmatch(ref)):
            return parse_path(match[1])
        raise Denied(f"{ref[:200]!r} is not a plain reference to this cache or a listed peer")
