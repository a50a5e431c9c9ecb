"""Opening and resuming a session (sections 6.1 and 6.9)."""

from dataclasses import dataclass

from sdcp._native import wire
from sdcp.cache.base import CacheError, Denied, Unavailable
from sdcp.cache.records import MAX_LOG_BYTES
from sdcp.grammar.compiler import Compiler
from sdcp.grammar.constraint import Constraint
from sdcp.models import ModelCard
from sdcp.protocol import log
from sdcp.protocol.codes import Feature
from sdcp.protocol.contract import check_contract, check_options, check_tokens, rules_on_offer
from sdcp.protocol.messages import SessionOpen
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import belongs_to
from sdcp.runner.base import Runner
from sdcp.runner.kv_transfer import KvExchange
from sdcp.sampling.chain import ProcessorChain
from sdcp.sampling.judge import Judge
from sdcp.sampling.prompt_scores import PromptScoring
from sdcp.sampling.shared import share_lists
from sdcp.service.host import Host
from sdcp.service.routes import Call, base_uri
from sdcp.service.status import unreachable_logs
from sdcp.verifier.driver import Driver
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.session import CommitLog, Session


@dataclass(frozen=True)
class Opener:
    """Checks a `session-open` against this verifier and the commit log, and makes the session."""

    host: Host
    options: VerifierOptions
    card: ModelCard
    driver: Driver
    runner: Runner
    kv: KvExchange
    compiler: Compiler | None
    precision: str | None
    max_draft: int
    scores_prompts: bool

    async def open(self, call: Call) -> Session:
        opening: SessionOpen = self.host.understood(call.message)
        router = base_uri(opening.get("x_router", call.peer.uri), "x_router")
        contract, scope = opening["contract"], opening["contract"].get("scope")
        self._check_terms(opening)
        share_lists(opening.get("x_options", {}))
        prompt = await self.host.tokens(opening["prompt"], opening["session"], scope)
        self._check_prompt(prompt, contract["max_new"])
        start_digest = wire.chain_start(wire.contract_digest(contract), prompt)
        if (session := self._already_open(opening, start_digest)) is not None:
            return session
        records, etag = await self._read_log(opening)
        # Another copy of this request may get there during any wait.
        if (session := self._already_open(opening, start_digest)) is not None:
            return session
        history = _history(opening, records, start_digest)
        self._check_precision(history.precision)
        check_tokens(history.tokens, self.runner.vocab, "the commit log", Kind.BAD_CONTRACT)
        constraint = await self._constraint(opening, history.tokens)
        tokens = prompt + history.tokens
        hints = [opening.get("prompt_kv")]
        if "resume" in opening:
            hints.append(opening["resume"].get("target_kv"))
        adapter = None if contract["target"] == self.card.weights else contract["target"]
        host, options = self.host, opening.get("x_options", {})
        is_scored = "prompt_logprobs" in options and len(prompt) > 1  # so no cached KV can help
        loaded_blocks = {} if is_scored else await self.kv.fetch(scope, tokens, hints, adapter)
        if (session := self._already_open(opening, start_digest)) is not None:
            return session
        logged = CommitLog(start_digest, history, etag, len(records), MAX_LOG_BYTES)
        vocab, now = self.runner.vocab, host.now()
        head = None if self.card.head is None else self.card.head.model
        engine = self.precision, self.max_draft, head
        session = Session(
            opening, router, logged, self.options, vocab, host.extensions, now, *engine, is_scored
        )
        spell = None if self.compiler is None else self.compiler.grammar_tokenizer.token_bytes
        chain = ProcessorChain(options, prompt, constraint, contract["stop"], spell)
        judge = Judge(session.id, contract, prompt, history.tokens, chain, options.get("logprobs"))
        sequence = self.runner.open(tokens, scope)
        if adapter is not None:
            sequence.use_adapter(adapter)
        sequence.describe(opening.get("x_priority", 0), len(prompt) + contract["max_new"])
        sequence.load(loaded_blocks)
        if is_scored:
            sequence.scoring = PromptScoring(prompt, options["prompt_logprobs"])
        self.driver.add(session, sequence, judge, opening.get("x_self_decode", False), call.trace)
        return session

    async def _constraint(self, opening: SessionOpen, output: list[int]) -> Constraint | None:
        options = opening.get("x_options", {})
        if "thinking" in options and self.compiler is None:
            raise Problem(Kind.BAD_CONTRACT, "this verifier cannot enforce a thinking budget")
        if (grammar := options.get("grammar")) is None:
            return None
        if self.compiler is None:
            raise Problem(Kind.BAD_CONTRACT, "this verifier cannot enforce a grammar")
        stop = opening["contract"]["stop"]
        return await self.compiler.constrain(grammar, stop, self.runner.vocab, output)

    def _check_terms(self, opening: SessionOpen) -> None:
        contract = opening["contract"]
        if contract["target"] not in (self.card.weights, *(a.model for a in self.card.adapters)):
            raise Problem(Kind.BAD_CONTRACT, f"the contract's target is not {self.card.name}")
        check_contract(contract, self.card.tokenizer, rules_on_offer(self.host.extensions))
        check_tokens(contract["stop"], self.runner.vocab, "the stop list", Kind.BAD_CONTRACT)
        check_options(opening.get("x_options", {}), self.runner.vocab)
        if "prompt_logprobs" in opening.get("x_options", {}) and not self.scores_prompts:
            raise Problem(Kind.BAD_CONTRACT, "this verifier's engine cannot give prompt_logprobs")
        if not belongs_to(opening["commit_log"], opening["session"], None):
            raise Problem(Kind.BAD_CONTRACT, "commit_log is not an object of this session")
        if opening["epoch"] == 0:
            raise Problem(400, "epochs count from 1")

    def _check_precision(self, logged: str | None) -> None:
        """Refuses to continue output that was rounded differently, whichever router asks."""
        if logged and self.precision and logged != self.precision:
            detail = f"the session's precision is {logged}, and this verifier's {self.precision}"
            raise Problem(409, detail)

    def _check_prompt(self, prompt: list[int], max_new: int) -> None:
        if not prompt:
            raise Problem(Kind.BAD_CONTRACT, "the prompt is empty")
        check_tokens(prompt, self.runner.vocab, "the prompt", Kind.BAD_CONTRACT)
        longest = self.runner.longest
        if len(prompt) + max_new > longest:
            detail = f"{len(prompt)} prompt tokens and {max_new} new ones do not fit in {longest}"
            raise Problem(Kind.BAD_CONTRACT, detail)

    def _already_open(self, opening: SessionOpen, start_digest: bytes) -> Session | None:
        session = self.driver.find(opening["session"])
        if session is None or opening["epoch"] > session.epoch:
            if (failure := self.driver.batcher.check.failure) is not None:
                raise Problem(500, f"its engine is broken: {failure}")
            limit = self.options.max_sessions
            if len(self.driver.live) >= limit and opening["session"] not in self.driver.live:
                raise Problem(429, f"the verifier is at its limit of {limit} sessions")
            return None
        session.check_epoch(opening["epoch"])
        if (session.start_digest, session.log_ref) != (start_digest, opening["commit_log"]):
            raise Problem(409, "the session is already open with other content")
        return session

    async def _read_log(self, opening: SessionOpen) -> tuple[bytes, str]:
        try:
            return await self.host.cache.read_log(opening["commit_log"])
        except Denied as error:
            if Feature.CONTROL in opening.get("x_features", ()):  # which names only its own cache
                raise Problem(502, unreachable_logs(error)) from error
            raise Problem(Kind.BAD_CONTRACT, f"commit_log: {error}") from error
        except CacheError as error:
            status = 503 if isinstance(error, Unavailable) else 409
            raise Problem(status, f"commit_log: {error}") from error


def _history(opening: SessionOpen, records: bytes, start_digest: bytes) -> log.History:
    """Replays the log, which is the authority; `resume` only has to agree with it."""
    try:
        history = log.replay(records, start_digest)
    except log.BrokenLog as error:
        raise Problem(409, str(error)) from error
    if history.epoch > opening["epoch"]:
        raise Problem(Kind.STALE_EPOCH, f"the commit log is at epoch {history.epoch}")
    resume = opening.get("resume")
    if resume is None:
        if history.round:
            raise Problem(409, "the commit log holds rounds, so the session must be resumed")
        return history
    written = history.last_commit is not None and history.last_commit["epoch"] == opening["epoch"]
    if history.epoch != opening["epoch"] or written:
        raise Problem(409, f"the commit log does not end in a fence for epoch {opening['epoch']}")
    logged = (history.round, len(history.tokens), history.digest)
    if (resume["round"], resume["committed"], resume["digest"]) != logged:
        raise Problem(409, "`resume` does not match the commit log")
    return history
