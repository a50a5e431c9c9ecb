"""One session at its verifier: what is committed, and what may happen next. No I/O."""

from dataclasses import dataclass

from sdcp._native import wire
from sdcp._native.sampling import DraftRows
from sdcp.aio import Signal
from sdcp.grammar.constraint import Constraint
from sdcp.protocol import origins
from sdcp.protocol.codes import Action, Feature
from sdcp.protocol.contract import first_cap, is_complete
from sdcp.protocol.log import History
from sdcp.protocol.messages import (
    Output,
    Proposal,
    Record,
    Sampling,
    SessionOpen,
    SessionState,
    Verdict,
)
from sdcp.protocol.policies import PolicySchedule
from sdcp.protocol.problems import Kind, Problem
from sdcp.runner.scheduler import Sequence
from sdcp.sampling.judge import Judge, Outcome
from sdcp.service.rate import TokenBucket
from sdcp.verifier.ladder import Control, after_round

OUTPUT_PAGE_TOKENS = 4096
_LADDER_FAILURE = "the drafter's proposals were rejected until the ladder failed the session"


@dataclass(slots=True, eq=False)
class Round:
    """Can be withdrawn until it is `started`; after that it is committed or the session stops."""

    session: "Session"
    number: int
    tokens: list[int]  # empty when self-decoding
    proposer: str | None
    rows: DraftRows | None = None
    started: bool = False
    result: Verdict | Problem | None = None


@dataclass(slots=True)
class Decision:
    """A round's result, which nobody may see until its record is in the log."""

    round: Round
    record: Record
    outcome: Outcome
    origins: bytes
    control: Control
    action: Action
    load: int


class Session:
    def __init__(
        self,
        opening: SessionOpen,
        router: str,
        prompt: list[int],
        start_digest: bytes,
        history: History,
        etag: str,
        sequence: Sequence,
        extensions: bool,
        rate: TokenBucket,
        constraint: Constraint | None,
    ) -> None:
        self.id = opening["session"]
        self.epoch = opening["epoch"]
        self.contract = contract = opening["contract"]
        self.log_ref = opening["commit_log"]
        self.router = router
        self.start_digest = start_digest
        self.etag = etag
        self.sequence = sequence
        self.rate = rate
        self._extensions = extensions
        features = opening.get("x_features", ())
        self.extended = Feature.CONTROL in features  # the router reads our keys
        self.pushed = Feature.PUSH in features
        # A plain router posts a resumed session's policies after opening it, and reads after that.
        self.policies_received = self.extended or "resume" not in opening
        options = opening.get("x_options", {})
        self.judge = Judge(self.id, contract, prompt, options, constraint)
        self.policies = PolicySchedule(contract.get("sampling", {}))

        self.round = history.round
        self.resumed_round = history.round if "resume" in opening else None
        self.log_bytes = 0
        self.digest = history.digest
        self.output = history.tokens
        self._origins = history.origins.rjust(len(self.output), bytes([origins.SELF_DECODED]))
        self._logprobs = history.logprobs if "logprobs" in options else None
        saved = history.last_commit.get("x_ctl", []) if history.last_commit else []
        self.control = Control(*saved) if len(saved) == 4 else Control(0, 0, 0, contract["m_max"])

        self.drafter: str | None = None
        self.drafter_extended = False
        self.assignment_seq: int | None = None
        self.assignments = 0  # counts changes of `drafter`
        self.refusals = 0  # of its proposals, in a row
        self.self_tokens_left = 0  # in this period of self-decoding
        self.current: Round | None = None
        self._last: tuple[str, Verdict] | None = None  # the latest verdict, and whose it is

        self.finish: Action | None = None
        self.reason: str | None = None  # set with no `finish` while the failure is being logged
        self.fenced = False
        if history.failed:
            self.finish, self.reason = Action.FAIL, "the session had failed before this epoch"
        elif is_complete(contract, self.output):
            self.finish = Action.FINISH

        self.idle_since = 0.0
        self.drafting_since: float | None = None  # when its drafter last got a verdict
        self.delivered = len(self.output)  # pushed to the router
        self.kv_page: str | None = None
        self._reused: int | None = None  # positions of the prompt that were not computed for it
        self.changed = Signal()

    @property
    def live(self) -> bool:
        return self.finish is None and not self.fenced

    def check_epoch(self, epoch: int | None) -> None:
        if self.fenced:
            raise Problem(Kind.STALE_EPOCH, "the session has moved to a later epoch")
        if epoch is not None and epoch != self.epoch:
            raise Problem(Kind.STALE_EPOCH, f"the session is at epoch {self.epoch}, not {epoch}")

    def check_open(self) -> None:
        if self.finish is not None or self.reason is not None:
            raise Problem(Kind.SESSION_CLOSED, "the session has ended")

    def state(self) -> SessionState:
        if self.finish is not None:
            phase = self.finish
        elif self.self_tokens_left:
            phase = Action.SELF_DECODE
        else:
            phase = Action.SWITCH if self.drafter is None else Action.CONTINUE
        state: SessionState = {
            "session": self.id,
            "epoch": self.epoch,
            "round": self.round,
            "committed": len(self.output),
            "digest": self.digest,
            "state": phase,
        }
        if self.extended:
            state["x_state"] = phase
            state["x_m_cap"] = self.control.m_cap
        return state

    def assign(self, drafter: str, extended: bool, m_init: int) -> None:
        self.unassign()
        self.drafter, self.drafter_extended = drafter, extended
        self.control = self.control._replace(m_cap=first_cap(self.contract, m_init))

    def unassign(self) -> None:
        self.drafter = self.drafting_since = None
        self.assignments += 1
        self.refusals = self.self_tokens_left = 0

    def earlier_answer(self, drafter: str | None, proposal: Proposal) -> Verdict | Round | None:
        """Steps 1 to 3. Returns the verdict or the round in progress, if this is a repeat."""
        if self.fenced:
            self.check_epoch(None)
        last = self._last
        # A verdict that took the session from its drafter can still be fetched by that drafter.
        replay = last is not None and (last[0], last[1]["round"]) == (drafter, proposal["round"])
        current = self.current
        joins = current is not None and current.number == proposal["round"]
        joins = joins and current is not None and current.proposer == drafter
        if drafter is None or not (drafter == self.drafter or replay or joins):
            raise Problem(Kind.NOT_ASSIGNED, "the session is not assigned to this drafter")
        self.check_epoch(proposal["epoch"])
        if replay and last is not None:
            return last[1]
        return current if joins else None

    def check_base(self, proposal: Proposal) -> None:
        """Step 4, then the limit on M."""
        if (
            proposal["base"] != len(self.output)
            or proposal["base_digest"] != self.digest
            or proposal["round"] != self.round + 1
        ):
            detail = f"the session is at round {self.round} with {len(self.output)} tokens"
            raise Problem(Kind.STALE_BASE, detail, state=self.state())
        cap = self.control.m_cap
        if len(proposal["tokens"]) > cap:
            detail = f"{len(proposal['tokens'])} tokens were proposed, but m_cap is {cap}"
            raise Problem(Kind.LIMIT, detail, m_cap=cap if self.drafter_extended else None)

    def set_policy(self, from_round: int, sampling: Sampling) -> None:
        if self.policies.updates[-1:] == [(from_round, sampling)]:  # a repeat of the latest
            return
        started = self.round + (self.current is not None and self.current.started)
        if from_round <= started:
            raise Problem(Kind.STALE_BASE, f"round {started} has begun", state=self.state())
        if len(self.policies.updates) >= 64:
            raise Problem(429, "too many sampling policies are pending")
        self.policies.add(from_round, sampling, self.round)

    def decide(self, round_: Round, outcome: Outcome, load: int, load_cap: int) -> Decision:
        """Step 9 comes before step 8, because the record and the verdict both hold its result."""
        accepted, emitted, _ = outcome
        proposed = len(round_.tokens)
        control, action = self.control, Action.CONTINUE
        if proposed:
            control, action = after_round(
                control, self.contract, accepted, proposed, load, load_cap
            )
        committed = len(self.output) + len(emitted)
        if not emitted:
            action = Action.FAIL
        elif committed >= self.contract["max_new"] or emitted[-1] in self.contract["stop"]:
            action = Action.FINISH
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
            if action:
                record["x_action"] = action
            if outcome.logprobs is not None:
                record["x_logprobs"] = outcome.logprobs
        return Decision(round_, record, outcome, sources, control, action, load)

    def publish(self, decision: Decision) -> None:
        """Makes a logged decision the session's state."""
        round_, action = decision.round, decision.action
        accepted, emitted, logprobs = decision.outcome
        if round_.number == 1:
            self._reused = min(self.sequence.reused, len(self.sequence.tokens) - 1)
        self.round = round_.number
        self.digest = decision.record["digest"]
        self.output += emitted
        self._origins += decision.origins
        if self._logprobs is not None and logprobs is not None:
            self._logprobs += logprobs
        self.sequence.commit(emitted)
        self.control = decision.control
        self.current = None
        self.refusals = 0
        if action >= Action.FINISH:
            self.finish = action
            self.reason = None if action == Action.FINISH else self.reason or _LADDER_FAILURE
        if round_.proposer is None:
            return
        verdict: Verdict = {
            "session": self.id,
            "epoch": self.epoch,
            "round": self.round,
            "accepted": accepted,
            "emitted": emitted,
            "committed": len(self.output),
            "digest": self.digest,
            "action": action,
            "m_cap": self.control.m_cap,
            "low": self.control.low_streak,
            "load": decision.load,
        }
        if self.policies.updates and self.drafter_extended:
            verdict["x_sampling"] = self.policies.at(self.round + 1)
        round_.result = verdict
        self._last = (round_.proposer, verdict)

    def output_from(self, start: int) -> Output:
        end = start + OUTPUT_PAGE_TOKENS
        reaches_end = end >= len(self.output)
        output: Output = {
            "session": self.id,
            "epoch": self.epoch,
            "from": start,
            "tokens": self.output[start:end],
            "final": reaches_end and self.finish is not None,
        }
        if reaches_end and self.finish is not None:
            output["finish"] = self.finish
        if self.extended:
            output["x_origins"] = bytes(self._origins[start:end])
            if reaches_end and start <= len(self.output):
                output["x_digest"] = self.digest
            if start == 0 and self._reused is not None:
                output["x_cached"] = self._reused
            if self.kv_page is not None:
                output["x_kv"] = self.kv_page
            if self._logprobs is not None:
                output["x_logprobs"] = self._logprobs[start:end]
            if output["final"] and self.reason is not None:
                output["x_reason"] = self.reason
        return output
