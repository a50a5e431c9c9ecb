"""Reads tokenizer.json, or GPT-2's two files, without the changes that a tokenizer class makes.

This reading defines a folder's tokenizer digest, which so does not depend on the version of
transformers. Roles of different releases compare that digest, so it must not change.
"""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read(files: Mapping[str, bytes]) -> tuple[Any, dict[str, str]]:
    """The backend and the named tokens. Raises for any other layout."""
    settings = json.loads(files["tokenizer_config.json"])
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= json.loads(files.get("special_tokens_map.json", b"{}"))
    if "tokenizer.json" in files:
        backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    else:
        backend = _gpt2_backend(files, settings)

    known = _added(backend)
    listed = settings.get("added_tokens_decoder") or {}
    for entry in (listed[key] for key in sorted(listed, key=int)):
        if entry["content"] not in known:
            flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
            backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
    named = {}
    for name, value in settings.items():
        content = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(content, str):
            named[name] = content
    backend.add_special_tokens(sorted(set(named.values()) - _added(backend)))
    return backend, named


def _added(backend: Any) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}


def _gpt2_backend(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> Any:
    family = settings.get("tokenizer_class") or json.loads(files["config.json"]).get("model_type")
    if not str(family).lower().startswith("gpt2"):
        raise ValueError("only GPT-2's vocab.json can be read without its class")
    lines = files["merges.txt"].decode().splitlines()
    merges: list[Any] = [
        tuple(line.split(" ")) for line in lines if not line.startswith("#version")
    ]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(json.loads(files["vocab.json"]), merges))
    prefix_space = bool(settings.get("add_prefix_space"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if backend.token_to_id("<|endoftext|>") is not None:
        backend.add_special_tokens(["<|endoftext|>"])
    return backend
