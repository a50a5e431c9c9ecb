"""The routes that take proposals, one at a time or in a batch."""

from sdcp.aio import Signal
from sdcp.protocol.codes import UNDECIDED
from sdcp.protocol.messages import Proposal, Refusal, Verdict
from sdcp.protocol.problems import Kind, Problem
from sdcp.service.host import Host
from sdcp.service.rate import TokenBucket
from sdcp.service.routes import Call
from sdcp.transport.base import Identity
from sdcp.transport.uris import below
from sdcp.verifier.driver import Driver, PendingReply
from sdcp.verifier.options import VerifierOptions

MAX_BATCH = 4096
_DRAFTERS_TRACKED = 10_000


class Proposals:
    """Checks who sends a proposal, hands it to its session, and waits for the answer."""

    def __init__(self, host: Host, options: VerifierOptions, driver: Driver) -> None:
        self._host = host
        self._options = options
        self._driver = driver
        self._rates: dict[str, TokenBucket] = {}

    async def serve_one(self, call: Call) -> Verdict:
        answer = self._receive(call.peer, call.message)
        while isinstance(answer, PendingReply):
            await answer.wait()
            answer = answer.result or answer
        if isinstance(answer, Problem):
            raise answer
        return answer

    async def serve_batch(self, call: Call) -> list[Verdict | Refusal]:
        """Answers when the first is decided, so that a long prefill holds up nobody else."""
        if len(call.message) > MAX_BATCH:
            raise Problem(413, f"a batch holds at most {MAX_BATCH} proposals")
        answers = [self._receive(call.peer, proposal) for proposal in call.message]
        pending = [answer for answer in answers if isinstance(answer, PendingReply)]
        if 0 < len(pending) == len(answers):
            await Signal.wait_for_any(pending)
        replies: list[Verdict | Refusal] = []
        for answer in answers:
            result = answer.result if isinstance(answer, PendingReply) else answer
            if result is None:
                replies.append({"status": UNDECIDED, "problem": b""})
            elif isinstance(result, Problem):
                replies.append({"status": result.status, "problem": result.document()})
            else:
                replies.append(result)
        return replies

    def _receive(self, peer: Identity, proposal: Proposal) -> Verdict | Problem | PendingReply:
        session = self._driver.find(proposal["session"])
        if session is None:
            return Problem(404, "no such session")
        claimed = proposal["drafter"]
        honest = peer.role == "drafter" and (claimed == peer.uri or below(peer.uri, claimed) == "")
        drafter, now = peer.uri if honest else None, self._host.now()
        answer, effects = session.on_proposal(
            drafter, proposal, self._rate_of(peer.uri, now).take, now
        )
        self._driver.perform(session, effects)
        if isinstance(answer, Problem) and answer.kind == Kind.STALE_BASE:
            self._driver.metrics.count_stale_base()
        return answer or self._driver.pending_reply(session)

    def _rate_of(self, drafter: str, now: float) -> TokenBucket:
        bucket = self._rates.get(drafter)
        if bucket is None:
            if len(self._rates) >= _DRAFTERS_TRACKED:
                del self._rates[next(iter(self._rates))]
            bucket = self._rates[drafter] = TokenBucket(self._options.drafter_rounds_per_s, now)
        return bucket
