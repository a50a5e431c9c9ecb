"""Keeps drafts within a session's grammar. The verifier enforces it, so this is only for speed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sdcp.drafter.session import DraftSession
from sdcp.grammar.constraint import GrammarFailed


def allowed(seat: DraftSession, drafted: Sequence[int]) -> NDArray[np.bool_] | None:
    """None where the drafter knows of no constraint."""
    if seat.constraint is None:
        return None
    try:
        return seat.constraint.allowed(seat.output, drafted)
    except GrammarFailed:
        seat.constraint = None
        return None


def forced(seat: DraftSession, drafted: Sequence[int]) -> int | None:
    """The next token, if the grammar leaves no choice and the proposal has room for it."""
    if _is_over(seat, drafted) or (mask := allowed(seat, drafted)) is None:
        return None
    return int(mask.argmax()) if np.count_nonzero(mask) == 1 else None


def conform(
    seat: DraftSession, guess: Sequence[int], chances: Sequence[float]
) -> tuple[list[int], list[float]]:
    """As much of a guess as the grammar allows, and then what it forces, with their chances."""
    if seat.constraint is None:
        return list(guess), list(chances)
    tokens: list[int] = []
    revised: list[float] = []
    while not _is_over(seat, tokens):
        at = len(tokens)
        if (token := forced(seat, tokens)) is not None:
            if at < len(guess) and guess[at] != token:
                guess = ()
            tokens.append(token)
            revised.append(1.0)
            continue
        mask = allowed(seat, tokens)
        if at >= len(guess) or mask is None or guess[at] >= len(mask) or not mask[guess[at]]:
            break
        tokens.append(guess[at])
        revised.append(chances[at])
    return tokens, revised


def _is_over(seat: DraftSession, drafted: Sequence[int]) -> bool:
    return len(drafted) >= seat.limit or (bool(drafted) and drafted[-1] in seat.contract["stop"])
