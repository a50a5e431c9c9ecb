"""What an operator can set on the public port."""

from dataclasses import dataclass, field
from pathlib import Path

from sdcp.errors import SdcpError
from sdcp.limits import PositiveFloat, PositiveInt, Text, UpToAnHour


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

    def __post_init__(self) -> None:
        if isinstance(self.api_keys, str):
            raise SdcpError("api_keys must be a list of keys, not one string")
        for key in self.api_keys:
            if not key or not all("!" <= letter <= "~" for letter in key):
                raise SdcpError("an API key must be one or more ASCII characters, without spaces")
        if self.tls_key is not None and self.tls_cert is None:
            raise SdcpError("a TLS key was given without a certificate")
