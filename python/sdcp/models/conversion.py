"""Gets a folder's tokenizer from transformers, in a child process, and caches it by content."""

import gzip
import hashlib
import json
import logging
import os
import pickle
import subprocess
import sys
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from sdcp.errors import one_line
from sdcp.models import conversion_child, literal_tokenizer
from sdcp.models.backend import is_byte_level, pieces_of
from sdcp.models.files import cache_folder, write_whole

log = logging.getLogger(__name__)

_VERSION = 1
_TIMEOUT_S = 300
_REMEMBERED = 8

_converting = threading.Lock()
_remembered: dict[str, bytes] = {}  # entries by key, for where the cache cannot be written


class Conversion(NamedTuple):
    """A tokenizer in the one form that every layout of files is brought to."""

    backend: str  # in the format of tokenizer.json
    named: dict[str, str]  # `eos_token` and the like
    splits_special: bool  # special tokens in a prompt are text
    literal_pieces: dict[int, str | None]  # where the files, taken literally, have other tokens
    warning: str = ""


def convert(files: Mapping[str, bytes], folder: Path) -> Conversion:
    """The tokenizer that these files of `folder` make. Raises any exception if they make none."""
    key = _key(files)
    path = cache_folder() / "tokenizers" / f"{key}.json.gz"
    with _converting:
        entry = _remembered.pop(key, b"")
        if is_new := not entry:
            with suppress(OSError):
                entry = path.read_bytes()
        if (conversion := decode_entry(entry, key)) is None:
            conversion, is_lasting = _convert(files)
            entry = encode_entry(conversion, key)
            if is_lasting:
                with suppress(OSError):  # without a cache the next start is only slower
                    write_whole(path, entry)
        _remembered[key] = entry
        if len(_remembered) > _REMEMBERED:
            del _remembered[next(iter(_remembered))]
    if is_new and conversion.warning:
        log.warning("the tokenizer in %s: %s", folder, conversion.warning)
    return conversion


def encode_entry(conversion: Conversion, key: str) -> bytes:
    entry = {"version": _VERSION, "key": key, **conversion._asdict()}
    return gzip.compress(json.dumps(entry, ensure_ascii=False).encode(), compresslevel=1, mtime=0)


def decode_entry(stored: bytes, key: str) -> Conversion | None:
    """The content of a cache entry, if that is intact, of this version and for this key."""
    try:
        entry = json.loads(gzip.decompress(stored))
        if (entry.pop("version"), entry.pop("key")) != (_VERSION, key):
            return None
        pieces = {int(token): piece for token, piece in entry.pop("literal_pieces").items()}
        return Conversion(literal_pieces=pieces, **entry)
    except (OSError, EOFError, zlib.error, ValueError, TypeError, KeyError, AttributeError):
        return None


def _convert(files: Mapping[str, bytes]) -> tuple[Conversion, bool]:
    """Also says whether to store the result. A refusal may be for a package that is missing."""
    answer, literal = _ask_transformers(files), None
    with suppress(Exception):  # it knows fewer layouts, and `tokenizers` raises bare exceptions
        literal, named = literal_tokenizer.read(files)
    if refusal := " ".join(answer.get("refusal", "").split()):
        if literal is None:
            raise ValueError(f"transformers cannot load it: {refusal}")
        warning = f"its files are taken literally, since transformers cannot load it: {refusal}"
        return Conversion(literal.to_str(), named, False, {}, warning), False
    conversion = Conversion(literal_pieces={}, **answer)
    if literal is not None:
        backend = tokenizers.Tokenizer.from_str(conversion.backend)
        if is_byte_level(literal) != is_byte_level(backend):
            warning = "its files are taken literally, since transformers would lose text with a"
            warning += " class for another kind of vocabulary; check its tokenizer_class"
            return Conversion(literal.to_str(), named, False, {}, warning), True
        ours, theirs = pieces_of(literal), pieces_of(backend)
        others = {token: ours.get(token) for token, _ in ours.items() ^ theirs.items()}
        conversion = conversion._replace(literal_pieces=others)
    return conversion, True


def _ask_transformers(files: Mapping[str, bytes]) -> dict[str, Any]:
    try:
        done = subprocess.run(
            [sys.executable, "-P", conversion_child.__file__],
            input=pickle.dumps(dict(files)),
            capture_output=True,
            timeout=_TIMEOUT_S,
            env={name: text for name, text in os.environ.items() if name != "SDCP_API_KEYS"},
            process_group=0,  # Ctrl-C is for the parent
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"transformers took over {_TIMEOUT_S} s to load it") from None
    except OSError as error:
        raise ValueError(f"cannot start a process to load it: {one_line(error)}") from None
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"the process that loads it ended with status {done.returncode}: {last}")
    answer: dict[str, Any] = json.loads(done.stdout)
    return answer


def _key(files: Mapping[str, bytes]) -> str:
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    inputs = [_VERSION, _transformers_version(), tokenizers.__version__, hashes]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


@cache
def _transformers_version() -> str | None:
    from importlib import metadata  # here, since it is slow to import

    with suppress(metadata.PackageNotFoundError):
        return metadata.version("transformers")
    return None
