"""Builds the `tokenizers` object of a folder, and finds the bytes that a token stands for."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from sdcp.models.folder import ModelError, has_tokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile(r"<0x([89A-Fa-f][0-9A-Fa-f])>")
# Byte-level vocabularies write a visible byte as itself, and number the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}


def load_backend(folder: Path, settings: dict[str, Any], model_type: object) -> Any:
    if not has_tokenizer(folder):
        raise ModelError(f"{folder} has no tokenizer.json")
    if (folder / "tokenizer.json").is_file():
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    elif str(settings.get("tokenizer_class") or model_type).lower().startswith("gpt2"):
        backend = _gpt2_backend(folder, settings)
    else:
        raise ModelError(f"{folder} has no tokenizer.json, and vocab.json is read only for GPT-2")
    backend.no_truncation()
    backend.no_padding()
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = settings.get("added_tokens_decoder") or {}
    for entry in (listed[key] for key in sorted(listed, key=int)):
        if entry["content"] not in known:
            flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
            backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
    return backend


def _gpt2_backend(folder: Path, settings: dict[str, Any]) -> Any:
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    )
    prefix_space = bool(settings.get("add_prefix_space"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if backend.token_to_id("<|endoftext|>") is not None:
        backend.add_special_tokens(["<|endoftext|>"])
    return backend


class Speller:
    """Decodes a token at a time, into bytes, since a token can end inside a character."""

    def __init__(self, backend: Any) -> None:
        self._decoder = backend.decoder
        layout = json.loads(self._decoder.__getstate__()) if self._decoder else {}
        self._steps = {step.get("type") for step in layout.get("decoders", [layout])}
        if unfit := self._steps & {"BPEDecoder", "CTC"}:
            raise ValueError(f"its {unfit.pop()} decoder cannot stream")

    def spell(self, piece: str, first: bool) -> bytes:
        """At the start of a text, some decoders drop the space that begins a word."""
        if "ByteLevel" in self._steps:
            try:
                return bytes([_BYTE_OF[character] for character in piece])
            except KeyError:  # an added token, written plainly
                return piece.encode()
        if "ByteFallback" in self._steps and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        join = self._decoder.decode if self._decoder else " ".join
        text: str = join([piece]) if first else join(["a", piece])[1:]
        return text.encode()
