"""Any mix of real roles and scripted peers in one process, over real TLS, HTTP/2 and gRPC.

async with Rig(tmp_path) as rig:
    router = await rig.router()
    await rig.verifier(ToyScorer())
    await rig.drafter(ToyScorer(noise=1))
    tokens = await rig.tokens([1, 2, 3], max_tokens=20)
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import replace

import cbor2

from sdcp.cache.client import GrpcCache
from sdcp.cache.daemon.main import CacheDaemon, CacheOptions
from sdcp.drafter.options import DrafterOptions, Source
from sdcp.drafter.service import Drafter
from sdcp.grammar.compiler import load_grammar_tokenizer
from sdcp.router.options import RouterOptions
from sdcp.router.registry import Peer
from sdcp.router.request import Request, Target
from sdcp.router.service import Router
from sdcp.service.host import Host
from sdcp.service.status import Reporting
from sdcp.transport.base import Response
from sdcp.transport.h2.client import Http2Client
from sdcp.transport.h2.server import serve
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.service import Verifier
from tests.support import toy
from tests.support.cache import until
from tests.support.pki import Authority

_DRAFTER_SLOTS = 4


class Node:
    """A listening peer. Set `intercept = async (request, handle) -> Response` to inject faults."""

    def __init__(self, uri):
        self.uri = uri
        self.host = self.role = self.intercept = None
        self.traffic = []  # (request, response), in the order of the responses
        self.stack = AsyncExitStack()
        self.killed = False

    async def handle(self, request):
        handle = self.role.handle if self.role else _no_content
        response = await (self.intercept(request, handle) if self.intercept else handle(request))
        self.traffic.append((request, response))
        return response

    def metric(self, name, **labels):
        return self.role.metrics.get_sample_value(name, labels)

    async def kill(self):
        self.killed = True
        await self.stack.aclose()


async def _no_content(_request):
    return Response(204, {})


def _knows(router, uri):
    """Whether a live instance has this URI. A lost one may have had the same port."""
    instance = router.registry.instances.get(uri)
    return instance is not None and not instance.lost


class Rig:
    def __init__(self, folder, extensions=True, card=None, cache=()):
        self._cache_options = dict(cache)
        self.folder = folder
        self.extensions = extensions
        self.card = card or toy.card()
        self.grammar_tokenizer = (
            load_grammar_tokenizer(card.folder) if card and card.folder.is_dir() else None
        )
        self.authority = Authority(folder / "pki")
        self.nodes = []
        self.routers = []  # roles report to those started before them
        self.router_node = self.target = None
        # A router is told whom to trust when it starts, so these addresses exist beforehand.
        self._trusted = [self.authority.endpoint("drafter") for _ in range(_DRAFTER_SLOTS)]

    async def __aenter__(self):
        endpoint = self.authority.endpoint("cache")
        self.cache = node = Node(endpoint[1])
        self.nodes.append(node)
        client = Http2Client(endpoint[2])
        node.stack.push_async_callback(client.close)
        options = CacheOptions(
            node.uri, self.folder / "logs", self.folder / "sockets", **self._cache_options
        )
        node.role = await CacheDaemon.start(options, client, alone=True)
        node.stack.push_async_callback(node.role.close)
        await self._listen(node, endpoint)
        return self

    async def __aexit__(self, *_):
        for node in (*self.routers, *reversed(self.nodes)):
            await node.kill()
        for listener, _, _ in self._trusted:
            listener.close()

    async def _node(self, role, endpoint, extensions, wrap_cache=None):
        node = Node(endpoint[1])
        self.nodes.append(node)
        client = Http2Client(endpoint[2])
        node.stack.push_async_callback(client.close)
        cache = await GrpcCache.connect(self.folder / "sockets", role)
        node.stack.push_async_callback(cache.close)
        extensions = self.extensions if extensions is None else extensions
        node.host = Host(node.uri, client, wrap_cache(cache) if wrap_cache else cache, extensions)
        return node

    async def _listen(self, node, endpoint):
        server = await serve(node.handle, endpoint[2], endpoint[0])
        node.stack.push_async_callback(server.close)
        return node

    async def _run(self, node, endpoint, intercept):
        """Starts a drafter or verifier, and waits until the router knows it."""
        node.intercept = intercept
        node.stack.push_async_callback(node.role.close)
        await self._listen(node, endpoint)
        await node.role.start()
        for router in self.routers:
            if router.role and not router.killed:
                await until(lambda router=router: _knows(router.role, node.uri))
        return node

    def _services(self, node, ttl_ms):
        executor = ThreadPoolExecutor(1)
        node.stack.callback(executor.shutdown, wait=False)
        return executor, Reporting(tuple(router.uri for router in self.routers), ttl_ms)

    async def peer(self, role, prefix=""):
        """A scripted peer that answers 204. Start a router first if it should get the reports."""
        endpoint = self.authority.endpoint(role, prefix)
        node = await self._listen(await self._node(role, endpoint, None), endpoint)
        if role == "router" and self.router_node is None:
            self.router_node = node
            self.routers.append(node)
        return node

    async def router(self, extensions=None, wrap_cache=None, peers=(), **options):
        endpoint = self.authority.endpoint("router")
        self.router_node = node = await self._node("router", endpoint, extensions, wrap_cache)
        self.routers.append(node)
        peers = (*peers, *(Peer(uri, trusted=True) for _, uri, _ in self._trusted))
        node.role = Router(node.host, RouterOptions(peers, **{"always_speculate": True, **options}))
        node.role.start()
        node.stack.push_async_callback(node.role.close)
        return await self._listen(node, endpoint)

    async def verifier(
        self,
        scorer,
        extensions=None,
        wrap_cache=None,
        ttl_ms=5000,
        prefix="",
        intercept=None,
        **options,
    ):
        endpoint = self.authority.endpoint("verifier", prefix)
        node = await self._node("verifier", endpoint, extensions, wrap_cache)
        card = self.card
        self.target = Target(card.name, card.tokenizer, scorer.vocab, scorer.context, card.weights)
        node.role = Verifier(
            node.host,
            VerifierOptions(**options),
            card,
            scorer,
            *self._services(node, ttl_ms),
            self.grammar_tokenizer,
        )
        return await self._run(node, endpoint, intercept)

    async def drafter(
        self,
        source,
        name="draft",
        trusted=True,
        extensions=None,
        ttl_ms=5000,
        intercept=None,
        **options,
    ):
        """`source` is a scorer, a function that proposes, "suffix", or a Source."""
        endpoint = self._trusted.pop() if trusted else self.authority.endpoint("drafter")
        node = await self._node("drafter", endpoint, extensions)
        if source == "suffix":
            source = Source.without_model("suffix")
        elif callable(source):
            source = Source.without_model(name, propose=source)
        elif not isinstance(source, Source):
            source = Source(name, toy.card(name).weights, self.card.tokenizer, source)
        defaults = DrafterOptions(target_vocab=self.target and self.target.vocab)
        node.role = Drafter(
            node.host,
            replace(defaults, **options),
            source,
            *self._services(node, ttl_ms),
            self.grammar_tokenizer,
        )
        return await self._run(node, endpoint, intercept)

    async def generate(self, prompt, **request):
        return await self.router_node.role.generate(Request(self.target, list(prompt), **request))

    async def tokens(self, prompt, **request):
        return await read(await self.generate(prompt, **request))


async def read(generation, faults=None):
    """All of a generation's tokens. `faults[n]` is awaited once n of them have arrived."""
    tokens, faults = [], dict(faults or {})
    async with asyncio.timeout(60):
        async for chunk in generation:
            tokens += chunk.tokens
            for count in [count for count in faults if count <= len(tokens)]:
                assert chunk.finish is None, "the fault came too late"
                await faults.pop(count)()
    return tokens


def sent(node, method, ending):
    """The messages that a node has been sent, and has answered, at paths with this ending."""
    return [
        cbor2.loads(request.body)
        for request, _ in node.traffic
        if request.method == method and request.path.endswith(ending)
    ]
