"""Holds the scores of a prompt's tokens against rows of logits."""

import numpy as np
from scipy.special import log_softmax


def scores_of(generation):
    return generation.prompt_logprobs, generation.prompt_ranks


def assert_entries(entries, ranks, prompt, rows, top, tolerance=1e-5):
    """Tokens whose logits are within the tolerance of each other may come in either order."""
    wanted = log_softmax(np.asarray(rows, np.float64), axis=1)
    for entry, rank, token, row in zip(entries, ranks, prompt[1:], wanted, strict=True):
        pairs = np.frombuffer(entry, "<u4,<f4")
        assert pairs["f0"][0] == token
        assert np.abs(pairs["f1"] - row[pairs["f0"]]).max() <= tolerance
        assert np.abs(pairs["f1"] - [row[token], *-np.sort(-row)[:top]]).max() <= tolerance
        assert (row > row[token] + tolerance).sum() < rank <= (row >= row[token] - tolerance).sum()


def assert_scores(generation, *arguments, **options):
    assert_entries(*scores_of(generation), *arguments, **options)
