"""Reads `Settings` from a TOML file, SDCP_* variables and flags, in rising precedence."""

import codecs
import difflib
import re
import tomllib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

from sdcp.config.schema import BadValue, Key, keys_of, nearest
from sdcp.config.settings import Settings, keys
from sdcp.errors import SdcpError
from sdcp.limits import Text

VERSION = 1
FILE_VARIABLE = "SDCP_CONFIG"

_MAX_FILE_BYTES = 1 << 20
# Kubernetes makes these for any Service whose name begins with "sdcp".
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP)|_PORT=(tcp|udp)://")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_LOOKALIKES = {
    "\u00a0": "a no-break space",
    "\u200b": "a zero-width space",
    "\ufeff": "a byte order mark",
    "\u3000": "an ideographic space",
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "a curly quote"),
}


class Given(NamedTuple):
    """A value for a key, and the file, variable or flag that gave it."""

    key: str
    value: object
    source: str
    base: Path | None = None  # a file's folder; None for the text of a variable or a flag


def load(
    path: Path | None = None, environ: Mapping[str, str] | None = None, flags: Iterable[Given] = ()
) -> Settings:
    return build([*read(path, environ or {}), *flags])


def read(path: Path | None, environ: Mapping[str, str]) -> list[Given]:
    if path is None and environ.get(FILE_VARIABLE):
        path = Path(environ[FILE_VARIABLE])
    return [*(() if path is None else _from_file(path)), *_from_environment(environ)]


def build(entries: Iterable[Given]) -> Settings:
    """Makes `Settings` of the entries. A later one replaces an earlier, but all are checked."""
    sections: dict[str, dict[str, Any]] = {"": {}}
    sources: dict[tuple[str, str], str] = {}
    for name, value, source, base in entries:
        key = keys().get(name)
        if key is None:
            closest = nearest(name, keys())
            raise SdcpError(f"{source}: unknown key {name}; the nearest is {closest}")
        try:
            if base is None and isinstance(value, str):
                value = _from_text(key, value)
            value = _convert(key, value, base or Path.cwd())
        except BadValue as error:
            raise SdcpError(f"{source}: {error}") from None
        sections.setdefault(key.section, {})[key.field] = value
        sources[key.section, key.field] = f"{source}: {name}"

    def make(kind: Any, section: str, values: dict[str, Any]) -> Any:
        """Makes a section. If it refuses a combination of fields, the error names their sources."""
        if (complaint := _complaint(kind, values)) is None:
            return kind(**values)
        given = [field for field in values if (section, field) in sources]
        guilty = [f for f in given if _complaint(kind, {f: values[f]}) == complaint] or given
        raise SdcpError(f"{', '.join(sources[section, f] for f in guilty)}: {complaint}")

    top, defaults = sections.pop(""), Settings()
    for section, values in sections.items():
        top[section] = make(type(getattr(defaults, section)), section, values)
    settings: Settings = make(Settings, "", top)
    return settings


def _from_text(key: Key, text: str) -> object:
    """The TOML value that a variable or a flag stands for. Text that does not parse stays text."""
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


def _convert(key: Key, value: object, base: Path) -> object:
    """Checks a TOML value. One item may stand for a list, and a relative path starts at `base`."""
    if get_origin(key.kind) is tuple:
        # Not strictly, since a TOML table stands for a dataclass.
        items = value if isinstance(value, list) else [value]
        return key.check([_with_paths(key, item, base) for item in items])
    if key.kind is not Path:
        return key.check(value, strict=True)
    try:
        return base / Path(key._replace(annotation=Text).check(value, strict=True)).expanduser()
    except RuntimeError as error:  # an unknown user's home
        raise BadValue(f"{key.name}: {error}") from None


def _with_paths(key: Key, item: object, base: Path) -> object:
    """An item of a list. If it is a table, its relative paths start at `base`."""
    if not isinstance(item, dict) or not is_dataclass(table := get_args(key.kind)[0]):
        return item
    paths = (each for each in keys_of(table, key.name) if each.kind is Path and each.field in item)
    return item | {each.field: _convert(each, item[each.field], base) for each in paths}


def _complaint(kind: Any, values: dict[str, Any]) -> str | None:
    try:
        kind(**values)
    except SdcpError as error:
        return str(error)
    return None


def _from_environment(environ: Mapping[str, str]) -> Iterator[Given]:
    variables = {key.variable: key for key in keys().values()}
    for name, text in sorted(environ.items()):
        if not name.startswith("SDCP_") or name == FILE_VARIABLE or not text:
            continue
        if _SERVICE_LINK.search(f"{name}={text}"):
            continue
        if name in variables:
            yield Given(variables[name].name, text, name)
            continue
        names = [each.removeprefix("SDCP_") for each in (*variables, FILE_VARIABLE)]
        stem = name.removeprefix("SDCP_")
        complaint = f"unknown variable {name}; the nearest is SDCP_{nearest(stem, names)}"
        # One that resembles nothing of ours may belong to a script around sdcp.
        if difflib.get_close_matches(stem, names, 1, 0.7):
            raise SdcpError(complaint)
        warnings.warn(f"ignoring the {complaint}", stacklevel=1)


def _from_file(path: Path) -> Iterator[Given]:
    table = _parse(path)
    version = table.pop("version", VERSION)
    if type(version) is not int:
        raise SdcpError(f"{path}: version needs an integer, not {version!r}")
    if version != VERSION:
        raise SdcpError(f"{path} has version {version!r}; this sdcp reads only {VERSION}")
    sections = {key.section for key in keys().values()}
    base = path.absolute().parent
    for name, value in table.items():
        if name in sections and not isinstance(value, dict):
            example = next(key for key in keys().values() if key.section == name)
            raise SdcpError(f"{path}: {name} is a [section], of keys such as {example.name}")
        if isinstance(value, dict) and name not in keys() and (value or name in sections):
            yield from (Given(f"{name}.{k}", v, str(path), base) for k, v in value.items())
        else:
            yield Given(name, value, str(path), base)


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SdcpError(f"cannot read the configuration {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise SdcpError(f"{path} is over {_MAX_FILE_BYTES} bytes, too large for a configuration")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SdcpError(f"{path}, line {line}, is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise SdcpError(f"{path} holds NUL bytes, as UTF-16 does; save the file as UTF-8")
    try:
        return tomllib.loads(re.sub(r"\r+\n?", "\n", text))
    except tomllib.TOMLDecodeError as error:
        raise SdcpError(f"{path} is not valid TOML: {error}{_hint(text, str(error))}") from None
    except RecursionError:
        raise SdcpError(f"{path} nests too deeply") from None


def _hint(text: str, complaint: str) -> str:
    """Names a look-alike character in the bad line. The line may hold a key, so is not quoted."""
    found = re.search(r"at line (\d+)", complaint)
    line = re.split(r"\r+\n?|\n", text)[int(found[1]) - 1 if found else -1]
    culprit = next((name for sign, name in _LOOKALIKES.items() if sign in line), None)
    return "" if culprit is None else f"; that line holds {culprit}"
