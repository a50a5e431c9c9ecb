"""Faults that the simulator has led to, each staged on its own so that no seed need find it."""

import asyncio
from dataclasses import replace

import pytest

from sdcp.cache.base import Full
from sdcp.protocol.codes import Rule
from sdcp.router.request import OPEN_SCOPE, GenerationFailed, NotReady, Request, Speculation
from tests.sim.model import Cost, Reference
from tests.sim.world import TARGET, Shape, World

HOT = {"temperature_milli": 3000, "seed": 1}
COLD = {"temperature_milli": 0, "seed": 1}
REQUEST = Request(TARGET, [1], 60, (), HOT, speculation=Speculation(rule=Rule.COUPLED), note=b"")


def play(story, **shape):
    world = World(Shape(drafters=(), **shape), seed=0)

    async def main():
        await world.start()
        return await story(world, *(world.processes[name].role for name in world.routers))

    return world.run(main())


async def read(generation):
    return [token async for chunk in generation for token in chunk.tokens]


def is_cold_from(start, tokens):
    reference = Reference(REQUEST.prompt, Rule.GREEDY, 0)
    for index, token in enumerate(tokens):
        if index >= start and [token] != reference.allowed(COLD):
            return False
        reference.advance(token)
    return start < len(tokens) - 10


def cut_from_the_log(world, names, seconds):
    for name in names:
        world.network.cuts[name, "cache"] = world.loop.time() + seconds, True


def test_a_session_waits_its_whole_recovery_time_for_a_verifier_that_can_reach_the_log():
    async def story(world, router):
        cut_from_the_log(world, ["v0"], 100)
        assert len(await read(await router.generate(REQUEST))) == 60
        cut_from_the_log(world, ["v0"], 1000)
        began = world.loop.time()
        with pytest.raises(GenerationFailed, match="no verifier can continue"):
            await read(await router.generate(REQUEST))
        assert 120 < world.loop.time() - began < 140

    play(story, verifiers=1)


def test_a_session_does_not_go_back_and_forth_between_two_broken_verifiers():
    async def story(world, router):
        cut_from_the_log(world, list(map(_name, router.registry.instances))[:2], 1000)
        assert len(await read(await router.generate(REQUEST))) == 60
        assert world.loop.time() < 5

    play(story, verifiers=3)


def _name(uri):
    return uri.removeprefix("https://")


def test_a_request_is_refused_if_its_router_stops_before_it_has_a_log():
    async def story(world, router):
        cut_from_the_log(world, ["r0"], 1.0)
        asking = asyncio.create_task(router.generate(REQUEST))
        await asyncio.sleep(0.1)
        await router.close()
        with pytest.raises(NotReady):
            await asking

    play(story)


def test_a_request_is_refused_if_it_fails_over_at_once_while_the_store_is_briefly_full():
    async def story(world, router):
        def full_once():
            del world.store.check_room
            raise Full("the log store is full")

        verifier = world.processes["v0"]
        verifier.pause()
        asking = world.processes["r0"].spawn(router.generate(REQUEST))
        await asyncio.sleep(0.05)
        world.store.check_room = full_once
        verifier.kill()
        world.network.disconnect(verifier)
        with pytest.raises(NotReady, match="cannot be recorded: the log store is full"):
            await asking

    play(story, verifiers=1)


def test_a_slow_adoption_keeps_a_profile_that_was_set_meanwhile():
    async def story(world, first, second):
        generation = await first.generate(REQUEST)
        slow = world.processes["r1"]
        adopting = slow.spawn(second.adopt(generation.id, OPEN_SCOPE))
        await asyncio.sleep(0)
        slow.pause()
        await asyncio.sleep(0.05)
        from_round = await generation.update_sampling(COLD)
        slow.resume()
        assert is_cold_from(from_round, await read(await adopting))

    play(story, routers=2)


def test_an_old_policy_that_comes_again_does_not_undo_a_newer_one():
    async def story(world, router):
        world.network.lag_s = lambda: 0.008
        generation = await router.generate(REQUEST)
        await asyncio.sleep(0.1)  # a round has begun, and takes a second
        world.network.rates = {"repeated": 1.0}
        await generation.update_sampling(HOT)
        world.network.rates = {}
        from_round = await generation.update_sampling(COLD)
        assert is_cold_from(from_round, await read(generation))

    play(story, delay_s=0.0001, target_cost=Cost(1.0, 0.0))


def test_a_plain_verifier_waits_for_the_profile_of_a_session_that_it_resumes():
    async def story(world, router):
        request = replace(REQUEST, speculation=Speculation(), note=None)
        generation = await world.processes["r0"].spawn(router.generate(request))
        from_round = await generation.update_sampling(COLD)
        old = _name(generation.session.verifier.uri)
        [new] = {"v0", "v1"} - {old}
        world.processes[old].kill()
        while generation.session.epoch == 1:
            await asyncio.sleep(0.0005)
        while not world.processes[new].role.metrics.get_sample_value("sdcp_sessions"):
            await asyncio.sleep(0.0001)
        world.processes["r0"].pause()
        await asyncio.sleep(4)
        world.processes["r0"].resume()
        assert is_cold_from(from_round, await read(generation))

    play(story, verifiers=2, routers=1, plain=("v0", "v1", "r0"))
