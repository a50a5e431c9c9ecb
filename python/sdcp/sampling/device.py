"""Applies a rule to logits that stay on a device, and fetches only the rows that it must.

The rule runs on stand-in rows, in which a row's top logits are real and the rest are made up. A
row is fetched, and the rule run again, where what is made up could have changed the outcome.
So the verdict is that of the full rows, but for sums that round differently, by about 1e-6. The
ceilings are loose: at temperature 1, rule 192 still fetches a good part of the rows, unless the
engine has applied that rule itself.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sdcp.engine.base import Coupling, DeviceLogits
from sdcp.protocol.codes import Rule
from sdcp.protocol.messages import Sampling

# Far more than the rounding by which two sums of a row's weights differ.
_NUCLEUS_MARGIN = 1e-4
_MOST = 2**31 - 1

Apply = Callable[[NDArray[np.float32]], tuple[int, int]]


def coupling_of(key: bytes, prompt_tokens: int, profile: Sampling) -> Coupling | None:
    """What an engine needs for rule 192. None without a key, or where the argmax is certain."""
    temperature, top_p = profile.get("temperature_milli", 1000), profile.get("top_p_milli", 1000)
    top_k = profile.get("top_k", 0)
    if not (key and top_p and 0 < temperature <= _MOST):
        return None
    return Coupling(key, prompt_tokens, temperature, min(top_k, _MOST), top_p)


def decide(
    logits: DeviceLogits,
    rule: int,
    proposed: list[int],
    profile: Sampling,
    coupling: Coupling | None,
    apply: Apply,
) -> tuple[int, int]:
    """Returns what `apply` would give for the real rows. Its draws must be the same each time."""
    best, confidence = logits.best()
    if math.isnan(sum(confidence.tolist())):  # on so few values, lists are faster than numpy
        return apply(np.asarray(logits))  # which names what is wrong
    tokens = best.tolist() if rule == Rule.GREEDY else None
    if coupling is not None and hasattr(logits, "coupled"):
        tokens = logits.coupled(coupling)
    if tokens is not None:
        accepted = 0
        while accepted < len(proposed) and tokens[accepted] == proposed[accepted]:
            accepted += 1
        return accepted, tokens[accepted]

    rows, settled, whole_vocabulary = _stand_ins(logits, rule, profile)
    ids = logits.top()[0]

    def holds(position: int, token: int, last: bool) -> bool:
        # Rule 192: a real logit that beats the ceilings beats what lies under them. Rule 2: the
        # rest has its true weight, so a real logit has its true probability; but the last token
        # of a round is drawn from the whole row.
        provable = whole_vocabulary and (rule == Rule.COUPLED or not last)
        return settled[position] or (provable and token in ids[position])

    while True:  # each turn but the last settles a row
        accepted, extra = apply(rows)
        emitted = enumerate([*proposed[:accepted], extra])
        doubtful = next((at for at, token in emitted if not holds(at, token, at == accepted)), None)
        if doubtful is None:
            return accepted, extra
        rows[doubtful], settled[doubtful] = np.asarray(logits[doubtful]), True


def _stand_ins(
    logits: DeviceLogits, rule: int, profile: Sampling
) -> tuple[NDArray[np.float32], list[bool], bool]:
    """Returns the stand-in rows, which of them are exact, and whether the profile cuts nothing."""
    temperature = profile.get("temperature_milli", 1000) / 1000
    top_p = profile.get("top_p_milli", 1000) / 1000
    top_k = profile.get("top_k", 0) if temperature and top_p else 1
    ids, values = logits.top()
    above = values > values[:, -1:]  # a logit that ties with the last may tie with the rest
    settled = values[:, -1] == -np.inf
    cuts_by_rank = 0 < top_k < logits.vocab or not (temperature and top_p)
    whole_vocabulary = not cuts_by_rank and top_p == 1
    if cuts_by_rank:
        rows = np.full((len(logits), logits.vocab), -np.inf, np.float32)
        settled |= above.sum(axis=1) >= top_k
    elif whole_vocabulary and rule == Rule.COUPLED:
        rows = logits.rest_ceiling()
    else:
        level = logits.rest_level(temperature)
        rows = level[:, None].repeat(logits.vocab, axis=1)
        if top_p < 1:
            peak = values[:, 0].astype(np.float64)
            weights = np.exp((values - peak[:, None]) / temperature)
            rest = np.exp((level - peak) / temperature) * (logits.vocab - ids.shape[1])
            share = (weights * above).sum(axis=1) / (weights.sum(axis=1) + rest)
            settled |= share >= top_p + _NUCLEUS_MARGIN
    np.put_along_axis(rows, ids, values, axis=1)
    return rows, settled.tolist(), whole_vocabulary
