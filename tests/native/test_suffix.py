import random

import pytest

from sdcp._native.sampling import SuffixIndex


def searched(tokens, limit):
    for length in range(len(tokens) - 1, 0, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * limit)[:limit], length
    return [], 0


@pytest.mark.parametrize("alphabet", [1, 2, 3, 10])
def test_the_index_agrees_with_a_plain_search(alphabet):
    rng = random.Random(alphabet)
    for _ in range(20):
        tokens, index = [], SuffixIndex([])
        while len(tokens) < 60:
            assert index.continuation(5) == searched(tokens, 5)
            more = [2**32 - 1 - rng.randrange(alphabet) for _ in range(rng.randint(0, 3))]
            index.extend(more)
            tokens += more


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], ([], 0)),
        ([1, 2, 7, 9, 2, 8, 1, 2], ([7, 9, 2, 8], 2)),
        ([1, 7, 1, 8, 5, 6, 1], ([8, 5, 6, 1], 1)),
        ([5, 1, 2, 1], ([2, 1, 2, 1], 1)),
    ],
    ids=["no match", "longest", "most recent", "periodic"],
)
def test_which_continuation_is_chosen(tokens, expected):
    assert SuffixIndex(tokens).continuation(4) == expected


@pytest.mark.parametrize("alphabet", [2, 3, 10])
def test_a_draft_continues_the_text_without_joining_it(alphabet):
    rng = random.Random(alphabet)
    for _ in range(200):
        tokens, draft = (rng.choices(range(alphabet), k=rng.randint(1, n)) for n in (30, 5))
        text, index = tokens + draft, SuffixIndex(tokens)
        matches = [
            ((text[end:] * 4)[:4], length)
            for end in range(len(tokens) + 1)
            for length in range(1, end + 1)
            if tokens[end - length : end] == text[-length:]
        ]
        longest = max((length for _, length in matches), default=0)
        best = [match for match in matches if match[1] == longest] or [([], 0)]
        assert index.continuation(4, draft) in best
        assert index.continuation(4) == searched(tokens, 4)


def test_a_long_run_of_one_token_and_a_huge_limit_stay_bounded():
    tokens, length = SuffixIndex([7] * 300_000).continuation(2**62)
    assert (tokens, length) == ([7] * 2**16, 299_999)
