"""Commit logs in one SQLite file. Blocking, and for one thread at a time.

Records of all logs go to the end of one table, each pointing at the one before it in its log. An
index by log would make a batch write a page for every session instead of a few in all. Many rows
move in each statement, because the sqlite3 module gives up the GIL at every step, and getting it
back from a busy event loop can take milliseconds.

SQLite writes a copy of each page that it changes, even to delete. So the file is kept from growing
into the last of its disk, and logs are deleted a few pages at a time. A long one is first renamed,
and then shortened from its end, which leaves a sound file after every step.
"""

import json
import math
import secrets
import sqlite3
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sdcp.cache import records
from sdcp.cache.base import CacheError, Full, Log, Missing, Stale
from sdcp.cache.records import EMPTY_EPOCH, MAX_LOG_BYTES, LogWrite, admit
from sdcp.errors import SdcpError

SCHEMA_VERSION = 1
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
# Readers of format 1 may not know these tables, and delete logs behind its back. Hence the nonce.
# Nobody released the logs from before there was a budget, so they do not count against it.
_BUDGET_SCHEMA = """
BEGIN;
CREATE TABLE released (log INTEGER PRIMARY KEY, nonce TEXT NOT NULL);
CREATE TABLE budget (since_s REAL NOT NULL);
INSERT INTO budget VALUES ({since_s});
COMMIT;
"""
_DOOMED = "deleted/"  # begins the name of a log that is partly deleted
_PAGE_BYTES = 4096
_COLUMNS = 6
_ROWS_PER_INSERT = 512

_HEADS = """
SELECT space, logs.id, logs.nonce, coalesce(size, 0), coalesce(count, 0), coalesce(last, 0), epoch,
    coalesce(written_s, created_s) AS written, released.log IS NOT NULL
FROM logs
LEFT JOIN (
    SELECT log, max(id) AS last, sum(length(data)) AS size, count(*) AS count
    FROM records GROUP BY log
) AS ends ON ends.log = logs.id
LEFT JOIN records ON records.id = last
LEFT JOIN released ON released.log = logs.id AND released.nonce = logs.nonce
ORDER BY written
"""

# The records of the logs whose last ones are in a JSON array, up to a number of them; -1 for all.
_CHAIN = """
WITH RECURSIVE chain(id) AS (
    SELECT value FROM json_each(?)
    UNION ALL SELECT previous FROM records JOIN chain USING (id) WHERE previous < id
    LIMIT ?
)
"""
_LISTED = "(SELECT value FROM json_each(?))"


@dataclass(slots=True)
class _Head:
    id: int
    nonce: str
    size: int
    count: int  # of its records
    last: int
    epoch: int
    written_s: float
    charge: int = 0  # against the budget

    @property
    def pages(self) -> int:
        """About the most pages that deleting it changes."""
        return 1 + self.count + self.size // _PAGE_BYTES

    @property
    def etag(self) -> str:
        # A log only grows, and one made again under the same name has another nonce.
        return f'"{self.nonce}-{self.size}"'


class LogFile:
    """The open database. Methods that read or change logs are called inside `transaction`."""

    def __init__(self, path: Path, budget_bytes: int = 1 << 30, wal_bytes: int = 8 << 20) -> None:
        """`wal_bytes` is the room that the write-ahead log can count on."""
        path.touch(mode=0o600)
        self._db = sqlite3.connect(
            path, timeout=0.1, isolation_level=None, check_same_thread=False, cached_statements=32
        )
        self._budget_bytes = budget_bytes
        self._wal_pages = wal_bytes // _PAGE_BYTES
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
        self._db.execute(f"PRAGMA wal_autocheckpoint={self._wal_pages // 3}")
        if not tables:
            self._db.executescript(_SCHEMA)
        if not self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'released'").fetchone():
            self._db.executescript(_BUDGET_SCHEMA.format(since_s=time.time() if tables else 0))
        (since_s,) = self._db.execute("SELECT coalesce(max(since_s), 0) FROM budget").fetchone()
        self._charged_after_s = float(since_s)

    def _load(self) -> None:
        heads: OrderedDict[str, _Head] = OrderedDict()  # by the time of their last write
        self._released: OrderedDict[str, None] = OrderedDict()
        self._doomed: OrderedDict[str, _Head] = OrderedDict()  # unreadable, and yet to be deleted
        self._last = charged = self._released_bytes = 0
        for row in self._db.execute(_HEADS):
            space, log, nonce, size, count, last, epoch, written_s, released = row
            # SQLite checks neither types nor NOT NULL when it reads.
            if (type(space), type(nonce), type(written_s)) != (str, str, float):
                raise TypeError(f"log {log} has a value of the wrong type")
            epoch = int(epoch) if last else EMPTY_EPOCH
            head = _Head(log, nonce, size, count, last, epoch, written_s)
            self._last = max(self._last, last)
            if space.startswith(_DOOMED):
                self._doomed[space] = head
                continue
            if written_s > self._charged_after_s:
                head.charge = records.LOG_CHARGE_BYTES + size
            heads[space] = head
            charged += head.charge
            if released:
                self._released[space] = None
                self._released_bytes += head.charge
        self._heads, self.charged_bytes = heads, charged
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

    def check_budget(self) -> None:
        """Raises Full if the logs that must be kept leave no room for another."""
        if self.charged_bytes - self._released_bytes >= records.REFUSE_ABOVE * self._budget_bytes:
            raise records.over_budget(self._budget_bytes)

    def create(self, space: str) -> str:
        if space in self._heads:
            raise Stale(f"{space} has a log already")
        self.check_budget()
        nonce, now = secrets.token_hex(12), time.time()
        cursor = self._db.execute("INSERT INTO logs VALUES (NULL, ?, ?, ?)", (space, nonce, now))
        assert cursor.lastrowid is not None
        head = self._heads[space] = _Head(cursor.lastrowid, nonce, 0, 0, 0, EMPTY_EPOCH, now)
        self._charge(space, head, records.LOG_CHARGE_BYTES)
        return head.etag

    def _charge(self, space: str, head: _Head, size: int) -> None:
        head.charge += size
        self.charged_bytes += size
        if space in self._released:
            self._released_bytes += size

    def read(self, space: str) -> Log:
        head = self._head(space)
        # group_concat promises no order, so each record comes with its number.
        (joined,) = self._db.execute(
            _CHAIN + "SELECT group_concat(printf('%016x', id) || hex(data), ' ') "
            "FROM records JOIN chain USING (id)",
            (f"[{head.last}]", -1),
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
            head.count += 1
            self._heads.move_to_end(space)
            self._charge(space, head, len(data))
            results.append(head.etag)
        step = _ROWS_PER_INSERT * _COLUMNS
        for start in range(0, len(values), step):
            chunk = values[start : start + step]
            rows = ",".join(["(?,?,?,?,?,?)"] * (len(chunk) // _COLUMNS))
            self._db.execute(f"INSERT INTO records VALUES {rows}", chunk)
        return results

    def release(self, spaces: Sequence[str]) -> None:
        ids = []
        for space in spaces:
            if (head := self._heads.get(space)) is not None and space not in self._released:
                self._released[space] = None
                self._released_bytes += head.charge
                ids.append(head.id)
        insert = f"INSERT OR REPLACE INTO released SELECT id, nonce FROM logs WHERE id IN {_LISTED}"
        self._db.execute(insert, (json.dumps(ids),))

    def touch(self) -> None:
        """Writes a page, and changes nothing."""
        self._db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")

    def delete(self, space: str, etag: str | None = None) -> None:
        """Removes a log. Of a long one, `trim` deletes the rest."""
        self._head(space, etag)
        self._erase([self._forget(space)])

    def needs_trim(self, disk_is_short: bool) -> bool:
        """A hint, which any thread may ask for."""
        return bool(self._doomed or (self._released and (disk_is_short or self._is_crowded(0))))

    def _is_crowded(self, slack: float) -> bool:
        return self.charged_bytes > (records.EVICT_ABOVE - slack) * self._budget_bytes

    def trim(self, age_s: float = math.inf, disk_is_short: bool = False) -> bool:
        """Deletes a few pages of what should go, and says whether it found any.

        That is the logs that are `age_s` old, and then released ones while room is short.
        """
        cutoff_s, heads, pages = time.time() - age_s, [], 0
        while pages < self._step_pages:
            if self._doomed:
                head = self._doomed.popitem(last=False)[1]
            elif self._heads and next(iter(self._heads.values())).written_s <= cutoff_s:
                head = self._forget(next(iter(self._heads)))
            elif self._released and (disk_is_short or self._is_crowded(0.01)):
                head = self._forget(next(iter(self._released)))
            else:
                break
            heads.append(head)
            pages += head.pages
        if heads:
            self._erase(heads)
        return bool(heads)

    @property
    def _step_pages(self) -> int:
        return max(8, self._wal_pages // 8)

    def _forget(self, space: str) -> _Head:
        head = self._heads.pop(space)
        self._charge(space, head, -head.charge)
        self._released.pop(space, None)
        return head

    def _erase(self, heads: list[_Head]) -> None:
        """Deletes the rows of these logs. Only the last may be long, and it is only shortened."""
        self._lingering = True
        if heads[-1].pages > self._step_pages and heads[-1].count > 1:
            self._shorten(heads[-1])
            heads = heads[:-1]
        ids, lasts = json.dumps([h.id for h in heads]), json.dumps([h.last for h in heads])
        self._db.execute(_CHAIN + "DELETE FROM records WHERE id IN chain", (lasts, -1))
        self._db.execute(f"DELETE FROM logs WHERE id IN {_LISTED}", (ids,))
        self._db.execute(f"DELETE FROM released WHERE log IN {_LISTED}", (ids,))

    def _shorten(self, head: _Head) -> None:
        count = min(head.count - 1, max(1, head.count * self._step_pages // head.pages))
        chain, name = (f"[{head.last}]", count), f"{_DOOMED}{head.nonce}"
        ends = "SELECT min(previous), sum(length(data)) FROM records WHERE id IN chain"
        head.last, size = self._db.execute(_CHAIN + ends, chain).fetchone()
        head.count, head.size = head.count - count, head.size - size
        self._db.execute(_CHAIN + "DELETE FROM records WHERE id IN chain", chain)
        self._db.execute("UPDATE logs SET space = ? WHERE id = ?", (name, head.id))
        self._doomed[name] = head

    def scrub(self) -> None:
        """Has the write-ahead log truncated after this transaction, if it holds deleted records."""
        self._truncate_due = self._lingering

    def keep_within(self, file_bytes: int) -> int:
        """Keeps the file from growing past this size. Returns the bytes that can then be added."""
        pages = max(1, min(file_bytes // _PAGE_BYTES, 2**30))
        (most,) = self._db.execute(f"PRAGMA max_page_count={pages}").fetchone()
        (used,) = self._db.execute(
            "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
        ).fetchone()
        return int(most - used) * _PAGE_BYTES

    def copy_to(self, path: Path) -> None:
        """Writes a copy of the database to a new file. Call it outside `transaction`."""
        self._db.rollback()
        path.touch(mode=0o600)
        self._db.execute("VACUUM INTO ?", (str(path),))

    def close(self) -> None:
        self._db.close()

    def _head(self, space: str, etag: str | None = None) -> _Head:
        head = self._heads.get(space)
        if head is None:
            raise Missing(f"{space} has no log")
        if etag is not None and etag != head.etag:
            raise Stale(f"the log of {space} has changed since that entity tag")
        return head
