"""JSON Schema's keywords: what each applies to, its older forms, and when it forbids nothing."""

from collections.abc import Callable, Mapping
from typing import Any

from sdcp.grammar.tree import TABLES, TYPES, Json

ALL_TYPES = frozenset({*TYPES, "integer"})  # a set with "number" always has "integer" too
TYPE_ALIASES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "double": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
    "none": "null",
}
IN_PLACE = ("const", "enum", "allOf", "anyOf", "oneOf", "$ref")
UNSUPPORTED = {
    *("not", "if", "contains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
    *("extends", "disallow", "divisibleBy"),
}

_FOR_ANY_TYPE = {
    *(*IN_PLACE, "type", "not", "if", "$dynamicRef", "$recursiveRef", "extends", "disallow")
}
_BY_TYPE = {
    "integer": (
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        *("multipleOf", "divisibleBy"),
    ),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": (
        *("items", "prefixItems", "minItems", "maxItems"),
        *("contains", "uniqueItems", "unevaluatedItems"),
    ),
    "object": (
        *(*TABLES, "additionalProperties", "required", "minProperties", "maxProperties"),
        *("propertyNames", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
_TYPE_OF_KEYWORD = {key: name for name, keys in _BY_TYPE.items() for key in keys}
_TYPE_OF_VALUE = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
}
_REST = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
_EVALUATORS = (
    *("allOf", "anyOf", "oneOf", "$ref", "$dynamicRef", "$recursiveRef"),
    *("if", "dependentSchemas", "contains"),
)
_ENDLESS = 2**31 - 1  # generators write their language's largest integer for "no limit"

AllowsAll = Callable[[object, frozenset[str]], bool]


def applies(key: str, types: frozenset[str]) -> bool:
    """Whether a keyword can by itself forbid a value of one of these types."""
    return key in _FOR_ANY_TYPE or _TYPE_OF_KEYWORD.get(key) in types


def types_of(schema: Mapping[str, Any], unknown: frozenset[str] = ALL_TYPES) -> frozenset[str]:
    """The types that `type`, or else `const` or `enum`, leaves. Failing those, `unknown`."""
    names = schema.get("type")
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(names, str):
        names = [names]
    elif names is None and isinstance(values, list | tuple):
        names = [_TYPE_OF_VALUE.get(type(value)) for value in values]
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        return unknown
    return frozenset([*names, "integer"] if "number" in names else names)


def modernized(schema: Mapping[str, Any], strict: bool) -> Json:
    """A copy of one subschema, with the forms of earlier drafts written as in draft 2020-12."""
    # Serializers write an unset member as null, and PHP writes an empty object as a list.
    new = {key: value for key, value in schema.items() if value is not None or key == "const"}
    new |= {key: {} for key in TABLES if new.get(key) == []}
    if isinstance(new.get("items"), list | tuple):
        new["prefixItems"] = new.pop("items")
        if "additionalItems" in new:
            new["items"] = new["additionalItems"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(new.get(exclusive), bool) and new.pop(exclusive) and bound in new:
            new[exclusive] = new.pop(bound)
    if strict:
        return new
    for key, plain in _REST.items():
        if key in new and not any(other in new for other in _EVALUATORS):
            new.setdefault(plain, new.pop(key))
    properties = new.get("properties")
    if isinstance(properties, Mapping) and not isinstance(new.get("required"), list | tuple):
        new["required"] = [  # draft 3 says it on each property
            name
            for name, child in properties.items()
            if isinstance(child, Mapping) and child.get("required") is True
        ]
    return new


def forbids_nothing(
    key: str, schema: Mapping[str, Any], types: frozenset[str], allows_all: AllowsAll
) -> bool:
    """Whether it is plain that a subschema means the same without one of its keywords."""
    value = schema[key]
    match key:
        case "minLength" | "minItems" | "minProperties":
            return bool(value == 0)
        case "maxLength" | "maxItems":
            return isinstance(value, int | float) and value >= _ENDLESS
        case "maxProperties":
            return isinstance(value, int | float) and value >= _most_keys(schema)
        case "required":
            return value in (False, [])
        case "patternProperties" | "prefixItems" | "extends" | "disallow":
            return value in ({}, [])
        case "items" | "additionalProperties":
            return value is True
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "not":
            if isinstance(value, Mapping):
                return not types & types_of(value) or allows_all(value.get("not"), types)
            return value is False
        case "if":
            return all(allows_all(schema.get(branch, True), types) for branch in ("then", "else"))
        case "contains":
            return schema.get("minContains") == 0 and "maxContains" not in schema
        case "propertyNames":
            listed = value.get("enum") if isinstance(value, Mapping) and len(value) == 1 else None
            if isinstance(listed, list) and _most_keys(schema) < _ENDLESS:
                return all(name in listed for name in schema.get("properties", ()))
            return _most_keys(schema) == 0 or allows_all(value, frozenset({"string"}))
        case "pattern":
            return value in ("", ".*", "^.*", ".*$", r"[\s\S]*", r"^[\s\S]*$")
        case "unevaluatedProperties" | "unevaluatedItems":
            return _REST[key] in schema or allows_all(value, ALL_TYPES)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            required = required_keys(schema)
            return isinstance(value, Mapping) and all(
                {*map(str, needed)} <= required
                if isinstance(needed, list | tuple)
                else allows_all(needed, frozenset({"object"}))
                for needed in value.values()
            )
    return False


def required_keys(schema: Mapping[str, Any]) -> set[str]:
    names = schema.get("required")
    valid = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return {*schema["required"]} if valid else set()


def _most_keys(schema: Mapping[str, Any]) -> int:
    properties = schema.get("properties", {})
    closed = schema.get("additionalProperties") is False and not schema.get("patternProperties")
    return len(properties) if closed and isinstance(properties, Mapping) else _ENDLESS
