"""Makes the drafts of many sessions together. Blocking; it belongs to the engine's thread."""

import logging
import operator
from collections import abc, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from sdcp._native.sampling import SuffixIndex
from sdcp.drafter.length import Calibration, Plan
from sdcp.drafter.options import DrafterOptions, Source
from sdcp.drafter.proposers.ahead import Outlook
from sdcp.drafter.proposers.model import ModelProposer, Work
from sdcp.drafter.session import Draft, DraftSession, Errand
from sdcp.protocol.codes import Rule
from sdcp.protocol.goodput import Acceptance
from sdcp.protocol.refs import base64url
from sdcp.runner.costs import CostCurve
from sdcp.runner.scheduler import Scheduler, Sequence, common_prefix
from sdcp.sampling import draft as picking
from sdcp.sampling import grammar as guiding

log = logging.getLogger(__name__)

_PRIOR_ALPHA = 0.65
_UNMEASURED_VERIFY_STEPS = 12  # a verdict is guessed to take as long as this many draft steps
_UNMEASURED_CALL_S = 0.05  # the most that a call to a draft server counts as such a step
_VERIFIERS_TRACKED = 1024
_TRIP_MEMORY = 40


@dataclass(eq=False)
class _Track:
    """What is kept of a session from round to round, and from one assignment to the next."""

    start_digest: bytes
    tokens: list[int]
    sequence: Sequence | None
    suffix: SuffixIndex | None
    acceptance: Acceptance
    drafted: list[int] = field(default_factory=list)  # by the model or user code, last round
    confidences: list[float | None] = field(default_factory=list)
    copied: list[int] = field(default_factory=list)  # what the suffix said, whether sent or not
    match_length: int = 0


class ProposerSelector:
    def __init__(
        self, source: Source, options: DrafterOptions, now: Callable[[], float], random: Random
    ) -> None:
        self.scheduler: Scheduler | None = None
        self.drafts_made_ahead = 0
        self._stepper: ModelProposer | None = None
        if source.scorer is not None:
            self.scheduler = Scheduler(source.scorer, options.prefill_tokens, options.prefix_tokens)
            self._stepper = ModelProposer(source.scorer, self.scheduler, now, random)
        self._propose = source.propose
        has_model = source.scorer is not None or source.server is not None
        self._with_suffix = source.propose is None and (options.suffix or not has_model)
        # How a draft server has fared, so that a poor one does not cost each session anew.
        self._served = Acceptance(_PRIOR_ALPHA, weight=6, decay=0.98)
        self._ahead = options.ahead
        self._tracks: dict[bytes, _Track] = {}
        self._outlooks: dict[bytes, Outlook] = {}
        self._trips: dict[str, CostCurve] = {}
        self._matches: dict[int, Calibration] = defaultdict(Calibration.of_match_length)

    def can_draft(self, length: int) -> bool:
        return self._with_suffix or self.scheduler is None or length < self.scheduler.longest

    def park(self, session: bytes) -> None:
        self._outlooks.pop(session, None)
        track = self._tracks.get(session)
        if track is not None and track.sequence is not None:
            track.sequence.parked = True

    def forget(self, session: bytes) -> None:
        self._outlooks.pop(session, None)
        track = self._tracks.pop(session, None)
        if track is not None and track.sequence is not None and self.scheduler is not None:
            self.scheduler.evict(track.sequence)

    def compose(
        self, seats: abc.Sequence[DraftSession], cache_mbps: int | None
    ) -> dict[DraftSession, Draft]:
        """A seat is left out while its prefix is still being scored, and must ask again."""
        drafts: dict[DraftSession, Draft] = {}
        works: list[Work] = []
        verify_s: dict[tuple[str, int], list[float]] = {}
        for seat in seats:
            track, fresh = self._catch_up(seat)
            outlook = self._outlooks.pop(seat.id, None)
            key = (seat.verifier, seat.limit)
            if key not in verify_s:
                verify_s[key] = self._verify_s(*key, seat.errand)
            draft_s = seat.errand.call_s if seat.errand else self._draft_s(seat, cache_mbps)
            plan = Plan(track.acceptance.alpha, draft_s, verify_s[key])
            tokens = self._without_model(seat, track, plan)
            if tokens is not None:
                drafts[seat] = picking.certain(seat, tokens)
            elif outlook is not None and (ready := outlook.draft_for(seat, fresh)) is not None:
                self.drafts_made_ahead += 1
                drafts[seat] = self._deliver(_resumed(ready, seat, plan))
            elif track.sequence is not None:
                # Penalties and grammars follow the output as it grows, and cannot follow a guess.
                looks_ahead = self._ahead and not seat.adjusts_logits
                works.append(Work(seat, track.sequence, plan, rows=[] if looks_ahead else None))
        if self._stepper is not None:
            self._stepper.run(works)
        for work in works:
            if work.draft.tokens:
                drafts[work.seat] = self._deliver(work)
            elif work.stuck:
                track = self._tracks[work.seat.id]
                drafts[work.seat] = picking.certain(
                    work.seat, track.copied[:1] or track.tokens[-1:]
                )
        return drafts

    def look_ahead(self, interrupted: Callable[[], bool]) -> None:
        """Works on the likely next rounds until it is interrupted or there are no more."""
        while self._stepper is not None and not interrupted():
            outlooks = [outlook for outlook in self._outlooks.values() if not outlook.exhausted]
            if not outlooks:
                return
            Outlook.advance(outlooks, self._stepper, interrupted)

    def _deliver(self, work: Work) -> Draft:
        track = self._tracks[work.seat.id]
        track.drafted, track.confidences = work.draft.tokens, work.confidences
        if work.rows is not None:
            self._outlooks[work.seat.id] = Outlook(work)
        return work.draft

    def _catch_up(self, seat: DraftSession) -> tuple[_Track, list[int]]:
        track = self._tracks.get(seat.id)
        length = len(seat.prompt) + len(seat.output)
        if track is None or track.start_digest != seat.start_digest or len(track.tokens) > length:
            self.forget(seat.id)
            tokens, scope = seat.prompt + seat.output, seat.contract.get("scope")
            track = self._tracks[seat.id] = _Track(
                seat.start_digest,
                tokens,
                self.scheduler.open(self._embeddable(tokens), scope) if self.scheduler else None,
                SuffixIndex(tokens) if self._with_suffix else None,
                Acceptance(self._served.alpha, weight=6, decay=0.93),
            )
        fresh = seat.output[len(track.tokens) - len(seat.prompt) :]
        if fresh and seat.served:
            track.drafted = seat.served
            self._served.observe_round(common_prefix(seat.served, fresh), len(seat.served))
        elif fresh:
            self._served.observe(0.02 * _PRIOR_ALPHA, 0.02)
        seat.served = []
        if fresh:
            self._learn(seat, track, fresh)
            track.tokens += fresh
            if track.suffix is not None:
                track.suffix.extend(fresh)
        track.drafted, track.confidences = [], []
        if track.sequence is not None:
            track.sequence.parked = False
            track.sequence.commit(self._embeddable(fresh))
            if seat.loaded_blocks:
                track.sequence.loaded_blocks, seat.loaded_blocks = seat.loaded_blocks, {}
        return track, fresh

    def _embeddable(self, tokens: list[int]) -> list[int]:
        """A target with wider logits can commit an id that the draft model has no row for."""
        vocab = self._stepper.scorer.vocab if self._stepper else 0
        return [token if token < vocab else 0 for token in tokens]

    def _learn(self, seat: DraftSession, track: _Track, fresh: list[int]) -> None:
        rule = seat.contract["rule"]
        if track.drafted:
            accepted = common_prefix(track.drafted, fresh)
            forced = [confidence is None for confidence in track.confidences]
            chosen = len(track.drafted) - sum(forced)  # only these say how good the model is
            if chosen:
                track.acceptance.observe_round(accepted - sum(forced[:accepted]), chosen)
            if self._stepper is not None:
                self._stepper.confidence[rule].learn(track.confidences, accepted, len(fresh))
        else:  # drifts back, so that a model that was set aside is tried again
            track.acceptance.observe(0.05 * _PRIOR_ALPHA, 0.05)
        lengths = range(track.match_length, track.match_length + len(track.copied))
        self._matches[rule].learn(lengths, common_prefix(track.copied, fresh), len(fresh))
        if seat.last_trip is not None:
            if seat.verifier not in self._trips and len(self._trips) >= _VERIFIERS_TRACKED:
                self._trips.clear()
            proposed, seconds = seat.last_trip
            self._trips.setdefault(seat.verifier, CostCurve(_TRIP_MEMORY)).observe(
                proposed + 1, seconds
            )

    def _verify_s(self, verifier: str, limit: int, errand: Errand | None) -> list[float]:
        trips = self._trips.get(verifier)
        if not trips:
            step_s = self._stepper.step_s if self._stepper else 1e-3
            if errand is not None:
                step_s = min(errand.call_s[0], _UNMEASURED_CALL_S)
            guess_s = _UNMEASURED_VERIFY_STEPS * step_s
            return [guess_s * (1 + 0.02 * m) for m in range(limit)]
        return [trips.estimate(m + 1) for m in range(1, limit + 1)]

    def _draft_s(self, seat: DraftSession, cache_mbps: int | None) -> float:
        if self._stepper is None:
            return 0.0
        seconds = self._stepper.step_s
        if seat.contract["rule"] == Rule.SPECULATIVE and not seat.sparse_top and cache_mbps:
            seconds += 32 * (seat.vocab or self._stepper.scorer.vocab) / (cache_mbps * 1e6)
        return seconds

    def _without_model(self, seat: DraftSession, track: _Track, plan: Plan) -> list[int] | None:
        """The tokens to propose, unless the model should draft this round."""
        model_fits = self.scheduler is not None and len(track.tokens) < self.scheduler.longest
        tokens: list[int] = []
        beats_model = False
        if self._propose is not None:
            tokens = track.drafted = self._ask_user_code(seat, track, plan.length)
            tokens, _ = guiding.conform(seat, tokens, [1.0] * len(tokens))
        elif track.suffix is not None:
            track.copied, track.match_length = track.suffix.continuation(seat.limit)
            matches = self._matches[seat.contract["rule"]]
            chances = [matches.chance(track.match_length + i) for i in range(len(track.copied))]
            tokens, chances = guiding.conform(seat, track.copied, chances)
            length, beats_model = plan.free_length(chances or [0.0])
            if model_fits and not beats_model:
                return None
            tokens = tokens[:length]
        elif model_fits:
            return None
        if (errand := seat.errand) is not None:
            wanted = not beats_model if plan.pays else errand.insist
            errand.length = plan.length if wanted else 0
        return tokens or track.tokens[-1:]  # a proposal cannot be empty

    def _ask_user_code(self, seat: DraftSession, track: _Track, limit: int) -> list[int]:
        assert self._propose is not None
        try:
            guess = self._propose(tuple(track.tokens), limit)
            tokens = [operator.index(token) for token in guess[:limit]]
        except Exception:
            log.exception("the drafter's function failed", extra={"session": base64url(seat.id)})
            return []
        usable = [0 <= token < (seat.vocab or 2**32) for token in tokens]
        return tokens[: usable.index(False)] if False in usable else tokens


def _resumed(ready: Work, seat: DraftSession, plan: Plan) -> Work:
    """A draft that was made ahead, as this round's, within this round's limit."""
    length = min(len(ready.draft.tokens), seat.limit)
    ready.sequence.set_draft(ready.draft.tokens[:length])
    return Work(
        seat,
        ready.sequence,
        plan,
        ready.draft.cut(length),
        ready.confidences[:length],
        ready.reaches[: length + 1],
        (ready.rows or [])[:length],
    )
