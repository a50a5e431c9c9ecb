"""Reads the names of GGUF files as llama.cpp does: which are parts of one, and which has a tag."""

import re

_PART = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})\.gguf")


def parts_of(name: str) -> list[str]:
    """The names of all parts of a split file, given any. Any other name gives only itself."""
    match = _PART.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}.gguf" for number in range(1, int(match[3]) + 1)]
