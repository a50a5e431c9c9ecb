"""Whatever drafts, the output through router, drafter, verifier and cache is the target's."""

import asyncio
import random

import pytest

from sdcp.protocol import origins
from sdcp.router.request import BadRequest, Speculation
from tests.support.cache import until
from tests.support.rig import Rig, read
from tests.support.toy import ToyScorer

PROMPT = [3, 1, 4, 1, 5]
TARGET = ToyScorer()
GREEDY = TARGET.greedy(PROMPT, 60)


def perfect(tokens, limit):
    return TARGET.greedy(tokens, limit)


def broken(tokens, limit):
    return random.Random(len(tokens)).choice([[], [999], [-1], ["x"], None, [1] * 500])


DRAFTERS = {
    "none": lambda: None,
    "same": ToyScorer,
    "good": lambda: ToyScorer(noise=0.7),
    "random": lambda: ToyScorer(seed=9),
    "wrong": lambda: ToyScorer(sign=-1),
    "narrower": lambda: ToyScorer(vocab=24),
    "wider": lambda: ToyScorer(vocab=40),
    "short context": lambda: ToyScorer(context=20),
    "no room for the prompt": lambda: ToyScorer(context=4),
    "suffix": lambda: "suffix",
    "broken function": lambda: broken,
}


async def start(rig, drafter=None, target=None, **drafter_options):
    await rig.router()
    verifier = await rig.verifier(target or ToyScorer(), grace_s=0.05)
    if drafter is not None:
        await rig.drafter(drafter, **{"suffix": False, **drafter_options})
    return verifier


async def tally(generation):
    return origins.tally(b"".join([chunk.origins async for chunk in generation]))


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("extensions", [True, False])
async def test_6_4_greedy_output_does_not_depend_on_the_drafter(tmp_path, drafter, extensions):
    async with Rig(tmp_path, extensions) as rig:
        await start(rig, DRAFTERS[drafter]())
        assert await rig.tokens(PROMPT, max_tokens=60) == GREEDY
        # At temperature 0 rule 2 is greedy too, which checks its rows at every width.
        assert await rig.tokens(PROMPT, max_tokens=60, speculation=Speculation(rule=2)) == GREEDY


async def test_rule_192_gives_one_text_for_a_seed_whatever_drafts(tmp_path):
    outputs = {}
    for name in ("none", "good", "wrong", "wider", "narrower", "suffix", "broken function"):
        async with Rig(tmp_path / name) as rig:
            await start(rig, DRAFTERS[name](), trusted=False)
            generation = await rig.generate(PROMPT, max_tokens=50, sampling={"seed": 7})
            outputs[name] = await read(generation)
            if name == "good":
                assert (await tally(generation)).accepted > 15
                assert (
                    await rig.tokens(PROMPT, max_tokens=50, sampling={"seed": 8}) != outputs[name]
                )
    assert all(output == outputs["none"] for output in outputs.values())
    assert outputs["none"] != GREEDY[:50]


async def test_6_3_a_stop_token_ends_output_at_each_place_in_an_accepted_block(rig):
    verifier = await start(rig, perfect)
    for stop in list(dict.fromkeys(GREEDY))[:8]:
        counted = verifier.metric("sdcp_spec_decode_num_accepted_tokens_total")
        generation = await rig.generate(PROMPT, max_tokens=60, stop_tokens=(stop,))
        expected = GREEDY[: GREEDY.index(stop) + 1]
        assert await read(generation) == expected
        assert [chunk.finish async for chunk in generation] == ["stop"]
        _, drafted, accepted = await tally(generation)
        assert 0 < accepted == drafted <= len(expected)
        assert verifier.metric("sdcp_spec_decode_num_accepted_tokens_total") == counted + accepted


async def test_6_3_a_rejected_stop_token_ends_nothing(rig):
    stop = min(set(range(32)) - set(GREEDY[:20]))
    await start(rig, lambda tokens, limit: [stop])
    assert await rig.tokens(PROMPT, max_tokens=20, stop_tokens=(stop,)) == GREEDY[:20]


async def test_6_3_max_tokens_gives_exactly_that_prefix(rig):
    await start(rig, perfect)
    for count in range(11):
        generation = await rig.generate(PROMPT, max_tokens=count, speculation=Speculation(m_max=4))
        assert await read(generation) == GREEDY[:count]
        assert [chunk.finish async for chunk in generation] == ["length"]


async def test_6_3_the_earlier_of_a_stop_and_max_tokens_decides(rig):
    await start(rig, perfect)
    stop = list(dict.fromkeys(GREEDY))[2]
    end = GREEDY.index(stop) + 1
    for limit, finish in ((end - 1, "length"), (end, "stop"), (end + 1, "stop")):
        generation = await rig.generate(PROMPT, max_tokens=limit, stop_tokens=(stop,))
        assert await read(generation) == GREEDY[: min(limit, end)]
        assert [chunk.finish async for chunk in generation] == [finish]


async def test_generation_runs_to_the_last_position_of_the_context(rig):
    await start(rig, ToyScorer(), target=ToyScorer(context=40))
    generation = await rig.generate(PROMPT, max_tokens=1000)
    assert await read(generation) == GREEDY[:35]
    assert [chunk.finish async for chunk in generation] == ["length"]


@pytest.mark.parametrize("rule", [2, 192])
async def test_4_1_extreme_profiles_act_as_greedy_or_as_no_limit(rig, rule):
    await start(rig, ToyScorer(noise=0.7))
    request = {"max_tokens": 20, "speculation": Speculation(rule=rule)}
    for sampling in ({"temperature_milli": 1}, {"top_p_milli": 0}, {"top_k": 1}):
        assert await rig.tokens(PROMPT, sampling=sampling, **request) == GREEDY[:20]
    assert await rig.tokens(PROMPT, sampling={"top_k": 10**6}, **request) != GREEDY[:20]


async def test_6_3_sessions_share_passes_and_do_not_affect_each_other(rig):
    target = ToyScorer(delay_s=0.004)
    await start(rig, ToyScorer(noise=0.7), target=target)
    alone = await rig.tokens(PROMPT, max_tokens=30, sampling={"seed": 1})
    profiles = [{"temperature_milli": 0}, {"seed": 1}, {}, {}]
    bad = [([], ()), ([32], ()), ([-1], ()), ([1], (32,)), ([1] * 4096, ())]
    greedy, seeded, first, second, *refusals = await asyncio.gather(
        *(rig.tokens(PROMPT, max_tokens=30, sampling=profile) for profile in profiles),
        *(rig.tokens(prompt, stop_tokens=stop) for prompt, stop in bad),
        return_exceptions=True,
    )
    assert (greedy, seeded) == (GREEDY[:30], alone)
    assert len(first) == len(second) == 30 and first != second
    assert all(isinstance(refusal, BadRequest) for refusal in refusals)
    assert max(map(len, target.passes)) == 4


async def test_sessions_that_overrun_the_kv_budget_take_turns(rig):
    await rig.router()
    verifier = await rig.verifier(ToyScorer(blocks=30), prefill_tokens=16)
    await rig.drafter(ToyScorer(noise=0.7, blocks=25), prefill_tokens=16)
    prompts = [[n] * 20 for n in range(8)]
    outputs = await asyncio.gather(*(rig.tokens(prompt, max_tokens=60) for prompt in prompts))
    assert outputs == [TARGET.greedy(prompt, 60) for prompt in prompts]
    assert verifier.metric("sdcp_kv_preemptions") == 0


async def test_6_5_2_a_useless_drafter_never_fails_a_long_request(rig):
    verifier = await start(rig, ToyScorer(sign=-1))
    assert await rig.tokens(PROMPT, max_tokens=1200) == TARGET.greedy(PROMPT, 1200)
    assert verifier.metric("sdcp_escalations_total", action="self_decode") > 10
    assert verifier.metric("sdcp_spec_decode_num_accepted_tokens_total") == 0


@pytest.mark.parametrize("extensions", [True, False])
@pytest.mark.parametrize("cancel", [True, False])
async def test_everything_that_a_session_held_is_freed(tmp_path, extensions, cancel):
    async with Rig(tmp_path, extensions) as rig:
        target, draft = ToyScorer(delay_s=0.002), ToyScorer(noise=0.7)
        router = await rig.router()
        verifier = await rig.verifier(target)
        drafter = await rig.drafter(draft, sparse_top=0)
        generation = await rig.generate(PROMPT, max_tokens=4000 if cancel else 30, sampling={})
        async for _ in generation:
            if cancel:
                break
        generation.cancel()
        nodes = (router, verifier, drafter)
        await until(lambda: not any(node.metric("sdcp_sessions") for node in nodes))
        await until(lambda: rig.cache.role.stats()[:3] == (0, 0, 0) and not target.sequences)
        assert verifier.metric("sdcp_kv_blocks_used") == 0
        assert verifier.metric("sdcp_committed_tokens_total") < 1000
        if extensions or not cancel:  # otherwise it cannot tell this from a failover, and waits
            await until(lambda: not draft.sequences)


async def test_a_long_prefill_does_not_hold_up_verdicts_of_the_same_batch(rig):
    await rig.router()
    target = ToyScorer(delay_s=0.002)
    await rig.verifier(target, prefill_tokens=10)
    await rig.drafter(perfect)
    short, long = await asyncio.gather(
        rig.generate(PROMPT, max_tokens=30), rig.generate([1] * 3000, max_tokens=2)
    )
    assert await read(short) == GREEDY[:30]
    assert max(map(len, target.sequences.values())) < 2999
    assert await read(long) == TARGET.greedy([1] * 3000, 2)


async def test_the_key_for_drafting_ahead_is_taken_with_a_warning(rig, caplog):
    await rig.router()
    await rig.verifier(ToyScorer())
    await rig.drafter(ToyScorer(noise=0.7), ahead=True)
    assert await rig.tokens(PROMPT, max_tokens=20) == TARGET.greedy(PROMPT, 20)
    assert "drafter.ahead is ignored" in caplog.text


async def test_sessions_wait_for_an_engine_that_holds_only_so_many(rig):
    class Two(ToyScorer):
        max_sequences = 2

        def score(self, jobs):
            rows = super().score(jobs)
            self.most = max(getattr(self, "most", 0), len(self.sequences))
            return rows

    await rig.router()
    await rig.verifier(target := Two())
    await rig.drafter(draft := Two(noise=0.3))
    prompts = [[n, 1] for n in range(7)]
    outputs = await asyncio.gather(*(rig.tokens(prompt, max_tokens=30) for prompt in prompts))
    assert outputs == [target.greedy(prompt, 30) for prompt in prompts]
    assert target.most == draft.most == 2
