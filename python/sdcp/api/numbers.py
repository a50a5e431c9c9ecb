"""Integers as clients send them: some languages write 40 as 40.0."""

from typing import Annotated

from pydantic import BeforeValidator, Field


def whole(value: object) -> object:
    return int(value) if type(value) is float and value.is_integer() else value


def _all_whole(value: object) -> object:
    return [*map(whole, value)] if isinstance(value, list) else value


def _flag(value: object) -> object:
    return bool(value) if value in (0, 1) else value


Flag = Annotated[bool, BeforeValidator(_flag)]  # for members of which the first release took 0 or 1
WHOLE = BeforeValidator(whole)
Integer = Annotated[int, WHOLE]
TokenIds = Annotated[list[int], Field(fail_fast=True), BeforeValidator(_all_whole)]
