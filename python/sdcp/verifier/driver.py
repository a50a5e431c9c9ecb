"""Holds the verifier's sessions and performs their effects, on the event loop."""

import logging

from sdcp.aio import Signal, Tasks
from sdcp.cache.base import Append, CacheError
from sdcp.protocol.messages import Output, Record, Verdict
from sdcp.protocol.problems import Problem
from sdcp.protocol.refs import base64url
from sdcp.runner.base import Runner
from sdcp.runner.kv_transfer import KvExchange
from sdcp.runner.scheduler import Sequence
from sdcp.runner.thread import EngineThread
from sdcp.sampling.judge import Judge
from sdcp.service.host import Host
from sdcp.tracing import Span
from sdcp.verifier import appends, q_rows
from sdcp.verifier import effects as do
from sdcp.verifier.metrics import VerifierMetrics
from sdcp.verifier.notifier import Notifier
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.scoring import Batcher
from sdcp.verifier.session import CANCELLED, Phase, Session

log = logging.getLogger(__name__)


class PendingReply(Signal):
    """The answer to a proposal in progress. Every copy of the proposal waits for the same one."""

    result: Verdict | Problem | None = None


class Driver:
    """Performs effects in the verifier's own tasks, so that no client can cancel a commit."""

    def __init__(
        self,
        host: Host,
        options: VerifierOptions,
        runner: Runner,
        thread: EngineThread,
        kv: KvExchange,
        tasks: Tasks,
    ) -> None:
        self.batcher = Batcher(runner, thread, host.now, self.perform, options.multi_step_s)
        self.metrics = VerifierMetrics()
        self.live: dict[bytes, Session] = {}
        self._ended: dict[bytes, Session] = {}  # the oldest first
        self._host = host
        self._options = options
        self._vocab = runner.vocab
        self._load = thread.load
        self._kv = kv
        self._tasks = tasks
        self._notifier = Notifier(host, tasks, self.output)
        self._changed: dict[Session, Signal] = {}
        self._spans: dict[Session, Span] = {}
        self._replies: dict[Session, PendingReply] = {}
        self._appends: list[tuple[Session, do.Append]] = []  # for the next call on the cache

    def find(self, session_id: bytes) -> Session | None:
        return self.live.get(session_id) or self._ended.get(session_id)

    def add(
        self, session: Session, sequence: Sequence, judge: Judge, self_decode: bool, trace: str
    ) -> None:
        now = self._host.now()
        if (older := self.live.get(session.id)) is not None:
            self.perform(older, older.on_fence(now))
        self._ended.pop(session.id, None)
        self.live[session.id], self._changed[session] = session, Signal()
        label = base64url(session.id)
        self._spans[session] = self._host.tracer.start(
            "verify", trace, session=label, epoch=session.epoch
        )
        self._notifier.hear(session.router)
        self.batcher.open(session, sequence, judge)
        log.info("opened at epoch %d", session.epoch, extra={"session": label})
        self.perform(session, session.on_open(self_decode, self._load.percent, now))

    def output(self, session: Session, start: int) -> Output:
        return session.output_from(start, self._kv.latest(session.contract.get("scope")))

    def pending_reply(self, session: Session) -> PendingReply:
        return self._replies.setdefault(session, PendingReply())

    async def wait_for_change(self, session: Session, timeout_s: float | None = None) -> None:
        """Waits until a live session commits a round or ends."""
        await self._changed[session].wait(timeout_s)

    def tick(self) -> None:
        """Applies deadlines, and forgets sessions that ended long ago."""
        now, load, options = self._host.now(), self._load.percent, self._options
        gone = self._notifier.give_up(now - options.orphan_s)
        for session in list(self.live.values()):
            orphaned = session.router in gone
            self.perform(session, session.on_fence(now) if orphaned else session.on_tick(load, now))
        while self._ended:
            oldest = next(iter(self._ended.values()))
            too_many = len(self._ended) > 4 * options.max_sessions
            if not too_many and now - oldest.idle_since < options.retention_s:
                break
            del self._ended[oldest.id]

    def perform(self, session: Session, effects: do.Effects) -> None:
        for effect in effects:  # `match` would take three times as long
            if type(effect) is do.Score:
                self.batcher.submit(session, effect.round)
            elif type(effect) is do.Append:
                if not self._appends:  # the task starts after the rest of the pass has joined
                    self._tasks.spawn(self._append())
                self._appends.append((session, effect))
            elif type(effect) is do.Committed:
                self.batcher.commit(session, effect.decision)
                self.metrics.count_round(effect.decision)
                self._changed[session].notify()
            elif type(effect) is do.Reply:
                pending = self._replies.pop(session)
                pending.result = effect.result
                pending.notify()
            elif type(effect) is do.Push:
                self._notifier.output(session, effect.start)
            elif type(effect) is do.ScoreAhead:
                self.batcher.score_ahead(session, effect.tokens)
            elif type(effect) is do.Withdraw:
                self.batcher.withdraw(session)
            elif type(effect) is do.FetchRows:
                self._tasks.spawn(self._fetch_rows(session, effect))
            elif type(effect) is do.Notify:
                self._notifier.event(session, effect.event)
            elif type(effect) is do.End:
                self._retire(session)

    async def _fetch_rows(self, session: Session, fetch: do.FetchRows) -> None:
        rows = await q_rows.fetch(self._host, session.contract, fetch.proposal, self._vocab)
        self.perform(session, session.on_rows(fetch.round, rows, self._host.now()))

    async def _append(self) -> None:
        batch, self._appends = self._appends, []
        calls = [Append(session.log_ref, effect.data, effect.etag) for session, effect in batch]
        results = await self._host.cache.append(calls)
        now = self._host.now()
        for (session, effect), call, result in zip(batch, calls, results, strict=True):
            if isinstance(result, str):
                self.perform(session, session.on_logged(result, now))
            else:
                self._tasks.spawn(self._settle(session, call, effect.record, result))

    async def _settle(
        self, session: Session, append: Append, record: Record, error: CacheError
    ) -> None:
        deadline = self._host.now() + self._options.append_s

        def goes_on() -> bool:
            return session.live and self._host.now() < deadline

        result = await appends.settle(self._host.cache, append, record, error, goes_on)
        now = self._host.now()
        if isinstance(result, str):
            self.perform(session, session.on_logged(result, now))
        elif result == appends.Failure.NO_LOG:
            self.perform(session, session.on_log_lost(result.value, now))
        else:  # if the outcome is unknown, the router's fence will settle it
            self.perform(session, session.on_fence(now))

    def _retire(self, session: Session) -> None:
        self.batcher.close(session)
        self._ended[session.id] = self.live.pop(session.id)
        self._changed.pop(session).notify()
        self._spans.pop(session).end(
            session.phase is Phase.FAILED and session.reason != CANCELLED,
            output_tokens=len(session.output),
            rounds=session.round,
            outcome=session.phase.name.lower(),
        )
        how = "fenced" if session.phase is Phase.FENCED else session.reason or "finished"
        extra = {"session": base64url(session.id)}
        log.info("ended after %d tokens: %s", len(session.output), how, extra=extra)
