"""Work, counted and not timed, grows no faster than the job. bench/growth.py has the times."""

import asyncio

from sdcp.engine.scheduler import Scheduler
from tests.support.rig import read
from tests.support.toy import ToyScorer


async def test_a_pass_looks_at_only_the_head_of_a_long_line_of_prompts(rig, monkeypatch):
    sessions, looks, plan = 200, {}, Scheduler.plan

    def counted(scheduler, wants):
        wants = list(wants)
        looks.setdefault(scheduler, []).append(len(wants))
        return plan(scheduler, wants)

    monkeypatch.setattr(Scheduler, "plan", counted)
    target, draft = ToyScorer(), ToyScorer()
    await rig.router()
    await rig.verifier(target, prefill_tokens=64)
    await rig.drafter(draft, prefill_tokens=64, suffix=False)
    target.gate.clear()
    draft.gate.clear()
    prompts = [[n % 32, n // 32] * 64 for n in range(sessions)]
    generations = await asyncio.gather(*(rig.generate(each, max_tokens=1) for each in prompts))
    target.gate.set()
    draft.gate.set()
    assert await asyncio.gather(*map(read, generations)) == [target.greedy(p, 1) for p in prompts]
    assert len(looks) == 2
    for scheduler, counts in looks.items():
        assert len(counts) > sessions and sum(counts) < 1.2 * scheduler.shortlist * len(counts)
