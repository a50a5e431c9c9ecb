import time

import pytest

from sdcp.cluster import costs, stepped_costs
from sdcp.errors import SdcpError
from tests.support.toy import ToyScorer
from tests.support.toy_stepper import ToyStepper

PROMPTS = [[1], *([number, 2, 3] for number in range(9))]


@pytest.mark.parametrize(("way", "engine"), [(costs, ToyScorer), (stepped_costs, ToyStepper)])
def test_answers_are_greedy_and_end_at_a_stop(way, engine):
    whole = [ToyScorer().greedy(prompt, 6) for prompt in PROMPTS]
    stop = whole[0][2]
    cut = [each[: each.index(stop) + 1] if stop in each else each for each in whole]
    assert list(way.greedy_answers(engine(), PROMPTS, 6, [stop])) == cut != whole


def test_agreement_is_the_share_of_first_choices_that_match():
    answers, draft = list(costs.greedy_answers(ToyScorer(), PROMPTS, 8)), ToyScorer(noise=1.0)
    matches = [
        draft.greedy(prompt + answer[:at], 1) == [token]
        for prompt, answer in zip(PROMPTS, answers, strict=True)
        for at, token in enumerate(answer)
    ]
    assert 0 < costs.agreement(draft, PROMPTS, answers) == sum(matches) / 80 < 1
    assert costs.agreement(ToyScorer(), PROMPTS, answers) == 1
    assert not draft.sequences


def test_a_pass_is_timed_by_its_rows(monkeypatch):
    scorer = ToyScorer()
    rows = lambda: sum(job.rows for jobs in scorer.passes for job in jobs)  # noqa: E731
    monkeypatch.setattr(time, "perf_counter", rows)
    assert costs.pass_seconds(scorer, [(2, 1), (2, 5)], 10) == {2: 2, 10: 10}
    assert {job.start for job in scorer.passes[-1]} == {10} and not scorer.sequences


def test_a_stepper_is_timed_up_to_its_longest_draft():
    seconds = stepped_costs.pass_seconds(ToyStepper(max_draft=4), [(2, 1), (2, 5), (2, 6)], 10)
    assert list(seconds) == [2, 10] and min(seconds.values()) >= 0.001


def test_what_does_not_fit_is_named():
    with pytest.raises(SdcpError, match="do not fit in a context of 12"):
        costs.pass_seconds(ToyScorer(context=12), [(1, 3)], 10)
    with pytest.raises(SdcpError, match="cannot hold 3 streams"):
        costs.pass_seconds(ToyScorer(blocks=8), [(3, 2)], 10)
    with pytest.raises(SdcpError, match="the draft model cannot hold"):
        costs.agreement(ToyScorer(context=2), [[1, 2]], [[3, 4]])
