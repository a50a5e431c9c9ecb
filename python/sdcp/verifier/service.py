"""The verifier as a service: its resources (section 5.1) and its status."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor
from typing import NoReturn

from sdcp.engine.base import Drafts, EngineLost, Rounded, Scorer, Spread
from sdcp.engine.stepping import PromptRows, Stepper
from sdcp.grammar.compiler import GrammarTokenizer
from sdcp.models import ModelCard
from sdcp.protocol.codes import M_LIMIT, Feature, Rule, StatusRole
from sdcp.protocol.contract import rules_on_offer
from sdcp.protocol.messages import Assignment, Output, Policy, PromptScores, SessionState, Status
from sdcp.protocol.problems import Kind, Problem
from sdcp.runner.base import Runner, SelfScheduling
from sdcp.runner.kv_transfer import KvExchange
from sdcp.runner.model_runner import ModelRunner, prefill_limit
from sdcp.runner.role import EngineRole
from sdcp.runner.stepped import SteppedRunner
from sdcp.service.host import Host
from sdcp.service.metrics import Reading
from sdcp.service.routes import ANY_ROLE, Call, Route, Routes, base_uri
from sdcp.service.status import Reporting, watch_route
from sdcp.transport.patterns import UriSet
from sdcp.verifier.driver import Driver
from sdcp.verifier.opening import Opener
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.proposals import Proposals
from sdcp.verifier.scoring import LAST_WORDS_S
from sdcp.verifier.session import Phase, Session

log = logging.getLogger(__name__)

_TICK_S = 0.1
_BLAME_S = 4 * LAST_WORDS_S
_MANY_ROWS = 64


class Verifier(EngineRole):
    """The verifier role: it judges proposals with the target model, and alone commits output."""

    ROLE = StatusRole.VERIFIER

    def __init__(
        self,
        host: Host,
        options: VerifierOptions,
        card: ModelCard,
        scorer: Scorer | Stepper | SelfScheduling,
        executor: Executor,
        reporting: Reporting,
        grammar_tokenizer: GrammarTokenizer | None = None,
    ) -> None:
        super().__init__(host, executor, reporting, grammar_tokenizer, scorer)
        self._options = options
        self._card = card
        self._spread = scorer if isinstance(scorer, Spread) else None
        stated = host.extensions and isinstance(scorer, Rounded) and scorer.precision
        self._precision = stated or None
        self._picks = isinstance(scorer, Drafts)
        self._polls = 0
        runner: Runner
        max_draft = M_LIMIT
        if isinstance(scorer, SelfScheduling):
            runner = scorer.runner(self._thread)
        elif isinstance(scorer, Stepper):
            runner, max_draft = SteppedRunner(scorer, self._thread), scorer.max_draft
        else:
            prefill_tokens = prefill_limit(scorer, options.prefill_tokens, on_cpu=192)
            runner = ModelRunner(scorer, self._thread, prefill_tokens, options.prefix_tokens)
            if runner.longest < scorer.context:
                log.warning(
                    "KV holds %d positions, which cuts the context of %s from %d: raise "
                    "kv_memory_bytes or engine.kv_tokens",
                    *(runner.longest, card.name, scorer.context),
                )
        self._runner = runner
        self._scores_prompts = isinstance(runner, ModelRunner) or (
            isinstance(runner, SteppedRunner) and isinstance(scorer, PromptRows)
        )
        self._kv = kv = KvExchange(host, options, "target_kv", card.weights, runner)
        self._driver = Driver(host, options, runner, self._thread, kv, self._tasks)
        self._check = self._driver.batcher.check
        self._opener = Opener(
            host,
            options,
            card,
            self._driver,
            runner,
            kv,
            self._compiler,
            self._precision,
            max_draft,
            self._scores_prompts,
        )
        proposals = Proposals(host, options, self._driver)
        self.metrics.register(self._driver.metrics)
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
                Route("GET", "sessions/{}/x-prompt-scores", ("router",), None, self._prompt_scores),
                Route("POST", "x-proposals", ("drafter",), "proposals", proposals.serve_batch),
                watch_route(host),
            ]
        self.handle = Routes(routes, self.metrics if host.extensions else None).handle

    async def start(self) -> None:
        await self._driver.batcher.start()
        self._tasks.spawn_essential("engine", self._thread.run(self._driver.batcher.turn))
        self._tasks.spawn_essential("timer", self._tick_forever())
        if self._spread is not None:
            self._tasks.spawn_essential("engine", self._watch_parts(self._spread))
        await super().start()

    async def _watch_parts(self, spread: Spread) -> NoReturn:
        cause = await asyncio.shield(asyncio.wrap_future(spread.lost))
        if self._driver.live:  # a pass that it broke ends the verifier, having looked for a culprit
            await asyncio.sleep(_BLAME_S)
        raise EngineLost(f"the verifier has lost its engine: {cause}")

    async def close(self) -> None:
        await super().close()
        if self._spread is not None:
            await asyncio.to_thread(self._spread.close)

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self._driver.tick()

    def _counts(self) -> tuple[int, int]:
        return len(self._driver.live), self._driver.batcher.waiting

    def _readings(self) -> list[Reading]:
        return super()._readings() + self._runner.readings()

    def _advertise(self, status: Status) -> None:
        status["x_name"] = self._card.name
        status["x_model"] = self._card.weights
        if adapters := self._card.adapters:
            status["x_adapters"] = [{"name": each.name, "model": each.model} for each in adapters]
        if (head := self._card.head) is not None:
            status["x_head"] = {"name": head.name, "model": head.model}
            if (share := self._driver.batcher.head.accepted_share) is not None:
                status["x_head"]["accept_milli"] = round(1000 * share)
        status["x_tokenizer"] = self._card.tokenizer
        status["x_vocab"] = self._runner.vocab
        status["x_context"] = self._runner.longest
        status["x_rules"] = list(rules_on_offer(True))
        status["x_features"] += [Feature.SPARSE_ROWS, Feature.BATCH, Feature.PUSH]
        status["x_features"] += [Feature.PICKS] if self._picks else []
        status["x_features"] += [Feature.PROMPT_LOGPROBS] if self._scores_prompts else []
        status["x_sessions"] = len(self._driver.live)
        if costs := self._driver.batcher.pacing.costs:
            status["x_pass_us"] = round(1e6 * costs.estimate(1))
            status["x_token_us"] = round(1e6 * costs.estimate(_MANY_ROWS) / _MANY_ROWS)
        if (limit := self._driver.batcher.pacing.draft_limit(self._host.now())) is not None:
            status["x_draft_limit"] = limit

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
        assignment: Assignment = self._host.understood(call.message)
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
        if self.health.of("cache") is None:
            await self._kv.flush()
        return self._driver.output(session, len(session.output))

    async def _policy(self, call: Call) -> SessionState:
        policy: Policy = self._host.understood(call.message)
        session = self._find(call, policy.get("x_epoch"))
        seq = call.number("seq") if self._host.extensions else None
        session.on_policy(policy["from_round"], policy["sampling"], seq)
        return session.state()

    async def _output(self, call: Call) -> Output:
        session = self._find(call)
        if call.peer.role == "drafter" and call.peer.uri != session.drafter:
            raise Problem(403, "only the session's drafter may read its output")
        session.on_read()
        start = call.number("from") or 0
        if session.live and len(session.output) <= start:
            await self._long_poll(session, lambda: len(session.output) > start)
        session.check_epoch(None)
        return self._driver.output(session, start)

    async def _prompt_scores(self, call: Call) -> PromptScores:
        session, start = self._find(call), call.number("from") or 0
        if session.live and not session.has_prompt_scores:
            await self._long_poll(session, lambda: session.has_prompt_scores)
        session.check_epoch(None)
        return session.prompt_scores_from(start)

    async def _long_poll(self, session: Session, is_ready: Callable[[], bool]) -> None:
        if self._polls >= self._options.max_polls:
            raise Problem(429, f"the verifier is at its limit of {self._options.max_polls} polls")
        deadline = self._host.now() + self._options.poll_s
        self._polls += 1
        try:
            while session.live and not is_ready() and self._host.now() < deadline:
                await self._driver.wait_for_change(session, max(0.001, deadline - self._host.now()))
        finally:
            self._polls -= 1
