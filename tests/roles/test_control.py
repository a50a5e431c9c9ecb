"""The router's part in assignment, escalation and sampling updates, with real roles."""

import asyncio

import cbor2
import numpy as np
import pytest

from sdcp._native import wire
from sdcp.protocol.codes import Action
from sdcp.router.request import BadRequest, GenerationFailed, NotReady, Overloaded, Speculation
from sdcp.verifier.session import Phase
from tests.support import toy
from tests.support.cache import until
from tests.support.rig import Rig, read, sent
from tests.support.toy import ToyScorer

PROMPT = [1, 6, 1, 8]
TARGET = ToyScorer()
ONLY_SWITCH = Speculation(ladder=(Action.SWITCH,) * 40)


async def test_6_1_the_verifier_hears_of_a_drafter_before_the_drafter_does(rig):
    async def watch(request, handle):
        if request.method == "PUT":
            await asyncio.sleep(0.1)
            heard_early.append(bool(sent(drafter, "POST", "assignments")))
        return await handle(request)

    heard_early = []
    await rig.router()
    verifier = await rig.verifier(ToyScorer(), intercept=watch)
    drafter = await rig.drafter(ToyScorer())
    for _ in range(2):
        drafter.traffic.clear()
        await rig.tokens(PROMPT, max_tokens=5)
    assert heard_early == [False, False]
    first, second = sent(verifier, "POST", "sessions")
    assert first["session"] != second["session"] and len(first["session"]) == 16
    assert first["epoch"] == 1 and "resume" not in first
    assert set(first["contract"]["fallback"]) <= {1, 2, 3, 5}


@pytest.mark.parametrize("extensions", [True, False])
async def test_6_5_2_switch_moves_the_session_to_another_drafter(tmp_path, extensions):
    async with Rig(tmp_path, extensions) as rig:
        router = await rig.router()
        verifier = await rig.verifier(ToyScorer(delay_s=0.002))
        await rig.drafter(ToyScorer(sign=-1), name="bad", suffix=False)
        generation = await rig.generate(PROMPT, max_tokens=200, speculation=ONLY_SWITCH)
        good = await rig.drafter(
            ToyScorer(), name="good", intercept=keep_tokens(router, kept := [])
        )
        tokens = await read(generation)
        assert tokens == TARGET.greedy(PROMPT, 200)
        [assignment] = sent(good, "POST", "assignments")
        event = [e for e in sent(router, "POST", "events") if e["kind"] == Action.SWITCH][-1]
        committed = assignment["committed"]
        assert committed == assignment["round"] == event["committed"] > 0
        start = wire.chain_start(wire.contract_digest(assignment["contract"]), PROMPT)
        assert kept == [tokens[:committed]]
        assert assignment["digest"] == event["digest"] == wire.chain_extend(start, kept[0])
        assert verifier.metric("sdcp_spec_decode_num_accepted_tokens_total") > 50


def keep_tokens(router, kept):
    async def intercept(request, handle):
        if request.path == "assignments":
            ref = cbor2.loads(request.body)["committed_tokens"]
            kept.append(cbor2.loads(await router.host.cache.get(ref)))
        return await handle(request)

    return intercept


@pytest.mark.parametrize("extensions", [True, False])
async def test_6_5_2_a_drafter_is_assigned_again_after_self_decoding(tmp_path, extensions):
    async with Rig(tmp_path, extensions) as rig:
        await rig.router()
        verifier = await rig.verifier(ToyScorer())
        drafter = await rig.drafter(ToyScorer(sign=-1), suffix=False)
        generation = await rig.generate(PROMPT, max_tokens=130)
        assert await read(generation) == TARGET.greedy(PROMPT, 130)
        period = generation.contract["low_rounds"] + generation.contract["self_max"]
        assignments = sent(drafter, "POST", "assignments")
        assert [(a["round"], a["committed"]) for a in assignments] == [(0, 0), (period, period)]
        assert verifier.metric("sdcp_self_decoded_tokens_total") == 130 - 12


async def test_6_7_a_ladder_that_fails_surfaces_after_its_tokens(rig):
    await rig.router()
    await rig.verifier(ToyScorer())
    await rig.drafter(ToyScorer(sign=-1), suffix=False)
    ladder = Speculation(ladder=(Action.REDUCE, Action.FAIL))
    tokens = []
    with pytest.raises(GenerationFailed, match="ladder"):
        async for chunk in await rig.generate(PROMPT, max_tokens=100, speculation=ladder):
            tokens += chunk.tokens
    assert tokens == TARGET.greedy(PROMPT, 12)


async def test_6_1_only_drafters_that_the_contract_lists_get_the_session(rig):
    await rig.router()
    await rig.verifier(ToyScorer())
    listed = await rig.drafter(ToyScorer(sign=-1), name="listed", suffix=False)
    idle = await rig.drafter(ToyScorer(), name="idle")
    wishes = Speculation(drafters=("listed",), ladder=ONLY_SWITCH.ladder)
    generation = await rig.generate(PROMPT, max_tokens=30, speculation=wishes)
    await read(generation)
    assert generation.contract["drafters"] == [toy.card("listed").weights]
    assert len(sent(listed, "POST", "assignments")) > 1 and not sent(idle, "POST", "assignments")
    with pytest.raises(BadRequest, match=r"'other'.*idle, listed"):
        await rig.generate(PROMPT, speculation=Speculation(drafters=("other",)))


async def test_6_1_sessions_spread_over_verifiers_and_drafters(rig):
    await rig.router()
    verifiers = [await rig.verifier(ToyScorer(delay_s=0.002)) for _ in range(2)]
    drafters = [await rig.drafter(ToyScorer()) for _ in range(2)]
    await asyncio.gather(*(rig.tokens(PROMPT, max_tokens=100) for _ in range(12)))
    assert all(len(sent(node, "POST", "sessions")) >= 4 for node in verifiers)
    assert all(len(sent(node, "POST", "assignments")) >= 4 for node in drafters)


async def test_a_full_or_missing_verifier_is_refused_at_once(rig):
    await rig.router(max_sessions=2)
    verifier = await rig.verifier(ToyScorer(delay_s=0.01), max_sessions=1)
    await rig.generate(PROMPT)
    with pytest.raises(Overloaded, match="verifier is at its limit of 1"):
        await rig.generate(PROMPT)
    spare = await rig.verifier(ToyScorer(delay_s=0.01))
    await rig.generate(PROMPT)
    with pytest.raises(Overloaded, match="router is at its limit of 2"):
        await rig.generate(PROMPT)
    await verifier.kill()
    await spare.kill()
    router = rig.router_node.role
    for generation in router.generations.values():
        generation.cancel()
    await until(lambda: not router.generations and not router.ready(rig.target))
    with pytest.raises(NotReady):
        await rig.generate(PROMPT)


async def test_6_5_1_a_crowded_verifier_lowers_m_cap_and_restores_it_by_steps(rig):
    class ComputeBound(ToyScorer):
        def score(self, jobs):
            self.delay_s = 0.004 * max(4, sum(len(job.tokens) for job in jobs))
            return super().score(jobs)

    await rig.router()
    verifier = await rig.verifier(ComputeBound())
    await rig.drafter(ToyScorer(noise=0.7))
    watched = await rig.generate(PROMPT)
    crowd = [await rig.generate([n]) for n in range(7)]

    def caps():
        replies = [r.body for q, r in verifier.traffic if q.path == "x-proposals"]
        verdicts = [v for body in replies for v in cbor2.loads(body) if "m_cap" in v]
        return [v["m_cap"] for v in verdicts if v["session"] == session]

    session = sent(verifier, "POST", "sessions")[0]["session"]
    await until(lambda: caps() and caps()[-1] <= 2)
    for generation in crowd:
        generation.cancel()
    await until(lambda: caps()[-1] >= 10)
    assert caps()[0] == watched.contract["m_max"] and np.diff(caps()).max() == 1


async def test_the_router_stops_speculating_where_it_does_not_pay(rig):
    await rig.router(always_speculate=False)
    verifier = await rig.verifier(ToyScorer(delay_s=0.002), ttl_ms=900)
    drafter = await rig.drafter(ToyScorer(noise=1, delay_s=0.008), suffix=False)
    generation = await rig.generate(PROMPT)
    await until(lambda: verifier.metric("sdcp_spec_decode_num_drafts_total") > 0)
    await until(lambda: any(request.method == "DELETE" for request, _ in drafter.traffic))
    rounds = verifier.metric("sdcp_spec_decode_num_drafts_total")
    decoded = verifier.metric("sdcp_self_decoded_tokens_total")
    await until(lambda: verifier.metric("sdcp_self_decoded_tokens_total") > decoded + 120)
    assert verifier.metric("sdcp_spec_decode_num_drafts_total") <= rounds + 1
    async for chunk in generation:
        assert chunk.tokens == TARGET.greedy(PROMPT, len(chunk.tokens))
        break


@pytest.mark.parametrize(("extensions", "rule"), [(True, 192), (True, 2), (False, 2)])
async def test_6_6_a_policy_starts_at_its_round_and_outlives_drafter_and_verifier(
    tmp_path, extensions, rule
):
    async with Rig(tmp_path, extensions) as rig:
        router = await rig.router()
        first = await rig.verifier(ToyScorer(delay_s=0.003))
        drafter = await rig.drafter(ToyScorer(noise=0.3))
        hot = {"temperature_milli": 5000}
        generation = await rig.generate(
            PROMPT, max_tokens=400, sampling=hot, speculation=Speculation(rule=rule, m_max=3)
        )
        cold, from_rounds, spares = {"temperature_milli": 0}, [], []

        async def cool():
            from_rounds.append(await generation.update_sampling(cold))

        async def kill():
            spares.append(await rig.verifier(ToyScorer()))
            await first.kill()

        tokens = await read(generation, {20: cool, 100: kill})
        ref = f"{rig.cache.uri}/sessions/{generation.id}/log"
        records = wire.decode_sequence("record", (await router.host.cache.read_log(ref)).records)
        before = next(r["committed"] for r in records if r.get("round") == from_rounds[0] - 1)
        assert tokens[before:] == TARGET.greedy(PROMPT + tokens[:before], 400 - before)
        assert tokens[before - 8 : before] != TARGET.greedy(PROMPT + tokens[: before - 8], 8)
        last = sent(drafter, "POST", "assignments")[-1]
        assert (last["epoch"], last["sampling"]) == (2, cold)
        assert last["contract"] == sent(first, "POST", "sessions")[0]["contract"]


async def test_6_6_a_greedy_session_cannot_be_heated(rig):
    await rig.router()
    await rig.verifier(ToyScorer(delay_s=0.003))
    generation = await rig.generate(PROMPT, max_tokens=50)
    with pytest.raises(BadRequest, match="greedy rule"):
        await generation.update_sampling({"temperature_milli": 700})
    assert await read(generation) == TARGET.greedy(PROMPT, 50)


async def test_6_6_going_back_to_an_earlier_profile_is_not_taken_for_a_repeat(rig):
    await rig.router()
    target = ToyScorer()
    verifier = await rig.verifier(target)
    await rig.drafter(lambda tokens, limit: [0], intercept=hold(go := asyncio.Event()))
    hot, cold = {"temperature_milli": 9000}, {"temperature_milli": 0}
    generation = await rig.generate([1], max_tokens=30, sampling=hot | {"seed": 1})
    target.gate.clear()
    assert await generation.update_sampling(cold) == 1
    go.set()
    [session] = verifier.role._driver.live.values()
    await until(lambda: session.phase is Phase.SCORING)
    assert await generation.update_sampling(hot) == 2
    assert await generation.update_sampling(cold) == 2
    target.gate.set()
    assert await read(generation) == TARGET.greedy([1], 30)


def hold(go):
    async def intercept(request, handle):
        await go.wait()
        return await handle(request)

    return intercept


@pytest.mark.parametrize("sampling", [{"top_p_milli": 1001}, {"top_k": -1}, {"top_k": 2**64}])
async def test_6_6_an_invalid_profile_is_refused_and_the_session_goes_on(rig, sampling):
    router = await rig.router()
    await rig.verifier(ToyScorer(delay_s=0.003))
    generation = await rig.generate(PROMPT, max_tokens=30, sampling={})
    with pytest.raises(BadRequest, match="not valid"):
        await generation.update_sampling(sampling)
    assert len(await read(generation)) == 30 and router.metric("sdcp_failovers_total") == 0


async def test_a_full_verifier_is_passed_over_even_if_it_holds_the_prefix(rig):
    await rig.router()
    verifiers = [await rig.verifier(ToyScorer(delay_s=0.01), max_sessions=1) for _ in range(2)]
    generations = [await rig.generate([1] * 1000) for _ in range(2)]
    assert {g.session.verifier.uri for g in generations} == {node.uri for node in verifiers}


async def test_6_9_a_request_without_a_limit_fits_a_successor_with_less_memory(rig):
    await rig.router()
    first = await rig.verifier(ToyScorer(blocks=30, delay_s=0.003))
    generation = await rig.generate(PROMPT)
    await rig.verifier(ToyScorer(blocks=28))
    assert await read(generation, {5: first.kill}) == TARGET.greedy(PROMPT, 104)


async def test_a_useless_draft_model_gets_only_the_odd_trial(rig):
    router = (await rig.router(always_speculate=False)).role
    await rig.verifier(ToyScorer(delay_s=0.01))
    drafter = await rig.drafter(ToyScorer(sign=-1), suffix=False, ttl_ms=1500)
    instance = router.registry.instances[drafter.uri]
    await rig.tokens(PROMPT, max_tokens=10)
    await until(lambda: "accept_milli" in instance.status)
    assert await rig.tokens(PROMPT, max_tokens=10) == TARGET.greedy(PROMPT, 10)
    assert len(sent(drafter, "POST", "assignments")) == 1
    instance.assigned_at -= 30
    await rig.tokens(PROMPT, max_tokens=10)
    assert len(sent(drafter, "POST", "assignments")) == 2
