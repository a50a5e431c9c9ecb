"""Drafters and verifiers join and leave while requests run."""

import asyncio
import itertools
from concurrent.futures import Future
from contextlib import asynccontextmanager

import pytest

from sdcp.engine.base import EngineLost
from tests.support.cache import until
from tests.support.rig import read
from tests.support.toy import ToyScorer

TOKENS = 30


def scorer(**options):
    return ToyScorer(delay_s=0.004, **options)


@asynccontextmanager
async def steady_load(rig, clients=3):
    """Every request must succeed with the target's output."""
    prompts, going = itertools.count(), True

    async def client():
        while going:
            prompt = list(divmod(next(prompts) % 1024, 32))
            assert await rig.tokens(prompt, max_tokens=TOKENS) == ToyScorer().greedy(prompt, TOKENS)

    tasks = [asyncio.create_task(client()) for _ in range(clients)]
    try:
        yield
    finally:
        going = False
        await asyncio.gather(*tasks)


@pytest.mark.parametrize("drained", [True, False], ids=["drained", "killed"])
async def test_both_pools_are_replaced_under_load(rig, drained):
    router = (await rig.router()).role
    old = [await rig.verifier(scorer()), await rig.drafter(scorer(noise=0.5), trusted=False)]

    async def is_given_work(node, engine):
        warmed = len(engine.passes)
        await until(lambda: router.registry.instances[node.uri].sessions > 0)
        await until(lambda: len(engine.passes) > warmed)

    async with steady_load(rig):
        target, draft = scorer(), scorer(noise=0.5)
        await is_given_work(await rig.verifier(target), target)
        await is_given_work(await rig.drafter(draft, trusted=False), draft)
        for node in old:
            await until(lambda node=node: router.registry.instances[node.uri].sessions > 0)
            if drained:
                await asyncio.wait_for(node.role.drain(), 30)
            await node.kill()
        drafted = len(draft.passes)
        await until(lambda: len(draft.passes) > drafted + TOKENS)


async def test_the_first_drafter_joins_a_session_that_is_running(rig):
    await rig.router()
    await rig.verifier(target := scorer())
    draft = ToyScorer()
    generation = await rig.generate([1], max_tokens=400)
    tokens = await read(generation, {1: lambda: rig.drafter(draft, trusted=False)})
    assert tokens == target.greedy([1], 400)
    assert any(job.rows > 1 for jobs in target.passes[-5:] for job in jobs)


class Fragile(ToyScorer):
    def __init__(self):
        super().__init__(delay_s=0.004)
        self.lost, self.closed, self.refused = Future(), False, 0

    def score(self, jobs):
        if self.lost.done():
            self.refused += 1
            raise EngineLost(self.lost.result())
        return super().score(jobs)

    def close(self):
        self.closed = True


async def test_no_session_is_blamed_for_a_lost_engine(rig):
    await rig.router()
    first = await rig.verifier(engine := Fragile())
    generation = await rig.generate([1], max_tokens=400)

    async def lose():
        engine.lost.set_result("rank 1 is gone")
        await until(lambda: engine.refused)
        await rig.verifier(ToyScorer())
        with pytest.raises(EngineLost, match="rank 1 is gone"):
            await first.role.watch()
        assert engine.refused == 1
        await first.kill()

    assert await read(generation, {1: lose}) == engine.greedy([1], 400)
    assert engine.closed


async def test_a_drafter_is_freed_of_a_session_that_another_gets_after_a_failover(rig):
    router = (await rig.router()).role
    first = await rig.verifier(scorer())
    drafter = await rig.drafter(scorer(noise=0.5), trusted=False)
    generation = await rig.generate([1], max_tokens=4000)
    await until(lambda: drafter.metric("sdcp_sessions"))
    await first.kill()
    await until(lambda: generation.session.lost)
    draining = asyncio.create_task(drafter.role.drain())
    await until(lambda: router.registry.instances[drafter.uri].draining)
    await rig.verifier(scorer())
    await asyncio.wait_for(draining, 10)
    generation.cancel()
