"""The files of a model folder, and whether they are all there."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sdcp.errors import SdcpError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"


class ModelError(SdcpError):
    """A model cannot be found, fetched or read."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def read_text(path: Path) -> str | None:
    """None if there is no such file."""
    try:
        return path.read_text(encoding="utf-8")
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read {path}: {one_line(error)}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    text = read_text(path)
    try:
        content = {} if text is None else json.loads(text)
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def shard_names(index: Path) -> list[str]:
    table = read_json(index).get("weight_map")
    if not isinstance(table, dict) or not table:
        raise ModelError(f"{index} lists no weights")
    for name in table.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} names {name!r}, which is not a file beside it")
    return sorted(set(table.values()))


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's safetensors files, sorted by name, each present and of full length."""
    if (folder / WEIGHTS).is_file():
        paths = [folder / WEIGHTS]
    elif (folder / WEIGHT_INDEX).is_file():
        paths = [folder / name for name in shard_names(folder / WEIGHT_INDEX)]
    else:
        raise ModelError(f"{folder} has no {WEIGHTS} or {WEIGHT_INDEX}; only safetensors is read")
    for path in paths:
        if not path.is_file():
            raise ModelError(f"{folder} is incomplete: {path.name} is missing")
        try:
            with safe_open(path, framework="numpy"):
                pass
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{path} is damaged or cut short: {one_line(error)}") from None
    return paths


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file() or all(
        (folder / name).is_file() for name in ("vocab.json", "merges.txt")
    )


def check(folder: Path, weights: bool) -> None:
    if not read_json(folder / CONFIG):
        raise ModelError(f"{folder} is not a model folder: {CONFIG} is missing or empty")
    if weights:
        weight_files(folder)
