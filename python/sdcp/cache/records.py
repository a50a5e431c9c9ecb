"""The `LogStore` interface, and the rules by which every store admits records (section 6.8)."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sdcp._native import wire
from sdcp.cache.base import CacheError, Conflict, Full, Log, Malformed
from sdcp.protocol.messages import Record

MAX_LOG_BYTES = 32 << 20
LOG_CHARGE_BYTES = 8 << 10  # counted for each log beside its records, to bound their number
# As shares of a store's budget. The rest is the reserve, in which running sessions go on.
EVICT_ABOVE = 0.8  # released logs are dropped, the oldest first
REFUSE_ABOVE = 0.9  # of logs that are not released; no log is created
PROBE_WRITE_S = 2.0  # a probe writes at most this often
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
        """Returns a new log's entity tag, never used before. Raises Stale or Full."""

    async def read(self, space: str) -> Log: ...

    async def extend(self, writes: Sequence[LogWrite]) -> list[str | CacheError]:
        """Appends to logs. Each write succeeds or fails alone, by its tag and `admit`."""

    async def delete(self, space: str, etag: str | None = None) -> None: ...

    async def release(self, space: str) -> None:
        """Lets a log go when room is short. A crash may undo it."""

    async def expire(self, age_s: float) -> None:
        """Drops the logs that have had no write for this long, and released ones to make room."""

    async def probe(self) -> None:
        """Raises Unavailable if no log could be created now."""

    @property
    def charged_bytes(self) -> int:
        """How much of the budget its logs take."""

    async def close(self) -> None: ...


def over_budget(budget_bytes: int) -> Full:
    return Full(
        f"the log store is full: running and resumable sessions take its {budget_bytes} bytes; "
        "raise cache.log_bytes or lower cache.retention_s"
    )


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
