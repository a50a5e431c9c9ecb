"""Reads a call's arguments as they stream, and passes them on as JSON text. No I/O."""

import ast
import json
import warnings
from collections.abc import Callable, Collection
from typing import Any

from sdcp.frontend.chat.kinds import KINDS, OTHER_KEYS, Types, kind_of
from sdcp.frontend.chat.scanner import CUT, END, STOP, Scanner, Waits, exact, loose
from sdcp.frontend.chat.syntax import MARKS, Calls, Parameters, dumps, unmarked

Emit = Callable[[str], None]

_KEY = rf"(?P<key>[^\n{MARKS}]{{1,256}}?)"
_BARE_KEY = rf"(?P<key>[^\n\"'=:,()\[\]{{}}{MARKS}]{{1,256}}?)"
_WORDS = {word: value for value in (True, False, None) for word in (repr(value), json.dumps(value))}
_MAX_LITERAL_CHARS = 1 << 16  # for Python's parser, which needs far more memory than JSON's
_MAX_DEPTH = 100


class _Malformed(Exception):
    """The text is not what the syntax has at this place."""


def read_json(scanner: Scanner, emit: Emit, depth: int = 0) -> Waits[bool]:
    """Reads to the end of a JSON object, `depth` levels of which are open. False if it has none."""
    while found := (yield from scanner.until(rf'["{{}}\[\]<]|(?!{END})[{MARKS}]', emit)):
        if (letter := found[0]) not in '"{}[]':
            return False
        emit(scanner.take(1))
        if letter == '"':
            while found := (yield from scanner.until(rf'"|\\(?!{END}).', emit)):
                emit(scanner.take(len(found[0])))
                if found[0] == '"':
                    break
        elif not (depth := depth + (1 if letter in "{[" else -1)):
            return True
    return False


class ParameterReader:
    """Reads one call's arguments in a syntax that is not JSON. Long strings stream too."""

    def __init__(self, scanner: Scanner, calls: Calls, syntax: Parameters, types: Types) -> None:
        self._scanner, self._calls, self._syntax, self._types = scanner, calls, syntax, types

    def read(self, emit: Emit) -> Waits[None]:
        """Unless the output is cut short, what it emits is a whole object, whatever the text."""
        scanner, syntax = self._scanner, self._syntax
        between = rf"\s*(?:{loose(syntax.between)})?\s*"
        close = between + loose(syntax.close) if syntax.close.strip() else END
        assign = "|".join(loose(span.open) for span in (syntax.other, syntax.string))
        quote = rf"""(?:["']|{exact(syntax.string.close)})?"""
        named = rf"{quote}{_BARE_KEY}{quote}" if syntax.literal else _KEY
        key = rf"{between}{loose(syntax.key)}{named}(?=\s*(?:{assign}))"
        emit("{")
        comma = ""
        while not (yield from scanner.peek(close)) and (found := (yield from scanner.accept(key))):
            name = found["key"].strip().strip("\"'")
            if syntax.literal:
                yield from scanner.accept(rf"\s*{loose(syntax.other.open)}\s*")
            emit(f"{comma}{dumps(name)}: ")
            comma = ", "
            kinds = self._types.get(name, self._types.get(OTHER_KEYS, KINDS))
            yield from (self._literal(emit) if syntax.literal else self._tagged(kinds, emit))
        closed = syntax.close.strip() and (yield from scanner.accept(close))
        if closed or not scanner.text.endswith(CUT):
            emit("}")

    def _tagged(self, kinds: Collection[str], emit: Emit) -> Waits[None]:
        syntax, scanner = self._syntax, self._scanner
        span = syntax.string
        if not (yield from scanner.accept(_opening(span.open))):
            span, kinds = syntax.other, KINDS - {"string"}
            yield from scanner.accept(_opening(span.open))
        elif not syntax.needs_types:
            kinds = {"string"}
        end = self._end_of_value(span.close)
        maybe_null = rf"\s*(?:null|None)\s*{end}" if "null" in kinds else END
        if {*kinds} - {"null"} == {"string"} and not (yield from scanner.peek(maybe_null)):
            yield from self._string(end, emit)
            return
        parts: list[str] = []
        if found := (yield from scanner.until(end, parts.append)):
            scanner.take(len(found[0]))
        if found or not scanner.text.endswith(CUT):
            emit(dumps(_typed(unmarked("".join(parts)), kinds)))

    def _end_of_value(self, close: str) -> str:
        """A string may hold its closing text, which ends it only if the call goes on after that.

        Without that text it ends where all calls do, or at a line that begins a listed parameter.
        """
        syntax, calls = self._syntax, self._calls
        follow = (syntax.between + syntax.key, syntax.close, calls.tail)
        ends = [rf"{loose(close)}(?=\s*(?:{'|'.join(filter(None, map(loose, follow)))}|{END}))"]
        ends.append(rf"(?={loose(syntax.close + calls.tail)}\s*{STOP})")
        if calls.between is not None:
            ends.append(rf"(?={loose(syntax.close + calls.between)})")
        padding = close.removesuffix(close.lstrip())
        end = rf"(?:{exact(padding)})?(?:{'|'.join(ends)})"
        if syntax.key.startswith("\n") and (
            names := "|".join(map(exact, filter(None, self._types)))
        ):
            end += rf"|(?={exact(syntax.key)}(?:{names}){loose(syntax.string.open)})"
        return f"(?:{end})"

    def _string(self, end: str, emit: Emit) -> Waits[None]:
        emit('"')
        found = yield from self._scanner.until(end, lambda text: emit(dumps(text)[1:-1]))
        if found:
            self._scanner.take(len(found[0]))
        if found or not self._scanner.text.endswith(CUT):
            emit('"')

    def _literal(self, emit: Emit) -> Waits[None]:
        if (yield from self._raw_quote()):
            yield from self._string(exact(self._syntax.string.close), emit)
            return
        try:
            emit(dumps((yield from self._value(0))))
        except _Malformed:
            if not self._scanner.text.endswith(CUT):
                emit("null")

    def _raw_quote(self) -> Waits[bool]:
        quote = rf"\s*{exact(self._syntax.string.close)}"
        return self._syntax.raw_strings and bool((yield from self._scanner.accept(quote)))

    def _value(self, depth: int) -> Waits[Any]:
        """Reads a literal of JSON or Python, in which keys may be bare and strings raw."""
        scanner = self._scanner
        if depth > _MAX_DEPTH:
            raise _Malformed
        if (yield from self._raw_quote()):
            parts: list[str] = []
            if not (
                found := (yield from scanner.until(exact(self._syntax.string.close), parts.append))
            ):
                raise _Malformed
            scanner.take(len(found[0]))
            return unmarked("".join(parts))
        yield from scanner.accept(r"\s*")
        if (yield from scanner.peek("[\"']")):
            return (yield from self._quoted(depth))
        if (yield from scanner.accept(r"[\[(]")):
            items = []
            while not (yield from scanner.accept(r"\s*,?\s*[\])]")):
                yield from scanner.accept(r"\s*,")
                items.append((yield from self._value(depth + 1)))
            return items
        if (yield from scanner.accept(r"\{")):
            members = {}
            while not (yield from scanner.accept(r"\s*,?\s*\}")):
                yield from scanner.accept(r"\s*,?\s*")
                bare = yield from scanner.accept(rf"(?![\"'<]){_KEY}(?=:)")
                key = bare["key"].strip() if bare else (yield from self._value(depth + 1))
                if not (yield from scanner.accept(r"\s*:")):
                    raise _Malformed
                members[str(key)] = yield from self._value(depth + 1)
            return members
        if word := (yield from scanner.accept(rf"[^\n,()\[\]{{}}<{MARKS}]{{1,512}}")):
            return _typed(word[0].strip(), KINDS)
        raise _Malformed

    def _quoted(self, depth: int) -> Waits[str]:
        """Some templates escape nothing, so a quote ends a string only if the call goes on."""
        scanner, syntax = self._scanner, self._syntax
        triple = yield from scanner.accept("\"\"\"|'''")
        quote = triple[0] if triple else scanner.take(1)
        follow = r"[,:\]})]"
        if not depth and not syntax.raw_strings:
            member = rf"{loose(syntax.between)}\s*[\w .-]{{1,256}}{loose(syntax.other.open)}"
            onward = (self._calls.between or "", self._calls.tail)
            after = "|".join([rf"{loose(onward[0])}\s*[\w.:/-]+\(", loose(onward[1]), END])
            follow = rf"{member}|,?\s*{loose(syntax.close)}\s*(?:{after})"
        parts: list[str] = []
        end = rf"{quote}(?=\s*(?:{follow}|{END}))|\\(?!{END})."
        while found := (yield from scanner.until(end, parts.append)):
            if (taken := scanner.take(len(found[0]))) == quote:
                text = unmarked("".join(parts))
                value = _parsed(quote + text + quote, text)
                return value if isinstance(value, str) else text
            parts.append(taken)
        raise _Malformed


def _opening(text: str) -> str:
    """A pattern for the text before a value. Of white space at its end, only its own is taken."""
    return rf"\s*{loose(text)}(?:{exact(text.removeprefix(text.rstrip()))})?"


def _typed(text: str, kinds: Collection[str]) -> Any:
    """The value that a text stands for. It is itself, unless it spells one of another type."""
    value = _parsed(text.strip(), text)
    if isinstance(value, str):
        return text if "string" in kinds else value
    return value if kind_of(value) in kinds or "string" not in kinds else text


def _parsed(text: str, otherwise: str) -> Any:
    """Reads JSON, or a literal of Python: templates write values both ways."""
    if text in _WORDS:
        return _WORDS[text]
    for parse in (json.loads, _python):
        try:
            return json.loads(json.dumps(parse(text), allow_nan=False))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return otherwise


def _python(text: str) -> Any:
    if len(text) > _MAX_LITERAL_CHARS or not text.startswith(("{", "[", "'", '"')):
        raise ValueError
    with warnings.catch_warnings(action="ignore"):  # of unknown escapes
        return ast.literal_eval(text)
