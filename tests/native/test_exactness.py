"""Whole sequences follow the target's distribution, whatever the drafter and M."""

import itertools
import math
import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
from scipy import stats

from sdcp._native import sampling
from sdcp._native.sampling import DraftRows, Draws, Profile
from tests.support import reference

VOCAB = 600
# Rule 192 draws noise by groups of 256 ids: these share one, and span three.
ALPHABET = (3, 200, 256, 599)
LENGTH = 3
SEQUENCES = 4000
SIGNIFICANCE = 1e-4
PROFILES = {"plain": (1000, 0, 1000), "cut": (700, 3, 900)}


@cache
def model(name, prefix):
    """Logits that depend on the whole prefix."""
    logits = np.full(VOCAB, -np.inf, np.float32)
    own = np.random.default_rng([len(prefix), *prefix]).normal(0, 0.7, (2, len(ALPHABET)))
    logits[list(ALPHABET)] = {
        "target": own[0],
        "near": own[0] + own[1] / 2,
        "opposed": -own[0],
        "fixed": [-np.inf, 0, -np.inf, -np.inf],
    }[name]
    return logits


def scored(prefix, tokens):
    return np.stack([model("target", (*prefix, *tokens[:i])) for i in range(len(tokens) + 1)])


def rule_2(form, drafter, m, profile, seed, prefix, rng):
    tokens, data, row = [], b"", np.empty(VOCAB, np.float32)
    for _ in range(m):
        logits = model(drafter, (*prefix, *tokens))
        if form == "dense":
            token, part = sampling.draft_dense(logits, profile, rng.random(), row)[0], row.tobytes()
        else:
            token, _, part = sampling.draft_sparse(logits, profile, rng.random(), 2)
        tokens, data = [*tokens, token], data + part
    rows = getattr(DraftRows, form)(data, tokens, VOCAB) if m else None
    draws = Draws.seeded(seed, bytes(16), len(prefix) + 1)
    return tokens, *sampling.speculative_round(scored(prefix, tokens), rows, profile, draws)


def rule_192(drafter, m, profile, seed, prefix):
    tokens, key = [], sampling.coupled_key(seed, [1])
    for index in range(len(prefix), len(prefix) + m):
        logits = model(drafter, (*prefix, *tokens))
        tokens.append(sampling.draft_coupled(logits, profile, key, index)[0])
    logits = scored(prefix, tokens)
    return tokens, *sampling.coupled_round(logits, tokens, profile, key, len(prefix))


def generate(rule, drafter, m, profile, seed, rng, wrong_residual=False):
    output = ()
    while len(output) < LENGTH:
        if rule == "coupled":
            tokens, accepted, extra = rule_192(drafter, m, profile, seed, output)
        else:
            tokens, accepted, extra = rule_2(rule, drafter, m, profile, seed, output, rng)
        output = (*output, *tokens[:accepted])
        if wrong_residual and accepted < m:
            # The classic mistake: after a rejection, draw from p itself.
            extra = sampling.draft_sparse(model("target", output), profile, rng.random(), VOCAB)[0]
        output = (*output, extra)
    return output[:LENGTH]


def fit(rule, drafter, m, settings, wrong_residual=False):
    """The p-value of a chi-squared test over all sequences."""
    rng, profile = random.Random(0), Profile(*settings)
    counts = Counter(
        generate(rule, drafter, m, profile, seed, rng, wrong_residual) for seed in range(SEQUENCES)
    )
    expected = {
        sequence: SEQUENCES
        * math.prod(
            reference.distribution(model("target", sequence[:i]), *settings)[token]
            for i, token in enumerate(sequence)
        )
        for sequence in itertools.product(ALPHABET, repeat=LENGTH)
    }
    assert all(expected[sequence] > 0 for sequence in counts)
    # Rare sequences share a cell, as the test needs five or so in each.
    cells = [[sequence] for sequence, count in expected.items() if count >= 5]
    cells[0] += [sequence for sequence, count in expected.items() if count < 5]
    totals = ([sum(table[x] for x in cell) for cell in cells] for table in (counts, expected))
    return stats.chisquare(*totals).pvalue


@pytest.mark.parametrize("rule", ["dense", "sparse", "coupled"])
@pytest.mark.parametrize(
    ("drafter", "m", "profile"),
    [
        ("target", 0, "plain"),
        ("target", 2, "plain"),
        ("near", 1, "plain"),
        ("near", 4, "cut"),
        ("opposed", 2, "plain"),
        ("opposed", 1, "cut"),
        ("fixed", 3, "plain"),
    ],
)
def test_sequences_follow_the_target(rule, drafter, m, profile):
    assert fit(rule, drafter, m, PROFILES[profile]) > SIGNIFICANCE


@pytest.mark.parametrize("rule", ["dense", "sparse", "coupled"])
@pytest.mark.parametrize(("drafter", "m"), [("near", 2), ("opposed", 1)])
def test_the_same_test_catches_a_wrong_residual(rule, drafter, m):
    assert fit(rule, drafter, m, PROFILES["plain"], wrong_residual=True) < SIGNIFICANCE**2


def test_a_seed_fixes_the_text_under_rule_192():
    for seed in range(100):
        runs = itertools.product(["near", "opposed", "fixed"], [0, 1, 3])
        assert len({generate("coupled", *run, Profile(), seed, None) for run in runs}) == 1


def test_rule_192_is_exact_when_every_token_competes():
    logits = np.random.default_rng(0).normal(0, 0.5, (1, VOCAB)).astype(np.float32)
    key, draws = sampling.coupled_key(0, [1]), 60_000
    tokens = [sampling.coupled_round(logits, [], Profile(), key, i)[1] for i in range(draws)]
    expected = reference.distribution(logits[0]) * draws
    assert stats.chisquare(np.bincount(tokens, minlength=VOCAB), expected).pvalue > SIGNIFICANCE
