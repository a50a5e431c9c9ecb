"""Finds the part of a JSON schema that llguidance can enforce, by compiling trials.

llguidance's own `lenient` option does not do: it still fails a whole schema for one pattern.
"""

import hashlib
import json
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby

from sdcp.grammar.errors import BadGrammar
from sdcp.grammar.merge import merged
from sdcp.grammar.one_of import loosen_one_of
from sdcp.grammar.precheck import try_grammar
from sdcp.grammar.reader import read
from sdcp.grammar.schemas import json_part, rule_of
from sdcp.grammar.tree import (
    LISTS,
    SINGLES,
    TABLES,
    Json,
    Keyword,
    Node,
    nodes_of,
    reference_loops,
    render,
)

_STAGE_CPU_S = 3.0  # for each of the three stages of one schema's trials
_REQUEST_CPU_S = 10.0
_STEPS = 40  # bytes of a trial's output
_MANY_ITEMS = 1000
_CACHE_CHARS = 16 << 20
_ENTRY_CHARS = 256  # what an entry takes beside its text

# Where keywords conflict, the one that is tried later is dropped. Those that lead to subschemas
# come first, or a subschema's fault would show only with them.
_STRUCTURE = ("$ref", "type", *TABLES, "required", "prefixItems", *SINGLES, "allOf", "anyOf")
_LAST = ("not", "pattern", "format", "multipleOf", "minProperties", "maxProperties", "oneOf")
_FALLIBLE = {"patternProperties", "multipleOf", "minProperties", "maxProperties"}


class Budget:
    """The processor time that the trials of one request's schemas have taken."""

    def __init__(self) -> None:
        self.spent_s = 0.0


class _Cache:
    """Texts by key, within a total size. The least recently used goes first."""

    def __init__(self) -> None:
        self._texts: OrderedDict[bytes, str] = OrderedDict()
        self._chars = 0
        self._lock = threading.Lock()

    def get(self, key: str, make: Callable[[], str]) -> str:
        digest = hashlib.sha256(key.encode()).digest()
        with self._lock:
            if digest in self._texts:
                self._texts.move_to_end(digest)
                return self._texts[digest]
        text = make()
        with self._lock:
            if digest not in self._texts:
                self._texts[digest] = text
                self._chars += len(text) + _ENTRY_CHARS
            while self._chars > _CACHE_CHARS:
                self._chars -= len(self._texts.popitem(last=False)[1]) + _ENTRY_CHARS
        return text


_cache = _Cache()


def enforceable(schema: object, strict: bool, budget: Budget | None = None) -> Json:
    """A schema that compiles. It blocks, and remembers its answers.

    If `strict`, it allows nothing that `schema` forbids, or BadGrammar names the keyword that
    cannot be enforced. Otherwise such keywords are left out. Every reference in it is
    `#/$defs/NAME`. Each property of its root is False or compiles with those definitions.
    Give the schemas of one request one `budget`.
    """
    budget = budget or Budget()

    def answer() -> str:
        if budget.spent_s > _REQUEST_CPU_S:
            raise BadGrammar(f"and the schemas before it take over {_REQUEST_CPU_S:g} s to compile")
        search = _Search(strict)
        try:
            return json.dumps(search.run(schema))
        except BadGrammar as error:
            return json.dumps(str(error))
        finally:
            budget.spent_s += search.spent_s()

    try:
        key = json.dumps([strict, schema], default=_plain)
    except RecursionError:
        raise BadGrammar("is nested too deep") from None
    except (TypeError, ValueError) as error:
        raise BadGrammar(f"is not JSON: {error}") from None
    result: Json | str = json.loads(_cache.get(key, answer))
    if isinstance(result, str):
        raise BadGrammar(result)
    return result


def _plain(value: object) -> object:
    """Stands in for what `json` cannot write, which an annotation may hold."""
    return dict(value) if isinstance(value, Mapping) else {"not JSON": repr(value)}


class _Search:
    """The trials for one schema."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._began = time.thread_time()
        self._child_s = 0.0
        self._deadline_s = 0.0

    def spent_s(self) -> float:
        return time.thread_time() - self._began + self._child_s

    def run(self, schema: object) -> Json:
        root = read(schema, self._strict)
        rule_of(render(root))  # one that is too large is refused, strict or not
        for node in reference_loops(root):
            self._drop(node, "$ref", "leads only to itself, so no text can satisfy it")
        for node in nodes_of(root):
            loosen_one_of(node, self._strict)
        self._begin_stage()
        self._drop_faults_of_output(root)
        if self._failure(render(root)):
            self._drop_local_faults(root, _FALLIBLE)
        if failure := self._failure(render(root)):
            self._drop_conflicts(root, failure)
        if {"$ref", "allOf"} & root.keywords.keys() and not self._failure(render(merged(root))):
            root = merged(root)
        result = render(self._without_impossible_properties(root))
        json_part(result)
        return result

    def _begin_stage(self) -> None:
        self._deadline_s = self.spent_s() + _STAGE_CPU_S

    def _is_late(self) -> bool:
        return self.spent_s() > self._deadline_s

    def _failure(self, schema: Json, steps: int = 0) -> str:
        """Why a schema does not compile or fails within `steps` bytes of output, or else ""."""

        def attempt() -> str:
            failure, cpu_s = try_grammar(grammar, steps)
            self._child_s += cpu_s
            return failure

        try:
            grammar = f"start: {rule_of(schema)}"
        except BadGrammar as error:
            return str(error)
        return _cache.get(f"{steps} {grammar}", attempt)

    def _drop(self, node: Node, key: str, cause: str) -> None:
        if self._strict:
            what = "a subschema" if key == "not" else key
            raise BadGrammar(f"has {what} at {node.path} that {cause}")
        node.drop(key)

    def _drop_faults_of_output(self, root: Node) -> None:
        """Finds the keywords that compile, but reach a limit of llguidance in mid-output."""
        self._drop_local_faults(root, {"pattern"})
        for node in nodes_of(root):
            if node.keywords.get("minItems", 0) > _MANY_ITEMS and not self._is_late():
                failure = self._failure({**render(node), "type": "array"}, _STEPS)
                if "Too many items" in failure:
                    self._drop(node, "minItems", failure)

    def _drop_local_faults(self, root: Node, keys: set[str]) -> None:
        """Tries each subschema that has one of `keys` without those below it, which is quick."""
        for node in nodes_of(root):
            if not keys & node.keywords.keys():
                continue
            alone = _alone(node)
            for (_, key), cause in self._faults(alone, [_keywords([alone])], self._local_failure):
                if cause:
                    self._drop(node, key, cause)

    def _local_failure(self, schema: Json) -> str:
        if "pattern" in schema:
            failure = self._failure({**schema, "type": "string"}, _STEPS)
        else:
            failure = self._failure(schema)
        # An optional value may be a contradiction, and is then never written. Between a format
        # and a pattern, though, that may come of llguidance's narrower reading of the format.
        doubtful = not self._strict and "format" in schema
        return "" if _is_contradiction(failure) and not doubtful else failure

    def _drop_conflicts(self, root: Node, failure: str) -> None:
        """Tries keywords within the whole schema. Those that there is no time for are dropped."""
        self._begin_stage()
        keywords = _keywords(nodes_of(root))
        runs = [[*run] for _, run in groupby(keywords, lambda keyword: keyword[1] in _LAST)]
        faults = self._faults(root, runs, self._failure)
        for (node, key), cause in faults if self._strict else [*faults]:
            if self._strict and not cause:
                break
            self._drop(node, key, cause)
        if self._strict:
            raise BadGrammar(failure)

    def _faults(
        self, root: Node, runs: list[list[Keyword]], failure_of: Callable[[Json], str]
    ) -> Iterator[tuple[Keyword, str]]:
        """Adds runs of keywords to an empty schema, and halves each run with which it fails.

        It yields each keyword that it could not add, and the cause, which is "" once time is up.
        """
        kept: set[Keyword] = set()
        while runs:
            run = runs.pop(0)
            if self._is_late():
                yield from ((keyword, "") for keyword in run)
            elif not (cause := failure_of(render(root, kept.union(run)))):
                kept.update(run)
            elif len(run) == 1:
                yield run[0], cause
            else:
                runs[:0] = run[: len(run) // 2], run[len(run) // 2 :]

    def _without_impossible_properties(self, root: Node) -> Node:
        """Makes False each optional property that llguidance leaves out as a contradiction."""
        self._begin_stage()
        properties: dict[str, Node] = root.keywords.get("properties", {})

        def is_impossible(names: list[str]) -> bool:
            some = {name: properties[name] for name in names}
            needed = Node("#", {"type": "object", "properties": some, "required": names})
            return not self._is_late() and _is_contradiction(self._failure(render(needed)))

        required = root.keywords.get("required", ())
        optional = [n for n, node in properties.items() if n not in required and node.keywords]
        if not optional or not is_impossible(optional):
            return root
        never = {name: Node("#", {"not": True}) for name in optional if is_impossible([name])}
        return Node(root.path, {**root.keywords, "properties": properties | never})


def _is_contradiction(failure: str) -> bool:
    return "Unsatisfiable" in failure


def _keywords(nodes: Sequence[Node]) -> list[Keyword]:
    """The keywords of these nodes, in the order in which to try them."""
    first = [(node, key) for node in nodes for key in _STRUCTURE if key in node.keywords]
    rest = [(node, key) for node in nodes for key in node.keywords if key not in _STRUCTURE]
    ranks = {key: rank for rank, key in enumerate(_LAST, 1)}
    return first + sorted(rest, key=lambda keyword: ranks.get(keyword[1], 0))


def _alone(node: Node) -> Node:
    """A node whose subschemas allow everything, but for those that allow nothing."""

    def blank(child: Node) -> Node:
        return Node(child.path, {"not": True} if "not" in child.keywords else {})

    keywords: Json = {}
    for key, value in node.keywords.items():
        if key in TABLES:
            keywords[key] = {name: blank(child) for name, child in value.items()}
        elif key in SINGLES:
            keywords[key] = blank(value)
        elif key not in (*LISTS, "$ref"):
            keywords[key] = value
    return Node(node.path, keywords)
