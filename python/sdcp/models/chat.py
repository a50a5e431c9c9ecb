"""Renders chat templates, with the Jinja names and settings that published ones expect."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, LoopControlExtension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sdcp.errors import SdcpError, one_line

Json = Mapping[str, Any]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CUTTING = {"split", "rsplit", "partition", "rpartition", "replace", "removeprefix", "removesuffix"}
_CUTTING |= {"strip", "lstrip", "rstrip", "trim"}


class _Null:
    def __bool__(self) -> bool:
        return False


NULL = _Null()  # a field of a message that the template is to see as null, and not as absent


class Literals(NamedTuple):
    """The strings in the source of templates."""

    strings: frozenset[str]  # text, constants and the names of attributes
    cuts: frozenset[str]  # those at which other strings are split, or that are removed from them


def render(
    templates: Mapping[str, str],
    special_tokens: Mapping[str, str],
    messages: Sequence[Json],
    tools: Sequence[Json] | None,
    variables: Json | None = None,
) -> str:
    """The conversation as a prompt, followed by the opening of the assistant's turn.

    `variables` are further names. They may replace any but `messages` and `tools`.
    """
    source = (tools and templates.get("tool_use")) or templates.get("default")
    if not source:
        raise SdcpError("the model has no chat template; send a plain prompt instead")
    if not messages:
        raise SdcpError("a chat needs at least one message")
    try:
        # Templates ask whether a field is present, so a null one has to be absent.
        turns = [
            {key: None if item is NULL else item for key, item in turn.items() if item is not None}
            for turn in messages
        ]
        names = {**special_tokens, "documents": None, "add_generation_prompt": True}
        return _compile(source).render(
            names | dict(variables or {}),
            messages=[_with_reasoning(turn) for turn in turns],
            tools=tools and [*tools],
        )
    except Exception as error:  # a template is a program, and can fail like any other
        raise SdcpError(f"the chat template failed: {one_line(error)}") from None


def literals(sources: Iterable[str]) -> Literals:
    """Collects the strings of those templates that can be parsed."""
    trees = []
    for source in sources:
        with suppress(TemplateError, RecursionError, TypeError):  # `render` tells the cause
            trees.append(_sandbox().parse(source))
    strings = {each.data for tree in trees for each in tree.find_all(nodes.TemplateData)}
    strings |= {each.attr for tree in trees for each in tree.find_all(nodes.Getattr)}
    strings |= {text for tree in trees for text in _constants(tree)}
    cuts = {text.strip() for tree in trees for text in _cuts(tree)} - {""}
    return Literals(frozenset(strings), frozenset(cuts))


def _constants(node: nodes.Node) -> list[str]:
    found = [node] if isinstance(node, nodes.Const) else node.find_all(nodes.Const)
    return [each.value for each in found if isinstance(each.value, str)]


def _cuts(tree: nodes.Template) -> Iterator[str]:
    """The first arguments of `split` and the like, also where a variable holds them."""
    calls = [(each.name, each.args) for each in tree.find_all(nodes.Filter)]
    calls += [(getattr(each.node, "attr", ""), each.args) for each in tree.find_all(nodes.Call)]
    for first in (arguments[0] for name, arguments in calls if name in _CUTTING and arguments):
        yield from _constants(first)
        if isinstance(first, nodes.Name):
            for each in tree.find_all(nodes.Assign):
                if getattr(each.target, "name", None) == first.name:
                    yield from _constants(each.node)


def _with_reasoning(turn: dict[str, Any]) -> dict[str, Any]:
    """Gives a message's reasoning both of the names that templates read, as transformers does."""
    if key := next((key for key in _REASONING_KEYS if key in turn), None):
        return {"thinking": turn[key]} | turn | {"reasoning_content": turn[key]}
    return turn


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks text for training, as a plain scope."""

    tags = {"generation"}  # noqa: RUF012 (declared by the base class)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's `tojson`, whose sorted keys and HTML escapes no model was trained on."""
    value = [*value] if isinstance(value, Iterator) else value  # what `map` and `select` give
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _Sandbox(ImmutableSandboxedEnvironment):
    """Lets a list serve as a queue, as templates that were written for llama.cpp expect."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(
        extensions=[_GenerationTag, LoopControlExtension], lstrip_blocks=True, trim_blocks=True
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox


@lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    return _sandbox().from_string(source)
