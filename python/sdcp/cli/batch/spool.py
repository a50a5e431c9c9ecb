"""A batch's requests, and which of them have an answer, in a temporary database."""

import json
import sqlite3
from collections.abc import Iterable, Iterator

from sdcp.cli.batch.reader import BadLine, Request

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32768;
CREATE TABLE ids (custom_id TEXT PRIMARY KEY, line INT, digest TEXT) WITHOUT ROWID;
CREATE TABLE requests (line INTEGER PRIMARY KEY, custom_id TEXT, route TEXT, body BLOB);
CREATE TABLE bad (line INTEGER PRIMARY KEY, custom_id TEXT, code TEXT, message TEXT);
CREATE TABLE answered (line INTEGER PRIMARY KEY);
"""


class Spool:
    """A copy of the input on disk, so that memory is bounded and a later edit changes nothing.

    Ids are stored as JSON, since SQLite takes no lone surrogate. Raises `sqlite3.Error`.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # its file has no name, so even SIGKILL leaves none behind
        self._db.executescript(_TABLES)
        self.lines = self.bad = self.answered = 0

    def close(self) -> None:
        self._db.close()

    @property
    def unanswered(self) -> int:
        return self.lines - self.bad - self.answered

    def fill(self, entries: Iterable[Request | BadLine]) -> None:
        """Stores the lines. A custom_id belongs to the first line that has it."""
        for entry in entries:
            self.lines += 1
            if entry.custom_id is not None and (owner := self._claim(entry)) != entry.line:
                message = f"line {owner} has the custom_id {json.dumps(entry.custom_id)} too"
                # It has no id in the output, where it could be taken for the other line's result.
                entry = BadLine(entry.line, None, "duplicate_custom_id", message)
            table = "bad" if isinstance(entry, BadLine) else "requests"
            row = (entry.line, json.dumps(entry.custom_id), *entry[2:])
            self._db.execute(f"INSERT INTO {table} VALUES (?, ?, ?, ?)", row)
            self.bad += table == "bad"

    def _claim(self, entry: Request | BadLine) -> int:
        key, digest = json.dumps(entry.custom_id), getattr(entry, "digest", None)
        row = (key, entry.line, digest)
        if self._db.execute("INSERT OR IGNORE INTO ids VALUES (?, ?, ?)", row).rowcount:
            return entry.line
        return int(
            self._db.execute("SELECT line FROM ids WHERE custom_id = ?", [key]).fetchone()[0]
        )

    def find(self, custom_id: str) -> tuple[int, str | None] | None:
        """The line that has this id, and its digest unless it is bad."""
        query = "SELECT line, digest FROM ids WHERE custom_id = ?"
        row = self._db.execute(query, [json.dumps(custom_id)]).fetchone()
        return row and (row[0], row[1])

    def mark_answered(self, line: int) -> None:
        query = "INSERT OR IGNORE INTO answered VALUES (?)"
        self.answered += self._db.execute(query, [line]).rowcount

    def bad_lines(self) -> Iterator[BadLine]:
        for line, custom_id, code, message in self._db.execute("SELECT * FROM bad ORDER BY line"):
            yield BadLine(line, json.loads(custom_id), code, message)

    def requests(self) -> Iterator[Request]:
        """Those without an answer, in order."""
        query = "SELECT * FROM requests WHERE line NOT IN answered ORDER BY line"
        for line, custom_id, route, body in self._db.execute(query):
            yield Request(line, json.loads(custom_id), route, body)
