"""A role that cannot serve says so or ends, its sessions go elsewhere, and it comes back."""

import asyncio
import shutil

import numpy as np
import pytest

from sdcp.aio import TaskDied
from sdcp.cache import probe
from sdcp.cluster.roles import ready
from sdcp.engine.base import EngineLost
from sdcp.protocol.problems import Kind, Problem
from sdcp.router import registry
from sdcp.router.request import BadRequest, GenerationFailed, NotReady
from sdcp.runner import self_check
from sdcp.service.routes import refusal
from tests.support.cache import until
from tests.support.hosts import add_daemon
from tests.support.rig import Rig, read, sent
from tests.support.toy import ToyScorer

MODEL = ToyScorer()


class Panic(BaseException):
    pass


class Breakable(ToyScorer):
    """`breaks(jobs)` may raise, or return true to spoil the logits."""

    def __init__(self, breaks=lambda jobs: False, **options):
        super().__init__(**options)
        self.breaks = breaks

    def score(self, jobs):
        logits = super().score(jobs)
        return logits * np.nan if self.breaks(jobs) else logits


def raising(error, when=lambda jobs: True):
    def breaks(jobs):
        if when(jobs):
            raise error

    return breaks


def incidents(router, kind):
    return [each.detail for each in router.role.incidents.recent if each.kind == kind]


async def serves(rig, prompt=(1,), count=5):
    return await rig.tokens(prompt, max_tokens=count) == MODEL.greedy(prompt, count)


@pytest.mark.parametrize("breaks", [raising(RuntimeError("no device")), lambda jobs: True])
async def test_a_broken_engine_is_unready_until_it_works_again(rig, breaks, monkeypatch):
    monkeypatch.setattr(self_check, "_AGAIN_S", 0)
    router = await rig.router()
    verifier = await rig.verifier(engine := Breakable(delay_s=0.002))
    generation = await rig.generate([1], max_tokens=60)

    async def break_for_a_while():
        engine.breaks = breaks
        await until(lambda: incidents(router, "trouble"))
        assert "its engine is broken" in await ready(verifier.role)
        assert "its engine is broken" in await ready(router.role)
        assert verifier.metric("sdcp_trouble", cause="engine") == 1
        with pytest.raises(NotReady, match="its engine is broken"):
            await serves(rig)
        engine.breaks = lambda jobs: False

    assert await read(generation, {1: break_for_a_while}) == MODEL.greedy([1], 60)
    await until(lambda: incidents(router, "recovered"))
    assert await ready(router.role) is None


async def test_a_role_with_nan_weights_is_unready_and_gets_no_session(rig):
    await rig.router()
    broken = await rig.verifier(Breakable(lambda jobs: True))
    await rig.verifier(ToyScorer())
    drafter = await rig.drafter(Breakable(lambda jobs: True))
    for node in (broken, drafter):
        await until(lambda node=node: node.role.reporter.heard)
        assert "not numbers" in await ready(node.role)
    assert all(await asyncio.gather(*(serves(rig) for _ in range(4))))
    assert not sent(broken, "POST", "sessions")


async def end_when_lost(node):
    with pytest.raises(EngineLost):
        await node.role.watch()
    await node.kill()


def lost(cause):
    error = EngineLost(cause)
    error.raised = True
    return error


OUT_OF_MEMORY = lost("rank 1 failed: OutOfMemoryError")


@pytest.mark.parametrize("error", [Panic("index out of bounds"), OUT_OF_MEMORY])
async def test_a_panic_ends_the_verifier_and_its_sessions_go_on(rig, error):
    await rig.router()
    first = await rig.verifier(engine := Breakable(delay_s=0.002))
    generation = await rig.generate([1], max_tokens=60)
    await rig.verifier(ToyScorer())

    async def panic():
        engine.breaks = raising(error)
        await end_when_lost(first)

    assert await read(generation, {1: panic}) == MODEL.greedy([1], 60)


@pytest.mark.parametrize(("error", "ended"), [(OUT_OF_MEMORY, 1), (Panic("overflow"), 2)])
async def test_a_request_that_ends_its_verifier_fails_before_it_ends_them_all(rig, error, ended):
    await rig.router()
    poisoned = raising(
        error, lambda jobs: any(9 in job.tokens[:1] for job in jobs if not job.start)
    )
    verifiers = [await rig.verifier(Breakable(poisoned)) for _ in range(3)]
    ends = [asyncio.create_task(end_when_lost(node)) for node in verifiers]
    with pytest.raises(GenerationFailed, match="scoring it ended its verifier"):
        await rig.tokens([9] * 40, max_tokens=5)
    await until(lambda: sum(end.done() for end in ends) == ended)
    assert await serves(rig)
    assert [end.cancel() for end in ends].count(True) == 3 - ended


async def test_the_death_of_an_essential_task_ends_any_role(rig, monkeypatch):
    def die(*_):
        raise ZeroDivisionError("a bug")

    router, drafter = await rig.router(), await rig.drafter("suffix")
    verifier = await rig.verifier(ToyScorer())
    monkeypatch.setattr(router.role.registry, "expire", die)
    monkeypatch.setattr(verifier.role._driver, "tick", die)
    monkeypatch.setattr(drafter.role._drafting, "turn", die)
    monkeypatch.setattr(rig.cache.role._service.logs.store, "probe", die)
    drafter.role._thread.wake()
    for node in (router, verifier, drafter, rig.cache):
        with pytest.raises(TaskDied, match="died of ZeroDivisionError: a bug"):
            await node.role.watch()


async def test_sessions_leave_a_verifier_whose_daemon_has_died(rig):
    router, home = await rig.router(), rig.cache
    daemon = await add_daemon(rig, "doomed", peers=(home.uri,))
    first = await rig.verifier(ToyScorer(delay_s=0.002), append_s=3600)
    generation = await rig.generate([1], max_tokens=100)
    await add_daemon(rig, "sound", peers=(home.uri,))
    await rig.verifier(ToyScorer())
    assert await read(generation, {1: daemon.kill}) == MODEL.greedy([1], 100)
    assert "cache daemon" in await ready(first.role)
    assert "cache daemon" in incidents(router, "trouble")[0]
    assert await serves(rig) and len(sent(first, "POST", "sessions")) == 1


async def test_a_verifier_whose_daemon_lacks_the_routers_is_named_and_passed_over(rig):
    router, home = await rig.router(), rig.cache
    await add_daemon(rig, "misconfigured")
    await rig.verifier(ToyScorer())
    await until(lambda: incidents(router, "trouble"))
    assert "cache.peers" in incidents(router, "trouble")[0] and await ready(router.role)
    with pytest.raises(NotReady, match=r"cache\.peers"):
        await serves(rig)
    await add_daemon(rig, "sound", peers=(home.uri,))
    await rig.verifier(ToyScorer())
    assert await ready(router.role) is None and await serves(rig)


async def test_a_frozen_log_store_fails_the_routers_probe_until_it_thaws(rig, monkeypatch):
    monkeypatch.setattr(probe, "PATIENCE_S", 0.5)
    router = await rig.router()
    await rig.verifier(scorer := ToyScorer())
    scorer.gate.clear()
    rig.cache.role._service.logs.store._thread.submit(scorer.gate.wait, 30)
    await until(lambda: router.metric("sdcp_trouble", cause="cache"))
    assert "has not answered" in await ready(router.role)
    scorer.gate.set()
    await until(lambda: router.role.ready(rig.target))
    assert await serves(rig) and incidents(router, "recovered")
    assert not any("cache.peers" in detail for detail in incidents(router, "trouble"))


async def test_a_full_store_refuses_at_once_only_if_its_logs_are_resumable(tmp_path):
    async with Rig(tmp_path, cache={"log_bytes": 100_000}) as rig:
        router = (await rig.router(admission_s=3600)).role
        await rig.verifier(ToyScorer())
        for _ in range(30):
            assert await serves(rig)
        admitted = []
        with pytest.raises(NotReady, match="the log store is full"):
            while True:
                await read(generation := await rig.generate([2], max_tokens=1, note=b"note"))
                admitted.append(generation)
        assert len(admitted) >= 5
        for generation in admitted:
            resumed = await router.adopt(generation.id, generation.request.scope)
            assert await read(resumed) == MODEL.greedy([2], 1)


@pytest.mark.parametrize("problem", [Problem(500, "a bug"), Problem(Kind.BAD_CONTRACT, "a bug")])
async def test_a_verifier_that_keeps_refusing_is_set_aside_for_a_while(rig, problem, monkeypatch):
    async def refuse(request, handle):
        return refusal(problem) if request.path == "sessions" else await handle(request)

    monkeypatch.setattr(registry, "_FIRST_REST_S", 3600)
    router = await rig.router()
    refusing = await rig.verifier(ToyScorer(), intercept=refuse)
    await rig.verifier(ToyScorer())
    for _ in range(5):
        assert all(await asyncio.gather(serves(rig), serves(rig)))
    assert 3 <= len(sent(refusing, "POST", "sessions")) <= 4
    assert refusing.uri in (detail := incidents(router, "set_aside")[0]) and "a bug" in detail
    assert router.metric("sdcp_instances_faulty") == 1


@pytest.mark.parametrize("set_aside", [False, True])
async def test_a_request_is_placed_where_it_fits(rig, set_aside):
    router = (await rig.router()).role
    await rig.verifier(ToyScorer(context=64))
    large = await rig.verifier(ToyScorer(context=256))
    for _ in range(3 * set_aside):
        router.registry.strike(router.registry.instances[large.uri], "a fault", router.host.now())
    for prompt, count in (([1] * 100, 5), ([1] * 56, 50)):
        assert all(await asyncio.gather(serves(rig, prompt, count), serves(rig, prompt, count)))
    assert len(await rig.tokens([1] * 56)) == 200
    with pytest.raises(BadRequest, match="holds 256"):
        await serves(rig, [1] * 300)


async def test_a_prompt_is_not_too_long_because_the_verifier_that_it_fits_is_down(rig):
    router = (await rig.router()).role
    await rig.verifier(ToyScorer(context=64))
    large = await rig.verifier(ToyScorer(context=256))
    await large.kill()
    await until(lambda: not router.registry.instances[large.uri].is_alive(router.host.now()))
    with pytest.raises(NotReady, match="room for 100 tokens"):
        await serves(rig, [1] * 100)
    with pytest.raises(BadRequest, match="too long"):
        await serves(rig, [1] * 300)
    assert await serves(rig, [1] * 10)


@pytest.mark.parametrize("token", [-100, 2**32, 2**70])
async def test_a_long_prompt_with_an_impossible_token_is_a_bad_request(rig, token):
    await rig.router()
    await rig.verifier(ToyScorer())
    with pytest.raises(BadRequest, match=str(token)):
        await serves(rig, [token, *[1] * 64])


@pytest.mark.parametrize("failures", [3, 10**6])
async def test_a_failed_draft_pass_stalls_no_session(rig, failures):
    router = await rig.router()
    await rig.verifier(ToyScorer(delay_s=0.002), proposal_s=3600)
    draft = Breakable(noise=0.5)
    draft.breaks = raising(RuntimeError("lost"), lambda _: 9 < len(draft.passes) <= 9 + failures)
    await rig.drafter(draft, suffix=False)
    assert all(await asyncio.gather(*(serves(rig, [n], 60) for n in range(3))))
    assert len(draft.passes) > 9
    assert failures == 3 or incidents(router, "switch") + incidents(router, "trouble")


async def test_a_drafter_that_gives_a_session_up_tells_its_router(rig, monkeypatch):
    router = await rig.router(stall_s=3600)
    await rig.verifier(ToyScorer(), proposal_s=3600)
    drafter = await rig.drafter("suffix")
    monkeypatch.setattr(drafter.role._drafting._selector, "propose", lambda: 1 / 0)
    assert all(await asyncio.gather(*(serves(rig, [n], 20) for n in range(3))))
    assert "ZeroDivisionError" in incidents(router, "set_aside")[0]


async def test_shared_memory_that_is_removed_is_made_again(tmp_path, caplog):
    async with Rig(tmp_path, cache={"shm_dir": tmp_path / "shm"}) as rig:
        cache = (await rig.peer("verifier")).host.cache
        await cache.put(ref := f"{cache.uri}/scopes/s/target_kv-1", b"page", 0)
        shutil.rmtree(tmp_path / "shm")
        await until(lambda: "is made again" in caplog.text)
        assert await cache.present([ref]) == [False]
        await cache.put(ref, b"page", 0)
        assert await cache.get(ref) == b"page"


async def test_a_warning_says_when_kv_cuts_the_context(rig, caplog):
    await rig.verifier(ToyScorer(blocks=16))
    assert "KV holds 64 positions, which cuts the context of toy from 4096" in caplog.text
