import math

import pytest

from sdcp.frontend.params import BadParameter, Params
from sdcp.router.request import Speculation


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", -1),
        ("prompt_logprobs", 21),
        ("prediction", [1, "a"]),
        ("prediction", [-1]),
        ("cache_salt", 7),
        ("max_tokens", 2.5),
        ("max_tokens", True),
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("temperature", "hot"),
        ("top_p", 1.01),
        ("top_k", -2),
        ("seed", 2**64),
        ("seed", -(2**63) - 1),
        ("stop", ["x"] * 65),
        ("stop", "x" * 1025),
        ("stop", [1]),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", [2**32]),
        ("presence_penalty", 2.1),
        ("frequency_penalty", -2.1),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {1: 101}),
        ("logprobs", 21),
        ("min_p", 1.01),
        ("min_p", math.nan),
        ("repetition_penalty", 0.0004),
        ("repetition_penalty", 101),
        ("min_tokens", -1),
        ("bad_words", "word"),
        ("bad_words", ["x"] * 1025),
        ("bad_words", ["x" * 257]),
        ("bad_words", [[]]),
        ("bad_words", [7]),
        ("allowed_token_ids", [-1]),
        ("allowed_token_ids", range(2**18 + 1)),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(BadParameter, match=f"^{name} ") as refusal:
        Params(**{name: value})
    assert refusal.value.param == name


def test_values_are_rounded_to_thousandths_not_truncated():
    params = Params(temperature=1.001, top_p=0.57, top_k=40, frequency_penalty=-1.005)
    assert params.sampling() == {"temperature_milli": 1001, "top_p_milli": 570, "top_k": 40}
    assert params.options() == {"frequency_milli": -1005}


def test_min_p_and_min_tokens_are_sent_only_where_they_can_matter():
    assert Params(temperature=1, min_p=0.0001).options() == {"min_p_micro": 100}
    assert Params(min_p=0.1, speculation=Speculation(rule=2)).options() == {"min_p_micro": 100_000}
    assert Params(min_p=0.1, min_tokens=5, ignore_eos=True).options() == {}
    assert Params(min_tokens=5, ignore_eos=True, stop_token_ids=[1]).options() == {"min_tokens": 5}


def test_neutral_values_need_no_extension():
    params = Params(top_k=-1, seed=-1, presence_penalty=0.0001, logit_bias={})
    assert params.sampling() == {"temperature_milli": 0}
    assert params.options() == {}


def test_choices_get_seeds_of_their_own():
    seeds = [Params(seed=s).sampling(choice)["seed"] for s in (7, 8, -2) for choice in range(4)]
    assert seeds[::4] == [7, 8, 2**64 - 2]
    assert len(set(seeds)) == len(seeds)
