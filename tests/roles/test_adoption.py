"""Sessions pass from router to router, and leave instances that drain."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

from sdcp.cache.base import Unavailable
from sdcp.protocol import log
from sdcp.protocol.codes import Action
from sdcp.router.owner_log import OwnerLog
from sdcp.router.request import (
    OPEN_SCOPE,
    GenerationFailed,
    Request,
    Speculation,
    Target,
    UnknownSession,
)
from sdcp.transport.base import Response
from tests.support import kv
from tests.support.cache import append, until
from tests.support.rig import Rig, read
from tests.support.tiny_models import tiny_model
from tests.support.toy import ToyScorer

FIXTURE = Path(__file__).parents[1] / "fixtures" / "owner-log-v1.cbor"
PROMPT = [2, 7, 1, 8]
COUNT = 120
GREEDY = ToyScorer().greedy(PROMPT, COUNT)


def slow(**options):
    return ToyScorer(delay_s=0.003, **options)


async def some(generation, count):
    async for chunk in generation:
        count -= len(chunk.tokens)
        if count <= 0:
            break


async def commit_log(rig, router, generation):
    ref = f"{rig.cache.uri}/sessions/{generation.id}/log"
    return log.replay((await router.host.cache.read_log(ref)).records, None)


async def test_a_live_router_lets_go_of_a_session_that_another_has_adopted(rig):
    second, first = await rig.router(), await rig.router()
    verifiers = [await rig.verifier(slow()) for _ in range(2)]
    await rig.drafter(ToyScorer(noise=0.7))
    begun = await rig.generate(PROMPT, max_tokens=COUNT, note=b"for the front end")
    await some(begun, 10)
    adopted = await second.role.adopt(begun.id, OPEN_SCOPE)
    assert adopted.request == begun.request
    await until(lambda: adopted.session.epoch)
    assert adopted.session.verifier.uri == begun.session.verifier.uri
    begun.session.verifier.lost = True  # which would make an owner fence
    assert await read(adopted) == GREEDY
    with pytest.raises(GenerationFailed, match="resumed on another connection"):
        await read(begun)
    await until(lambda: not first.role.generations and not second.role.generations)
    assert (await commit_log(rig, second, begun)).epoch == 2
    assert [verifier.metric("sdcp_sessions") for verifier in verifiers] == [0, 0]


async def test_a_cancelled_and_a_finished_session_can_be_adopted_but_only_in_its_scope(rig):
    router = await rig.router()
    verifier = await rig.verifier(slow())
    begun = await rig.generate(PROMPT, max_tokens=COUNT, note=b"")
    await some(begun, 10)
    with pytest.raises(UnknownSession):
        await router.role.adopt(begun.id, b"another API key.")
    running = await router.role.adopt(begun.id, OPEN_SCOPE)
    await some(running, 30)
    running.cancel()
    await until(lambda: not router.role.generations)
    assert verifier.metric("sdcp_sessions") == 0
    assert len((await commit_log(rig, router, begun)).tokens) < COUNT
    for _ in range(2):
        assert await read(await router.role.adopt(begun.id, OPEN_SCOPE)) == GREEDY
    unrecorded = await rig.generate(PROMPT, max_tokens=2)
    for label in (unrecorded.id, "no id"):
        with pytest.raises(UnknownSession):
            await router.role.adopt(label, OPEN_SCOPE)


async def test_6_6_a_sampling_update_outlives_its_router(rig):
    second, _ = await rig.router(), await rig.router()
    await rig.verifier(slow())
    begun = await rig.generate(PROMPT, max_tokens=COUNT, sampling={"seed": 1}, note=b"")
    from_round = await begun.update_sampling({"seed": 1, "top_k": 1})
    tokens = await read(await second.role.adopt(begun.id, OPEN_SCOPE))
    assert from_round < COUNT / 2
    assert tokens[from_round:] == ToyScorer().greedy(
        PROMPT + tokens[:from_round], COUNT - from_round
    )


class LosingAcknowledgements:
    def __init__(self, cache):
        self._cache = cache
        self._calls = 0

    def __getattr__(self, name):
        return getattr(self._cache, name)

    async def create_log(self, ref):
        await self._cache.create_log(ref)
        raise Unavailable("no acknowledgement")

    async def append(self, appends):
        self._calls += 1
        results = await self._cache.append(appends)
        return [Unavailable("no acknowledgement")] if self._calls in (1, 3) else results


async def test_a_large_spec_is_written_once_through_lost_acknowledgements(rig):
    second, _ = await rig.router(), await rig.router(wrap_cache=LosingAcknowledgements)
    await rig.verifier(slow())
    note = bytes(range(251)) * 8000
    begun = await rig.generate(PROMPT, max_tokens=COUNT, note=note)
    adopted = await second.role.adopt(begun.id, OPEN_SCOPE)
    assert adopted.request.note == note
    assert await read(adopted) == GREEDY


async def test_an_owner_log_of_format_1_opens(rig):
    host = (await rig.router()).host
    ref = f"{rig.cache.uri}/sessions/72x4xhl4_E9ZM5ekbhziCQ/log"
    await append(host.cache, ref, FIXTURE.read_bytes(), await host.cache.create_log(ref))
    owner_log = OwnerLog(host, bytes(range(16)), OPEN_SCOPE)
    spec = await owner_log.look_up()
    request = Request(Target("toy", bytes(32), 32, 4096), PROMPT, 9, (3,), note=b"note")
    assert spec.request == replace(request, speculation=Speculation(("d",), 1, 4, (Action.FAIL,)))
    assert spec.contract["max_new"] == 9
    assert owner_log.verifier == "https://verifier:7001"
    assert owner_log.inherited == [(5, {"top_k": 2})]


@pytest.mark.parametrize("restarts", [True, False])
async def test_a_verifier_does_not_go_on_for_a_router_that_died(rig, restarts):
    router = await rig.router()
    verifier = await rig.verifier(slow(), orphan_s=600 if restarts else 0.2)
    generation = await rig.generate(PROMPT, max_tokens=4000)
    await some(generation, 5)

    async def down(_request, _handle):
        return Response(503, {})

    if restarts:
        router.role.generations.clear()
    else:
        router.intercept = down
    await until(lambda: verifier.metric("sdcp_sessions") == 0)
    router.role.generations[generation.id] = generation
    history = await commit_log(rig, router, generation)
    assert len(history.tokens) < 2000 and not history.failed


@pytest.mark.parametrize("extensions", [True, False])
async def test_a_draining_verifier_and_drafter_are_left_at_once(tmp_path, extensions):
    async with Rig(tmp_path, extensions) as rig:
        await rig.router()
        first = await rig.verifier(slow(), ttl_ms=600_000)
        drafter = await rig.drafter(ToyScorer(noise=0.7), ttl_ms=600_000)
        generation = await rig.generate(PROMPT, max_tokens=300)
        await some(generation, 10)
        second = await rig.verifier(scorer := slow())
        await rig.drafter(new := ToyScorer(noise=0.7), suffix=False)
        await drafter.role.drain()
        await until(lambda: new.passes)
        await first.role.drain()
        assert await read(generation) == ToyScorer().greedy(PROMPT, 300)
        assert generation.session.verifier.uri == second.uri and scorer.passes


async def test_the_only_verifier_serves_on_while_it_drains(rig):
    await rig.router()
    verifier = await rig.verifier(slow())
    generation = await rig.generate(PROMPT, max_tokens=COUNT)
    await verifier.role.drain()
    assert await read(generation) == GREEDY
    assert generation.session.epoch == 1


async def test_a_draining_verifier_hands_on_its_kv(rig, tmp_path):
    folder = tiny_model(tmp_path / "model", context=1024)
    await rig.router()
    first = await rig.verifier(kv.counted(folder))
    cold, _ = await kv.answer(rig, max_tokens=300, scope=b"an undisturbed 1")
    scorer = kv.counted(folder)
    generation = await rig.generate(kv.PROMPT, **kv.REQUEST | {"max_tokens": 300})
    await rig.verifier(scorer)
    await first.role.drain()
    moved_at = first.metric("sdcp_committed_tokens_total") - 300
    await first.kill()
    assert await read(generation) == cold[0]
    assert 0 < scorer.computed <= 300 - moved_at + 32


async def test_a_draining_daemon_has_its_roles_report_that_and_waits_for_quiet(rig):
    router = await rig.router()
    verifier = await rig.verifier(slow(), ttl_ms=600_000)
    generation = await rig.generate(PROMPT, max_tokens=400)
    draining = asyncio.create_task(rig.cache.role.drain())
    await until(lambda: router.role.registry.instances[verifier.uri].draining)
    await read(generation)
    assert not draining.done()
    await draining
