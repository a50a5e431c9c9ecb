"""Hashes weight files (section 4.1), and caches each file's hash on disk between starts."""

import hashlib
import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from sdcp.errors import ModelError
from sdcp.models.files import cache_folder, write_whole

_VERSION = 1


def weights_digest(paths: list[Path]) -> bytes:
    """SHA-256 of the one file, or of the CBOR list of each shard's [name, SHA-256]."""
    with ThreadPoolExecutor(max_workers=4) as threads:
        digests = list(threads.map(_file_digest, paths))
    if len(paths) == 1:
        return digests[0]
    return cbor_digest([[path.name, digest] for path, digest in zip(paths, digests, strict=True)])


def cbor_digest(value: object) -> bytes:
    """SHA-256 of a value in canonical CBOR."""
    import cbor2  # here, so that the engine runs where only transformers' packages are installed

    return hashlib.sha256(cbor2.dumps(value, canonical=True)).digest()


def encode_entry(stamp: list[str | int], digest: bytes) -> bytes:
    entry = {"version": _VERSION, "file": stamp, "sha256": digest.hex()}
    return json.dumps(entry | {"crc32": zlib.crc32(digest)}).encode() + b"\n"


def decode_entry(stored: bytes, stamp: list[str | int]) -> bytes | None:
    """The digest in a cache entry, if that is intact, of this version and about this very file."""
    try:
        digest = bytes.fromhex(json.loads(stored)["sha256"])
    except (ValueError, TypeError, KeyError):
        return None
    return digest if stored == encode_entry(stamp, digest) else None


def _file_digest(path: Path) -> bytes:
    try:
        real = path.resolve()
        stamp = _stamp(real)
        entry = _entry_path(real)
        with suppress(OSError):
            if digest := decode_entry(entry.read_bytes(), stamp):
                return digest
        with real.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        if _stamp(real) != stamp:
            raise ModelError(f"{path} changed while it was being read")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    with suppress(OSError):  # without a cache the next start is only slower
        write_whole(entry, encode_entry(stamp, digest))
    return digest


def _stamp(path: Path) -> list[str | int]:
    status = path.stat()
    return [str(path), status.st_size, status.st_mtime_ns, status.st_ino]


def _entry_path(real: Path) -> Path:
    return cache_folder() / "digests" / f"{hashlib.sha256(os.fsencode(real)).hexdigest()}.json"
