"""The tokens with which a model fills in the middle of a text."""

from collections.abc import Mapping
from typing import NamedTuple

_DEEPSEEK = "<\uff5cfim\u2581{}\uff5c>"
# What goes before the prefix, the suffix and the middle, in prompts that have this order.
_PREFIX_FIRST = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    tuple(map(_DEEPSEEK.format, ("begin", "hole", "end"))),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
_SUFFIX_FIRST = ("[PREFIX]", "[SUFFIX]")  # Codestral, whose middle follows the prefix at once
_ROLES = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))  # in a GGUF file
_ENDS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>", "<EOT>", "<|EOT|>"),
    *("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|repo_name|>"),
)


class Infill(NamedTuple):
    """The tokens that go before each part of a text."""

    prefix: int
    suffix: int
    middle: int | None  # None if the suffix comes first
    ends: tuple[int, ...]  # those that end the middle, the three above included

    def prompt(self, prefix: list[int], suffix: list[int]) -> list[int]:
        if self.middle is None:
            return [self.suffix, *suffix, self.prefix, *prefix]
        return [self.prefix, *prefix, self.suffix, *suffix, self.middle]


def find_infill(pieces: Mapping[int, str], roles: Mapping[str, int]) -> Infill | None:
    """Finds the tokens by their spelling, or else by the roles that the model's file gives."""
    ids = {piece: token for token, piece in pieces.items() if piece.endswith((">", "]"))}
    ends = [ids[piece] for piece in _ENDS if piece in ids]
    for table, names in (
        *((ids, names) for names in (*_PREFIX_FIRST, _SUFFIX_FIRST)),
        *((roles, names) for names in _ROLES),
    ):
        if all(name in table for name in names):
            prefix, suffix, *middle = tokens = [table[name] for name in names]
            return Infill(prefix, suffix, middle[0] if middle else None, (*ends, *tokens))
    return None
