"""Steps 6 and 7 of section 6.3: gathers many sessions' rounds into passes, and has them judged."""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn

from sdcp._native.sampling import BadLogits
from sdcp.engine.base import Drafts, EngineLost, Logits
from sdcp.grammar.constraint import GrammarFailed
from sdcp.protocol.codes import M_LIMIT
from sdcp.protocol.messages import Sampling
from sdcp.runner.base import Loss, Runner
from sdcp.runner.model_runner import ModelRunner
from sdcp.runner.scheduler import Sequence
from sdcp.runner.self_check import SelfCheck
from sdcp.runner.stepped import SteppedRunner
from sdcp.runner.thread import EngineThread
from sdcp.sampling.chain import NoTokenLeft
from sdcp.sampling.judge import Judge, Outcome
from sdcp.sampling.prompt_scores import PromptScoring
from sdcp.verifier.effects import Decision, Effects, Round
from sdcp.verifier.head import HeadPacing
from sdcp.verifier.multi_step import MultiStep
from sdcp.verifier.pacing import Pacing
from sdcp.verifier.session import Session

log = logging.getLogger(__name__)

_SHORTEST_WINDOW_S = 0.001
_MOST_STEPS = 16
# Passes have one step for so long after a multi-step pass left a want unmet, or failed.
_AFTER_UNMET_S, _AFTER_FAILURE_S = 0.25, 60.0
LAST_WORDS_S = 0.5  # to log a culprit's failure and tell its router, before the verifier ends


class _Ahead(NamedTuple):
    """Logits that were computed before the self-decoded round that needs them."""

    length: int  # of the sequence that they follow
    logits: Logits


_Result = Outcome | BadLogits | str | _Ahead  # text says why the round could not be judged


@dataclass(slots=True)
class _Slot:
    session: Session
    judge: Judge
    round: Round | None = None  # from its submission until it has been judged


class Batcher:
    """Owns the sessions' sequences, and decides when the runner makes a pass."""

    def __init__(
        self,
        runner: Runner,
        thread: EngineThread,
        now: Callable[[], float],
        perform: Callable[[Session, Effects], None],
        multi_step_s: float,
    ) -> None:
        self.pacing = Pacing()
        self.head = HeadPacing(self.pacing.costs)
        self.check = SelfCheck(runner, now)
        self._runner = runner
        self._scores_ahead = not isinstance(runner, SteppedRunner)
        self._thread = thread
        self._now = now
        self._perform = perform
        self._sequences: dict[Session, Sequence] = {}
        self._slots: dict[Sequence, _Slot] = {}
        self._wants: dict[Sequence, int] = {}  # the rows of logits that each is waiting for
        self._ahead: dict[Sequence, _Ahead] = {}
        self._expected: dict[Sequence, int] = {}  # the wants that the last pass met
        self._scoring: dict[Sequence, PromptScoring] = {}  # of the prompts that are being scored
        self._picking: ModelRunner | None = None  # the runner, if it makes multi-step passes
        if multi_step_s and isinstance(runner, ModelRunner) and isinstance(runner.scorer, Drafts):
            self._picking = runner
        self._multi_step = MultiStep()
        self._multi_step_s = multi_step_s
        self._multi_step_from = -math.inf

    @property
    def waiting(self) -> int:
        return len(self._wants)

    async def start(self) -> None:
        for rows, seconds in await self._runner.warm_up():
            self.pacing.costs.observe(rows, seconds)
            self._thread.load.expect(seconds)
        await self._check_engine()

    def open(self, session: Session, sequence: Sequence, judge: Judge) -> None:
        """Takes a new session, and prefills its prompt while its first proposal is on its way."""
        self._sequences[session], self._slots[sequence] = sequence, _Slot(session, judge)
        sequence.coupling = judge.coupling(session.contract.get("sampling", {}))
        if sequence.scoring is not None:
            self._scoring[sequence] = sequence.scoring
        if not sequence.prefilled:
            self._want(sequence, 0)

    def submit(self, session: Session, round_: Round) -> None:
        sequence = self._sequences[session]
        if round_.drafter is None and self._multi_step.has_more(sequence):
            self._slots[sequence].round = round_
            self._take_pick(sequence)
            return
        self._multi_step.drop(sequence)
        if sequence.head_draft and round_.drafter is None and session.uses_head:
            insists, load = "drafters" in session.contract, self._thread.load.percent
            if length := self.head.length(len(self._slots), load, insists, self._now()):
                round_ = session.on_head_draft(sequence.head_draft[:length])
        room = session.contract["max_new"] - len(session.output)
        sequence.set_draft(round_.tokens[: room - 1])
        self._slots[sequence].round = round_
        self._want(sequence, len(sequence.draft) + 1)

    def score_ahead(self, session: Session, tokens: list[int]) -> None:
        sequence = self._sequences[session]
        if self._scores_ahead and not self._multi_step.has_more(sequence):
            self._multi_step.drop(sequence)
            sequence.set_draft(tokens)
            self._want(sequence, 1)

    def withdraw(self, session: Session) -> None:
        sequence = self._sequences[session]
        self._expected.pop(sequence, None)
        self._multi_step.drop(sequence)
        self._slots[sequence].round = None
        if sequence in self._wants:
            sequence.set_draft([])
            self._wants[sequence] = 0
        self._thread.wake()

    def commit(self, session: Session, decision: Decision) -> None:
        sequence, emitted = self._sequences[session], decision.outcome.emitted
        if sequence in self._multi_step:
            sequence.commit_drafted(len(emitted))
        else:
            sequence.commit(emitted)
        if proposed := len(decision.round.tokens):
            pacing = self.head if decision.round.drafter is None else self.pacing
            pacing.observe_round(decision.outcome.accepted, proposed)
            if decision.round.drafting_s is not None:
                self.pacing.observe_drafting(decision.round.drafting_s, proposed)

    def close(self, session: Session) -> None:
        sequence = self._sequences.pop(session)
        for held in (self._slots, self._wants, self._ahead, self._expected, self._scoring):
            held.pop(sequence, None)
        self._multi_step.drop(sequence)
        self._runner.close(sequence)
        self._thread.wake()

    def _want(self, sequence: Sequence, rows: int) -> None:
        self._wants[sequence] = rows
        self._expected.pop(sequence, None)
        self._thread.wake()

    async def turn(self) -> None:
        """Runs one pass, once the rounds that are worth waiting for have come."""
        if self.check.is_due:
            await self._check_engine()
        await self._gather()
        while self._ahead and await self._judge_scored_ahead():
            pass
        if self._picking is not None and (wants := self._begin_multi_step(self._picking)):
            await self._run_multi_step(self._picking, wants)
            return
        served: dict[Sequence, int] = {}

        def enter(sequence: Sequence) -> Callable[[Logits], _Result]:
            served[sequence] = self._wants[sequence]
            return self._start(sequence)

        done = await self._runner.step(self._wants, enter)
        for sequence in [s for s, rows in self._wants.items() if not rows and s.prefilled]:
            del self._wants[sequence]
        if done is None:
            self._want_again(served)
            return
        if done.loss is not None:
            await self._end(done.loss)
        self._thread.wake()
        if done.tokens:
            self.pacing.costs.observe(done.tokens, done.seconds)
            self._expected = {
                s: rows for s, rows in served.items() if s in self._slots and s not in self._wants
            }
        self._want_again({s: rows for s, rows in served.items() if s not in done.results})
        if done.culprit is not None:
            await self._check_engine()
            self._blame(*done.culprit)
        await self._deliver(done.results, done.long_prefill)
        if self._scoring:
            await self._deliver_prompt_scores()

    def _begin_multi_step(self, runner: ModelRunner) -> dict[Sequence, int]:
        """The steps for each sequence. There are none if such a pass would hold a session up."""
        most_rows = runner.most_rows
        if self._now() < self._multi_step_from or not 0 < len(self._slots) <= most_rows:
            return {}
        tokens_left = {}
        for sequence, slot in self._slots.items():
            session = slot.session
            tokens_left[sequence] = left = session.self_tokens_left
            is_decoding = left and session.output and sequence.prefilled and not sequence.scoring
            if not (is_decoding and slot.judge.takes_picks(sequence.coupling)):
                return {}
        if not self.pacing.costs or not all(self._wants.values()):
            return {}
        for sequence in self._wants:
            self._ahead.pop(sequence, None)
            self._multi_step.add(sequence, self._slots[sequence].session.contract["stop"])
        self._wants.clear()
        steps = round(self._multi_step_s / self.pacing.costs.estimate(len(tokens_left)))
        steps = min(max(steps, 1), _MOST_STEPS, most_rows // len(tokens_left))
        return self._multi_step.begin(steps, tokens_left)

    async def _run_multi_step(self, runner: ModelRunner, wants: dict[Sequence, int]) -> None:
        """If it falls short, a pass of one step follows, which can say whose fault that is."""
        doubts, self._expected = runner.doubts, {}
        done = await runner.step_picking(wants)
        if done is not None and done.loss is not None:
            await self._end(done.loss)
        if not self._multi_step.end({} if done is None else done.results):
            pause_s = _AFTER_UNMET_S if runner.doubts == doubts else _AFTER_FAILURE_S
            self._multi_step_from = self._now() + pause_s
        elif done is not None and done.tokens == sum(wants.values()):
            self.pacing.costs.observe(*done.step_cost)
        self._thread.wake()
        for sequence in wants:
            if sequence in self._multi_step and self._slots[sequence].round is not None:
                self._take_pick(sequence)

    def _take_pick(self, sequence: Sequence) -> None:
        """Gives a self-decoded round its token, unless a pass is still picking it."""
        slot = self._slots[sequence]
        session, token = slot.session, self._multi_step.take(sequence)
        if token is None and self._multi_step.has_more(sequence):
            return
        if token is not None:
            coupling = slot.judge.coupling(session.on_started(0))
            if coupling == sequence.coupling:
                slot.round = None
                self._thread.wake()
                load = self._thread.load.percent
                self._perform(session, session.on_scored(slot.judge.take(token), load, M_LIMIT))
                return
            sequence.coupling = coupling  # a policy has changed it
        self._multi_step.drop(sequence)
        self._want(sequence, 1)

    def _want_again(self, unmet: dict[Sequence, int]) -> None:
        """Queues the rounds of a pass that failed, or that the engine left them out of."""
        for sequence, rows in unmet.items():
            if sequence in self._slots:
                self._wants.setdefault(sequence, rows if self._slots[sequence].round else 0)

    async def _check_engine(self) -> None:
        """Gives up every session if the engine fails by itself, so that none is blamed for that."""
        await self.check.run()
        self._thread.wake()
        if self.check.failure is not None:
            for session in list(self._sequences):
                self._perform(session, session.on_unable(self.check.failure, self._now()))

    async def _end(self, loss: Loss) -> NoReturn:
        """Fails the session that has ended the engine, so that it ends no other, and raises."""
        if loss.suspect is not None and (slot := self._slots.get(loss.suspect)) is not None:
            effects = slot.session.on_engine_lost(str(loss.error), loss.is_proven, self._now())
            self._perform(slot.session, effects)
            if slot.session.reason is not None:
                await asyncio.sleep(LAST_WORDS_S)
        raise EngineLost(f"the verifier has lost its engine: {loss.error}")

    async def _gather(self) -> None:
        """Waits a little for the last pass's sessions, so that they share the next one too."""
        if not self._expected or not self._wants:
            return
        ready = sum(rows for sequence, rows in self._wants.items() if sequence.prefilled) or 1
        deadline = self._now() + self.pacing.window_s(ready, sum(self._expected.values()))
        while self._expected and (left_s := deadline - self._now()) >= _SHORTEST_WINDOW_S:
            await self._thread.woken.wait(left_s)

    def _start(self, sequence: Sequence) -> Callable[[Logits], _Result]:
        """Takes a want off the queue. Returns what to do with its logits on the engine's thread."""
        del self._wants[sequence]
        self._ahead.pop(sequence, None)
        slot = self._slots[sequence]
        if slot.round is None:
            return partial(_Ahead, len(sequence.tokens) + len(sequence.draft))
        reused = sequence.reused and min(sequence.reused, len(sequence.tokens) - 1)
        profile = slot.session.on_started(reused)
        sequence.coupling = slot.judge.coupling(profile)  # a policy may have changed it
        return partial(_judge, slot.judge, slot.round, profile)

    async def _judge_scored_ahead(self) -> bool:
        ready = [
            (sequence, logits)
            for sequence, (length, logits) in self._ahead.items()
            if (round_ := self._slots[sequence].round) is not None
            and (not round_.tokens and length == len(sequence.tokens))
        ]
        calls = {sequence: partial(self._start(sequence), logits) for sequence, logits in ready}
        if calls:
            judged = await self._thread.call(lambda: {s: call() for s, call in calls.items()})
            await self._deliver(judged)
        return bool(calls)

    async def _deliver(self, results: dict[Sequence, _Result], long_prefill: int = 0) -> None:
        if any(type(result) is BadLogits for result in results.values()):
            await self._check_engine()
        load, load_cap = self._thread.load.percent, None
        for sequence, result in results.items():
            if (slot := self._slots.get(sequence)) is None:
                continue
            if isinstance(result, _Ahead):
                self._ahead[sequence] = result
                continue
            session, slot.round = slot.session, None
            if isinstance(result, str | BadLogits):
                self._perform(session, session.on_unscored(result, self._now()))
                continue
            if load_cap is None:
                batch_size = len(results.keys() | self._wants.keys() | self._ahead.keys())
                load_cap = self.pacing.load_cap(batch_size, load)
                if long_prefill and self.pacing.costs:
                    load_cap = min(load_cap, self.pacing.prefill_cap(len(results), long_prefill))
            self._perform(session, session.on_scored(result, load, load_cap))

    async def _deliver_prompt_scores(self) -> None:
        if any(scoring.error for scoring in self._scoring.values()):
            await self._check_engine()
        for sequence, scoring in list(self._scoring.items()):
            if scoring.error is not None:
                self._blame(sequence, scoring.error)
            elif not scoring.wanted:
                del self._scoring[sequence]
                sequence.scoring = None
                session = self._slots[sequence].session
                effects = session.on_prompt_scored(scoring.logprobs, scoring.ranks, self._now())
                self._perform(session, effects)

    def _blame(self, sequence: Sequence, error: Exception) -> None:
        """Ends the round of a session whose own pass failed. A mere prefill waits for its round."""
        self._wants.pop(sequence, None)
        is_scoring = self._scoring.pop(sequence, None) is not None
        if (slot := self._slots.get(sequence)) is not None and (slot.round or is_scoring):
            self._perform(slot.session, slot.session.on_unscored(error, self._now()))


def _judge(
    judge: Judge, round_: Round, profile: Sampling, logits: Logits
) -> Outcome | BadLogits | str:
    try:
        return judge.judge(logits, round_.number, round_.tokens, round_.rows, profile)
    except BadLogits as error:
        return error
    except (GrammarFailed, NoTokenLeft) as error:
        return str(error)
    except Exception as error:
        log.exception("a round could not be judged")
        return f"scoring failed: {error!r}"
