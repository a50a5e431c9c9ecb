"""Turns a JSON schema into part of a Lark grammar. A keyword is enforced, harmless, or refused."""

import json
from collections.abc import Mapping
from typing import Any

from sdcp.errors import SdcpError

MAX_GRAMMAR_CHARS = 128 << 10
_MAX_DEPTH = 32
_MAX_SUBSCHEMAS = 10_000
_PATH_CHARS = 200
_EXACT = 2**53 - 1  # llguidance holds numbers as binary64

# With no choice of whitespace a model cannot get lost in it, and whole keys are forced.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_TYPES = ["null", "boolean", "number", "string", "array", "object"]
_TABLES = {"properties", "patternProperties", "$defs", "definitions"}
_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SINGLES = {"items", "additionalItems", "additionalProperties"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_VALUES = {
    *("$ref", "$id", "$anchor", "type", "const", "enum", "required", "multipleOf"),
    *("minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
}
_UNSUPPORTED = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
    *("extends", "disallow", "divisibleBy"),
}


class BadGrammar(SdcpError):
    """A client's schema or grammar is refused. The text follows its name: "is not JSON"."""


def json_part(schema: object) -> str:
    """The schema as the right side of a Lark rule. `precheck` finds out whether it compiles."""
    if not isinstance(schema, Mapping):
        raise BadGrammar("must be a JSON schema, which is an object")
    try:
        kept = {**_Reader().read(schema, "#", 0), "x-guidance": _LAYOUT}
        text = json.dumps(kept, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise BadGrammar(f"is not JSON: {error}") from None
    if len(f"start: %json {text}") > MAX_GRAMMAR_CHARS:
        raise BadGrammar(f"is over {MAX_GRAMMAR_CHARS} characters, not counting annotations")
    return f"%json {text}"


class _Reader:
    """Copies a schema without the keywords that no validator looks at."""

    def __init__(self) -> None:
        self._count = 0

    def read(self, schema: object, path: str, depth: int) -> Any:
        self._count += 1
        if self._count > _MAX_SUBSCHEMAS:
            raise BadGrammar(f"has over {_MAX_SUBSCHEMAS} subschemas")
        _check_depth(depth)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, Mapping):
            raise BadGrammar(f"needs a schema at {path}")
        kept: dict[str, Any] = {}
        for key, value in schema.items():
            at = f"{path}/{key}"[-_PATH_CHARS:]
            if key in _TABLES:
                if not isinstance(value, Mapping):
                    raise BadGrammar(f"needs an object at {at}")
                kept[key] = {k: self.read(v, f"{at}/{k}", depth + 1) for k, v in value.items()}
            elif key in _LISTS or (key == "items" and isinstance(value, list)):
                if not isinstance(value, list | tuple):
                    raise BadGrammar(f"needs a list at {at}")
                kept[key] = [self.read(v, f"{at}/{i}", depth + 1) for i, v in enumerate(value)]
            elif key in _SINGLES:
                kept[key] = self.read(value, at, depth + 1)
            elif key in _BOUNDS or key in _VALUES:
                if key in _BOUNDS and type(value) in (int, float) and _BOUNDS[key] * value > _EXACT:
                    value = _BOUNDS[key] * _EXACT  # a tighter bound lets nothing invalid through
                _check_value(value, at, depth + 1)
                kept[key] = value
            elif key in _UNSUPPORTED and (key, value) != ("uniqueItems", False):
                raise BadGrammar(f"uses {key} at {path}, which is not supported")
        _check_key_count(kept, path)
        for branch in kept.get("oneOf", ()):
            # llguidance must see that the branches exclude each other, and it looks behind a
            # reference only if that has a sibling.
            if isinstance(branch, dict) and "$ref" in branch:
                branch.setdefault("type", _TYPES)
        return kept


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise BadGrammar(f"is nested over {_MAX_DEPTH} deep")


def _check_value(value: object, path: str, depth: int) -> None:
    if isinstance(value, int | float) and abs(value) > _EXACT:
        raise BadGrammar(f"has a number at {path} that is beyond 2^53 - 1")
    if isinstance(value, Mapping | list | tuple):
        _check_depth(depth)
        for item in value.values() if isinstance(value, Mapping) else value:
            _check_value(item, path, depth + 1)


def _check_key_count(schema: Mapping[str, Any], path: str) -> None:
    """Refuses a minProperties that a model could meet by repeating a key of its own choice."""
    least, required = schema.get("minProperties"), schema.get("required")
    named = len(required) if isinstance(required, list | tuple) else 0
    if isinstance(least, int | float) and least > named + 1:
        raise BadGrammar(
            f"has a minProperties at {path} that exceeds its required keys by more than one, "
            "which is not supported"
        )
