"""The *subject*: the instance under test, and how to find those of a running `sdcp serve`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sdcp.errors import SdcpError
from sdcp.transport.uris import normalise


@dataclass(frozen=True)
class Subject:
    """A verifier or drafter to check, and what the checker has to be told about it."""

    role: Literal["verifier", "drafter"]
    uri: str
    pki: Path  # holds ca.crt and ca.key
    caches: tuple[str, ...]  # the first is written to; references may name any of them
    target: bytes  # the digests of section 4.1, for a drafter too
    tokenizer: bytes
    vocab: int | None = None  # None: found out from the subject, where it shows
    prompt: tuple[int, ...] = (84, 104, 101, 32, 99, 97, 116, 115)
    host: str = "127.0.0.1"  # where the subject can reach the checker
    router: str | None = None  # the router that the subject is configured with; served if given
    timeout_s: float = 20.0  # for anything that must happen
    quiet_s: float = 0.5  # how long to watch for something that must not


def base_uri(text: str, what: str) -> str:
    try:
        return normalise(text)
    except ValueError as error:
        raise SdcpError(f"{what}: {error}") from None


def digest(text: str, what: str) -> bytes:
    try:
        value = bytes.fromhex(text)
    except ValueError:
        value = b""
    if len(value) != 32:
        raise SdcpError(f"{what} must be 64 hexadecimal digits, not {text!r}")
    return value


def from_state_dir(folder: Path) -> list[Subject]:
    """Every verifier and drafter of a running `sdcp serve`."""
    path = folder / "cluster.json"
    try:
        instances = json.loads(path.read_bytes())["instances"]
        caches = tuple(base_uri(i["uri"], str(path)) for i in instances if i["role"] == "cache")
        verifiers = [i for i in instances if i["role"] == "verifier"]
        if not caches or not verifiers:
            raise SdcpError(f"{path} lists no {'verifier' if caches else 'cache'}")
        subjects = []
        for instance in verifiers + [i for i in instances if i["role"] == "drafter"]:
            verifier = instance if instance["role"] == "verifier" else verifiers[0]
            target = digest(verifier["model"], f"`model` in {path}")
            tokenizer = digest(verifier["tokenizer"], f"`tokenizer` in {path}")
            uri = base_uri(instance["uri"], str(path))
            subjects.append(
                Subject(instance["role"], uri, folder / "pki", caches, target, tokenizer)
            )
    except OSError as error:
        raise SdcpError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError) as error:
        raise SdcpError(f"{path} is not a list of instances ({error!r})") from None
    return subjects
