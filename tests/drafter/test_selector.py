"""The choice among proposers, with no event loop. The draft model is a toy."""

import itertools
from random import Random

import pytest

from sdcp.drafter import selector as selector_module
from sdcp.drafter.length import Plan
from sdcp.drafter.options import DrafterOptions, Source
from sdcp.drafter.proposers.base import Context, DraftingFailed, Proposer, Setup
from sdcp.drafter.proposers.model import ModelProposer
from sdcp.drafter.selector import ProposerSelector
from sdcp.drafter.session import MakeDraft
from sdcp.runner.model_runner import ModelRunner
from sdcp.runner.thread import EngineThread
from sdcp.sampling.chain import ProcessorChain
from sdcp.sampling.draft import DraftSampler
from tests.support import toy

A, B = b"a" * 16, b"b" * 16


class Rig:
    """A selector whose model steps take 1 ms."""

    def __init__(self, scorer=None, propose=None, mbps=None, **options):
        ticks = itertools.count()
        self.wakes = 0
        source = Source("draft", bytes(32), toy.TOKENIZER, scorer, propose)

        def now():
            return next(ticks) / 1000

        def wake():
            self.wakes += 1

        options = DrafterOptions(**options)
        runner = scorer and ModelRunner(scorer, EngineThread(None, now), 64, 0)
        setup = Setup(source, options, runner, now, Random(0), lambda: mbps, wake)
        self.selector = ProposerSelector(setup)

    def open(self, prompt, session=A, rule=1):
        contract = {"rule": rule, "max_new": 9999, "stop": []}
        sampler = DraftSampler(contract, prompt, ProcessorChain({}, prompt), 32, 0)
        self.selector.open(Context(session, b"start", "verifier", prompt, sampler), {})
        return self

    def ask(self, committed=(), session=A):
        trip = (len(committed), 0.02) if committed else None
        self.selector.request(session, MakeDraft(tuple(committed), 16, {}, trip))

    def draft(self, committed=()):
        self.ask(committed)
        return self.selector.propose()[A].tokens


def lengths_when_all_is_accepted(mbps):
    rig, tokens, lengths = Rig(toy.ToyScorer(), mbps=mbps, suffix=False).open([1], rule=2), [], []
    for _ in range(60):
        lengths.append(len(tokens := rig.draft(tokens)))
    return lengths


def test_6_2_m_rises_with_acceptance_and_falls_with_a_slow_cache():
    fast = lengths_when_all_is_accepted(10_000)
    assert fast[0] < fast[-1] == 16
    assert max(lengths_when_all_is_accepted(0.02)) == 1


def test_repeated_text_is_copied_without_running_the_model():
    scorer = toy.ToyScorer()
    assert Rig(scorer).open([*range(30), *range(20)]).draft()[:5] == [20, 21, 22, 23, 24]
    assert not scorer.passes
    tokens = Rig(scorer).open([*range(30)]).draft()
    assert tokens == scorer.greedy(range(30), len(tokens))


class Counting(toy.ToyScorer):
    """Mostly counts upwards, so earlier text predicts it. The toy's noise still shows wrong KV."""

    def logits(self, tokens):
        row = super().logits(tokens)
        row[(tokens[-1] + 1) % self.vocab] += 7
        return row


@pytest.mark.parametrize("rule", [1, 2])
def test_guesses_from_earlier_text_save_steps_and_change_no_token(rule, monkeypatch):
    monkeypatch.setattr(selector_module, "PROPOSERS", [ModelProposer])
    monkeypatch.setattr(Plan, "worth_more", lambda self, drafted, *_: drafted < 6)
    scorers, drafts = {}, {}
    for suffix in (False, True):
        scorers[suffix], drafts[suffix] = Counting(), [[]]
        rig = Rig(scorers[suffix], suffix=suffix).open([*range(32), 0], rule=rule)
        for kept in [0, 6, 2, 0, 5, 1, 6, 3]:
            drafts[suffix].append(rig.draft([*drafts[suffix][-1][:kept], kept]))
    assert drafts[True] == drafts[False]
    assert len(scorers[True].passes) < 0.6 * len(scorers[False].passes)


def test_a_long_prompt_takes_several_turns_and_asks_for_each():
    rig = Rig(toy.ToyScorer(), suffix=False).open([1] * 150)
    rig.ask()
    assert [list(rig.selector.propose()) for _ in range(3)] == [[], [], [A]]
    assert rig.wakes == 2


def test_a_model_without_room_for_kv_leaves_the_round_to_a_guess():
    rig = Rig(toy.ToyScorer(blocks=4), suffix=False).open([1] * 12).open([2, 3] * 6, B)
    rig.ask()
    rig.ask(session=B)
    assert list(rig.selector.propose()) == [A] and rig.wakes
    assert rig.selector.propose()[B].tokens == [3]


def test_an_assignment_that_goes_back_in_the_output_drafts_from_there():
    scorer = toy.ToyScorer()
    rig = Rig(scorer, suffix=False).open([1])
    rig.draft([5, 6, 7])
    tokens = rig.open([1]).draft([5])
    assert tokens == scorer.greedy([1, 5], len(tokens)) and len(scorer.sequences) == 1


def test_a_failed_pass_costs_only_the_session_that_causes_it():
    class Poisoned(toy.ToyScorer):
        def score(self, jobs):
            if any(9 in job.tokens[:1] and not job.start for job in jobs):
                raise RuntimeError("out of memory")
            return super().score(jobs)

    rig = Rig(scorer := Poisoned(), suffix=False).open([1, 2]).open([9, 9], B)
    rig.ask()
    rig.ask(session=B)
    assert rig.selector.propose() == {}
    results = rig.selector.propose() | rig.selector.propose()
    assert results[A].tokens == scorer.greedy([1, 2], len(results[A].tokens))
    assert isinstance(results[B], DraftingFailed) and "out of memory" in str(results[B])


@pytest.mark.parametrize(
    ("guess", "proposed"), [([4, 5], [4, 5]), ([4, 32, 5], [4]), ([], [2]), (None, [2])]
)
def test_a_functions_guess_is_cut_to_what_can_be_proposed(guess, proposed):
    assert Rig(propose=lambda *_: guess).open([1, 2]).draft() == proposed


def test_a_new_source_is_a_class_and_a_line_in_the_list(monkeypatch):
    class Counting(Proposer):
        """Counts on after a 7."""

        @classmethod
        def create(cls, setup):
            return cls()

        def estimate(self, session, verify_s):
            return 3 / verify_s[2] if session.tokens[-1] == 7 else None

        def propose(self, sessions):
            for session in sessions:
                yield session, session.sampler.certain([8, 9, 10])

    monkeypatch.setattr(selector_module, "PROPOSERS", [*selector_module.PROPOSERS, Counting])
    rig = Rig().open([7])
    assert rig.draft() == [8, 9, 10]
    assert rig.draft([3]) == [3]
