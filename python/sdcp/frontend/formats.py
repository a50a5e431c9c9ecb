"""OpenAI's `response_format`, as a grammar."""

from collections.abc import Mapping

from sdcp.grammar.schemas import BadGrammar, json_part

_MEMBERS = {"name", "description", "strict", "schema"}


def grammar_of(response_format: object) -> str | None:
    """Raises BadGrammar."""
    if response_format is None:
        return None
    if not isinstance(response_format, Mapping):
        raise BadGrammar("must be an object with a type")
    given = {key: value for key, value in response_format.items() if value is not None}
    kind = given.pop("type", None)
    if kind not in ("text", "json_object", "json_schema"):
        raise BadGrammar("needs a type of text, json_object or json_schema")
    schema: object = {"type": "object"}
    if kind == "json_schema":
        wrapper = given.pop("json_schema", None)
        if not isinstance(wrapper, Mapping) or "schema" not in wrapper:
            raise BadGrammar("of type json_schema needs json_schema.schema")
        given |= {f"json_schema.{key}": None for key in wrapper if key not in _MEMBERS}
        schema = wrapper["schema"]
    if given:
        raise BadGrammar(f"of type {kind} has no member {next(iter(given))}")
    return None if kind == "text" else f"start: {json_part(schema)}"
