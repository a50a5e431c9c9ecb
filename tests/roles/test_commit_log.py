"""Each round is logged once, before its release, whatever the log store does (section 6.8)."""

import asyncio

import pytest

from sdcp.cache.base import Append, Unavailable
from sdcp.router.request import GenerationFailed, NotReady
from tests.support.cache import fence, until
from tests.support.recovery import (
    COUNT,
    GREEDY,
    PROMPT,
    FaultyCache,
    log_ref,
    records,
    slow,
)
from tests.support.rig import read, sent
from tests.support.toy import ToyScorer


async def test_6_8_lost_appends_and_lost_acknowledgements_commit_each_round_once(rig):
    async def flaky(number, append):
        if number % 7 == 0:
            return [Unavailable("never sent")]
        result = await append()
        return [Unavailable("acknowledgement lost")] if number % 5 == 0 else result

    router = await rig.router()
    await rig.verifier(ToyScorer(), wrap_cache=FaultyCache(flaky))
    await rig.drafter(ToyScorer(noise=0.7))
    generation = await rig.generate(PROMPT, max_tokens=COUNT, sampling={})
    tokens = await read(generation)
    written = await records(rig, generation)
    assert [r["round"] for r in written] == list(range(1, len(written) + 1))
    assert [token for r in written for token in r["emitted"]] == tokens
    assert len(written) > 10 and router.metric("sdcp_failovers_total") == 0


async def test_6_3_nothing_is_released_before_its_append_succeeds(rig):
    held, go_on = asyncio.Event(), asyncio.Event()

    async def stall(_number, append):
        held.set()
        await go_on.wait()
        return await append()

    router = await rig.router()
    verifier = await rig.verifier(ToyScorer(), wrap_cache=FaultyCache(stall), poll_s=0.1)
    await rig.drafter(ToyScorer())
    generation = await rig.generate(PROMPT, max_tokens=20)
    await held.wait()
    url = f"{verifier.uri}/sessions/{generation.id}/output"
    assert (await router.host.call("verifier", "GET", url, reply="output"))["tokens"] == []
    assert not sent(verifier, "POST", "proposals") and not sent(router, "POST", "x-outputs")
    go_on.set()
    assert await read(generation) == GREEDY[:20]


async def test_6_3_self_decoding_scores_the_next_token_while_its_append_is_in_flight(rig):
    async def wait_for_the_next_pass(number, append):
        if number < 20:
            await until(lambda: max(map(len, target.sequences.values())) == len(PROMPT) + number)
            assert verifier.metric("sdcp_committed_tokens_total") == number - 1
        return await append()

    await rig.router()
    target = ToyScorer()
    verifier = await rig.verifier(target, wrap_cache=FaultyCache(wait_for_the_next_pass))
    target.passes.clear()
    assert await rig.tokens(PROMPT, max_tokens=20) == GREEDY[:20]
    assert len(target.passes) == 20


async def test_6_8_a_lost_log_fails_the_session_and_is_not_made_anew(rig):
    router = await rig.router()
    await rig.verifier(slow())
    generation = await rig.generate(PROMPT, max_tokens=COUNT)
    with pytest.raises(GenerationFailed, match="commit log"):
        await read(generation, {5: lambda: router.host.cache.delete(log_ref(rig, generation))})
    await until(lambda: not router.role.generations)
    assert rig.cache.role.stats().logs == 0


async def test_6_8_a_verifier_appends_only_on_the_tag_of_its_own_last_record(rig):
    class Watching(FaultyCache):
        async def append(self, appends):
            if len(tags) == 5:
                _, etag = await router.host.cache.read_log(appends[0].ref)
                await router.host.cache.append([Append(appends[0].ref, fence(2), etag)])
            results = await self._cache.append(appends)
            tags.append((appends[0].etag, results[0]))
            return results

    tags = []
    router = await rig.router()
    verifier = await rig.verifier(ToyScorer(), wrap_cache=Watching(None))
    await rig.generate(PROMPT, max_tokens=COUNT)
    await until(lambda: verifier.metric("sdcp_sessions") == 0)
    # The tag alone stops it, so it would stop on a cache that knows nothing of epochs too.
    assert [used for used, _ in tags[1:]] == [given for _, given in tags[:5]]
    assert verifier.metric("sdcp_committed_tokens_total") == 5


@pytest.mark.parametrize(("away_s", "served"), [(20, True), (40, False)])
async def test_a_new_request_waits_for_its_routers_cache_daemon(rig, away_s, served):
    skipped_s = 0

    def restarting(cache):
        create_log = cache.create_log

        async def late(ref):
            nonlocal skipped_s
            if skipped_s:
                return await create_log(ref)
            skipped_s = away_s
            raise Unavailable("no cache daemon answers")

        cache.create_log = late
        return cache

    router = await rig.router(wrap_cache=restarting)
    await rig.verifier(ToyScorer(), ttl_ms=600_000)
    clock = router.host.now
    object.__setattr__(router.host, "now", lambda: clock() + skipped_s)
    if served:
        assert await rig.tokens(PROMPT, max_tokens=5) == GREEDY[:5]
    else:
        with pytest.raises(NotReady, match="no cache daemon answers"):
            await rig.tokens(PROMPT, max_tokens=5)
