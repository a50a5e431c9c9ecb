"""What an operator can set on the public port."""

import ipaddress
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from sdcp.errors import SdcpError
from sdcp.limits import Check, Needs, PositiveFloat, PositiveInt, Text, UpToAnHour

ANY_ORIGIN = "*"
_ORIGIN = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://(\[[0-9a-fA-F:]+\]|[\w.-]+)(:[0-9]{1,5})?/?", re.A)
_USUAL_PORTS = {"http": 80, "https": 443}


def canonical_origin(text: str) -> str:
    """An origin as a browser writes it in the Origin header. Raises ValueError."""
    if text == ANY_ORIGIN:
        return text
    wanted = Needs("* or an origin in ASCII with no path, such as https://app.example.com:8443")
    if not _ORIGIN.fullmatch(text):
        raise wanted
    try:
        url = urlsplit(text)
        host, port = url.hostname or "", url.port
        host = f"[{ipaddress.IPv6Address(host)}]" if ":" in host else host
    except ValueError:
        raise wanted from None
    usual = port in (None, _USUAL_PORTS.get(url.scheme))
    return f"{url.scheme}://{host}" if usual else f"{url.scheme}://{host}:{port}"


@dataclass(frozen=True)
class ApiOptions:
    """The public port's API keys, TLS files and limits."""

    api_keys: tuple[Text, ...] = field(default=(), repr=False)  # none: anyone who can connect
    tls_cert: Path | None = None
    tls_key: Path | None = None  # None if the certificate's file holds the key too
    allowed_hosts: tuple[Text, ...] = ()  # names besides localhost for a keyless loopback port
    max_body_bytes: PositiveInt = 8 << 20
    buffered_bytes: PositiveInt = 256 << 20  # of all the bodies that are arriving
    max_choices: PositiveInt = 128  # prompts times `n`, in one request
    body_timeout_s: PositiveFloat = 60.0
    drain_s: UpToAnHour = 5.0  # how long running requests may go on once the server is closing
    keys_file: Path | None = None  # named keys with their limits; it is read again when it changes
    reply_bytes: PositiveInt = 512 << 20  # of memory, for one request's output
    cors_origins: tuple[Annotated[str, Check(canonical_origin)], ...] = ()  # whose pages may call

    def __post_init__(self) -> None:
        if isinstance(self.api_keys, str):
            raise SdcpError("api_keys must be a list of keys, not one string")
        for key in self.api_keys:
            if not key or not all("!" <= letter <= "~" for letter in key):
                raise SdcpError("an API key must be one or more ASCII characters, without spaces")
        if self.tls_key is not None and self.tls_cert is None:
            raise SdcpError("a TLS key was given without a certificate")
