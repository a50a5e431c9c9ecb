"""Writes a client's choices, regular expression or grammar in Lark. Each raises BadParameter."""

import json
from collections.abc import Sequence

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from sdcp.errors import one_line
from sdcp.frontend.params import BadParameter, check_text
from sdcp.grammar.schemas import MAX_GRAMMAR_CHARS

MAX_GBNF_RULES = 1024  # converting takes a time that can grow with their square


def from_choices(choices: Sequence[str]) -> str:
    if not choices:
        raise BadParameter("grammar", "needs at least one choice")
    # Lark takes JSON's strings, but no bare DEL.
    texts = (json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") for text in choices)
    return f"start: CHOICE\nCHOICE: {' | '.join(texts)}"


def from_regex(pattern: str) -> str:
    check_text("grammar", pattern, MAX_GRAMMAR_CHARS)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # which the converter would drop
        raise BadParameter("grammar", "ends in a backslash that escapes nothing")
    return f"start: /{regex_to_lark(pattern)}/" if pattern else 'start: ""'


def from_grammar(text: str) -> str:
    """Takes Lark, or GBNF."""
    check_text("grammar", text, MAX_GRAMMAR_CHARS)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if is_lark_syntax(_without_indents(text)):
        return text
    if text.count("::=") > MAX_GBNF_RULES:
        raise BadParameter("grammar", f"may have at most {MAX_GBNF_RULES} rules of GBNF")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # the converter raises nothing more specific
        complaint = f"is neither Lark with a rule `start` nor GBNF: {one_line(error)}"
        raise BadParameter("grammar", complaint) from None


def _without_indents(text: str) -> str:
    """Spares the library's test its quadratic time on many blank lines."""
    return "\n".join(filter(None, map(str.strip, text.split("\n"))))
