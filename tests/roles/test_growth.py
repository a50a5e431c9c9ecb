"""Work, counted and not timed, grows no faster than the job. bench/growth.py has the times."""

import asyncio

import pytest

from sdcp.router import contract
from sdcp.router.request import GenerationFailed
from sdcp.runner.scheduler import Scheduler
from tests.support.rig import read, sent
from tests.support.toy import ToyScorer


async def test_a_pass_looks_at_only_the_head_of_a_long_line_of_prompts(rig, monkeypatch):
    sessions, looks, plan = 150, {}, Scheduler.plan

    def counted(scheduler, wants, *limits):
        wants = list(wants)
        looks.setdefault(scheduler, []).append(len(wants))
        return plan(scheduler, wants, *limits)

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


async def test_assignments_to_a_useless_drafter_carry_a_bounded_multiple_of_the_output(
    rig, monkeypatch
):
    monkeypatch.setattr(contract, "_SELF_DECODE_TOKENS", 2)
    count, held = 600, []

    async def count_objects(request, handle):
        held.append(rig.cache.role.stats().objects)
        return await handle(request)

    await rig.router()
    await rig.verifier(ToyScorer())
    drafter = await rig.drafter(ToyScorer(sign=-1), suffix=False, intercept=count_objects)
    assert await rig.tokens([1], max_tokens=count) == ToyScorer().greedy([1], count)
    carried = [assignment["committed"] for assignment in sent(drafter, "POST", "assignments")]
    assert len(carried) > 10 and sum(carried) < 10 * count  # 37 times, at a fixed interval
    assert max(held) <= 2


async def test_a_session_that_fills_its_log_fails_at_once_with_the_cause(rig, monkeypatch):
    for module in ("sdcp.verifier.opening", "sdcp.cache.logstore.log_file"):
        monkeypatch.setattr(f"{module}.MAX_LOG_BYTES", 4000)
    monkeypatch.setattr("sdcp.verifier.session._LOG_RESERVE_BYTES", 500)
    router = await rig.router()
    await rig.verifier(ToyScorer())
    with pytest.raises(GenerationFailed, match="limit of 4000 bytes"):
        await rig.tokens([1], max_tokens=100)
    assert router.metric("sdcp_failovers_total") == 0
