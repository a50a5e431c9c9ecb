"""The members with which vLLM's and llama-server's clients constrain the output."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from sdcp.api.http.body import Body, Items
from sdcp.frontend import grammars
from sdcp.frontend.params import BadParameter, naming_constraint
from sdcp.grammar.schemas import MAX_GRAMMAR_CHARS

_MAX_SCHEMA_TEXT_CHARS = 2 * MAX_GRAMMAR_CHARS  # too short to hold more values than a body may


def _parsed(value: object) -> object:
    if not isinstance(value, str):
        return value
    if len(value) > _MAX_SCHEMA_TEXT_CHARS:
        raise ValueError(f"may have at most {_MAX_SCHEMA_TEXT_CHARS} characters as a string")
    try:
        return json.loads(value.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None


Schema = Annotated[
    dict[str, Any], BeforeValidator(_parsed, json_schema_input_type=dict[str, Any] | str)
]
Choices = Annotated[Items[str], Field(max_length=16_384)]


class StructuredOutputs(Body):
    """Exactly one kind of constraint."""

    harmless = ("disable_any_whitespace", "disable_fallback")
    unsupported = {"disable_additional_properties": (False,)}  # noqa: RUF012

    json_: Annotated[Schema | None, Field(alias="json")] = None
    choice: Choices | None = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False

    def given(self) -> Iterator[tuple[str, str, Any]]:
        """The name, the kind and the value of each constraint."""
        for field, value in self:
            if value is not None and value is not False:
                yield f"structured_outputs.{(kind := field.rstrip('_'))}", kind, value


# The kind of each member of a request that is a constraint by itself.
KINDS = {
    "guided_json": "json",
    "guided_choice": "choice",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "grammar": "grammar",
}
_TO_LARK = {
    "choice": grammars.from_choices,
    "regex": grammars.from_regex,
    "grammar": grammars.from_grammar,
}


def constraint_of(members: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of the one of a request's members that constrains it, and its fields of `Params`."""
    given = [(name, kind, members[name]) for name, kind in KINDS.items()]
    given = [each for each in given if each[2] is not None and each[::2] != ("grammar", "")]
    if (outputs := members["structured_outputs"]) is not None:
        if not (inner := [*outputs.given()]):
            complaint = "needs one of json, choice, regex, grammar and json_object"
            raise BadParameter("structured_outputs", complaint)
        given += inner
    if not given:
        return "", {"grammar": None}
    (name, kind, value), others = given[0], [each[0] for each in given[1:]]
    if (members["response_format"] or {}).get("type", "text") != "text":
        others.append("response_format")
    if others:
        raise BadParameter(name, f"cannot be combined with {others[0]}")
    if kind in ("json", "json_object"):
        wrapper = {"schema": value if kind == "json" else {"type": "object"}}
        form = {"type": "json_schema", "json_schema": wrapper}
        return name, {"grammar": None, "response_format": form}
    with naming_constraint(name):
        return name, {"grammar": _TO_LARK[kind](value), "response_format": None}
