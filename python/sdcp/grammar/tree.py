"""A JSON schema as a tree that has only keywords which llguidance knows."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

TYPES = ("null", "boolean", "number", "string", "array", "object")
TABLES = ("properties", "patternProperties")
LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
SINGLES = ("items", "additionalProperties")
DEFS = "#/$defs/"

# Each of these covers what the others leave, so it cannot stay without them.
_NEEDS = {"additionalProperties": TABLES, "items": ("prefixItems",), "minProperties": ("required",)}


@dataclass(eq=False)
class Node:
    """A subschema, and its place in the client's schema.

    The value of `$ref` is a Definition. `not` marks a subschema that nothing satisfies.
    """

    path: str
    keywords: Json = field(default_factory=dict)

    def children(self) -> Iterator["Node"]:
        for key, value in self.keywords.items():
            if key in TABLES:
                yield from value.values()
            elif key in LISTS:
                yield from value
            elif key in SINGLES:
                yield value
            elif key == "$ref":
                yield value.node

    def drop(self, key: str) -> None:
        """Removes a keyword, and any that cannot stay without it."""
        for gone in (key, *(other for other, needed in _NEEDS.items() if key in needed)):
            self.keywords.pop(gone, None)


@dataclass(eq=False)
class Definition:
    """What a reference leads to, and its name in `$defs`."""

    name: str
    node: Node


Keyword = tuple[Node, str]


def nodes_of(root: Node) -> list[Node]:
    """Every node that the root leads to, nearest first."""
    nodes, seen = [root], {root}
    for node in nodes:
        for child in node.children():
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def reference_loops(root: Node) -> list[Node]:
    """One node of each loop that consists only of references."""
    found = []
    start_of: dict[Node, Node] = {}
    for start in nodes_of(root):
        node = start
        while "$ref" in node.keywords and node not in start_of:
            start_of[node] = start
            node = node.keywords["$ref"].node
        if start_of.get(node) is start:
            found.append(node)
    return found


def render(root: Node, keep: Container[Keyword] | None = None) -> Json:
    """The schema with all its keywords or those in `keep`. Leaving one out never forbids more."""
    used: list[Definition] = []
    names: set[str] = set()

    def write(node: Node) -> Any:
        kept: Json = {}
        for key, value in node.keywords.items():
            needed = (other for other in (key, *_NEEDS.get(key, ())) if other in node.keywords)
            if keep is not None and not all((node, other) in keep for other in needed):
                continue
            if key == "not":
                return False
            if key in TABLES:
                value = {name: write(child) for name, child in value.items()}
            elif key in LISTS:
                value = [write(child) for child in value]
            elif key in SINGLES:
                value = write(value)
            elif key == "$ref":
                if value.name not in names:
                    names.add(value.name)
                    used.append(value)
                value = DEFS + value.name
            kept[key] = value
        for branch in kept.get("oneOf", ()):
            # llguidance must see that the branches exclude each other, and it looks behind a
            # reference only if that has a sibling.
            if branch and "$ref" in branch:
                branch.setdefault("type", [*TYPES])
        return kept

    schema = write(root)
    if schema is False:
        return {"allOf": [False]}
    definitions = {definition.name: write(definition.node) for definition in used}  # `used` grows
    return {**schema, "$defs": definitions} if definitions else {**schema}
