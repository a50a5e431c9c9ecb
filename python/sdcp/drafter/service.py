"""The drafter as a service: its assignments (section 5.1) and its status."""

import asyncio
import logging
from concurrent.futures import Executor
from functools import partial
from random import Random

from prometheus_client import CollectorRegistry

from sdcp.aio import Tasks
from sdcp.cache.base import CacheError
from sdcp.drafter.driver import Driver
from sdcp.drafter.options import DrafterOptions, Source
from sdcp.drafter.runner import DraftingFailed, DraftRunner
from sdcp.drafter.selector import ProposerSelector
from sdcp.drafter.session import Diverged, DraftSession
from sdcp.grammar.compiler import Compiler, GrammarTokenizer
from sdcp.protocol.codes import Action, Feature, Rule, StatusRole
from sdcp.protocol.contract import check_contract, check_options, check_tokens, rules_on_offer
from sdcp.protocol.messages import Assignment, Status, without_extensions
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import base64url
from sdcp.runner.kv_transfer import KvExchange
from sdcp.service.host import Host
from sdcp.service.metrics import Reading, Readings, role_readings
from sdcp.service.routes import Call, Route, Routes, base_uri
from sdcp.service.status import WATCH_ROUTE, Reporter, Reporting
from sdcp.transport.base import NoResponse

log = logging.getLogger(__name__)

_PARKED_S = 60.0
_WIDEST_VOCAB = 1 << 22
_FEATURES = [Feature.CONTROL, Feature.OPTIONS, Feature.WATCH, Feature.METRICS]


class Drafter:
    """`executor` must run one call at a time, in order. Grammars need a `grammar_tokenizer`."""

    def __init__(
        self,
        host: Host,
        options: DrafterOptions,
        source: Source,
        executor: Executor,
        reporting: Reporting,
        grammar_tokenizer: GrammarTokenizer | None = None,
    ) -> None:
        self._host = host
        self._options = options
        self._source = source
        self._reporting = reporting
        self._boot = host.entropy(8)
        self._tasks = Tasks()
        self._compiler = None if grammar_tokenizer is None else Compiler(grammar_tokenizer)
        self._selector = ProposerSelector(source, options, host.now, Random(host.entropy(32)))
        self._runner = DraftRunner(host, self._selector, executor, options.ahead)
        self._kv = KvExchange(
            host, options, "draft_kv", source.model, source.scorer, self._selector.scheduler
        )
        self.server = server = source.server
        # Whatever a router thinks of this drafter, tokens from elsewhere get no rule 2.
        offered = rules_on_offer(host.extensions)
        self._rules = [rule for rule in offered if server is None or rule != Rule.SPECULATIVE]
        draft = self._runner.draft if server is None else partial(server.draft, self._runner.draft)
        self._proposer = Driver(
            host, draft, self._kv, self._tasks, self._plain_status, options.proposal_timeout_s
        )
        self.reporter = Reporter(host, reporting, self._status, self._runner.load)
        self._sessions: dict[bytes, tuple[DraftSession, asyncio.Task[None]]] = {}
        # Sessions that may come back, so their KV is kept for a while. The oldest first.
        self._parked: dict[bytes, float] = {}
        self.metrics = CollectorRegistry()
        self.metrics.register(Readings(self._readings))
        routes = [Route("POST", "assignments", ("router",), "assignment", self._assign)]
        if host.extensions:
            routes += [
                Route("DELETE", "assignments/{}", ("router",), None, self._drop),
                WATCH_ROUTE,
            ]
        self.handle = Routes(routes, self.metrics if host.extensions else None).handle

    async def start(self) -> None:
        self._tasks.spawn(self._runner.run())
        self._tasks.spawn(self._kv.publish_forever())
        self._tasks.spawn(self._expire_parked())
        self._tasks.spawn(self.reporter.run())

    async def drain(self) -> None:
        """Returns once the routers have taken every session away. Give it a time limit."""
        await self.reporter.leave()
        await self._kv.flush()
        while self._sessions:
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        await self._tasks.close()
        if self._compiler is not None:
            self._compiler.close()

    def _readings(self) -> list[Reading]:
        runner, share = self._runner, self._proposer.accepted_share or 0.0
        return [
            *role_readings(
                len(self._sessions), runner.waiting, runner.load, self._selector.scheduler
            ),
            Reading("accepted_share", "Smoothed share of proposed tokens accepted.", share),
            Reading(
                "drafts_made_ahead", "Proposals that were ready.", self._selector.drafts_made_ahead
            ),
            *self._kv.readings(),
            *(self.server.readings() if self.server else ()),
        ]

    def _plain_status(self) -> Status:
        status: Status = {
            "instance": self._host.uri,
            "role": StatusRole.DRAFTER,
            "load": self._runner.load.percent,
            "queue": self._runner.waiting,
            "ttl_ms": self._reporting.ttl_ms,
        }
        if self._proposer.accepted_share is not None:
            status["accept_milli"] = round(1000 * self._proposer.accepted_share)
        if self._host.cache.mbps is not None:
            status["cache_mbps"] = self._host.cache.mbps
        return status

    def _status(self) -> Status:
        status, source = self._plain_status(), self._source
        if self._host.extensions:
            status["x_uri"] = self._host.uri
            status["x_name"] = source.name
            status["x_model"] = source.model
            if source.tokenizer is not None:
                status["x_tokenizer"] = source.tokenizer
            status["x_rules"] = list(self._rules)
            status["x_features"] = [*_FEATURES, *([] if source.scorer else [Feature.NO_MODEL])]
            if self._compiler is not None:
                status["x_features"].append(Feature.GRAMMAR)
            status["x_boot"] = self._boot
        return status

    async def _assign(self, call: Call) -> None:
        assignment: Assignment = call.message
        if not self._host.extensions:
            assignment = without_extensions(assignment)
        self._check_terms(assignment)
        if not self._is_news(assignment):
            return
        seat = await self._seat_for(assignment)
        if not self._is_news(assignment):
            return
        self._vacate(seat.id)
        self._parked.pop(seat.id, None)
        self._sessions[seat.id] = (seat, self._tasks.spawn(self._serve(seat)))

    def _check_terms(self, assignment: Assignment) -> None:
        contract, source = assignment["contract"], self._source
        tokenizer = source.tokenizer or contract["tokenizer"]
        check_contract(contract, tokenizer, self._rules)
        if source.model not in contract.get("drafters", (source.model,)):
            raise Problem(Kind.BAD_CONTRACT, f"the contract does not permit {source.name}")
        if base_uri(assignment["drafter"], "drafter") != self._host.uri:
            raise Problem(400, "the assignment names another drafter")

    def _is_news(self, assignment: Assignment) -> bool:
        """Without `x_seq`, assignments of one epoch count in the order of their arrival."""
        held = self._sessions.get(assignment["session"])
        if held is None:
            limit = self._options.max_sessions
            if len(self._sessions) >= limit:
                raise Problem(429, f"the drafter is at its limit of {limit} sessions")
            return True
        seat, seq = held[0], assignment.get("x_seq")
        if assignment["epoch"] < seat.epoch:
            raise Problem(Kind.STALE_EPOCH, f"the session is at epoch {seat.epoch}")
        if assignment["epoch"] > seat.epoch or seq is None or seat.seq is None:
            return True
        if seq < seat.seq:
            raise Problem(409, "a later assignment has replaced this one")
        return seq > seat.seq

    async def _seat_for(self, assignment: Assignment) -> DraftSession:
        session, contract = assignment["session"], assignment["contract"]
        verifier = base_uri(assignment["verifier"], "verifier")
        vocab = assignment.get("x_vocab", self._options.target_vocab)
        if vocab is not None and not 0 < vocab <= _WIDEST_VOCAB:
            raise Problem(Kind.BAD_CONTRACT, f"a vocabulary of {vocab} is not supported")
        if vocab is None and self._source.scorer is not None:
            vocab = self._source.scorer.vocab if contract["rule"] == Rule.SPECULATIVE else None
        elif vocab is None and contract["rule"] == Rule.SPECULATIVE:
            raise Problem(Kind.BAD_CONTRACT, "rule 2 needs the drafter's target_vocab setting")
        prompt = await self._host.tokens(assignment["prompt"], session, contract.get("scope"))
        if not prompt:
            raise Problem(Kind.BAD_CONTRACT, "the prompt is empty")
        check_tokens(prompt, vocab or 2**32, "the prompt", Kind.BAD_CONTRACT)
        check_options(assignment.get("x_options", {}), vocab or 2**32)
        # A plain verifier cannot be told to stop waiting for us, so it gets guesses instead.
        may_refuse = Feature.CONTROL in assignment.get("x_features", ())
        if may_refuse and not self._selector.can_draft(len(prompt) + assignment["committed"]):
            raise Problem(Kind.BAD_CONTRACT, f"the text is too long for {self._source.name}")
        try:
            seat = DraftSession(assignment, verifier, prompt, vocab, self._options.sparse_top)
            if "committed_tokens" in assignment:
                ref = assignment["committed_tokens"]
                tokens = await self._host.tokens(ref, session, contract.get("scope"))
            else:
                tokens = await self._proposer.read_output(seat, assignment["committed"])
            seat.extend(tokens[: assignment["committed"]], assignment["digest"])
        except Diverged as error:
            raise Problem(400, str(error)) from error
        except NoResponse as error:
            raise Problem(503, f"cannot read the committed tokens: {error}") from error
        grammar, compiler = assignment.get("x_options", {}).get("grammar"), self._compiler
        # A drafter that takes any tokenizer drafts for the others as if there were no grammar.
        if grammar and compiler and compiler.grammar_tokenizer.digest == contract["tokenizer"]:
            width = vocab or compiler.grammar_tokenizer.size
            seat.constraint = await compiler.constrain(
                grammar, contract["stop"], width, seat.output
            )
        return seat

    async def _serve(self, seat: DraftSession) -> None:
        """Errors drop this assignment only; the verifier then asks the router for a drafter."""
        may_return = False
        try:
            may_return = await self._proposer.serve(seat) < Action.FINISH
        except (Problem, NoResponse, CacheError, Diverged, DraftingFailed) as error:
            kind = error.kind if isinstance(error, Problem) else None
            may_return = kind in (Kind.NOT_ASSIGNED, Kind.STALE_EPOCH)
            level = logging.INFO if may_return or kind == Kind.SESSION_CLOSED else logging.WARNING
            log.log(level, "dropped: %s", error, extra={"session": base64url(seat.id)})
        finally:
            if self._sessions.get(seat.id, (None,))[0] is seat:
                del self._sessions[seat.id]
                if may_return:
                    self._parked[seat.id] = self._host.now()
                    self._runner.park(seat.id)
                else:
                    self._runner.forget(seat.id)

    def _vacate(self, session: bytes) -> None:
        if (held := self._sessions.pop(session, None)) is not None:
            held[1].cancel()

    async def _drop(self, call: Call) -> None:
        session = call.session()
        epoch, seq = call.number("epoch"), call.number("seq")
        if session in self._sessions and epoch is not None and seq is not None:
            seat = self._sessions[session][0]
            if (epoch, seq) < (seat.epoch, seat.seq or 0):
                return
        self._vacate(session)
        self._parked.pop(session, None)
        self._runner.forget(session)

    async def _expire_parked(self) -> None:
        while True:
            await asyncio.sleep(1.0)
            for session, since in list(self._parked.items()):
                crowded = len(self._parked) > self._options.max_sessions
                if crowded or self._host.now() - since > _PARKED_S:
                    del self._parked[session]
                    self._runner.forget(session)
