"""Turns llguidance's error messages into ones that a client can be shown."""

import re

_CAUSE_CHARS = 300
_PREAMBLE = re.compile(r"^at \d+\(\d+\): failed to compile JSON schema: ")
_DUMP = re.compile(r"\n +\d+ \| |\n<state>|\n<non-verbose/>")


def cause(error: str) -> str:
    """Shortens an error of llguidance, dropping its copy of the grammar and its advice."""
    text = " ".join(_DUMP.split(_PREAMBLE.sub("", error))[0].split())
    if "coerce_one_of" in text:
        return "the branches of a oneOf must plainly exclude each other; use anyOf"
    if text.startswith("NoExtension"):
        return "no text can satisfy it"
    if len(text) > _CAUSE_CHARS:
        return f"{text[: _CAUSE_CHARS // 2]} ... {text[-_CAUSE_CHARS // 2 :]}"
    return text
