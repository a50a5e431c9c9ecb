"""The JSON schemas of request bodies, as an OpenAPI document's components."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from sdcp.api.http.body import Body
from sdcp.frontend.params import FallbackFloat
from sdcp.frontend.request import Json
from sdcp.protocol.codes import Rule

_ANY_TEXT = "any text"
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_WORDS = ("none", "auto", "required", *(rule.name.lower() for rule in Rule))


def schemas_of(bodies: Iterable[type[Body]]) -> tuple[dict[type[Any], Json], Json]:
    """A reference to each body's schema, and the schemas by name."""
    references, whole = models_json_schema(
        [(body, "validation") for body in dict.fromkeys(bodies)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Generator,
    )
    return {body: reference for (body, _), reference in references.items()}, whole["$defs"]


class _Generator(GenerateJsonSchema):
    """Describes what a client may send, and not what validators turn that into."""

    def normalize_name(self, name: str) -> str:
        """`Message` for `_Message`, or `OpenaiSchemaMessage` if that is taken."""
        words = re.findall("[a-zA-Z0-9]+", name.removeprefix("sdcp.api."))
        return "".join(word[0].upper() + word[1:] for word in words)

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Corrects the keywords of constraints that pydantic checks outside a validator."""
        described = super().generate_inner(schema)
        keywords = _BOUNDS
        if "array" in _types(described):
            keywords = keywords | {"minLength": "minItems", "maxLength": "maxItems"}
        for wrong in keywords.keys() & described.keys():
            described[keywords[wrong]] = described.pop(wrong)
        return described

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Leaves out a default that has another type than a client sends."""
        if "json_schema_input_schema" in schema["schema"]:
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)

    def encode_default(self, dft: Any) -> Any:
        return super().encode_default(float(dft) if isinstance(dft, FallbackFloat) else dft)

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        described.pop("title", None)
        return described

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        """Adds the strings that the validator turns into another type, as for `stop: "x"`."""
        described, validator = super().function_before_schema(schema), schema["function"]
        if validator["type"] != "no-info" or "json_schema_input_schema" in schema:
            return described
        if _converts(validator["function"], _ANY_TEXT):
            return {"anyOf": [{"type": "string"}, described]}
        words = [word for word in _WORDS if _converts(validator["function"], word)]
        return {"anyOf": [{"enum": words}, described]} if words else described


def _types(schema: Json) -> list[object]:
    return [
        schema.get("type"),
        *(kind for part in schema.get("anyOf", ()) for kind in _types(part)),
    ]


def _converts(validator: Callable[[Any], object], text: str) -> bool:
    try:
        return not isinstance(validator(text), str)
    except ValueError:
        return False
