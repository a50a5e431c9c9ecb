"""The speculation limit and escalation (section 6.5)."""

from typing import NamedTuple

from sdcp.protocol.codes import Action
from sdcp.protocol.messages import Contract

_CONTINUE = Action.CONTINUE  # a global is ten times as quick to read


class Control(NamedTuple):
    """The counters of section 6.5, with the letters that it gives them."""

    low_streak: int  # c
    good_streak: int  # g
    rung: int  # j
    m_cap: int


def may_self_decode(contract: Contract, load: int) -> bool:
    return load <= contract.get("self_load", -1) and contract.get("self_max") != 0


def after_round(
    control: Control, contract: Contract, accepted: int, proposed: int, load: int, load_cap: int
) -> tuple[Control, Action]:
    """The counters and action after a round. `load_cap` is the longest proposal that pays now."""
    low_streak, good_streak, rung, m_cap = control
    period = contract["low_rounds"]
    low_ratio = contract.get("low_ratio")
    is_low = 100 * accepted < low_ratio * proposed if low_ratio else accepted == 0
    action = _CONTINUE
    if is_low:
        low_streak, good_streak = low_streak + 1, 0
    else:
        low_streak, good_streak = 0, good_streak + 1
        m_cap = m_cap + 1 if m_cap < contract["m_max"] else contract["m_max"]
        if good_streak >= period:
            rung = 0
    if low_streak >= period:
        low_streak = 0
        action, rung = _climb(contract, rung, load)
        if action == Action.REDUCE:
            m_cap //= 2
    return Control(
        low_streak, good_streak, rung, (m_cap if m_cap < load_cap else load_cap) or 1
    ), action


def _climb(contract: Contract, rung: int, load: int) -> tuple[Action, int]:
    ladder = contract["fallback"]
    for index in range(rung, len(ladder)):
        if ladder[index] != Action.SELF_DECODE or may_self_decode(contract, load):
            return Action(ladder[index]), index + 1
    return Action.FAIL, len(ladder)
