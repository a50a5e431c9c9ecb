"""Turns a JSON schema into part of a Lark grammar."""

import json

from sdcp.grammar.errors import BadGrammar
from sdcp.grammar.reader import read
from sdcp.grammar.tree import Json, render

__all__ = ["MAX_GRAMMAR_CHARS", "BadGrammar", "json_part", "rule_of"]

MAX_GRAMMAR_CHARS = 128 << 10

# With no choice of whitespace a model cannot get lost in it, and whole keys are forced.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def json_part(schema: object, strict: bool = True) -> str:
    """The schema as the right side of a Lark rule, with only the definitions that it uses.

    A keyword that is never enforced is refused, or without `strict` left out. What
    `relax.enforceable` returns has none, and is known to compile.
    """
    return rule_of(render(read(schema, strict)))


def rule_of(rendered: Json) -> str:
    """The right side of a Lark rule for what `tree.render` wrote."""
    try:
        kept = {**rendered, "x-guidance": _LAYOUT}
        text = json.dumps(kept, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise BadGrammar(f"is not JSON: {error}") from None
    if len(f"start: %json {text}") > MAX_GRAMMAR_CHARS:
        raise BadGrammar(f"is over {MAX_GRAMMAR_CHARS} characters, not counting annotations")
    return f"%json {text}"
