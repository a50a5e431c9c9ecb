"""Which drafter a session has, and when that must change (sections 6.1, 6.5.2 and 6.9). No I/O."""

import math
from dataclasses import dataclass, field

from sdcp.protocol.codes import Feature, Rule
from sdcp.protocol.messages import Contract, Event
from sdcp.router.contract import EPOCH_ENTRIES
from sdcp.router.registry import Instance, Registry
from sdcp.router.request import Speculation

_BUSY_DRAFTER_S = 2.0
_MOST_DOUBLINGS = 6
_RESENT_PER_TOKEN = 8
_POOR_ACCEPT_MILLI = 100
_RETRY_POOR_S = 30.0


@dataclass
class DrafterAssignment:
    """The choice of a session's drafter during one epoch. Only its `Session` calls it.

    A change runs from `begin` to `finish`, one at a time. `committed` is the output's length.
    """

    _wishes: Speculation
    _contract: Contract
    _verifier: Instance
    _rung: int  # the verifier's place on the ladder when the epoch began
    _registry: Registry
    _stall_s: float
    _insists: bool  # on drafting, even where it seems not to pay
    _predicted: bool = False  # the request comes with a prediction

    drafter: Instance | None = None
    seq: int = 0  # of the latest change
    _leaving: Instance | None = None  # the drafter that a switch is to move away from
    _barred_until: dict[Instance, float] = field(default_factory=dict)
    _assigned_at: int | None = None  # the committed length at the present assignment
    _fruitless: int = 0  # assignments in a row that ended with no token
    _resent_tokens: int = 0  # the output as it stood at each assignment, in all
    _alone_until: int = 0  # the length of output before which no drafter is assigned
    _due: bool = True
    _changed_at: float = -math.inf
    _seen: tuple[int, int] | None = None  # the latest event, where they have no numbers
    _policy_check_at: int | None = None

    def choose(self, committed: int, now: float) -> Instance | None:
        """The drafter that the session should get now. None leaves the verifier to self-decode."""
        if self._wishes.drafters == () or not self._contract["max_new"]:
            return None
        if committed < self._alone_until or self._ladder_may_run_out(committed):
            return None
        if not (self._predicted or self._pays()):
            return None
        alive = self._registry.drafters(self._contract["tokenizer"], now)
        fit = [d for d in alive if _may_draft(d, self._contract) and not self._is_resting(d, now)]
        if followers := [d for d in fit if self._follows_prediction(d)]:
            fit = followers
        elif not self._pays():
            return None
        elif "x_head" in self._verifier.status and not self._wishes.drafters:
            fit = [d for d in fit if not d.has(Feature.NO_MODEL)]  # the head guesses far better
        return min(fit, key=self._rank, default=None)

    def _follows_prediction(self, drafter: Instance) -> bool:
        """Whether it would draft from the request's prediction, whatever its record with others."""
        return self._predicted and drafter.has(Feature.PREDICTION)

    def _ladder_may_run_out(self, committed: int) -> bool:
        """Whether earlier epochs have left too little of a shortened default ladder."""
        contract = self._contract
        left = len(contract["fallback"]) - self._rung
        return (
            self._wishes.ladder is None
            and self._verifier.dialect.decodes_on_request
            and left < EPOCH_ENTRIES
            and left * contract["low_rounds"] <= contract["max_new"] - committed
        )

    def _is_resting(self, drafter: Instance, now: float) -> bool:
        """Whether it is barred, or is a model with nearly all tokens rejected and tried lately."""
        if now < self._barred_until.get(drafter, now):
            return True
        poor = drafter.status.get("accept_milli", 1000) < _POOR_ACCEPT_MILLI
        exempt = self._insists or drafter.has(Feature.NO_MODEL) or self._follows_prediction(drafter)
        return poor and not exempt and now < drafter.assigned_at + _RETRY_POOR_S

    def _rank(self, drafter: Instance) -> tuple[bool, bool, float]:
        """The best comes first. After a switch: another model, else instance, else the same one."""
        same_model = self._leaving is not None and drafter.model == self._leaving.model
        acceptance = drafter.status.get("accept_milli", 500) / 1000
        return same_model, drafter is self._leaving, (1 + drafter.load_score) / (0.1 + acceptance)

    def _pays(self) -> bool:
        sessions = self._verifier.sessions + self._verifier.elsewhere
        return self._insists or sessions <= self._verifier.status.get("x_draft_limit", sessions)

    def expect(self, committed: int, now: float) -> bool:
        """Whether the session will get a drafter. If not, it is opened as self-decoding."""
        expected = self.choose(committed, now) is not None
        self.seq = int(expected)
        return expected

    def is_due(self, committed: int, progress_at: float, now: float) -> bool:
        if self._due:
            return True
        if self.drafter is None:
            return self.choose(committed, now) is not None
        return (
            self.drafter.lost
            or self.drafter.leaving
            or not (self._pays() or self._follows_prediction(self.drafter))
            or self._is_stalled(progress_at, now)
            or (self._policy_check_at is not None and committed >= self._policy_check_at)
        )

    def _is_stalled(self, progress_at: float, now: float) -> bool:
        return now - max(self._changed_at, progress_at) > self._stall_s

    def on_request(self, event: Event, now: float) -> bool:
        """Takes the verifier's request for a drafter. False for a repeat or an overtaken one."""
        mark = (event["kind"], event["committed"])
        if event["x_seq"] < self.seq if "x_seq" in event else mark == self._seen:
            return False
        self._seen = mark
        self.back_off()
        self._leave(event["committed"], now)
        return True

    def back_off(self) -> None:
        """Delays the next assignment. Each carries all the text, which could cost quadratically."""
        if self._verifier.dialect.decodes_on_request:
            self._alone_until = self._resent_tokens // _RESENT_PER_TOKEN

    def _leave(self, committed: int, now: float) -> None:
        """Ends the assignment, and bars a drafter that again got no round through."""
        self._leaving, self._due = self.drafter, True
        assigned_at, self._assigned_at = self._assigned_at, None
        if self.drafter is None or assigned_at is None:
            return
        self._fruitless = self._fruitless + 1 if committed <= assigned_at else 0
        if self._fruitless > 1:
            rest_s = self._stall_s * 2 ** min(self._fruitless - 1, _MOST_DOUBLINGS)
            self._barred_until[self.drafter] = now + rest_s

    def on_policy(self, committed: int) -> None:
        """Plans a new assignment for a drafter that no verdict will tell of a new profile."""
        if self.drafter is not None and not (
            self.drafter.dialect.carries_policies and self._verifier.dialect.carries_policies
        ):
            self._policy_check_at = committed + 1

    def begin(self, committed: int, progress_at: float, now: float) -> None:
        """Starts a change by choosing `drafter`, which may be the same one or none."""
        if self._is_stalled(progress_at, now) and not self._verifier.dialect.watches_drafter:
            self._leave(committed, now)
        self._due = False
        self.seq += 1
        self._policy_check_at = self._assigned_at = None
        drafter = self.choose(committed, now)
        self.let_go()
        self.drafter = drafter
        if drafter is not None:
            drafter.add_session(now)
            self._resent_tokens += committed

    def on_assigned(self, committed: int) -> None:
        self._assigned_at = committed

    def bar(self, for_good: bool, now: float) -> None:
        """Sets the chosen drafter aside, and makes another change due."""
        assert self.drafter is not None
        self._barred_until[self.drafter] = math.inf if for_good else now + _BUSY_DRAFTER_S
        self._due = True

    def finish(self, made: bool, now: float) -> None:
        """Ends a change. One that could not be made stays due."""
        self._due = self._due or not made
        self._changed_at = now

    def let_go(self) -> None:
        if self.drafter is not None:
            self.drafter.remove_session()
        self.drafter = None


def _may_draft(drafter: Instance, contract: Contract) -> bool:
    return (
        not drafter.avoided
        and contract["rule"] in drafter.rules
        and (contract["rule"] != Rule.SPECULATIVE or drafter.peer.trusted)
        and ("drafters" not in contract or drafter.model in contract["drafters"])
    )
