"""Injects faults for a while, and then puts everything right."""

import asyncio
import math
from collections import Counter

from sdcp._native import wire
from sdcp.service.tasks import Signal
from tests.sim import cache, model

KINDS = (
    *("lost request", "lost reply", "repeated", "delayed", "reordered", "partition", "pause"),
    *("verifier crash", "drafter crash", "cache crash", "lie", "eviction", "damaged KV"),
)
_LONGEST_S = 6.0


class Faults:
    """`fired` counts only faults that took effect while `in_use()`."""

    def __init__(self, world, random, in_use):
        self.fired = Counter()
        self._world = world
        self._network = world.network
        self._random = random
        self._in_use = in_use
        self._traffic = Signal()
        self._calls_to_go = 0
        self._busy = set()  # names that are down, paused or draining
        world.network.on_fault = self.count
        world.network.on_call = self._on_call

    def count(self, kind):
        if self._in_use():
            self.fired[kind] += 1

    def _on_call(self):
        self._calls_to_go -= 1
        if self._calls_to_go == 0:
            self._traffic.notify()

    async def storm(self):
        """Each run has its own few kinds, so that the mild ones are not always drowned out."""
        random = self._random
        kinds = [self._crash, self._crash, self._pause, self._pause, self._partition]
        kinds += [self._weather, self._weather, self._lie, self._evict, self._crash_cache]
        kinds = random.sample(kinds, random.randint(1, 5))
        left, gap = random.randint(1, 8), random.choice((4, 12, 40))
        async with asyncio.TaskGroup() as group:
            for _ in range(left):
                # Counting calls puts faults where the work is, and right behind a message.
                self._calls_to_go = random.randint(1, gap)
                await self._traffic.wait(1.0)
                if random.random() < 0.5:
                    await asyncio.sleep(self._span_s(0.0002, 0.03))
                if not self._in_use():
                    break
                group.create_task(random.choice(kinds)())

    def _span_s(self, least_s=0.01, most_s=_LONGEST_S):
        return math.exp(self._random.uniform(math.log(least_s), math.log(most_s)))

    def _victim(self, names):
        """Verifiers hold the most, so they are hit the most."""
        names = [*names, *(name for name in names if name in self._world.verifiers)]
        names = [name for name in names if name not in self._busy]
        return self._world.processes[self._random.choice(names)] if names else None

    def _note(self, kind, *details):
        self._world.trace("FAULT", kind, *details)
        self.count(kind)

    async def _crash(self):
        world = self._world
        if (node := self._victim(world.verifiers + world.drafters)) is None:
            return
        self._note(f"{node.identity.role} crash", node.name)
        await self._restart(node)

    async def _restart(self, node):
        down_s = self._span_s()
        node.kill()
        # If the whole machine went, nobody hears of it until it is back.
        self._network.disconnect(node, self._random.choice((0.0, 0.0, down_s)))
        self._busy.add(node.name)
        await asyncio.sleep(down_s)
        self._world.trace("restart", node.name)
        await self._world.boot(node.name)
        self._busy.remove(node.name)

    async def _pause(self):
        if (process := self._victim([*self._world.names, cache.NAME])) is None:
            return
        self._note("pause", process.name)
        self._busy.add(process.name)
        process.pause()
        await asyncio.sleep(self._span_s(0.05))
        self._world.trace("resume", process.name)
        process.resume()
        self._busy.remove(process.name)

    async def _partition(self):
        random, names = self._random, [*self._world.names, cache.NAME]
        one = random.choice(names + self._world.verifiers)
        others = random.sample(names, random.randint(1, len(names)))
        ways = random.choice(((1,), (-1,), (1, -1), (1, -1)))
        span_s = self._span_s(0.05)
        self._world.trace("FAULT", "partition", one, others, ways, span_s)
        until, cuts = self._world.loop.time() + span_s, self._network.cuts
        for link in [(one, other)[::way] for other in others for way in ways]:
            cuts[link] = max(until, cuts.get(link, 0))
        await asyncio.sleep(span_s)

    async def _weather(self):
        kinds = self._random.sample(("lost", "repeated", "delayed"), self._random.randint(1, 3))
        self._network.rates = {kind: self._span_s(0.02, 0.4) for kind in kinds}
        self._world.trace("FAULT", "weather", self._network.rates)
        await asyncio.sleep(self._span_s(0.1))
        self._network.rates = {}

    async def _evict(self):
        """Leases are ignored, and a page of KV may be damaged instead."""
        objects = self._world.store.objects
        for _ in range(20):
            for ref in [ref for ref in objects if self._random.random() < 0.5]:
                data, writer = objects.pop(ref)
                if "/scopes/" in ref and self._random.random() < 0.3:
                    objects[ref] = data[:-1] + bytes([data[-1] ^ 1]), writer
                    self._note("damaged KV", ref)
                else:
                    self._note("eviction", ref)
            await asyncio.sleep(self._span_s(0.001, 0.03))

    async def _crash_cache(self):
        """Writes that it has begun go through, unacknowledged. Objects are lost; logs are not."""
        if (process := self._victim([cache.NAME])) is None:
            return
        self._note("cache crash")
        self._busy.add(cache.NAME)
        process.alive = False
        self._network.disconnect(process)
        await asyncio.sleep(self._span_s(0.02))
        self._world.store.objects.clear()
        process.alive = True
        self._busy.remove(cache.NAME)

    async def _lie(self):
        if (node := self._victim(self._world.drafters)) is None:
            return
        node.tamper = self._tamper
        await asyncio.sleep(self._span_s(0.1))
        node.tamper = None

    def _tamper(self, request):
        if not request.path.endswith("proposals") or self._random.random() < 0.4:
            return request
        batched = request.path == "x-proposals"
        message = wire.decode("proposals" if batched else "proposal", request.body)
        proposal = self._random.choice(message) if batched else message
        lie = self._random.choice(_lies(proposal, self._random))
        self._note("lie", lie)
        proposal |= lie
        return request._replace(body=wire.encode(message))


def _lies(proposal, random):
    def near(key):
        return {key: max(0, proposal[key] + random.choice((-2, -1, 1, 2)))}

    tokens = proposal["tokens"]
    return [
        {"tokens": [random.randrange(model.VOCAB) for _ in tokens]},
        {"tokens": [*tokens, model.VOCAB]},
        {"tokens": (tokens * 40)[:40]},
        near("round"),
        near("base"),
        near("epoch"),
        {"base_digest": random.randbytes(32)},
        {"drafter": "https://d0"},
        {"x_q_sparse": random.randbytes(12)},
    ]
