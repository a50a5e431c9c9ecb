"""Which JSON types a tool's schema allows for each parameter."""

from collections.abc import Mapping
from typing import Any

from sdcp.frontend.request import Json
from sdcp.grammar.tree import TYPES
from sdcp.grammar.vocabulary import TYPE_ALIASES

KINDS = frozenset(TYPES)
OTHER_KEYS = ""  # stands for the parameters that a schema does not list
_MAX_STEPS = 256  # for one parameter, as references may loop or multiply

Types = Mapping[str, list[str]]  # by parameter


def kind_of(value: object) -> str | None:
    by_type = {bool: "boolean", int: "number", float: "number", str: "string"}
    return (by_type | {type(None): "null", list: "array", dict: "object"}).get(type(value))


def referred(schema: Json, root: Json) -> Any:
    """What a schema's `$ref` points to, or True if that is not in `root`."""
    place: Any = root
    start, *steps = str(schema["$ref"]).split("/")
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        place = place.get(key, True) if isinstance(place, dict) else True
    return place if start == "#" else True


def kinds_of(schema: object, root: Json) -> frozenset[str]:
    """The types that a schema may allow. It takes any JSON, since nothing may have checked it."""
    steps = iter(range(_MAX_STEPS))

    def visit(schema: object) -> frozenset[str]:
        if not isinstance(schema, dict) or next(steps, None) is None:
            return frozenset() if schema is False else KINDS
        kinds = KINDS
        named = schema.get("type") or []
        names = [str(name).lower() for name in (named if isinstance(named, list) else [named])]
        names = [TYPE_ALIASES.get(name, name) for name in names]
        if known := KINDS.intersection("number" if name == "integer" else name for name in names):
            kinds = known | {"null"} if schema.get("nullable") is True else known
        if isinstance(
            values := [schema["const"]] if "const" in schema else schema.get("enum"), list
        ):
            kinds &= {*map(kind_of, values)}
        if "$ref" in schema:
            kinds &= visit(referred(schema, root))
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(branches := schema.get(key), list) and branches:
                first, *rest = map(visit, branches)
                kinds &= first.intersection(*rest) if key == "allOf" else first.union(*rest)
        return kinds

    return visit(schema)


def types_of(schema: Json | None) -> Types:
    """The types of the parameters that a tool's schema lists."""
    root = schema or {}
    found: dict[str, frozenset[str]] = {}
    waiting = [root]
    for each in waiting:
        if not isinstance(each, dict) or len(waiting) > _MAX_STEPS:
            continue
        if "$ref" in each:
            waiting.append(referred(each, root))
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += each[key] if isinstance(each.get(key), list) else ()
        listed = each["properties"] if isinstance(each.get("properties"), dict) else {}
        if isinstance(others := each.get("additionalProperties"), dict):
            listed = listed | {OTHER_KEYS: others}
        for key, member in listed.items():
            found[key] = found.get(key, frozenset()) | kinds_of(member, root)
    return {key: sorted(kinds) for key, kinds in found.items()}
