"""The drafter as a service: its assignments (section 5.1) and its status."""

import asyncio
import logging
from array import array
from concurrent.futures import Executor
from contextlib import suppress
from random import Random

from sdcp.drafter.drafting import Drafting
from sdcp.drafter.driver import Driver
from sdcp.drafter.options import DrafterOptions, Source
from sdcp.drafter.proposers.base import Context, Setup
from sdcp.drafter.selector import ProposerSelector
from sdcp.drafter.session import Diverged, DraftSession, End
from sdcp.grammar.compiler import GrammarTokenizer
from sdcp.protocol.codes import Action, Feature, Rule, StatusRole
from sdcp.protocol.contract import check_contract, check_options, check_tokens, rules_on_offer
from sdcp.protocol.messages import Assignment, Event, Status
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import base64url
from sdcp.runner.kv_transfer import KvExchange
from sdcp.runner.model_runner import ModelRunner, prefill_limit
from sdcp.runner.role import EngineRole
from sdcp.runner.self_check import SelfCheck
from sdcp.sampling.chain import ProcessorChain
from sdcp.sampling.draft import DraftSampler
from sdcp.sampling.shared import share_lists
from sdcp.service.host import Host
from sdcp.service.metrics import Reading
from sdcp.service.routes import Call, Route, Routes, base_uri
from sdcp.service.status import Reporting, watch_route
from sdcp.transport.base import NoResponse

log = logging.getLogger(__name__)

_PARKED_S = 60.0
_WIDEST_VOCAB = 1 << 22


class Drafter(EngineRole):
    """The drafter role: it proposes tokens for the sessions that routers assign to it."""

    ROLE = StatusRole.DRAFTER

    def __init__(
        self,
        host: Host,
        options: DrafterOptions,
        source: Source,
        executor: Executor,
        reporting: Reporting,
        grammar_tokenizer: GrammarTokenizer | None = None,
    ) -> None:
        super().__init__(host, executor, reporting, grammar_tokenizer, source.scorer)
        if options.ahead:
            log.warning("drafter.ahead is ignored, since drafting ahead does not pay: unset it")
        self.server = source.server
        self._options = options
        self._source = source
        thread, runner = self._thread, None
        if source.scorer is not None:
            prefill_tokens = prefill_limit(source.scorer, options.prefill_tokens, on_cpu=512)
            runner = ModelRunner(source.scorer, thread, prefill_tokens, options.prefix_tokens)
            self._check = SelfCheck(runner, host.now)
        self._runner = runner
        self._kv = KvExchange(host, options, "draft_kv", source.model, runner)
        random, mbps = Random(host.entropy(32)), lambda: host.cache.mbps
        setup = Setup(source, options, runner, host.now, random, mbps, thread.wake_threadsafe)
        selector = ProposerSelector(setup)
        self._proposers = selector.proposers
        self._drafting = Drafting(selector, thread)
        timeout_s = options.proposal_timeout_s
        self._driver = Driver(host, self._drafting, self._kv, self._tasks, self._status, timeout_s)
        self._rules = list(rules_on_offer(host.extensions))
        if not all(proposer.offers_rule_2 for proposer in self._proposers):
            self._rules.remove(Rule.SPECULATIVE)
        self._sessions: dict[bytes, tuple[DraftSession, asyncio.Task[None]]] = {}
        # Sessions that may come back, so their KV is kept for a while. The oldest first.
        self._parked: dict[bytes, float] = {}
        routes = [Route("POST", "assignments", ("router",), "assignment", self._assign)]
        if host.extensions:
            routes += [
                Route("DELETE", "assignments/{}", ("router",), None, self._drop),
                watch_route(host),
            ]
        self.handle = Routes(routes, self.metrics if host.extensions else None).handle

    async def start(self) -> None:
        if self._check is not None:
            await self._check.run()
            self._thread.wake()  # to free its KV
        self._tasks.spawn_essential("engine", self._thread.run(self._turn))
        self._tasks.spawn_essential("timer", self._expire_parked())
        await super().start()

    async def _turn(self) -> None:
        if (runner := self._runner) is None or (check := self._check) is None:
            await self._drafting.turn()
            return
        doubts = runner.doubts
        await self._drafting.turn()
        if runner.doubts != doubts or check.is_due:
            await check.run()

    def _counts(self) -> tuple[int, int]:
        return len(self._sessions), self._drafting.waiting

    def _readings(self) -> list[Reading]:
        share = self._driver.accepted_share or 0.0
        return [
            *super()._readings(),
            Reading("accepted_share", "Smoothed share of proposed tokens accepted.", share),
            Reading("drafts_made_ahead", "Always 0.", 0),
            *(reading for proposer in self._proposers for reading in proposer.readings()),
        ]

    def _status(self) -> Status:
        status = super()._status()
        if self._driver.accepted_share is not None:
            status["accept_milli"] = round(1000 * self._driver.accepted_share)
        if self._host.cache.mbps is not None:
            status["cache_mbps"] = self._host.cache.mbps
        return status

    def _advertise(self, status: Status) -> None:
        status["x_name"] = self._source.name
        status["x_model"] = self._source.model
        status["x_rules"] = list(self._rules)
        if self._source.tokenizer is not None:
            status["x_tokenizer"] = self._source.tokenizer
        if self._source.scorer is None:
            status["x_features"].append(Feature.NO_MODEL)
        if any(proposer.needs_prediction for proposer in self._proposers):
            status["x_features"].append(Feature.PREDICTION)

    async def _assign(self, call: Call) -> None:
        assignment: Assignment = self._host.understood(call.message)
        self._check_terms(assignment)
        if not self._is_news(assignment):
            return
        session, context, output = await self._open(assignment)
        if not self._is_news(assignment):
            return
        self._cancel(session.id)
        task = self._tasks.spawn(self._serve(session, context, output, call.peer.uri, call.trace))
        self._sessions[session.id] = (session, task)

    def _check_terms(self, assignment: Assignment) -> None:
        contract, source = assignment["contract"], self._source
        tokenizer = source.tokenizer or contract["tokenizer"]
        check_contract(contract, tokenizer, self._rules)
        if source.model not in contract.get("drafters", (source.model,)):
            raise Problem(Kind.BAD_CONTRACT, f"the contract does not permit {source.name}")
        if base_uri(assignment["drafter"], "drafter") != self._host.uri:
            raise Problem(400, "the assignment names another drafter")

    def _is_news(self, assignment: Assignment) -> bool:
        if (held := self._sessions.get(assignment["session"])) is not None:
            return held[0].is_replaced_by(assignment)
        if len(self._sessions) >= (limit := self._options.max_sessions):
            raise Problem(429, f"the drafter is at its limit of {limit} sessions")
        return True

    async def _open(self, assignment: Assignment) -> tuple[DraftSession, Context, list[int]]:
        """Checks an assignment, and fetches its prompt and committed output."""
        id_, contract = assignment["session"], assignment["contract"]
        options, features = assignment.get("x_options", {}), assignment.get("x_features", ())
        committed, scope = assignment["committed"], contract.get("scope")
        verifier = base_uri(assignment["verifier"], "verifier")
        vocab = assignment.get("x_vocab", self._options.target_vocab)
        if vocab is not None and not 0 < vocab <= _WIDEST_VOCAB:
            raise Problem(Kind.BAD_CONTRACT, f"a vocabulary of {vocab} is not supported")
        if vocab is None and self._source.scorer is not None:
            vocab = self._source.scorer.vocab if contract["rule"] == Rule.SPECULATIVE else None
        elif vocab is None and contract["rule"] == Rule.SPECULATIVE:
            raise Problem(Kind.BAD_CONTRACT, "rule 2 needs the drafter's target_vocab setting")
        prompt = await self._host.tokens(assignment["prompt"], id_, scope)
        if not prompt:
            raise Problem(Kind.BAD_CONTRACT, "the prompt is empty")
        check_tokens(prompt, vocab or 2**32, "the prompt", Kind.BAD_CONTRACT)
        check_options(options, vocab or 2**32)
        share_lists(options)
        prediction = array("Q", assignment.get("x_prediction", ()))
        # A plain verifier cannot be told to stop waiting for us, so it gets guesses instead.
        longest = max(p.longest for p in self._proposers if prediction or not p.needs_prediction)
        if Feature.CONTROL in features and len(prompt) + committed >= longest:
            raise Problem(Kind.BAD_CONTRACT, f"the text is too long for {self._source.name}")
        try:
            if "committed_tokens" in assignment:
                output = await self._host.tokens(assignment["committed_tokens"], id_, scope)
            else:
                output = await self._driver.read_output(verifier, id_, 0, committed)
            del output[committed:]
            session = DraftSession(assignment, verifier, prompt, output, vocab)
        except Diverged as error:
            raise Problem(400, str(error)) from error
        except NoResponse as error:
            raise Problem(503, f"cannot read the committed tokens: {error}") from error
        compiler, constraint, spell = self._compiler, None, None
        # A drafter that takes any tokenizer drafts for the others as if there were no grammar.
        if compiler and compiler.grammar_tokenizer.digest == contract["tokenizer"]:
            spell = compiler.grammar_tokenizer.token_bytes
            if grammar := options.get("grammar"):
                width = vocab or compiler.grammar_tokenizer.size
                constraint = await compiler.constrain(grammar, contract["stop"], width, output)
        chain = ProcessorChain(options, prompt, constraint, contract["stop"], spell)
        sparse_top = self._options.sparse_top if Feature.SPARSE_ROWS in features else 0
        sampler = DraftSampler(contract, prompt, chain, vocab, sparse_top)
        priority = assignment.get("x_priority", 0)
        context = Context(
            id_, session.start_digest, verifier, prompt, sampler, priority, prediction=prediction
        )
        return session, context, output

    async def _serve(
        self, session: DraftSession, context: Context, output: list[int], router: str, trace: str
    ) -> None:
        label = base64url(session.id)
        span = self._host.tracer.start("draft", trace, session=label, epoch=session.epoch)
        end, first_round = End(may_return=False), session.round
        try:
            scope = session.contract.get("scope")
            self._drafting.open(context, await self._kv.fetch(scope, context.prompt + output))
            end = await self._driver.run(session)
        finally:
            span.end(_has_failed(end), rounds=session.round - first_round)
            if self._sessions.get(session.id, (None,))[0] is session:
                del self._sessions[session.id]
                self._drafting.close(session.id, park=end.may_return)
                if end.may_return:
                    self._parked[session.id] = self._host.now()
        if end.error is not None:
            level = logging.WARNING if _has_failed(end) else logging.INFO
            log.log(level, "dropped: %s", end.error, extra={"session": label})
        if _has_failed(end) and session.seq is not None:
            await self._resign(router, session, str(end.error))

    async def _resign(self, router: str, session: DraftSession, reason: str) -> None:
        """Tells the router, or the session would wait until the verifier misses a proposal."""
        event: Event = {
            "session": session.id,
            "epoch": session.epoch,
            "kind": Action.SWITCH,
            "committed": session.committed,
            "digest": session.digest,
            "x_seq": session.seq or 0,
            "x_reason": reason[:500].encode(errors="replace").decode(),
        }
        with suppress(NoResponse, Problem):
            await self._host.call("router", "POST", f"{router}/events", event, timeout_s=5.0)

    def _cancel(self, session: bytes) -> None:
        self._parked.pop(session, None)
        if (held := self._sessions.pop(session, None)) is not None:
            held[1].cancel()

    async def _drop(self, call: Call) -> None:
        session = call.session()
        epoch, seq = call.number("epoch"), call.number("seq")
        if session in self._sessions and epoch is not None and seq is not None:
            held = self._sessions[session][0]
            if (epoch, seq) < (held.epoch, held.seq or 0):
                return
        self._cancel(session)
        self._drafting.close(session)

    async def _expire_parked(self) -> None:
        while True:
            await asyncio.sleep(1.0)
            for session, since in list(self._parked.items()):
                too_many = len(self._parked) > self._options.max_sessions
                if too_many or self._host.now() - since > _PARKED_S:
                    del self._parked[session]
                    self._drafting.close(session)


def _has_failed(end: End) -> bool:
    """Whether a session was dropped while its verifier may still be waiting for this drafter."""
    closed = isinstance(end.error, Problem) and end.error.kind == Kind.SESSION_CLOSED
    return end.error is not None and not (end.may_return or closed)
