"""How a model writes its thinking, its answer and its tool calls: the fixed text around each.

In that text and in a model's output, a special token is one surrogate character, its *mark*.
Decoded text has no surrogates, so a model that quotes a special token's name cannot forge it.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")

ID, INDEX = "\x00", "\x01"  # stand in fixed text for a call's id, and for its number
FIRST_MARK = 0xD800
MARKS = r"\ud800-\udfff"  # a range, for a regular expression
MARK = re.compile(f"[{MARKS}]")
_TAG = rf"<[^<>\s{ID}{INDEX}]+>|\[/?[A-Z_]+\]|[{MARKS}]"
_ATOM = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_IS_TAG = re.compile(_TAG).fullmatch


def atoms(text: str) -> list[str]:
    """Splits fixed text into tags, words and single characters."""
    return _ATOM.findall(text)


def is_tag(atom: str) -> bool:
    return _IS_TAG(atom) is not None


def is_marked(text: str) -> bool:
    return MARK.search(text) is not None


def unmarked(text: str) -> str:
    """The text without special tokens, which show as nothing."""
    return text if text.isascii() else MARK.sub("", text)


def dumps(value: object) -> str:
    """JSON as templates write it. For a string that is also a literal of Lark."""
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Span:
    """The text before and after a part of the output."""

    open: str = ""
    close: str = ""


@dataclass(frozen=True)
class Parameters:
    """Arguments that are no JSON object: `open P between P close`, each P `key KEY VALUE`.

    A value stands inside `string` or `other`. If `other` has no closing text, values are literals
    that end by themselves, as in Python.
    """

    open: str
    key: str
    string: Span
    other: Span
    between: str
    close: str
    sorted: bool = False  # by key, and not as in the schema

    @property
    def literal(self) -> bool:
        return not self.other.close.strip()

    @property
    def raw_strings(self) -> bool:
        """Whether strings stand as they are, without escapes."""
        return self.string.close not in ('"', "'")

    @property
    def needs_types(self) -> bool:
        """Whether only the schema tells the string "7" from the number."""
        return self.string == self.other

    def write(self, arguments: Mapping[str, Any]) -> str:
        members = []
        for key, value in arguments.items():
            text, span = dumps(value), self.other
            if isinstance(value, str) and self.raw_strings:
                text, span = value, self.string
            members.append(self.key + key + span.open + text + span.close)
        return self.open + self.between.join(members) + self.close


@dataclass(frozen=True)
class Calls:
    """A turn's tool calls: `head NAME middle ARGUMENTS between NAME middle ARGUMENTS tail`."""

    head: str
    middle: str
    between: str | None  # None if a turn has only one call
    tail: str
    parameters: Parameters | None = None  # None if the arguments are a JSON object
    other_opener: str = ""  # which some of a family's models write

    @cached_property
    def object_head(self) -> str:
        """The end of `head` from its brace on, if a call is a JSON object that holds the name."""
        found = re.search(r'\{[^}]*"\Z', self.head)
        return found[0] if found else ""

    @cached_property
    def bare(self) -> bool:
        """Whether no marker comes before the first call, which can then only begin the answer."""
        return not self.head.removesuffix(self.object_head).strip("[ \n")

    @cached_property
    def opener(self) -> str:
        """The text that begins calls in the middle of an answer, if any does."""
        if self.bare:
            return "" if self.head.strip() else (self.between or "").strip()
        first = atoms(self.head.lstrip())[0]
        return first if is_tag(first) else self.head.removesuffix(self.object_head).strip()

    @cached_property
    def openers(self) -> dict[str, str]:
        """Each text that begins calls, with the rest of `head`. Models may forget the first."""
        rest = "" if self.bare else self.head.lstrip().removeprefix(self.opener)
        found = {self.opener: rest, self.other_opener: rest}
        inner = re.match(rf"\s*(<\w+=\Z|{_TAG})", rest)
        if inner and inner[1] in (self.between or ""):
            found[inner[1]] = rest[inner.end() :]
        return {opener: after for opener, after in found.items() if opener}

    @cached_property
    def middles(self) -> tuple[str, ...]:
        """`middle`, and the same without an id that has a tag of its own: models often omit it."""
        return (*dict.fromkeys([self.middle, re.sub(f"(?:{_TAG}){ID}", "", self.middle)]),)

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """The text of these names with their arguments."""
        bodies = []
        for name, arguments in calls:
            if self.parameters is not None and isinstance(arguments, Mapping):
                bodies.append(name + self.middle + self.parameters.write(arguments))
            else:
                bodies.append(name + self.middle + dumps(arguments))
        between = self.tail + self.head if self.between is None else self.between
        return (
            (self.head + between.join(bodies) + self.tail).replace(ID, "0" * 9).replace(INDEX, "0")
        )


@dataclass(frozen=True)
class Channels:
    """The markers of gpt-oss's Harmony format: `start ROLE channel NAME message TEXT end`."""

    start: str = "<|start|>"
    channel: str = "<|channel|>"
    constrain: str = "<|constrain|>"
    message: str = "<|message|>"
    end: str = "<|end|>"
    finals: tuple[str, ...] = ("<|return|>", "<|call|>")  # these end the turn


@dataclass(frozen=True)
class Syntax:
    """The parts of a turn: `thinking`, then `answer`, then `calls`. Or else it has `channels`."""

    thinking: Span
    thinks: bool  # if not, there is no sign that the model can, and a grammar does not let it
    answer: Span = Span()
    answer_after_thinking: Span = Span()
    calls: Calls | None = None
    channels: Channels | None = None


def texts_of(part: object) -> Iterator[str]:
    """All the fixed text in a part of a syntax."""
    if isinstance(part, str):
        yield part
    elif isinstance(part, tuple) or is_dataclass(part):
        inner = part if isinstance(part, tuple) else (getattr(part, f.name) for f in fields(part))
        for each in inner:
            yield from texts_of(each)


def rewritten(part: T, change: Callable[[str], str]) -> T:
    """A copy of a part of a syntax, with `change` applied to all its fixed text."""
    result: Any = part
    if isinstance(part, str):
        result = change(part)
    elif isinstance(part, tuple):
        result = tuple(rewritten(each, change) for each in part)
    elif is_dataclass(part) and not isinstance(part, type):
        inner = {f.name: rewritten(getattr(part, f.name), change) for f in fields(part)}
        result = replace(part, **inner)
    return result  # type: ignore[no-any-return]
