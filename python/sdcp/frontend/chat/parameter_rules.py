"""Grammar rules for arguments that are no JSON object, from a schema that `enforceable` made.

They may allow less than the schema does, but never more.
"""

import re
from collections.abc import Mapping, Set
from typing import Any

from llguidance import regex_to_lark

from sdcp.frontend.chat.kinds import KINDS, kinds_of, referred
from sdcp.frontend.chat.lark import ANY, Lark
from sdcp.frontend.chat.syntax import Parameters, dumps, is_marked, unmarked
from sdcp.frontend.request import Json
from sdcp.grammar.schemas import BadGrammar, json_part

_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", "$defs"}
_ARRAY_KEYS = {"type", "items", "minItems", "maxItems"}
_KEY = r"/[\w][\w.-]{0,63}/"
_BARE_KEY = re.compile(r"(?!\s)[^\n\"'<>=:,()\[\]{}]{1,256}(?<!\s)")
_TAGGED_KEY = re.compile(r"(?![\s'])[^\n<>\"]{1,256}(?<![\s'])")
_MAX_DEPTH = 8  # of a string's alternatives
_MAX_COUNTED_ITEMS = 64

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"[0-9]{2}(0[48]|[2468][048]|[13579][26])|2000"
_DATE = rf"([1-9][0-9]{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,30}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,6}}"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUPS = rf"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?"
_URI_TEXT = rf"([a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_PERIOD = "([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
# llguidance has these only inside JSON's quotes.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)(T{_PERIOD})?"
    f"|T{_PERIOD}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": rf"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//({_HOST}(:[0-9]+)?)?(/({_URI_TEXT}|/)*)?"
    rf"|{_URI_TEXT}({_URI_TEXT}|/)*)(\?({_URI_TEXT}|[/?])*)?(#({_URI_TEXT}|[/?])*)?",
}
# Where only the schema tells types apart, a string must not be read as another that it allows.
_SCALARS = {"null": "null|None", "boolean": "true|True|false|False", "number": "-?[0-9][0-9.eE+-]*"}
_BRACKETS = {"array": r"\[([^A-Za-z]|[tfnTFNbruBRU])", "object": r"\{"}
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}


class ParameterRules:
    """Adds the rules for one tool's arguments to a grammar. Raises BadGrammar."""

    def __init__(self, lark: Lark, syntax: Parameters, root: Json, strict: bool) -> None:
        self._lark, self._syntax, self._root, self._strict = lark, syntax, root, strict
        self._references: dict[str, str] = {}

    def arguments(self) -> str:
        if self._strict and (others := self._root.keys() - _OBJECT_KEYS):
            raise BadGrammar(
                f"uses {min(others)} at #, which this model's syntax for calls cannot enforce"
            )
        lark, syntax = self._lark, self._syntax
        members = self._members(self._root)
        return lark.rule(f"{lark.fixed(syntax.open)} {members} {lark.fixed(syntax.close)}")

    def _members(self, schema: Json) -> str:
        """An object's members in the schema's order. Unlisted ones only if it lists none."""
        lark, syntax = self._lark, self._syntax
        between, others = lark.fixed(syntax.between), schema.get("additionalProperties", True)
        required = schema.get("required", [])
        listed = schema.get("properties", {})
        listed = listed | {key: others for key in required if key not in listed}
        if not listed:
            if not kinds_of(others, self._root):
                return ""
            any_key = lark.terminal(_KEY)
            member = lark.rule(f"{lark.fixed(syntax.key)} {any_key} ({self._assigned(others)})")
            return f"({member} ({between} {member})*)?"
        first = later = ""  # the members from here on: as the first ones, and after another
        for key in reversed(sorted(listed, key=str.lower) if syntax.sorted else listed):
            fits = (_BARE_KEY if syntax.literal else _TAGGED_KEY).fullmatch(key)
            value = self._assigned(listed[key]) if fits else ""
            if not value and key in required:
                raise BadGrammar(f"requires {dumps(key)}, which this model's calls cannot hold")
            if not value:
                continue
            member = lark.rule(f"{lark.fixed(syntax.key + key)} ({value})") + f" {later}"
            skip_first, skip_later = ("", "") if key in required else (f" | {first}", f" | {later}")
            if between:
                first = lark.rule(member + skip_first)
            later = lark.rule(f"{between} {member}{skip_later}")
            first = first if between else later
        return first

    def _assigned(self, schema: Any) -> str:
        """What follows a key, or "" if no value is allowed."""
        lark, syntax = self._lark, self._syntax
        if syntax.literal:
            value = self._literal(schema)
            return value and f"{lark.fixed(syntax.other.open)} {value}"
        ways, others = [], kinds_of(schema, self._root) - {"string"}
        if text := self._text(schema):
            if syntax.needs_types and schema in (True, {}):
                others = frozenset()
            elif syntax.needs_types and others:
                text = f"({text}) & ~{self._lookalikes(others)}"
            ways.append(f"{lark.fixed(syntax.string.open)} {self._ended(text)}")
        if others:
            before, after = lark.fixed(syntax.other.open), lark.fixed(syntax.other.close)
            ways.append(f"{before} ({self._json(schema, others)}) {after}")
        return " | ".join(ways)

    def _lookalikes(self, kinds: Set[str]) -> str:
        """Strings that are read as values of these types, or that hide them from the lexer."""
        after = rf"(\s*|\x{{{ord(unmarked(self._syntax.other.close)[:1] or ' '):x}}}(?s:.*))"
        ways = [f"({_SCALARS[kind]}){after}" for kind in sorted(kinds & _SCALARS.keys())]
        ways += [f"{_BRACKETS[kind]}(?s:.*)" for kind in sorted(kinds & _BRACKETS.keys())]
        return f"/\\s*({'|'.join(ways)})/"

    def _ended(self, text: str) -> str:
        """A raw string that matches `text`, and its closing text."""
        syntax, close = self._syntax, self._syntax.string.close
        # The reader would end the string at any of these.
        ends = [] if (is_free := text == ANY) else [close.lstrip()]
        if self._strict and not syntax.literal:
            ends += [syntax.close.strip(), syntax.key * syntax.key.startswith("\n")]
        if spelt := " | ".join(dumps(end) for end in ends if end and not is_marked(end)):
            text = f"({text}) & ~({ANY} ({spelt}) {ANY})"
        return self._lark.ended(text, close.lstrip() if is_free else close)

    def _literal(self, schema: Any) -> str:
        """A value that ends by itself. Raw strings and bare keys go to any depth."""
        lark, syntax = self._lark, self._syntax
        if not (kinds := kinds_of(schema, self._root)):
            return ""
        if not syntax.raw_strings:
            return lark.rule(self._json(schema, kinds))
        schema = {} if schema is True else schema
        if not schema or schema.keys() == {"$ref"}:
            return self._recursive(schema)
        if schema.keys() == {"anyOf"}:
            return lark.rule(" | ".join(filter(None, map(self._literal, schema["anyOf"]))))
        ways, rest = [], {*kinds} - {"string"}
        if text := self._text(schema):
            ways.append(f"{lark.fixed(syntax.string.close)} {self._ended(text)}")
        if "object" in rest and schema.keys() <= _OBJECT_KEYS:
            rest.remove("object")
            ways.append(f'"{{" {self._members(schema)} "}}"')
        if "array" in rest and schema.keys() <= _ARRAY_KEYS and (items := self._items(schema)):
            rest.remove("array")
            ways.append(f'"[" {items} "]"')
        if rest:  # as JSON, which is read too
            ways.append(self._json(schema, rest))
        return lark.rule(" | ".join(ways)) if ways else ""

    def _recursive(self, schema: Json) -> str:
        reference = schema.get("$ref", "")
        if reference not in self._references:
            name = self._references[reference] = self._lark.reserve()
            target = referred(schema, self._root) if reference else {"type": sorted(KINDS)}
            self._lark.define(name, self._literal(target))
        return self._references[reference]

    def _items(self, schema: Json) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if max(least, most or 0) > _MAX_COUNTED_ITEMS or most == 0:
            return ""
        if not (item := self._literal(schema.get("items", True))):
            return ""
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){more}'
        return items if least else f"({items})?"

    def _json(self, schema: Any, kinds: Set[str]) -> str:
        """Values of these types as JSON, or as the words of Python that templates write."""
        both = [schema, {"type": sorted(kinds)}]
        narrowed = schema if kinds == kinds_of(schema, self._root) else {"allOf": both}
        whole = {} if narrowed is True else narrowed
        ways = [self._lark.rule(json_part(whole | {"$defs": self._root.get("$defs", {})}))]
        if not re.search("'(enum|const|\\$ref)'", repr(schema)):
            ways += [dumps(word) for kind in kinds for word in _PYTHON_WORDS.get(kind, ())]
        return " | ".join(sorted(ways))

    def _text(self, schema: Any, depth: int = 0) -> str:
        """A regular expression for the strings that a schema allows, or "" if it allows none."""
        if depth > _MAX_DEPTH or "string" not in kinds_of(schema, self._root):
            return ""
        if not isinstance(schema, Mapping):
            return ANY
        parts = []
        for values in (schema.get("enum"), [schema["const"]] if "const" in schema else None):
            if values is not None:
                texts = (dumps(v) for v in values if isinstance(v, str))
                parts.append(" | ".join(texts))
        if "minLength" in schema or "maxLength" in schema:
            parts.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if "format" in schema:
            parts.append(_regex(_FORMATS[schema["format"]]))
        if "pattern" in schema:
            parts.append(_searched(schema["pattern"]))
        below = [referred(dict(schema), self._root)] if "$ref" in schema else []
        parts += [self._text(each, depth + 1) for each in (*below, *schema.get("allOf", ()))]
        for key in ("anyOf", "oneOf"):
            if key in schema:
                ways = [*filter(None, (self._text(each, depth + 1) for each in schema[key]))]
                parts.append(ANY if ANY in ways else " | ".join(f"({way})" for way in ways))
        if "" in parts:
            return ""
        return " & ".join(f"({part})" for part in parts if part != ANY) or ANY


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _searched(pattern: str) -> str:
    """A regular expression for strings in which a schema's pattern is found."""
    outside = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "", pattern)  # of escapes and classes
    before, after = ("" if anchor in outside else ANY for anchor in "^$")
    return f"{before} {_regex(pattern)} {after}" if pattern else ANY
