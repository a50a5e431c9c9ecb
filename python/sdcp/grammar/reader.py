"""Reads a client's JSON schema into a tree, without the keywords that forbid nothing."""

import re
from collections.abc import Mapping
from typing import Any

from sdcp.grammar.errors import BadGrammar
from sdcp.grammar.references import Place, References
from sdcp.grammar.strings import (
    ENFORCED_FORMATS,
    FORMAT_PATTERNS,
    is_annotation,
    without_look_around,
)
from sdcp.grammar.tree import LISTS, SINGLES, TABLES, Definition, Json, Node
from sdcp.grammar.vocabulary import (
    ALL_TYPES,
    IN_PLACE,
    TYPE_ALIASES,
    UNSUPPORTED,
    applies,
    forbids_nothing,
    modernized,
    required_keys,
    types_of,
)

_MAX_DEPTH = 32
_MAX_SUBSCHEMAS = 10_000
_MAX_NAMES = 64  # of a map's listed keys, since each gets a copy of the values' schema
_PATH_CHARS = 200
_NAME_CHARS = 24
_EXACT = 2**53 - 1  # llguidance holds numbers as binary64

_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}


class _Unenforceable(Exception):
    """A keyword cannot be enforced. The text, if any, says why."""


def read(schema: object, strict: bool) -> Node:
    """The schema's tree. A keyword that cannot be enforced is left out, or refused if `strict`."""
    if not isinstance(schema, Mapping):
        raise BadGrammar("must be a JSON schema, which is an object")
    return _Reader(schema, strict).read()


class _Reader:
    def __init__(self, schema: Mapping[str, Any], strict: bool) -> None:
        self._strict = strict
        self._references = References(schema)
        self._count = 0
        self._definitions: dict[str, Definition] = {}  # by the target's path
        self._names: set[str] = set()
        self._unread: list[tuple[Definition, Place]] = []

    def read(self) -> Node:
        root = self._node(self._references.root, 0)
        while self._unread:
            definition, place = self._unread.pop()
            definition.node = self._node(place, 0)
        return root

    def _count_subschema(self) -> None:
        self._count += 1
        if self._count > _MAX_SUBSCHEMAS:
            raise BadGrammar(f"has over {_MAX_SUBSCHEMAS} subschemas")

    def _node(self, place: Place, depth: int, types: frozenset[str] = ALL_TYPES) -> Node:
        """Reads a subschema for a value that is already known to have one of `types`."""
        self._count_subschema()
        _check_depth(depth)
        node = Node(place.path[-_PATH_CHARS:])
        if isinstance(place.value, bool):
            return node if place.value else Node(node.path, {"not": True})
        if not isinstance(place.value, Mapping):
            raise BadGrammar(f"needs a schema at {node.path}")
        schema = modernized(place.value, self._strict)
        if "type" in schema:
            schema["type"] = self._type(schema["type"], node.path, depth)
        types &= types_of(schema)
        if "not" in schema and self._allows_all(schema["not"], place, depth, types):
            return Node(node.path, {"not": True})
        if not self._strict and "object" in types:
            self._spell_out_names(schema, place.base)

        def allows_all(subschema: object, types: frozenset[str]) -> bool:
            return self._allows_all(subschema, place, depth, types)

        for key, value in schema.items():
            if not applies(key, types) or forbids_nothing(key, schema, types, allows_all):
                continue
            try:
                if key in TABLES or key in LISTS or key in SINGLES:
                    inner = types if key in IN_PLACE else ALL_TYPES
                    node.keywords[key] = self._subschemas(key, value, place, depth + 1, inner)
                else:
                    node.keywords |= self._plain(key, schema, place.base, depth + 1)
            except _Unenforceable as error:
                if self._strict:
                    reason = f": {error}" if error.args else ""
                    raise BadGrammar(
                        f"uses {key} at {node.path}, which is not supported{reason}"
                    ) from None
        node = _simplified(node)
        return _or_null(node) if not self._strict and schema.get("nullable") is True else node

    def _allows_all(self, schema: object, outer: Place, depth: int, types: frozenset[str]) -> bool:
        """Whether it is plain that every value of these types satisfies a subschema."""
        self._count_subschema()
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            return schema is True

        def allows_all(subschema: object, types: frozenset[str]) -> bool:
            return self._allows_all(subschema, outer, depth + 1, types)

        def is_idle(key: str, value: Any) -> bool:
            if key == "type":
                return types <= types_of({"type": value}, unknown=frozenset())
            if key == "$ref" and isinstance(value, str):
                target = self._references.find(value, outer.base)
                return bool(target and self._allows_all(target.value, target, depth + 1, types))
            if key in ("anyOf", "allOf") and isinstance(value, list | tuple):
                return (any if key == "anyOf" else all)(allows_all(item, types) for item in value)
            if key == "format" and isinstance(value, str) and is_annotation(value, False):
                return True
            return not applies(key, types) or forbids_nothing(key, schema, types, allows_all)

        return all(is_idle(key, value) for key, value in schema.items())

    def _type(self, value: Any, path: str, depth: int) -> str | list[str]:
        names = [*value] if isinstance(value, list | tuple) else [value]
        if not self._strict:
            names = [TYPE_ALIASES.get(str(name).lower(), str(name).lower()) for name in names]
        # Such as "date", or a type of Python. At the root it would leave nothing to enforce.
        unknown = not self._strict and depth > 0 and not ALL_TYPES.issuperset(names)
        if "any" in names or unknown:
            return sorted(ALL_TYPES)
        for name in names:
            if not isinstance(name, str) or name not in ALL_TYPES:
                cause = f"Invalid type: {str(name)[:_NAME_CHARS]}, at {path}"
                raise BadGrammar(f"cannot be enforced: {cause}")
        return names[0] if len(names) == 1 else names

    def _subschemas(
        self, key: str, value: Any, outer: Place, depth: int, types: frozenset[str]
    ) -> Any:
        def child(schema: object, step: str) -> Node:
            base = self._references.base_of(schema, outer.base)
            return self._node(
                Place(schema, f"{outer.path[-_PATH_CHARS:]}/{step}", base), depth, types
            )

        if key in SINGLES:
            return child(value, key)
        if key in TABLES:
            if not isinstance(value, Mapping):
                raise BadGrammar(f"needs an object at {outer.path[-_PATH_CHARS:]}/{key}")
            return {name: child(item, f"{key}/{name}") for name, item in value.items()}
        if not isinstance(value, list | tuple):
            raise BadGrammar(f"needs a list at {outer.path[-_PATH_CHARS:]}/{key}")
        return [child(item, f"{key}/{index}") for index, item in enumerate(value)]

    def _plain(self, key: str, schema: Json, base: str, depth: int) -> Json:
        """What enforces a keyword that holds no subschema. Raises _Unenforceable."""
        value = schema[key]
        if key in UNSUPPORTED:
            raise _Unenforceable
        if key in ("$ref", "format", "pattern") and not isinstance(value, str):
            raise _Unenforceable("it must be a string")
        if key in ("enum", "required") and not isinstance(value, list | tuple):
            raise _Unenforceable("it must be a list")
        if key == "required" and not all(isinstance(name, str) for name in value):
            raise _Unenforceable("it must list strings")
        if key in (*_BOUNDS, *_COUNTS, "multipleOf") and type(value) not in (int, float):
            raise _Unenforceable("it must be a number")
        if key == "$ref":
            return {key: self._definition(value, base)}
        if key == "format" and value not in ENFORCED_FORMATS:
            if is_annotation(value, "pattern" in schema):
                return {}
            if value not in FORMAT_PATTERNS:
                raise _Unenforceable(f"Unknown format: {value[:_NAME_CHARS]}")
            return {"pattern": FORMAT_PATTERNS[value]}
        if key == "pattern" and not self._strict:
            value = without_look_around(value)
        if key in _BOUNDS and _BOUNDS[key] * value > _EXACT:
            value = _BOUNDS[key] * _EXACT  # a tighter bound lets nothing invalid through
        _check_value(value, depth)
        if key in _COUNTS and value % 1 == 0:
            value = int(value)
        if key == "minProperties" and value > (most := len(required_keys(schema)) + 1):
            # A model could meet a higher count by repeating a key of its own choice.
            if self._strict:
                raise _Unenforceable("it exceeds the required keys by more than one")
            value = most
        return {key: value}

    def _definition(self, reference: str, base: str) -> Definition:
        place = self._references.find(reference, base)
        if place is None:
            raise _Unenforceable(f"{reference[-_PATH_CHARS:]} is not in the schema")
        if place.path not in self._definitions:
            last = "root" if place.path == "#" else place.path.rpartition("/")[2]
            name = re.sub(r"\W", "_", last[-_NAME_CHARS:], flags=re.ASCII)
            while not name or name in self._names:
                name += f"_{len(self._names)}"
            self._names.add(name)
            definition = self._definitions[place.path] = Definition(name, Node(place.path))
            self._unread.append((definition, place))
        return self._definitions[place.path]

    def _spell_out_names(self, schema: Json, base: str) -> None:
        """Writes the `propertyNames` of a map, if a list or a pattern, as its properties."""
        names = schema.get("propertyNames")
        if isinstance(names, Mapping) and isinstance(names.get("$ref"), str):
            target = self._references.find(names["$ref"], base)
            names = target and target.value
        if not isinstance(names, Mapping) or any(schema.get(key) for key in TABLES):
            return
        values = schema.get("additionalProperties", True)
        listed = [names["const"]] if "const" in names else names.get("enum")
        if isinstance(listed, list) and len(listed) <= _MAX_NAMES:
            schema["properties"] = {name: values for name in listed if isinstance(name, str)}
        elif isinstance(pattern := names.get("pattern"), str):
            schema["patternProperties"] = {without_look_around(pattern): values}
        else:
            return
        schema["additionalProperties"] = False


def _simplified(node: Node) -> Node:
    """Drops branches that nothing satisfies, and wrappers around one branch."""
    keywords = node.keywords
    for key in ("anyOf", "oneOf"):
        if possible := [branch for branch in keywords.get(key, ()) if "not" not in branch.keywords]:
            keywords[key] = possible
    for key in ("anyOf", "oneOf", "allOf"):
        if len(keywords) == 1 and len(keywords.get(key, ())) == 1:
            only: Node = keywords[key][0]
            return only
    # llguidance reads the keywords on either side of one in IN_PLACE apart, so that
    # additionalProperties can miss patternProperties. The place of properties orders the keys.
    order = [*keywords]
    split = order.index("properties") if "properties" in order else 0
    before = [key for key in order[:split] if key in IN_PLACE]
    rest = sorted((key for key in order if key not in before), key=IN_PLACE.__contains__)
    node.keywords = {key: keywords[key] for key in (*before, *rest)}
    return node


def _or_null(node: Node) -> Node:
    """Applies OpenAPI's `nullable`."""
    if "type" in node.keywords and not any(key in IN_PLACE for key in node.keywords):
        names = node.keywords["type"]
        names = [names] if isinstance(names, str) else names
        node.keywords["type"] = [*dict.fromkeys([*names, "null"])]
        return node
    return Node(node.path, {"anyOf": [node, Node(node.path, {"type": "null"})]})


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise BadGrammar(f"is nested over {_MAX_DEPTH} deep")


def _check_value(value: object, depth: int) -> None:
    if isinstance(value, int | float) and abs(value) > _EXACT:
        raise _Unenforceable("it has a number beyond 2^53 - 1")
    if isinstance(value, Mapping | list | tuple):
        _check_depth(depth)
        for item in value.values() if isinstance(value, Mapping) else value:
            _check_value(item, depth + 1)
