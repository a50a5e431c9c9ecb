"""Annotations that say which values an option may take.

`Settings` has pydantic enforce them. Importing them needs only the standard library.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any


@dataclass(frozen=True)
class Check:
    """A function that returns a field's value in canonical form, or raises ValueError."""

    function: Callable[[Any], object]
    raw: bool = False  # it gets the value as given, before the type is checked

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import AfterValidator, BeforeValidator

        validator = (BeforeValidator if self.raw else AfterValidator)(self.function)
        return validator.__get_pydantic_core_schema__(source, handler)


class Needs(ValueError):
    """Refuses a value by describing a good one, as in "a number above 0"."""


def must_be(wanted: str, holds: Callable[[Any], object], raw: bool = False) -> Check:
    """A check that refuses any value for which `holds` is false."""

    def check(value: object) -> object:
        if not holds(value):
            raise Needs(wanted)
        return value

    return Check(check, raw)


def between(least: float, most: float) -> Check:
    """A range that includes both ends."""
    return must_be(f"a number from {least} to {most}", lambda value: least <= value <= most)


def _digest(value: object) -> bytes:
    text = value.hex() if isinstance(value, bytes) else value
    if not isinstance(text, str) or not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise Needs("a digest of 64 hex digits")
    return bytes.fromhex(text)


_FITS = must_be("a finite number below 2^63", lambda value: abs(value) < 2**63)
# As a float, TOML's largest integer rounds up to 2^63. NaN fails the comparison.
_FINITE = must_be("a finite number below 2^63", lambda value: abs(value) <= 2**63)
_ABOVE_ZERO = must_be("a number above 0", lambda value: value > 0)
_NOT_BLANK = must_be("a string that is not empty", lambda text: text.strip() and "\0" not in text)

PositiveInt = Annotated[int, _FITS, _ABOVE_ZERO]
PositiveFloat = Annotated[float, _FINITE, _ABOVE_ZERO]
NonNegativeInt = Annotated[int, _FITS, must_be("a number of 0 or more", lambda value: value >= 0)]
UpToAnHour = Annotated[float, between(0, 3600)]  # seconds
StrictBool = Annotated[bool, must_be("true or false", lambda value: type(value) is bool, raw=True)]
Text = Annotated[str, _NOT_BLANK]
Digest = Annotated[bytes, Check(_digest, raw=True)]  # 32 bytes, or their hex digits
