"""`sdcp status`: asks a router's API which instances it knows."""

import json
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from sdcp.cli import output
from sdcp.cli.endpoint import TIMEOUT_S, Endpoint
from sdcp.config.settings import Settings
from sdcp.errors import SdcpError

_MAX_BYTES = 16 << 20
_VERSION = 1


def show(settings: Settings, url: str | None, as_json: bool) -> None:
    endpoint = Endpoint.find(settings, url)
    url, body = endpoint.url, _fetch(endpoint)
    try:
        status = json.loads(body)
        if status["version"] != _VERSION:
            raise SdcpError(f"{url} speaks version {status['version']!r}, not {_VERSION}")
        text = json.dumps(status) + "\n" if as_json else _render(status)
    except (ValueError, KeyError, TypeError):
        raise SdcpError(f"{url} is not an sdcp router: its status is not understood") from None
    output.write(text)


def _fetch(endpoint: Endpoint) -> bytes:
    url, parts = endpoint.url, urlsplit(endpoint.url)
    try:
        connection = HTTPConnection(parts.netloc, timeout=TIMEOUT_S)
        if endpoint.tls is not None:
            connection = HTTPSConnection(parts.netloc, timeout=TIMEOUT_S, context=endpoint.tls)
        connection.request("GET", f"{parts.path}/sdcp/status", headers=endpoint.headers)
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
