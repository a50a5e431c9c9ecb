"""Encodes and spells tokens with a tokenizer of the `tokenizers` package, the backend."""

import json
import re
import secrets
from collections.abc import Sequence
from itertools import product
from typing import Any

import tokenizers

_LONG_TEXT_CHARS = 4096
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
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


def pieces_of(backend: Any) -> dict[int, str]:
    pieces = {token: piece for piece, token in backend.get_vocab(False).items()}
    return pieces | {
        token: each.content for token, each in backend.get_added_tokens_decoder().items()
    }


def is_byte_level(backend: Any) -> bool:
    return "ByteLevel" in _decoder_steps(backend)


def _decoder_steps(backend: Any) -> set[str]:
    layout = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
    return {step.get("type") for step in layout.get("decoders", [layout])}


class Speller:
    """Decodes a token at a time, into bytes, since a token can end inside a character."""

    def __init__(self, backend: Any) -> None:
        self._backend, self._model, self._decoder = backend, backend.model, backend.decoder
        self._steps = _decoder_steps(backend)
        if unfit := self._steps & {"BPEDecoder", "CTC"}:
            raise ValueError(f"its {unfit.pop()} decoder cannot stream")
        # An added token is plain text, unless the model also makes it from bytes.
        self._plain: dict[int, str] = {}
        for token, entry in backend.get_added_tokens_decoder().items():
            if not entry.special and not self._is_bytes(token, entry.content):
                self._plain[token] = entry.content

    def spell(self, token: int, first: bool) -> bytes:
        """A token's bytes. If it is `first` in a text, some decoders drop its leading space."""
        # An added token that the model lacks is as the normalizer writes it, as with a space mark.
        piece = self._model.id_to_token(token) or self._backend.id_to_token(token)
        is_plain = token in self._plain
        if "ByteLevel" in self._steps:
            return self._plain[token].encode() if is_plain else byte_level(piece)
        if "ByteFallback" in self._steps and (match := _BYTE_TOKEN.fullmatch(piece)):
            if is_plain:
                return self._plain[token].encode()
            if not (byte := bytes.fromhex(match[1])).isascii():
                return byte
        join = self._decoder.decode if self._decoder else " ".join
        text: str = join([piece]) if first else join(["a", piece])[1:]
        return text.encode()

    def _is_bytes(self, token: int, piece: str) -> bool:
        if self._model.token_to_id(piece) != token:
            return False
        return "ByteLevel" not in self._steps or len(self._model.tokenize(piece)) == 1


class RunEncoder:
    """Tokenizes the runs of a text that lie between added tokens, as if some did not exist.

    A second backend shares the model and lacks those tokens. In its text a separator that no input
    can guess has each token's place, so that white space and the start are treated as usual.
    """

    def __init__(self, backend: Any) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        secret, sides = secrets.token_hex(16), product((False, True), repeat=2)
        self._separators = {strips: f"<{secret}{at}>" for at, strips in enumerate(sides)}
        self._reduced: dict[frozenset[int], tuple[Any, dict[int, int | None]]] = {}

    def __call__(
        self, runs: Sequence[str], between: Sequence[int], absent: frozenset[int]
    ) -> list[list[int]]:
        if absent not in self._reduced:
            self._reduced[absent] = self._without(absent)
        reduced, originals = self._reduced[absent]
        entries = map(self._added.__getitem__, between)
        separators = ["", *(self._separators[each.lstrip, each.rstrip] for each in entries)]
        text = "".join(before + run for before, run in zip(separators, runs, strict=True))
        encoded: list[list[int]] = [[]]
        for token in encode(reduced, text):
            if (original := originals.get(token, token)) is None:
                encoded.append([])
            else:
                encoded[-1].append(original)
        return encoded

    def _without(self, absent: frozenset[int]) -> tuple[Any, dict[int, int | None]]:
        """The second backend, and the first one's id for each added token: None for a separator."""
        reduced: Any = tokenizers.Tokenizer(self._backend.model)
        reduced.normalizer = self._backend.normalizer
        reduced.pre_tokenizer = self._backend.pre_tokenizer
        kept = {token: entry for token, entry in self._added.items() if token not in absent}
        separators = [
            tokenizers.AddedToken(text, lstrip=left, rstrip=right, normalized=False)
            for (left, right), text in self._separators.items()
        ]
        # New ids start at the number of tokens, which is some token's id if the ids have gaps.
        vocab = reduced.get_vocab(False)
        spare = range(max(vocab.values()) + 1 - len(vocab))
        reduced.add_tokens([f"{self._separators[False, False]}{at}" for at in spare])
        reduced.add_tokens([*kept.values(), *separators])
        originals: dict[int, int | None]
        originals = {reduced.token_to_id(entry.content): token for token, entry in kept.items()}
        return reduced, originals | {reduced.token_to_id(each.content): None for each in separators}
