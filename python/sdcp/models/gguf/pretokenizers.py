"""The pre-tokenizers of byte-level vocabularies, by the names in `tokenizer.ggml.pre`.

A pre-tokenizer cuts text into the words within which tokens are merged. A GGUF file has only its
name, so these are the expressions that llama.cpp gives each name.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """How text is cut into words, and what else goes with that name."""

    splits: tuple[str, ...]  # each in turn cuts at both ends of its matches
    whole_words: bool = False  # a word that is a token is taken without merging
    add_bos: bool = False  # where the file does not say


_CONTRACTIONS = "'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp tells the cases apart only in ASCII.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff&&\\S]+",
    r"\p{N}",
)


def _gpt4(number: str) -> tuple[str]:
    return (rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


_ALIKE = {
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizer(_gpt4(r"\p{N}{1,3}"), True, True),
    ("smaug-bpe", "dbrx"): PreTokenizer(_gpt4(r"\p{N}{1,3}")),
    ("qwen2", "deepseek-r1-qwen", "megrez"): PreTokenizer(_gpt4(r"\p{N}")),
    ("tekken",): PreTokenizer((_TEKKEN,), True, True),
    ("smollm", "starcoder", "refact", "minerva-7b"): PreTokenizer((r"\p{N}", _GPT2)),
    ("gpt-2", "olmo", "mpt"): PreTokenizer((_GPT2,)),
    ("deepseek-coder",): PreTokenizer(_DEEPSEEK_CODER),
}
PRETOKENIZERS = {name: each for names, each in _ALIKE.items() for name in names}
