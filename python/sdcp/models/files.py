"""Reads a model's small files, and writes those that are kept between starts."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from sdcp.errors import ModelError


def read_bytes(path: Path, limit_bytes: int | None = None) -> bytes | None:
    """A file's bytes, or None if there is no such file."""
    try:
        if limit_bytes is not None and path.stat().st_size > limit_bytes:
            raise ModelError(f"{path} is over {limit_bytes >> 20} MiB")
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object, or an empty one if there is no such file."""
    data = read_bytes(path)
    try:
        content = {} if data is None else json.loads(data)
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def cache_folder() -> Path:
    """Where results are kept that only save time. It may be missing or read-only."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sdcp")


def write_whole(path: Path, data: bytes) -> None:
    """Writes a file, and its folders, so that no other process sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as private:
        staged = Path(private, path.name)
        staged.write_bytes(data)
        staged.replace(path)
