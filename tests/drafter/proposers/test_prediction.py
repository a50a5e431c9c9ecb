"""Drafts from a prediction, counted in rounds against an output that is known beforehand."""

import time
import tracemalloc
from itertools import chain
from random import Random

import pytest

from sdcp.drafter.proposers.base import Context
from sdcp.drafter.session import MakeDraft
from sdcp.runner.sequence import common_prefix
from sdcp.sampling.chain import ProcessorChain
from sdcp.sampling.draft import DraftSampler
from tests.drafter.test_selector import A, B, Rig
from tests.support.toy import ToyScorer

VOCAB = 1 << 21
TEXT = Random(0).sample(range(100, 1000), 200)  # no token twice, so suffixes are of no use
NEW = list(range(1000, 1400))


def assign(rig, prediction, session=A, options=None, vocab=VOCAB):
    contract = {"rule": 1, "max_new": 9999, "stop": [0]}
    sampler = DraftSampler(contract, [1], ProcessorChain(options or {}, [1]), vocab, 0)
    context = Context(session, b"start", "verifier", [1], sampler, prediction=prediction)
    rig.selector.open(context, {})
    return rig


def play(rig, output, done=0, session=A, pass_s=lambda rows: 1.0):
    """The length of each proposal and how much of it stood, for the output after `done` tokens."""
    rounds, fresh, trip = [], output[:done], None
    while done < len(output):
        rig.selector.request(session, MakeDraft(tuple(fresh), 64, {}, trip))
        draft = rig.selector.propose()[session].tokens
        accepted = common_prefix(draft, output[done:])
        rounds.append((len(draft), accepted))
        fresh, trip = output[done : done + accepted + 1], (len(draft), pass_s(len(draft) + 1))
        done += len(fresh)
    return rounds


def misses(prediction, output, done=0):
    """How many proposals had a wrong token."""
    rounds = play(assign(Rig(), prediction), output, done)
    return sum(accepted < length for length, accepted in rounds[:-1])


def test_a_right_prediction_is_drafted_from_the_first_token_and_soon_at_full_length():
    assert play(assign(Rig(), TEXT), TEXT)[:3] == [(5, 5), (29, 29), (64, 64)]


@pytest.mark.parametrize(
    ("output", "most"),
    [
        (TEXT[:50] + NEW[:1] + TEXT[51:], 1),
        (TEXT[:50] + NEW[:3] + TEXT[54:], 4),
        (TEXT[:50] + NEW[:10] + TEXT[50:], 11),
        (TEXT[:50] + TEXT[60:], 1),
        (TEXT[:20] + TEXT[150:], 2),
        (TEXT[100:] + TEXT[:100], 4),
        (NEW[:3] + TEXT, 3),
        (NEW + TEXT, len(NEW) + 1),
        ([*TEXT[:50], VOCAB - 1, *TEXT[51:]], 1),
    ],
    ids=["token", "words", "insertion", "deletion", "far", "moved", "fence", "preamble", "wide"],
)
def test_an_edit_costs_little_more_than_a_round_for_each_new_token(output, most):
    assert misses(TEXT, output) <= most


def test_the_place_is_found_again_among_lines_that_repeat():
    lines = [[2, 3, 4, 5, 6, 7, name, 8] for name in TEXT[:25]]
    edited = [*lines[:8], *lines[9:16], [2, 3, 9, 5, 6, 7, TEXT[16], 8], *lines[17:]]
    assert misses([*chain(*lines)], [*chain(*edited)]) == 2


def test_a_line_that_resembles_a_distant_one_does_not_lose_the_place():
    assert misses(TEXT, TEXT[:50] + TEXT[150:156] + TEXT[50:140]) <= 4


@pytest.mark.parametrize(
    ("old", "new"),
    [([2], [3]), ([2, 3, 4], [5, 3, 6]), ([2, 3], [4]), ([4], [2, 3]), ([2, 3], [3])],
    ids=["name", "name in parts", "merged", "split", "CRLF"],
)
def test_a_replacement_that_is_made_twice_is_expected_from_then_on(old, new):
    def joined(separator, lines):
        return [token for at in range(lines) for token in TEXT[8 * at : 8 * at + 8] + separator]

    assert misses(joined(old, 25), joined(new, 25)) == misses(joined(old, 4), joined(new, 4)) > 0


def test_a_replacement_that_is_made_only_here_and_there_is_not_expected():
    prediction = [2 if at % 10 == 9 else token for at, token in enumerate(TEXT)]
    output = [3 if at in (19, 39) else token for at, token in enumerate(prediction)]
    assert misses(prediction, output) == 2


@pytest.mark.parametrize("done", [60, 3000])
def test_a_new_assignment_picks_up_in_mid_output(done):
    text = Random(1).choices(range(2, 50), k=done + 200)
    assert misses(NEW + text[:20] + text[30:], text, done) == 0


def test_a_prediction_that_only_a_later_assignment_has_is_followed():
    rig = assign(Rig(), ())
    play(rig, TEXT[:10])
    assert play(assign(rig, TEXT), TEXT, 10)[0] == (45, 45)


def test_ids_that_the_target_lacks_are_left_out():
    assert misses([2**64 - 1, *TEXT[:50], VOCAB, *TEXT[50:]], TEXT) == 0
    assert assign(Rig(), [5, 32, 6], vocab=32).draft() == [5, 6]


def test_a_draft_ends_at_a_stop_token_and_before_a_forbidden_one():
    assert assign(Rig(), [5, 0, 6]).draft() == [5, 0]
    allowed = {"allowed_tokens": [5, 6]}
    assert assign(Rig(), [5, 6, 7, 5], options=allowed, vocab=32).draft() == [5, 6]


def test_a_misleading_prediction_wastes_few_rows_and_spoils_nothing_for_the_next():
    def pass_s(rows):
        return 1 + rows / 10

    rig, output = Rig(), TEXT + NEW
    hostile = [2000 + at if at % 4 == 3 else token for at, token in enumerate(output)]
    rounds = play(assign(rig, hostile), output, pass_s=pass_s)
    assert rounds[-50:-1] == [(3, 3)] * 49
    assert max(play(assign(rig, TEXT, B), TEXT, session=B, pass_s=pass_s)[:3]) >= (20, 20)


def test_long_proposals_that_were_slow_by_chance_do_not_keep_a_right_prediction_short():
    rig = assign(Rig(), ())
    for trip in ((3, 1.0), (64, 50.0)):
        rig.selector.request(A, MakeDraft((), 64, {}, trip))
        rig.selector.propose()
    assert play(assign(rig, TEXT), TEXT)[-3][0] >= 5


def test_an_unrelated_prediction_is_soon_not_drafted_from():
    rounds = play(assign(Rig(), TEXT), NEW)
    assert rounds[0] == (5, 0) and set(rounds[2:]) == {(1, 0)}


def test_a_draft_model_rests_while_the_prediction_is_right_and_drafts_where_it_is_wrong():
    output = ToyScorer(vocab=500).greedy([1], 60)
    assert 0 not in output
    play(assign(Rig(scorer := ToyScorer(vocab=500)), output, vocab=500), output[:-1])
    assert not scorer.passes
    wrong = play(assign(Rig(ToyScorer(vocab=500)), TEXT, vocab=500), output)
    assert len(wrong) <= len(play(assign(Rig(ToyScorer(vocab=500)), (), vocab=500), output)) + 1


@pytest.mark.parametrize("output", [[7] * 300, ([7] * 9 + [8]) * 30, TEXT], ids=range(3))
def test_a_long_prediction_of_one_token_takes_little_time(output):
    began = time.process_time()
    play(assign(Rig(), [7] * 131_072), output)
    assert time.process_time() - began < 2


def test_a_prediction_takes_a_few_bytes_a_token_until_its_session_closes():
    rig = assign(Rig(), [70_000] * 131_072)
    tracemalloc.start()
    try:
        rig.draft()
        held = tracemalloc.get_traced_memory()[0]
        rig.selector.close(A)
        assert tracemalloc.get_traced_memory()[0] < 131_072 < held < 5 * 131_072
    finally:
        tracemalloc.stop()
