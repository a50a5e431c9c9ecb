"""The gRPC connections to etcd's members."""

import asyncio
from typing import TypeAlias
from urllib.parse import urlsplit

import grpc

from sdcp.aio import Tasks
from sdcp.cache.options import CacheOptions, read_file
from sdcp.transport.tls.credentials import check_pair, read_certificates
from sdcp.transport.tls.renewal import Renewed

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", 64 << 20),  # one page may hold a whole log
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A member may come back at another address, and gRPC would not look for 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
)
# A member without a leader then refuses at once, instead of holding the call.
_METADATA = (("hasleader", "true"),)
_Method: TypeAlias = "grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]"


class Members:
    """A channel to each member, made anew after a timeout or when the certificates change."""

    def __init__(self, options: CacheOptions) -> None:
        self._options = options
        self._tls = Renewed((options.etcd_ca, options.etcd_cert, options.etcd_key), self._load_tls)
        self._tls.current()
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._retired: set[grpc.aio.Channel] = set()
        self._tasks = Tasks()

    async def call(self, endpoint: str, method: str, request: bytes, timeout_s: float) -> bytes:
        channel = self._channel(endpoint)
        call: _Method = channel.unary_unary(f"/etcdserverpb.KV/{method}")
        try:
            return await call(request, timeout=timeout_s, metadata=_METADATA)
        except grpc.aio.AioRpcError as error:
            # gRPC keeps a connection that has gone silent until TCP gives it up, minutes later.
            silent = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            if silent and self._channels.get(endpoint) is channel:
                self._retire(endpoint)
            raise

    async def close(self) -> None:
        await self._tasks.close()
        for channel in (*self._channels.values(), *self._retired):
            await channel.close(None)

    def _channel(self, endpoint: str) -> grpc.aio.Channel:
        before, tls = self._tls.last, self._tls.current()
        if tls is not before:  # A channel keeps its credentials, even when it connects again.
            for each in list(self._channels):
                self._retire(each)
        if endpoint not in self._channels:
            parts = urlsplit(endpoint)
            target = parts.netloc if parts.port else f"{parts.netloc}:2379"
            self._channels[endpoint] = (
                grpc.aio.secure_channel(target, tls, _CHANNEL_OPTIONS)
                if parts.scheme == "https"
                else grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
            )
        return self._channels[endpoint]

    def _retire(self, endpoint: str) -> None:
        async def close_later(channel: grpc.aio.Channel) -> None:
            await asyncio.sleep(self._options.etcd_timeout_s)  # Closing would cancel its calls.
            await channel.close(None)
            self._retired.discard(channel)

        self._retired.add(channel := self._channels.pop(endpoint))
        self._tasks.spawn(close_later(channel))

    def _load_tls(self, previous: object) -> grpc.ChannelCredentials:
        """Reads and checks the TLS files. gRPC would take bad ones, and then fail every call."""
        options = self._options
        files = {name: getattr(options, name) for name in ("etcd_ca", "etcd_key", "etcd_cert")}
        pems = [read_file(name, path) if path else None for name, path in files.items()]
        if options.etcd_ca:
            read_certificates(options.etcd_ca)
        if options.etcd_cert and options.etcd_key:
            check_pair(options.etcd_cert, options.etcd_key, dates=previous is not None)
        return grpc.ssl_channel_credentials(*pems)
