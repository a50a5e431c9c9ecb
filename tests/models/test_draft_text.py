"""A draft server that deals in text, with a tokenizer that marks the start of a text."""

import json

from sdcp.drafter.proposers.remote.dialect import Dialect
from sdcp.models import Tokenizer


def test_neither_prompt_nor_continuation_gains_a_space_or_a_bos(folder):
    tokenizer = Tokenizer.load(folder)
    dialect = Dialect(tokenizer, "any")
    assert json.loads(dialect.request(tokenizer.encode("a b"), 4))["prompt"] == "a b"
    for text in ("c a", " b"):
        tokens, _ = dialect.read({"choices": [{"text": text}]}, 4)
        assert b"".join(map(tokenizer.token_bytes, tokens)) == text.encode()
