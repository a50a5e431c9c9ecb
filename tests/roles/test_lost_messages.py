"""A lost drafter or message leaves the output of an undisturbed run (section 6.9)."""

import asyncio

import cbor2
import pytest

from sdcp._native import wire
from sdcp.protocol.problems import Problem
from sdcp.service.routes import refusal
from tests.support.cache import until
from tests.support.recovery import (
    GREEDY,
    PROMPT,
    slow,
)
from tests.support.rig import Rig, read, sent
from tests.support.toy import ToyScorer


@pytest.mark.parametrize("spare", [True, False])
async def test_6_9_a_dead_drafter_is_replaced_long_before_its_status_lapses(rig, spare):
    await rig.router()
    verifier = await rig.verifier(slow(), proposal_s=600)
    first = await rig.drafter(ToyScorer(noise=0.7), ttl_ms=600_000)
    generation = await rig.generate(PROMPT, max_tokens=4000)
    second = await rig.drafter(ToyScorer(noise=0.7)) if spare else None
    await first.kill()
    committed = verifier.metric("sdcp_committed_tokens_total")
    tokens = []
    async for chunk in generation:
        tokens += chunk.tokens
        if len(tokens) > committed + 50:
            break
    assert tokens == ToyScorer().greedy(PROMPT, len(tokens))
    if spare:
        assert sent(second, "POST", "assignments")[0]["committed"] >= committed
    else:
        assert verifier.metric("sdcp_self_decoded_tokens_total") > 0


async def test_6_9_a_drafter_whose_status_lapses_loses_its_sessions(tmp_path):
    async with Rig(tmp_path, extensions=False) as rig:
        await rig.router()
        await rig.verifier(slow(), proposal_s=600)
        first = await rig.drafter(ToyScorer(noise=0.7), ttl_ms=600)
        generations = [await rig.generate(PROMPT, max_tokens=400) for _ in range(3)]
        await until(lambda: first.metric("sdcp_sessions") == 3)
        await first.kill()
        second = await rig.drafter(ToyScorer(noise=0.7))
        expected = ToyScorer().greedy(PROMPT, 400)
        assert await asyncio.gather(*map(read, generations)) == [expected] * 3
        assert len({a["session"] for a in sent(second, "POST", "assignments")}) == 3


@pytest.mark.parametrize("watchdog", ["verifier", "router"])
async def test_6_9_a_lost_assignment_does_not_hang_the_session(rig, watchdog):
    await rig.router(stall_s=0.3 if watchdog == "router" else 600)
    await rig.verifier(ToyScorer(), proposal_s=0.3 if watchdog == "verifier" else 600)
    drafter = await rig.drafter(ToyScorer())

    async def swallow_first(request, handle):
        if request.path == "assignments" and not sent(drafter, "POST", "assignments"):
            return refusal(Problem(200, "taken, and forgotten"))
        return await handle(request)

    drafter.intercept = swallow_first
    assert await rig.tokens(PROMPT, max_tokens=30) == GREEDY[:30]
    assert len(sent(drafter, "POST", "assignments")) >= 2


@pytest.mark.parametrize("extensions", [True, False])
async def test_6_9_lost_replies_of_every_kind_lose_and_repeat_nothing(tmp_path, extensions):
    async def lose_every_third(request, handle):
        response = await handle(request)
        if request.path == "sessions" or request.path.endswith("status"):
            return response
        counts[request.path] = counts.get(request.path, 0) + 1
        return refusal(Problem(503, "lost")) if counts[request.path] % 3 == 1 else response

    counts = {}
    async with Rig(tmp_path, extensions) as rig:
        router = await rig.router()
        verifier = await rig.verifier(ToyScorer())
        await rig.drafter(ToyScorer(noise=0.7))
        router.intercept = verifier.intercept = lose_every_third
        assert await rig.tokens(PROMPT, max_tokens=60) == GREEDY[:60]
        assert verifier.metric("sdcp_committed_tokens_total") == 60


async def test_6_3_a_drafter_with_a_stale_assignment_resynchronises(rig):
    await rig.router()
    verifier = await rig.verifier(slow())
    generation = await rig.generate(PROMPT, max_tokens=4000)
    await until(lambda: verifier.metric("sdcp_committed_tokens_total") > 5)

    async def rewind(request, handle):
        if request.path == "assignments":
            told = cbor2.loads(request.body)
            start = wire.chain_start(wire.contract_digest(told["contract"]), PROMPT)
            told |= {"round": 0, "committed": 0, "digest": start}
            request = request._replace(body=cbor2.dumps(told))
        return await handle(request)

    await rig.drafter(ToyScorer(), intercept=rewind)
    await until(lambda: verifier.metric("sdcp_spec_decode_num_accepted_tokens_total") > 20)
    assert verifier.metric("sdcp_stale_base_rejections_total") == 1
    async for chunk in generation:
        assert chunk.tokens == ToyScorer().greedy(PROMPT, len(chunk.tokens))
        break
