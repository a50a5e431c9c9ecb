"""A verifier that fails is fenced and replaced, and the output is unchanged (section 6.9)."""

import asyncio

import cbor2
import pytest

from sdcp._native import wire
from sdcp.cache.base import Append, Unavailable
from sdcp.protocol import log
from sdcp.protocol.messages import Options
from sdcp.protocol.problems import Kind, Problem
from sdcp.router.request import GenerationFailed, Speculation
from sdcp.service.routes import refusal
from tests.support.cache import until
from tests.support.recovery import (
    COUNT,
    GREEDY,
    PROMPT,
    FaultyCache,
    holder,
    log_ref,
    records,
    slow,
)
from tests.support.rig import Rig, read, sent
from tests.support.toy import ToyScorer


@pytest.mark.parametrize("extensions", [True, False])
@pytest.mark.parametrize("with_drafter", [True, False])
async def test_6_9_a_dead_verifier_is_fenced_and_replaced(tmp_path, extensions, with_drafter):
    async with Rig(tmp_path, extensions) as rig:
        router = await rig.router()
        verifiers = [await rig.verifier(slow(), ttl_ms=600_000, grace_s=0.2) for _ in range(3)]
        drafter = await rig.drafter(ToyScorer(noise=0.7)) if with_drafter else None
        generation = await rig.generate(PROMPT, max_tokens=COUNT)

        async def kill():
            await holder(generation, verifiers).kill()

        assert await read(generation, {10: kill, 60: kill}) == GREEDY
        assert router.metric("sdcp_failovers_total") == 2

        written = await records(rig, generation)
        assert [r for r in written if "round" not in r] == [{"epoch": 2}, {"epoch": 3}]
        assert [token for r in written for token in r.get("emitted", [])] == GREEDY
        last = holder(generation, verifiers)
        [opening] = sent(last, "POST", "sessions")
        before_fence = written[written.index({"epoch": 3}) - 1]
        assert opening["epoch"] == 3
        for member in ("round", "committed", "digest"):
            assert opening["resume"][member] == before_fence[member]
        if drafter:
            assignment = sent(drafter, "POST", "assignments")[-1]
            assert (assignment["epoch"], assignment["verifier"]) == (3, last.uri)


async def test_6_9_seeded_text_penalties_and_logprobs_survive_a_failover(rig):
    await rig.router()
    verifiers = [await rig.verifier(slow()) for _ in range(2)]
    await rig.drafter(ToyScorer(noise=0.7))
    options = Options(frequency_milli=300, bias_tokens=[3], bias_milli=[-2000], logprobs=2)
    request = {"max_tokens": COUNT, "sampling": {"seed": 5}, "options": options}
    calm = await rig.generate(PROMPT, speculation=Speculation(drafters=()), **request)
    expected = await read(calm)
    generation = await rig.generate(PROMPT, **request)
    assert await read(generation, {20: lambda: holder(generation, verifiers).kill()}) == expected
    [got], [wanted] = [[chunk.logprobs async for chunk in g] for g in (generation, calm)]
    assert got == wanted and len(got) == COUNT


async def test_6_8_a_stalled_verifier_that_wakes_after_its_fence_releases_nothing(rig):
    awake = asyncio.Event()

    async def stall(number, append):
        if number == 5:
            await awake.wait()
        return await append()

    router = await rig.router()
    old = await rig.verifier(slow(), wrap_cache=FaultyCache(stall), ttl_ms=600)
    await rig.drafter(ToyScorer(noise=0.7))
    generation = await rig.generate(PROMPT, max_tokens=COUNT)
    await rig.verifier(slow())

    async def lose_reports(request, handle):
        return (
            refusal(Problem(503, "lost")) if request.peer.uri == old.uri else await handle(request)
        )

    router.intercept = lose_reports
    assert await read(generation) == GREEDY
    written = await records(rig, generation)
    awake.set()
    await until(lambda: old.metric("sdcp_sessions") == 0)
    assert old.metric("sdcp_spec_decode_num_drafts_total") == 4
    assert await records(rig, generation) == written
    with pytest.raises(Problem) as refused:
        await router.host.call("verifier", "GET", f"{old.uri}/sessions/{generation.id}/output")
    assert refused.value.kind == Kind.STALE_EPOCH


async def test_6_9_a_commit_just_before_the_fence_is_part_of_the_resumed_session(rig):
    async def slip_in(number, append):
        if number == 1:
            cache, ref = writer.host.cache, log_ref(rig, generation)
            data, etag = await cache.read_log(ref)
            last = log.parse(data)[-1]
            emitted = [(GREEDY[last["committed"]] + 1) % 32]  # no verifier would pick this
            slipped.extend(GREEDY[: last["committed"]] + emitted)
            record = {"epoch": 1, "round": last["round"] + 1, "emitted": emitted}
            record["committed"] = len(slipped)
            record["digest"] = wire.chain_extend(last["digest"], emitted)
            await cache.append([Append(ref, wire.encode(record), etag)])
        return await append()

    slipped = []
    await rig.router(wrap_cache=FaultyCache(slip_in))
    writer = await rig.peer("verifier")
    verifiers = [await rig.verifier(slow()) for _ in range(2)]
    generation = await rig.generate(PROMPT, max_tokens=COUNT)

    async def kill():
        await holder(generation, verifiers).kill()

    tokens = await read(generation, {10: kill})
    assert slipped and tokens == slipped + ToyScorer().greedy(
        PROMPT + slipped, COUNT - len(slipped)
    )


async def test_6_9_a_session_waits_for_a_new_verifier_and_then_gives_up(rig):
    await rig.router(recovery_s=1.0)
    first = await rig.verifier(slow())
    generation = await rig.generate(PROMPT, max_tokens=COUNT)
    later = []

    async def replace():
        await first.kill()
        await asyncio.sleep(0.1)
        later.append(await rig.verifier(slow()))

    assert await read(generation, {5: replace}) == GREEDY
    with pytest.raises(GenerationFailed, match="no verifier took over"):
        await read(await rig.generate(PROMPT, max_tokens=COUNT), {5: later[0].kill})


@pytest.mark.parametrize("fault", ["nan", "crash"])
async def test_a_model_that_fails_ends_its_session_with_the_cause(rig, fault):
    class Failing(ToyScorer):
        def logits(self, tokens):
            if tokens[0] == 9 and len(tokens) > 5:
                if fault == "crash":
                    raise RuntimeError("out of memory")
                return super().logits(tokens) * float("nan")
            return super().logits(tokens)

    await rig.router()
    await rig.verifier(Failing())
    with pytest.raises(GenerationFailed, match="memory" if fault == "crash" else "logits"):
        await rig.tokens([9], max_tokens=20)
    assert await rig.tokens(PROMPT, max_tokens=20) == GREEDY[:20]


async def test_6_9_a_verifier_that_cannot_reach_the_log_gives_its_session_up(rig):
    async def cut_off(number, append):
        if number <= 5:
            result = await append()
        return result if number < 5 else [Unavailable("the daemon is down")]

    router = await rig.router()
    await rig.verifier(slow(), False, FaultyCache(cut_off), append_s=0.1, grace_s=0.01)
    generation = await rig.generate(PROMPT, max_tokens=COUNT)
    await rig.verifier(ToyScorer())
    assert await read(generation) == GREEDY
    assert router.metric("sdcp_failovers_total") == 1


async def test_6_9_a_fence_that_loses_a_race_does_not_go_through_the_log_again(rig, monkeypatch):
    async def outrun(number, append):
        if number <= 3:
            committed = verifier.metric("sdcp_committed_tokens_total")
            await until(lambda: verifier.metric("sdcp_committed_tokens_total") > committed + 1)
        else:
            target.gate.clear()
        return await append()

    def counting(data):
        if not data.endswith(cbor2.dumps({"epoch": 2})):  # that is the verifier, finding the fence
            parsed.append(len(data))
        return parse(data)

    router = await rig.router(extensions=False, wrap_cache=FaultyCache(outrun))
    verifier = await rig.verifier(target := slow(), grace_s=0.01)
    generation = await rig.generate(PROMPT)
    await until(lambda: verifier.metric("sdcp_committed_tokens_total") > 30)
    parsed, parse = [], log.parse
    monkeypatch.setattr(log, "parse", counting)
    generation.cancel()
    await until(lambda: not router.role.generations)
    data = (await router.host.cache.read_log(log_ref(rig, generation))).records
    assert len(parsed) >= 4 and sum(parsed) <= 2 * len(data)
    assert parse(data)[-1] == {"epoch": 2}
    target.gate.set()


async def test_6_9_a_failover_goes_fence_open_put_post(rig):
    async def note(request, handle):
        if request.path.endswith(("sessions", "drafter", "assignments")) and request.body:
            message = cbor2.loads(request.body)
            steps.append((request.path.rpartition("/")[2], message["epoch"]))
            if "resume" in message:
                assert (await records(rig, generation))[-1] == {"epoch": 2}
                resume = message["resume"]
                data = await router.host.cache.get(resume["committed_tokens"])
                assert cbor2.loads(data) == GREEDY[: resume["committed"]] != []
        return await handle(request)

    steps = []
    router = await rig.router()
    verifiers = [await rig.verifier(slow(), intercept=note) for _ in range(2)]
    await rig.drafter(ToyScorer(), intercept=note)
    generation = await rig.generate(PROMPT, max_tokens=COUNT, speculation=Speculation(m_max=1))
    assert await read(generation, {5: lambda: holder(generation, verifiers).kill()}) == GREEDY
    order = ("sessions", "drafter", "assignments")
    assert steps == [(resource, epoch) for epoch in (1, 2) for resource in order]


async def test_a_session_fails_over_while_its_daemon_can_store_no_object(rig):
    async def full(*_):
        raise Unavailable("memory is full of leased objects")

    def without_room(cache):
        cache.put = full
        return cache

    await rig.router(wrap_cache=without_room, recovery_s=2)
    verifiers = [await rig.verifier(slow(), grace_s=0.2) for _ in range(2)]
    await rig.drafter(ToyScorer(noise=0.7))
    generation = await rig.generate(PROMPT, max_tokens=COUNT)
    assert await read(generation, {10: lambda: holder(generation, verifiers).kill()}) == GREEDY
