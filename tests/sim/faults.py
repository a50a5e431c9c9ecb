"""Injects faults for a while, and then puts everything right."""

import asyncio
import contextlib
import math
from collections import Counter

from sdcp._native import wire
from sdcp.aio import Signal
from tests.sim import cache, model

KINDS = (
    *("lost request", "lost reply", "repeated", "delayed", "reordered", "partition", "pause"),
    *("router crash", "verifier crash", "drafter crash", "cache crash"),
    *("router drain", "verifier drain", "drafter drain", "cache drain"),
    *("reconnection", "lie", "eviction", "damaged KV", "full store", "dead task"),
)
_MIX = ("crash", "pause", "weather", "drain", "reconnect", "lie", "partition") * 2
_MIX += ("evict", "crash_cache", "fill_store", "kill_task")


class Faults:
    """`fired` counts only faults that took effect while a client was waiting."""

    def __init__(self, world, random, clients, theme):
        self.fired = Counter()
        self._world = world
        self._network = world.network
        self._random = random
        self._clients = clients
        self._theme = theme
        self._traffic = Signal()
        self._calls_to_go = 0
        self._busy = set()  # names that are down, paused or draining
        world.network.on_fault = self.count
        world.network.on_call = self._on_call

    def _in_use(self):
        return any(client.active for client in self._clients)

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
        kinds = self._theme.faults or random.sample(_MIX, random.randint(1, 5))
        left, gap = random.choice((2, 5, 8, 20)), random.choice((4, 12, 30))
        async with asyncio.TaskGroup() as group:
            for _ in range(left):
                # Counting calls puts faults where the work is, and right behind a message.
                self._calls_to_go = random.randint(1, gap)
                await self._traffic.wait(1.0)
                if random.random() < 0.5:
                    await asyncio.sleep(self._span_s(0.0002, 0.03))
                if not self._in_use():
                    break
                group.create_task(getattr(self, random.choice(kinds))())

    def _span_s(self, *bounds):
        return math.exp(self._random.uniform(*map(math.log, bounds or self._theme.spans_s)))

    def _victim(self, names):
        """Verifiers hold the most, so they are hit the most."""
        names = [*names, *(name for name in names if name in self._world.verifiers)]
        names = [name for name in names if name not in self._busy]
        return self._world.processes[self._random.choice(names)] if names else None

    def _note(self, kind, *details):
        self._world.trace("FAULT", kind, *details)
        self.count(kind)

    async def crash(self):
        if (node := self._victim(self._world.names)) is None:
            return
        self._note(f"{node.identity.role} crash", node.name)
        await self._restart(node)

    async def drain(self):
        if (node := self._victim(self._world.names)) is None:
            return

        async def stop():
            node.listening = False
            if node.identity.role != "router":
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(node.role.drain(), self._span_s())
            await node.role.close()

        self._note(f"{node.identity.role} drain", node.name)
        self._busy.add(node.name)
        await node.spawn(stop())
        await self._restart(node)

    async def kill_task(self):
        if (node := self._victim([*self._world.routers, *self._world.verifiers])) is None:
            return
        self._note("dead task", node.name)
        self._busy.add(node.name)
        node.kill_timer()
        while node.alive:
            await asyncio.sleep(0.05)
        await self._restart(node)

    async def fill_store(self):
        self._note("full store")
        self._world.store.full = True
        await asyncio.sleep(self._span_s())
        self._world.store.full = False

    async def reconnect(self):
        """It resumes, perhaps at the same router, while its stream is still being served."""
        if clients := [client for client in self._clients if client.can_resume]:
            client = self._random.choice(clients)
            self._note("reconnection", client.label)
            client.hang_up()

    async def _restart(self, node):
        down_s = self._span_s()
        node.listening = False
        node.kill()
        # If the whole machine went, nobody hears of it until it is back.
        self._network.disconnect(node, self._random.choice((0.0, 0.0, down_s)))
        self._busy.add(node.name)
        await asyncio.sleep(down_s)
        self._world.trace("restart", node.name)
        await self._world.boot(node.name)
        self._busy.remove(node.name)

    async def pause(self):
        if (process := self._victim([*self._world.names, cache.NAME])) is None:
            return
        self._note("pause", process.name)
        self._busy.add(process.name)
        process.pause()
        await asyncio.sleep(self._span_s() / 2)
        for client in self._clients:
            if client.router is process and client.can_resume and self._random.random() < 0.7:
                self._note("reconnection", client.label)
                client.hang_up()
        await asyncio.sleep(self._span_s() / 2)
        self._world.trace("resume", process.name)
        process.resume()
        self._busy.remove(process.name)

    async def partition(self):
        random, names = self._random, [*self._world.names, cache.NAME]
        one = random.choice([*names, *self._world.verifiers, cache.NAME])
        others = random.sample(names, random.randint(1, len(names)))
        ways = random.choice(((1,), (-1,), (1, -1), (1, -1)))
        span_s = self._span_s()
        self._world.trace("FAULT", "partition", one, others, ways, span_s)
        until, cuts = self._world.loop.time() + span_s, self._network.cuts
        refused = random.random() < 0.4
        for link in [(one, other)[::way] for other in others for way in ways]:
            cuts[link] = max((until, refused), cuts.get(link, (0, False)))
        await asyncio.sleep(span_s)

    async def weather(self):
        kinds = self._random.sample(("lost", "repeated", "delayed"), self._random.randint(1, 3))
        self._network.rates = {kind: self._span_s(0.02, 0.4) for kind in kinds}
        self._world.trace("FAULT", "weather", self._network.rates)
        await asyncio.sleep(3 * self._span_s())
        self._network.rates = {}

    async def evict(self):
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

    async def crash_cache(self):
        """Writes that it has begun go through, unacknowledged. Objects are lost; logs are not."""
        if (process := self._victim([cache.NAME])) is None:
            return
        self._busy.add(cache.NAME)
        if self._random.random() < 0.3:
            self._note("cache drain")
            self._world.store.draining = True
            await asyncio.sleep(self._span_s(0.3, 0.6))
        self._note("cache crash")
        process.alive = False
        self._network.disconnect(process)
        await asyncio.sleep(self._span_s())
        self._world.store.objects.clear()
        process.alive, self._world.store.draining = True, False
        self._busy.remove(cache.NAME)

    async def lie(self):
        if (node := self._victim(self._world.drafters)) is None:
            return
        node.tamper = self._tamper
        await asyncio.sleep(self._span_s())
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
