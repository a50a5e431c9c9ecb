"""Strict reading of JSON bodies, with errors that name the key at fault."""

import json
from collections.abc import Mapping
from typing import Annotated, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from sdcp.api.http import uploads
from sdcp.api.http.responses import ApiError

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]


class _Refused(ValueError):
    def __init__(self, key: str, neutral: tuple[object, ...]) -> None:
        leave = f"; leave it out or send {json.dumps(neutral[0])}" if neutral else ""
        super().__init__(f"is not supported{leave}")
        self.key = key


class Body(BaseModel):
    """A JSON object in a request. Null means absent, and an unknown key is refused by name."""

    model_config = ConfigDict(strict=True, frozen=True)
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}  # with the values that may pass
    harmless: ClassVar[tuple[str, ...]] = ()  # keys that are ignored
    nullable: ClassVar[tuple[str, ...]] = ()  # keys whose null is kept

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, members: object) -> object:
        if not isinstance(members, dict):
            raise ValueError("must be a JSON object")
        known = cls.model_fields
        for key, value in members.items():
            if value is not None and key not in known and key not in cls.harmless:
                neutral = cls.unsupported.get(key, ())
                if value not in neutral:
                    raise _Refused(key, neutral)
        return {
            key: value
            for key, value in members.items()
            if key in known and (value is not None or key in cls.nullable)
        }

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(uploads.parse(data))
        except ValidationError as errors:
            raise _explain(errors) from None  # its own text quotes the prompt


def _explain(errors: ValidationError) -> ApiError:
    first = errors.errors(include_input=False)[0]
    steps, code = list(first["loc"]), "invalid_value"
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, _Refused):
        steps, code = [*steps, cause.key], "unsupported_parameter"
    if first["type"] == "missing":
        cause, code = "is required", "missing_required_parameter"
    complaint = cause or first["msg"].replace("Input should", "must")
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
    return ApiError(400, f"{path or 'the body'} {complaint}", code, path or None)
