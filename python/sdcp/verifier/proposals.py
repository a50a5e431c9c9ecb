"""Steps 1 to 5 of section 6.3: from a proposal to a round that is ready to be scored."""

import hashlib

from sdcp._native.sampling import BadRows, DraftRows
from sdcp.aio import Signal, Tasks
from sdcp.cache.base import CacheError
from sdcp.protocol.codes import UNDECIDED, Rule
from sdcp.protocol.contract import check_tokens
from sdcp.protocol.messages import Proposal, Refusal, Verdict
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import belongs_to
from sdcp.service.host import Host
from sdcp.service.rate import TokenBucket
from sdcp.service.routes import Call
from sdcp.transport.base import Identity
from sdcp.transport.uris import below
from sdcp.verifier.driver import Rounds
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.session import Round, Session

MAX_BATCH = 4096
_DRAFTERS_TRACKED = 10_000


class Proposals:
    def __init__(
        self, host: Host, options: VerifierOptions, vocab: int, rounds: Rounds, tasks: Tasks
    ) -> None:
        self._host = host
        self._options = options
        self._vocab = vocab
        self._rounds = rounds
        self._tasks = tasks
        self._rates: dict[str, TokenBucket] = {}

    async def serve_one(self, call: Call) -> Verdict:
        answer = self._receive(call.peer, call.message)
        result = await _result(answer) if isinstance(answer, Round) else answer
        if isinstance(result, Problem):
            raise result
        return result

    async def serve_batch(self, call: Call) -> list[Verdict | Refusal]:
        """Answers when the first is decided, so that a long prefill holds up nobody else."""
        if len(call.message) > MAX_BATCH:
            raise Problem(413, f"a batch holds at most {MAX_BATCH} proposals")
        answers = [self._receive(call.peer, proposal) for proposal in call.message]
        rounds = [answer for answer in answers if isinstance(answer, Round)]
        while 0 < len(rounds) == len(answers) and all(each.result is None for each in rounds):
            await Signal.wait_for_any([each.session.changed for each in rounds])
        replies: list[Verdict | Refusal] = []
        for answer in answers:
            result = answer.result if isinstance(answer, Round) else answer
            if result is None:
                replies.append({"status": UNDECIDED, "problem": b""})
            elif isinstance(result, Problem):
                replies.append({"status": result.status, "problem": result.document()})
            else:
                replies.append(result)
        return replies

    def _receive(self, peer: Identity, proposal: Proposal) -> Verdict | Round | Problem:
        session = self._rounds.find(proposal["session"])
        if session is None:
            return Problem(404, "no such session")
        claimed = proposal["drafter"]
        honest = peer.role == "drafter" and (claimed == peer.uri or below(peer.uri, claimed) == "")
        try:
            earlier = session.earlier_answer(peer.uri if honest else None, proposal)
            if earlier is not None:
                return earlier
            session.check_open()
        except Problem as problem:
            return problem
        now = self._host.now()
        if not (session.rate.take(now) and self._rate_of(peer.uri, now).take(now)):
            return Problem(429, "too many rounds a second")
        try:
            session.check_base(proposal)
            check_tokens(proposal["tokens"], self._vocab, "the proposal", Kind.BAD_PROPOSAL)
            return self._begin(session, peer.uri, proposal, now)
        except Problem as problem:
            self._rounds.refuse(session, problem)
            return problem

    def _rate_of(self, drafter: str, now: float) -> TokenBucket:
        bucket = self._rates.get(drafter)
        if bucket is None:
            if len(self._rates) >= _DRAFTERS_TRACKED:
                del self._rates[next(iter(self._rates))]
            bucket = self._rates[drafter] = TokenBucket(self._options.drafter_rounds_per_s, now)
        return bucket

    def _begin(self, session: Session, drafter: str, proposal: Proposal, now: float) -> Round:
        round_ = Round(session, proposal["round"], proposal["tokens"], drafter)
        if session.drafting_since is not None:
            pacing = self._rounds.batcher.pacing
            pacing.observe_drafting(now - session.drafting_since, len(round_.tokens))
        if session.contract["rule"] == Rule.SPECULATIVE:
            if self._host.extensions and "x_q_sparse" in proposal:
                try:
                    rows = DraftRows.sparse(proposal["x_q_sparse"], round_.tokens, self._vocab)
                except BadRows as error:
                    raise Problem(Kind.BAD_PROPOSAL, str(error)) from error
                round_.rows = rows
            elif "q_rows" in proposal:
                session.current = round_
                self._tasks.spawn(self._fetch_rows(round_, proposal))
                return round_
            else:
                raise Problem(Kind.BAD_PROPOSAL, "rule 2 needs q_rows")
        session.current = round_
        self._rounds.batcher.submit(round_)
        return round_

    async def _fetch_rows(self, round_: Round, proposal: Proposal) -> None:
        """Rows come before scoring, so that a drafter cannot spend passes on refused rounds."""
        try:
            round_.rows = await self._map_rows(round_.session, proposal)
        except BadRows as error:
            self._rounds.abandon(round_, Problem(Kind.BAD_PROPOSAL, str(error)))
        except (CacheError, OSError) as error:
            self._rounds.abandon(round_, Problem(Kind.Q_UNAVAILABLE, f"q_rows: {error}"))
        else:
            if round_.session.current is round_:
                self._rounds.batcher.submit(round_)

    async def _map_rows(self, session: Session, proposal: Proposal) -> DraftRows:
        ref = proposal["q_rows"]
        if not belongs_to(ref, session.id, session.contract.get("scope")):
            raise CacheError("the reference is outside the session's scope")
        path = await self._host.cache.locate(ref)
        if self._host.extensions and "x_q_sha256" in proposal:
            with open(path, "rb") as file:
                if hashlib.file_digest(file, "sha256").digest() != proposal["x_q_sha256"]:
                    raise CacheError("the object does not match x_q_sha256")
        return DraftRows.mapped(path, proposal["tokens"], self._vocab)


async def _result(round_: Round) -> Verdict | Problem:
    while round_.result is None:
        await round_.session.changed.wait()
    return round_.result
