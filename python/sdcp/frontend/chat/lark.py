"""Writes rules of llguidance's Lark syntax for a model's fixed text.

Its lexer takes the longest lexeme and never backs out of one. So fixed text is cut into lexemes of
which none begins another that could stand at the same place, and free text ends in a lazy lexeme
or at a special token.
"""

import re
from collections.abc import Mapping

from sdcp.frontend.chat.syntax import ID, INDEX, MARK, MARKS, dumps

ANY = "/(?s:.*)/"

# JSON's own lexemes come first, since a JSON answer may begin as a call does.
_LEXEME = re.compile(
    rf'"[^"{MARKS}]*"|[:,] |</?[\w|:]+>?|\[/?[A-Z_]+\]|[\w{ID}{INDEX}]+|.', re.DOTALL
)
_VARIABLE = {ID: "[a-zA-Z0-9]{9}", INDEX: "[0-9]{1,4}"}


class Lark:
    """A grammar in the making. `tokens` has the id of each mark.

    With `forcing`, text that must come has to come in its usual tokens. llguidance then spells out
    the start that two added tokens share, so that neither can be used.
    """

    def __init__(self, tokens: Mapping[str, int], forcing: bool) -> None:
        self._head = "" if forcing else '%llguidance {"no_forcing": true}\n'
        self._tokens = tokens
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def text(self, start: str) -> str:
        return self._head + "".join(
            f"{name}: {body}\n" for name, body in {"start": start, **self._rules}.items()
        )

    def rule(self, body: str, options: str = "") -> str:
        """The name of a rule with this body. Equal ones are written once."""
        if (name := self._names.get((body, options))) is None:
            name = self._names[body, options] = f"r{len(self._rules)}"
            self._rules[name + options] = body
        return name

    def terminal(self, body: str) -> str:
        """The name of a lexeme, which is a regular expression."""
        if (name := self._names.get((body, "terminal"))) is None:
            name = self._names[body, "terminal"] = f"T{len(self._rules)}"
            self._rules[name] = body
        return name

    def reserve(self) -> str:
        """The name of a rule that `define` completes, so that it can refer to itself."""
        self._rules[name := f"r{len(self._rules)}"] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body

    def fixed(self, text: str) -> str:
        return " ".join(map(self._lexeme, _LEXEME.findall(text)))

    def marks(self, but: str) -> str:
        """Any one of the marks that are not in the text `but`. It is "" if there is none."""
        tokens = [str(token) for mark, token in self._tokens.items() if mark not in but]
        return f"<[{','.join(tokens)}]>" if tokens else ""

    def ended(self, body: str, close: str) -> str:
        """Text that matches the regular expression `body`, up to the first `close`, and that."""
        mark = MARK.search(close)
        plain, rest = (close[: mark.start()], close[mark.start() :]) if mark else (close, "")
        lexeme = self.terminal(f"({body}) {dumps(plain)}" if plain else body)
        return f"{lexeme} {self.fixed(rest)}" if mark else self.rule(lexeme, "[lazy]")

    def _lexeme(self, text: str) -> str:
        if text in self._tokens:
            return f"<[{self._tokens[text]}]>"
        if ID not in text and INDEX not in text:
            return dumps(text)
        parts = filter(None, re.split(f"([{ID}{INDEX}])", text))
        return self.terminal(
            " ".join(f"/{_VARIABLE[p]}/" if p in _VARIABLE else dumps(p) for p in parts)
        )
