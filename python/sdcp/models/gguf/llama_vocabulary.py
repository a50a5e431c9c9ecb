"""Tokenizes with llama.cpp itself, for the kinds of vocabulary that `vocabulary` lacks."""

import ctypes
import string
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from gguf import TokenType

from sdcp import llama_library
from sdcp.models.base import TokenizerParts
from sdcp.models.gguf.header import Header, Refused
from sdcp.models.gguf.vocabulary import (
    TEMPLATE_NAMES,
    WHOLE,
    original_pieces,
    roles_in,
    templates_in,
)

_TENSOR_COUNT = slice(8, 16)  # in a header


def tokenizer_parts(file: Path, header: Header) -> TokenizerParts:
    """Reads the tokenizer of a file, which may end after its header."""
    metadata, vocabulary = header.metadata, _Vocabulary(file, header)
    tokens: list[str] = metadata.get("tokenizer.ggml.tokens", list)
    types = [TokenType.NORMAL] * len(tokens)
    if "tokenizer.ggml.token_type" in metadata.values:
        types = metadata.numbers("tokenizer.ggml.token_type", len(tokens)).tolist()
    is_byte_level = metadata.get("tokenizer.ggml.model", str) == "gpt2"
    pieces, roles = original_pieces(tokens, types, is_byte_level), roles_in(metadata, len(tokens))
    return TokenizerParts(
        pieces=pieces,
        special={
            token
            for token in pieces
            if types[token] == TokenType.CONTROL or not vocabulary.is_text(token)
        },
        added={token for token in pieces if types[token] in WHOLE},
        stop_tokens={token for token in pieces if vocabulary.is_stop(token)},
        templates=templates_in(metadata),
        named={f"{n}_token": tokens[roles[r]] for r, n in TEMPLATE_NAMES.items() if r in roles},
        encode=vocabulary.encode,
        encode_runs=vocabulary.encode_runs,
        spell=vocabulary.spell,
        roles=roles,
    )


class _Vocabulary:
    """A vocabulary as llama.cpp has loaded it."""

    def __init__(self, file: Path, header: Header) -> None:
        self._c = c = llama_library.bindings()
        with file.open("rb") as stream:
            data = bytearray(stream.read(header.size))
        # Even for a vocabulary, llama.cpp wants every tensor and part that the header names.
        data[_TENSOR_COUNT] = bytes(8)
        overrides = (c.llama_model_kv_override * 2)()
        overrides[0].key, overrides[0].tag = b"split.count", c.LLAMA_KV_OVERRIDE_TYPE_INT
        params = c.llama_model_default_params()
        params.vocab_only, params.kv_overrides = True, overrides
        with tempfile.NamedTemporaryFile(suffix=".gguf") as copy:
            copy.write(data)
            copy.flush()
            model = c.llama_model_load_from_file(copy.name.encode(), params)
        if not model:
            raise Refused(f"has a tokenizer that llama.cpp refuses: {llama_library.take_errors()}")
        weakref.finalize(self, c.llama_model_free, model)
        self._vocab = c.llama_model_get_vocab(model)
        sample = self.encode("a", False)
        self._space_prefix = b"".join(self.spell(token, False) for token in sample) == b" a"

    def is_text(self, token: int) -> bool:
        c = self._c
        kinds = c.LLAMA_TOKEN_ATTR_CONTROL | c.LLAMA_TOKEN_ATTR_UNKNOWN | c.LLAMA_TOKEN_ATTR_UNUSED
        return not c.llama_vocab_get_attr(self._vocab, token) & kinds

    def is_stop(self, token: int) -> bool:
        return bool(self._c.llama_vocab_is_eog(self._vocab, token))

    def encode_runs(
        self, runs: Sequence[str], between: Sequence[int], absent: frozenset[int]
    ) -> list[list[int]]:
        """Looks for no control token, but for every user-defined one, as llama.cpp always does."""
        c, texts = self._c, list(runs)
        for at, token in enumerate(between):
            kind = c.llama_vocab_get_attr(self._vocab, token)
            if kind & c.LLAMA_TOKEN_ATTR_LSTRIP:
                texts[at] = texts[at].rstrip(string.whitespace)
            if kind & c.LLAMA_TOKEN_ATTR_RSTRIP:
                texts[at + 1] = texts[at + 1].lstrip(string.whitespace)
        return [self.encode(text, False, control=False) for text in texts]

    def encode(self, text: str, special: bool, control: bool = True) -> list[int]:
        data = text.encode()
        room = len(data) + 8
        while True:
            out = (ctypes.c_int32 * room)()
            count = self._c.llama_tokenize(
                self._vocab, data, len(data), out, room, special, control
            )
            if count >= 0:
                return out[:count]
            room = -count

    def spell(self, token: int, first: bool) -> bytes:
        strip, room = int(first and self._space_prefix), 64
        while True:
            out = ctypes.create_string_buffer(room)
            count = self._c.llama_token_to_piece(self._vocab, token, out, room, strip, False)
            if count >= 0:
                return out.raw[:count]
            room = -count
