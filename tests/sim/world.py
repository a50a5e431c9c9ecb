"""A cluster of the real roles on a virtual loop. It injects no faults and checks nothing.

world = World(Shape(verifiers=100, delay_s=0.0002), seed=1)
world.run(main())  # which awaits world.start(), then uses world.processes["r0"].role
"""

import asyncio
import contextlib
from dataclasses import dataclass, field
from random import Random

from sdcp.drafter.options import DrafterOptions, Source
from sdcp.drafter.service import Drafter
from sdcp.errors import SdcpError
from sdcp.router.options import RouterOptions
from sdcp.router.registry import Peer
from sdcp.router.request import Target
from sdcp.router.service import Router
from sdcp.service.host import Host
from sdcp.service.status import Reporting
from sdcp.transport.base import Identity
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.service import Verifier
from tests.sim import cache, model
from tests.sim.loop import Engine, Process, VirtualLoop
from tests.sim.network import HttpClient, Network
from tests.support import toy

_CARD = toy.card()
_TARGET_COST = model.Cost(0.02, 0.0005)
_DRAFT_COST = model.Cost(0.001, 0.00005)
TARGET = Target(_CARD.name, _CARD.tokenizer, model.VOCAB, model.CONTEXT, _CARD.weights)


@dataclass(frozen=True)
class Shape:
    """Processes are named r0, v0, d0 and so on, and cache."""

    routers: int = 1
    verifiers: int = 2
    drafters: tuple = (1.0,)  # for each, the noise of its model, or "suffix"
    plain: tuple = ()  # the names of those without extensions
    delay_s: float = 0.001
    target_cost: model.Cost = _TARGET_COST
    draft_cost: model.Cost = _DRAFT_COST
    scorer: type = model.Scorer
    kv_blocks: int = 1 << 16
    contexts: tuple = ()  # of the first verifiers, where that is not the model's
    misconfigured: tuple = ()  # the names of verifiers whose daemon refuses the routers' logs
    log_bytes: int = 1 << 30
    ttl_ms: int = 5000
    router_options: dict = field(default_factory=dict)
    verifier_options: dict = field(default_factory=dict)
    drafter_options: dict = field(default_factory=dict)


class Node(Process):
    """The process of a role."""

    role = identity = scorer = None
    tamper = None  # may change each request that it sends
    listening = True  # a router's front end
    misconfigured = False

    def kill_timer(self):
        """Has the task raise that applies the role's deadlines."""

        def die(*_):
            raise Injected

        if self.identity.role == "router":
            self.role.registry.expire = die
        else:
            self.role._driver.tick = die


class Injected(Exception):
    """A bug that the simulator has planted."""


class World:
    def __init__(self, shape, seed, witness=None, trace=None):
        self.shape = shape
        self.random = Random(f"world {seed}")
        self.loop = VirtualLoop(self.random)
        self.trace = trace or (lambda *event: None)
        self.network = Network(self.loop, self.random, shape.delay_s, self.trace)
        self.store = cache.Store(shape.log_bytes)
        self.processes = self.network.listeners
        for name in ("wires", cache.NAME):
            self.processes[name] = Process(self.loop, name)
        self.routers = [f"r{n}" for n in range(shape.routers)]
        self.verifiers = [f"v{n}" for n in range(shape.verifiers)]
        self.drafters = [f"d{n}" for n in range(len(shape.drafters))]
        self.names = self.routers + self.verifiers + self.drafters
        self._witness = witness

    def run(self, main):
        try:
            return self.loop.run(main)
        finally:
            self.store.close()

    async def start(self):
        """Returns once every router knows every instance."""
        await asyncio.gather(*map(self.boot, self.names))
        wanted = len(self.verifiers) + len(self.drafters)
        for name in self.routers:
            while len(self.processes[name].role.registry.instances) < wanted:
                await asyncio.sleep(0.01)

    def boot(self, name):
        """Starts a new life under a name, and returns the task that brings it up."""
        node = self.processes[name] = Node(self.loop, name)
        role = {"r": "router", "v": "verifier", "d": "drafter"}[name[0]]
        node.identity = Identity(role, f"https://{name}")
        node.misconfigured = name in self.shape.misconfigured
        host = Host(
            node.identity.uri,
            HttpClient(self.network, node, self._witness),
            cache.CacheClient(self.network, self.store, node, self._witness),
            name not in self.shape.plain,
            self.loop.time,
            self.random.randbytes,
        )
        node.role = getattr(self, f"_{role}")(node, host)

        async def start():
            if role == "router":
                node.role.start()
            else:
                await node.role.start()
            node.spawn(exit_on_failure())

        async def exit_on_failure():
            with contextlib.suppress(SdcpError):
                await node.role.watch()
            node.listening = False
            node.kill()
            self.network.disconnect(node)

        return node.spawn(start())

    def _reporting(self):
        return Reporting(tuple(f"https://{name}" for name in self.routers), self.shape.ttl_ms)

    def _router(self, node, host):
        peers = tuple(Peer(f"https://{name}", trusted=True) for name in self.drafters)
        return Router(host, RouterOptions(peers, **self.shape.router_options))

    def _verifier(self, node, host):
        shape = self.shape
        node.scorer = shape.scorer(self.loop.spend, shape.target_cost, shape.kv_blocks)
        node.scorer.context = dict(enumerate(shape.contexts)).get(int(node.name[1:]), model.CONTEXT)
        options = VerifierOptions(**shape.verifier_options)
        return Verifier(host, options, _CARD, node.scorer, Engine(), self._reporting())

    def _drafter(self, node, host):
        shape = self.shape
        noise = shape.drafters[int(node.name[1:])]
        if noise == "suffix":
            source = Source.without_model("suffix")
        else:
            node.scorer = shape.scorer(self.loop.spend, shape.draft_cost, shape.kv_blocks, noise)
            card = toy.card(f"draft-{noise}")
            source = Source(card.name, card.weights, card.tokenizer, node.scorer)
        options = DrafterOptions(target_vocab=model.VOCAB, **shape.drafter_options)
        return Drafter(host, options, source, Engine(), self._reporting())
