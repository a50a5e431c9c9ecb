"""Warns, once each, of set-ups in which a drafter's host could get at commit logs or KV."""

import logging

from sdcp.cache.options import CacheOptions
from sdcp.transport.base import Role
from sdcp.transport.patterns import UriSet

_logger = logging.getLogger(__name__)


class Exposure:
    """Learns from a daemon's options and clients whether it is such a set-up."""

    def __init__(self, options: CacheOptions, alone: bool) -> None:
        self._trusts_all = options.trusted_caches is None
        self._has_logs = bool(options.etcd_endpoints)
        self._has_drafter = False
        self._minds_drafters = not alone
        self._minds_tiers = not alone and bool(options.redis_url or options.s3_url)
        if options.peers:
            self.on_peer()
        if options.kv_peers and options.trusted_caches is not None:
            for uri in sorted(UriSet(options.kv_peers).outside(UriSet(options.trusted_caches))):
                _logger.warning("%s is not asked for KV: it is not in cache.trusted_caches", uri)

    def on_peer(self) -> None:
        if self._trusts_all:
            self._trusts_all = False
            _logger.warning(
                "any cache daemon's certificate can read and write commit logs here, even one on "
                "a drafter's host: set cache.trusted_caches to the routers' and verifiers' daemons"
            )

    def on_client(self, role: Role) -> None:
        self._has_drafter |= role == "drafter"
        self._has_logs |= role != "drafter"
        if self._minds_drafters and self._has_drafter and self._has_logs:
            self._minds_drafters = False
            _logger.warning(
                "a drafter uses this cache daemon, and so can read and write commit logs: give it "
                "a daemon of its own, under another user or on another host, with no "
                "cache.etcd_endpoints and left out of the others' cache.trusted_caches"
            )
        if self._minds_tiers and self._has_drafter:
            self._minds_tiers = False
            _logger.warning(
                "a drafter uses this cache daemon, and so can forge any KV in its Valkey or S3 "
                "tier: give it a cache.redis_url or cache.s3_url that no verifier's daemon has"
            )
