"""Self-decoding with several steps in a pass. A toy model stands in for one on a device."""

import asyncio

import numpy as np
import pytest

from sdcp._native import wire
from sdcp.router.request import GenerationFailed, Speculation
from tests.support.rig import read
from tests.support.toy import PickingScorer, ToyScorer

MODEL, PROMPT = ToyScorer(), [3, 1, 4]
SEEDED = {"sampling": {"seed": 7, "temperature_milli": 1500, "top_k": 9}}


def positions(scorer):
    return sum(len(job.tokens) for jobs in scorer.passes for job in jobs)


async def records(rig, generation):
    log = await rig.router_node.host.cache.read_log(f"{rig.cache.uri}/sessions/{generation.id}/log")
    return [record for record in wire.decode_sequence("record", log.records) if "round" in record]


@pytest.mark.parametrize("request_", [{}, SEEDED], ids=["rule 1", "rule 192"])
async def test_6_5_each_token_is_the_targets_and_a_round_of_its_own(rig, request_):
    await rig.router()
    plain = await rig.verifier(ToyScorer())
    expected = await rig.tokens(PROMPT, max_tokens=100, **request_)
    await plain.kill()
    await rig.verifier(scorer := PickingScorer(), multi_step_s=1)
    scorer.passes.clear()
    assert (
        await read(generation := await rig.generate(PROMPT, max_tokens=100, **request_)) == expected
    )
    assert [record["emitted"] for record in await records(rig, generation)] == [
        [t] for t in expected
    ]
    assert max(scorer.drafts) == 16 and sum(scorer.drafts) > 90
    assert positions(scorer) == len(PROMPT) + 99


async def test_a_pass_has_the_steps_that_fit_in_its_time(rig):
    await rig.router()
    await rig.verifier(scorer := PickingScorer(delay_s=0.01), multi_step_s=0.04)
    assert await rig.tokens(PROMPT, max_tokens=40) == MODEL.greedy(PROMPT, 40)
    assert 0 < max(scorer.drafts) <= 4


async def test_the_steps_of_all_sessions_fit_in_the_rows_of_a_pass(rig, monkeypatch):
    monkeypatch.setattr("sdcp.runner.scheduler._LOGITS_BYTES", 0)  # which leaves 65 rows
    await rig.router()
    await rig.verifier(scorer := PickingScorer(delay_s=0.002), multi_step_s=1)
    prompts = [[n] for n in range(8)]
    outputs = await asyncio.gather(*(rig.tokens(prompt, max_tokens=100) for prompt in prompts))
    assert outputs == [MODEL.greedy(prompt, 100) for prompt in prompts]
    assert scorer.drafts.count(65 // 8) > 8 * 4


async def test_no_pass_follows_a_stop_token(rig):
    expected = MODEL.greedy(PROMPT, 100)
    end = max(map(expected.index, set(expected))) + 1
    await rig.router()
    await rig.verifier(scorer := PickingScorer(), multi_step_s=1)
    tokens = await rig.tokens(PROMPT, max_tokens=1000, stop_tokens=(expected[end - 1],))
    assert tokens == expected[:end] and end > 20
    assert end - 4 < sum(scorer.drafts) < end + 16


@pytest.mark.parametrize(
    ("options", "request_"),
    [
        ({"multi_step_s": 0}, {}),
        ({}, {"options": {"logprobs": 1}}),
        ({}, {"options": {"bias_tokens": [7], "bias_milli": [900]}}),
        ({}, {"speculation": Speculation(rule=2), **SEEDED}),
    ],
    ids=["turned off", "logprobs", "a processor", "rule 2"],
)
async def test_what_needs_the_logits_goes_step_by_step(rig, options, request_):
    await rig.router()
    await rig.verifier(scorer := PickingScorer(), **options)
    assert len(await rig.tokens(PROMPT, max_tokens=30, **request_)) == 30
    assert not scorer.drafts


async def test_no_pass_of_several_steps_holds_up_a_session_that_cannot_join_it(rig):
    await rig.router()
    await rig.verifier(scorer := PickingScorer(delay_s=0.001), multi_step_s=0.01)
    other, during = [], []

    async def beside():
        generation = await rig.generate([5], max_tokens=60, options={"logprobs": 1})
        async for chunk in generation:
            other.extend(chunk.tokens)
            during.extend([len(scorer.drafts)] if len(other) < 50 else [])

    tokens = await read(await rig.generate(PROMPT, max_tokens=400), {30: beside})
    assert (tokens, other) == (MODEL.greedy(PROMPT, 400), MODEL.greedy([5], 60))
    assert 0 < during[0] == during[-1] < len(scorer.drafts)


async def test_6_6_a_policy_takes_back_the_tokens_that_were_picked_for_its_rounds(rig):
    await rig.router()
    await rig.verifier(scorer := PickingScorer(delay_s=0.002), multi_step_s=0.02)
    hot = {"temperature_milli": 5000}
    generation = await rig.generate(PROMPT, max_tokens=300, sampling=hot)
    from_rounds = []

    async def cool():
        from_rounds.append(await generation.update_sampling({**hot, "top_k": 1}))

    tokens = await read(generation, {20: cool})
    before = from_rounds[0] - 1
    assert tokens[before:] == MODEL.greedy(PROMPT + tokens[:before], 300 - before)
    assert tokens[before - 8 : before] != MODEL.greedy(PROMPT + tokens[: before - 8], 8)
    assert sum(scorer.drafts) > 290


async def test_a_drafter_takes_over_a_session_that_is_ahead_and_gives_it_back(rig):
    await rig.router(always_speculate=True)
    verifier = await rig.verifier(scorer := PickingScorer(delay_s=0.001), multi_step_s=0.01)
    await rig.drafter(ToyScorer(sign=-1), suffix=False)
    assert await rig.tokens(PROMPT, max_tokens=400) == MODEL.greedy(PROMPT, 400)
    assert verifier.metric("sdcp_escalations_total", action="self_decode") > 1
    assert sum(scorer.drafts) > 150


async def test_sessions_that_lose_their_kv_go_on(rig):
    await rig.router()
    verifier = await rig.verifier(scorer := PickingScorer(blocks=260), multi_step_s=1)
    prompts = [[n, 1] for n in range(3)]
    outputs = await asyncio.gather(*(rig.tokens(prompt, max_tokens=600) for prompt in prompts))
    assert outputs == [MODEL.greedy(prompt, 600) for prompt in prompts]
    assert verifier.metric("sdcp_kv_preemptions") > 0 and scorer.drafts


async def test_an_engine_that_fails_only_in_such_passes_is_not_asked_again_at_once(rig):
    class Failing(PickingScorer):
        def score_drafting(self, jobs):
            super().score_drafting(jobs)
            raise RuntimeError("out of memory")

    await rig.router()
    await rig.verifier(scorer := Failing(delay_s=0.005))
    assert await rig.tokens(PROMPT, max_tokens=100) == MODEL.greedy(PROMPT, 100)
    assert len(scorer.drafts) == 1


async def test_nothing_is_committed_from_an_unusable_row(rig):
    class Overflowing(PickingScorer):
        def logits(self, tokens):
            return super().logits(tokens) * (np.nan if len(tokens) == len(PROMPT) + 25 else 1)

    await rig.router()
    await rig.verifier(scorer := Overflowing(), multi_step_s=1)
    generation = await rig.generate(PROMPT, max_tokens=100)
    with pytest.raises(GenerationFailed, match="logits are unusable"):
        await read(generation)
    committed = [token for record in await records(rig, generation) for token in record["emitted"]]
    assert committed == MODEL.greedy(PROMPT, 25) and scorer.drafts
