"""Finds what a `$ref` points to within a schema. Nothing is ever fetched."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

ROOT_BASE = "https://schema.invalid/"  # urljoin resolves only under a scheme that it knows

_DATA = {"const", "enum", "default", "examples"}
_TABLES = {"properties", "patternProperties", "$defs", "definitions"}


class Place(NamedTuple):
    """A part of a schema, its path, and the URI that references in it start from."""

    value: Any
    path: str
    base: str


class References:
    """Resolves JSON pointers, anchors and ids."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        draft = str(schema.get("$schema"))
        self._id = "id" if "draft-03" in draft or "draft-04" in draft else "$id"
        self.root = Place(schema, "#", self.base_of(schema, ROOT_BASE))

    def base_of(self, schema: object, outer: str) -> str:
        """The base URI inside a subschema, given the one around it."""
        name = schema.get(self._id) if isinstance(schema, Mapping) else None
        return _join(outer, name.partition("#")[0]) if isinstance(name, str) else outer

    def find(self, reference: str, base: str) -> Place | None:
        """The target, or None if it is missing or in another document."""
        address, _, fragment = reference.partition("#")
        fragment = unquote(fragment)
        # Generators put ids on subschemas and still write pointers from the root.
        for uri in (_join(base, address), _join(self.root.base, address)):
            if fragment and not fragment.startswith("/"):
                place = self._named.get(f"{uri}#{fragment}")
            else:
                start = self.root if uri == self.root.base else self._named.get(uri)
                place = start and self._follow(start, fragment)
            if place and isinstance(place.value, Mapping | bool):
                return place
        return None

    def _follow(self, place: Place, pointer: str) -> Place | None:
        value, path, base = place
        for step in pointer.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(value, list | tuple):
                value = {str(index): item for index, item in enumerate(value)}
            if not isinstance(value, Mapping) or key not in value:
                return None
            value = value[key]
            base = self.base_of(value, base)
        return Place(value, path + pointer, base)

    @cached_property
    def _named(self) -> dict[str, Place]:
        named: dict[str, Place] = {}
        places, seen = [self.root], set()
        for place in places:
            schema, path, base = place
            if not isinstance(schema, Mapping) or id(schema) in seen:
                continue
            seen.add(id(schema))
            named.setdefault(base, place)
            for key, value in schema.items():
                inner: dict[str, Any] = {}
                if key in ("id", "$id") and isinstance(value, str) and "#" in value:
                    named.setdefault(f"{base}#{value.partition('#')[2]}", place)
                elif key in ("$anchor", "$dynamicAnchor"):
                    named.setdefault(f"{base}#{value}", place)
                elif key in _TABLES and isinstance(value, Mapping):
                    inner = {f"{key}/{name}": item for name, item in value.items()}
                elif key not in _DATA and isinstance(value, list | tuple):
                    inner = {f"{key}/{index}": item for index, item in enumerate(value)}
                elif key not in _DATA:
                    inner = {key: value}
                for step, item in inner.items():
                    if isinstance(item, Mapping):
                        places.append(Place(item, f"{path}/{step}", self.base_of(item, base)))
        return named


def _join(base: str, address: str) -> str:
    try:
        return urljoin(base, address)
    except ValueError:  # not a URL, but it can still equal an id
        return address
