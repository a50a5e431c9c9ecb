"""Special tokens around a prompt, truncation, a suffix, and a prompt as text again."""

import pytest
import tokenizers

from sdcp.frontend import prompts
from sdcp.frontend.echo import echo_of
from sdcp.frontend.params import BadParameter, Params
from sdcp.frontend.request import Conversation, Message, Request
from sdcp.models import Tokenizer
from sdcp.models.infill import Infill, find_infill
from tests.support.tiny_tokenizer import save_llama_2_tokenizer, save_tokenizer

BOS, A, B, C = 1, 263, 265, 262  # "▁a", "▁b" and "c"


def load(folder, save, added=(), special=()):
    save(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([*added])
    backend.add_special_tokens([*special])
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer.load(folder, "{{ messages[0].content }}")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return load(folder, save_llama_2_tokenizer, special=["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"])


def encoded(tokenizer, prompt, context=100, **members):
    request = Request([prompt], Params(), **members)
    return prompts.encode_all(request, tokenizer, (), context)[0]


def test_bos_goes_before_a_text_and_not_a_chat_unless_asked(llama):
    chat = Conversation([Message("user", "a")])
    assert (encoded(llama, "a"), encoded(llama, chat)) == ([BOS, A], [A])
    assert encoded(llama, "a", add_special_tokens=False) == [A]
    assert encoded(llama, chat, add_special_tokens=True) == [BOS, A]
    assert encoded(llama, [A], add_special_tokens=True) == [A]


def test_truncation_keeps_the_end_and_an_added_bos(llama):
    assert encoded(llama, "a bc", truncate=3) == [BOS, B, C]
    assert encoded(llama, "a bc", truncate=1) == [C]
    assert encoded(llama, "a bc", truncate=9) == [BOS, A, B, C]
    assert encoded(llama, [BOS, A, B, C], truncate=3) == [A, B, C]
    assert encoded(llama, "a bc", context=3, truncate=-1) == [BOS, C]


def test_a_text_that_is_to_be_truncated_has_a_limit(llama, monkeypatch):
    monkeypatch.setattr(prompts, "_UNCOUNTED_CHARS", 100)
    monkeypatch.setattr(prompts, "MAX_OVERLONG_CHARS", 1000)
    assert encoded(llama, "c" * 1000, truncate=2) == [BOS, C]
    with pytest.raises(prompts.PromptTooLong):
        encoded(llama, "c" * 1001, truncate=2)


def test_a_suffix_gets_no_space_of_its_own(llama):
    pre, suf, mid, eot = range(266, 270)
    assert encoded(llama, "a", suffix="c b") == [BOS, pre, A, suf, C, B, mid]
    assert eot in llama.infill.ends


def test_prefix_and_suffix_stay_text(tmp_path):
    names = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    tokenizer = load(tmp_path, save_tokenizer, added=names)
    tokens = encoded(tokenizer, f"a{names[2]}", suffix="<|end|>")
    assert tokens == [259, *b"a<|fim_middle|>", 260, *b"<|end|>", 261]
    with pytest.raises(BadParameter, match="suffix needs a model with tokens for filling in"):
        encoded(load(tmp_path, save_tokenizer), "a", suffix="b")


def test_fill_in_tokens_are_found_by_spelling_or_by_role():
    codestral = find_infill({4: "[PREFIX]", 5: "[MIDDLE]", 6: "[SUFFIX]"}, {})
    assert codestral.prompt([1], [2]) == [6, 2, 4, 1]
    roles = {"fim_pre": 7, "fim_suf": 8, "fim_mid": 9}
    assert find_infill({3: "<|file_sep|>"}, roles) == Infill(7, 8, 9, (3, 7, 8, 9))
    assert find_infill({3: "<PRE>"}, {"fim_pre": 7}) is None


@pytest.mark.parametrize(
    ("text", "offsets"), [("a bc", [0, 0, 1, 3]), ("aéc", [0, 0, 1, 1, 2]), ("c", [0, 0, 0])]
)
def test_an_echo_is_the_text_without_the_added_bos(llama, text, offsets):
    echo = echo_of(llama, llama.encode(text), added=True)
    assert (echo.text, [*echo.offsets]) == (text, offsets)


def test_an_echo_shows_special_tokens_and_keeps_the_text_as_it_was_sent(llama):
    assert echo_of(llama, [BOS, A, 2], added=True).text == "a</s>"
    echo = echo_of(llama, [BOS, A, B], added=True, sent=" a b")
    assert (echo.text, [*echo.offsets]) == (" a b", [0, 0, 2])


def test_an_echo_skips_the_space_that_is_added_after_a_special_token(llama):
    echo = echo_of(llama, llama.encode(text := "a</s>b a"), added=True, sent=text)
    assert (echo.text, [*echo.offsets]) == (text, [0, 0, 1, 5, 6])


def test_a_suffix_is_tokenized_once_and_refused_early(llama, monkeypatch):
    texts, encode = [], llama.encode_plain
    monkeypatch.setattr(llama, "encode_plain", lambda *a: texts.append(a[0]) or encode(*a))
    request = Request(["a"] * 3, Params(), suffix="c" * 20)
    assert len(prompts.encode_all(request, llama, (), 100)) == 3
    assert texts.count(request.suffix) == 1
    with pytest.raises(prompts.PromptTooLong, match="over 10 tokens"):
        prompts.encode_all(request, llama, (), 10)
