"""Writes `oneOf` as `anyOf`, which means the same if no value satisfies two branches."""

from sdcp.grammar.tree import Json, Node

_MAX_HOPS = 8


def loosen_one_of(node: Node, strict: bool) -> None:
    """Rewrites a node's `oneOf`. If `strict`, it does so only for a tagged union.

    llguidance proves exclusion too, but not through a recursive reference.
    """
    keywords = node.keywords
    if "oneOf" not in keywords or (strict and not _is_tagged(keywords["oneOf"])):
        return
    if "anyOf" in keywords:
        either = Node(node.path, {"anyOf": keywords.pop("oneOf")})
        keywords["allOf"] = [*keywords.get("allOf", ()), either]
    else:
        node.keywords = {"anyOf" if key == "oneOf" else key: keywords[key] for key in keywords}


def _is_tagged(branches: list[Node]) -> bool:
    """Whether all branches are objects that require one key, and share no value of it."""
    objects = [_target(branch) for branch in branches]
    if not objects or any(keywords.get("type") != "object" for keywords in objects):
        return False
    for name in objects[0].get("required", ()):
        tags = [_tags(keywords, name) for keywords in objects]
        if all(tags) and sum(map(len, tags)) == len(set().union(*tags)):
            return True
    return False


def _tags(keywords: Json, name: str) -> set[object]:
    """The strings or integers that a required key is limited to. Empty if it is not."""
    if name not in keywords.get("required", ()) or name not in keywords.get("properties", ()):
        return set()
    tag = _target(keywords["properties"][name])
    values = [tag["const"]] if "const" in tag else tag.get("enum", ())
    return {*values} if all(isinstance(value, str | int) for value in values) else set()


def _target(node: Node) -> Json:
    """The keywords behind a node's references. What they forbid, the node forbids."""
    for _ in range(_MAX_HOPS):
        if "$ref" in node.keywords:
            node = node.keywords["$ref"].node
    return node.keywords
