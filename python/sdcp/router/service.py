"""The router as a service: its resources, its timer, and the entry point for front ends."""

import asyncio
from dataclasses import replace
from typing import NoReturn
from urllib.parse import unquote, urlencode

from prometheus_client import CollectorRegistry, Gauge

from sdcp.cache.base import CacheError, Missing
from sdcp.cache.probe import failure_of, reach_log
from sdcp.cache.refs import LOG, PROBE_SPACE
from sdcp.health import Cause, Health
from sdcp.protocol import log
from sdcp.protocol.codes import Feature
from sdcp.protocol.messages import Event, Output, Status, without_extensions
from sdcp.protocol.problems import Problem
from sdcp.protocol.refs import base64url, from_base64url, parse_session, session_url
from sdcp.router import contract, rebalance
from sdcp.router.dialect import Dialect
from sdcp.router.driver import Cluster
from sdcp.router.effects import IncidentKind
from sdcp.router.generation import Generation
from sdcp.router.incidents import Incidents
from sdcp.router.options import RouterOptions
from sdcp.router.owner_log import OwnerLog, SessionSpec
from sdcp.router.placement import Affinity, honours, roomy
from sdcp.router.registry import Instance, Registry
from sdcp.router.request import (
    BadRequest,
    NotReady,
    Overloaded,
    Rejected,
    Request,
    Target,
    UnknownSession,
    Unserved,
)
from sdcp.router.session import Session
from sdcp.service.host import Host
from sdcp.service.metrics import Reading, Readings
from sdcp.service.routes import Call, Route, Routes
from sdcp.service.status import WATCH_S
from sdcp.transport.base import NoResponse, Role, Unreachable

_REVIEW_S = 0.25
_PAUSED_S = 1.0
_RECHECK_S = 0.5
_STRAYS_AT_ONCE = 64


class Router:
    """Admits requests, and passes what verifiers and drafters report on to their sessions."""

    def __init__(self, host: Host, options: RouterOptions) -> None:
        self.host = host
        self.metrics = CollectorRegistry()
        self.incidents = Incidents(self.metrics)
        self.registry = Registry(options.peers, seed=host.uri)
        self.generations: dict[str, Generation] = {}  # by id, until cleaned up
        self.health = Health()
        self.health.on_change = self._note_own_trouble
        self.metrics.register(self.health)
        self.metrics.register(Readings(self._readings))
        self.max_sessions = options.max_sessions
        self._cluster = Cluster(host, options, self.incidents, self.registry)
        self._probe_ref = f"{host.cache.uri}/{PROBE_SPACE}{LOG}"
        self._affinity = Affinity()
        self._runs: dict[str, asyncio.Task[None]] = {}
        self._strays: set[bytes] = set()
        Gauge("sdcp_sessions", "Sessions in progress.", registry=self.metrics).set_function(
            lambda: len(self.generations)
        )
        notifiers: tuple[Role, ...] = ("verifier", "drafter") if host.extensions else ("verifier",)
        routes = [
            Route("PUT", "instances/{}/status", ("drafter", "verifier"), "status", self._status),
            Route("POST", "events", notifiers, "event", self._event),
        ]
        if host.extensions:
            routes.append(Route("POST", "x-outputs", ("verifier",), "outputs", self._outputs))
        self.handle = Routes(routes).handle

    def start(self) -> None:
        probing = self.health.follow("cache", lambda: failure_of(self.host.cache.probe()))
        self._cluster.tasks.spawn_essential("timer", self._review_forever())
        self._cluster.tasks.spawn_essential("probe", probing)

    async def watch(self) -> NoReturn:
        """Waits for a failure that the router cannot outlive, and raises it."""
        await self._cluster.tasks.watch()

    async def close(self) -> None:
        for generation in self.generations.values():
            generation.cancel()
        if self._runs:
            await asyncio.wait(self._runs.values(), timeout=2.0)
        await self._cluster.tasks.close()

    def ready(self, target: Target) -> bool:
        return self.trouble(target) is None

    def trouble(self, target: Target | None = None) -> str | None:
        """Why a request for the target could not be served now; with None, for any target."""
        if self.health.trouble is not None:
            return self.health.trouble
        if target is not None:
            verifiers = self.registry.shortlist(target, self.host.now())
        else:
            known = self.registry.instances.values()
            verifiers = [i for i in known if i.identity.role == "verifier" and not i.lost]
        if not verifiers:
            return "no verifier reports to this router"
        if all(verifier.fault for verifier in verifiers):
            return f"no verifier can serve; {verifiers[0].uri}: {verifiers[0].fault}"
        return None

    def _note_own_trouble(self, cause: Cause, trouble: str | None) -> None:
        detail = trouble or f"the trouble with the {cause.replace('_', ' ')} is over"
        kind: IncidentKind = "trouble" if trouble else "recovered"
        self.incidents.record(kind, None, f"router {self.host.uri}: {detail}")

    def _readings(self) -> list[Reading]:
        faulty = sum(bool(i.fault) for i in self.registry.instances.values() if not i.lost)
        return [Reading("instances_faulty", "Instances in trouble or set aside.", faulty)]

    async def generate(self, request: Request) -> Generation:
        """Returns once a verifier holds the session. Raises BadRequest, Overloaded or NotReady."""
        self._check_room()
        contract.check_prompt(request)

        def narrow(verifiers: list[Instance]) -> list[Instance]:
            verifiers = [v for v in verifiers if honours(v, request)] or verifiers
            names = request.speculation.drafters or ()
            with_head = [v for v in verifiers if any(map(v.head_named, names))] if names else []
            return roomy(request, with_head or verifiers)

        holders = self._affinity.holders(request)
        able = self.registry.shortlist(request.target, self.host.now(), holders, narrow)
        if not able:
            raise NotReady(f"no verifier is serving {request.target.name}")
        room, length = able[0].context(request.target), len(request.prompt)
        if room < request.least_context <= self.registry.context(request.target, self.host.now()):
            raise NotReady(f"no verifier with room for {length} tokens can serve now")
        contract.check_fit(request, able[0])
        if request.max_tokens is None:
            request = replace(request, max_tokens=contract.portable_room(request, able))
        return await self._open_at_any(request, able)

    async def _open_at_any(self, request: Request, verifiers: list[Instance]) -> Generation:
        """Tries the verifiers in turn. A request is taken to be bad once two have said so."""
        rejections: dict[Instance, Rejected] = {}
        while True:
            verifier = self._affinity.place(request, verifiers)
            verifiers.remove(verifier)
            try:
                generation = await self._open(request, verifier, verifiers)
            except (Overloaded, Unserved, Rejected) as refusal:
                if isinstance(refusal, Rejected):
                    rejections[verifier] = refusal
                if not verifiers or len(rejections) > 1:
                    raise next(iter(rejections.values()), refusal) from None
            else:
                for verifier, rejection in rejections.items():
                    self._cluster.strike(verifier, str(rejection))
                return generation

    async def look_up(self, label: str, scope: bytes) -> tuple[Request, int]:
        """A resumable session's request and length of output. It leaves the session alone."""
        if (session_id := parse_session(label)) is None:
            raise UnknownSession
        spec = await OwnerLog(self.host, session_id, scope).look_up()
        try:
            ref = f"{session_url(self.host.cache.uri, session_id)}/{LOG}"
            history = log.replay((await self.host.cache.read_log(ref)).records, None)
        except Missing:
            raise UnknownSession from None
        except (CacheError, log.BrokenLog) as error:
            raise NotReady(f"the log store cannot be read: {error}") from None
        return spec.request, len(history.tokens)

    async def adopt(self, label: str, scope: bytes, trace: str = "") -> Generation:
        """Takes over a resumable session, whoever serves it and even if it has ended.

        Returns once its output so far is known. Raises UnknownSession, Overloaded or NotReady.
        """
        session_id = parse_session(label)
        if session_id is None:
            raise UnknownSession
        owner_log = OwnerLog(self.host, session_id, scope)
        spec = await owner_log.look_up()
        spec = spec._replace(request=replace(spec.request, trace=trace))
        while (earlier := self.generations.get(label)) is not None:
            earlier.perform(earlier.session.on_superseded())
            await asyncio.wait([self._runs[label]])
        self._check_room()
        return await self._admit(session_id, spec, owner_log, None)

    async def forget(self, label: str, scope: bytes, at_once: bool) -> None:
        """Lets the logs of a resumable session go: `at_once`, or when their room is needed.

        The caller has cancelled the session, and knows that it is of this scope.
        """
        session_id, cache = from_base64url(label), self.host.cache
        if (run := self._runs.get(label)) is not None:  # its end may write to them
            await asyncio.wait([run])
        owner_log = OwnerLog(self.host, session_id, scope)
        refs = (owner_log.ref, f"{session_url(cache.uri, session_id)}/{LOG}")
        drop = cache.delete if at_once else cache.release_log
        await asyncio.gather(*map(drop, refs), return_exceptions=True)  # else they expire

    def _check_room(self) -> None:
        limit = self.max_sessions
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
        session = Session(
            session_id, *spec, host.cache.uri, self.registry, options, host.now(), host.entropy(16)
        )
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
            for instance in self.registry.recall(self.host.now()):
                if instance.trouble is None:  # else it recovers when that ends
                    self.incidents.note_on(instance, "recovered", "it is no longer set aside")
            for generation in self.generations.values():
                generation.perform(generation.session.on_tick(self.host.now()))
            self._rebalance()
            reviewed_at = self.host.now()
            await self._cluster.changed.wait(_REVIEW_S)
            if self.host.now() - reviewed_at > _PAUSED_S:
                await asyncio.sleep(_PAUSED_S)  # it could hear no report meanwhile: let them come

    def _rebalance(self) -> None:
        sessions = [generation.session for generation in self.generations.values()]
        for session, verifier in rebalance.moves(sessions, self.registry, self.host.now()):
            self.generations[session.label].perform(session.on_rebalanced(verifier))

    def _note_trouble(self, instance: Instance, before: str | None) -> None:
        if (before is None) != (instance.trouble is None):
            kind: IncidentKind = "trouble" if instance.trouble else "recovered"
            self.incidents.note_on(instance, kind, instance.trouble or "its trouble is over")
            self._cluster.changed.notify()

    async def _status(self, call: Call) -> None:
        status: Status = call.message
        if unquote(call.segment) != status["instance"]:
            raise Problem(400, "the path and the body name different instances")
        if not self.host.extensions:
            status = without_extensions(status)
        before = self.registry.instances.get(call.peer.uri)
        was_alive = before is not None and not before.lost
        was_draining = before is not None and before.draining
        trouble = before.trouble if before else None
        instance = self.registry.report(call.peer, status, self.host.now())
        self._note_trouble(instance, trouble if instance is before else None)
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
        """Keeps a call open, which fails if the instance dies or cannot reach the commit logs."""
        role, url = instance.identity.role, f"{instance.uri}/x-watch"
        if role == "verifier":
            url += "?" + urlencode({"log": self._probe_ref})
        suspected = False  # it has failed to reach logs that we could reach just afterwards
        while not instance.lost:
            once = "&wait=0" if suspected or instance.unreachable_logs else ""
            try:
                await self.host.call(role, "GET", url + once, timeout_s=2 * WATCH_S)
            except Unreachable as error:
                self._cluster.lose(instance, str(error))
            except (NoResponse, Problem) as error:
                before, suspected = suspected, False
                if isinstance(error, Problem) and error.status == 502 and role == "verifier":
                    suspected = not await failure_of(reach_log(self.host.cache, self._probe_ref))
                    if before and suspected:
                        self._set_unreachable_logs(instance, error.detail)
                await asyncio.sleep(_RECHECK_S if before or not suspected else 0)
            else:
                suspected = False
                self._set_unreachable_logs(instance, None)
                await asyncio.sleep(0.01)

    def _set_unreachable_logs(self, verifier: Instance, why: str | None) -> None:
        before = verifier.trouble
        self.registry.set_unreachable_logs(verifier, why, self.host.now())
        self._note_trouble(verifier, before)

    async def _event(self, call: Call) -> None:
        event: Event = call.message
        if generation := self.generations.get(base64url(event["session"])):
            session = generation.session
            take = session.on_dropped if call.peer.role == "drafter" else session.on_event
            generation.perform(take(call.peer.uri, event, self.host.now()))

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
