"""The `LogStore` interface, and the rules by which every store admits records (section 6.8)."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sdcp._native import wire
from sdcp.cache.base import CacheError, Conflict, Log, Malformed
from sdcp.protocol.messages import Record

MAX_LOG_BYTES = 32 << 20
EMPTY_EPOCH = -1  # the highest epoch of a log without records

_COMMIT_KEYS = frozenset(("epoch", "round", "emitted", "committed", "digest"))

# A record's epoch, and whether it is a fence. A plain tuple, as there is one for every round.
RecordInfo = tuple[int, bool]


class LogWrite(NamedTuple):
    """Records for the end of a log, to be written only while its tag is `etag`."""

    space: str
    etag: str
    data: bytes
    infos: Sequence[RecordInfo]


class LogStore(Protocol):
    """Keeps a commit log for each session. Calls are linearisable, and durable on return."""

    def __len__(self) -> int: ...

    async def create(self, space: str) -> str:
        """Returns a new log's entity tag, never used before. Raises Stale if the log exists."""

    async def read(self, space: str) -> Log: ...

    async def extend(self, writes: Sequence[LogWrite]) -> list[str | CacheError]:
        """Appends to logs. Each write succeeds or fails alone, by its tag and `admit`."""

    async def delete(self, space: str, etag: str | None = None) -> None: ...

    async def expire(self, age_s: float) -> None:
        """Drops the logs that have had no write for this long."""

    async def close(self) -> None: ...


def inspect(data: bytes, *, many: bool = False) -> list[RecordInfo]:
    """Checks the form of one record, or with `many` of a sequence of them."""
    try:
        if many:
            return [_inspect(record) for record in wire.decode_sequence("record", data)]
        return [_inspect(wire.decode("record", data))]
    except wire.DecodeError as error:
        wanted = "a sequence of log records" if many else "a log record"
        raise Malformed(f"not {wanted}: {error}") from None


def _inspect(record: Record) -> RecordInfo:
    fence = len(record) == 1 + ("x_owner" in record)
    if not fence and not record.keys() >= _COMMIT_KEYS:
        lacking = ", ".join(sorted(_COMMIT_KEYS - record.keys()))
        raise Malformed(f"not a log record: a commit needs {lacking}")
    return record["epoch"], fence


def admit(highest: int, infos: Sequence[RecordInfo]) -> int:
    """Returns the log's highest epoch after these records. Raises Conflict if one is fenced."""
    for epoch, fence in infos:
        # Two fences with one epoch would give two verifiers the same authority.
        if fence and epoch <= highest:
            raise Conflict(f"a fence must exceed the log's epoch {highest}, and {epoch} does not")
        if epoch < highest:
            raise Conflict(f"epoch {epoch} is fenced: the log is at epoch {highest}")
        highest = epoch
    return highest
