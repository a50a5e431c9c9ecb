"""Faults in the middle of a generation leave the output of an undisturbed run (section 6.9)."""

import asyncio

import cbor2
import pytest

from sdcp._native import wire
from sdcp.cache.base import Append, Unavailable
from sdcp.protocol import log
from sdcp.protocol.messages import Options
from sdcp.protocol.problems import Kind, Problem
from sdcp.router.request import GenerationFailed, NotReady, Speculation
from sdcp.service.routes import refusal
from tests.support.cache import fence, until
from tests.support.rig import Rig, read, sent
from tests.support.toy import ToyScorer

PROMPT = [2, 7, 1, 8]
COUNT = 120
GREEDY = ToyScorer().greedy(PROMPT, COUNT)


def slow():
    return ToyScorer(delay_s=0.003)


def holder(generation, nodes):
    return next(node for node in nodes if node.uri == generation.tenure.verifier.uri)


def log_ref(rig, generation):
    return f"{rig.cache.uri}/sessions/{generation.id}/log"


async def records(rig, generation):
    return log.parse((await rig.router_node.host.cache.read_log(log_ref(rig, generation))).records)


class FaultyCache:
    """Passes calls on, but lets `append_fault(number, append)` stand in for each append."""

    def __init__(self, append_fault):
        self._fault = append_fault
        self.appends = 0

    def __call__(self, cache):
        self._cache = cache
        return self

    def __getattr__(self, name):
        return getattr(self._cache, name)

    async def append(self, appends):
        self.appends += 1
        return await self._fault(self.appends, lambda: self._cache.append(appends))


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


async def test_6_8_lost_appends_and_lost_acknowledgements_commit_each_round_once(rig):
    async def flaky(number, append):
        if number % 7 == 0:
            return [Unavailable("never sent")]
        result = await append()
        return [Unavailable("acknowledgement lost")] if number % 5 == 0 else result

    router = await rig.router()
    await rig.verifier(ToyScorer(), wrap_cache=FaultyCache(flaky))
    await rig.drafter(ToyScorer(noise=0.7))
    generation = await rig.generate(PROMPT, max_tokens=COUNT, sampling={})
    tokens = await read(generation)
    written = await records(rig, generation)
    assert [r["round"] for r in written] == list(range(1, len(written) + 1))
    assert [token for r in written for token in r["emitted"]] == tokens
    assert len(written) > 10 and router.metric("sdcp_failovers_total") == 0


async def test_6_3_nothing_is_released_before_its_append_succeeds(rig):
    held, go_on = asyncio.Event(), asyncio.Event()

    async def stall(_number, append):
        held.set()
        await go_on.wait()
        return await append()

    router = await rig.router()
    verifier = await rig.verifier(ToyScorer(), wrap_cache=FaultyCache(stall), poll_s=0.1)
    await rig.drafter(ToyScorer())
    generation = await rig.generate(PROMPT, max_tokens=20)
    await held.wait()
    url = f"{verifier.uri}/sessions/{generation.id}/output"
    assert (await router.host.call("verifier", "GET", url, reply="output"))["tokens"] == []
    assert not sent(verifier, "POST", "proposals") and not sent(router, "POST", "x-outputs")
    go_on.set()
    assert await read(generation) == GREEDY[:20]


async def test_6_3_self_decoding_scores_the_next_token_while_its_append_is_in_flight(rig):
    async def wait_for_the_next_pass(number, append):
        if number < 20:
            await until(lambda: max(map(len, target.sequences.values())) == len(PROMPT) + number)
            assert verifier.metric("sdcp_committed_tokens_total") == number - 1
        return await append()

    await rig.router()
    target = ToyScorer()
    verifier = await rig.verifier(target, wrap_cache=FaultyCache(wait_for_the_next_pass))
    target.passes.clear()
    assert await rig.tokens(PROMPT, max_tokens=20) == GREEDY[:20]
    assert len(target.passes) == 20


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


async def test_6_8_a_lost_log_fails_the_session_and_is_not_made_anew(rig):
    router = await rig.router()
    await rig.verifier(slow())
    generation = await rig.generate(PROMPT, max_tokens=COUNT)
    with pytest.raises(GenerationFailed, match="commit log"):
        await read(generation, {5: lambda: router.host.cache.delete(log_ref(rig, generation))})
    await until(lambda: not router.role.generations)
    assert rig.cache.role.stats().logs == 0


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


async def test_6_8_a_verifier_appends_only_on_the_tag_of_its_own_last_record(rig):
    class Watching(FaultyCache):
        async def append(self, appends):
            if len(tags) == 5:
                _, etag = await router.host.cache.read_log(appends[0].ref)
                await router.host.cache.append([Append(appends[0].ref, fence(2), etag)])
            results = await self._cache.append(appends)
            tags.append((appends[0].etag, results[0]))
            return results

    tags = []
    router = await rig.router()
    verifier = await rig.verifier(ToyScorer(), wrap_cache=Watching(None))
    await rig.generate(PROMPT, max_tokens=COUNT)
    await until(lambda: verifier.metric("sdcp_sessions") == 0)
    # The tag alone stops it, so it would stop on a cache that knows nothing of epochs too.
    assert [used for used, _ in tags[1:]] == [given for _, given in tags[:5]]
    assert verifier.metric("sdcp_committed_tokens_total") == 5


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


@pytest.mark.parametrize(("away_s", "served"), [(20, True), (40, False)])
async def test_a_new_request_waits_for_its_routers_cache_daemon(rig, away_s, served):
    skipped_s = 0

    def restarting(cache):
        create_log = cache.create_log

        async def late(ref):
            nonlocal skipped_s
            if skipped_s:
                return await create_log(ref)
            skipped_s = away_s
            raise Unavailable("no cache daemon answers")

        cache.create_log = late
        return cache

    router = await rig.router(wrap_cache=restarting)
    await rig.verifier(ToyScorer(), ttl_ms=600_000)
    clock = router.host.now
    object.__setattr__(router.host, "now", lambda: clock() + skipped_s)
    if served:
        assert await rig.tokens(PROMPT, max_tokens=5) == GREEDY[:5]
    else:
        with pytest.raises(NotReady, match="no cache daemon answers"):
            await rig.tokens(PROMPT, max_tokens=5)
