"""Compares a draft model's vocabulary with its target's."""

import re

from sdcp.models.tokenizer import Tokenizer

# How vocabularies name the ids that they reserve, as in <unused7>. <0x41> is a byte.
_RESERVED = re.compile(r"<(?!0x..>).+>|\[.+\]")


def first_difference(target: Tokenizer, draft: Tokenizer) -> int | None:
    """The lowest id that is ordinary text in one vocabulary and another token in the other.

    Added tokens may differ, and so may ids that one lacks: they only cost accepted tokens.
    """

    def is_free(tokenizer: Tokenizer, token: int) -> bool:
        return token in tokenizer.added or bool(_RESERVED.fullmatch(tokenizer.pieces[token]))

    theirs = draft.pieces
    differing = (token for token, own in target.pieces.items() if theirs.get(token, own) != own)
    return min(
        (token for token in differing if not (is_free(target, token) and is_free(draft, token))),
        default=None,
    )
