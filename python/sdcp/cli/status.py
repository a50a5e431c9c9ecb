"""`sdcp status`: asks a router's API which instances it knows."""

import json
import ssl
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from sdcp.cli import output
from sdcp.cluster.state import State
from sdcp.config.settings import Settings
from sdcp.errors import SdcpError

_TIMEOUT_S = 10
_MAX_BYTES = 16 << 20
_VERSION = 1


def show(settings: Settings, url: str | None, as_json: bool) -> None:
    url = url or _configured_url(settings)
    body = _fetch(url, settings)
    try:
        status = json.loads(body)
        if status["version"] != _VERSION:
            raise SdcpError(f"{url} speaks version {status['version']!r}, not {_VERSION}")
        text = json.dumps(status) + "\n" if as_json else _render(status)
    except (ValueError, KeyError, TypeError):
        raise SdcpError(f"{url} is not an sdcp router: its status is not understood") from None
    output.write(text)


def _configured_url(settings: Settings) -> str:
    if settings.state_dir is not None and (roster := State(settings.state_dir).roster).exists():
        try:
            return str(json.loads(roster.read_bytes())["api"])
        except (OSError, ValueError, KeyError, TypeError):
            raise SdcpError(f"{roster} does not name the API; give --url") from None
    return settings.api.url(settings.api.host, settings.api.port)


def _fetch(url: str, settings: Settings) -> bytes:
    """Gets the status, through no redirect or proxy, so that the API key goes nowhere else."""
    api = settings.api
    headers = {"Authorization": f"Bearer {api.api_keys[0]}"} if api.api_keys else {}
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise SdcpError(f"{url} is not an http or https URL")
        connection = HTTPConnection(parts.netloc, timeout=_TIMEOUT_S)
        if parts.scheme == "https":
            trust = ssl.create_default_context()
            if api.tls_cert is not None:
                trust.load_verify_locations(api.tls_cert)
                trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            connection = HTTPSConnection(parts.netloc, timeout=_TIMEOUT_S, context=trust)
        base = parts.path.rstrip("/").removesuffix("/v1")
        connection.request("GET", f"{base}/sdcp/status", headers=headers)
        response = connection.getresponse()
        body = response.read(_MAX_BYTES)
    except (OSError, HTTPException, ValueError) as error:
        raise SdcpError(f"cannot reach a router at {url}: {error}") from None
    if response.status != 200:
        causes = {
            401: "; give a valid --api-key",
            403: "; give a key with monitor = true",
            503: "; it is still loading its models",
        }
        raise SdcpError(f"{url} answered {response.status}{causes.get(response.status, '')}")
    return body


def _render(status: dict[str, Any]) -> str:
    rows = [["ROLE", "URI", "STATE", "LOAD", "QUEUE", "SESSIONS", "ACCEPTED", "MODEL", "ENGINE"]]
    models = ", ".join(m["name"] + ("" if m["ready"] else " (not ready)") for m in status["models"])
    sessions = str(status["sessions"])
    rows.append(["router", status["router"], "up", "-", "-", sessions, "-", models, "-"])
    for each in status["instances"]:
        model = each["name"] or (each["model"] or "-")[:16]
        targets = each.get("targets")  # an older router does not say
        if targets == [] or (targets and len(status["models"]) > 1 and targets != [model]):
            model += f" (for {', '.join(targets) or 'no target'})"
        acceptance = each["acceptance"]
        if head := each.get("head"):
            model, acceptance = f"{model} with the head {head['name']}", head["acceptance"]
        engine = [each.get(key) for key in ("engine", "device", "precision")]
        state = "lost" if not each["alive"] else "faulty" if each.get("trouble") else "up"
        untrusted = each["role"] == "drafter" and not each["trusted"]
        rows.append(
            [
                each["role"],
                each["uri"],
                f"{state}, untrusted" if untrusted else state,
                f"{each['load']}%",
                str(each["queue"]),
                str(each["sessions"]),
                "-" if acceptance is None else f"{acceptance:.0%}",
                model,
                ", ".join(filter(None, engine)) or "-",
            ]
        )
    troubled = [status, *(each for each in status["instances"] if each["alive"])]
    notes = [
        [f"{t.get('uri', status['router'])}: {t['trouble']}"] for t in troubled if t.get("trouble")
    ]
    return output.table(rows) + "".join(output.table([note]) for note in notes)
