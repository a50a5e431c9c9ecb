"""Tokenizers that only llama.cpp has, on the vocabularies that come with its source."""

import pytest

from sdcp.models import Tokenizer
from sdcp.models.gguf import reader
from tests.support.llama_cpp import CONVERTER

pytestmark = [pytest.mark.full, pytest.mark.llama]


@pytest.mark.parametrize("name", ["qwen35", "command-r", "falcon", "gemma-4"])
def test_they_give_the_tokens_that_their_makers_expect(name):
    file = CONVERTER / f"models/ggml-vocab-{name}.gguf"
    assert not reader._has_own_tokenizer(reader._read_header(file))
    tokenizer = Tokenizer.load(file)
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = file.with_suffix(".gguf.out").read_text().splitlines()
    assert len(expected) > 40 and tokenizer.stop_tokens
    for text, line in zip(texts, expected, strict=False):
        tokens = tokenizer.encode(text, special=False)
        assert tokens == list(map(int, line.split())), repr(text)
        assert tokenizer.decode(tokens) == text


def test_a_header_is_enough_and_gives_what_our_own_tokenizer_does(files, tmp_path, monkeypatch):
    whole, header = files / "dense.gguf", tmp_path / "header.gguf"
    header.write_bytes(whole.read_bytes()[: reader._read_header(whole).size])
    ours = Tokenizer.load(header)
    monkeypatch.setattr(reader, "_has_own_tokenizer", lambda _: False)
    theirs, chat = Tokenizer.load(header), [{"role": "user", "content": "naïve walls"}]
    assert (theirs.digest, theirs.stop_tokens) == (ours.digest, ours.stop_tokens)
    assert theirs.encode_chat(chat) == (tokens := ours.encode_chat(chat))
    assert theirs.decode(tokens) == ours.decode(tokens)
