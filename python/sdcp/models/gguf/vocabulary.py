"""Makes a tokenizer from a GGUF file's metadata. It gives the tokens that llama.cpp does."""

import re
import string
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import tokenizers
from gguf import TokenType

from sdcp.models import backend
from sdcp.models.base import TokenizerParts
from sdcp.models.gguf.header import Metadata, Refused, shown
from sdcp.models.gguf.pretokenizers import PRETOKENIZERS, PreTokenizer
from sdcp.models.gguf.sentencepiece import SPACE, SentencePiece
from sdcp.models.gguf.stop_tokens import named_stops, spelt_stops

_PREFIX = "tokenizer.ggml."
_TEMPLATES = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
TEMPLATE_NAMES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_SENTENCEPIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}  # where the file does not say
# The keys that are read here, or that do not change how these two kinds of vocabulary tokenize.
_FREE_KEYS = (
    *("model", "pre", "tokens", "token_type", "scores", "merges"),
    *("add_bos_token", "add_eos_token", "add_space_prefix"),
    *("add_padding_token", "add_sep_token", "add_unknown_token"),
    *("clean_spaces", "remove_extra_whitespaces", "normalizer.nfc"),
)
WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)  # cut out before merging
_TEXT = (TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.BYTE)
_BYTE = re.compile("<0x[0-9A-Fa-f]{2}>")
_SURROGATES = range(0xD800, 0xE000)
_MARK = re.compile("([\ud800-\udfff]{2})")


def check(metadata: Metadata) -> PreTokenizer | None:
    """Refuses a tokenizer of a kind that is not implemented. SentencePiece has no pre-tokenizer."""
    model = metadata.get(f"{_PREFIX}model", str)
    if model not in ("llama", "gpt2"):
        raise Refused(f"has the tokenizer {shown(model)}; sdcp reads only 'llama' and 'gpt2'")
    ids = [key.removeprefix(_PREFIX) for key in metadata.values if key.endswith("_token_id")]
    metadata.refuse_others(_PREFIX, dict.fromkeys((*_FREE_KEYS, *ids), ...))
    if model == "llama":
        return None
    name = metadata.get(f"{_PREFIX}pre", str)
    if name not in PRETOKENIZERS:
        known = ", ".join(sorted(PRETOKENIZERS))
        raise Refused(f"has the pre-tokenizer {shown(name)}; sdcp knows only {known}")
    return PRETOKENIZERS[name]


def tokenizer_parts(metadata: Metadata) -> TokenizerParts:
    """Reads the tokenizer, its chat templates and its stop tokens."""
    vocabulary = _Vocabulary(metadata)
    tokens, roles = vocabulary.tokens, vocabulary.roles
    pieces = original_pieces(tokens, vocabulary.types, vocabulary.is_byte_level)
    if not pieces:
        raise Refused("has no tokens")
    return TokenizerParts(
        pieces=pieces,
        special={token for token in pieces if vocabulary.types[token] not in _TEXT},
        added={token for token in pieces if vocabulary.types[token] in WHOLE},
        stop_tokens=vocabulary.stop_tokens,
        templates=templates_in(metadata),
        named={
            f"{name}_token": tokens[roles[role]]
            for role, name in TEMPLATE_NAMES.items()
            if role in roles
        },
        encode=vocabulary.encode,
        encode_runs=vocabulary.encode_runs,
        spell=vocabulary.spell,
        roles=roles,
    )


def templates_in(metadata: Metadata) -> dict[str, str]:
    """The chat templates by name."""
    sources = {name: metadata.get(key, str, "") for name, key in _TEMPLATES.items()}
    return {name: source for name, source in sources.items() if source}


def original_pieces(tokens: list[str], types: Sequence[int], is_byte_level: bool) -> dict[int, str]:
    """The tokens as they were before conversion, so that both forms have one digest.

    The converter fills gaps in the ids with [PADn], and writes plain spaces in the user-defined
    tokens of SentencePiece.
    """
    pieces = dict(enumerate(tokens))
    for token, kind in enumerate(types):
        if kind in (TokenType.UNUSED, TokenType.USER_DEFINED):
            if pieces[token] == f"[PAD{token}]":
                del pieces[token]
            elif not is_byte_level:
                pieces[token] = pieces[token].replace(" ", SPACE)
    return pieces


class _Vocabulary:
    """A file's tokens, with the type of each and the roles that some have."""

    def __init__(self, metadata: Metadata) -> None:
        pre = check(metadata)
        self.tokens: list[str] = metadata.get(f"{_PREFIX}tokens", list)
        size = len(self.tokens)
        self.types: list[int] = metadata.numbers(f"{_PREFIX}token_type", size).tolist()
        ids = {piece: token for token, piece in enumerate(self.tokens) if piece}
        if len(ids) + self.tokens.count("") < size:
            twice = next(piece for i, piece in enumerate(self.tokens) if ids.get(piece, i) != i)
            raise Refused(f"is damaged: it has the token {shown(twice)} twice")
        self.roles = roles_in(metadata, size, {} if pre else _SENTENCEPIECE_ROLES)
        spelt = spelt_stops(ids, self.roles)
        self.stop_tokens = spelt | named_stops(self.roles)
        for token in spelt:
            self.types[token] = TokenType.CONTROL

        self.is_byte_level = pre is not None
        self._space_prefix = not pre and metadata.get(f"{_PREFIX}add_space_prefix", bool, True)
        self._encode_plain: Callable[[str], list[int]]
        if pre:
            self._encode_plain = _byte_level_bpe(ids, metadata.get(f"{_PREFIX}merges", list), pre)
        else:
            scores = metadata.numbers(f"{_PREFIX}scores", size).tolist()
            self._encode_plain = SentencePiece(ids, scores, self._space_prefix)
        self._before = self._added(metadata, "bos", pre.add_bos if pre else True)
        self._after = self._added(metadata, "eos", False)
        whole = [piece for piece, token in ids.items() if self.types[token] in WHOLE]
        whole.sort(key=lambda piece: -len(piece.encode()))
        self._marks = {piece: _mark(ids[piece]) for piece in whole}
        self._marked = {mark: ids[piece] for piece, mark in self._marks.items()}
        # Phi-3's tokens take the white space after them. llama.cpp too knows that only by the name.
        is_phi3 = re.search("phi-?3", metadata.get("general.name", str, ""), re.IGNORECASE)
        self._stripping = set(whole) - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()

    def encode(self, text: str, special: bool) -> list[int]:
        tokens = self._encode(text, self._marks)
        return [*self._before, *tokens, *self._after] if special else tokens

    def encode_runs(
        self, runs: Sequence[str], between: Sequence[int], absent: frozenset[int]
    ) -> list[list[int]]:
        marks = {
            piece: mark for piece, mark in self._marks.items() if self._marked[mark] not in absent
        }
        strips = [False, *(self.tokens[token] in self._stripping for token in between)]
        return [
            self._encode(run.lstrip(string.whitespace) if strip else run, marks)
            for strip, run in zip(strips, runs, strict=True)
        ]

    def _encode(self, text: str, marks: Mapping[str, str]) -> list[int]:
        """Cuts out control and user-defined tokens, longest first, and merges what is between."""
        for piece, mark in marks.items():
            text = text.replace(piece, mark)
            if piece in self._stripping:
                text = re.sub(rf"{mark}\s+", mark, text, flags=re.ASCII)
        tokens = []
        for part in filter(None, _MARK.split(text)):
            tokens += [self._marked[part]] if part in self._marked else self._encode_plain(part)
        return tokens

    def spell(self, token: int, first: bool) -> bytes:
        piece = self.tokens[token]
        if self.types[token] == TokenType.BYTE and _BYTE.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        if self.types[token] == TokenType.USER_DEFINED:
            return piece.encode()
        if self.is_byte_level:
            return backend.byte_level(piece)
        if first and self._space_prefix:
            piece = piece.removeprefix(SPACE)
        return piece.replace(SPACE, " ").encode()

    def _added(self, metadata: Metadata, role: str, default: bool) -> list[int]:
        """The token of a role, if a plain prompt is to have it."""
        if not metadata.get(f"{_PREFIX}add_{role}_token", bool, default):
            return []
        if role not in self.roles:
            raise Refused(f"needs a token in every prompt, and has no {_PREFIX}{role}_token_id")
        return [self.roles[role]]


def _mark(token: int) -> str:
    """Stands in for a token within a text. It is two lone surrogates, which no text has."""
    return "".join(chr(_SURROGATES[digit]) for digit in divmod(token, len(_SURROGATES)))


def roles_in(
    metadata: Metadata, size: int, defaults: Mapping[str, int] | None = None
) -> dict[str, int]:
    """The ids of `bos`, `eos` and the like. An id that is no token's means that there is none."""
    roles = dict(defaults or {})
    for key in metadata.values:
        match = re.fullmatch(r"tokenizer\.ggml\.(\w+)_token_id", key)
        if match and 0 <= (token := metadata.get(key, int)) < size:
            roles[match[1]] = token
    return {role: token for role, token in roles.items() if token < size}


def _byte_level_bpe(
    ids: dict[str, int], merges: list[str], pre: PreTokenizer
) -> Callable[[str], list[int]]:
    pairs = []
    for merge in dict.fromkeys(merges):  # a repeated merge keeps its first rank
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise Refused(f"is damaged: the merge {shown(merge)} is not of its tokens")
        pairs.append((left, right))
    steps = tokenizers.pre_tokenizers
    splits = [steps.Split(tokenizers.Regex(each), "isolated") for each in pre.splits]
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, ignore_merges=pre.whole_words))
    as_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = steps.Sequence([*splits, as_bytes])
    return partial(backend.encode, bpe)
