"""Section 6.5, round by round. In a script L is a round with a = 0 and G one with a = M = 4."""

import pytest

from sdcp.verifier.ladder import Control, after_round

REDUCE, SWITCH, SELF_DECODE, FAIL = 1, 2, 3, 5


def play(script, load=0, cap=8, load_cap=64, **terms):
    contract = {"m_max": 8, "low_rounds": 2, "fallback": [REDUCE, SWITCH], **terms}
    control, actions, caps = Control(0, 0, 0, cap), [], []
    for step in script:
        accepted = {"L": 0, "G": 4}.get(step, step)
        control, action = after_round(control, contract, accepted, 4, load, load_cap)
        actions.append(action)
        caps.append(control.m_cap)
    return actions, caps, control


@pytest.mark.parametrize(
    ("script", "actions"),
    [
        ("LLLLLL", [0, REDUCE, 0, SWITCH, 0, FAIL]),
        ("LGLGLG", [0] * 6),
        ("LLGLL", [0, REDUCE, 0, 0, SWITCH]),
        ("LLGGLL", [0, REDUCE, 0, 0, 0, REDUCE]),
    ],
)
def test_6_5_2_the_counters_walk_the_ladder(script, actions):
    assert play(script)[0] == actions


@pytest.mark.parametrize(("accepted", "low"), [(1, 1), (2, 0)])
def test_6_5_2_a_round_is_low_strictly_below_the_ratio(accepted, low):
    assert play([accepted], low_ratio=50)[2].low_streak == low


@pytest.mark.parametrize(
    ("terms", "action"),
    [
        ({"self_load": 40}, SELF_DECODE),
        ({"self_load": 39}, SWITCH),
        ({"self_load": 100, "self_max": 0}, SWITCH),
        ({}, SWITCH),
    ],
)
def test_6_5_2_self_decoding_is_skipped_and_used_up_when_not_permitted(terms, action):
    actions, _, control = play("LL", load=40, fallback=[SELF_DECODE, SWITCH], **terms)
    assert (actions[-1], control.rung) == (action, 1 if action == SELF_DECODE else 2)


@pytest.mark.parametrize(("cap", "reduced"), [(8, 4), (5, 2), (1, 1)])
def test_6_5_2_reduce_halves_the_cap(cap, reduced):
    assert play("LL", cap=cap)[1] == [cap, reduced]


def test_6_5_1_the_cap_returns_by_one_each_good_round_as_far_as_load_allows():
    assert play("LLGLGGGG")[1] == [8, 4, 5, 5, 6, 7, 8, 8]
    assert play("GG", load_cap=3)[1] == [3, 3]
