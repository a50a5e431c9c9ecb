"""The profile and the rules, against the plain reference."""

from functools import partial

import numpy as np
import pytest

from sdcp._native import sampling
from sdcp._native.sampling import BadLogits, DraftRows, Draws, Profile
from tests.support import reference

SESSION = bytes(range(16))
KEY = bytes(range(32))
HUGE = 2**64 - 1
PROFILES = [
    (1000, 0, 1000),
    (700, 0, 1000),
    (0, 0, 1000),
    (1, 0, 1000),
    (1000, 1, 1000),
    (1300, 5, 1000),
    (1000, 300, 1000),
    (1000, 0, 0),
    (1000, 0, 1),
    (1000, 0, 500),
    (2000, 0, 999),
    (800, 40, 900),
    (1000, HUGE, 950),
    (HUGE, HUGE, 1000),
]


def random_logits(rng, rows, vocab):
    """Flat or peaked, at any offset, and often with ties and masks."""
    logits = rng.normal(rng.choice([-40, 0, 25]), rng.choice([0.3, 2, 6]), (rows, vocab))
    if rng.random() < 0.3:
        logits = logits.round()
    if rng.random() < 0.3:
        logits[:, rng.permutation(vocab)[: int(vocab * rng.random())]] = -np.inf
    return logits.astype(np.float32)


def cases(count, rows):
    rng = np.random.default_rng(1)
    for case in range(count):
        yield rng, random_logits(rng, rows, [1, 2, 17, 255, 256, 257, 1000, 5003][case % 8])


def published(logits, profile, uniform=0.5):
    row = np.full(len(logits), np.nan, np.float32)
    return sampling.draft_dense(logits, Profile(*profile), uniform, row)[0], row


@pytest.mark.parametrize("profile", PROFILES)
def test_a_dense_row_is_the_profile_and_its_token_comes_from_it(profile):
    for rng, (logits,) in cases(64, 1):
        uniform = rng.random()
        token, row = published(logits, profile, uniform)
        expected = reference.distribution(logits, *profile)
        np.testing.assert_allclose(row, expected, rtol=2e-5, atol=1e-36)
        assert np.abs(row - expected).sum() < 5e-7
        assert token == reference.pick(row, uniform)


@pytest.mark.parametrize("profile", PROFILES)
def test_a_sparse_row_is_the_top_of_the_profile(profile):
    for rng, (logits,) in cases(32, 1):
        uniform, top = rng.random(), int(rng.choice([1, 3, 64, 10_000]))
        token, confidence, data = sampling.draft_sparse(logits, Profile(*profile), uniform, top)
        expected = reference.distribution(logits, *profile)
        expected[np.argsort(-logits, kind="stable")[top:]] = 0
        row = reference.dense_row(data, len(logits))
        np.testing.assert_allclose(row, expected / expected.sum(), rtol=2e-5, atol=1e-36)
        assert token == reference.pick(row, uniform)
        assert 0 < confidence <= 1


@pytest.mark.parametrize(
    ("logits", "profile", "kept"),
    [
        ([0] * 10, (1000, 0, 500), [0, 1, 2, 3, 4]),
        ([0] * 10, (1000, 0, 501), [0, 1, 2, 3, 4, 5]),
        ([0] * 10, (1000, 4, 500), [0, 1]),
        ([0] * 600, (1000, 300, 1000), list(range(300))),
        ([-0.0, 0.0, 1, 0.0], (1000, 2, 1000), [0, 2]),
        ([1, 3, 3], (0, 0, 1000), [1]),
        ([3e38, -3e38, 3e38], (HUGE, 0, 1000), [0, 2]),
        ([3e38, -3e38, 3e38], (1, 0, 900), [0, 2]),
        ([-np.inf, np.finfo(np.float32).min], (1000, 0, 900), [1]),
    ],
)
def test_ties_boundaries_and_extremes(logits, profile, kept):
    row = published(np.array(logits, np.float32), profile)[1]
    assert np.flatnonzero(row).tolist() == kept
    assert row.sum() == pytest.approx(1)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_the_extreme_uniforms_pick_a_token_with_mass(uniform):
    logits = np.full(1000, -np.inf, np.float32)
    logits[300:700] = 0
    assert published(logits, (), uniform)[0] == (699 if uniform else 300)


def test_a_draft_row_takes_the_targets_width():
    logits = np.array([0, 0, 50], np.float32)
    narrow, wide = np.ones(2, np.float32), np.ones(5, np.float32)
    assert sampling.draft_dense(logits, Profile(), 0.9, narrow)[0] == 1
    assert sampling.draft_dense(logits, Profile(0), 0.9, wide)[0] == 2
    assert (narrow.tolist(), wide.tolist()) == ([0.5, 0.5], [0, 0, 1, 0, 0])


def test_rule_1_stops_at_the_first_mismatch():
    for rng, logits in cases(64, 5):
        best = logits.argmax(axis=1).tolist()
        tokens = [x if rng.random() < 0.7 else 0 for x in best[:4]]
        accepted = next((i for i in range(4) if tokens[i] != best[i]), 4)
        assert sampling.greedy_round(logits, tokens) == (accepted, best[accepted])
        token, confidence = sampling.draft_greedy(logits[0])
        assert token == best[0]
        assert confidence == pytest.approx(reference.distribution(logits[0]).max())


def check_rule_2(rng, logits, profile, path):
    m, vocab, seed = int(rng.integers(len(logits))), logits.shape[1], int(rng.integers(2**63))
    logits = logits[: m + 1]
    draft_logits = np.maximum(logits[:m], logits.max() - 30) + rng.normal(0, 0.5, (m, vocab))
    # Slightly off 1, as the tolerance allows: both sides divide by the sum.
    q = np.array([reference.distribution(x, 900, 700) * 1.0005 for x in draft_logits], np.float32)
    tokens = [reference.pick(row, rng.random()) for row in q]
    p = [reference.distribution(row, *profile) for row in logits]
    expected = reference.speculative_round(
        p, q, tokens, partial(reference.uniform, seed, SESSION, 3)
    )
    forms = [None]
    if m:
        q.tofile(path)
        forms = [
            DraftRows.mapped(str(path), tokens, vocab),
            DraftRows.dense(q.tobytes(), tokens, vocab),
            DraftRows.sparse(b"".join(map(reference.sparse_row, q)), tokens, vocab),
        ]
        path.unlink()
    for rows in forms:
        draws = Draws.seeded(seed, SESSION, 3)
        assert sampling.speculative_round(logits, rows, Profile(*profile), draws) == expected


@pytest.mark.parametrize("profile", PROFILES)
def test_rule_2_verdicts_are_predictable(profile, tmp_path):
    for rng, logits in cases(64, 5):
        check_rule_2(rng, logits, profile, tmp_path / "rows")


@pytest.mark.parametrize("profile", [(1000, 0, 1000), (800, 50, 900), (1000, 0, 950)])
def test_both_sampled_rules_at_a_real_vocabulary(profile, tmp_path):
    rng = np.random.default_rng(2)
    for index in range(4):
        logits = random_logits(rng, 3, 151_936)
        check_rule_2(rng, logits, profile, tmp_path / "rows")
        expected = reference.coupled_token(reference.distribution(logits[0], *profile), KEY, index)
        assert sampling.draft_coupled(logits[0], Profile(*profile), KEY, index)[0] == expected


@pytest.mark.parametrize("profile", PROFILES)
def test_rule_192_is_predictable(profile):
    for rng, logits in cases(40, 4):
        index = int(rng.integers(2**40))
        own = [
            reference.coupled_token(reference.distribution(row, *profile), KEY, index + i)
            for i, row in enumerate(logits)
        ]
        tokens = [x if rng.random() < 0.7 else 0 for x in own[:3]]
        accepted = next((i for i in range(3) if tokens[i] != own[i]), 3)
        outcome = sampling.coupled_round(logits, tokens, Profile(*profile), KEY, index)
        assert outcome == (accepted, own[accepted])
        token, confidence = sampling.draft_coupled(logits[0], Profile(*profile), KEY, index)
        assert token == own[0]
        assert 0 <= confidence <= 1


def test_padding_the_logits_leaves_rule_192_alone():
    logits = np.random.default_rng(3).normal(size=500).astype(np.float32)
    padded = np.append(logits, np.full(300, -np.inf, np.float32))
    for index in range(50):
        plain, wide = (sampling.draft_coupled(x, Profile(), KEY, index) for x in (logits, padded))
        assert plain[0] == wide[0]


def test_secure_draws_are_fresh_and_uniform():
    draws = Draws.secure()
    values = [draws.uniform(1, 0) for _ in range(4000)]
    assert len(set(values)) == len(values)
    assert 0 <= min(values) < 0.01 < 0.99 < max(values) < 1
    assert np.mean(values) == pytest.approx(0.5, abs=0.04)


def test_logprobs_are_the_log_softmax():
    for rng, (logits,) in cases(32, 1):
        token, top = int(rng.integers(len(logits))), int(rng.choice([0, 1, 5, 20]))
        pairs = np.frombuffer(sampling.logprobs(logits, token, top), "<u4,<f4")
        best = [x for x in np.argsort(-logits, kind="stable")[:top] if logits[x] > -np.inf]
        assert pairs["f0"].tolist() == [token, *best]
        expected = logits - np.logaddexp.reduce(logits.astype(np.float64))
        np.testing.assert_allclose(pairs["f1"], expected[pairs["f0"]], rtol=1e-6, atol=1e-6)


def test_a_rank_is_the_place_among_the_best_even_in_a_tie():
    logits = np.tile(np.float32([1, 3, -np.inf, 3, 1, -np.inf]), (6, 1))
    entries, ranks = sampling.ranked_logprobs(logits, range(6), 4)
    assert ranks == [3, 1, 5, 2, 4, 6]
    assert entries == [sampling.logprobs(logits[0], token, 4) for token in range(6)]
    assert np.frombuffer(entries[0], "<u4")[2::2].tolist() == [1, 3, 0, 4]


ONE_HOT = DraftRows.dense(np.eye(1, 600, 5, np.float32).tobytes(), [5], 600)
ROUNDS = [
    lambda x: sampling.greedy_round(x, [5]),
    lambda x: sampling.speculative_round(x, ONE_HOT, Profile(0), Draws.secure()),
    lambda x: sampling.coupled_round(x, [5], Profile(0), KEY, 0),
]
ROW_READERS = [
    lambda x: sampling.draft_greedy(x[1]),
    lambda x: sampling.draft_coupled(x[1], Profile(), KEY, 0),
    lambda x: sampling.draft_sparse(x[1], Profile(), 0.5, 4),
    lambda x: published(x[1], ()),
    lambda x: sampling.logprobs(x[1], 0, 1),
    lambda x: sampling.ranked_logprobs(x, [0, 0], 1),
]


@pytest.mark.parametrize("call", ROUNDS + ROW_READERS)
@pytest.mark.parametrize(
    ("where", "value"), [(0, np.nan), (599, -np.nan), (300, np.inf), (slice(None), -np.inf)]
)
def test_bad_logits_are_refused_even_after_a_rejection(call, where, value):
    logits = np.zeros((2, 600), np.float32)
    call(logits)
    logits[1, where] = value
    with pytest.raises(BadLogits):
        call(logits)


@pytest.mark.parametrize("call", ROUNDS)
def test_the_layout_of_the_logits_does_not_matter(call):
    logits = np.random.default_rng(4).normal(size=(2, 700)).astype(np.float32)[:, :600]
    assert call(logits) == call(logits.copy()) == call(np.asfortranarray(logits))


ROW = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Profile(top_p_milli=1001), "above 1000"),
        (lambda: Draws.seeded(1, b"short", 1), "16 bytes"),
        (lambda: Draws.seeded(1, SESSION, 2**32), "32 bits"),
        (lambda: sampling.greedy_round(ROW[None], [1]), "needs 2 rows"),
        (lambda: sampling.greedy_round(ROW.reshape(2, 2), [2]), "outside the vocabulary"),
        (lambda: sampling.greedy_round(ROW[None, :0], []), "needs 1 rows"),
        (lambda: sampling.greedy_round(np.zeros((1, 4)), []), "float32"),
        (lambda: sampling.greedy_round(ROW, []), "2-dimensional"),
        (lambda: ROUNDS[1](ROW.reshape(2, 2)), "600 wide"),
        (lambda: sampling.draft_greedy(ROW[:0]), "no finite value"),
        (lambda: sampling.draft_coupled(ROW, Profile(), b"", 0), "32 bytes"),
        (lambda: sampling.draft_sparse(ROW, Profile(), 1.0, 4), "uniform"),
        (lambda: sampling.draft_sparse(ROW, Profile(), 0.5, 0), "at least 1"),
        (lambda: sampling.draft_dense(ROW, Profile(), 0.5, ROW.copy()[::2]), "contiguous"),
        (lambda: sampling.draft_dense(ROW, Profile(), 0.5, ROW), "borrowed"),
        (lambda: sampling.logprobs(ROW, 4, 0), "outside the vocabulary"),
        (lambda: sampling.ranked_logprobs(ROW[None], [4], 0), "outside the vocabulary"),
        (lambda: sampling.ranked_logprobs(ROW[None], [0, 0], 0), "one row"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()
