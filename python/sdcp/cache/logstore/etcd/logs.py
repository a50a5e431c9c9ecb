"""The log store on etcd.

    {prefix}/v1/heads/{space}             the log's entity tag
    {prefix}/v1/records/{space}/{offset}  the records of one write
    {prefix}/v1/released/{space}          nothing; the log may go when room is short
    {prefix}/v1/sweep                     when the last sweep began, and how many logs it left
    {prefix}/v1/usage                     their part of the budget, and since when it applies
    {prefix}/v1/probe                     nothing

A tag holds the log's size, highest epoch and time of writing. So an append needs no read: it
applies the rules to the caller's tag, in a transaction that holds only if that tag is the head.
A tag also has a random part, by which a retried write tells its own result from another writer's.

The budget is applied by sweeps, so its reserve also has to hold what comes between two of them.
"""

import asyncio
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from sdcp.cache import etcd_pb2 as pb
from sdcp.cache import records
from sdcp.cache.base import CacheError, Conflict, Full, Log, Missing, Stale, Unavailable
from sdcp.cache.logstore.etcd.client import MAX_BYTES, AtQuota, Etcd, Result
from sdcp.cache.options import CacheOptions
from sdcp.cache.records import EMPTY_EPOCH, MAX_LOG_BYTES, LogWrite, admit

VERSION = 1
_TAG = re.compile(r'"([0-9]{1,10})\.(-1|[0-9]{1,20})\.([0-9]{1,20})\.[0-9a-f]{16}"')
_SWEEP = re.compile(rb"([0-9]{1,20})\.([0-9]{1,20})")
_PAGE = 1000
_RECORDS_PAGE = 10_000  # so that a long log does not outlast the time for one attempt
_SWEEP_S = 60.0
_SWEEP_FULL_S = 5.0
_SWELLING = 3  # a record in etcd, with its key, its index and the old heads, against its size


class _Head(NamedTuple):
    size: int
    epoch: int
    written_unix_ms: int

    @property
    def charge(self) -> int:
        return records.LOG_CHARGE_BYTES + _SWELLING * self.size


def _parse(etag: str) -> _Head | None:
    match = _TAG.fullmatch(etag)
    return _Head(*map(int, match.groups())) if match else None


def _new_tag(size: int, epoch: int) -> str:
    return f'"{size}.{epoch}.{int(time.time() * 1000)}.{secrets.token_hex(8)}"'


class EtcdLogs:
    """The `LogStore` that all of a cluster's daemons share, so that a log outlives its host."""

    def __init__(self, options: CacheOptions) -> None:
        self._etcd = Etcd(options)
        self._root = f"{options.etcd_prefix.rstrip('/')}/v{VERSION}"
        self._sweep_key = f"{self._root}/sweep".encode()
        self._usage_key = f"{self._root}/usage".encode()
        self._budget_bytes = options.log_bytes
        self._usage = 0  # as the last sweep left it
        self._probed_s = -math.inf
        self._compacts = options.etcd_compact
        self._count = 0
        self._swept_s = -float("inf")
        self._swept_revision = 0

    def __len__(self) -> int:
        """The number of logs at the last sweep, with this daemon's own changes since."""
        return max(0, self._count)

    @property
    def charged_bytes(self) -> int:
        return self._usage

    @property
    def _is_full(self) -> bool:
        return self._usage >= records.REFUSE_ABOVE * self._budget_bytes

    async def probe(self) -> None:
        if self._is_full:
            raise records.over_budget(self._budget_bytes)
        if time.monotonic() > self._probed_s + records.PROBE_WRITE_S:
            await self._set(f"{self._root}/probe".encode())
            self._probed_s = time.monotonic()

    async def release(self, space: str) -> None:
        await self._set(self._released_key(space))

    async def _set(self, key: bytes, value: bytes = b"") -> None:
        result = await self._etcd.submit(_text(key), pb.Txn(success=[_put(key, value)]))
        if isinstance(result, Unavailable):
            raise result

    async def create(self, space: str) -> str:
        if self._is_full:
            raise records.over_budget(self._budget_bytes)
        key, etag = self._head_key(space), _new_tag(0, EMPTY_EPOCH)
        txn = pb.Txn(
            compare=[pb.Compare(target=pb.Compare.VERSION, key=key, version=0)],
            success=[_put(key, etag.encode())],
            failure=[_get(key)],
        )
        if failure := _failure(space, await self._etcd.submit(space, txn), etag):
            if isinstance(failure, AtQuota):  # at worst an empty log is left
                raise Full(str(failure))
            raise Stale(f"{space} has a log already") if isinstance(failure, Stale) else failure
        self._count += 1
        return etag

    async def read(self, space: str) -> Log:
        heads = await self._etcd.read(pb.Range(key=self._head_key(space)))
        if not heads.pairs:
            raise Missing(f"{space} has no log")
        pages = self._pages(*self._record_keys(space), _RECORDS_PAGE, heads.header.revision)
        parts = [b"".join(pair.value for pair in page.pairs) async for page in pages]
        log = Log(b"".join(parts), _text(heads.pairs[0].value))
        head = _parse(log.etag)
        if head is None or head.size != len(log.records):
            raise Unavailable(f"the log of {space} has been changed in etcd by something else")
        return log

    async def extend(self, writes: Sequence[LogWrite]) -> list[str | CacheError]:
        plans = [self._plan(write) for write in writes]
        futures = [
            self._etcd.submit(write.space, txn)
            for write, (txn, _) in zip(writes, plans, strict=True)
        ]
        return [
            _failure(write.space, await future, outcome) or outcome
            for write, (_, outcome), future in zip(writes, plans, futures, strict=True)
        ]

    def _plan(self, write: LogWrite) -> tuple[pb.Txn, str | CacheError]:
        """A transaction, and the outcome if the caller's tag proves to be the head."""
        space, etag, data, infos = write
        key, head = self._head_key(space), _parse(etag)
        txn = pb.Txn(compare=[_holds(key, etag if head else "")], failure=[_get(key)])
        if head is None:
            return txn, Stale(f"that is not an entity tag of the log of {space}")
        try:
            epoch = admit(head.epoch, infos)
        except Conflict as error:
            return txn, error
        if head.size + len(data) > MAX_LOG_BYTES:
            return txn, Full(f"the log of {space} is at its limit of {MAX_LOG_BYTES} bytes")
        if len(data) > MAX_BYTES:
            return txn, Full(f"one write to a log in etcd has at most {MAX_BYTES} bytes")
        new = _new_tag(head.size + len(data), epoch)
        record_key = self._record_keys(space)[0] + b"%08x" % head.size
        txn.success.extend((_put(key, new.encode()), _put(record_key, data)))
        return txn, new

    async def delete(self, space: str, etag: str | None = None) -> None:
        key, (start, end) = self._head_key(space), self._record_keys(space)
        txn = pb.Txn(
            compare=[] if etag is None else [_holds(key, etag)],
            success=[
                _get(key),
                pb.Operation(delete=pb.Delete(key=key)),
                pb.Operation(delete=pb.Delete(key=start, range_end=end)),
                pb.Operation(delete=pb.Delete(key=self._released_key(space))),
            ],
            failure=[_get(key)],
        )
        result = await self._etcd.submit(space, txn)
        if isinstance(result, Unavailable):
            raise result
        found = result.outcome.outcomes[0].ranged.pairs
        if not found and not result.repeated:  # The attempt whose answer was lost may have done it.
            raise Missing(f"{space} has no log")
        if found and not result.outcome.succeeded:
            raise Stale(f"the log of {space} has changed since that entity tag")
        self._count -= 1

    async def expire(self, age_s: float) -> None:
        """Drops old logs. Any daemon that finds a sweep due makes it, so none is essential."""
        period_s = min(_SWEEP_FULL_S if self._is_full else _SWEEP_S, age_s / 4)
        if time.monotonic() < self._swept_s + period_s:
            return
        self._swept_s, now_ms = time.monotonic(), int(time.time() * 1000)
        found = await self._etcd.read(pb.Range(key=self._sweep_key))
        note = found.pairs[0].value if found.pairs else None
        last = _SWEEP.fullmatch(note or b"")
        if last and abs(now_ms - int(last[1])) < period_s * 1000:
            self._count = int(last[2])
            self._usage, _ = await self._read_usage()
        elif claim := await self._note_sweep(note, now_ms):
            await self._sweep(now_ms - age_s * 1000)
            await self._note_sweep(claim, now_ms)
        # etcd keeps every old head and deleted record until its history is compacted.
        if self._compacts and self._swept_revision:
            await self._etcd.compact(self._swept_revision)
        self._swept_revision = found.header.revision

    async def _note_sweep(self, earlier: bytes | None, began_ms: int) -> bytes | None:
        """Returns the new note, unless another daemon has replaced the earlier one first."""
        key, note = self._sweep_key, b"%d.%d" % (began_ms, len(self))
        unchanged = (
            pb.Compare(target=pb.Compare.VERSION, key=key, version=0)
            if earlier is None
            else pb.Compare(target=pb.Compare.VALUE, key=key, value=earlier)
        )
        txn = pb.Txn(compare=[unchanged], success=[_put(key, note)])
        result = await self._etcd.submit("sweep", txn)
        return note if isinstance(result, Result) and result.outcome.succeeded else None

    async def _read_usage(self) -> tuple[int, int]:
        """The last sweep's usage, and the time of the first: nobody released an earlier log."""
        pairs = (await self._etcd.read(pb.Range(key=self._usage_key))).pairs
        noted = _SWEEP.fullmatch(pairs[0].value) if pairs else None
        return (int(noted[1]), int(noted[2])) if noted else (0, int(time.time() * 1000))

    async def _sweep(self, cutoff_ms: float) -> None:
        """Drops the logs from before the cut-off, and released ones that are over the budget."""
        _, since_ms = await self._read_usage()
        prefix, count, usage = self._released_key(""), 0, 0
        marked = {
            _text(pair.key[len(prefix) :])
            async for page in self._pages(prefix, _after(prefix), _RECORDS_PAGE)
            for pair in page.pairs
        }
        released: list[tuple[int, int, str, str]] = []
        prefix = self._head_key("")
        async for page in self._pages(prefix, _after(prefix), _PAGE):
            old = []
            for pair in page.pairs:
                space, etag = _text(pair.key[len(prefix) :]), _text(pair.value)
                head = _parse(etag)
                if head and head.written_unix_ms <= cutoff_ms:
                    old.append((space, etag))
                elif head and head.written_unix_ms >= since_ms:
                    usage += head.charge
                    if space in marked:
                        released.append((head.written_unix_ms, head.charge, space, etag))
                marked.discard(space)
            await self._drop(old)
            count += len(page.pairs) - len(old)
        evicted = []
        for _, charge, space, etag in sorted(released):
            if usage > records.EVICT_ABOVE * self._budget_bytes:
                evicted.append((space, etag))
                usage -= charge
        await self._drop(evicted)
        # The first release deletes a log and leaves its mark.
        for space in marked:
            unmark = pb.Operation(delete=pb.Delete(key=self._released_key(space)))
            await self._etcd.submit(space, pb.Txn(success=[unmark]))
        self._count, self._usage = count - len(evicted), usage
        await self._set(self._usage_key, b"%d.%d" % (usage, since_ms))

    async def close(self) -> None:
        await self._etcd.close()

    async def _pages(
        self, start: bytes, end: bytes, limit: int, revision: int = 0
    ) -> AsyncIterator[pb.Ranged]:
        while True:
            keys = pb.Range(key=start, range_end=end, limit=limit, revision=revision)
            yield (page := await self._etcd.read(keys))
            if not page.more:
                return
            start = page.pairs[-1].key + b"\0"

    async def _drop(self, logs: Sequence[tuple[str, str]]) -> None:
        async def drop(space: str, etag: str) -> None:
            with suppress(CacheError):  # Written to or dropped meanwhile, or left for next time.
                await self.delete(space, etag)

        for start in range(0, len(logs), _PAGE):
            await asyncio.gather(*(drop(*log) for log in logs[start : start + _PAGE]))

    def _released_key(self, space: str) -> bytes:
        return f"{self._root}/released/{space}".encode()

    def _head_key(self, space: str) -> bytes:
        return f"{self._root}/heads/{space}".encode()

    def _record_keys(self, space: str) -> tuple[bytes, bytes]:
        start = f"{self._root}/records/{space}/".encode()
        return start, _after(start)


def _failure(space: str, result: Result | Unavailable, new: str | CacheError) -> CacheError | None:
    """Why the transaction that was to make `new` the head did not hold, if it did not."""
    if isinstance(result, Unavailable):
        return result
    if result.outcome.succeeded:
        return None
    pairs = result.outcome.outcomes[0].ranged.pairs
    if not pairs:
        return Missing(f"{space} has no log")
    if _text(pairs[0].value) == new:
        return None
    if result.repeated:
        return Unavailable(f"the log of {space} moved on while etcd's answer was lost")
    return Stale(f"the log of {space} has changed since that entity tag")


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _after(prefix: bytes) -> bytes:
    return prefix[:-1] + bytes([prefix[-1] + 1])


def _holds(key: bytes, etag: str) -> pb.Compare:
    return pb.Compare(target=pb.Compare.VALUE, key=key, value=etag.encode(errors="replace"))


def _get(key: bytes) -> pb.Operation:
    return pb.Operation(range=pb.Range(key=key))


def _put(key: bytes, value: bytes) -> pb.Operation:
    return pb.Operation(put=pb.Put(key=key, value=value))
