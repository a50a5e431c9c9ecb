"""Where a draft server is, and how to get in. No message here quotes a URL or a key as given."""

import base64
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from sdcp.errors import SdcpError
from sdcp.limits import PositiveFloat, PositiveInt, Text

_PRINTABLE = re.compile(r"[!-~]+")
_KEY_BYTES = 8192


@dataclass(frozen=True)
class ServerOptions:
    """How to call a draft server: the `[draft_server]` table of the configuration."""

    model: Text | None = None  # None: the first that the server lists
    api_key: Text | None = field(default=None, repr=False)
    api_key_file: Path | None = None
    ca: Path | None = None  # None: the system's authorities
    wait_s: PositiveFloat = 1.0  # the longest that a round waits
    timeout_s: PositiveFloat = 15.0  # a late call goes on this long, so its prefill is not wasted
    max_calls: PositiveInt = 64

    def __post_init__(self) -> None:
        if self.api_key is not None and self.api_key_file is not None:
            raise SdcpError("give api_key or api_key_file, not both")
        if self.api_key is not None and not _PRINTABLE.fullmatch(self.api_key.strip()):
            raise SdcpError("api_key must be printable ASCII without spaces")

    def key(self) -> str | None:
        if self.api_key_file is None:
            return self.api_key and self.api_key.strip()
        try:
            with self.api_key_file.open("rb") as file:
                data = file.read(_KEY_BYTES + 1)
        except OSError as error:
            raise SdcpError(f"cannot read draft_server.api_key_file: {error.strerror}") from None
        key = data.decode("utf-8-sig", "replace").strip()
        if len(data) > _KEY_BYTES or not _PRINTABLE.fullmatch(key):
            raise SdcpError(f"{self.api_key_file} must hold one key, in ASCII without spaces")
        return key


def is_url(draft: str) -> bool:
    return "://" in draft


def shown(draft: str) -> str:
    """A draft's name as anyone may see it."""
    return Address.parse(draft).base if is_url(draft) else draft


@dataclass(frozen=True)
class Address:
    """A draft server's URL, with its credentials apart."""

    base: str  # what precedes /completions, without credentials
    basic: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "Address":
        if not _PRINTABLE.fullmatch(url):
            raise SdcpError("a draft server's URL must be ASCII without spaces")
        try:
            parts = urlsplit(url)
            # An @ further on means that a password was cut short, and the host is part of it.
            sound = bool(parts.hostname) and parts.port != 0 and "@" not in parts.path
        except ValueError:
            sound = False
        if not sound or parts.scheme not in ("http", "https") or "?" in url or "#" in url:
            raise SdcpError(
                "a draft server's URL has the form http[s]://[USER:PASSWORD@]HOST[:PORT][/PATH], "
                "with no query; percent-encode any of / ? # , in a password"
            )
        user, _, host = parts.netloc.rpartition("@")
        path = parts.path.rstrip("/").removesuffix("/completions") or "/v1"
        secret = unquote_to_bytes(user if ":" in user else f"{user}:")
        basic = base64.b64encode(secret).decode() if user else None
        return cls(f"{parts.scheme}://{host.lower()}{path}", basic)
