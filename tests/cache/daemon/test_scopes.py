import pytest

from sdcp.cache.base import Denied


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
