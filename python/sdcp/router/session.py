"""The router's state machine for one session, across all its verifiers and drafters. No I/O.

Only the `on_` methods change it: they take an event, and return the effects that the driver is
to perform. The other methods answer questions and build calls.
"""

import hashlib
from collections import Counter
from dataclasses import replace
from enum import Enum, auto

from sdcp._native import wire
from sdcp.errors import SdcpError
from sdcp.protocol.codes import M_LIMIT, NOTICE, SELF_DECODING_ENDED, Action, Feature
from sdcp.protocol.log import History
from sdcp.protocol.messages import (
    Assignment,
    Contract,
    Event,
    Output,
    Policy,
    PromptScores,
    Resume,
    Sampling,
    SessionOpen,
    SessionState,
)
from sdcp.protocol.policies import PolicySchedule, Updates
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import base64url, session_url
from sdcp.router import placement
from sdcp.router.dialect import ROUND_S
from sdcp.router.drafter_choice import DrafterAssignment
from sdcp.router.effects import Call, Effects, Note, Strike, Wake
from sdcp.router.options import RouterOptions
from sdcp.router.registry import Instance, Registry
from sdcp.router.request import Overloaded, Rejected, Request, Target, Unserved, Variant
from sdcp.router.transcript import BadOutput, Transcript

_OPEN_S = 120.0
_FRUITLESS_EPOCHS = 12
_MOST_DOUBLINGS = 8
_OWN_FAULTS = (403, 500, 502)  # no request can cause these, and a retry would not help


class Phase(Enum):
    """Where a session stands. From OPENING, RUNNING and MOVING it can go to RECOVERING."""

    STARTING = auto()  # its commit log is being created or, for an adoption, fenced
    OPENING = auto()  # a verifier has been asked to hold it
    RUNNING = auto()
    MOVING = auto()  # still running, on a verifier that is being asked to let go
    RECOVERING = auto()  # it needs a fence, and then goes back to OPENING
    ENDED = auto()  # finished, failed or cancelled, in any other phase


class Session:
    """What the router knows of one session. Drivers read its fields and never write them."""

    verifier: Instance  # these two are of the latest epoch, so `on_placed` sets them
    _drafting: DrafterAssignment

    def __init__(
        self,
        session_id: bytes,
        request: Request,
        contract: Contract,
        cache_uri: str,
        registry: Registry,
        options: RouterOptions,
        now: float,
        secret: bytes = b"",
    ) -> None:
        self.id = session_id
        self._secret = secret
        self.label = base64url(session_id)
        self.request = request
        self.contract = contract
        self._precision = request.target.variant.precision  # None until a verifier states one
        self._folder = session_url(cache_uri, session_id)
        self.log_ref = f"{self._folder}/log"
        self._registry = registry
        self._options = options
        self._phase = Phase.STARTING
        self.admitted = False  # a verifier has opened it, or it has been adopted
        self.refusal: SdcpError | None = None  # why it never will be
        self._cancelled = False
        self.superseded = False  # another router, or another connection, has taken it over

        self.start_digest = wire.chain_start(wire.contract_digest(contract), request.prompt)
        to_score = request.prompt[1:] if "prompt_logprobs" in request.options else ()
        with_logprobs = "logprobs" in request.options
        self.transcript = Transcript(contract, self.start_digest, with_logprobs, to_score)
        self.policies = PolicySchedule(contract.get("sampling", {}))
        self.round = 0  # the latest that the router has heard of
        self.progress_at = now  # when the output last grew
        self.cached_tokens = 0
        self._kv_page: str | None = None  # on the cache where its KV was last published

        self.epoch = 0  # until it has a verifier
        self.lost: str | None = None  # why this epoch's verifier was given up
        self.declined = False  # this epoch's verifier would not open it
        self.placed_at = now
        self.destination: Instance | None = None  # where it is going, to even out the load
        self._first_output: tuple[float, int] | None = None  # of this epoch: the time and length
        self._resume: Resume | None = None
        self._holder: Instance | None = None  # the drafter that has its KV, even between epochs

        self._tried: Counter[str] = Counter()  # the verifiers that have had it since its last token
        self._suspects: dict[Instance, str] = {}  # to blame, if another verifier then succeeds
        self._fruitless = 0  # epochs in a row with no token
        self._failed_over_at = -1  # the committed length at the latest failover
        self._recover_by = now

    @property
    def phase(self) -> Phase:
        return Phase.ENDED if self.transcript.ended else self._phase

    @property
    def is_open(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.MOVING)

    @property
    def failed(self) -> bool:
        return self.transcript.failure is not None and not (self._cancelled or self.superseded)

    def seconds_per_token(self, now: float) -> float | None:
        """Its pace at this verifier. None before its first token there."""
        if self._first_output is None:
            return None
        since, length = self._first_output
        return (now - since) / max(1, self.committed - length)

    @property
    def committed(self) -> int:
        return len(self.transcript.tokens)

    @property
    def drafter(self) -> Instance | None:
        return self._drafting.drafter

    @property
    def target(self) -> Target:
        """The request's target, narrowed to the weights and precision that the session keeps."""
        variant = Variant(self.contract["target"], self._precision)
        return replace(self.request.target, variant=variant)

    def tokens_ref(self, epoch: int, count: int) -> str:
        """Names a copy of the output, such that only those who are told the name can read it."""
        name = f"tokens-{epoch}-{count}"
        tag = hashlib.blake2s(name.encode(), digest_size=12, key=self._secret).hexdigest()
        return f"{self._folder}/{name}-{tag}"

    # Opening (section 6.1)

    def on_placed(self, verifier: Instance, history: History | None) -> None:
        """Begins an epoch: the first, or with `history` the one that a fence has conferred."""
        rung = 0
        if self.epoch:
            self._drafting.let_go()
        self.epoch = history.epoch if history else 1
        if history is not None:
            self._resume = {
                "round": history.round,
                "committed": len(history.tokens),
                "digest": history.digest,
                "committed_tokens": self.tokens_ref(history.epoch, len(history.tokens)),
            }
            if self._kv_page is not None:
                self._resume["target_kv"] = self._kv_page
            # Our verifiers log their counters, the rung third. Without that a new epoch has zeros.
            counters = history.last_commit.get("x_ctl", []) if history.last_commit else []
            rung = counters[2] if len(counters) == 4 else 0
        self._phase, self.verifier, self.lost, self.declined = Phase.OPENING, verifier, None, False
        self.destination = self._first_output = None
        self._precision = self._precision or verifier.variant.precision
        wishes, options = self.request.speculation, self._options
        if self.transcript.has_all_tokens:
            wishes = replace(wishes, drafters=())
        insists = options.always_speculate or bool(wishes.drafters)
        predicted = bool(self.request.prediction)
        self._drafting = DrafterAssignment(
            wishes,
            self.contract,
            verifier,
            rung,
            self._registry,
            options.stall_s,
            insists,
            predicted,
        )

    def on_opening(self, router_uri: str, now: float) -> Call:
        """Returns the call that opens the session at this epoch's verifier."""
        self.placed_at = now
        opening: SessionOpen = {
            "session": self.id,
            "epoch": self.epoch,
            "contract": self.contract,
            "prompt": self.request.prompt,
            "commit_log": self.log_ref,
            "x_router": router_uri,
            "x_features": [Feature.CONTROL, Feature.PUSH],
            "x_self_decode": not self._drafting.expect(self.committed, now),
            "x_policies": [
                {"session": self.id, "from_round": from_round, "sampling": sampling}
                for from_round, sampling in self.policies.updates
            ],
        }
        if self.request.speculation.drafters == () and "x_head" in self.verifier.status:
            opening["x_no_head"] = True
        if self._resume is not None:
            opening["resume"] = self._resume
        opening = self.verifier.dialect.message(opening)
        options = self.request.options.copy()
        if not self.transcript.awaits_scores:  # so that the verifier can use cached KV
            options.pop("prompt_logprobs", None)
        if options:
            opening["x_options"] = options
        if self.request.priority and self.verifier.has(Feature.PRIORITY):
            opening["x_priority"] = self.request.priority
        url = f"{self.verifier.uri}/sessions"
        return Call("verifier", "POST", url, opening, "session-state", _OPEN_S)

    def check_opened(self, state: SessionState) -> None:
        """Raises BadOutput for another prefix. After a repeated call the state may be ahead."""
        resume = self._resume or {"committed": 0, "digest": self.start_digest}
        if state["committed"] == resume["committed"] and state["digest"] != resume["digest"]:
            raise BadOutput("it opened the session on another prefix")

    def on_opened(self) -> Effects:
        self.admitted = True
        if self._phase is Phase.OPENING:
            self._phase = Phase.RUNNING
        return [Wake.READERS]

    def on_declined(self, problem: Problem) -> Effects:
        """The verifier would not open it. Only a new request can be refused for that."""
        self.declined = True
        if self.epoch == 1 and problem.kind == Kind.BAD_CONTRACT:
            return self.on_refused(Rejected(problem.detail))
        if self.epoch == 1 and problem.status == 429:
            return self.on_refused(Overloaded(problem.detail))
        if problem.status not in _OWN_FAULTS:
            if problem.status != 429:
                self._suspects[self.verifier] = problem.detail
            return self.on_lost(str(problem))
        strike = Strike(self.verifier, problem.detail)
        if self.epoch == 1:
            return [strike, *self.on_refused(Unserved(f"no verifier can serve: {problem}"))]
        return [strike, *self.on_lost(str(problem))]

    # Output and events (sections 6.5.2 and 6.7)

    def on_output(self, output: Output, now: float) -> Effects:
        before = self.committed
        try:
            self.transcript.take(output)
        except BadOutput as error:
            return self.on_lost(str(error))
        self.cached_tokens = output.get("x_cached", self.cached_tokens)
        self._kv_page = output.get("x_kv", self._kv_page)
        effects: Effects = (
            [Wake.READERS] if self.committed > before or self.transcript.ended else []
        )
        if self.committed > before:
            self.progress_at = now
            if self._first_output is None:
                self._first_output = now, self.committed
                self._suspects.pop(self.verifier, None)
                effects += [Strike(*suspect) for suspect in self._suspects.items()]
                self._suspects.clear()
        return [*effects, *self._after_end()] if self.transcript.ended else effects

    def on_prompt_scores(self, page: PromptScores) -> Effects:
        """Takes a page of the prompt's scores. Raises BadOutput."""
        self.transcript.take_scores(page)
        return [Wake.READERS, *self._after_end()] if self.transcript.ended else [Wake.READERS]

    def _after_end(self) -> Effects:
        if self.transcript.finish is not None:
            for instance in filter(None, (self.verifier, self.drafter)):
                self._registry.absolve(instance)
        return [Wake.EPOCH]

    def is_held_by(self, uri: str, epoch: int) -> bool:
        return 0 < self.epoch == epoch and uri == self.verifier.uri

    def on_event(self, sender: str, event: Event, now: float) -> Effects:
        """Ignores an event of an earlier epoch, and raises Problem for any other stranger's."""
        if not self.epoch or event["epoch"] < self.epoch:
            return []
        if not self.is_held_by(sender, event["epoch"]):
            raise Problem(403, "only the session's current verifier may send its events")
        kind, reason = event["kind"], event.get("x_reason", "the verifier asked for a drafter")
        if kind > Action.FAIL:
            return self.on_stopped(f"the verifier sent the unknown action {kind}")
        effects: Effects = []
        if kind < Action.FINISH and reason == NOTICE:
            if kind == Action.SELF_DECODE:
                self._drafting.back_off()
            effects.append(
                Note("reduce" if kind == Action.REDUCE else "self_decode", "too many low rounds")
            )
        elif kind < Action.FINISH and self._drafting.on_request(event, now):
            self.round = max(self.round, event.get("x_round", 0))
            if reason != SELF_DECODING_ENDED:
                effects.append(Note("switch", reason))
        return effects + self.on_tick(now)

    def on_dropped(self, sender: str, event: Event, now: float) -> Effects:
        """A drafter has given the session up. Only its present assignment counts."""
        if "x_seq" not in event:
            raise Problem(403, "a drafter's event must name the assignment that it gives up")
        if not self.is_open or (drafter := self.drafter) is None or drafter.uri != sender:
            return []
        if (event["epoch"], event["x_seq"]) != (self.epoch, self._drafting.seq):
            return []
        reason = event.get("x_reason", "it gave the session up")[:500]
        self._drafting.bar(False, now)
        return [Note("switch", f"{sender}: {reason}"), Strike(drafter, reason), Wake.EPOCH]

    def on_tick(self, now: float) -> Effects:
        """Looks at the deadlines, and at the instances that the session uses."""
        if (silent_s := now - self.progress_at) > self._options.give_up_s:
            return self.on_failed(f"no token was committed in {silent_s:.0f} s")
        if self.epoch and self.verifier.lost:
            return self.on_lost("it is gone")
        if self.phase in (Phase.OPENING, Phase.RUNNING) and self.verifier.leaving:
            successor = self.successor(now)
            if successor is not None and not successor.avoided:
                if self.phase is Phase.RUNNING:
                    self._phase = Phase.MOVING
                    return [Wake.EPOCH]
                if self.verifier.trouble:
                    return self.on_lost(self.verifier.trouble)
        return [Wake.EPOCH] if self.is_open and self.needs_reassigning(now) else []

    # Changing the drafter (sections 6.1 and 6.5.2)

    def needs_reassigning(self, now: float) -> bool:
        return self._drafting.is_due(self.committed, self.progress_at, now)

    def on_reassigning(self, now: float) -> Effects:
        """Begins a change, which `on_reassigned` ends. `drafter` is the new choice, if any."""
        seq = self._drafting.seq
        self._drafting.begin(self.committed, self.progress_at, now)
        return [*self._hand_to(self.drafter, seq)]

    def _hand_to(self, drafter: Instance | None, seq: int) -> list[Call]:
        """Withdraws the session from the drafter that has its KV, unless that one keeps it."""
        former, self._holder = self._holder, drafter
        if former is None or former is drafter or former.lost:
            return []
        call = former.dialect.withdraw(self.id, self.epoch, seq)
        return [call] if call else []

    def tell_verifier(self) -> Call | None:
        """The call that tells the verifier of the change, unless it needs or takes none."""
        dialect, seq = self.verifier.dialect, self._drafting.seq
        if self.drafter is None:  # at seq 1 the opening has said so
            return dialect.unassign(self.id, self.epoch, seq) if seq > 1 else None
        assignment = self._assignment(self.drafter, self.round, self.committed)
        assignment["x_features"] = self.drafter.features
        url = f"{session_url(self.verifier.uri, self.id)}/drafter"
        return Call("verifier", "PUT", url, dialect.message(assignment), "session-state", ROUND_S)

    def on_assigned(self, state: SessionState) -> None:
        """The verifier has taken the drafter's name, and waits for its proposal on `state`."""
        self.round = state["round"]
        self._drafting.on_assigned(state["committed"])
        if self.policies.updates and self.policies.updates[-1][0] > self.round + 1:
            self._drafting.on_policy(state["committed"])

    def tell_drafter(self, drafter: Instance, state: SessionState) -> Call:
        """The drafter's assignment, once the output has reached `state`. Raises BadOutput."""
        assignment = self._assignment(drafter, state["round"], state["committed"])
        if assignment["digest"] != state["digest"]:
            raise BadOutput("its state does not match its output")
        assignment["m_init"] = min(assignment["m_init"], state.get("x_m_cap") or M_LIMIT)
        assignment["x_features"] = self.verifier.features
        assignment["x_vocab"] = self.verifier.status.get("x_vocab", self.request.target.vocab)
        assignment = drafter.dialect.message(assignment)
        if options := placement.honoured(drafter, self.request.options):
            assignment["x_options"] = options
        if self.request.priority and drafter.has(Feature.PRIORITY):
            assignment["x_priority"] = self.request.priority
        if self.request.prediction and drafter.has(Feature.PREDICTION):
            assignment["x_prediction"] = [*self.request.prediction]
        return Call("drafter", "POST", f"{drafter.uri}/assignments", assignment, timeout_s=5.0)

    def _assignment(self, drafter: Instance, round_number: int, committed: int) -> Assignment:
        digest = self.transcript.digest
        if committed < self.committed:
            digest = wire.chain_extend(self.start_digest, self.transcript.tokens[:committed])
        assignment: Assignment = {
            "session": self.id,
            "epoch": self.epoch,
            "contract": self.contract,
            "verifier": self.verifier.uri,
            "drafter": drafter.uri,
            "prompt": self.request.prompt,
            "round": round_number,
            "committed": committed,
            "digest": digest,
            "m_init": self.contract["m_max"],
            "x_seq": self._drafting.seq,
        }
        if (update := self.policies.update_at(round_number + 1)) is not None:
            assignment["sampling"] = update
        if committed:
            assignment["committed_tokens"] = self.tokens_ref(self.epoch, committed)
        return assignment

    def on_drafter_refused(self, drafter: Instance, error: Exception, now: float) -> Effects:
        """The drafter did not take the session, or the verifier would not have that drafter."""
        self._drafting.bar(isinstance(error, Problem) and not error.retryable, now)
        note = Note("switch", f"{drafter.uri}: {error}")
        if isinstance(error, Problem) and error.status not in (500, 502, 503):
            return [note]
        return [note, Strike(drafter, str(error))]

    def on_reassigned(self, made: bool, now: float) -> None:
        self._drafting.finish(made, now)

    # Sampling updates (section 6.6)

    def policy(self, from_round: int, sampling: Sampling, seq: int) -> Call:
        dialect = self.verifier.dialect
        policy = Policy(
            session=self.id, from_round=from_round, sampling=sampling, x_epoch=self.epoch
        )
        return Call("verifier", "POST", dialect.policy_url(self.id, seq), dialect.message(policy))

    def on_policy_late(self, state: SessionState) -> None:
        """The verifier refused a policy, since its round had begun."""
        self.round = state["round"]

    def on_policy(self, from_round: int, sampling: Sampling) -> None:
        self.policies.add(from_round, sampling, self.round)
        self._drafting.on_policy(self.committed)

    # Failover (section 6.9)

    def on_lost(self, reason: str) -> Effects:
        """Gives this epoch's verifier up."""
        self._phase, self.lost = Phase.RECOVERING, self.lost or reason
        return [Wake.EPOCH, Wake.READERS]

    def on_rebalanced(self, destination: Instance) -> Effects:
        self._phase, self.destination = Phase.MOVING, destination
        return [Wake.EPOCH]

    def on_moved(self) -> Effects:
        """The verifier has been asked to let go."""
        if self.destination is not None:
            return self.on_lost(f"{self.destination.uri} has joined, and is less busy")
        return self.on_lost(self.verifier.trouble or "it is draining")

    def on_released(self, output: Output) -> None:
        """The verifier has suspended the session, and says where its KV is."""
        self._kv_page = output.get("x_kv", self._kv_page)

    def on_failover(self, now: float) -> Effects:
        """Counts the lost epoch, and fails a session that has long got nowhere."""
        if self.committed > self._failed_over_at:
            self._tried.clear()
            self._fruitless, self._recover_by = 0, now + self._options.recovery_s
        else:
            self._fruitless += 1
        if self._fruitless >= _FRUITLESS_EPOCHS and now > self._recover_by:
            return self.on_failed(f"no verifier can continue the session: {self.lost}")
        self._failed_over_at = self.committed
        self._tried[self.verifier.uri] += 1
        if not (self.declined or self.destination or self.verifier.leaving):
            self._suspects[self.verifier] = self.lost or ""
        return [
            Note("moved" if self.destination else "failover", f"{self.verifier.uri}: {self.lost}")
        ]

    @property
    def pause_s(self) -> float:
        """How long to wait before this failover's fence."""
        return 0.02 * (1 << min(self._fruitless, _MOST_DOUBLINGS)) if self._fruitless else 0.0

    def successor(self, now: float, holder: str | None = None) -> Instance | None:
        """The verifier to go on: `holder`, which has the KV, else the least tried and loaded.

        Of those tried equally often, one that states the session's precision comes first.
        """
        if self.destination is not None:
            holder = self.destination.uri

        def rank(verifier: Instance) -> tuple[bool, int, bool]:
            in_doubt = verifier.variant.precision != self._precision
            return verifier.uri != holder, self._tried[verifier.uri], in_doubt

        def able(verifiers: list[Instance]) -> list[Instance]:
            return [v for v in verifiers if placement.can_serve(v, self.request, self.contract)]

        return min(self._registry.verifiers(self.target, now, able), key=rank, default=None)

    def on_no_successor(self, now: float) -> Effects:
        """Fails a session that has waited in vain, and names the variants that it passed over."""
        reason = f"no verifier took over in {self._options.recovery_s:.0f} s"
        own, anywhere = self.target.variant, replace(self.request.target, variant=Variant())
        live = (verifier.variant for verifier in self._registry.verifiers(anywhere, now))
        if others := sorted({str(variant) for variant in live if not variant.matches(own)}):
            reason += f": the session needs {own}, and others have {' or '.join(others)}"
        return self.on_failed(reason)

    def on_fenced(self, history: History) -> Effects:
        """Catches up with the commit log as it stood at the fence. Raises BadOutput."""
        self.round = history.round
        if not self.admitted and not history.tokens:  # nothing rests on the verifier that was tried
            self._precision = self.request.target.variant.precision
        self._precision = history.precision or self._precision
        self.transcript.take_history(self.id, history)
        return [Wake.READERS]

    def on_adopted(self, policies: Updates) -> Effects:
        self.admitted = True
        for from_round, sampling in policies:
            self.policies.add(from_round, sampling, 0)
        return [Note("adopted", f"at token {self.committed}")]

    # Ending

    def on_stopped(self, reason: str) -> Effects:
        """Ends the session, unless it has ended."""
        self.transcript.fail(reason)
        return [Wake.READERS, Wake.EPOCH]

    def on_cancelled(self) -> Effects:
        self._cancelled |= not self.transcript.ended
        return self.on_stopped("the request was cancelled")

    def on_failed(self, reason: str) -> Effects:
        """As `on_stopped`, for a cause that the operator should hear of."""
        notes: Effects = [] if self.transcript.ended else [Note("failed", reason)]
        return notes + self.on_stopped(reason)

    def on_refused(self, refusal: SdcpError) -> Effects:
        self.refusal = refusal
        return self.on_stopped(str(refusal))

    def on_superseded(self) -> Effects:
        self.superseded = True
        return self.on_stopped("the response has been resumed on another connection")

    def on_closed(self) -> list[Call]:
        """Lets go of the drafter for good."""
        self._drafting.let_go()
        return self._hand_to(None, self._drafting.seq)
