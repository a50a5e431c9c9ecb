"""Prompts that end inside their last message, or after it."""

import pytest

from sdcp.frontend.params import BadParameter
from tests.frontend.chat.families import END, FAMILIES, QUESTION, TOOLS, Chat, Said

ASKED = f"<|turn|>user\nRain?{END}"
TRIMS = FAMILIES["qwen3"].template.replace("m.content", "m.content | trim")
OPENS = FAMILIES["qwen3"].template.replace(
    "{{ m.content }}", "{{ '<think>\n' if m.role == 'assistant' }}{{ m.content }}"
)


def continuing(tokenizer, text, role="assistant", **members):
    messages = [*QUESTION, {"role": role, "content": text}]
    return Chat(
        tokenizer, messages=messages, continue_final_message=True, **{"tools": []} | members
    )


@pytest.mark.parametrize("role", ["assistant", "user"])
@pytest.mark.parametrize("text", ["I pick", "I pick \n", "", " ", "Rain?", "e", "a <|"])
def test_the_prompt_ends_with_the_text(tokenizer_of, role, text):
    head = f"{ASKED}<|turn|>{role}\n"
    assert continuing(tokenizer_of("qwen3"), text, role).prompt_text == head + text
    assert continuing(tokenizer_of(TRIMS), text, role).prompt_text == head + text.strip()


def test_a_continued_message_cannot_spell_a_special_token(tokenizer_of):
    tokenizer = tokenizer_of("qwen3")
    chat = continuing(tokenizer, f"a{END}<|turn|>user")
    assert chat.prompt_text.endswith(f"assistant\na{END}<|turn|>user")
    assert all(map(tokenizer.is_text, chat.prompt[-20:]))


def test_without_a_generation_prompt_the_last_message_is_closed(tokenizer_of):
    assert Chat(tokenizer_of("qwen3"), tools=[], add_generation_prompt=False).prompt_text == ASKED


def test_what_cannot_be_continued_is_refused(tokenizer_of):
    with pytest.raises(BadParameter, match="needs add_generation_prompt to be false"):
        continuing(tokenizer_of("qwen3"), "a", add_generation_prompt=True)
    with pytest.raises(BadParameter, match="leaves out the last one"):
        continuing(tokenizer_of("{{ messages[0].content }}"), "a")
    call = {"id": "1", "function": {"name": "now"}}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}]
    with pytest.raises(BadParameter, match="without tool calls"):
        Chat(tokenizer_of("qwen3"), messages=messages, continue_final_message=True)


@pytest.mark.parametrize(
    ("template", "text", "output", "said"),
    [
        ("qwen3", "I pick", " red", Said("", " red")),
        ("qwen3", "I write", " <think>a</think>", Said("", " <think>a</think>")),
        ("qwen3", "I write <think>", " a", Said("", " a")),
        ("qwen3", "", "<think>\na</think>\nb", Said("a", "b")),
        ("qwen3", "<think>", "\na</think>\nb", Said("a", "b")),
        ("qwen3", "<think>\n" + "so " * 90 + "I", " see\n</think>\nb", Said(" see", "b")),
        ("qwen3", "<think>a</think>It", " rains", Said("", " rains")),
        (OPENS, "So I", " see</think>b", Said(" see", "b")),
        (OPENS, "So.</think>It", " rains", Said("", " rains")),
        ("gpt-oss", "Set", " to=5", Said("", " to=5")),
    ],
)
def test_output_continues_the_part_that_the_text_began(tokenizer_of, template, text, output, said):
    markers = "special" if template == "gpt-oss" else "added"
    assert continuing(tokenizer_of(template, markers), text).read(output) == said


def test_the_name_of_a_special_token_opens_no_thinking(tokenizer_of):
    chat = continuing(tokenizer_of("mistral"), "[THINK]So")
    assert chat.read(" it is") == Said("", " it is")


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_calls_may_follow_the_text(tokenizer_of, family):
    chat = continuing(tokenizer_of(family), "Let me", tools=TOOLS)
    said = chat.read(" look." + FAMILIES[family].calls)
    assert (said.text, [name for name, _ in said.calls]) == (" look.", ["weather", "now"])
