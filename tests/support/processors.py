"""The distributions that transformers' own processors give, and a test of fit against them."""

import numpy as np
import torch
from scipy.stats import kstest
from transformers import generation

from tests.support.tiny_models import reference_logits


def processors(prompt, stop, temperature=0, top_k=0, top_p=1, min_p=0, **asked):
    """In the order of transformers' `generate`. `bad_words` are lists of tokens."""
    steps = generation.LogitsProcessorList()
    if penalty := asked.get("repetition_penalty"):
        steps.append(generation.RepetitionPenaltyLogitsProcessor(penalty))
    if words := asked.get("bad_words"):
        steps.append(generation.NoBadWordsLogitsProcessor(words, list(stop)))
    if least := asked.get("min_tokens"):
        steps.append(generation.MinNewTokensLengthLogitsProcessor(len(prompt), least, list(stop)))
    if allowed := asked.get("allowed_token_ids"):
        steps.append(generation.PrefixConstrainedLogitsProcessor(lambda *_: allowed, 1))
    if temperature:
        steps.append(generation.TemperatureLogitsWarper(float(temperature)))
        steps += [generation.TopKLogitsWarper(top_k)] if top_k else []
        steps += [generation.TopPLogitsWarper(top_p)] if top_p < 1 else []
        steps += [generation.MinPLogitsWarper(min_p)] if min_p else []
    return steps


def processed(rows, prompt, output, stop, **asked):
    """The rows from which `output` was drawn, after the processors."""
    steps, tokens = processors(prompt, stop, **asked), torch.tensor([[*prompt, *output]])
    return np.concatenate(
        [
            steps(tokens[:, : len(prompt) + at], torch.tensor(row[None])).numpy()
            for at, row in enumerate(rows)
        ]
    )


def processed_logits(folder, prompt, output, stop, **asked):
    rows = reference_logits(folder, [*prompt, *output[:-1]])[len(prompt) - 1 :]
    return processed(rows, prompt, output, stop, **asked)


def p_value(tokens, probs, rival):
    """How well the tokens fit `probs`, which has a row for each, given the tokens before it.

    Each token is mapped to a random point in its share of the row's cumulative distribution. If
    they fit, the points are independent and uniform. A row is ordered by its ratio to `rival` and
    then by probability, so that a lean towards the rival or towards likely tokens shows.
    """
    random, points = np.random.default_rng(0), []
    for token, row, other in zip(tokens, probs, rival, strict=True):
        order = np.lexsort((row, np.log((row + 1e-30) / (other + 1e-30)).round(2)))
        before = row[order[: np.flatnonzero(order == token)[0]]].sum()
        points.append(before + random.random() * row[token])
    return kstest(points, "uniform").pvalue
