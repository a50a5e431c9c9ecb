"""Text that arrives in pieces, for parsers that are generators: they yield to wait for more."""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

import regex

from sdcp.frontend.chat.syntax import ID, INDEX, atoms

T = TypeVar("T")
Waits = Generator[None, None, T]
Match = regex.Match[str]

# The last character of all output: the model ended it, or it was cut short.
STOP, CUT = "\udffe", "\udfff"
END = f"[{STOP}{CUT}]"


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> regex.Pattern[str]:
    """Optional white space is bounded: models loop on it, and each piece begins a match anew."""
    return regex.compile(pattern.replace(r"\s*", r"\s{0,64}+"), regex.DOTALL)


def exact(text: str) -> str:
    return regex.escape(text)


@lru_cache(maxsize=1024)
def loose(text: str) -> str:
    """A pattern for fixed text with any white space between its atoms, but none around it."""
    variable = {ID: r"[\w.:-]*", INDEX: r"\d+"}
    return r"\s*".join(variable.get(a) or exact(a) for a in atoms(text) if not a.isspace())


class Scanner:
    """The unread output. A parser waits at it until the text decides what comes next."""

    def __init__(self) -> None:
        self.text = ""

    @property
    def ended(self) -> bool:
        return self.text in (STOP, CUT)

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def peek(self, pattern: str, final: bool = False) -> Waits[Match | None]:
        """Matches at the start, once the text decides it. A `final` pattern's match cannot grow."""
        compiled = _compiled(pattern)
        while found := compiled.match(self.text, partial=True):
            if self.text.endswith((STOP, CUT)):
                return None if found.partial else found
            if not found.partial and (final or found.end() < len(self.text)):
                return found
            yield
        return None

    def accept(self, pattern: str, final: bool = False) -> Waits[Match | None]:
        """Like `peek`, and reads past the match."""
        if found := (yield from self.peek(pattern, final)):
            self.take(found.end())
        return found

    def until(self, pattern: str, emit: Callable[[str], None]) -> Waits[Match | None]:
        """Emits the text up to a match, as soon as that is safe. None: the output has ended."""
        compiled = _compiled(f"{pattern}|(?P<end>{END})" if pattern else f"(?P<end>{END})")
        while True:
            found = compiled.search(self.text, partial=True)
            if passed := self.take(found.start() if found else len(self.text)):
                emit(passed)
            if found and not found.partial:
                return None if found["end"] else found
            yield
