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
from sdcp.protocol.messages import (
    Assignment,
    Output,
    Policy,
    SessionState,
    Status,
    without_extensions,
)
from sdcp.protocol.problems import Kind, Problem
from sdcp.runner.kv_transfer import KvExchange
from sdcp.runner.model_runner import ModelRunner
from sdcp.runner.scheduler import Scheduler
from sdcp.runner.thread import EngineThread
from sdcp.sampling.chain import option_features
from sdcp.service.host import Host
from sdcp.service.metrics import Reading, role_readings
from sdcp.service.routes import ANY_ROLE, Call, Route, Routes, base_uri
from sdcp.service.status import WATCH_ROUTE, Reporter, Reporting
from sdcp.transport.patterns import UriSet
from sdcp.verifier.driver import Driver
from sdcp.verifier.metrics import VerifierMetrics
from sdcp.verifier.opening import Opener
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.proposals import Proposals
from sdcp.verifier.session import Phase, Session

_TICK_S = 0.1
_FEATURES = [
    Feature.CONTROL,
    Feature.SPARSE_ROWS,
    Feature.BATCH,
    Feature.PUSH,
    Feature.WATCH,
    Feature.METRICS,
]


class Verifier:
    """The verifier role: it judges proposals with the target model, and alone commits output.

    `executor` must run one call at a time, in order. Grammars need a `grammar_tokenizer`.
    """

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
        self._thread = thread = EngineThread(executor, host.now)
        scheduler = Scheduler(scorer, options.prefill_tokens, options.prefix_tokens)
        self._runner = runner = ModelRunner(scorer, scheduler, thread, host.now)
        self._kv = kv = KvExchange(host, options, "target_kv", card.weights, runner)
        metrics, vocab = VerifierMetrics(self._readings), scorer.vocab
        self._driver = Driver(host, options, vocab, runner, thread, kv, metrics, self._tasks)
        self._compiler = None if grammar_tokenizer is None else Compiler(grammar_tokenizer)
        self._opener = Opener(host, options, card, vocab, self._driver, runner, kv, self._compiler)
        self.reporter = Reporter(host, reporting, self._status, thread.load)
        proposals = Proposals(host, options, self._driver, metrics)
        self.metrics = CollectorRegistry()
        self.metrics.register(metrics)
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
        await self._driver.batcher.start()
        self._tasks.spawn(self._thread.run(self._driver.batcher.turn))
        self._tasks.spawn(self._kv.publish_forever())
        self._tasks.spawn(self._tick_forever())
        self._tasks.spawn(self.reporter.run())

    async def drain(self) -> None:
        """Returns once every session has moved or ended. Give it a time limit."""
        await self.reporter.leave()
        while self._driver.live:
            await asyncio.sleep(0.02)
        await self._kv.flush()

    async def watch_engine(self) -> NoReturn:
        """Waits for the engine to be lost, and raises `EngineLost`. Close the verifier then."""
        never: asyncio.Future[str] = asyncio.Future()
        lost = never if self._spread is None else asyncio.wrap_future(self._spread.lost)
        raise EngineLost(f"the verifier has lost its engine: {await asyncio.shield(lost)}")

    async def close(self) -> None:
        await self._tasks.close()
        if self._spread is not None:
            await asyncio.to_thread(self._spread.close)
        if self._compiler is not None:
            self._compiler.close()

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self._driver.tick()

    def _readings(self) -> list[Reading]:
        own = role_readings(len(self._driver.live), self._driver.batcher.waiting, self._thread.load)
        return own + self._runner.readings() + self._kv.readings()

    def _status(self) -> Status:
        batcher = self._driver.batcher
        status: Status = {
            "instance": self._host.uri,
            "role": StatusRole.VERIFIER,
            "load": self._thread.load.percent,
            "queue": batcher.waiting,
            "ttl_ms": self._reporting.ttl_ms,
        }
        if self._host.extensions:
            status["x_uri"] = self._host.uri
            status["x_name"] = self._card.name
            status["x_model"] = self._card.weights
            status["x_tokenizer"] = self._card.tokenizer
            status["x_vocab"] = self._vocab
            status["x_context"] = self._runner.longest
            status["x_rules"] = list(rules_on_offer(True))
            status["x_features"] = [*_FEATURES, *option_features()]
            if self._compiler is not None:
                status["x_features"].append(Feature.GRAMMAR)
            status["x_boot"] = self._boot
            status["x_sessions"] = len(self._driver.live)
            if (limit := batcher.pacing.draft_limit(self._host.now())) is not None:
                status["x_draft_limit"] = limit
        return status

    def _find(self, call: Call, epoch: int | None = None) -> Session:
        session = self._driver.find(call.session())
        if session is None:
            raise Problem(404, "no such session")
        session.check_epoch(epoch)
        return session

    async def _open(self, call: Call) -> SessionState:
        return (await self._opener.open(call)).state()

    async def _state(self, call: Call) -> SessionState:
        return self._find(call).state()

    async def _assign(self, call: Call) -> SessionState:
        assignment: Assignment = call.message
        if not self._host.extensions:
            assignment = without_extensions(assignment)
        session = self._find(call, assignment["epoch"])
        drafter = base_uri(assignment["drafter"], "drafter")
        if assignment["contract"] != session.contract:
            raise Problem(Kind.BAD_CONTRACT, "this is not the session's contract")
        trusted = self._options.trusted_drafters
        if session.contract["rule"] == Rule.SPECULATIVE and not (
            trusted is None or drafter in UriSet(trusted)
        ):
            raise Problem(403, f"{drafter} is not trusted with rule 2")
        if await self._pause(session, assignment.get("x_seq")):
            session.on_assign(drafter, assignment)
        return session.state()

    async def _unassign(self, call: Call) -> None:
        session, seq = self._find(call, call.number("epoch")), call.number("seq")
        if await self._pause(session, seq):
            self._driver.perform(session, session.on_unassign(seq, self._thread.load.percent))

    async def _pause(self, session: Session, seq: int | None) -> bool:
        """Waits until the session is idle for a change of drafter. False if it is already made."""
        while session.is_new_assignment(seq):
            self._driver.perform(session, session.on_pause(self._host.now()))
            if session.phase is Phase.IDLE:
                return True
            await self._driver.wait_for_change(session)
        return False

    async def _cancel(self, call: Call) -> None:
        session = self._find(call, call.number("epoch"))
        self._driver.perform(session, session.on_cancel(self._host.now()))
        while session.live:
            await self._driver.wait_for_change(session)

    async def _suspend(self, call: Call) -> Output:
        """Lets go of a session that a later epoch may continue, and says where its KV is."""
        session = self._find(call, call.number("epoch"))
        self._driver.perform(session, session.on_fence(self._host.now()))
        await self._kv.flush()
        return self._driver.output(session, len(session.output))

    async def _policy(self, call: Call) -> SessionState:
        policy: Policy = call.message
        extended = self._host.extensions
        session = self._find(call, policy.get("x_epoch") if extended else None)
        seq = call.number("seq") if extended else None
        session.on_policy(policy["from_round"], policy["sampling"], seq)
        return session.state()

    async def _output(self, call: Call) -> Output:
        session = self._find(call)
        if call.peer.role == "drafter" and call.peer.uri != session.drafter:
            raise Problem(403, "only the session's drafter may read its output")
        session.on_read()
        start = call.number("from") or 0
        if session.live and len(session.output) <= start:
            await self._wait_for_output(session, start)
        session.check_epoch(None)
        return self._driver.output(session, start)

    async def _wait_for_output(self, session: Session, start: int) -> None:
        if self._polls >= self._options.max_polls:
            raise Problem(429, f"the verifier is at its limit of {self._options.max_polls} polls")
        deadline = self._host.now() + self._options.poll_s
        self._polls += 1
        try:
            while session.live and len(session.output) <= start and self._host.now() < deadline:
                await self._driver.wait_for_change(session, max(0.001, deadline - self._host.now()))
        finally:
            self._polls -= 1
