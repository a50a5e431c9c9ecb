"""The interfaces behind a tier: a `Source` to read from, and perhaps a `BlobStore` to write to."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from sdcp.cache.refs import Ref
from sdcp.cache.tiers.envelope import VERSION, Chunk, Metadata

CHUNK_BYTES = 1 << 20  # still in the processor's cache when it has been read, summed and written
ROOT = f"v{VERSION}"
KEY_PATTERN = rf"{ROOT}/[0-9a-f]{{32}}/[0-9a-f]{{32}}"


def key(ref: Ref) -> str:
    """An object's key in a store, or a scope's folder. It is hashed, so it reveals no scope."""
    parts = (hashlib.sha256(part.encode()).hexdigest()[:32] for part in ref[1:] if part)
    return "/".join((ROOT, *parts))


class Item(NamedTuple):
    """One entry in the listing of a blob store."""

    key: str
    size: int
    expires_unix_s: float


class BlobStore(Protocol):
    """Stores bytes by key. Calls block, come from several threads, and may raise anything."""

    def has(self, keys: Sequence[str]) -> list[bool]: ...

    def read(self, key: str) -> Iterator[Chunk]:
        """Yields the value, or nothing if the key is absent. Each chunk may overwrite the last."""

    def write(self, key: str, header: bytes, content: Chunk, expires_unix_s: float) -> None:
        """Stores header and content as one value. Readers see all of it or none."""

    def remove(self, keys: Sequence[str]) -> None: ...

    def items(self, folder: str) -> Iterable[Item]: ...

    def close(self) -> None: ...


class Source(Protocol):
    """Where a tier's objects come from. The tier puts the limits on these calls."""

    async def has(self, refs: Sequence[Ref]) -> list[bool]: ...

    async def load(self, ref: Ref, path: str, max_bytes: int) -> Metadata | None:
        """Writes the object to `path`, as `envelope.unpack` does. Full means shared memory."""


class TierStats(NamedTuple):
    """One tier's counts, which `daemon.metrics` describes and exports."""

    up: bool = True
    hits: int = 0
    misses: int = 0
    damaged: int = 0
    errors: int = 0
    dropped_writes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    queued_bytes: int = 0
    bytes: int = 0  # held; on a network tier, as of the last sweep plus this daemon's writes
    mbps: int = 0  # of loads; 0 before the first
