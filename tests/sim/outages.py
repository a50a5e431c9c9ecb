"""One run of lasting faults, in which every probe is held against what a request then gets.

The checker `ready` objects when a role says that it is ready and cannot serve, and `recovers` when
a router could serve and does not say so.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from random import Random

from sdcp.cluster.roles import ready
from sdcp.errors import SdcpError
from sdcp.protocol.codes import Rule
from sdcp.router.request import Request
from tests.sim import cache, model
from tests.sim.loop import Violation
from tests.sim.world import TARGET, Shape, World

KINDS = ("full store", "frozen store", "store gone", "dead task", *model.BREAKAGES)
_NOTICE_S = 7.0  # a stuck pass takes 5 s to count, and a silent instance as long
_ANSWER_S = 10.0
_LOG_BYTES = 200_000
_SMALL_CONTEXT, _TOKENS = 64, 12


class Outages:
    def __init__(self, seed):
        self.random = random = Random(f"outages {seed}")
        count = random.randint(1, 3)
        shape = Shape(
            routers=random.randint(1, 2),
            verifiers=count,
            drafters=random.choice(((), (1.0,))),
            contexts=tuple(random.choice((model.CONTEXT, _SMALL_CONTEXT)) for _ in range(count)),
            misconfigured=random.choice(((), (), ("v0",))),
            log_bytes=_LOG_BYTES,
        )
        self.world = World(shape, seed)
        self.seen = Counter()
        self._unsound = set(shape.misconfigured)  # verifiers that cannot serve
        self._store_is_down = False

    async def main(self):
        await self.world.start()
        await asyncio.sleep(1.0)
        await self._check()
        for kind in self.random.sample(KINDS, 2):
            self.seen[kind] += 1
            async with self._outage(kind):
                await asyncio.sleep(_NOTICE_S)
                await self._check()
            await asyncio.sleep(_NOTICE_S)
            await self._check()

    def _outage(self, kind):
        if kind in model.BREAKAGES:
            return self._broken_engine(kind)
        return getattr(self, f"_{kind.replace(' ', '_')}")()

    @contextlib.asynccontextmanager
    async def _full_store(self):
        """Resumable requests fill it, and their retention's end makes room."""
        for _ in range(_LOG_BYTES // 8192):
            if await self._ask("r0", [1], note=b"note") is not None:
                break
        self._store_is_down = bool(self._sound())
        yield
        await self.world.processes[cache.NAME].spawn(self.world.store.logs.store.expire(-1))
        self._store_is_down = False

    @contextlib.asynccontextmanager
    async def _frozen_store(self):
        self.world.processes[cache.NAME].pause()
        self._store_is_down = True
        yield
        self.world.processes[cache.NAME].resume()
        self._store_is_down = False

    @contextlib.asynccontextmanager
    async def _store_gone(self):
        process = self.world.processes[cache.NAME]
        process.alive, self._store_is_down = False, True
        self.world.network.disconnect(process)
        yield
        process.alive, self._store_is_down = True, False

    @contextlib.asynccontextmanager
    async def _dead_task(self):
        name = self.random.choice(self.world.verifiers)
        self.world.processes[name].kill_timer()
        async with self._without(name):
            yield

    @contextlib.asynccontextmanager
    async def _broken_engine(self, kind):
        """An idle engine shows no fault, so requests come until it has had a pass."""
        name = self.random.choice(self.world.verifiers)
        scorer = self.world.processes[name].scorer
        scorer.breakage = kind
        asks = [asyncio.create_task(self._ask("r0", [n])) for n in range(len(self.world.verifiers))]
        await asyncio.sleep(0.5)
        async with self._without(name) if scorer.has_failed else contextlib.nullcontext():
            scorer.breakage = kind if scorer.has_failed else None
            yield
            scorer.breakage = None
        await asyncio.gather(*asks)

    @contextlib.asynccontextmanager
    async def _without(self, name):
        self._unsound.add(name)
        yield
        if not self.world.processes[name].alive:
            await self.world.boot(name)
        self._unsound = set(self.world.shape.misconfigured)

    def _sound(self):
        return [name for name in self.world.verifiers if name not in self._unsound]

    async def _check(self):
        world, fail = self.world, self.world.loop.fail
        for name in self._unsound - set(world.shape.misconfigured):
            if (node := world.processes[name]).alive and await ready(node.role) is None:
                fail("ready", f"{name} says that it is ready, and cannot serve")
        for name in world.routers:
            trouble = await ready(world.processes[name].role)
            self.seen["unready" if trouble else "ready"] += 1
            if trouble is None:
                longest = max((world.processes[n].scorer.context for n in self._sound()), default=0)
                prompt = [1] * self.random.choice((2, 60 if longest > _SMALL_CONTEXT else 40))
                if (failure := await self._ask(name, prompt)) is not None:
                    fail("ready", f"{name} says that it is ready, and then: {failure}")
                await asyncio.sleep(1.0)  # its log may have taken the last room, until released
            elif self._sound() and not self._store_is_down:
                fail("recovers", f"{name} could serve, and says: {trouble}")

    async def _ask(self, name, prompt, note=None):
        """What went wrong with a request, or None if it got the target's tokens."""

        async def ask():
            request = Request(TARGET, prompt, _TOKENS, note=note)
            generation = await self.world.processes[name].role.generate(request)
            try:
                return [token async for chunk in generation for token in chunk.tokens]
            finally:
                generation.cancel()

        try:
            tokens = await asyncio.wait_for(self.world.processes[name].spawn(ask()), _ANSWER_S)
        except (SdcpError, TimeoutError) as error:
            return repr(error)
        reference = model.Reference(prompt, Rule.GREEDY, 0)
        for token in tokens:
            if token not in reference.allowed({}):
                self.world.loop.fail("output", f"{token} is not the target's token")
            reference.advance(token)
        return None if len(tokens) == _TOKENS else f"only {len(tokens)} tokens"


def run(seed):
    """Returns the first violation, if any, and counts of the outages and of what probes said."""
    outages = Outages(seed)
    logging.disable()  # these faults are errors, and rightly logged
    try:
        outages.world.run(outages.main())
    except Violation as violation:
        return violation, outages.seen
    finally:
        logging.disable(logging.NOTSET)
    return None, outages.seen
