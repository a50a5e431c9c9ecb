"""Renders chat templates, with the Jinja names and settings that published ones expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, LoopControlExtension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sdcp.errors import SdcpError, one_line

Json = Mapping[str, Any]


def render(
    templates: Mapping[str, str],
    special_tokens: Mapping[str, str],
    messages: Sequence[Json],
    tools: Sequence[Json] | None,
    variables: Json | None = None,
) -> str:
    """The conversation as a prompt, followed by the opening of the assistant's turn."""
    source = (tools and templates.get("tool_use")) or templates.get("default")
    if not source:
        raise SdcpError("the model has no chat template; send a plain prompt instead")
    if not messages:
        raise SdcpError("a chat needs at least one message")
    try:
        # Templates ask whether a field is present, so a null one has to be absent.
        turns = [{key: item for key, item in turn.items() if item is not None} for turn in messages]
        names = {**special_tokens, "documents": None, "add_generation_prompt": True}
        return _compile(source).render(names | dict(variables or {}), messages=turns, tools=tools)
    except Exception as error:  # a template is a program, and can fail like any other
        raise SdcpError(f"the chat template failed: {one_line(error)}") from None


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks text for training, as a plain scope."""

    tags = {"generation"}  # noqa: RUF012 (declared by the base class)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Replaces Jinja's `tojson`, whose sorted keys and HTML escapes no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        extensions=[_GenerationTag, LoopControlExtension], lstrip_blocks=True, trim_blocks=True
    )
    sandbox.filters["tojson"] = _to_json
    functions = {
        "raise_exception": _refuse,
        "strftime_now": lambda layout: datetime.now().strftime(layout),
    }
    return sandbox.from_string(source, globals=functions)
