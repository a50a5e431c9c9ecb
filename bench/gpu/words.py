"""A byte-level BPE tokenizer of any size, whose merged tokens are a space and a few letters."""

import itertools
import json
from pathlib import Path
from string import ascii_lowercase

import tokenizers

from bench.gpu.plan import BYTE_TOKENS, SPECIAL_TOKENS

_SPACE = "\u0120"  # as a byte-level vocabulary spells it
_NAMED = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}


def write_tokenizer(folders: list[Path], vocab: int) -> None:
    spellings = (
        _SPACE + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(ascii_lowercase, repeat=length)
    )
    words = list(itertools.islice(spellings, vocab - BYTE_TOKENS - SPECIAL_TOKENS))
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *words]
    ids = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, [(word[:-1], word[-1]) for word in words])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    reserved = (f"<|reserved_{number}|>" for number in range(SPECIAL_TOKENS - len(_NAMED)))
    tokenizer.add_special_tokens([*_NAMED.values(), *reserved])
    for folder in folders:
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        (folder / "tokenizer_config.json").write_text(json.dumps(_NAMED))
