"""The keys of the configuration, read off `Settings`, and the values that each may take."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from sdcp.cluster import ports
from sdcp.config.settings import Settings
from sdcp.errors import SdcpError
from sdcp.transport.patterns import canonical

_DERIVED = {"cache.uri", "cache.folder", "cache.socket_dir", "router.always_speculate"}
_DERIVED |= {"draft_engine.tensor_parallel"}  # a draft model is never split
_RENAMED = {"api.api_keys": "api.keys"}
_DTYPES = ("auto", "float32", "bfloat16", "float16", "int8")
_CHOICES = {"engine.dtype": _DTYPES, "draft_engine.dtype": _DTYPES}
_FORMS = {
    f"{section}.{field}": form
    for section in ("engine", "draft_engine")
    for field, form in (
        ("device", (r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N")),
        ("factory", (r"[\w.]+:\w+", "the form module:Class")),
    )
}
_URIS = {
    "node.routers",
    "cache.peers",
    "cache.kv_peers",
    "cache.trusted_caches",
    "verifier.trusted_drafters",
    "router.peers.uri",
}
# Any other number is below 2**63, and may be 0 only if that is its default.
_RANGES = {
    "verifiers": (1, 64),
    "verifier.prefix_tokens": (0, 2**32),
    "drafter.prefix_tokens": (0, 2**32),
    "api.port": (0, 65535),
    "api.drain_s": (0, 3600),
    "metrics.port": (1, 65535),
    "node.drain_s": (0, 3600),
    "node.ttl_ms": (100, 3_600_000),
    "engine.threads": (0, 1024),
    "draft_engine.threads": (0, 1024),
    "drafter.sparse_top": (0, 4096),
    "verifier.grace_s": (0, 3600),
    "transport.drafter_share": (0.001, 1),
    "transport.streams": (1, 2**31 - 1),
    "transport.header_bytes": (1024, 2**31 - 1),
}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_WANTED = {bool: "true or false", int: "an integer", float: "a number"}


class BadValue(SdcpError):
    """Its text begins with the key."""


class Key(NamedTuple):
    name: str
    section: str  # empty at the top level
    field: str
    kind: Any  # without its `| None`
    default: Any

    @property
    def variable(self) -> str:
        return "SDCP_" + self.name.upper().replace(".", "_")


@cache
def keys() -> dict[str, Key]:
    found: list[Key] = []
    for key in _keys_of(Settings, ""):
        found += _keys_of(key.kind, key.name) if is_dataclass(key.kind) else [key]
    return {key.name: key for key in found if key.name not in _DERIVED}


def _keys_of(owner: Any, section: str) -> Iterator[Key]:
    hints = get_type_hints(owner)
    for field in fields(owner):
        name, kind = f"{section}.{field.name}".lstrip("."), hints[field.name]
        if isinstance(kind, UnionType) or NoneType in get_args(kind):
            kind = next(each for each in get_args(kind) if each is not NoneType)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        yield Key(_RENAMED.get(name, name), section, field.name, kind, default)


def nearest(name: str, names: Iterable[str]) -> str:
    """The last part counts double, which finds a key that was put in the wrong section."""

    def likeness(one: str, other: str) -> float:
        return difflib.SequenceMatcher(None, one.lower(), other.lower()).ratio()

    leaf = name.rpartition(".")[2]
    return max(names, key=lambda n: likeness(name, n) + likeness(leaf, n.rpartition(".")[2]))


def from_text(key: Key, text: str) -> object:
    """What a variable or a flag means in TOML's terms. Text that means nothing stays text."""
    try:
        if get_origin(key.kind) is tuple:
            if text.lstrip().startswith("["):
                return tomllib.loads(f"list = {text}")["list"]
            return [part.strip() for part in text.split(",")]
        if key.kind is bool:
            return _TRUTH[text.strip().lower()]
        return key.kind(text) if key.kind in (int, float) else text
    except tomllib.TOMLDecodeError:
        raise BadValue(f"{key.name} begins with [ but is not a TOML array") from None
    except (KeyError, ValueError):
        return text


def convert(key: Key, value: object, base: Path) -> Any:
    """`base` is what a relative path starts from."""
    kind = key.kind
    if get_origin(kind) is tuple:
        item = key._replace(kind=get_args(kind)[0])
        return tuple(convert(item, v, base) for v in (value if type(value) is list else [value]))
    if is_dataclass(kind):
        return _table(key, value, base)
    if kind in _WANTED:
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise _needs(key, _WANTED[kind], value)
        return value if kind is bool else kind(_in_range(key, value))
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise _needs(key, "a string that is not empty", value)
    choices = get_args(kind) if get_origin(kind) is Literal else _CHOICES.get(key.name)
    if choices and value not in choices:
        raise _needs(key, f"one of {', '.join(choices)}", value)
    if key.name in _FORMS and not re.fullmatch(_FORMS[key.name][0], value):
        raise _needs(key, _FORMS[key.name][1], value)
    return _string(key, value, base)


def _string(key: Key, value: str, base: Path) -> object:
    try:
        if key.kind is Path:
            return base / Path(value).expanduser()
        if key.name == "node.listen":
            ports.parse(value)
        if key.kind is not bytes:
            return canonical(value) if key.name in _URIS else value
    except (ValueError, RuntimeError, SdcpError) as error:
        raise BadValue(f"{key.name}: {error}") from None
    if not re.fullmatch("[0-9a-fA-F]{64}", value):
        raise _needs(key, "a digest of 64 hex digits", value)
    return bytes.fromhex(value)


def _in_range(key: Key, value: Any) -> Any:
    if key.name in _RANGES:
        least, most = _RANGES[key.name]
        if not least <= value <= most:
            raise _needs(key, f"a number from {least} to {most}", value)
    elif not abs(value) < 2**63:  # true of NaN too
        raise _needs(key, "a finite number below 2^63", value)
    elif value < 0 or (value == 0 and key.default != 0):
        raise _needs(key, "a number " + ("of 0 or more" if key.default == 0 else "above 0"), value)
    return value


def _table(key: Key, value: object, base: Path) -> object:
    inner = {each.field: each for each in _keys_of(key.kind, key.name)}
    if not isinstance(value, dict):
        raise _needs(key, f"tables of {', '.join(inner)}", value)
    for name in value.keys() - inner.keys():
        closest = inner[nearest(name, inner)].name
        raise BadValue(f"unknown key {key.name}.{name}; the nearest is {closest}")
    for name, each in inner.items():
        if each.default is MISSING and name not in value:
            raise BadValue(f"{each.name} is missing")
    return key.kind(**{name: convert(inner[name], each, base) for name, each in value.items()})


def _needs(key: Key, wanted: str, value: object) -> BadValue:
    shown = str(value).lower() if isinstance(value, bool) else repr(value)[:80]
    if key.name in ("api.keys", "draft_server.api_key"):
        return BadValue(f"{key.name} needs {wanted}")
    return BadValue(f"{key.name} needs {wanted}, not {shown}")
