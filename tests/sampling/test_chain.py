"""The chain on single rows and rounds, for the verifier and for a drafter."""

import weakref
from random import Random

import numpy as np
import pytest
from scipy.special import softmax

from sdcp._native import sampling
from sdcp.protocol.contract import check_options
from sdcp.protocol.problems import Problem
from sdcp.sampling import chain as chain_module
from sdcp.sampling.chain import NoTokenLeft, ProcessorChain
from sdcp.sampling.draft import Draft, DraftSampler
from sdcp.sampling.judge import Judge
from sdcp.sampling.shared import share_lists
from tests.support.processors import processed

VOCAB, STOP, PROMPT = 8, [0], [5, 6]


def chain_of(**options):
    return ProcessorChain(options, PROMPT, stop=STOP)


def left(chain, output=(), row=None):
    row = np.zeros(VOCAB, np.float32) if row is None else np.array(row, np.float32)
    chain.restrict(row, list(output), [])
    return np.flatnonzero(row > -np.inf).tolist()


def sampler_of(rule=1, **options):
    contract = {"rule": rule, "stop": STOP, "sampling": {"seed": 1}}
    sampler = DraftSampler(contract, PROMPT, chain_of(**options), VOCAB, 0)
    sampler.advance([], 4, contract["sampling"])
    return sampler


@pytest.mark.parametrize("min_p", [0.000001, 0.0001, 0.05, 0.5, 1])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.5, 0, 1), (3, 0, 1), (2, 40, 1), (2, 0, 0.6), (2, 9, 0.9)],
)
def test_min_p_cuts_what_temperature_top_k_and_top_p_leave(min_p, temperature, top_k, top_p):
    logits = 4 * np.random.default_rng(3).standard_normal(1000, np.float32)
    asked = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    [wanted] = softmax(processed([logits], [1], [1], [], **asked).astype(float), axis=1)
    cuts = round(1000 * temperature), top_k, round(1000 * top_p), round(1e6 * min_p)
    sampling.draft_dense(logits, sampling.Profile(*cuts), 0.5, probs := np.empty_like(logits))
    np.testing.assert_allclose(probs, wanted, rtol=1e-4)


def test_min_p_keeps_every_token_that_ties_with_the_best_and_is_at_most_1():
    logits, probs = np.array([2, 1, 2], np.float32), np.empty(3, np.float32)
    sampling.draft_dense(logits, sampling.Profile(min_p_micro=10**6), 0.5, probs)
    assert probs.tolist() == [0.5, 0, 0.5]
    with pytest.raises(ValueError, match="min_p_micro"):
        sampling.Profile(min_p_micro=10**6 + 1)


@pytest.mark.parametrize(("temperature_milli", "kept"), [(1000, {1}), (4000, {1, 2})])
def test_min_p_follows_the_temperature_of_each_round(temperature_milli, kept):
    row, profile = [-9, 2, 0, -9], {"temperature_milli": temperature_milli, "seed": 1}
    contract = {"rule": 192, "max_new": 99, "stop": [], "sampling": {"seed": 1, "top_k": 1}}
    options = {"min_p_micro": 500_000}
    judge = Judge(bytes(16), contract, PROMPT, [], ProcessorChain(options, PROMPT))
    sampler = DraftSampler(contract, PROMPT, ProcessorChain(options, PROMPT), 4, 0)
    for number in range(1, 40):
        sampler.advance([], 1, profile)
        sampler.pick(draft := Draft(), np.array(row, np.float32), Random())
        outcome = judge.judge(np.array([row], np.float32), number, [], None, profile)
        assert outcome.emitted == draft.tokens
        sampler.advance(outcome.emitted, 1, profile)
    assert set(sampler.output) == kept


@pytest.mark.parametrize("penalty", [0.5, 1.3])
def test_rounds_get_the_rows_that_transformers_gives_token_by_token(penalty):
    """Proposals are thrown away between rounds, and must leave no trace."""
    random, words = np.random.default_rng(0), [[0], [7], [6, 1], [5, 6, 2], [3, 3], [1, 2, 3, 4]]
    chain = chain_of(repetition_milli=round(1000 * penalty), bad_words=words, min_tokens=9)
    asked = {"repetition_penalty": penalty, "bad_words": words, "min_tokens": 9}
    output = []
    for token in [4, 4, 1, 2, 3, 1, 5, 6, 3, 3, 2]:
        proposed = random.integers(1, VOCAB, 3).tolist()
        rows = random.standard_normal((len(output) + 4, VOCAB), np.float32)
        wanted = processed(rows, PROMPT, output + proposed, STOP, **asked)[len(output) :]
        assert chain.apply_to_round(rows[len(output) :], output, proposed) == 4
        np.testing.assert_allclose(rows[len(output) :], wanted, rtol=1e-6)
        output.append(token)


def test_min_tokens_gives_way_where_only_a_stop_token_is_left():
    assert left(chain_of(min_tokens=2, allowed_tokens=[0, 3]), [3]) == [3]
    assert left(chain_of(min_tokens=2, allowed_tokens=[0, 3]), [3, 3]) == [0, 3]
    assert left(chain_of(min_tokens=2, allowed_tokens=[0, 3], bad_words=[[3, 3]]), [3]) == [0]
    assert left(chain_of(min_tokens=2), row=[1, -np.inf]) == [0]


def test_a_restriction_that_gives_way_can_force_a_token(monkeypatch):
    class Four:
        OPTIONS, GIVES_WAY = ("four",), True

        def __init__(self, options, prompt, stop):
            self._others = np.arange(VOCAB) != 4

        def forbid(self, allowed, output, tentative):
            allowed[self._others] = False

    monkeypatch.setattr(chain_module, "RESTRICTIONS", [*chain_module.RESTRICTIONS, Four])
    assert "four" in chain_module.option_features()
    assert left(chain_of(four=1)) == [4] and sampler_of(four=1).forced([]) == 4
    assert left(chain_of(four=1, allowed_tokens=[1, 2])) == [1, 2]


def test_a_dead_end_after_a_proposed_token_only_shortens_the_round():
    chain = chain_of(allowed_tokens=[1, 2], bad_words=[[2, 1], [2, 2]])
    assert chain.apply_to_round(np.zeros((4, VOCAB), np.float32), [], [1, 2, 1]) == 2
    with pytest.raises(NoTokenLeft, match=r"^bad_words forbids every token"):
        chain.apply_to_round(np.zeros((1, VOCAB), np.float32), [1, 2], [])


def test_a_row_without_any_token_is_blamed_on_the_model():
    contract = {"rule": 1, "max_new": 9, "stop": STOP}
    judge = Judge(bytes(16), contract, PROMPT, [], chain_of(allowed_tokens=[1]))
    with pytest.raises(sampling.BadLogits):
        judge.judge(np.full((1, VOCAB), -np.inf, np.float32), 1, [], None, {})
    with pytest.raises(NoTokenLeft, match=r"^allowed_token_ids"):
        judge.judge(np.array([[0, -np.inf]], np.float32), 1, [], None, {})


def test_a_guess_is_cut_at_a_forbidden_token():
    assert sampler_of(bad_words=[[1, 2]]).conform([3, 1, 2, 3])[0] == [3, 1]
    assert sampler_of(min_tokens=2).conform([3, 0])[0] == [3]
    assert sampler_of(min_tokens=2).conform([3, 3, 0])[0] == [3, 3, 0]


@pytest.mark.parametrize("rule", [1, 2, 192])
def test_a_draft_model_that_lacks_the_named_tokens_goes_on(rule):
    options = {"allowed_tokens": [6, 7], "bad_words": [[7], [6, 5]], "repetition_milli": 2000}
    sampler_of(rule, **options).pick(draft := Draft(), np.array([-99, 9], np.float32), Random(0))
    assert draft.tokens == [1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"allowed_tokens": [8]}, "allowed_token_ids holds token 8"),
        ({"bad_words": [[1], [8, 1]]}, "bad_words holds token 8"),
        ({"bad_words": [[1, 1]] * 8193}, "over 16384 tokens"),
    ],
)
def test_a_role_refuses_lists_that_it_cannot_apply(options, cause):
    with pytest.raises(Problem, match=cause):
        check_options(options, VOCAB)


def test_sessions_with_equal_lists_hold_one_copy():
    first, second, other = (
        {"allowed_tokens": [1, last], "bad_words": [[1, last]]} for last in (2, 2, 3)
    )
    for options in (first, second, other):
        share_lists(options)
    assert all(first[key] is second[key] is not other[key] for key in first)
    assert other == {"allowed_tokens": [1, 3], "bad_words": [[1, 3]]}
    chain, held = chain_of(**other), [weakref.ref(each) for each in other.values()]
    other.clear()
    assert chain and all(each() for each in held)  # a verifier keeps only the chain
