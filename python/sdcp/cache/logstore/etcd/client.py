"""Transactions on an etcd cluster: batched, and sent to the next member when one fails."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import grpc

from sdcp.aio import Tasks, backoff
from sdcp.cache import etcd_pb2 as pb
from sdcp.cache.base import Unavailable
from sdcp.cache.logstore.etcd.members import Members
from sdcp.cache.options import CacheOptions

# By default etcd takes 1.5 MiB in a request, and 128 operations along any path of nested ones.
MAX_BYTES = 1 << 20
_MAX_BATCH = 120
_IN_FLIGHT = 4
_MAX_WAITING = 16384
_ATTEMPTS_IN_TIMEOUT = 4
_FINAL = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
)
# Both come as RESOURCE_EXHAUSTED. A busy member is one that is behind in applying its log.
_BUSY = "too many requests"
_NO_SPACE = "database space exceeded"
_logger = logging.getLogger(__name__)


class AtQuota(Unavailable):
    """etcd takes no writes until its alarm is disarmed."""


class Result(NamedTuple):
    """etcd's answer to one transaction."""

    outcome: pb.TxnOutcome
    repeated: bool  # an earlier attempt, whose answer was lost, may have been applied too


class _Waiting(NamedTuple):
    subject: str
    txn: pb.Txn
    deadline: float
    future: asyncio.Future[Result | Unavailable]


class Etcd:
    """A client of etcd's key-value API, which retries until `etcd_timeout_s` is up."""

    def __init__(self, options: CacheOptions) -> None:
        self._members = Members(options)
        self._endpoints = options.etcd_endpoints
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

    async def read(self, keys: pb.Range) -> pb.Ranged:
        """Reads keys, outside any transaction: a full etcd 3.4 refuses even read-only ones."""
        answer, _ = await self._call("Range", keys.SerializeToString())
        return pb.Ranged.FromString(answer)

    async def compact(self, revision: int) -> None:
        with suppress(Unavailable):  # Usually another daemon has compacted further.
            await self._call("Compact", pb.Compaction(revision=revision).SerializeToString())

    async def close(self) -> None:
        self._closed = True
        await self._tasks.close()
        for waiting in self._waiting:
            _settle(waiting, Unavailable("the commit log is closed"))
        await self._members.close()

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
        # etcd's quota and its alarm overlook nested puts, but count one in a branch never taken.
        puts = (step.put for each in batch for step in each.txn.success if step.HasField("put"))
        if put := next(puts, None):
            txn.failure.add(put=pb.Put(key=put.key))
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
            endpoint = self._endpoints[member]
            try:
                answer = await self._members.call(
                    endpoint, method, request, min(left_s, self._timeout_s / _ATTEMPTS_IN_TIMEOUT)
                )
            except grpc.aio.AioRpcError as error:
                detail = f"etcd at {endpoint}: {error.details()}"
                if _NO_SPACE in detail:  # The write that raises the alarm may still be applied.
                    detail += "; compact and defragment it, then run `etcdctl alarm disarm`"
                if error.code() in _FINAL and _BUSY not in detail:
                    break
                if member == self._current:
                    self._current = (member + 1) % len(self._endpoints)
                await asyncio.sleep(next(pauses))
            else:
                if method == "Txn":  # A full etcd still serves reads.
                    self._down = False
                return answer, bool(detail)
        if method != "Compact" and not self._down and not self._closed:
            self._down = True
            _logger.error("the commit log failed: %s", detail)
        failure = f"the commit log failed: {detail or 'it is closed'}"
        raise (AtQuota if _NO_SPACE in detail else Unavailable)(failure)


def _settle(waiting: _Waiting, result: Result | Unavailable) -> None:
    if not waiting.future.done():
        waiting.future.set_result(result)
