"""The thinking budget, on a model that would think for ever."""

import numpy as np
import pytest

from sdcp.frontend.prepare import _thinking_options
from sdcp.sampling.thinking import ThinkingBudget
from tests.frontend.chat.families import FAMILIES, TOOLS, Chat


@pytest.mark.parametrize("tools", [[], TOOLS])
@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma4", "gpt-oss"])
def test_thinking_is_closed_and_cannot_begin_again(tokenizer_of, family, tools):
    chat = Chat(tokenizer_of(family), tools=tools, thinking_token_budget=3)
    tokenizer, thinking = chat.tokenizer, chat.form.plain.syntax.thinking
    terms = _thinking_options(chat.request.prompts[0], chat.form, chat.prompt, chat.tools)
    budget = ThinkingBudget(terms["thinking"], tokenizer.token_bytes)

    def allowed(text):
        mask = np.ones(tokenizer.size, bool)
        budget.forbid(mask, [], tokenizer.encode(text))
        return {*np.flatnonzero(mask).tolist()}

    text = thinking.open + "ab"
    assert len(allowed(text)) == tokenizer.size
    text += "c"
    while len(only := allowed(text)) == 1:
        text += tokenizer.token_bytes(*only).decode()
    assert text.startswith(f"{thinking.open}abc{thinking.close}")
    first, *rest = tokenizer.encode(thinking.open)
    if family != "gpt-oss":
        assert first not in allowed(text) | allowed(text + FAMILIES[family].calls)
    else:
        assert rest[0] not in allowed(text if tools else f"{text}So.<|end|><|channel|>")
