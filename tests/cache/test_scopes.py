import asyncio
from pathlib import Path

import pytest

from sdcp.cache.base import Denied, Missing


async def test_the_first_writer_of_a_scope_object_wins(home):
    ref = f"{home.uri}/scopes/a/target_kv-1"
    await home.verifier.put(ref, b"first", 0)
    await home.verifier.put(ref, b"second", 0)
    assert await home.verifier.get(ref) == b"first"
    with pytest.raises(Denied):
        await home.drafter.put(ref, b"third", 0)


async def test_present_answers_for_each_reference(home, away):
    refs = [f"{home.uri}/scopes/{scope}/target_kv-{n}" for scope in "ab" for n in range(2)]
    await home.verifier.put(refs[1], b"kv", 0)
    assert await home.verifier.present(refs) == [False, True, False, False]
    assert await home.verifier.present([]) == []
    for cache, asked in ((home.drafter, refs), (away.verifier, refs), (home.router, refs * 1025)):
        with pytest.raises(Denied):
            await cache.present(asked)


async def test_an_object_is_written_in_place(home):
    ref, data = f"{home.uri}/scopes/a/draft_kv-1", bytes(range(256)) * 5000
    async with home.drafter.writing(ref, len(data), 0) as view:
        await asyncio.to_thread(view.__setitem__, slice(None), data)
        (staged,) = home.files()
        inode = staged.stat().st_ino
        assert await home.drafter.present([ref]) == [False]
    path = Path(await home.drafter.locate(ref))
    assert (path.stat().st_ino, path.read_bytes()) == (inode, data)


async def test_a_failed_write_publishes_nothing(home):
    ref = f"{home.uri}/scopes/a/draft_kv-1"
    with pytest.raises(KeyError):
        async with home.drafter.writing(ref, 10, 0):
            raise KeyError
    with pytest.raises(Missing):
        await home.drafter.locate(ref)
    assert home.files() == []
