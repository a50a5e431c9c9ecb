import asyncio
import sqlite3
import threading
from functools import partial

import cbor2
import pytest

from sdcp.cache.base import Append, Conflict, Denied, Missing, Unavailable
from sdcp.cache.logstore.log_file import LogFile
from tests.support.cache import append, commit, fence, until


@pytest.fixture(params=["embedded", pytest.param("etcd", marks=pytest.mark.full)])
def host_options(request):
    return request.getfixturevalue("etcd").fresh_options() if request.param == "etcd" else {}


async def test_6_8_of_appends_on_one_version_exactly_one_wins(home, near):
    ref = home.ref("log")
    etag = await near.router.create_log(ref)
    records = [commit(1, number) for number in range(1, 5)] + [fence(2), fence(2)]
    writers = [near.verifier, home.verifier] * 2 + [near.router, home.router]
    calls = [append(w, ref, record, etag) for w, record in zip(writers, records, strict=True)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    (winner,) = [index for index, result in enumerate(results) if not isinstance(result, Conflict)]
    assert await near.router.read_log(ref) == (records[winner], results[winner])


async def test_6_8_a_fence_stops_lower_epochs_even_with_a_fresh_tag(home, near):
    ref = home.ref("log")
    etag = await append(near.verifier, ref, commit(1), await near.router.create_log(ref))
    etag = await append(near.router, ref, fence(2), etag)
    for writer, record in ((near.verifier, commit(1, 2)), (near.router, fence(2))):
        with pytest.raises(Conflict, match="epoch 2"):
            await append(writer, ref, record, etag)
    etag = await append(near.verifier, ref, commit(2, 2), etag)
    assert await near.verifier.read_log(ref) == (commit(1) + fence(2) + commit(2, 2), etag)


@pytest.mark.parametrize(
    "record",
    [
        b"",
        b"\xff",
        commit(1) + commit(1, 2),
        commit(1)[:-1],
        commit(1, digest=b"short"),
        cbor2.dumps({"round": 1}),
        cbor2.dumps({"epoch": 1, "round": 1}),
    ],
)
async def test_6_8_a_record_is_a_whole_commit_or_only_an_epoch(home, record):
    etag = await home.router.create_log(home.ref("log"))
    for writer in (home.verifier, home.router):
        with pytest.raises(Denied, match="not a log record"):
            await append(writer, home.ref("log"), record, etag)
    assert (await home.http("verifier", "POST", "log", record, if_match=etag)).status == 400
    assert await home.router.read_log(home.ref("log")) == (b"", etag)


async def test_6_8_a_tag_is_never_reused(home, near):
    ref, tags = home.ref("log"), []
    for _ in range(2):
        tags.append(await near.router.create_log(ref))
        with pytest.raises(Conflict):
            await near.router.create_log(ref)
        for wrong in (*tags[:-1], "*", "", f"W/{tags[-1]}"):
            with pytest.raises(Conflict):
                await append(near.verifier, ref, commit(1), wrong)
        tags.append(await append(near.verifier, ref, commit(1), tags[-1]))
        await near.router.delete(ref)
        with pytest.raises(Missing):
            await append(near.verifier, ref, commit(1, 2), tags[-1])
    assert len(set(tags)) == 4


async def test_each_append_of_a_batch_has_its_own_outcome(home, away):
    refs = [(home if n % 4 == 0 else away).ref("log", f"s{n}") for n in range(800)]
    tags = await asyncio.gather(*map(away.router.create_log, refs))
    good = [Append(ref, commit(1, n + 1), tags[n]) for n, ref in enumerate(refs)]
    bad = [good[1], Append(away.ref("log", "none"), commit(1), '"x"'), good[2]._replace(ref="?")]
    results = await away.verifier.append(good + bad)
    assert [type(result) for result in results[800:]] == [Conflict, Missing, Denied]
    logs = await asyncio.gather(*map(away.router.read_log, refs))
    assert logs == [(sent.record, tag) for sent, tag in zip(good, results, strict=False)]
    assert await away.verifier.append([]) == []


async def test_a_log_survives_a_restart_and_goes_with_its_session(home):
    ref, other = home.ref("log"), home.ref("log", "s2")
    etag = await append(home.router, ref, fence(2**64 - 1), await home.router.create_log(ref))
    other_etag = await append(home.router, other, fence(1), await home.router.create_log(other))
    await home.restart()
    router = await home.connect("router")
    assert await router.read_log(ref) == (fence(2**64 - 1), etag)
    assert (await home.http("router", "DELETE", "log", if_match='"old"')).status == 412
    await router.delete(home.ref(""))
    with pytest.raises(Missing):
        await router.read_log(ref)
    assert await router.read_log(other) == (fence(1), other_etag)


@pytest.mark.parametrize("host_options", ["embedded"], indirect=True)
async def test_a_slow_sync_delays_no_object_and_later_appends_share_one(home, monkeypatch):
    refs = [home.ref("log", f"s{n}") for n in range(20)]
    tags = await asyncio.gather(*map(home.router.create_log, refs))
    release, transactions, transaction = threading.Event(), [], LogFile.transaction

    def slow(file):
        transactions.append(file)
        release.wait(30)
        return transaction(file)

    monkeypatch.setattr(LogFile, "transaction", slow)
    calls = []
    for ref, tag in zip(refs, tags, strict=True):
        calls.append(asyncio.create_task(append(home.verifier, ref, commit(1), tag)))
        await until(lambda: transactions)
        await home.verifier.put(home.ref("target_kv"), b"kv", 0)
    await home.verifier.get(home.ref("target_kv"))
    assert not any(call.done() for call in calls)
    release.set()
    await asyncio.gather(*calls)
    assert len(transactions) == 2


@pytest.mark.parametrize("host_options", ["embedded"], indirect=True)
async def test_an_append_within_the_process_keeps_permissions_and_the_deadline(home, monkeypatch):
    ref, direct = home.ref("log"), {}
    for role in ("verifier", "drafter"):
        direct[role] = await home.connect(role, call_timeout_s=0.5)
        direct[role].appender = partial(home.daemon.append, role)
        await direct[role].close()  # so nothing can go through the socket
    etag = await append(direct["verifier"], ref, commit(1), await home.router.create_log(ref))
    assert await home.router.read_log(ref) == (commit(1), etag)
    with pytest.raises(Denied):
        await append(direct["drafter"], ref, commit(1, 2), etag)
    release, transaction = threading.Event(), LogFile.transaction
    monkeypatch.setattr(LogFile, "transaction", lambda log: release.wait(30) and transaction(log))
    with pytest.raises(Unavailable, match="did not answer"):
        await append(direct["verifier"], ref, commit(1, 2), etag)
    release.set()


@pytest.mark.parametrize("host_options", ["embedded"], indirect=True)
async def test_a_failed_write_is_not_acknowledged_and_the_log_goes_on(home, monkeypatch):
    ref, extend = home.ref("log"), LogFile.extend
    etag = await home.router.create_log(ref)

    def fail_after(file, extensions):
        extend(file, extensions)
        raise sqlite3.OperationalError("database or disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(LogFile, "extend", fail_after)
        with pytest.raises(Unavailable, match="disk is full"):
            await append(home.router, ref, fence(9), etag)
    etag = await append(home.verifier, ref, commit(1), etag)
    assert await home.router.read_log(ref) == (commit(1), etag)
