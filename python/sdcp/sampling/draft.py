"""One more token for a draft, with what its rule makes a proposal carry."""

import struct
from random import Random

import numpy as np
from numpy.typing import NDArray

from sdcp._native import sampling
from sdcp.drafter.session import Draft, DraftSession
from sdcp.engine.base import DeviceLogits, Logits
from sdcp.protocol.codes import Rule
from sdcp.sampling import grammar as guiding


def pick(seat: DraftSession, draft: Draft, logits: Logits, random: Random) -> float:
    """Appends the model's choice, and returns its confidence. Raises BadLogits."""
    rule = seat.contract["rule"]
    if not isinstance(logits, np.ndarray):
        (best,), (softmax,) = logits.best()
        usable = softmax > 0 and best < (seat.vocab or logits.vocab) and not seat.adjusts_logits
        if usable and rule == Rule.GREEDY:
            draft.tokens.append(int(best))
            return float(softmax)
        dense = rule == Rule.SPECULATIVE and not seat.sparse_top
        logits = _top_only(logits) if usable and not dense else np.asarray(logits)
    width = seat.vocab or len(logits)
    logits = logits[:width]  # ids that the target lacks are cut before sampling, never after
    if seat.penalties is not None:
        seat.penalties.apply(logits, seat.output, draft.tokens)
    if (allowed := guiding.allowed(seat, draft.tokens)) is not None:
        logits = logits[: len(allowed)]
        np.copyto(logits, -np.inf, where=~allowed[: len(logits)])
    if rule == Rule.GREEDY:
        token, confidence = sampling.draft_greedy(logits)
    elif rule == Rule.COUPLED:
        index = len(seat.output) + len(draft.tokens)
        token, confidence = sampling.draft_coupled(logits, seat.profile, seat.key, index)
    elif seat.sparse_top:
        token, confidence, sparse_row = sampling.draft_sparse(
            logits, seat.profile, random.random(), seat.sparse_top
        )
        draft.sparse_rows.append(sparse_row)
    else:
        row = np.empty(width, np.float32)
        token, confidence = sampling.draft_dense(logits, seat.profile, random.random(), row)
        draft.dense_rows.append(row)
    draft.tokens.append(token)
    return confidence


def _top_only(logits: DeviceLogits) -> NDArray[np.float32]:
    """A draft from a row cut to its top keeps the output exact: a sparse row reports the cut."""
    row = np.full(logits.vocab, -np.inf, np.float32)
    ids, values = logits.top()
    row[ids] = values
    return row


def certain(seat: DraftSession, tokens: list[int]) -> Draft:
    draft = Draft()
    for token in tokens:
        add_certain(seat, draft, token)
    return draft


def add_certain(seat: DraftSession, draft: Draft, token: int) -> None:
    """Appends a token that was not sampled. Under rule 2 its row is one-hot."""
    draft.tokens.append(token)
    if seat.contract["rule"] != Rule.SPECULATIVE:
        return
    if seat.sparse_top:
        draft.sparse_rows.append(struct.pack("<IIf", 1, token, 1.0))
    else:
        assert seat.vocab is not None
        draft.dense_rows.append(np.zeros(seat.vocab, np.float32))
        draft.dense_rows[-1][token] = 1.0
