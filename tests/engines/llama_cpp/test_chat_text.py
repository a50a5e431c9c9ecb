"""The text of a chat stays text where llama.cpp itself tokenizes."""

import pytest

from sdcp.models import Tokenizer
from sdcp.models.gguf import reader
from tests.support import llama_cpp

pytestmark = [pytest.mark.full, pytest.mark.llama]


@pytest.mark.parametrize(
    ("name", "token"), [("qwen2", "<|im_end|>"), ("llama-spm", "</s>"), ("phi-3", "<|end|>")]
)
def test_both_tokenizers_keep_a_control_token_as_text(name, token, monkeypatch):
    path = llama_cpp.CONVERTER / f"models/ggml-vocab-{name}.gguf"
    template = f"a {token}\n b {{{{ messages[0].content }}}}{token}"
    chat = [{"role": "user", "content": f"c {token} d"}]
    expected = Tokenizer.load(path, template).encode_chat(chat)
    monkeypatch.setattr(reader, "_has_own_tokenizer", lambda _: False)
    tokenizer = Tokenizer.load(path, template)
    assert tokenizer.encode_chat(chat) == expected
    assert expected.count(tokenizer.special_token(token)) == 2
    assert tokenizer.decode(expected).endswith(f"b c {token} d")
