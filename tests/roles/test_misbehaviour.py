"""A peer that is useless or talks nonsense costs its own sessions some time, and no more."""

import asyncio

import cbor2
import pytest

from sdcp.protocol.problems import Kind, Problem
from sdcp.router.request import Speculation
from sdcp.service.routes import refusal
from tests.support.cache import until
from tests.support.rig import Rig, read, sent
from tests.support.toy import ToyScorer

PROMPT = [4, 6, 6, 9]
TARGET = ToyScorer()


@pytest.mark.parametrize("extensions", [True, False])
async def test_6_9_a_drafter_that_never_proposes_does_not_keep_the_session(tmp_path, extensions):
    async def swallow(request, handle):
        return refusal(Problem(200, "")) if request.path == "assignments" else await handle(request)

    async with Rig(tmp_path, extensions) as rig:
        await rig.router(stall_s=600 if extensions else 0.3, give_up_s=20)
        await rig.verifier(ToyScorer(), proposal_s=0.1 if extensions else 0.8, grace_s=0.05)
        drafter = await rig.drafter(ToyScorer(), intercept=swallow)
        assert await rig.tokens(PROMPT, max_tokens=20) == TARGET.greedy(PROMPT, 20)
        assert len(sent(drafter, "POST", "assignments")) >= 2


async def test_9_what_a_drafter_advertises_is_not_passed_on_unread(rig):
    async def pad(request, handle):
        if request.peer.role == "drafter":
            status = cbor2.loads(request.body)
            status["x_features"].append("padding")
            request = request._replace(body=cbor2.dumps(status))
        return await handle(request)

    (await rig.router()).intercept = pad
    verifier = await rig.verifier(ToyScorer())
    await rig.drafter(ToyScorer())
    await rig.tokens(PROMPT, max_tokens=5)
    features = sent(verifier, "PUT", "drafter")[0]["x_features"]
    assert "control" in features and "padding" not in features


async def test_5_2_an_absurd_round_in_a_verdict_spoils_no_other_session(rig):
    async def spoil(request, handle):
        response = await handle(request)
        if request.path != "x-proposals":
            return response
        replies = cbor2.loads(response.body)
        if not spoilt and len(replies) == 2 and all("round" in reply for reply in replies):
            spoilt.append(replies[0]["session"])
            replies[0]["round"] = 2**64 - 1
        return response._replace(body=cbor2.dumps(replies))

    spoilt = []
    await rig.router(stall_s=600)
    verifier = await rig.verifier(ToyScorer(delay_s=0.01), intercept=spoil, proposal_s=600)
    await rig.drafter(lambda tokens, limit: TARGET.greedy(tokens, 1))
    both = await asyncio.gather(*(rig.generate(PROMPT, max_tokens=60) for _ in range(2)))
    await until(lambda: verifier.metric("sdcp_sessions") == 1)
    assert spoilt
    [finished] = [g for g in both if g.session.id not in spoilt]
    assert await read(finished) == TARGET.greedy(PROMPT, 60)


async def test_5_2_a_drafter_refuses_a_prefix_that_it_could_not_propose_on(rig):
    router = await rig.router()
    await rig.verifier(ToyScorer())
    drafter = await rig.drafter("suffix")
    generation = await rig.generate(PROMPT, max_tokens=5)
    await read(generation)
    await until(lambda: not router.role.generations)
    told = sent(drafter, "POST", "assignments")[0] | {"epoch": 2}
    ref = f"{rig.cache.uri}/sessions/{generation.id}/tokens-wide"
    await router.host.cache.put(ref, cbor2.dumps([32]), 10_000)
    for changes, cause in (
        ({"round": 2**64 - 1}, "out of range"),
        ({"committed": 1, "committed_tokens": ref}, "outside the vocabulary"),
    ):
        with pytest.raises(Problem, match=cause):
            await router.host.call("drafter", "POST", f"{drafter.uri}/assignments", told | changes)


async def test_6_4_under_rule_2_a_refused_draft_is_cut_at_the_cap_and_no_lower(tmp_path):
    async def cap_of_two(request, handle):
        if request.path == "proposals" and len(cbor2.loads(request.body)["tokens"]) > 2:
            return refusal(Problem(Kind.LIMIT, "too long"))
        return await handle(request)

    async with Rig(tmp_path, extensions=False) as rig:
        await rig.router()
        verifier = await rig.verifier(ToyScorer(), intercept=cap_of_two)
        await rig.drafter(TARGET.greedy)
        await rig.tokens(PROMPT, max_tokens=20, speculation=Speculation(rule=2, m_max=5))
        drafts = [p["tokens"] for p in sent(verifier, "POST", "proposals") if p["round"] == 1]
        assert drafts == [TARGET.greedy(PROMPT, length) for length in (5, 4, 3, 2)]


async def test_proposals_with_large_rows_stay_out_of_batches(rig):
    await rig.router()
    verifier = await rig.verifier(ToyScorer(vocab=5000))
    await rig.drafter(ToyScorer(vocab=5000), suffix=False, sparse_top=5000)
    assert len(await rig.tokens(PROMPT, max_tokens=5, sampling={"temperature_milli": 5000})) == 5
    assert verifier.metric("sdcp_spec_decode_num_drafts_total") > 0
    assert not sent(verifier, "POST", "x-proposals")
