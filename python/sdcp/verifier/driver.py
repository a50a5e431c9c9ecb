"""The course of every session: rounds are scored, logged and then published (section 6.3)."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor

from sdcp._native import wire
from sdcp.aio import Tasks
from sdcp.cache.base import Append, CacheError
from sdcp.cache.records import MAX_LOG_BYTES
from sdcp.engine.base import Scorer
from sdcp.protocol.codes import NOTICE, SELF_DECODING_ENDED, Action
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import base64url
from sdcp.runner.kv_transfer import KvExchange
from sdcp.sampling.judge import Outcome
from sdcp.service.host import Host
from sdcp.service.metrics import Reading, role_readings
from sdcp.verifier import appends
from sdcp.verifier.ladder import may_self_decode
from sdcp.verifier.metrics import VerifierMetrics
from sdcp.verifier.notifier import Notifier
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.scoring import Batcher, Scored
from sdcp.verifier.session import Decision, Round, Session

log = logging.getLogger(__name__)

_REFUSALS_IN_A_ROW = 16
_LOG_RESERVE_BYTES = 64 << 10  # for the last round, fences, and the record of the failure


class Rounds:
    """All of this runs in the verifier's own tasks, so no client can cancel a commit."""

    def __init__(
        self,
        host: Host,
        options: VerifierOptions,
        weights: bytes,
        scorer: Scorer,
        executor: Executor,
        tasks: Tasks,
    ) -> None:
        self.batcher = Batcher(scorer, executor, host.now, options, self._on_scored)
        self.kv = KvExchange(host, options, "target_kv", weights, scorer, self.batcher.scheduler)
        self.metrics = VerifierMetrics(self._readings)
        self.live: dict[bytes, Session] = {}
        self._ended: dict[bytes, Session] = {}  # the oldest first
        self._host = host
        self._options = options
        self._tasks = tasks
        self._notifier = Notifier(host, tasks)

    def _readings(self) -> list[Reading]:
        batcher = self.batcher
        readings = role_readings(len(self.live), batcher.waiting, batcher.load, batcher.scheduler)
        return readings + self.kv.readings()

    def find(self, session_id: bytes) -> Session | None:
        return self.live.get(session_id) or self._ended.get(session_id)

    def add(self, session: Session, self_decode: bool) -> None:
        if (older := self.live.get(session.id)) is not None:
            self.fence(older)
        self._ended.pop(session.id, None)
        self._notifier.hear(session.router)
        self.live[session.id] = session
        session.idle_since = self._host.now()
        log.info("opened at epoch %d", session.epoch, extra={"session": base64url(session.id)})
        if not session.live:
            self._retire(session)
            self._announce(session)
        elif not (self_decode and self.self_decode(session)):
            self.batcher.prefill(session)

    def self_decode(self, session: Session) -> bool:
        """Decodes a session that has no drafter until it gets one (section 8), if it may."""
        if not may_self_decode(session.contract, self.batcher.load.percent):
            return False
        session.self_tokens_left = session.contract["max_new"]
        self._advance(session)
        return True

    async def pause(self, session: Session, still_wanted: Callable[[], bool]) -> bool:
        """Takes the session from its drafter, and returns True once no round is in progress."""
        while still_wanted():
            session.unassign()
            self._withdraw(session, Problem(Kind.NOT_ASSIGNED, "the session was reassigned"))
            if session.current is None:
                return True
            await session.changed.wait()
        return False

    def refuse(self, session: Session, problem: Problem) -> None:
        """Refused proposals move no counter of the ladder, so they get a bound of their own."""
        self.metrics.stale_base += problem.kind == Kind.STALE_BASE
        session.refusals += 1
        if session.refusals >= _REFUSALS_IN_A_ROW and session.current is None:
            self._ask_for_drafter(session, "the drafter's proposals kept being refused")

    def abandon(self, round_: Round, problem: Problem) -> None:
        """Ends a round that failed its preconditions."""
        if round_.session.current is round_:
            self._withdraw(round_.session, problem)
            self.refuse(round_.session, problem)

    def fail(self, session: Session, reason: str) -> None:
        if session.live and session.reason is None:
            session.reason = reason
            self._withdraw(session, Problem(Kind.SESSION_CLOSED, reason))
            self._advance(session)

    def review(self) -> None:
        """The deadlines that keep a session from hanging."""
        now, options = self._host.now(), self._options
        gone = self._notifier.give_up(now - options.orphan_s)
        for session in list(self.live.values()):
            if session.router in gone:
                self.fence(session)
            if session.current is not None or not session.live:
                continue
            idle_s = now - session.idle_since
            if session.drafter is not None:
                if idle_s > options.proposal_s:
                    self._ask_for_drafter(session, f"no proposal came in {idle_s:.0f} s")
            elif (
                idle_s > options.grace_s
                and not (session.policies_received and self.self_decode(session))
                and idle_s > options.orphan_s
            ):
                self.fail(session, f"no drafter was assigned in {idle_s:.0f} s")
        while self._ended:
            oldest = next(iter(self._ended.values()))
            crowded = len(self._ended) > 4 * options.max_sessions
            if not crowded and now - oldest.idle_since < options.retention_s:
                break
            del self._ended[oldest.id]

    def _withdraw(self, session: Session, problem: Problem) -> None:
        round_ = session.current
        if round_ is not None and round_.started:
            return
        self.batcher.withdraw(session)
        session.idle_since = self._host.now()
        if round_ is not None:
            round_.result, session.current = problem, None
            session.changed.notify()

    def _ask_for_drafter(self, session: Session, reason: str) -> None:
        session.unassign()
        session.idle_since = self._host.now()
        self.batcher.withdraw(session)
        self._notifier.event(session, Action.SWITCH, reason)

    def _advance(self, session: Session) -> None:
        """Starts what the verifier itself has to do next, unless a round is in progress."""
        if session.current is not None or not session.live:
            return
        if session.reason is not None:
            self._log_failure(session)
        elif session.self_tokens_left:
            session.current = Round(session, session.round + 1, [], None)
            self.batcher.submit(session.current)

    def _log_failure(self, session: Session) -> None:
        """The record keeps a later epoch from reviving the session; it is an extension."""
        if not self._host.extensions:
            self._fail_unlogged(session, session.reason)
            return
        session.current = Round(session, session.round + 1, [], None, started=True)
        decision = session.decide(session.current, Outcome(0, [], None), 0, 1)
        self._tasks.spawn(self._commit([decision]))

    def _on_scored(self, scored: Scored) -> None:
        load = self.batcher.load.percent
        load_cap = self.batcher.pacing.load_cap(len(scored) + self.batcher.batch_size, load)
        decisions = []
        for round_, outcome in scored:
            session = round_.session
            if session.current is not round_:
                continue
            if isinstance(outcome, str | Exception):
                self._on_unscored(round_, outcome)
            else:
                decisions.append(session.decide(round_, outcome, load, load_cap))
                goes_on = decisions[-1].action == Action.CONTINUE and session.self_tokens_left > 1
                if goes_on and not round_.tokens:
                    self.batcher.score_ahead(session, outcome.emitted[0])
        if decisions:
            self._tasks.spawn(self._commit(decisions))

    def _on_unscored(self, round_: Round, cause: str | Exception) -> None:
        """An exception may be this engine's fault, unless the session has just moved here."""
        session = round_.session
        reason = cause if isinstance(cause, str) else f"scoring failed: {cause!r}"
        if isinstance(cause, Exception) and session.round != session.resumed_round:
            self._notifier.event(session, Action.SWITCH, reason)  # the router then finds it gone
            self.fence(session)
        else:
            round_.started = False
            session.reason = None
            self.fail(session, reason)

    async def _commit(self, decisions: list[Decision]) -> None:
        batch = [
            Append(d.round.session.log_ref, wire.encode(d.record), d.round.session.etag)
            for d in decisions
        ]
        results = await self._host.cache.append(batch)
        now = self._host.now()
        for decision, append, result in zip(decisions, batch, results, strict=True):
            decision.round.session.log_bytes += len(append.record)
            if isinstance(result, str):
                self._publish(decision, result, now)
            else:
                self._tasks.spawn(self._settle(decision, append, result))

    async def _settle(self, decision: Decision, append: Append, error: CacheError) -> None:
        session = decision.round.session
        deadline = self._host.now() + self._options.append_s

        def goes_on() -> bool:
            return session.live and self._host.now() < deadline

        result = await appends.settle(self._host.cache, append, decision.record, error, goes_on)
        if isinstance(result, str):
            self._publish(decision, result, self._host.now())
        elif session.live and result == appends.Failure.NO_LOG:
            self._fail_unlogged(session, result.value)
        elif session.live:  # if the outcome is unknown, the router's fence will settle it
            self.fence(session)

    def _publish(self, decision: Decision, etag: str, now: float) -> None:
        round_, action = decision.round, decision.action
        session = round_.session
        if not session.live:
            return
        session.etag = etag
        session.idle_since = now
        session.publish(decision)
        session.kv_page = self.kv.latest(session.contract.get("scope"))
        proposed, accepted = len(round_.tokens), decision.outcome.accepted
        self.metrics.count_round(proposed, accepted, len(decision.outcome.emitted), action)
        if proposed:
            self.batcher.pacing.observe_round(accepted, proposed)
            session.drafting_since = now if session.drafter is not None else None

        if action >= Action.FINISH:
            self._retire(session)
        elif action == Action.SWITCH:
            self._ask_for_drafter(session, "too many low rounds")
        elif action == Action.SELF_DECODE:
            session.unassign()
            session.self_tokens_left = session.contract.get("self_max", session.contract["max_new"])
        elif not proposed and session.self_tokens_left:
            session.self_tokens_left -= 1
            if not session.self_tokens_left or not may_self_decode(session.contract, decision.load):
                self._ask_for_drafter(session, SELF_DECODING_ENDED)
        if session.extended and action in (Action.REDUCE, Action.SELF_DECODE):
            self._notifier.event(session, action, NOTICE)
        if session.log_bytes > MAX_LOG_BYTES - _LOG_RESERVE_BYTES:
            self.fail(session, f"the commit log is at its limit of {MAX_LOG_BYTES} bytes")
        self._advance(session)
        self._announce(session)

    def _announce(self, session: Session) -> None:
        session.changed.notify()
        if session.pushed:
            self._notifier.output(session)
        elif session.finish is not None:
            self._notifier.event(session, session.finish, session.reason)

    def _fail_unlogged(self, session: Session, reason: str | None) -> None:
        session.finish, session.reason = Action.FAIL, reason
        self._discard_round(session, Problem(Kind.SESSION_CLOSED, reason or "the session failed"))
        self._retire(session)
        self._announce(session)

    def fence(self, session: Session) -> None:
        """Says nothing final: the session lives on under a later epoch."""
        session.fenced = True
        self._discard_round(session, Problem(Kind.STALE_EPOCH, "the commit log was fenced"))
        self._retire(session)
        session.changed.notify()

    def _discard_round(self, session: Session, problem: Problem) -> None:
        if session.current is not None:
            session.current.result, session.current = problem, None

    def _retire(self, session: Session) -> None:
        self.batcher.drop(session)
        session.idle_since = self._host.now()
        self._ended[session.id] = self.live.pop(session.id)
        how = "fenced" if session.fenced else session.reason or "finished"
        extra = {"session": base64url(session.id)}
        log.info("ended after %d tokens: %s", len(session.output), how, extra=extra)
