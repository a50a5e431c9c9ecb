"""Transactions on an etcd cluster: batched, and sent to the next member when one fails."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple, TypeAlias
from urllib.parse import urlsplit

import grpc

from sdcp.cache import etcd_pb2 as pb
from sdcp.cache.base import Unavailable
from sdcp.cache.options import CacheOptions, read_file
from sdcp.service.tasks import Tasks, backoff

# By default etcd takes 1.5 MiB in a request, and 128 operations along any path of nested ones.
MAX_BYTES = 1 << 20
_MAX_BATCH = 120
_IN_FLIGHT = 4
_MAX_WAITING = 16384
_ATTEMPTS_IN_TIMEOUT = 4
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", 256 << 20),  # a whole log with its keys
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
# A member without a leader then refuses at once, instead of holding the call.
_METADATA = (("hasleader", "true"),)
_FINAL = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
)
_Method: TypeAlias = "grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]"
_logger = logging.getLogger(__name__)


class Result(NamedTuple):
    outcome: pb.TxnOutcome
    repeated: bool  # an earlier attempt, whose answer was lost, may have been applied too


class _Waiting(NamedTuple):
    subject: str
    txn: pb.Txn
    deadline: float
    future: asyncio.Future[Result | Unavailable]


class Etcd:
    def __init__(self, options: CacheOptions) -> None:
        files = {name: getattr(options, name) for name in ("etcd_ca", "etcd_key", "etcd_cert")}
        tls = grpc.ssl_channel_credentials(
            *(read_file(name, path) if path else None for name, path in files.items())
        )
        self._endpoints = options.etcd_endpoints
        self._channels = [_channel(endpoint, tls) for endpoint in self._endpoints]
        self._current = 0
        self._timeout_s = options.etcd_timeout_s
        self._waiting: deque[_Waiting] = deque()
        self._senders = 0
        self._tasks = Tasks()
        self._closed = self._down = False

    def submit(self, subject: str, txn: pb.Txn) -> asyncio.Future[Result | Unavailable]:
        """Sends `txn` nested in a batch. It must be safe to repeat.

        etcd refuses a batch that writes a key twice, so each has one transaction for a subject.
        """
        future: asyncio.Future[Result | Unavailable] = asyncio.get_running_loop().create_future()
        if self._closed:
            future.set_result(Unavailable("the commit log is closed"))
        elif len(self._waiting) >= _MAX_WAITING:
            future.set_result(Unavailable("too many calls are waiting for etcd"))
        else:
            self._waiting.append(_Waiting(subject, txn, time.monotonic() + self._timeout_s, future))
            if self._senders < _IN_FLIGHT:
                self._senders += 1
                self._tasks.spawn(self._send_waiting())
        return future

    async def read(self, *ranges: pb.Range) -> tuple[list[pb.Ranged], int]:
        """The ranges as of one moment, and that moment's revision."""
        txn = pb.Txn(success=[pb.Operation(range=each) for each in ranges])
        answer, _ = await self._call("Txn", txn.SerializeToString())
        outcome = pb.TxnOutcome.FromString(answer)
        return [each.ranged for each in outcome.outcomes], outcome.header.revision

    async def compact(self, revision: int) -> None:
        with suppress(Unavailable):  # Usually another daemon has compacted further.
            await self._call("Compact", pb.Compaction(revision=revision).SerializeToString())

    async def close(self) -> None:
        self._closed = True
        await self._tasks.close()
        for waiting in self._waiting:
            _settle(waiting, Unavailable("the commit log is closed"))
        for channel in self._channels:
            await channel.close(None)

    async def _send_waiting(self) -> None:
        try:
            while batch := self._take():
                await self._send(batch)
        finally:
            self._senders -= 1

    def _take(self) -> list[_Waiting]:
        batch: dict[str, _Waiting] = {}
        size, now = 0, time.monotonic()
        while self._waiting and len(batch) < _MAX_BATCH:
            waiting = self._waiting[0]
            size += waiting.txn.ByteSize()
            if batch and (waiting.subject in batch or size > MAX_BYTES):
                break
            self._waiting.popleft()
            if waiting.deadline > now:
                batch[waiting.subject] = waiting
            else:
                _settle(waiting, Unavailable(f"etcd did not answer in {self._timeout_s:g} s"))
        return list(batch.values())

    async def _send(self, batch: list[_Waiting]) -> None:
        txn = pb.Txn(success=[pb.Operation(txn=waiting.txn) for waiting in batch])
        failure = Unavailable("the call to etcd was abandoned")
        try:
            answer, repeated = await self._call("Txn", txn.SerializeToString())
            for waiting, each in zip(batch, pb.TxnOutcome.FromString(answer).outcomes, strict=True):
                _settle(waiting, Result(each.txn, repeated))
        except Unavailable as error:
            failure = error
        finally:
            for waiting in batch:
                _settle(waiting, failure)

    async def _call(self, method: str, request: bytes) -> tuple[bytes, bool]:
        deadline, pauses = time.monotonic() + self._timeout_s, backoff(0.005, 0.2)
        detail = ""
        while not self._closed and (left_s := deadline - time.monotonic()) > 0:
            member = self._current
            call: _Method = self._channels[member].unary_unary(f"/etcdserverpb.KV/{method}")
            try:
                answer = await call(
                    request,
                    timeout=min(left_s, self._timeout_s / _ATTEMPTS_IN_TIMEOUT),
                    metadata=_METADATA,
                )
            except grpc.aio.AioRpcError as error:
                detail = f"etcd at {self._endpoints[member]}: {error.details()}"
                if error.code() in _FINAL:
                    break
                if member == self._current:
                    self._current = (member + 1) % len(self._channels)
                await asyncio.sleep(next(pauses))
            else:
                self._down = False
                return answer, bool(detail)
        if method == "Txn" and not self._down and not self._closed:
            self._down = True
            _logger.error("the commit log failed: %s", detail)
        raise Unavailable(f"the commit log failed: {detail or 'it is closed'}")


def _channel(endpoint: str, tls: grpc.ChannelCredentials) -> grpc.aio.Channel:
    parts = urlsplit(endpoint)
    target = parts.netloc if parts.port else f"{parts.netloc}:2379"
    if parts.scheme == "https":
        return grpc.aio.secure_channel(target, tls, _CHANNEL_OPTIONS)
    return grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)


def _settle(waiting: _Waiting, result: Result | Unavailable) -> None:
    if not waiting.future.done():
        waiting.future.set_result(result)
