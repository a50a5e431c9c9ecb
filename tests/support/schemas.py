"""Fifty JSON schemas. Most bound their values, so that a model which knows no JSON finishes."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

WORD = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FLAG = {"type": "boolean"}


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class _Cat(_Strict):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class _Dog(_Strict):
    kind: Literal["dog"]
    colour: _Colour | None = None


class _Home(_Strict):
    """Its pet becomes a oneOf of references."""

    pet: Annotated[_Cat | _Dog, Field(discriminator="kind")]


class _Visit(_Strict):
    id: uuid.UUID
    day: datetime.date
    place: tuple[bool, _Colour]


SCHEMAS = {
    "null": {"type": "null"},
    "boolean": FLAG,
    "integer range": {"type": "integer", "minimum": -40, "maximum": 1200},
    "exclusive range": {"type": "integer", "exclusiveMinimum": 7, "exclusiveMaximum": 10},
    "64 bits": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "multiple": {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 500},
    "fraction": {"type": "number", "minimum": 0.25, "maximum": 0.75},
    "any number": closed(x={"type": "number"}),
    "short string": WORD,
    "exact length": {"type": "string", "minLength": 9, "maxLength": 9},
    "pattern": {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    "unanchored pattern": {"type": "string", "pattern": "ab", "maxLength": 5},
    "greek": {"type": "string", "pattern": "^[\u03b1-\u03c9]{2,4}$"},
    "date": {"type": "string", "format": "date"},
    "uuid": {"type": "string", "format": "uuid"},
    "ipv4": {"type": "string", "format": "ipv4"},
    "enum": {"enum": ["north", "northeast", "n"]},
    "mixed enum": {"enum": [1, 12, None, "1", [True], {"a": 0.5}]},
    "escapes": {"const": 'a "b" \\ c\n\t\x01'},
    "emoji": {"enum": ["\U0001f600 \u00e9t\u00e9", "\u65e5\u672c\u8a9e"]},
    "a special token's name": {"const": "<|end|> and <|start|>"},
    "constant object": {"const": {"a": [1, {"b": None}], "c": "d"}},
    "two types": {"type": ["string", "null"], "maxLength": 3},
    "empty object": closed(),
    "flat object": closed(name=WORD, age=DIGIT, active=FLAG),
    "optional keys": closed(["b"], a=DIGIT, b=FLAG, c=WORD),
    "nested objects": closed(a=closed(b=closed(c=closed(d=DIGIT)))),
    "keywords as keys": closed(**{"not": FLAG, "title": DIGIT, "$ref": FLAG, "x-guidance": FLAG}),
    "odd keys": closed(**{"": FLAG, 'q"': FLAG, "cl\u00e9 ": DIGIT}),
    "forbidden key": closed([], a=False, b=DIGIT),
    "map": {"type": "object", "additionalProperties": DIGIT, "maxProperties": 1},
    "patterned keys": {
        **closed(),
        "patternProperties": {"^n[0-3]$": DIGIT, "^f[0-3]$": FLAG},
        "minProperties": 1,
    },
    "empty array": array(DIGIT, 0, 0),
    "array": array(WORD, 1, 4),
    "matrix": array(array(DIGIT, 2, 2), 2, 2),
    "tuple": {"type": "array", "prefixItems": [FLAG, WORD, DIGIT], "items": False, "minItems": 3},
    "records": array(closed(id=DIGIT, tags=array({"enum": ["x", "y"]})), 1),
    "repeats allowed": {**array(FLAG, 2), "uniqueItems": False},
    "anyOf": {"anyOf": [closed(a=DIGIT), closed(ab=FLAG), array(FLAG)]},
    "oneOf": {"oneOf": [WORD, DIGIT, closed(a=FLAG)]},
    "allOf": {"allOf": [DIGIT, {"minimum": 4}, {"multipleOf": 2}]},
    "reference": {
        **closed(a={"$ref": "#/$defs/d"}, b={"$ref": "#/$defs/d"}),
        "$defs": {"d": DIGIT},
    },
    "reference with siblings": {"$ref": "#/$defs/w", "minLength": 5, "$defs": {"w": WORD}},
    "linked list": closed(value=DIGIT, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    "tree": closed(children=array({"$ref": "#"}, 0, 1)),
    "draft 7": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [{"$ref": "#/definitions/f"}, DIGIT],
        "additionalItems": False,
        "minItems": 2,
        "definitions": {"f": FLAG},
    },
    "annotations": {**closed(a={**DIGIT, "description": "d", "default": 3}), "x-own": {"not": 1}},
    "llguidance's options": {**array(DIGIT, 2), "x-guidance": {"item_separator": ";"}},
    "discriminated union": _Home.model_json_schema(),
    "typed fields": _Visit.model_json_schema(),
}
