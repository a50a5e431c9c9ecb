"""Reads the names of GGUF files as llama.cpp does: which are parts of one, and which has a tag."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from sdcp.errors import ModelError

_PART = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})\.gguf")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# Importance matrices, image encoders and prediction heads are published as GGUF too.
_NOT_MODELS = ("imatrix", "mmproj", "mtp-", "dflash-", "eagle3-", "dspark-")


def parts_of(name: str) -> list[str]:
    """The names of all parts of a split file, given any. Any other name gives only itself."""
    match = _PART.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}.gguf" for number in range(1, int(match[3]) + 1)]


def models_among(files: Iterable[str]) -> list[str]:
    """The GGUF models among a repository's files, sorted, each by its first part."""
    return sorted(
        {
            parts_of(file)[0]
            for file in files
            if file.endswith(".gguf")
            and not any(word in PurePosixPath(file).name for word in _NOT_MODELS)
        }
    )


def choose(files: Iterable[str], tag: str) -> str:
    """The first model that has `tag` as a word of its path, in either case.

    Without a tag it is Q4_K_M, or else Q8_0, or else the first of all.
    """
    models = models_among(files)
    if not models:
        raise ModelError("it has no GGUF model")
    for wanted in (tag,) if tag else _DEFAULT_TAGS:
        word = re.compile(rf"(^|[-./]){re.escape(wanted)}[-.]", re.IGNORECASE)
        if found := next(filter(word.search, models), None):
            return found
    if tag:
        raise ModelError(f"no GGUF file has the tag {tag}; there are: {', '.join(models)}")
    return models[0]
