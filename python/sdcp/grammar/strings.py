"""What a string's `format` and `pattern` ask, in terms that llguidance can enforce."""

import re

ENFORCED_FORMATS = {
    *("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
}
_OTHER_STANDARD_FORMATS = {
    *("uri-reference", "uri-template", "iri", "iri-reference", "idn-email", "idn-hostname"),
    *("json-pointer", "relative-json-pointer", "regex"),
}
# These say what a string is for or how to show it, or they describe numbers.
_ANNOTATING_FORMATS = {
    *("", "path", "file-path", "directory-path", "new-path", "socket-path", "file", "binary"),
    *("password", "string", "text", "textarea", "multiline", "html", "markdown", "commonmark"),
    *("enum", "float", "double", "int", "uint", "integer", "number", "boolean"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64, 128)),
}
_HEX = "[0-9a-fA-F]"
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
FORMAT_PATTERNS = {
    "byte": _BASE64,
    "base64": _BASE64,
    **{
        f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for n in range(1, 9)
    },
}

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_QUANTIFIERS = ("*", "+", "?", "{")


def is_annotation(name: str, beside_pattern: bool) -> bool:
    """Whether a format forbids nothing. Beside a pattern, a generator's own only names that."""
    standard = name in ENFORCED_FORMATS or name in _OTHER_STANDARD_FORMATS
    return name in _ANNOTATING_FORMATS or (beside_pattern and not standard)


def without_look_around(pattern: str) -> str:
    """The pattern without its look-arounds and word boundaries. It matches all that it did."""
    kept, depth, dropped = [], 0, False
    for token in _TOKEN.findall(pattern):
        if depth:
            depth += token.startswith("(") - (token == ")")
        elif token.startswith("(?"):
            depth, dropped = 1, True
        elif token in (r"\b", r"\B"):
            dropped = True
        else:
            # A quantifier of what was dropped must not pass to the item before.
            kept.append(f"(){token}" if dropped and token in _QUANTIFIERS else token)
            dropped = False
    return pattern if depth else "".join(kept)
