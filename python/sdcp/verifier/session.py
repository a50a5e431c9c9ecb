"""One session's state machine at its verifier (sections 6.3 to 6.9). No I/O and no clock.

Only this class assigns to its fields. Each `on_` method takes an event and, if that calls for any,
returns the effects that the driver must perform, in order. `Problem` is raised to refuse a request.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from sdcp._native import wire
from sdcp._native.sampling import BadLogits, BadRows, DraftRows
from sdcp.protocol import origins
from sdcp.protocol.codes import M_LIMIT, NOTICE, SELF_DECODING_ENDED, Action, Feature, Rule
from sdcp.protocol.contract import check_tokens, first_cap, is_complete
from sdcp.protocol.log import History
from sdcp.protocol.messages import (
    Assignment,
    Event,
    Output,
    PromptScores,
    Proposal,
    Record,
    Sampling,
    SessionOpen,
    SessionState,
    Verdict,
)
from sdcp.protocol.policies import PolicySchedule
from sdcp.protocol.problems import Kind, Problem
from sdcp.sampling.draft import one_hot_row
from sdcp.sampling.judge import Outcome
from sdcp.service.rate import TokenBucket
from sdcp.verifier import effects as do
from sdcp.verifier.effects import Decision, Effects, Round
from sdcp.verifier.ladder import Control, after_round, may_self_decode
from sdcp.verifier.options import VerifierOptions

OUTPUT_PAGE_TOKENS = 4096
CANCELLED = "the request was cancelled"
_REFUSALS_IN_A_ROW = 16
_POLICIES_PENDING = 64
_LOG_RESERVE_BYTES = 64 << 10  # for the last round, fences, and the record of the failure
_LADDER_FAILURE = "the drafter's proposals were rejected until the ladder failed the session"


class Phase(Enum):
    """Where a session's round is, or how the session ended."""

    IDLE = auto()  # waiting for a proposal, or for a drafter
    FETCHING = auto()  # the proposal's q rows
    QUEUED = auto()  # for a pass; up to here the round can be withdrawn
    SCORING = auto()  # from here on the round is committed, or the session stops
    LOGGING = auto()
    PREFILLING = auto()  # only to score its prompt, since it has nothing left to generate
    FINISHED = auto()
    FAILED = auto()
    FENCED = auto()  # a later epoch may continue it


# Every round reads these many times, and in Python 3.11 `Phase.IDLE` costs ten times a global.
IDLE, FETCHING, QUEUED, SCORING, LOGGING, PREFILLING, FINISHED, FAILED, FENCED = Phase
CONTINUE, REDUCE, SWITCH, SELF_DECODE, FINISH, FAIL = Action
_BAD_PROPOSAL = Kind.BAD_PROPOSAL
_STARTED = (SCORING, LOGGING)
_ENDED = (FINISHED, FAILED, FENCED)


class CommitLog(NamedTuple):
    """A session's commit log, as read when the session opens."""

    start_digest: bytes
    history: History
    etag: str
    size: int
    limit: int  # the most bytes that it can hold


class Session:
    """What a session has committed at this epoch, who drafts for it, and its round in progress."""

    # With over 30 fields and no slots, each instance would get a hash table of its own.
    __slots__ = (
        "_assignment_seq", "_control", "_decision", "_drafter_extended", "_drafting_since", "_etag",
        "_extensions", "_finish", "_last", "_log_limit", "_log_size", "_logprobs", "_max_draft",
        "_needs_rows", "_options", "_origins", "_policies", "_policies_received", "_policy_seq",
        "_precision", "_prompt_scores", "_rate", "_refusals", "_resumed_round", "_reused",
        "_router_extended", "_router_takes_pushes", "_scores_prompt", "_self_tokens_left", "_vocab",
        "_was_over", "assignments", "contract", "current", "digest", "drafter", "epoch", "id",
        "idle_since", "log_ref", "output", "phase", "reason", "round", "router", "start_digest",
        "uses_head",
    )  # fmt: skip

    def __init__(
        self,
        opening: SessionOpen,
        router: str,
        log: CommitLog,
        options: VerifierOptions,
        vocab: int,
        extensions: bool,
        now: float,
        precision: str | None = None,
        max_draft: int = M_LIMIT,
        head: bytes | None = None,
        scores_prompt: bool = False,
    ) -> None:
        """`max_draft` is the engine's limit on M, and `head` the digest of its prediction head.

        With `scores_prompt`, `on_prompt_scored` comes before any round starts.
        """
        self.id = opening["session"]
        self.epoch = opening["epoch"]
        self.contract = contract = opening["contract"]
        self.log_ref = opening["commit_log"]
        self.router = router
        self.start_digest = log.start_digest
        self._options = options
        self._vocab = vocab
        self._precision = precision
        self._max_draft = max_draft
        permitted = head is not None and head in contract.get("drafters", [head])
        self.uses_head = permitted and not opening.get("x_no_head")
        self._needs_rows = contract["rule"] == Rule.SPECULATIVE
        self._extensions = extensions
        features = opening.get("x_features", ())
        self._router_extended = Feature.CONTROL in features
        self._router_takes_pushes = Feature.PUSH in features

        history = log.history
        self.round = history.round
        self.digest = history.digest
        self.output = history.tokens
        self._origins = history.origins.rjust(len(self.output), bytes([origins.SELF_DECODED]))
        self._logprobs = history.logprobs if "logprobs" in opening.get("x_options", {}) else None
        saved = history.last_commit.get("x_ctl", []) if history.last_commit else []
        control = Control(*saved) if len(saved) == 4 else Control(0, 0, 0, contract["m_max"])
        self._control = control._replace(m_cap=min(control.m_cap, max_draft))
        self._etag, self._log_size, self._log_limit = log.etag, log.size, log.limit
        self._resumed_round = history.round if "resume" in opening else None
        self._reused: int | None = None  # positions of the prompt that were not computed for it
        self._scores_prompt = scores_prompt
        self._prompt_scores: tuple[list[bytes], list[int]] | None = None  # logprobs and ranks
        # The log already has the session's last record.
        self._was_over = history.failed or (self.round > 0 and is_complete(contract, self.output))

        self._policies = PolicySchedule(contract.get("sampling", {}))
        for policy in opening.get("x_policies", ()):
            self._policies.add(policy["from_round"], policy["sampling"], self.round)
        self._policy_seq = 0
        # A plain router posts a resumed session's policies after opening it, and reads after that.
        self._policies_received = self._router_extended or "resume" not in opening

        self.drafter: str | None = None
        self.assignments = 0  # counts changes of `drafter`
        self._drafter_extended = False
        self._assignment_seq: int | None = None
        self._rate = TokenBucket(options.session_rounds_per_s, now)
        self._refusals = 0  # of the drafter's proposals, in a row
        self._self_tokens_left = 0  # in this period of self-decoding
        self._last: tuple[str, Verdict] | None = None  # the latest verdict, and whose it is
        self._drafting_since: float | None = None

        self.phase = IDLE
        self.idle_since = now
        self.current: Round | None = None
        self._decision: Decision | None = None  # while LOGGING
        self._finish: Action | None = None
        self.reason: str | None = None  # why it failed, or will once its round is committed
        if history.failed:
            self.reason = "the session had failed before this epoch"

    # Queries.

    @property
    def live(self) -> bool:
        return self.phase not in _ENDED

    @property
    def self_tokens_left(self) -> int:
        """The most tokens that it will still commit in this period of self-decoding."""
        return min(self._self_tokens_left, self.contract["max_new"] - len(self.output))

    @property
    def has_prompt_scores(self) -> bool:
        """Whether they may be released. A commit comes first, since it fixes the precision."""
        return self._prompt_scores is not None and self.round > 0

    def check_epoch(self, epoch: int | None) -> None:
        if self.phase is FENCED:
            raise Problem(Kind.STALE_EPOCH, "the session has moved to a later epoch")
        if epoch is not None and epoch != self.epoch:
            raise Problem(Kind.STALE_EPOCH, f"the session is at epoch {self.epoch}, not {epoch}")

    def _check_open(self) -> None:
        if self._finish is not None or self.reason is not None or self.phase is PREFILLING:
            raise Problem(Kind.SESSION_CLOSED, "the session has ended")

    def is_new_assignment(self, seq: int | None) -> bool:
        """False for a repeat of the latest change of drafter. Raises Problem for an older one."""
        self.check_epoch(None)
        self._check_open()
        if seq is not None and seq < (self._assignment_seq or 0):
            raise Problem(409, "a later assignment has replaced this one")
        return seq is None or seq != self._assignment_seq

    def state(self) -> SessionState:
        if self._finish is not None:
            action = self._finish
        elif self._self_tokens_left:
            action = SELF_DECODE
        else:
            action = SWITCH if self.drafter is None else CONTINUE
        state: SessionState = {
            "session": self.id,
            "epoch": self.epoch,
            "round": self.round,
            "committed": len(self.output),
            "digest": self.digest,
            "state": action,
        }
        if self._router_extended:
            state |= {"x_state": action, "x_m_cap": self._control.m_cap, "x_vocab": self._vocab}
        return state

    def output_from(self, start: int, kv_page: str | None = None) -> Output:
        """A page of the committed output (section 6.7)."""
        end = start + OUTPUT_PAGE_TOKENS
        reaches_end = end >= len(self.output)
        output: Output = {
            "session": self.id,
            "epoch": self.epoch,
            "from": start,
            "tokens": self.output[start:end],
            "final": reaches_end and self._finish is not None,
        }
        if reaches_end and self._finish is not None:
            output["finish"] = self._finish
        if self._router_extended:
            output["x_origins"] = bytes(self._origins[start:end])
            if reaches_end and start <= len(self.output):
                output["x_digest"] = self.digest
            if start == 0 and self._reused is not None:
                output["x_cached"] = self._reused
            if kv_page is not None:
                output["x_kv"] = kv_page
            if self._logprobs is not None:
                output["x_logprobs"] = self._logprobs[start:end]
            if output["final"] and self.reason is not None:
                output["x_reason"] = self.reason
        return output

    def prompt_scores_from(self, start: int) -> PromptScores:
        """A page of the prompt's scores, which is empty while they are still to come."""
        if self._prompt_scores is not None and self.has_prompt_scores:
            (logprobs, ranks), end = self._prompt_scores, start + OUTPUT_PAGE_TOKENS
            return {"from": start, "logprobs": logprobs[start:end], "ranks": ranks[start:end]}
        if not (self.live and self._scores_prompt):
            raise Problem(Kind.SESSION_CLOSED, self.reason or "the session has no prompt scores")
        return {"from": start, "logprobs": [], "ranks": []}

    # Events from the router, and the clock.

    def on_open(self, self_decode: bool, load: int, now: float) -> Effects:
        if self.reason is None and not is_complete(self.contract, self.output):
            return self._self_decode(load) if self_decode else []
        if not self._scores_prompt:
            return self._end(FAIL if self.reason else FINISH, len(self.output), now)
        self.phase = PREFILLING
        return []

    def on_pause(self, now: float) -> Effects:
        """Takes the session from its drafter. It is IDLE now, or once a started round commits."""
        # A plain router cannot leave it without a drafter, and may name a full one again and again.
        unheard = self.phase is IDLE and self.drafter is not None and not self._router_extended
        self._unassign()
        problem = Problem(Kind.NOT_ASSIGNED, "the session was reassigned")
        return self._withdraw(problem, self.idle_since if unheard else now)

    def on_assign(self, drafter: str, assignment: Assignment) -> None:
        """Gives a paused session to a drafter."""
        self.drafter, self._assignment_seq = drafter, assignment.get("x_seq")
        self._drafter_extended = Feature.CONTROL in assignment.get("x_features", ())
        m_cap = min(first_cap(self.contract, assignment["m_init"]), self._max_draft)
        self._control = self._control._replace(m_cap=m_cap)
        if "sampling" in assignment and not self._policies.updates:
            self._policies.add(self.round + 1, assignment["sampling"], self.round)

    def on_unassign(self, seq: int | None, load: int) -> Effects:
        """Leaves a paused session without a drafter."""
        self._assignment_seq = seq
        return self._self_decode(load)

    def on_policy(self, from_round: int, sampling: Sampling, seq: int | None) -> None:
        """Changes the sampling profile from a round that has not started (section 6.6)."""
        self._check_open()
        if seq is not None and seq < self._policy_seq:
            raise Problem(409, "a later policy has replaced this one")
        self._policy_seq = seq or self._policy_seq  # a refused one replaces earlier ones too
        if self._policies.updates[-1:] == [(from_round, sampling)]:  # a repeat of the latest
            return
        started = self.round + (self.phase in _STARTED)
        if from_round <= started:
            raise Problem(Kind.STALE_BASE, f"round {started} has begun", state=self.state())
        if len(self._policies.updates) >= _POLICIES_PENDING:
            raise Problem(429, "too many sampling policies are pending")
        self._policies.add(from_round, sampling, self.round)

    def on_read(self) -> None:
        self._policies_received = True

    def on_cancel(self, now: float) -> Effects:
        self._prompt_scores = None  # the router has them, or no longer wants them
        return self.on_log_lost(CANCELLED, now) if self._was_over else self._fail(CANCELLED, now)

    def on_tick(self, load: int, now: float) -> Effects:
        """Applies the deadlines that keep an idle session from hanging."""
        if self.phase is not IDLE:
            return []
        idle_s = now - self.idle_since
        if self.drafter is not None:
            if idle_s <= self._options.proposal_s:
                return []
            effects = self._ask_for_drafter(f"no proposal came in {idle_s:.0f} s", now)
            at_once = self._policies_received and not self._router_extended  # as in `on_pause`
            return effects + self._self_decode(load) if at_once else effects
        if idle_s <= self._options.grace_s:
            return []
        if not self._policies_received:  # its router is out of reach, which is no cause to fail
            return self.on_fence(now) if idle_s > self._options.orphan_s else []
        effects = self._self_decode(load)
        if not effects and idle_s > self._options.orphan_s:
            return self._fail(f"no drafter was assigned in {idle_s:.0f} s", now)
        return effects

    def on_fence(self, now: float) -> Effects:
        """Stops serving the session. No final output is sent, since a later epoch continues it."""
        if not self.live:
            return []
        effects = self._drop_round(Problem(Kind.STALE_EPOCH, "the commit log was fenced"))
        self.phase, self.idle_since = FENCED, now
        return [*effects, do.End()]

    # Events of a round, in the order of section 6.3.

    def on_proposal(
        self, drafter: str | None, proposal: Proposal, admit: Callable[[float], bool], now: float
    ) -> tuple[Verdict | Problem | None, Effects]:
        """Steps 1 to 5. Also returns the answer, or None if a `Reply` will bring it.

        `drafter` is the proven sender, if any. `admit(now)` applies that sender's rate limit.
        """
        try:
            if (earlier := self.earlier_answer(drafter, proposal)) is not None:
                return (None if isinstance(earlier, Round) else earlier), []
            self._check_open()
        except Problem as problem:
            return problem, []
        if not (self._rate.take(now) and admit(now)):
            return Problem(429, "too many rounds a second"), []
        try:
            self.check_base(proposal)
            check_tokens(proposal["tokens"], self._vocab, "the proposal", _BAD_PROPOSAL)
            rows = self._inline_rows(proposal) if self._needs_rows else None
        except Problem as problem:
            return problem, self._count_refusal(now)
        drafting_s = None if self._drafting_since is None else now - self._drafting_since
        round_ = Round(proposal["round"], proposal["tokens"], drafter, rows, drafting_s)
        if rows is None and self._needs_rows:
            # Rows come before scoring, so that a drafter cannot spend passes on refused rounds.
            self.phase, self.current = FETCHING, round_
            return None, [do.FetchRows(round_, proposal)]
        return None, self._queue(round_)

    def earlier_answer(self, drafter: str | None, proposal: Proposal) -> Verdict | Round | None:
        """Steps 1 to 3. Returns the verdict or the round in progress, if this is a repeat."""
        self.check_epoch(None)
        last, current, sent = self._last, self.current, (drafter, proposal["round"])
        # A verdict that took the session from its drafter can still be fetched by that drafter.
        replay = last[1] if last is not None and (last[0], last[1]["round"]) == sent else None
        joins = current is not None and (current.drafter, current.number) == sent
        if drafter is None or not (drafter == self.drafter or replay or joins):
            raise Problem(Kind.NOT_ASSIGNED, "the session is not assigned to this drafter")
        self.check_epoch(proposal["epoch"])
        return replay or (current if joins else None)

    def check_base(self, proposal: Proposal) -> None:
        """Step 4, then the limit on M."""
        if (
            proposal["base"] != len(self.output)
            or proposal["base_digest"] != self.digest
            or proposal["round"] != self.round + 1
        ):
            detail = f"the session is at round {self.round} with {len(self.output)} tokens"
            raise Problem(Kind.STALE_BASE, detail, state=self.state())
        cap = self._control.m_cap
        if len(proposal["tokens"]) > cap:
            detail = f"{len(proposal['tokens'])} tokens were proposed, but m_cap is {cap}"
            raise Problem(Kind.LIMIT, detail, m_cap=cap if self._drafter_extended else None)

    def _inline_rows(self, proposal: Proposal) -> DraftRows | None:
        if self._extensions and "x_q_sparse" in proposal:
            try:
                return DraftRows.sparse(proposal["x_q_sparse"], proposal["tokens"], self._vocab)
            except BadRows as error:
                raise Problem(_BAD_PROPOSAL, str(error)) from error
        if "q_rows" not in proposal:
            raise Problem(_BAD_PROPOSAL, "rule 2 needs q_rows")
        return None

    def on_rows(self, round_: Round, rows: DraftRows | Problem, now: float) -> Effects:
        if round_ is not self.current:  # withdrawn meanwhile
            return []
        if isinstance(rows, Problem):
            return self._withdraw(rows, now) + self._count_refusal(now)
        return self._queue(replace(round_, rows=rows))

    def on_head_draft(self, tokens: list[int]) -> Round:
        """Gives the round that it has queued by itself a head's draft, whose q is one-hot."""
        tokens, rows = tokens[: min(self.contract["m_max"], self._self_tokens_left - 1)], None
        if tokens and self._needs_rows:
            rows = DraftRows.sparse(b"".join(map(one_hot_row, tokens)), tokens, self._vocab)
        self.current = Round(self.round + 1, tokens, None, rows)
        return self.current

    def on_prompt_scored(self, logprobs: list[bytes], ranks: list[int], now: float) -> Effects:
        """Takes the scores of the prompt's tokens, and ends a session that generates nothing."""
        self._prompt_scores = logprobs, ranks
        if self.phase is not PREFILLING:
            return []
        if self._was_over:
            return self._end(FAIL if self.reason else FINISH, len(self.output), now)
        return self._log_end()

    def on_started(self, reused: int) -> Sampling:
        """Fixes the round's sampling profile, and returns it. `reused` tokens had cached KV."""
        self.phase = SCORING
        if self.round == 0:
            self._reused = reused
        return self._policies.at(self.round + 1)

    def on_scored(self, outcome: Outcome, load: int, load_cap: int) -> Effects:
        """Steps 8 and 9. `load_cap` is the longest proposal that pays at the present load."""
        if self.phase is not SCORING or self.current is None:
            return []
        decision = self._decide(self.current, outcome, load, load_cap)
        effects = self._log(decision)
        if decision.action == CONTINUE and self._self_tokens_left > len(outcome.emitted):
            effects.append(do.ScoreAhead(outcome.emitted))
        return effects

    def on_unscored(self, cause: str | Exception, now: float) -> Effects:
        """Takes the reason why a round cannot be judged, or the exception of its own pass."""
        if not self.live or self.phase is LOGGING:  # while a prompt is scored, of a failure
            return []
        reason = cause if isinstance(cause, str) else f"scoring failed: {cause!r}"
        if isinstance(cause, BadLogits):
            reason = f"the target model's logits are unusable: {cause}"
        # An exception may be this engine's fault, unless the session has just moved here.
        if isinstance(cause, Exception) and self.round != self._resumed_round:
            return self.on_unable(reason, now)
        self.phase, self.reason = QUEUED, None
        return self._fail(reason, now)

    def on_unable(self, reason: str, now: float) -> Effects:
        """Leaves the session to a later epoch. The event makes the router look, and find it so."""
        return [self._event(SWITCH, reason), *self.on_fence(now)] if self.live else []

    def on_engine_lost(self, reason: str, is_proven: bool, now: float) -> Effects:
        """Fails a session whose pass ended the engine, if that is proven or it has just moved."""
        if not is_proven and self.round != self._resumed_round:
            return []
        if self.phase is SCORING:
            self.phase = QUEUED
        return self._fail(f"scoring it ended its verifier: {reason}", now)

    def on_logged(self, etag: str, now: float) -> Effects:
        """Step 10: releases the round, and starts what its action calls for."""
        if self.phase is not LOGGING or (decision := self._decision) is None:
            return []
        start, action = len(self.output), decision.action
        self._etag, self.idle_since = etag, now
        effects = self._publish(decision)
        if action >= FINISH:
            self.reason = None if action == FINISH else self.reason or _LADDER_FAILURE
            return effects + self._end(action, start, now)
        if action == SWITCH:
            effects += self._ask_for_drafter("too many low rounds", now)
        elif action == SELF_DECODE:
            self._unassign()
            self._self_tokens_left = self.contract.get("self_max", self.contract["max_new"])
        elif self._self_tokens_left:
            self._self_tokens_left -= min(self._self_tokens_left, len(self.output) - start)
            if not self._self_tokens_left or not may_self_decode(self.contract, decision.load):
                effects += self._ask_for_drafter(SELF_DECODING_ENDED, now)
        elif self.drafter is not None:
            self._drafting_since = now
        if self._router_extended and action in (REDUCE, SELF_DECODE):
            effects.append(self._event(action, NOTICE))
        if self._router_takes_pushes:
            effects.append(do.Push(start))
        if self.reason is None and self._log_size > self._log_limit - _LOG_RESERVE_BYTES:
            self.reason = f"the commit log is at its limit of {self._log_limit} bytes"
        return effects + self._advance(now)

    def on_log_lost(self, reason: str, now: float) -> Effects:
        """Fails the session without a record of the failure."""
        if not self.live:
            return []
        self.reason = reason
        effects = self._drop_round(Problem(Kind.SESSION_CLOSED, reason))
        return effects + self._end(FAIL, len(self.output), now)

    # Transitions.

    def _queue(self, round_: Round) -> Effects:
        self.phase, self.current = QUEUED, round_
        return [do.Score(round_)]

    def _decide(self, round_: Round, outcome: Outcome, load: int, load_cap: int) -> Decision:
        """Builds the record. Step 9 comes first, since record and verdict both hold its result."""
        accepted, emitted, _ = outcome
        proposed = len(round_.tokens)
        control, action = self._control, CONTINUE
        if round_.drafter is not None:  # a head's rounds are self-decoding, as the ladder sees it
            load_cap = load_cap if load_cap < self._max_draft else self._max_draft
            control, action = after_round(
                control, self.contract, accepted, proposed, load, load_cap
            )
        committed = len(self.output) + len(emitted)
        if not emitted:
            action = FAIL if self.reason or self.contract["max_new"] else FINISH
        elif committed >= self.contract["max_new"] or emitted[-1] in self.contract["stop"]:
            action = FINISH
        record: Record = {
            "epoch": self.epoch,
            "round": round_.number,
            "emitted": emitted,
            "committed": committed,
            "digest": wire.chain_extend(self.digest, emitted),
        }
        sources = origins.of_round(proposed, accepted, len(emitted))
        if self._extensions:
            record["x_origins"] = sources
            record["x_ctl"] = list(control)
            if round_.number == 1:
                record["x_start"] = self.start_digest  # lets a reader check the first link
            if self._precision and round_.number == (self._resumed_round or 0) + 1:
                record["x_precision"] = self._precision
            if action:
                record["x_action"] = action
            if outcome.logprobs is not None:
                record["x_logprobs"] = outcome.logprobs
        return Decision(round_, record, outcome, sources, control, action, load)

    def _log(self, decision: Decision) -> Effects:
        data = wire.encode(decision.record)
        self.phase, self.current, self._decision = LOGGING, decision.round, decision
        self._log_size += len(data)
        return [do.Append(decision.record, data, self._etag)]

    def _publish(self, decision: Decision) -> Effects:
        """Makes a logged decision the session's state, and gives its drafter the verdict."""
        accepted, emitted, logprobs = decision.outcome
        self.round = decision.round.number
        self.digest = decision.record["digest"]
        self.output += emitted
        self._origins += decision.origins
        if self._logprobs is not None and logprobs is not None:
            self._logprobs += logprobs
        self._control = decision.control
        self._refusals = 0
        self.phase, self.current, self._decision = IDLE, None, None
        if (drafter := decision.round.drafter) is None:
            return [do.Committed(decision)]
        verdict: Verdict = {
            "session": self.id,
            "epoch": self.epoch,
            "round": self.round,
            "accepted": accepted,
            "emitted": emitted,
            "committed": len(self.output),
            "digest": self.digest,
            "action": decision.action,
            "m_cap": self._control.m_cap,
            "low": self._control.low_streak,
            "load": decision.load,
        }
        if self._policies.updates and self._drafter_extended:
            verdict["x_sampling"] = self._policies.at(self.round + 1)
        self._last = (drafter, verdict)
        return [do.Committed(decision), do.Reply(verdict)]

    def _advance(self, now: float) -> Effects:
        """Starts what an idle session does by itself: log its failure, or self-decode."""
        if self.phase is not IDLE:
            return []
        if self.reason is None:
            return self._queue(Round(self.round + 1, [])) if self._self_tokens_left else []
        if self._was_over or not self._extensions:  # only `x_action` can say that it failed
            return self.on_log_lost(self.reason, now)
        return self._log_end()

    def _log_end(self) -> Effects:
        """Logs a round with no tokens: a failure, or the end of a session that only scores."""
        return self._log(self._decide(Round(self.round + 1, []), Outcome(0, [], None), 0, 1))

    def _self_decode(self, load: int) -> Effects:
        """Decodes an idle session until it gets a drafter (section 8), if the contract allows."""
        if not may_self_decode(self.contract, load):
            return []
        self._self_tokens_left = self.contract["max_new"]
        return self._queue(Round(self.round + 1, []))

    def _unassign(self) -> None:
        self.drafter = self._drafting_since = None
        self.assignments += 1
        self._refusals = self._self_tokens_left = 0

    def _ask_for_drafter(self, reason: str, now: float) -> Effects:
        self._unassign()
        self.idle_since = now
        return [do.Withdraw(), self._event(SWITCH, reason)]

    def _count_refusal(self, now: float) -> Effects:
        """Bounds refused proposals, which move no counter of the ladder."""
        self._refusals += 1
        if self._refusals < _REFUSALS_IN_A_ROW or self.phase is not IDLE:
            return []
        return self._ask_for_drafter("the drafter's proposals kept being refused", now)

    def _withdraw(self, problem: Problem, now: float) -> Effects:
        if self.phase in _STARTED:
            return []
        self.phase, self.idle_since = IDLE, now
        return [do.Withdraw(), *self._drop_round(problem)]

    def _drop_round(self, problem: Problem) -> Effects:
        round_, self.current = self.current, None
        return [] if round_ is None or round_.drafter is None else [do.Reply(problem)]

    def _fail(self, reason: str, now: float) -> Effects:
        if not self.live or self.reason is not None:
            return []
        self.reason = reason
        return self._withdraw(Problem(Kind.SESSION_CLOSED, reason), now) + self._advance(now)

    def _end(self, finish: Action, unsent: int, now: float) -> Effects:
        self.phase = FINISHED if finish == FINISH else FAILED
        self._finish, self.idle_since = finish, now
        final = do.Push(unsent) if self._router_takes_pushes else self._event(finish, self.reason)
        return [do.End(), final]

    def _event(self, kind: Action, reason: str | None) -> do.Notify:
        event: Event = {
            "session": self.id,
            "epoch": self.epoch,
            "kind": kind,
            "committed": len(self.output),
            "digest": self.digest,
        }
        if self._router_extended:
            event["x_round"] = self.round
            if self._assignment_seq is not None:
                event["x_seq"] = self._assignment_seq
            if reason is not None:
                event["x_reason"] = reason
        return do.Notify(event)
