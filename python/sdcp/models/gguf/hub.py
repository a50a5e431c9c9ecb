"""Fetches a GGUF model from the Hugging Face hub: its header first, and its weights if asked.

The header is all that a router needs, and shows a model that would be refused before its weights
are downloaded. It is kept among the hub client's assets as a GGUF file that ends there. Its
name has the commit and the file that the tag stood for, so that later starts need no network.
"""

import os
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from sdcp.errors import ModelError
from sdcp.models.files import write_whole
from sdcp.models.gguf.header import Refused, parse
from sdcp.models.gguf.reader import GgufReader, check_header
from sdcp.models.gguf_names import choose, parts_of
from sdcp.models.revisions import repo_folder

_HEADERS = "gguf-headers-v1"


def cached(repo: str, tag: str, weights: bool, wanted: str | None) -> Path | None:
    """What `download` returned before for this commit, or without one, if that is still whole."""
    folders = dict.fromkeys((_headers(repo, tag, wanted), _headers(repo, tag, None)))
    for header in (each for folder in folders for each in folder.glob(f"{wanted or '*'}-*.gguf")):
        commit, _, file = header.name.partition("-")
        found = hub.try_to_load_from_cache(repo, unquote(file), revision=commit)
        if path := _whole(found if weights else header, weights):
            return path
    return None


def any_cached(repo: str, tag: str, weights: bool, commit: str | None) -> Path | None:
    """The choice among the files in the hub's cache, whoever put them there; the latest first.

    The hub itself may have a better one, so this is for when it cannot be asked.
    """
    found = repo_folder(repo).glob(f"snapshots/{commit or '*'}")
    snapshots = sorted(found, key=os.path.getmtime, reverse=True)
    for snapshot in snapshots:  # not by `refs/main`, which a download of one commit does not write
        files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
        with suppress(ModelError):
            if path := _whole(snapshot / choose(files, tag), weights):
                return path
    return None


def download(
    repo: str, tag: str, commit: str, offered: Set[str], weights: bool, is_default: bool
) -> Path:
    """Fetches the tag's choice of the files `offered`, and returns its first part or its header.

    Only with `is_default` does the commit become what the name means without a revision.
    """
    file = choose(offered, tag)
    if missing := set(parts_of(file)) - offered:
        raise ModelError(f"it is incomplete: {min(missing)} is missing")
    data = _fetch_header(repo, commit, file)
    folder = _headers(repo, tag, None if is_default else commit)
    header = folder / f"{commit}-{quote(file, safe='')}"
    try:
        _keep(header, data)
    except OSError as error:
        raise ModelError(f"cannot write to {header.parent}: {error.strerror}") from None
    paths = [header]
    if weights:
        paths = [Path(hub.hf_hub_download(repo, part, revision=commit)) for part in parts_of(file)]
    GgufReader(paths[0]).check(weights)
    return paths[0]


def _headers(repo: str, tag: str, commit: str | None) -> Path:
    name = quote(f"{repo}:{tag.upper()}", safe="") + (f"@{commit}" if commit else "")
    return Path(constants.HF_ASSETS_CACHE, "sdcp", _HEADERS, name)


def _whole(found: object, weights: bool) -> Path | None:
    if isinstance(found, str | Path):
        with suppress(ModelError):
            GgufReader(Path(found)).check(weights)
            return Path(found)
    return None


def _fetch_header(repo: str, commit: str, file: str) -> bytes:
    """Reads a file on the hub as far as its header goes, and checks that."""
    data = bytearray()
    with hub.get_session().stream(
        "GET",
        hub.hf_hub_url(repo, file, revision=commit),
        headers=build_hf_headers(),
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    ) as response:
        hub.hf_raise_for_status(response)
        chunks = response.iter_bytes()

        def read(_: int) -> bytes:
            data.extend(chunk := next(chunks, b""))
            return chunk

        try:
            header = parse(read)
            check_header(header)
        except Refused as refusal:
            raise ModelError(f"{file} {refusal}") from None
    return bytes(data[: header.size])


def _keep(header: Path, data: bytes) -> None:
    """Stores a header in place of those of earlier commits."""
    write_whole(header, data)
    for other in set(header.parent.glob("*.gguf")) - {header}:
        other.unlink(missing_ok=True)
