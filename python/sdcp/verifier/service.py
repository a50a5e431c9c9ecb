"""The verifier as a service: its resources (section 5.1) and its status."""

import asyncio
from concurrent.futures import Executor
from typing import NoReturn

from prometheus_client import CollectorRegistry

from sdcp.aio import Tasks
from sdcp.engine.base import EngineLost, Scorer, Spread
from sdcp.grammar.compiler import Compiler, GrammarTokenizer
from sdcp.models import ModelCard
from sdcp.protocol.codes import Feature, Rule, StatusRole
from sdcp.protocol.contract import rules_on_offer
from sdcp.protocol.messages import Assignment, Output, Policy, SessionState, Status
from sdcp.protocol.problems import Kind, Problem
from sdcp.service.host import Host
from sdcp.service.routes import ANY_ROLE, Call, Route, Routes, base_uri
from sdcp.service.status import WATCH_ROUTE, Reporter, Reporting
from sdcp.transport.patterns import UriSet
from sdcp.verifier.driver import Rounds
from sdcp.verifier.opening import Opener
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.proposals import Proposals
from sdcp.verifier.session import Session

_REVIEW_S = 0.1
_FEATURES = [
    Feature.CONTROL,
    Feature.OPTIONS,
    Feature.SPARSE_ROWS,
    Feature.BATCH,
    Feature.PUSH,
    Feature.WATCH,
    Feature.METRICS,
]


class Verifier:
    """`executor` must run one call at a time, in order. Grammars need a `grammar_tokenizer`."""

    def __init__(
        self,
        host: Host,
        options: VerifierOptions,
        card: ModelCard,
        scorer: Scorer,
        executor: Executor,
        reporting: Reporting,
        grammar_tokenizer: GrammarTokenizer | None = None,
    ) -> None:
        self._host = host
        self._options = options
        self._card = card
        self._vocab = scorer.vocab
        self._spread = scorer if isinstance(scorer, Spread) else None
        self._reporting = reporting
        self._boot = host.entropy(8)
        self._polls = 0
        self._tasks = Tasks()
        self._rounds = Rounds(host, options, card.weights, scorer, executor, self._tasks)
        self._compiler = None if grammar_tokenizer is None else Compiler(grammar_tokenizer)
        self._opener = Opener(host, options, card, scorer.vocab, self._rounds, self._compiler)
        self.reporter = Reporter(host, reporting, self._status, self._rounds.batcher.load)
        proposals = Proposals(host, options, scorer.vocab, self._rounds, self._tasks)
        self.metrics = CollectorRegistry()
        self.metrics.register(self._rounds.metrics)
        routes = [
            Route("POST", "sessions", ("router",), "session-open", self._open),
            Route("PUT", "sessions/{}/drafter", ("router",), "assignment", self._assign),
            # Step 1 refuses the other roles, with the problem type that the draft gives.
            Route("POST", "proposals", ANY_ROLE, "proposal", proposals.serve_one),
            Route("GET", "sessions/{}/output", ("router", "drafter"), None, self._output),
            Route("POST", "sessions/{}/policy", ("router",), "policy", self._policy),
        ]
        if host.extensions:
            routes += [
                Route("GET", "sessions/{}", ("router",), None, self._state),
                Route("DELETE", "sessions/{}", ("router",), None, self._cancel),
                Route("POST", "sessions/{}/x-suspend", ("router",), None, self._suspend),
                Route("DELETE", "sessions/{}/drafter", ("router",), None, self._unassign),
                Route("POST", "x-proposals", ("drafter",), "proposals", proposals.serve_batch),
                WATCH_ROUTE,
            ]
        self.handle = Routes(routes, self.metrics if host.extensions else None).handle

    async def start(self) -> None:
        batcher = self._rounds.batcher
        await batcher.warm_up()
        self._tasks.spawn(batcher.run())
        self._tasks.spawn(self._rounds.kv.publish_forever())
        self._tasks.spawn(self._review_forever())
        self._tasks.spawn(self.reporter.run())

    async def drain(self) -> None:
        """Returns once every session has moved or ended. Give it a time limit."""
        await self.reporter.leave()
        while self._rounds.live:
            await asyncio.sleep(0.02)
        await self._rounds.kv.flush()

    async def watch_engine(self) -> NoReturn:
        """Raises `EngineLost`, if ever. Close the verifier then, so that its sessions fail over."""
        never: asyncio.Future[str] = asyncio.Future()
        lost = never if self._spread is None else asyncio.wrap_future(self._spread.lost)
        raise EngineLost(f"the verifier has lost its engine: {await asyncio.shield(lost)}")

    async def close(self) -> None:
        await self._tasks.close()
        if self._spread is not None:
            await asyncio.to_thread(self._spread.close)
        if self._compiler is not None:
            self._compiler.close()

    async def _review_forever(self) -> None:
        while True:
            await asyncio.sleep(_REVIEW_S)
            self._rounds.review()

    def _status(self) -> Status:
        batcher = self._rounds.batcher
        status: Status = {
            "instance": self._host.uri,
            "role": StatusRole.VERIFIER,
            "load": batcher.load.percent,
            "queue": batcher.waiting,
            "ttl_ms": self._reporting.ttl_ms,
        }
        if self._host.extensions:
            status["x_uri"] = self._host.uri
            status["x_name"] = self._card.name
            status["x_model"] = self._card.weights
            status["x_tokenizer"] = self._card.tokenizer
            status["x_vocab"] = self._vocab
            status["x_context"] = batcher.scheduler.longest
            status["x_rules"] = list(rules_on_offer(True))
            status["x_features"] = [*_FEATURES, *([Feature.GRAMMAR] if self._compiler else [])]
            status["x_boot"] = self._boot
            status["x_sessions"] = len(self._rounds.live)
            if (limit := batcher.pacing.draft_limit(self._host.now())) is not None:
                status["x_draft_limit"] = limit
        return status

    def _find(self, call: Call, epoch: int | None = None) -> Session:
        session = self._rounds.find(call.session())
        if session is None:
            raise Problem(404, "no such session")
        session.check_epoch(epoch)
        return session

    def _describe(self, session: Session) -> SessionState:
        state = session.state()
        if session.extended:
            state["x_vocab"] = self._vocab
        return state

    async def _open(self, call: Call) -> SessionState:
        return self._describe(await self._opener.open(call))

    async def _state(self, call: Call) -> SessionState:
        return self._describe(self._find(call))

    async def _assign(self, call: Call) -> SessionState:
        assignment: Assignment = call.message
        session = self._find(call, assignment["epoch"])
        drafter = base_uri(assignment["drafter"], "drafter")
        if assignment["contract"] != session.contract:
            raise Problem(Kind.BAD_CONTRACT, "this is not the session's contract")
        trusted = self._options.trusted_drafters
        if session.contract["rule"] == Rule.SPECULATIVE and not (
            trusted is None or drafter in UriSet(trusted)
        ):
            raise Problem(403, f"{drafter} is not trusted with rule 2")
        extended = self._host.extensions
        if await self._take_over(session, assignment.get("x_seq") if extended else None):
            features = assignment.get("x_features", ()) if extended else ()
            session.assign(drafter, Feature.CONTROL in features, assignment["m_init"])
            if "sampling" in assignment and not session.policies.updates:
                session.policies.add(session.round + 1, assignment["sampling"], session.round)
        return self._describe(session)

    async def _unassign(self, call: Call) -> None:
        session = self._find(call, call.number("epoch"))
        if await self._take_over(session, call.number("seq")):
            self._rounds.self_decode(session)

    async def _take_over(self, session: Session, seq: int | None) -> bool:
        """Brings the session to rest for a change of drafter. False if that is already made."""

        def is_news() -> bool:
            session.check_epoch(None)
            session.check_open()
            latest = session.assignment_seq
            if seq is not None and latest is not None and seq < latest:
                raise Problem(409, "a later assignment has replaced this one")
            return seq is None or seq != latest

        if not await self._rounds.pause(session, is_news):
            return False
        session.assignment_seq = seq
        return True

    async def _cancel(self, call: Call) -> None:
        session = self._find(call, call.number("epoch"))
        self._rounds.fail(session, "the request was cancelled")
        while session.live:
            await session.changed.wait()

    async def _suspend(self, call: Call) -> Output:
        """Lets go of a session that a later epoch may continue, and says where its KV is."""
        session = self._find(call, call.number("epoch"))
        if session.live:
            self._rounds.fence(session)
        await self._rounds.kv.flush()
        session.kv_page = self._rounds.kv.latest(session.contract.get("scope"))
        return session.output_from(len(session.output))

    async def _policy(self, call: Call) -> SessionState:
        policy: Policy = call.message
        session = self._find(call, policy.get("x_epoch") if self._host.extensions else None)
        session.check_open()
        if self._host.extensions and (seq := call.number("seq")) is not None:
            if seq < session.policies.seq:
                raise Problem(409, "a later policy has replaced this one")
            session.policies.seq = seq
        session.set_policy(policy["from_round"], policy["sampling"])
        return self._describe(session)

    async def _output(self, call: Call) -> Output:
        session = self._find(call)
        if call.peer.role == "drafter" and call.peer.uri != session.drafter:
            raise Problem(403, "only the session's drafter may read its output")
        session.policies_received = True
        start = call.number("from") or 0
        if session.live and len(session.output) <= start:
            await self._wait_for_output(session, start)
        session.check_epoch(None)
        return session.output_from(start)

    async def _wait_for_output(self, session: Session, start: int) -> None:
        if self._polls >= self._options.max_polls:
            raise Problem(429, f"the verifier is at its limit of {self._options.max_polls} polls")
        deadline = self._host.now() + self._options.poll_s
        self._polls += 1
        try:
            while session.live and len(session.output) <= start and self._host.now() < deadline:
                await session.changed.wait(max(0.001, deadline - self._host.now()))
        finally:
            self._polls -= 1
