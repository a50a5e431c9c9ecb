from random import Random

import pytest

from sdcp._native import wire
from sdcp.drafter.length import Calibration, Plan
from sdcp.drafter.options import DrafterOptions, Source
from sdcp.drafter.selector import ProposerSelector
from sdcp.drafter.session import DraftSession
from tests.support import toy

FLAT = [0.1] * 16


@pytest.mark.parametrize("alpha", [0.0, 0.3, 0.6, 0.9, 1.0])
@pytest.mark.parametrize("draft_s", [0.001, 0.01, 0.05])
def test_6_2_the_length_maximises_the_drafts_formula(alpha, draft_s):
    def rate(m):
        tokens = m + 1 if alpha == 1 else (1 - alpha ** (m + 1)) / (1 - alpha)
        return tokens / (m * draft_s + 0.1)

    assert Plan(alpha, draft_s, FLAT).length == max(range(1, 17), key=rate)


def test_6_2_a_draft_stops_where_the_verifier_gets_dear_or_the_draft_looks_lost():
    cliff = Plan(0.8, 0.005, [0.1] * 5 + [0.2] * 11)
    assert cliff.length == 5
    assert cliff.worth_more(4, reach=0.8) and not cliff.worth_more(5, reach=0.6)
    assert not cliff.worth_more(2, reach=0.05)


def test_calibration_learns_only_from_tokens_that_were_judged():
    calibration = Calibration.of_confidence()
    unjudged = calibration.chance(0.5)
    for _ in range(200):
        calibration.learn([0.05, 0.99, 0.5], accepted=1, judged=2)
    assert calibration.chance(0.05) > 0.95 and calibration.chance(0.99) < 0.05
    assert calibration.chance(0.5) == unjudged


def drafts(prompt, mbps, rule, rounds=60, suffix=False):
    """Proposals of a drafter whose steps take 1 ms and whose every token is accepted."""
    ticks = iter(range(10**6))
    source = Source("draft", bytes(32), toy.TOKENIZER, scorer := toy.ToyScorer())
    options = DrafterOptions(suffix=suffix)
    selector = ProposerSelector(source, options, lambda: next(ticks) / 1000, Random(0))
    contract = {"rule": rule, "m_max": 16, "max_new": 999, "stop": [], "low_rounds": 1}
    contract |= {"target": bytes(32), "tokenizer": toy.TOKENIZER, "fallback": [5]}
    assignment = {"session": bytes(16), "epoch": 1, "contract": contract, "round": 0, "m_init": 16}
    seat = DraftSession(assignment, "https://verifier.invalid", prompt, 32, 0)
    proposals = []
    for _ in range(rounds):
        tokens = selector.compose([seat], mbps)[seat].tokens
        proposals.append(tokens)
        seat.extend(tokens, wire.chain_extend(seat.digest, tokens))
        seat.last_trip = (len(tokens), 0.02)
    return proposals, scorer


def test_6_2_m_rises_with_acceptance_and_falls_with_a_slow_cache():
    fast, _ = drafts([1], mbps=10_000, rule=2)
    slow, _ = drafts([1], mbps=0.02, rule=2)
    assert len(fast[0]) < len(fast[-1]) == 16
    assert max(map(len, slow)) == 1


def test_repeated_text_is_copied_without_running_the_model():
    [proposal], scorer = drafts([*range(30), *range(20)], None, rule=1, rounds=1, suffix=True)
    assert proposal[:5] == [20, 21, 22, 23, 24] and not scorer.passes
    _, scorer = drafts([*range(30)], None, rule=1, rounds=1, suffix=True)
    assert scorer.passes
