"""Brings the properties that a schema's root has through `$ref` and `allOf` into the root."""

from sdcp.grammar.tree import Json, Node

_MAX_PARTS = 64
_JOINED = ("type", "properties", "required", "additionalProperties")


def merged(root: Node) -> Node:
    """An equivalent root without `$ref` and `allOf`, or this one if its parts do not merge."""
    parts: list[Json] = []
    waiting: list[Node | Json] = [root]
    for _ in range(2 * _MAX_PARTS):
        if not waiting:
            break
        if isinstance(part := waiting.pop(), Node):
            waiting += reversed(_parts(part))
        else:
            parts.append(part)
    if waiting:
        return root
    whole: Json | None = {}
    for keywords in parts:
        whole = None if whole is None else _both(whole, keywords, root.path)
    return root if whole is None else Node(root.path, whole)


def _parts(node: Node) -> list[Node | Json]:
    """The node's own keywords and the nodes that it includes, in the order of their keys."""
    own = {key: value for key, value in node.keywords.items() if key not in ("$ref", "allOf")}
    parts: list[Node | Json] = []
    for key, value in node.keywords.items():
        if key == "properties":
            parts.append(own)
        elif key not in own:
            parts += value if key == "allOf" else [value.node]
    return parts if "properties" in own else [own, *parts]


def _both(first: Json, second: Json, path: str) -> Json | None:
    """The keywords that say what both parts say, or None if that takes an `allOf`."""
    if not first or not second:
        return first or second
    if any(key in second for key in first if key not in _JOINED):
        return None
    for one, other in ((first, second), (second, first)):
        if "patternProperties" in one and {"properties", "additionalProperties"} & other.keys():
            return None
    types = [part["type"] for part in (first, second) if "type" in part]
    if not all("object" in names for names in types):
        return None
    both = first | second
    if "object" in types:
        both["type"] = "object"
    elif types and types[0] != types[-1]:
        return None
    if "required" in first and "required" in second:
        both["required"] = [*dict.fromkeys([*first["required"], *second["required"]])]

    def joined(name: str | None) -> Node:
        found = (
            part.get("properties", {}).get(name, part.get("additionalProperties"))
            for part in (first, second)
        )
        nodes: list[Node] = [node for node in found if node and node.keywords]
        if never := [node for node in nodes if "not" in node.keywords]:
            return never[0]
        return nodes[0] if len(nodes) == 1 else Node(path, {"allOf": nodes} if nodes else {})

    if "properties" in both:
        names = [*first.get("properties", ()), *second.get("properties", ())]
        both["properties"] = {name: joined(name) for name in names}
    if "additionalProperties" in both:
        both["additionalProperties"] = joined(None)
    return both
