"""The API that a command calls: where it is, and the key and the trust that it needs."""

import json
import ssl
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from sdcp.cli import output
from sdcp.cluster.state import State
from sdcp.config.settings import Settings
from sdcp.errors import SdcpError, one_line

if TYPE_CHECKING:
    import httpx

TIMEOUT_S = 10  # to connect, and for an answer that takes no generating
_POLL_S = 0.5


@dataclass(frozen=True)
class Endpoint:
    """A base URL without /v1. Calls follow no redirect or proxy, so the key goes nowhere else."""

    url: str
    key: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None

    @classmethod
    def find(cls, settings: Settings, url: str | None) -> Self:
        """The API at `url`, or else that of the state folder, or else the configured one."""
        url = url or _configured_url(settings)
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            sound = False
        if not sound:
            raise SdcpError(f"{url} is not an http or https URL")
        if "@" in parts.netloc:
            raise SdcpError("the URL has a user name or a password; give a key with --api-key")
        base = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
        tls = _trust(settings.api.tls_cert) if parts.scheme == "https" else None
        return cls(base, next(iter(settings.api.api_keys), None), tls)

    @property
    def headers(self) -> dict[str, str]:
        return {} if self.key is None else {"authorization": f"Bearer {self.key}"}

    def client_options(self) -> dict[str, Any]:
        """The arguments of an httpx client that posts JSON, and waits for any generation."""
        return {
            "base_url": self.url,
            "headers": self.headers | {"content-type": "application/json"},
            "verify": self.tls or False,  # plain HTTP need not load the system's authorities
            "trust_env": False,
            "timeout": (TIMEOUT_S, None, None, None),
        }

    def models(self, patience_s: float) -> list[str]:
        """The names that the server serves. It waits for one that is loading its models."""
        import httpx  # slow to import, and `sdcp status` does not need it

        deadline, waiting = time.monotonic() + patience_s, False
        try:
            with httpx.Client(**self.client_options()) as http:
                while (response := http.get("/v1/models", timeout=TIMEOUT_S)).status_code == 503:
                    if time.monotonic() > deadline:
                        break
                    if not waiting:
                        output.note(f"waiting for {self.url}: {refusal(response)[1]}")
                    waiting = True
                    time.sleep(_POLL_S)
        except (httpx.RequestError, httpx.InvalidURL, UnicodeError) as error:
            raise SdcpError(
                f"cannot reach a server at {self.url}: {one_line(error)}; start one with "
                "`sdcp serve MODEL`, name another with --url, or give a MODEL to run it here"
            ) from None
        if response.status_code != 200:
            raise self.refused(response)
        try:
            return [str(model["id"]) for model in response.json()["data"]]
        except (ValueError, LookupError, TypeError):
            raise SdcpError(f"{self.url} is not an sdcp server: it lists no models") from None

    def refused(self, response: "httpx.Response") -> SdcpError:
        """The error for a refusal that ends a command."""
        cause = "give a valid --api-key" if response.status_code == 401 else refusal(response)[1]
        return SdcpError(f"{self.url} answered {response.status_code}: {cause}")


def refusal(response: "httpx.Response") -> tuple[str, str]:
    """The code and the printable message of an error, in OpenAI's shape or Anthropic's."""
    try:
        error = response.json()["error"]
        code, message = error.get("code") or error["type"], error["message"]
    except (ValueError, LookupError, TypeError, AttributeError):
        code, message = "http_error", f"status {response.status_code}"
    return str(code), output.printable(str(message))


def _configured_url(settings: Settings) -> str:
    if settings.state_dir is not None and (roster := State(settings.state_dir).roster).exists():
        try:
            return str(json.loads(roster.read_bytes())["api"])
        except (OSError, ValueError, KeyError, TypeError):
            raise SdcpError(f"{roster} does not name the API; give --url") from None
    return settings.api.url(settings.api.host, settings.api.port)


def _trust(certificate: Path | None) -> ssl.SSLContext:
    """Trusts the system's authorities, and the API's own certificate if that is configured."""
    trust = ssl.create_default_context()
    if certificate is not None:
        try:
            trust.load_verify_locations(certificate)
        except OSError as error:
            raise SdcpError(f"cannot read the certificate {certificate}: {error}") from None
        trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return trust
