"""The S3 tier's store."""

import configparser
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from sdcp.cache.options import CacheOptions, read_file
from sdcp.cache.tiers.base import CHUNK_BYTES, KEY_PATTERN, Item
from sdcp.cache.tiers.envelope import Chunk
from sdcp.cache.tiers.tier import TRANSFER_TIMEOUTS
from sdcp.errors import SdcpError
from sdcp.transport.tls.renewal import Renewed

_REQUESTS = 16
_MAX_HEADS = 4 * _REQUESTS
_PAGE = 1000


class S3BlobStore:
    """A `BlobStore` in S3-compatible storage. An object expires `retention_s` after its upload."""

    def __init__(self, url: str, options: CacheOptions) -> None:
        self._stores = Renewed([options.s3_credentials_file], lambda _: _open(url, options))
        self._stores.current()
        self._conditional = True
        self._retention_s = options.retention_s
        self._threads = ThreadPoolExecutor(_REQUESTS, "sdcp-s3")
        self._renewing = threading.Lock()

    @property
    def _store(self) -> S3Store:
        with self._renewing:
            return self._stores.current()

    def has(self, keys: Sequence[str]) -> list[bool]:
        folders = {key.rpartition("/")[0] for key in keys}
        if len(keys) <= _MAX_HEADS * len(folders):
            return list(self._threads.map(self._has, keys))
        # One request lists a thousand keys.
        now = time.time()
        held = {i.key for folder in folders for i in self.items(folder) if i.expires_unix_s > now}
        return [key in held for key in keys]

    def _has(self, key: str) -> bool:
        try:
            uploaded = self._store.head(key)["last_modified"]
        except FileNotFoundError:
            return False
        return uploaded.timestamp() + self._retention_s > time.time()

    def read(self, key: str) -> Iterator[Chunk]:
        try:
            result = self._store.get(key)
        except FileNotFoundError:
            return
        for chunk in result.stream(CHUNK_BYTES):
            yield memoryview(chunk)

    def write(self, key: str, header: bytes, content: Chunk, expires_unix_s: float) -> None:
        # One request, since the parts of an abandoned upload would outlast the retention.
        put = partial(self._store.put, key, b"".join((header, content)), use_multipart=False)
        if self._conditional:
            try:
                put(mode="create")
                return
            except AlreadyExistsError:
                if self._has(key):  # Otherwise it has expired, and no sweep has come yet.
                    return
            except BaseError as error:
                if "501 Not Implemented" not in str(error):
                    raise
                self._conditional = False
        put()

    def remove(self, keys: Sequence[str]) -> None:
        if keys:
            self._store.delete(list(keys))

    def items(self, folder: str) -> Iterator[Item]:
        for page in self._store.list(folder, chunk_size=_PAGE):
            for meta in page:
                # The bucket may hold other things, which a sweep must leave alone.
                if re.fullmatch(KEY_PATTERN, meta["path"]):
                    expires_unix_s = meta["last_modified"].timestamp() + self._retention_s
                    yield Item(meta["path"], meta["size"], expires_unix_s)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _open(url: str, options: CacheOptions) -> S3Store:
    config: Any = {"endpoint": options.s3_endpoint, "region": options.s3_region}
    if options.s3_credentials_file:
        config |= _credentials(options.s3_credentials_file)
    timeout = timedelta(seconds=options.tier_timeout_s)
    try:
        return S3Store.from_url(
            url,
            config={name: value for name, value in config.items() if value},  # type: ignore[arg-type]
            client_options={
                "allow_http": (options.s3_endpoint or "").startswith("http:"),
                "connect_timeout": timeout,
                "timeout": TRANSFER_TIMEOUTS * timeout,
            },
            retry_config={"max_retries": 1, "retry_timeout": timeout},
        )
    except (BaseError, ValueError) as error:
        raise SdcpError(f"the cache's s3_url is not usable: {error}") from None


def _credentials(path: Path) -> dict[str, str | None]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(read_file("s3_credentials_file", path).decode())
        profile = parser["default"]
        return {
            "access_key_id": profile["aws_access_key_id"],
            "secret_access_key": profile["aws_secret_access_key"],
            "session_token": profile.get("aws_session_token"),
        }
    except (configparser.Error, KeyError, ValueError):  # Their messages quote the file.
        raise SdcpError(
            f"{path} needs aws_access_key_id and aws_secret_access_key under [default]"
        ) from None
