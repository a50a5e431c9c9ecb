"""The Redis tier's store."""

import time
from collections.abc import Iterator, Sequence
from typing import cast

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from sdcp.cache.options import CacheOptions, read_file
from sdcp.cache.tiers.base import CHUNK_BYTES, Item
from sdcp.cache.tiers.envelope import Chunk
from sdcp.cache.tiers.tier import TRANSFER_TIMEOUTS
from sdcp.errors import SdcpError

_PREFIX = "sdcp/"
_PAGE = 1000


class RedisBlobStore:
    """A `BlobStore` in Valkey or Redis: one string for each key, which the server expires."""

    def __init__(self, url: str, options: CacheOptions) -> None:
        file = options.redis_password_file
        try:
            self._client = redis.Redis.from_url(
                url,
                password=read_file("redis_password_file", file).strip() if file else None,
                # It bounds the sending of a whole value. The tier times lookups itself.
                socket_timeout=TRANSFER_TIMEOUTS * options.tier_timeout_s,
                socket_connect_timeout=options.tier_timeout_s,
                socket_read_size=CHUNK_BYTES,
                # Once, for a pooled connection that the server has closed.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
                protocol=2,
            )
        except ValueError as error:
            raise SdcpError(f"the cache's redis_url is not usable: {error}") from None

    def has(self, keys: Sequence[str]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.exists(_PREFIX + key)
        return [bool(count) for count in pipeline.execute()]

    def read(self, key: str) -> Iterator[Chunk]:
        # In pieces, so that neither the server's one thread nor our GIL is held for a whole object.
        size = self._client.strlen(_PREFIX + key)
        for start in range(0, size, CHUNK_BYTES):
            yield cast(bytes, self._client.getrange(_PREFIX + key, start, start + CHUNK_BYTES - 1))

    def write(self, key: str, header: bytes, content: Chunk, expires_unix_s: float) -> None:
        keep_ms = max(1, int((expires_unix_s - time.time()) * 1000))
        self._client.set(_PREFIX + key, b"".join((header, content)), px=keep_ms, nx=True)

    def remove(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _PAGE):
            self._client.unlink(*(_PREFIX + key for key in keys[start : start + _PAGE]))

    def items(self, folder: str) -> Iterator[Item]:
        names = list({*self._client.scan_iter(f"{_PREFIX}{folder}/*", _PAGE)})
        for start in range(0, len(names), _PAGE):
            page, pipeline = names[start : start + _PAGE], self._client.pipeline(transaction=False)
            for name in page:
                pipeline.strlen(name)
                pipeline.pttl(name)
            now, answers = time.time(), pipeline.execute()
            for name, size, keep_ms in zip(page, answers[::2], answers[1::2], strict=True):
                yield Item(name.decode().removeprefix(_PREFIX), size, now + keep_ms / 1000)

    def close(self) -> None:
        self._client.close()
