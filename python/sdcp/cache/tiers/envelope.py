"""The form of an object on disk and on the network: a header of 48 bytes, then its content.

    bytes  format 1, big-endian
    4, 2   `SDCO`, the version
    2      the writer: 0 router, 1 verifier, 2 drafter, 3 cache
    8, 8   the expiry in Unix milliseconds, the content's size
    16     XXH3-128 of the content
    8      XXH3-64 of the 40 bytes above and then `scopes/{scope}/{name}`

A daemon gets this form from another by naming `MEDIA_TYPE` in `Accept`.
The header's checksum covers the object's reference, so an object that was moved is damaged too.
The checksums find accidents. They are no defence against whoever can write to a tier.
"""

import struct
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash

from sdcp.cache import files
from sdcp.cache.base import Denied
from sdcp.cache.daemon import permissions
from sdcp.cache.refs import Ref
from sdcp.transport.base import Role

VERSION = 1
MEDIA_TYPE = f"application/vnd.sdcp.object.v{VERSION}"

_MAGIC = b"SDCO"
_WRITERS: tuple[Role, ...] = ("router", "verifier", "drafter", "cache")
_FIELDS = struct.Struct(">4sHHQQ16s")
HEADER_BYTES = _FIELDS.size + 8

Chunk = bytes | memoryview


class Damaged(Exception):
    """A tier's copy of an object is corrupt, expired or forbidden, and should be removed."""


class Metadata(NamedTuple):
    """What an object's header says of it."""

    writer: Role
    expires_unix_s: float
    size: int


def header(ref: Ref, meta: Metadata, content: Chunk) -> bytes:
    writer, expires_ms = _WRITERS.index(meta.writer), int(meta.expires_unix_s * 1000)
    digest = xxhash.xxh3_128_digest(content)
    fields = _FIELDS.pack(_MAGIC, VERSION, writer, expires_ms, len(content), digest)
    return fields + _header_digest(ref, fields)


def unpack(ref: Ref, chunks: Iterable[Chunk], path: str, max_bytes: int) -> Metadata | None:
    """Writes the content to a new file, which exists afterwards only if this returns metadata.

    Gives None if there are no chunks, or the content is over `max_bytes`.
    """
    rest = iter(chunks)
    start = memoryview(next(rest, b""))
    if not start:
        return None
    while len(start) < HEADER_BYTES and (more := next(rest, None)) is not None:
        start = memoryview(bytes(start) + more)
    meta, digest = _parse(ref, bytes(start[:HEADER_BYTES]))
    if meta.size > max_bytes:
        return None

    def checked() -> Iterator[Chunk]:
        hasher, size = xxhash.xxh3_128(), 0
        chunk: Chunk | None = start[HEADER_BYTES:]
        while chunk is not None and (size := size + len(chunk)) <= meta.size:
            hasher.update(chunk)
            yield chunk
            chunk = next(rest, None)
        if size != meta.size or hasher.digest() != digest:
            raise Damaged("its content does not match its checksum")

    files.write_chunks(path, checked())
    return meta


def _parse(ref: Ref, data: bytes) -> tuple[Metadata, bytes]:
    fields = data[: _FIELDS.size]
    if data[_FIELDS.size :] != _header_digest(ref, fields):
        raise Damaged("its header does not match its checksum")
    magic, version, writer, expires_ms, size, digest = _FIELDS.unpack(fields)
    if (magic, version) != (_MAGIC, VERSION) or writer >= len(_WRITERS):
        raise Damaged(f"it is not in object format {VERSION}")
    meta = Metadata(_WRITERS[writer], expires_ms / 1000, size)
    try:
        permissions.check_role(meta.writer, ref.name, None)
    except Denied as error:
        raise Damaged(str(error)) from None
    if meta.expires_unix_s <= time.time():
        raise Damaged("its retention has ended")
    return meta, digest


def _header_digest(ref: Ref, fields: bytes) -> bytes:
    return xxhash.xxh3_64_digest(fields + f"{ref.space}/{ref.name}".encode())
