"""Derives configuration keys from dataclass fields, and has pydantic check their values."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields
from functools import cache
from types import NoneType
from typing import Any, NamedTuple, get_args, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from sdcp.errors import SdcpError
from sdcp.limits import Needs

# By the first word of pydantic's error type.
_WANTED = {
    "bool": "true or false",
    "int": "an integer",
    "float": "a number",
    "finite": "a finite number",
    "string": "a string that is not empty",
    "path": "a path",
    "tuple": "a list",
    "dataclass": "tables",
}


class BadValue(SdcpError):
    """A value that its key does not take. The message names the key."""


class Key(NamedTuple):
    """One key of the configuration, such as `api.port`."""

    name: str
    section: str  # empty at the top level
    field: str
    annotation: Any
    kind: Any  # the bare type, without its checks or `| None`
    default: Any
    secret: bool  # a field that `repr` leaves out is left out of errors too

    @property
    def variable(self) -> str:
        return "SDCP_" + self.name.upper().replace(".", "_")

    def check(self, value: object, strict: bool = False) -> Any:
        """Returns the value in canonical form, or raises BadValue. `strict` converts no types."""
        try:
            return _adapter(self.annotation, strict).validate_python(value)
        except ValidationError as error:
            # A misspelt field of a table is also missing, and its spelling is the better clue.
            first = min(error.errors(), key=lambda each: each["type"] == "missing")
            raise BadValue(self._explain(first)) from None

    def _explain(self, error: Any) -> str:
        name = ".".join([self.name, *(part for part in error["loc"] if isinstance(part, str))])
        if error["type"] == "missing":
            return f"{name} is missing"
        if error["type"] == "unexpected_keyword_argument":
            names = [key.name for key in keys_of(get_args(self.kind)[0], self.name)]
            return f"unknown key {name}; the nearest is {nearest(name, names)}"
        if error["type"] == "literal_error":
            choices = re.findall("'(.*?)'", error["ctx"]["expected"])
            wanted = f"one of {', '.join(choices)}"
        elif error["type"] != "value_error":
            wanted = _WANTED.get(error["type"].partition("_")[0], "another type of value")
        elif isinstance(cause := error["ctx"]["error"], Needs):
            wanted = str(cause)
        else:
            return f"{name}: {cause}"
        value = error["input"]
        shown = str(value).lower() if isinstance(value, bool) else repr(value)
        hidden = self.secret or "@" in shown  # a URL may hold a password
        return f"{name} needs {wanted}" + ("" if hidden else f", not {shown[:80]}")


def keys_of(owner: Any, section: str = "") -> Iterator[Key]:
    """A key for each field of a dataclass."""
    kinds, annotations = get_type_hints(owner), get_type_hints(owner, include_extras=True)
    for field in fields(owner):
        name, kind = f"{section}.{field.name}".lstrip("."), kinds[field.name]
        if NoneType in get_args(kind):
            kind = get_args(kind)[0]
        default = field.default if field.default_factory is MISSING else field.default_factory()
        yield Key(name, section, field.name, annotations[field.name], kind, default, not field.repr)


def nearest(name: str, names: Iterable[str]) -> str:
    """The most similar name. Its last part counts double, to find a key in the wrong section."""

    def likeness(one: str, other: str) -> float:
        return difflib.SequenceMatcher(None, one.lower(), other.lower()).ratio()

    leaf = name.rpartition(".")[2]
    return max(names, key=lambda n: likeness(name, n) + likeness(leaf, n.rpartition(".")[2]))


@cache
def _adapter(annotation: Any, strict: bool) -> TypeAdapter[Any]:
    config = ConfigDict(strict=strict, extra="forbid", revalidate_instances="always")
    return TypeAdapter(annotation, config=config)
