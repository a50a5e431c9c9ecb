"""Commit logs in one SQLite file. Blocking, and for one thread at a time.

Records of all logs go to the end of one table, each pointing at the one before it in its log. An
index by log would make a batch write a page for every session instead of a few in all. Many rows
move in each statement, because the sqlite3 module gives up the GIL at every step, and getting it
back from a busy event loop can take milliseconds.
"""

import secrets
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sdcp.cache.base import CacheError, Full, Log, Missing, Stale
from sdcp.cache.records import EMPTY_EPOCH, MAX_LOG_BYTES, LogWrite, admit
from sdcp.errors import SdcpError

SCHEMA_VERSION = 1
MAX_LOGS = 100_000
_APPLICATION_ID = int.from_bytes(b"SDCP")

_SCHEMA = f"""
BEGIN;
CREATE TABLE logs (
    id INTEGER PRIMARY KEY,
    space TEXT NOT NULL,
    nonce TEXT NOT NULL,
    created_s REAL NOT NULL
);
CREATE TABLE records (
    id INTEGER PRIMARY KEY,
    log INTEGER NOT NULL,
    previous INTEGER NOT NULL,  -- 0 for the first
    epoch TEXT NOT NULL,  -- the log's highest, in decimal: SQLite's integers stop at 2^63
    written_s REAL NOT NULL,
    data BLOB NOT NULL
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_COLUMNS = 6
_ROWS_PER_INSERT = 512

_HEADS = """
SELECT space, logs.id, nonce, coalesce(size, 0), coalesce(last, 0), epoch,
    coalesce(written_s, created_s)
FROM logs
LEFT JOIN (SELECT log, max(id) AS last, sum(length(data)) AS size FROM records GROUP BY log) AS ends
    ON ends.log = logs.id
LEFT JOIN records ON records.id = last
"""

_CHAIN = """
WITH RECURSIVE chain(id) AS (
    VALUES (?) UNION ALL SELECT previous FROM records JOIN chain USING (id) WHERE previous < id
)
"""


@dataclass(slots=True)
class _Head:
    id: int
    nonce: str
    size: int
    last: int
    epoch: int
    written_s: float

    @property
    def etag(self) -> str:
        # A log only grows, and one made again under the same name has another nonce.
        return f'"{self.nonce}-{self.size}"'


class LogFile:
    """The open database. All methods but `close` and `len` are called inside `transaction`."""

    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._db = sqlite3.connect(
            path, timeout=0.1, isolation_level=None, check_same_thread=False, cached_statements=32
        )
        # Deleted records linger in the write-ahead log until it is truncated.
        self._lingering = True
        self._truncate_due = False
        try:
            self._prepare(path)
            self._load()
        except BaseException:
            self._db.close()
            raise

    def _prepare(self, path: Path) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        (application,) = self._db.execute("PRAGMA application_id").fetchone()
        (tables,) = self._db.execute("SELECT count(*) FROM sqlite_master").fetchone()
        if tables and application != _APPLICATION_ID:
            raise SdcpError(f"{path} is a database, but not a commit log")
        if version > SCHEMA_VERSION:
            raise SdcpError(
                f"{path} has commit log format {version}, and this sdcp reads up to "
                f"{SCHEMA_VERSION}: upgrade sdcp or use another folder"
            )
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON", "secure_delete=ON"):
            self._db.execute(f"PRAGMA {pragma}")
        if not tables:
            self._db.executescript(_SCHEMA)

    def _load(self) -> None:
        self._heads = {
            space: _Head(log, nonce, size, last, int(epoch) if last else EMPTY_EPOCH, written_s)
            for space, log, nonce, size, last, epoch, written_s in self._db.execute(_HEADS)
        }
        self._last: int = max((head.last for head in self._heads.values()), default=0)
        self._in_step = True

    def __len__(self) -> int:
        return len(self._heads)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits and syncs once on exit. After a failure, the next one reloads the logs' heads."""
        if not self._in_step:
            self._db.rollback()
            self._load()
        self._in_step = False
        self._db.execute("BEGIN")
        yield
        self._db.execute("COMMIT")
        self._in_step = True
        if self._truncate_due:
            self._truncate_due = False
            with suppress(sqlite3.Error):  # The commit stands, and the next expiry tries again.
                (busy, _, _) = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
                self._lingering = bool(busy)

    def create(self, space: str) -> str:
        if space in self._heads:
            raise Stale(f"{space} has a log already")
        if len(self._heads) >= MAX_LOGS:
            raise Full(f"the cache holds its limit of {MAX_LOGS} logs")
        nonce, now = secrets.token_hex(12), time.time()
        cursor = self._db.execute("INSERT INTO logs VALUES (NULL, ?, ?, ?)", (space, nonce, now))
        assert cursor.lastrowid is not None
        head = self._heads[space] = _Head(cursor.lastrowid, nonce, 0, 0, EMPTY_EPOCH, now)
        return head.etag

    def read(self, space: str) -> Log:
        head = self._head(space)
        # group_concat promises no order, so each record comes with its number.
        (joined,) = self._db.execute(
            _CHAIN + "SELECT group_concat(printf('%016x', id) || hex(data), ' ') "
            "FROM records JOIN chain USING (id)",
            (head.last,),
        ).fetchone()
        data = bytes.fromhex("".join(row[16:] for row in sorted((joined or "").split())))
        return Log(data, head.etag)

    def extend(self, writes: Sequence[LogWrite]) -> list[str | CacheError]:
        results: list[str | CacheError] = []
        values: list[object] = []
        now = time.time()
        for space, etag, data, infos in writes:
            try:
                head = self._head(space, etag)
                epoch = admit(head.epoch, infos)
                if head.size + len(data) > MAX_LOG_BYTES:
                    raise Full(f"the log of {space} is at its limit of {MAX_LOG_BYTES} bytes")
            except CacheError as error:
                results.append(error)
                continue
            self._last += 1
            values += (self._last, head.id, head.last, str(epoch), now, data)
            head.last, head.epoch, head.written_s = self._last, epoch, now
            head.size += len(data)
            results.append(head.etag)
        step = _ROWS_PER_INSERT * _COLUMNS
        for start in range(0, len(values), step):
            chunk = values[start : start + step]
            rows = ",".join(["(?,?,?,?,?,?)"] * (len(chunk) // _COLUMNS))
            self._db.execute(f"INSERT INTO records VALUES {rows}", chunk)
        return results

    def delete(self, space: str, etag: str | None = None) -> None:
        head = self._head(space, etag)
        self._db.execute(_CHAIN + "DELETE FROM records WHERE id IN chain", (head.last,))
        self._db.execute("DELETE FROM logs WHERE id = ?", (head.id,))
        del self._heads[space]
        self._lingering = True

    def expire(self, age_s: float) -> None:
        cutoff = time.time() - age_s
        for space in [space for space, head in self._heads.items() if head.written_s <= cutoff]:
            self.delete(space)
        self._truncate_due = self._lingering

    def close(self) -> None:
        self._db.close()

    def _head(self, space: str, etag: str | None = None) -> _Head:
        head = self._heads.get(space)
        if head is None:
            raise Missing(f"{space} has no log")
        if etag is not None and etag != head.etag:
            raise Stale(f"the log of {space} has changed since that entity tag")
        return head
