"""Turns text and chats into tokens, and tokens back into text."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from sdcp.errors import ModelError, SdcpError, one_line
from sdcp.models.chat import Json, render
from sdcp.models.checkpoint import Checkpoint, TokenizerParts
from sdcp.models.digests import cbor_digest

_LONG_TEXT_CHARS = 4096
_BYTE_TOKEN = re.compile(r"<0x([89A-Fa-f][0-9A-Fa-f])>")
# Byte-level vocabularies write a visible byte as itself, and number the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}


class Tokenizer:
    """A model's tokenizer, chat template and stop tokens. It is safe to share between threads."""

    size: int  # one more than the highest id; a model's logits may be wider
    stop_tokens: tuple[int, ...]  # every end-of-sequence id that the model's files name, ascending

    @classmethod
    def load(cls, folder: Path | str) -> "Tokenizer":
        try:
            return cls(Checkpoint(Path(folder)).tokenizer_parts())
        except SdcpError:
            raise
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise ModelError(f"cannot use the tokenizer in {folder}: {one_line(error)}") from None

    def __init__(self, parts: TokenizerParts) -> None:
        self._backend, settings, self._templates, config, generation_config = parts
        self._speller = _Speller(self._backend)

        self._named: dict[str, str] = {}
        for name, value in settings.items():
            content = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(content, str):
                self._named[name] = content
        added = self._backend.get_added_tokens_decoder()
        known = {token.content for token in added.values()}
        self._backend.add_special_tokens(sorted(set(self._named.values()) - known))
        added = self._backend.get_added_tokens_decoder()
        self._special = {token for token, entry in added.items() if entry.special}

        self._pieces: dict[int, str] = {
            token: piece for piece, token in self._backend.get_vocab(False).items()
        } | {token: entry.content for token, entry in added.items()}
        self.size = max(self._pieces) + 1
        for name in ("bos_token", "eos_token"):
            if name not in settings and (ids := _ids(config.get(f"{name}_id"))):
                self._named[name] = self._pieces.get(ids[0], "")

        sources = (generation_config, config, config.get("text_config"))
        stops = {
            token for source in sources if source for token in _ids(source.get("eos_token_id"))
        }
        stops.update(_ids(self._backend.token_to_id(self._named.get("eos_token", ""))))
        # A small model made from a large one's configuration can name an id that it lacks.
        width = max([self.size, *_ids(config.get("vocab_size"))])
        self.stop_tokens = tuple(sorted(token for token in stops if token < width))

    @cached_property
    def digest(self) -> bytes:
        """SHA-256 of the CBOR array of tokens by id (null for a gap), whatever the file layout."""
        return cbor_digest([self._pieces.get(token) for token in range(self.size)])

    @property
    def has_chat_template(self) -> bool:
        return "default" in self._templates

    def encode(self, text: str, special: bool = True) -> list[int]:
        """Tokenizes a text. `special` adds what a plain prompt needs, such as the BOS token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            surrogate = f"U+{ord(text[error.start]):04X}"
            raise SdcpError(f"the text is not valid Unicode: lone surrogate {surrogate}") from None
        try:
            if len(text) < _LONG_TEXT_CHARS:
                return list(self._backend.encode(text, add_special_tokens=special).ids)
            # Only the batch calls release the GIL.
            return list(self._backend.encode_batch_fast([text], add_special_tokens=special)[0].ids)
        except Exception as error:
            raise SdcpError(f"the text cannot be tokenized: {one_line(error)}") from None

    def encode_chat(
        self, messages: Sequence[Json], tools: Sequence[Json] | None = None
    ) -> list[int]:
        return self.encode(self.render_chat(messages, tools), special=False)

    def render_chat(self, messages: Sequence[Json], tools: Sequence[Json] | None = None) -> str:
        return render(self._templates, self._named, messages, tools)

    def special_token(self, name: str) -> int | None:
        token: int | None = self._backend.token_to_id(name)
        return token if token in self._special else None

    def decode(self, tokens: Iterable[int]) -> str:
        """The text without special tokens and unknown ids. Invalid UTF-8 becomes U+FFFD."""
        shown = filter(self.is_text, tokens)
        parts = [self.token_bytes(token, first=not index) for index, token in enumerate(shown)]
        return b"".join(parts).decode(errors="replace")

    def is_text(self, token: int) -> bool:
        return token in self._pieces and token not in self._special

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """A token's bytes inside a text, or `first` in one. A special token gives its name."""
        piece = self._pieces.get(token)
        if piece is None:
            return b""
        return piece.encode() if token in self._special else self._speller.spell(piece, first)


class _Speller:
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
            try:
                return bytes([_BYTE_OF[character] for character in piece])
            except KeyError:  # an added token, written plainly
                return piece.encode()
        if "ByteFallback" in self._steps and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        join = self._decoder.decode if self._decoder else " ".join
        text: str = join([piece]) if first else join(["a", piece])[1:]
        return text.encode()


def _ids(value: object) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if type(each) is int and each >= 0]
