"""Encodes and spells tokens with a tokenizer of the `tokenizers` package, the backend."""

import json
import re
from typing import Any

_LONG_TEXT_CHARS = 4096
_BYTE_TOKEN = re.compile(r"<0x([89A-Fa-f][0-9A-Fa-f])>")
# Byte-level vocabularies write a visible byte as itself, and number the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}


def encode(backend: Any, text: str, special: bool = False) -> list[int]:
    """Tokenizes a text, and lets other threads run meanwhile if it is long."""
    if len(text) < _LONG_TEXT_CHARS:
        return list(backend.encode(text, add_special_tokens=special).ids)
    # Only the batch calls release the GIL.
    return list(backend.encode_batch_fast([text], add_special_tokens=special)[0].ids)


def byte_level(piece: str) -> bytes:
    """The bytes of a token of a byte-level vocabulary."""
    try:
        return bytes([_BYTE_OF[character] for character in piece])
    except KeyError:  # an added token, written plainly
        return piece.encode()


class Speller:
    """Decodes a token at a time, into bytes, since a token can end inside a character."""

    def __init__(self, backend: Any) -> None:
        self._decoder = backend.decoder
        layout = json.loads(self._decoder.__getstate__()) if self._decoder else {}
        self._steps = {step.get("type") for step in layout.get("decoders", [layout])}
        if unfit := self._steps & {"BPEDecoder", "CTC"}:
            raise ValueError(f"its {unfit.pop()} decoder cannot stream")

    def spell(self, piece: str, first: bool) -> bytes:
        """A token's bytes. If it is `first` in a text, some decoders drop its leading space."""
        if "ByteLevel" in self._steps:
            return byte_level(piece)
        if "ByteFallback" in self._steps and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        join = self._decoder.decode if self._decoder else " ".join
        text: str = join([piece]) if first else join(["a", piece])[1:]
        return text.encode()
