"""API keys, and the file that names them and gives their limits."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sdcp.errors import SdcpError

MAX_FILE_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z0-9._@+-]{1,64}")
_Limit = Annotated[int, Field(gt=0, lt=2**63)] | None


@dataclass(frozen=True)
class Key:
    """An API key, and what its holder may do."""

    name: str
    secret: str = field(repr=False)
    max_sessions: int | None = None
    tokens_per_minute: int | None = None
    monitor: bool = True  # it may read the metrics and the status, which cover all keys


class _Table(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _Entry(_Table):
    key: str
    max_sessions: _Limit = None
    tokens_per_minute: _Limit = None
    monitor: bool = False


class _File(_Table):
    version: Literal[1] = 1
    keys: dict[str, _Entry]


def unnamed(secrets: Sequence[str]) -> list[Key]:
    """The keys of `api.keys`, named by their place in it."""
    return [Key(f"key-{place}", secret) for place, secret in enumerate(dict.fromkeys(secrets), 1)]


def read_keys(path: Path, others: Sequence[Key] = ()) -> list[Key]:
    """`others`, and then the file's keys. No error quotes a secret."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SdcpError(f"{path} is over {MAX_FILE_BYTES} bytes")
        entries = _File.model_validate(tomllib.loads(path.read_text("utf-8-sig"))).keys
    except OSError as error:
        raise SdcpError(f"cannot read the API keys in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SdcpError(f"{path} is not UTF-8; save it as that") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SdcpError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as errors:
        first = errors.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"]))
        if len(first["loc"]) < 3 and where not in _File.model_fields:  # it may name a secret
            raise SdcpError(f'{path}: give each key a table: [keys.NAME] and key = "..."') from None
        raise SdcpError(f"{path}: {where}: {first['msg'].lower()}") from None
    keys = {key.secret: key for key in others}
    for name, entry in entries.items():
        if not _NAME.fullmatch(name) or any(name == key.name for key in others):
            raise SdcpError(
                f"{path}: the name {name[:80]!r} must be 1 to 64 letters, digits and ._@+-, "
                "and not that of one of api.keys"
            )
        if not re.fullmatch("[!-~]+", entry.key):
            raise SdcpError(f"{path}: the key of {name} must be ASCII, without spaces")
        if entry.key in keys:
            raise SdcpError(f"{path}: {name} has the same key as {keys[entry.key].name}")
        limits = entry.max_sessions, entry.tokens_per_minute
        keys[entry.key] = Key(name, entry.key, *limits, entry.monitor)
    return list(keys.values())
