"""Writes the small files that are kept between starts."""

import tempfile
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """Writes a file, and its folders, so that no other process sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as private:
        staged = Path(private, path.name)
        staged.write_bytes(data)
        staged.replace(path)
