"""The cache daemon's options. `Settings` checks their ranges, and this file how they combine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from sdcp.cache import folders
from sdcp.cache.daemon.lru_budget import PAGE_BYTES
from sdcp.errors import SdcpError
from sdcp.limits import NonNegativeInt, PositiveFloat, PositiveInt, Text, between
from sdcp.transport.patterns import UriPattern, UriSet
from sdcp.transport.uris import normalise

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


@dataclass(frozen=True)
class CacheOptions:
    """The `cache` section of the configuration. A secret is given in a file, never as a value."""

    uri: str
    folder: Path  # holds the commit logs
    socket_dir: Path
    shm_dir: Path = field(default_factory=folders.default_shm_dir)
    memory_bytes: PositiveInt = 1 << 30
    peers: tuple[UriPattern, ...] = ()  # the caches that references may name: base URIs or patterns
    trusted_caches: tuple[UriPattern, ...] | None = None  # if set, any other acts only as a drafter
    retention_s: PositiveFloat = 3600  # from the last write of a log or an object
    default_lease_ms: PositiveInt = 60_000  # for an HTTP PUT
    peer_timeout_s: PositiveFloat = 10

    tier_timeout_s: PositiveFloat = 2  # for a lookup; a transfer gets five times as long
    queue_bytes: PositiveInt = 1 << 30  # waiting to be written, for each tier
    kv_peers: tuple[UriPattern, ...] | None = None  # the peers that are asked for KV; None is all
    disk_bytes: NonNegativeInt = 0  # 0: no disk tier
    disk_dir: Path | None = None  # None is `objects` in `folder`
    redis_url: Text | None = None
    redis_password_file: Path | None = None
    redis_bytes: PositiveInt = 8 << 30
    s3_url: Text | None = None  # s3://BUCKET/PREFIX
    s3_endpoint: Text | None = None
    s3_region: Text | None = None
    s3_credentials_file: Path | None = None
    s3_bytes: PositiveInt = 256 << 30

    etcd_endpoints: tuple[Text, ...] = ()  # none: the embedded log store
    etcd_ca: Path | None = None
    etcd_cert: Path | None = None
    etcd_key: Path | None = None
    etcd_prefix: Text = "/sdcp"
    etcd_timeout_s: PositiveFloat = 10
    etcd_compact: bool = True
    etcd_any_uri: bool = False  # a log's reference may name a cache that is not in `peers`
    log_bytes: Annotated[int, between(1 << 16, 2**63 - 1)] = 1 << 30  # the log store's budget

    def __post_init__(self) -> None:
        try:
            normalise(self.uri)
            UriSet(self.trusted_caches or ())
            unlisted = UriSet(self.kv_peers or ()).outside(UriSet(self.peers))
        except ValueError as error:
            raise SdcpError(f"the cache URI {error}") from None
        if unlisted:
            raise SdcpError(f"the cache's kv_peers has {min(unlisted)}, which is not in peers")
        if self.memory_bytes < PAGE_BYTES:
            raise SdcpError(f"the cache's memory_bytes must be at least {PAGE_BYTES}")
        if self.disk_dir and not self.disk_bytes:
            raise SdcpError("the cache's disk_bytes must be above 0 for it to have a disk tier")
        _check_url("redis_url", self.redis_url, "redis", "rediss")
        _check_url("s3_url", self.s3_url, "s3")
        _check_url("s3_endpoint", self.s3_endpoint, "https", "http")
        self._check_etcd()

    def _check_etcd(self) -> None:
        for endpoint in self.etcd_endpoints:
            _check_url("etcd_endpoints", endpoint, "https", "http")
            parts = urlsplit(endpoint)
            if parts.scheme == "http" and parts.hostname not in _LOOPBACK:
                raise SdcpError(f"the etcd endpoint {endpoint} is not loopback, so it needs https")
        if (self.etcd_cert is None) != (self.etcd_key is None):
            raise SdcpError("the cache's etcd_cert and etcd_key go together")
        if self.etcd_any_uri and not self.etcd_endpoints:
            raise SdcpError("the cache's etcd_any_uri needs etcd_endpoints")


def _check_url(name: str, url: str | None, *schemes: str) -> None:
    """Checks a URL's scheme and host. No message repeats the URL, in case it holds a secret."""
    if url is None:
        return
    try:
        parts = urlsplit(url)
        sound = parts.scheme in schemes and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        forms = " or ".join(f"{scheme}://" for scheme in schemes)
        raise SdcpError(f"the cache's {name} must be {forms} and then a name")
    if parts.password is not None or "password" in parts.query:
        raise SdcpError(f"the cache's {name} may not hold a password: give it in a file")


def read_file(name: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SdcpError(f"cannot read the cache's {name} {path}: {error.strerror}") from None
