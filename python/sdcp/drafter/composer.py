"""Makes the drafts of many sessions together. Blocking; it belongs to the engine's thread."""

import logging
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from sdcp._native.sampling import BadLogits, SuffixIndex
from sdcp.drafter import picking
from sdcp.drafter.length import Calibration, Plan
from sdcp.drafter.options import DrafterOptions, Source
from sdcp.drafter.seat import Draft, Seat
from sdcp.engine.costs import CostCurve
from sdcp.engine.scheduler import Scheduler, Stream, common_prefix
from sdcp.protocol.codes import Rule
from sdcp.protocol.goodput import Acceptance
from sdcp.protocol.refs import base64url

log = logging.getLogger(__name__)

_PRIOR_ALPHA = 0.65
_UNMEASURED_VERIFY_STEPS = 12  # a verdict is guessed to take as long as this many draft steps
_VERIFIERS_TRACKED = 1024


@dataclass(eq=False)
class _Track:
    """What is kept of a session from round to round, and from one assignment to the next."""

    start_digest: bytes
    tokens: list[int]
    stream: Stream | None
    suffix: SuffixIndex | None
    acceptance: Acceptance
    drafted: list[int] = field(default_factory=list)  # by the model or user code, last round
    confidences: list[float] = field(default_factory=list)
    copied: list[int] = field(default_factory=list)  # what the suffix said, whether sent or not
    match_length: int = 0


@dataclass
class _Work:
    seat: Seat
    track: _Track
    plan: Plan
    draft: Draft = field(default_factory=Draft)
    reach: float = 1.0

    def draft_or_guess(self) -> Draft:
        if self.draft.tokens:
            return self.draft
        return picking.certain(self.seat, self.track.copied[:1] or self.track.tokens[-1:])


class Composer:
    def __init__(
        self, source: Source, options: DrafterOptions, now: Callable[[], float], random: Random
    ) -> None:
        self._scorer = source.scorer
        self._propose = source.propose
        self._with_suffix = source.propose is None and (source.scorer is None or options.suffix)
        self._now = now
        self._random = random
        self.scheduler = Scheduler(source.scorer, options.prefill_tokens) if source.scorer else None
        self._tracks: dict[bytes, _Track] = {}
        self._trips: dict[str, CostCurve] = {}
        self._confidence: dict[int, Calibration] = defaultdict(Calibration.of_confidence)
        self._matches: dict[int, Calibration] = defaultdict(Calibration.of_match_length)
        self._step_s = 0.0

    def can_draft(self, length: int) -> bool:
        return self._with_suffix or self.scheduler is None or length < self.scheduler.longest

    def park(self, session: bytes) -> None:
        track = self._tracks.get(session)
        if track is not None and track.stream is not None:
            track.stream.parked = True

    def forget(self, session: bytes) -> None:
        track = self._tracks.pop(session, None)
        if track is not None and track.stream is not None and self.scheduler is not None:
            self.scheduler.evict(track.stream)

    def compose(self, seats: Sequence[Seat], cache_mbps: int | None) -> dict[Seat, Draft]:
        """A seat is left out while its prefix is still being scored, and must ask again."""
        drafts: dict[Seat, Draft] = {}
        for_model: dict[Stream, _Work] = {}
        verify_s: dict[tuple[str, int], list[float]] = {}
        for seat in seats:
            track = self._catch_up(seat)
            key = (seat.verifier, seat.limit)
            if key not in verify_s:
                verify_s[key] = self._verify_s(*key)
            plan = Plan(track.acceptance.alpha, self._draft_s(seat, cache_mbps), verify_s[key])
            tokens = self._without_model(seat, track, plan)
            if tokens is not None:
                drafts[seat] = picking.certain(seat, tokens)
            elif track.stream is not None:
                for_model[track.stream] = _Work(seat, track, plan)
        self._run_model(for_model, drafts)
        return drafts

    def _catch_up(self, seat: Seat) -> _Track:
        track = self._tracks.get(seat.id)
        length = len(seat.prompt) + len(seat.output)
        if track is None or track.start_digest != seat.start_digest or len(track.tokens) > length:
            self.forget(seat.id)
            tokens = seat.prompt + seat.output
            track = self._tracks[seat.id] = _Track(
                seat.start_digest,
                tokens,
                self.scheduler.open(self._embeddable(tokens)) if self.scheduler else None,
                SuffixIndex(tokens) if self._with_suffix else None,
                Acceptance(_PRIOR_ALPHA, weight=6, decay=0.93),
            )
        fresh = seat.output[len(track.tokens) - len(seat.prompt) :]
        if fresh:
            self._learn(seat, track, fresh)
            track.tokens += fresh
            if track.suffix is not None:
                track.suffix.extend(fresh)
        track.drafted, track.confidences = [], []
        if track.stream is not None:
            track.stream.parked = False
            track.stream.settle(self._embeddable(fresh))
        return track

    def _embeddable(self, tokens: list[int]) -> list[int]:
        """A target with wider logits can commit an id that the draft model has no row for."""
        vocab = self._scorer.vocab if self._scorer else 0
        return [token if token < vocab else 0 for token in tokens]

    def _learn(self, seat: Seat, track: _Track, fresh: list[int]) -> None:
        rule = seat.contract["rule"]
        if track.drafted:
            accepted = common_prefix(track.drafted, fresh)
            track.acceptance.observe_round(accepted, len(track.drafted))
            self._confidence[rule].learn(track.confidences, accepted, len(fresh))
        else:  # drifts back, so that a model that was set aside is tried again
            track.acceptance.observe(0.05 * _PRIOR_ALPHA, 0.05)
        lengths = range(track.match_length, track.match_length + len(track.copied))
        self._matches[rule].learn(lengths, common_prefix(track.copied, fresh), len(fresh))
        if seat.last_trip is not None:
            if seat.verifier not in self._trips and len(self._trips) >= _VERIFIERS_TRACKED:
                self._trips.clear()
            proposed, seconds = seat.last_trip
            self._trips.setdefault(seat.verifier, CostCurve()).observe(proposed + 1, seconds)

    def _verify_s(self, verifier: str, limit: int) -> list[float]:
        trips = self._trips.get(verifier)
        if not trips:
            guess_s = _UNMEASURED_VERIFY_STEPS * (self._step_s or 1e-3)
            return [guess_s * (1 + 0.02 * m) for m in range(limit)]
        return [trips.estimate(m + 1) for m in range(1, limit + 1)]

    def _draft_s(self, seat: Seat, cache_mbps: int | None) -> float:
        if self._scorer is None:
            return 0.0
        seconds = self._step_s or 1e-3
        if seat.contract["rule"] == Rule.SPECULATIVE and not seat.sparse_top and cache_mbps:
            seconds += 32 * (seat.vocab or self._scorer.vocab) / (cache_mbps * 1e6)
        return seconds

    def _without_model(self, seat: Seat, track: _Track, plan: Plan) -> list[int] | None:
        """The tokens to propose, unless the model should draft this round."""
        model_fits = self.scheduler is not None and len(track.tokens) < self.scheduler.longest
        tokens: list[int] = []
        if self._propose is not None:
            tokens = track.drafted = self._ask_user_code(seat, track, plan.length)
        elif track.suffix is not None:
            track.copied, track.match_length = track.suffix.continuation(seat.limit)
            matches = self._matches[seat.contract["rule"]]
            chances = [matches.chance(track.match_length + i) for i in range(len(track.copied))]
            length, beats_model = plan.free_length(chances or [0.0])
            if model_fits and not beats_model:
                return None
            tokens = track.copied[:length]
        elif model_fits:
            return None
        return tokens or track.tokens[-1:]  # a proposal cannot be empty

    def _ask_user_code(self, seat: Seat, track: _Track, limit: int) -> list[int]:
        assert self._propose is not None
        try:
            guess = self._propose(tuple(track.tokens), limit)
            tokens = [operator.index(token) for token in guess[:limit]]
        except Exception:
            log.exception("the drafter's function failed", extra={"session": base64url(seat.id)})
            return []
        usable = [0 <= token < (seat.vocab or 2**32) for token in tokens]
        return tokens[: usable.index(False)] if False in usable else tokens

    def _run_model(self, works: dict[Stream, _Work], drafts: dict[Seat, Draft]) -> None:
        if self._scorer is None or self.scheduler is None:
            return
        while True:
            step = self.scheduler.plan((stream, 1) for stream in works)
            began = self._now()
            try:
                rows = iter(step.run(self._scorer))
            except Exception:
                self.scheduler.failed(step)
                raise
            scored = [s for s, job in zip(step.streams, step.jobs, strict=True) if job.rows]
            # Waiting for KV could deadlock: its holders may be waiting for the verifier's.
            for stream in step.starved:
                drafts[works[stream].seat] = works[stream].draft_or_guess()
            going_on = {}
            for stream, row in zip(scored, rows, strict=True):
                work = works[stream]
                try:
                    confidence = picking.pick(work.seat, work.draft, row, self._random)
                except BadLogits:
                    drafts[work.seat] = work.draft_or_guess()
                    continue
                drafts[work.seat] = work.draft
                if self._extend(stream, work, confidence):
                    going_on[stream] = work
            if scored and step.tokens == len(scored):
                self._time_step(self._now() - began)
            works = going_on
            if not works:
                return

    def _extend(self, stream: Stream, work: _Work, confidence: float) -> bool:
        """Notes the token just picked, and says whether to draft another."""
        assert self.scheduler is not None
        seat, track, token = work.seat, work.track, work.draft.tokens[-1]
        stream.draft.append(token)
        track.drafted.append(token)
        track.confidences.append(confidence)
        work.reach *= self._confidence[seat.contract["rule"]].chance(confidence)
        return (
            token not in seat.contract["stop"]
            and len(stream.tokens) + len(stream.draft) <= self.scheduler.longest
            and work.plan.worth_more(len(stream.draft), work.reach)
        )

    def _time_step(self, seconds: float) -> None:
        """A step that waited for the verifier's turn on shared cores counts only in part."""
        known_s = self._step_s or seconds
        self._step_s = known_s + 0.1 * (min(seconds, 2 * known_s) - known_s)
