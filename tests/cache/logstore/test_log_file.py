import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from sdcp.cache.base import Conflict, Unavailable
from sdcp.cache.logstore import log_file
from sdcp.cache.logstore.embedded import EmbeddedLogs
from sdcp.cache.logstore.log_file import LogFile
from sdcp.cache.records import LogWrite, inspect
from sdcp.errors import SdcpError
from tests.support.cache import commit, fence

FIXTURE = Path(__file__).parents[2] / "fixtures/commit-log-v1.sqlite"


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(FIXTURE, tmp_path))


def add(file, space, record):
    (result,) = file.extend([LogWrite(space, file.read(space).etag, record, inspect(record))])
    return result


def test_version_1_opens_with_its_records_and_fences(path):
    with closing(LogFile(path)) as file, file.transaction():
        records = commit(1) + commit(1, 2) + fence(2)
        assert file.read("sessions/fenced") == (records, '"347396db239f5c495e487523-164"')
        assert file.read("sessions/other").records == commit(1)
        assert file.read("sessions/empty").records == b""
        assert isinstance(add(file, "sessions/fenced", commit(1, 3)), Conflict)
        add(file, "sessions/fenced", commit(2, 3))
        assert file.read("sessions/fenced").records == records + commit(2, 3)


@pytest.mark.parametrize(
    ("pragma", "message"),
    [("user_version = 2", "format 2.*upgrade"), ("application_id = 7", "not a commit log")],
)
def test_a_newer_or_foreign_file_is_refused_untouched(path, pragma, message):
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA {pragma}")
    before = path.read_bytes()
    with pytest.raises(SdcpError, match=message):
        LogFile(path)
    assert path.read_bytes() == before


async def test_a_damaged_file_is_named(path):
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(SdcpError, match=path.name):
        await EmbeddedLogs.open(path)


@pytest.mark.parametrize("epoch", ["'one'", "x'ff'"])
async def test_a_file_with_a_damaged_value_is_named(path, epoch):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(f"UPDATE records SET epoch = {epoch}")
    with pytest.raises(SdcpError, match=f"{path.name} is damaged"):
        await EmbeddedLogs.open(path)


@pytest.mark.parametrize("value", ["NULL", "7", "x'ff'"])
@pytest.mark.parametrize("column", ["space", "nonce", "created_s"])
async def test_a_file_with_a_value_of_the_wrong_type_is_named(path, column, value):
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"ALTER TABLE logs DROP COLUMN {column}")
        db.execute(f"ALTER TABLE logs ADD COLUMN {column} DEFAULT {value}")
    with pytest.raises(SdcpError, match=f"{path.name} is damaged .*wrong type"):
        await EmbeddedLogs.open(path)


def test_retention_runs_from_the_last_write(path):
    with closing(LogFile(path)) as file, file.transaction():
        add(file, "sessions/other", commit(1, 2))
    with closing(LogFile(path)) as file, file.transaction():
        file.trim(600)
        assert len(file) == 1
        assert file.read("sessions/other").records == commit(1) + commit(1, 2)


def test_a_deleted_record_is_in_no_file_after_the_next_expiry(path):
    def on_disk():
        return any(commit(1, 77) in file.read_bytes() for file in path.parent.iterdir())

    with closing(LogFile(path)) as file:
        with file.transaction():
            add(file, "sessions/other", commit(1, 77))
        assert on_disk()
        with file.transaction():
            file.delete("sessions/other")
            file.scrub()
        assert not on_disk()


def test_logs_are_bounded_in_size(path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_LOG_BYTES", len(commit(1)))
    with closing(LogFile(path)) as file, file.transaction():
        assert isinstance(add(file, "sessions/empty", commit(1)), str)
        assert isinstance(add(file, "sessions/empty", fence(2)), Unavailable)
