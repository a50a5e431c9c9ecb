"""What a commit log accepts (section 6.8). Every log store applies these rules."""

from collections.abc import Sequence
from typing import NamedTuple

from sdcp._native import wire
from sdcp.cache.base import Conflict
from sdcp.cache.errors import Malformed
from sdcp.protocol.messages import Record

MAX_LOG_BYTES = 32 << 20
EMPTY_EPOCH = -1  # the highest epoch of a log without records

_COMMIT_KEYS = frozenset(("epoch", "round", "emitted", "committed", "digest"))

# A record's epoch, and whether it is a fence. A plain tuple, as there is one for every round.
Mark = tuple[int, bool]


class Extension(NamedTuple):
    """Records for the end of a log, to be written only while its tag is `etag`."""

    space: str
    etag: str
    data: bytes
    marks: Sequence[Mark]


def mark_one(data: bytes) -> list[Mark]:
    try:
        return [_mark(wire.decode("record", data))]
    except wire.DecodeError as error:
        raise Malformed(f"not a log record: {error}") from None


def mark_sequence(data: bytes) -> list[Mark]:
    try:
        return [_mark(record) for record in wire.decode_sequence("record", data)]
    except wire.DecodeError as error:
        raise Malformed(f"not a sequence of log records: {error}") from None


def _mark(record: Record) -> Mark:
    fence = len(record) == 1 + ("x_owner" in record)
    if not fence and not record.keys() >= _COMMIT_KEYS:
        lacking = ", ".join(sorted(_COMMIT_KEYS - record.keys()))
        raise Malformed(f"not a log record: a commit needs {lacking}")
    return record["epoch"], fence


def admit(highest: int, marks: Sequence[Mark]) -> int:
    """The log's highest epoch after these records, or Conflict."""
    for epoch, fence in marks:
        # Two fences with one epoch would give two verifiers the same authority.
        if fence and epoch <= highest:
            raise Conflict(f"a fence must exceed the log's epoch {highest}, and {epoch} does not")
        if epoch < highest:
            raise Conflict(f"epoch {epoch} is fenced: the log is at epoch {highest}")
        highest = epoch
    return highest
