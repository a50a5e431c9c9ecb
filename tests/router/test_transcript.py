"""The front end's side of section 6.7."""

import pytest

from sdcp.router.transcript import BadOutput, Transcript


def transcript(*outputs):
    result = Transcript({"max_new": 6, "stop": [0]}, bytes(32), with_logprobs=False)
    for start, tokens, *more in outputs:
        result.take({"epoch": 1, "from": start, "tokens": tokens, "final": False, **dict(*more)})
    return result


def test_6_7_repeats_overlaps_and_gaps_neither_duplicate_nor_skip():
    result = transcript((0, [1, 2]), (0, [1, 2]), (4, [5]), (1, [2, 3]), (0, [1]), (3, [4]))
    assert (result.tokens, result.ended) == ([1, 2, 3, 4], False)


def test_6_7_output_of_an_older_epoch_is_discarded():
    stale = {"final": True, "finish": 5}
    result = transcript((0, [1], {"epoch": 2}), (1, [9], stale), (1, [2], {"epoch": 2}))
    assert (result.tokens, result.ended) == ([1, 2], False)


@pytest.mark.parametrize(("tokens", "finish"), [([1, 0], "stop"), ([1] * 6, "length")])
def test_6_7_finish_says_why(tokens, finish):
    result = transcript((0, tokens, {"final": True, "finish": 4}))
    assert (result.finish, result.failure) == (finish, None)


@pytest.mark.parametrize("action", [5, 77])
def test_5_2_fail_and_unknown_actions_end_in_failure(action):
    result = transcript((0, [1], {"final": True, "finish": action}), (1, [2]))
    assert (result.tokens, result.finish) == ([1], None) and result.failure


@pytest.mark.parametrize(
    "second",
    [
        (0, [7, 2]),
        (1, [2] * 6),
        (1, [2], {"x_digest": bytes(32)}),
        (1, [], {"final": True, "finish": 4}),
    ],
    ids=["rewritten", "too long", "wrong digest", "finished early"],
)
def test_6_7_output_that_contradicts_the_session_is_refused(second):
    with pytest.raises(BadOutput):
        transcript((0, [1]), second)
