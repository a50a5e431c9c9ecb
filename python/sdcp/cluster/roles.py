"""Starts one instance of a role, however it is deployed, and answers its health probes."""

import asyncio
import logging
import socket
from collections.abc import Collection
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from prometheus_client import CollectorRegistry

from sdcp.aio import Tasks
from sdcp.cache.base import Unavailable
from sdcp.cache.client import GrpcCache
from sdcp.cache.daemon.main import CacheDaemon
from sdcp.cache.daemon.metrics import TierMetrics
from sdcp.cluster import engines, gpu_budget, kv_budget, ports
from sdcp.cluster.catalog import draft_card, find, target_card
from sdcp.cluster.certificates import Expiry
from sdcp.cluster.state import State
from sdcp.config.settings import SUFFIX, EngineSettings, NodeSettings, Settings, TraceSettings
from sdcp.drafter.options import Source
from sdcp.drafter.proposers.remote.address import is_url
from sdcp.drafter.service import Drafter
from sdcp.engine.base import Scorer, Spread
from sdcp.engine.spec import ALONE, Neighbours
from sdcp.engine.stepping import Stepper
from sdcp.errors import SdcpError
from sdcp.grammar.compiler import GrammarTokenizer, load_grammar_tokenizer
from sdcp.models import Checkpoint, ModelCard, Tokenizer, locate
from sdcp.router.service import Router
from sdcp.service.host import Host
from sdcp.service.metrics import Reading, Readings
from sdcp.service.status import Reporting
from sdcp.tracing import NO_TRACER, Tracer
from sdcp.transport.base import Identity, Role
from sdcp.transport.h2 import server
from sdcp.transport.h2.client import Http2Client
from sdcp.transport.tls.credentials import Credentials
from sdcp.transport.uris import address
from sdcp.verifier.service import Verifier

log = logging.getLogger(__name__)

Service = CacheDaemon | Router | Verifier | Drafter


@dataclass(frozen=True)
class Member:
    """One instance to start. Its settings name its certificate and, for a drafter, one draft."""

    role: Role
    settings: Settings
    card: ModelCard | None = None  # None: a role that has a model finds it by itself
    source: Source | None = None  # for a drafter without a model
    target_folder: Path | None = None  # where a drafter finds the target's tokenizer
    kv_bytes: int = 0  # its engine's part of the host's budget; with 0 it claims one by itself
    alone: bool = False  # the whole cluster is on this machine, and sdcp has started it
    neighbours: Neighbours | None = None  # of its engine, if they are known
    target_tokenizer: bytes | None = None  # its digest, for a draft model that has no `card` yet

    @property
    def engine(self) -> EngineSettings:
        own = self.settings.draft_engine if self.role == "drafter" else self.settings.engine
        return replace(own, max_model_len=self.settings.max_model_len or 0)


async def start_role(
    member: Member,
    stack: AsyncExitStack,
    reserved: socket.socket | None = None,
    daemon: CacheDaemon | None = None,
) -> Service:
    """Starts a role, and returns once it serves. Closing `stack` stops it, even if this raises.

    `daemon` is the host's cache daemon, if it runs on this event loop.
    """
    settings = member.settings
    credentials = _credentials(member.role, settings.node)
    uri = credentials.identity.uri
    if reserved is None:
        name, _, port = (settings.node.listen or "").rpartition(":")
        reserved = ports.reserve(name, int(port)) if port else ports.reserve(*address(uri))
    stack.enter_context(reserved)
    metrics_port = None
    if settings.metrics.port is not None:
        metrics_port = ports.reserve(settings.metrics.host, settings.metrics.port)
        stack.enter_context(metrics_port)
    client = Http2Client(credentials)
    stack.push_async_callback(client.close)

    service = await _make(member, uri, client, stack, daemon)

    # The service closes before its server: a router ends its sessions while it can still be heard.
    serving = await stack.enter_async_context(AsyncExitStack())
    stack.push_async_callback(service.close)
    if isinstance(service, Verifier | Drafter):
        await service.start()
    registry = _cache_metrics(service) if isinstance(service, CacheDaemon) else service.metrics
    _watch_certificate(service, credentials, registry, stack)
    listener = ports.open_up(reserved)
    serving.push_async_callback(
        (await server.serve(service.handle, credentials, listener, settings.transport)).close
    )
    log.info("%s serves at %s", member.role, uri)  # before a router can have heard its report
    if metrics_port is not None:
        from sdcp.cluster import plain  # uvicorn is slow to import

        checks = {"/live": lambda: live(service), "/ready": lambda: ready(service)}
        await stack.enter_async_context(
            plain.metrics(registry, checks, ports.open_up(metrics_port))
        )
    return service


def _watch_certificate(
    service: Service, credentials: Credentials, registry: CollectorRegistry, stack: AsyncExitStack
) -> None:
    def read() -> list[Reading]:
        left_s = credentials.validity().left.total_seconds()
        return [Reading("certificate_seconds_left", "Until its certificate expires.", left_s)]

    registry.register(Readings(read))
    tasks = Tasks()
    tasks.spawn(service.health.follow("certificate", Expiry(credentials.validity).trouble))
    stack.push_async_callback(tasks.close)


async def reported(router: Router, uris: Collection[str]) -> None:
    """Waits until the router has heard from each of these instances."""
    while not all(uri in router.registry.instances for uri in uris):
        await asyncio.sleep(0.005)


async def live(service: Service) -> str | None:
    """What is wrong that a restart would cure. A blocked event loop fails by not answering."""
    if isinstance(service, Verifier | Drafter) and service.reporter.stuck:
        return "the engine is stuck in a pass"
    return None


async def ready(service: Service) -> str | None:
    """Why the instance should get no work, or None if it may."""
    if isinstance(service, CacheDaemon):
        return "it is draining" if service.draining else service.health.trouble
    if isinstance(service, Router):
        return service.trouble()
    if service.reporter.draining:
        return "it is draining"
    unheard = None if service.reporter.heard else "no router has heard it"
    return await live(service) or service.health.trouble or unheard


def _credentials(role: Role, node: NodeSettings) -> Credentials:
    if node.ca is None or node.cert is None:
        raise SdcpError(f"a {role} needs --ca and --cert; `sdcp pki` makes them")
    credentials = Credentials(
        node.ca, node.cert, node.key or node.cert.with_suffix(".key"), node.crl
    )
    if credentials.identity.role != role:
        raise SdcpError(f"{node.cert} is for a {credentials.identity.role}, not a {role}")
    return credentials


async def _make(
    member: Member, uri: str, client: Http2Client, stack: AsyncExitStack, daemon: CacheDaemon | None
) -> Service:
    """Builds a role on what it needs: this host's cache daemon, an engine's thread, a model."""
    settings, node = member.settings, member.settings.node
    state = State.of_host(settings.state_dir)
    socket_dir = node.socket_dir or state.sockets
    if member.role == "cache":
        state.prepare()
        options = replace(settings.cache, uri=uri, folder=state.cache, socket_dir=socket_dir)
        return await CacheDaemon.start(options, client, settings.extensions, member.alone)

    try:
        cache = await GrpcCache.connect(socket_dir, member.role, node.cache_wait_s)
    except Unavailable as error:
        raise SdcpError(f"{error}; start `sdcp cache` on this host") from None
    stack.push_async_callback(cache.close)
    if daemon is not None:
        cache.appender = partial(daemon.append, member.role)
    tracer = _tracer(settings.trace, Identity(member.role, uri), stack)
    host = Host(uri, client, cache, settings.extensions, tracer=tracer)
    if member.role == "router":
        always = settings.always_speculate or settings.router.always_speculate
        router = Router(host, replace(settings.router, always_speculate=always))
        router.start()
        return router

    executor = ThreadPoolExecutor(1, f"sdcp-{member.role}")
    stack.callback(executor.shutdown, wait=False, cancel_futures=True)
    reporting = Reporting(node.routers, node.ttl_ms)
    if member.role == "drafter":
        source, folder = await _source(member, host, executor, stack)
        grammar_tokenizer = await _grammar_tokenizer(folder or settings.target, host)
        return Drafter(host, settings.drafter, source, executor, reporting, grammar_tokenizer)

    card = member.card or await asyncio.to_thread(target_card, settings)
    scorer = await _load(card, member, executor, stack)
    grammar_tokenizer = await _grammar_tokenizer(card.folder, host)
    card = replace(card, name=settings.target_name)
    return Verifier(host, settings.verifier, card, scorer, executor, reporting, grammar_tokenizer)


def _tracer(settings: TraceSettings, identity: Identity, stack: AsyncExitStack) -> Tracer:
    if settings.endpoint is None:
        return NO_TRACER
    try:
        from sdcp.cluster.otlp import OtlpTracer
    except ImportError:
        raise SdcpError(
            "trace.endpoint needs the otlp extra: "
            "pip install opentelemetry-sdk opentelemetry-exporter-otlp-proto-http"
        ) from None
    tracer = OtlpTracer(identity, settings.endpoint, settings.share)
    stack.push_async_callback(asyncio.to_thread, tracer.close)
    return tracer


def _cache_metrics(daemon: CacheDaemon) -> CollectorRegistry:
    def read() -> list[Reading]:
        return [
            Reading(f"cache_{name}", f"The number of {name} in the cache.", value)
            for name, value in daemon.stats()._asdict().items()
        ] + [Reading("cache_log_bytes", "What the logs take of their budget.", daemon.log_bytes)]

    registry = CollectorRegistry()
    registry.register(Readings(read))
    registry.register(daemon.health)
    registry.register(TierMetrics(daemon.tier_stats))
    return registry


async def _source(
    member: Member, host: Host, executor: Executor, stack: AsyncExitStack
) -> tuple[Source, Path | None]:
    """What a drafter drafts with, and a folder with the target's tokenizer if one is known."""
    settings, folder = member.settings, member.target_folder
    if member.source is not None or settings.drafts == (SUFFIX,):
        return member.source or Source.without_model(SUFFIX), folder
    if is_url(settings.drafts[0]):
        return await _served(settings, host, stack), folder
    card = member.card or await asyncio.to_thread(
        draft_card, settings.drafts[0], settings, member.target_tokenizer
    )
    card = replace(card, adapters=(), head=None)  # it may be the target's too
    scorer = await _load(card, member, executor, stack)
    assert not isinstance(scorer, Stepper)
    if isinstance(scorer, Spread):
        stack.push_async_callback(asyncio.to_thread, scorer.close)
    return Source(card.name, card.weights, card.tokenizer, scorer), folder or card.folder


async def _grammar_tokenizer(model: str | Path | None, host: Host) -> GrammarTokenizer | None:
    if model is None or not host.extensions:
        return None
    try:
        return await asyncio.to_thread(lambda: load_grammar_tokenizer(locate(model, weights=False)))
    except (SdcpError, ValueError) as error:
        log.warning("serving without grammars: %s", error)
        return None


async def _served(settings: Settings, host: Host, stack: AsyncExitStack) -> Source:
    from sdcp.drafter.proposers.remote.server import DraftServer  # httpx is slow to import

    folder = await asyncio.to_thread(find, settings.target_model, settings)
    tokenizer = await asyncio.to_thread(Tokenizer.load, folder)
    url, options, insist = settings.drafts[0], settings.draft_server, settings.always_speculate
    remote = await asyncio.to_thread(DraftServer, url, options, tokenizer, host.now, insist)
    stack.push_async_callback(remote.close)
    await remote.start()
    return replace(Source.without_model(remote.name, tokenizer.digest), server=remote)


async def _load(
    card: ModelCard, member: Member, executor: Executor, stack: AsyncExitStack
) -> Scorer | Stepper:
    log.info("loading %s", card.name)
    engine, is_drafter = member.engine, member.role == "drafter"
    if not (kv_bytes := member.kv_bytes) and not engine.kv_tokens:
        claims = State.of_host(member.settings.state_dir).kv_claims
        weights = await asyncio.to_thread(lambda: Checkpoint(card.folder).weight_bytes)
        claim = kv_budget.claim(claims, member.role, member.settings.kv_memory_bytes, weights)
        kv_bytes = stack.enter_context(claim)
    engine = replace(engine, host_kv_bytes=kv_bytes)
    neighbours = member.neighbours or (gpu_budget.LONE_DRAFTER if is_drafter else ALONE)
    load = partial(engines.load, card, engine, is_drafter, neighbours)
    return await asyncio.get_running_loop().run_in_executor(executor, load)
