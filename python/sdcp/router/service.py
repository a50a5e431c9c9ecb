"""The router as a service: its resources, its timer, and the entry point for front ends."""

import asyncio
from dataclasses import replace
from urllib.parse import unquote

from prometheus_client import CollectorRegistry, Gauge

from sdcp.protocol.codes import Feature
from sdcp.protocol.messages import Event, Output, Status, without_extensions
from sdcp.protocol.problems import Problem
from sdcp.protocol.refs import base64url, parse_session
from sdcp.router import contract
from sdcp.router.dialect import Dialect
from sdcp.router.driver import Cluster
from sdcp.router.generation import Generation
from sdcp.router.incidents import Incidents
from sdcp.router.options import RouterOptions
from sdcp.router.owner_log import OwnerLog, SessionSpec
from sdcp.router.placement import Affinity, honours
from sdcp.router.registry import Instance, Registry
from sdcp.router.request import BadRequest, NotReady, Overloaded, Request, Target, UnknownSession
from sdcp.router.session import Session
from sdcp.service.host import Host
from sdcp.service.routes import Call, Route, Routes
from sdcp.service.status import WATCH_S
from sdcp.transport.base import NoResponse, Unreachable

_REVIEW_S = 0.25
_PAUSED_S = 1.0
_STRAYS_AT_ONCE = 64


class Router:
    """Admits requests, and passes what verifiers and drafters report on to their sessions."""

    def __init__(self, host: Host, options: RouterOptions) -> None:
        self.host = host
        self.metrics = CollectorRegistry()
        self.incidents = Incidents(self.metrics)
        self.registry = Registry(options.peers, seed=host.uri)
        self.generations: dict[str, Generation] = {}  # by id, until cleaned up
        self._cluster = Cluster(host, options, self.incidents)
        self._affinity = Affinity()
        self._runs: dict[str, asyncio.Task[None]] = {}
        self._strays: set[bytes] = set()
        Gauge("sdcp_sessions", "Sessions in progress.", registry=self.metrics).set_function(
            lambda: len(self.generations)
        )
        routes = [
            Route("PUT", "instances/{}/status", ("drafter", "verifier"), "status", self._status),
            Route("POST", "events", ("verifier",), "event", self._event),
        ]
        if host.extensions:
            routes.append(Route("POST", "x-outputs", ("verifier",), "outputs", self._outputs))
        self.handle = Routes(routes).handle

    def start(self) -> None:
        self._cluster.tasks.spawn(self._review_forever())

    async def close(self) -> None:
        for generation in self.generations.values():
            generation.cancel()
        if self._runs:
            await asyncio.wait(self._runs.values(), timeout=2.0)
        await self._cluster.tasks.close()

    def ready(self, target: Target) -> bool:
        return bool(self.registry.shortlist(target, self.host.now()))

    async def generate(self, request: Request) -> Generation:
        """Returns once a verifier holds the session. Raises BadRequest, Overloaded or NotReady."""
        self._check_room()
        now = self.host.now()
        verifiers = self.registry.shortlist(request.target, now, self._affinity.holders(request))
        if not verifiers:
            raise NotReady(f"no verifier is serving {request.target.name}")
        able = [v for v in verifiers if honours(v, request)]
        contract.check_fit(request, (able or verifiers)[0])
        if request.max_tokens is None:
            request = replace(request, max_tokens=contract.portable_room(request, able))
        while True:
            verifier = self._affinity.place(request, able)
            able.remove(verifier)
            try:
                return await self._open(request, verifier, able)
            except Overloaded:
                if not able:
                    raise

    async def adopt(self, label: str, scope: bytes) -> Generation:
        """Takes over a resumable session, whoever serves it and even if it has ended.

        Returns once its output so far is known. Raises UnknownSession, Overloaded or NotReady.
        """
        session_id = parse_session(label)
        if session_id is None:
            raise UnknownSession
        owner_log = OwnerLog(self.host, session_id, scope)
        spec = await owner_log.look_up()
        while (earlier := self.generations.get(label)) is not None:
            earlier.perform(earlier.session.on_superseded())
            await asyncio.wait([self._runs[label]])
        self._check_room()
        return await self._admit(session_id, spec, owner_log, None)

    def _check_room(self) -> None:
        limit = self._cluster.options.max_sessions
        if len(self.generations) >= limit:
            raise Overloaded(f"the router is at its limit of {limit} sessions")

    async def _open(
        self, request: Request, verifier: Instance, others: list[Instance]
    ) -> Generation:
        drafters = self.registry.drafters(request.target.tokenizer, self.host.now())
        terms = contract.build(request, verifier, drafters, self.host.entropy, others)
        spec = SessionSpec(request, terms)
        session_id, owner_log = self.host.entropy(16), None
        if request.note is not None:
            if not self.host.extensions:
                raise BadRequest("a router without extensions cannot make a response resumable")
            owner_log = OwnerLog(self.host, session_id, request.scope, spec.encode())
        return await self._admit(session_id, spec, owner_log, verifier)

    async def _admit(
        self, session_id: bytes, spec: SessionSpec, owner: OwnerLog | None, first: Instance | None
    ) -> Generation:
        host, options = self.host, self._cluster.options
        session = Session(session_id, *spec, host.cache.uri, self.registry, options, host.now())
        generation = Generation(self._cluster, session, owner, first)
        self.generations[session.label] = generation
        self._runs[session.label] = self._cluster.tasks.spawn(self._run(generation))
        try:
            await generation.admission()
        except BaseException:
            generation.cancel()
            raise
        return generation

    async def _run(self, generation: Generation) -> None:
        try:
            await generation.run()
        finally:
            del self.generations[generation.id], self._runs[generation.id]

    async def _review_forever(self) -> None:
        while True:
            for instance in self.registry.expire(self.host.now()):
                self.incidents.note_loss(instance, "its status lapsed")
            for generation in self.generations.values():
                generation.perform(generation.session.on_tick(self.host.now()))
            reviewed_at = self.host.now()
            await self._cluster.changed.wait(_REVIEW_S)
            if self.host.now() - reviewed_at > _PAUSED_S:
                await asyncio.sleep(_PAUSED_S)  # it could hear no report meanwhile: let them come

    async def _status(self, call: Call) -> None:
        status: Status = call.message
        if unquote(call.segment) != status["instance"]:
            raise Problem(400, "the path and the body name different instances")
        if not self.host.extensions:
            status = without_extensions(status)
        before = self.registry.instances.get(call.peer.uri)
        was_alive = before is not None and not before.lost
        was_draining = before is not None and before.draining
        instance = self.registry.report(call.peer, status, self.host.now())
        if instance.draining != was_draining:
            self._cluster.changed.notify()
        if instance is before:
            return
        if was_alive:
            self.incidents.note_loss(instance, "it restarted")
        if instance.has(Feature.WATCH):
            self._cluster.tasks.spawn(self._watch(instance))
        self._cluster.changed.notify()

    async def _watch(self, instance: Instance) -> None:
        url = f"{instance.uri}/x-watch"
        while not instance.lost:
            try:
                await self.host.call(instance.identity.role, "GET", url, timeout_s=2 * WATCH_S)
            except Unreachable as error:
                self._cluster.lose(instance, str(error))
            except (NoResponse, Problem):
                await asyncio.sleep(1.0)
            else:
                await asyncio.sleep(0.01)

    async def _event(self, call: Call) -> None:
        event: Event = call.message
        if generation := self.generations.get(base64url(event["session"])):
            generation.perform(generation.session.on_event(call.peer.uri, event, self.host.now()))

    async def _outputs(self, call: Call) -> None:
        now = self.host.now()
        for output in call.message:
            generation = self.generations.get(base64url(output["session"]))
            if generation and generation.session.is_held_by(call.peer.uri, output["epoch"]):
                generation.perform(generation.session.on_output(output, now))
            elif generation is None and not output["final"]:
                self._stop_stray(call.peer.uri, output)

    def _stop_stray(self, verifier: str, output: Output) -> None:
        """Suspends a session that a verifier still runs for this router from before a restart."""
        session = output["session"]
        call = Dialect(verifier, extended=True).release(session, output["epoch"], suspend=True)
        if call and session not in self._strays and len(self._strays) < _STRAYS_AT_ONCE:
            self._strays.add(session)
            sending = self._cluster.tasks.spawn(self._cluster.send(call))
            sending.add_done_callback(lambda _: self._strays.remove(session))
