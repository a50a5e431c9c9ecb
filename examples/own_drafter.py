"""Drafts with a plain function. Usage: python own_drafter.py [TARGET]"""

import sys
from collections.abc import Sequence

import sdcp


def propose(tokens: Sequence[int], limit: int) -> Sequence[int]:
    """Guesses that what followed the last token before will follow it again."""
    for index in range(len(tokens) - 2, -1, -1):
        if tokens[index] == tokens[-1]:
            return tokens[index + 1 : index + 1 + limit]
    return []


drafter = sdcp.Source.without_model("echo", propose=propose)
with sdcp.LLM(sys.argv[1] if sys.argv[1:] else None, drafter) as llm:
    result = llm.generate("Repeat five times: the tide comes in.", sdcp.Params(max_tokens=64))
print(result.text)
print(f"{result.accepted} of {result.drafted} guesses accepted")
