"""An exception in a forward pass costs no more than the session that causes it."""

import asyncio

import pytest

from sdcp.router.request import GenerationFailed
from tests.support.rig import Rig, read
from tests.support.toy import ToyScorer

PROMPTS = [[first] * 12 for first in range(1, 7)]
COUNT = 30
GREEDY = [ToyScorer().greedy(prompt, COUNT) for prompt in PROMPTS]


class Failing(ToyScorer):
    def __init__(self, fails, **options):
        super().__init__(**options)
        self.fails = fails
        self.failed = []  # how many jobs each failed pass had

    def score(self, jobs):
        logits = super().score(jobs)
        if self.fails(self, jobs):
            self.failed.append(len(jobs))
            raise RuntimeError("out of memory")
        return logits


async def together(rig, scorer, prompts):
    scorer.gate.clear()
    generations = [await rig.generate(prompt, max_tokens=COUNT) for prompt in prompts]
    scorer.gate.set()
    return generations


@pytest.mark.parametrize("drafted", [True, False])
async def test_the_others_in_the_batch_go_on(rig, drafted):
    def poisoned(scorer, jobs):
        return any(scorer.sequences[job.sequence][0] == 9 for job in jobs)

    await rig.router()
    await rig.verifier(scorer := Failing(poisoned))
    if drafted:
        await rig.drafter(ToyScorer(noise=1))
    *others, culprit = await together(rig, scorer, [*PROMPTS, [9] * 12])
    assert await asyncio.gather(*map(read, others)) == GREEDY
    with pytest.raises(GenerationFailed, match="out of memory"):
        await read(culprit)
    assert scorer.failed[0] > 1


async def test_sessions_finish_on_an_engine_that_fails_every_batch_and_is_short_of_kv(rig):
    await rig.router()
    await rig.verifier(scorer := Failing(lambda _, jobs: len(jobs) > 1, blocks=24))
    assert await asyncio.gather(*map(read, await together(rig, scorer, PROMPTS))) == GREEDY
    assert scorer.failed


@pytest.mark.parametrize("extensions", [True, False])
async def test_a_session_leaves_an_engine_that_has_broken(tmp_path, extensions):
    async with Rig(tmp_path, extensions) as rig:
        router = await rig.router()
        await rig.verifier(scorer := Failing(lambda s, _: len(s.passes) > 15), grace_s=0.1)
        scorer.gate.clear()
        generation = await rig.generate(PROMPTS[0], max_tokens=COUNT)
        await rig.verifier(ToyScorer(), grace_s=0.1)
        scorer.gate.set()
        assert await read(generation) == GREEDY[0]
        assert scorer.failed and router.metric("sdcp_failovers_total") == 1
