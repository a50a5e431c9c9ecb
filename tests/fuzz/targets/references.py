"""Cache references and URLs. What we admit, urllib must read as the same place."""

import contextlib
import ipaddress
import posixpath
from urllib.parse import unquote, urlsplit

from sdcp.cache.base import Denied, Malformed
from sdcp.cache.refs import Resolver
from sdcp.protocol.refs import base64url, belongs_to, parse_session
from sdcp.transport import uris

OWN = "https://cache.test/a"
PEERS = ["https://cache.test/a/b", "https://[::1]:8443", "https://peer.test"]
SESSION, SCOPE = bytes(range(16)), bytes(16)
SPACES = (f"sessions/{base64url(SESSION)}", f"scopes/{base64url(SCOPE)}")


def seeds():
    for base in (OWN, *PEERS, "HTTPS://Cache.Test:443/a", "https://u@[0::1]:08443/%2e%2E"):
        for space in (*SPACES, "sessions/other"):
            for name in ("", "/log", "/q/1", "/../x?y#z", f"/{SPACES[0]}/q"):
                yield f"{base}/{space}{name}".encode()
    yield base64url(SESSION).encode()


@contextlib.contextmanager
def target(_folder):
    strict, lenient = Resolver(OWN, PEERS), Resolver(OWN, PEERS, any_log=True)

    def check(data):
        text = data.decode(errors="surrogateescape")
        check_url(text)
        session = parse_session(text)
        assert session is None or (len(session), base64url(session)) == (16, text)
        ref, other = resolved(strict, text), resolved(lenient, text)
        assert other == ref or (ref is None and (other.peer, other.name) == ("", "log"))
        if ref is not None:
            check_reference(strict, text, ref)
        return ref is not None

    yield check


def resolved(resolver, text):
    with contextlib.suppress(Denied, Malformed):
        return resolver.resolve(text)


def place(url):
    parts = urlsplit(url)
    assert parts.scheme == "https" and parts.username is None and not parts.fragment
    host = str(ipaddress.ip_address(parts.hostname)) if ":" in parts.hostname else parts.hostname
    return host, parts.port or 443, parts.path.rstrip("/")


def check_url(text):
    try:
        base = uris.normalise(text)
    except ValueError:
        return
    assert uris.normalise(base) == base and place(base) == place(text)
    assert uris.address(text) == place(text)[:2]
    assert not {".", ".."} & set(unquote(place(text)[2]).replace("\\", "/").split("/"))


def check_reference(resolver, text, ref):
    path = f"{ref.space}/{ref.name}".rstrip("/")
    assert posixpath.normpath(unquote(path)) == path
    canonical = f"{ref.peer or OWN}/{path}"
    assert ref.peer in ("", *PEERS) and place(canonical) == place(text)
    assert resolver.resolve(canonical) == ref
    # What a role takes for its session's, the daemon does not look up elsewhere.
    if belongs_to(text, SESSION, SCOPE):
        assert ref.space in SPACES
