"""The log stores' budget, and the embedded one's file."""

import asyncio
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from sdcp.cache.base import Full, Missing, Unavailable
from sdcp.cache.logstore import embedded
from sdcp.cache.logstore.embedded import EmbeddedLogs
from sdcp.cache.logstore.etcd.logs import EtcdLogs
from sdcp.cache.logstore.log_file import LogFile
from sdcp.cache.options import CacheOptions
from sdcp.cache.records import LOG_CHARGE_BYTES, LogWrite, inspect
from sdcp.errors import SdcpError
from tests.support.cache import commit

FIXTURE = Path(__file__).parents[2] / "fixtures/commit-log-v1.sqlite"
BUDGET = 20 * LOG_CHARGE_BYTES
LONG_S = 3600


@pytest.fixture
def path(tmp_path):
    return tmp_path / "logs" / "commit-log.sqlite"


@pytest.fixture
def reopen(path, stack):
    async def reopen(budget=BUDGET):
        path.parent.mkdir(exist_ok=True)
        stack.push_async_callback(close, store := await EmbeddedLogs.open(path, budget))
        return store

    async def close(store):
        with suppress(RuntimeError):  # the test has closed it
            await store.close()

    return reopen


@pytest.fixture(params=["embedded", pytest.param("etcd", marks=pytest.mark.full)])
async def store(request, reopen, stack, tmp_path):
    if request.param == "embedded":
        return await reopen()
    options = request.getfixturevalue("etcd").fresh_options()
    store = EtcdLogs(CacheOptions("https://a", tmp_path, tmp_path, log_bytes=BUDGET, **options))
    stack.push_async_callback(store.close)
    await sweep(store)
    return store


async def sweep(store):
    if isinstance(store, EtcdLogs):
        await store._sweep(0)
    else:
        await store.expire(LONG_S)


async def held(store, spaces):
    async def has(space):
        with suppress(Missing):
            return await store.read(space) is not None

    return [space for space in spaces if await has(space)]


async def fill(store, names, release):
    for space in (spaces := [f"sessions/{name}" for name in names]):
        etag = await store.create(space)
        await store.extend([LogWrite(space, etag, commit(1), inspect(commit(1)))])
        if release:
            await store.release(space)
        await sweep(store)
        await asyncio.sleep(0.002)  # etcd's times are in milliseconds
    return spaces


async def test_released_logs_give_way_the_oldest_first_and_no_other_does(store):
    kept = await fill(store, "abcde", release=False)
    released = await fill(store, range(40), release=True)
    assert await held(store, kept) == kept
    assert await held(store, released) == released[-10:]
    assert store.charged_bytes <= 0.8 * BUDGET


async def test_a_store_of_logs_that_must_stay_refuses_new_ones_and_takes_appends(store):
    kept = await fill(store, range(18), release=False)
    for call in (store.create("sessions/more"), store.probe()):
        with pytest.raises(Full, match=r"raise cache\.log_bytes"):
            await call
    write = LogWrite(kept[0], (await store.read(kept[0])).etag, commit(1, 2), inspect(commit(1, 2)))
    assert isinstance((await store.extend([write]))[0], str)
    await store.release(kept[1])
    await sweep(store)
    await store.probe()
    await store.create("sessions/more")


async def test_a_release_outlives_a_restart(reopen):
    store = await reopen(10 * BUDGET)
    released, kept = await fill(store, range(15), True), await fill(store, "abcdefghijklmno", False)
    await store.close()
    await sweep(store := await reopen())
    assert await held(store, released + kept) == kept


async def test_the_logs_of_the_first_release_do_not_fill_the_budget(path, reopen):
    path.parent.mkdir()
    shutil.copy(FIXTURE, path)
    await (await reopen(LOG_CHARGE_BYTES)).close()
    store = await reopen(LOG_CHARGE_BYTES)
    await store.create("sessions/new")
    assert len(store) == 4


def test_a_long_log_goes_in_small_steps_that_each_leave_a_sound_file(tmp_path):
    path, steps = tmp_path / "log.sqlite", 0
    with closing(LogFile(path)) as file, file.transaction():
        etags = {space: file.create(space) for space in ("sessions/long", "sessions/other")}
        for _ in range(100):
            writes = [LogWrite(s, etag, commit(1), inspect(commit(1))) for s, etag in etags.items()]
            etags = dict(zip(etags, file.extend(writes), strict=True))
    with closing(LogFile(path, wal_bytes=0)) as file, file.transaction():
        file.delete("sessions/long")
    while True:
        with closing(LogFile(path, wal_bytes=0)) as file, file.transaction():
            assert len(file) == 1 and file.read("sessions/other").records == commit(1) * 100
            if not file.trim():
                break
        steps += 1
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT count(*) FROM records").fetchone() == (100,)
        assert db.execute("SELECT space FROM logs").fetchall() == [("sessions/other",)]
    assert steps > 10


async def test_a_removed_file_is_written_again_and_a_replaced_one_is_reported(
    path, reopen, monkeypatch
):
    monkeypatch.setattr(embedded, "PROBE_WRITE_S", 0)
    store = await reopen()
    before = await fill(store, "a", False)
    shutil.rmtree(path.parent)
    await store.probe()
    after = await fill(store, "b", False)
    await store.close()
    store = await reopen()
    assert await held(store, before + after) == before + after
    Path(shutil.copy(FIXTURE, path.with_name("other"))).replace(path)
    with pytest.raises(Unavailable, match="was replaced: restart"):
        await store.probe()


async def test_a_cut_file_comes_with_advice(path, reopen):
    store = await reopen()
    await fill(store, "abc", False)
    await store.close()
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(SdcpError, match=r"is damaged.*move it and its -wal file away"):
        await reopen()
