from dataclasses import replace

import pytest

from sdcp.api.openai.note import ResumeNote
from sdcp.api.openai.schema import TextBody
from sdcp.frontend.fitting import fit
from sdcp.frontend.params import BadParameter, Params
from sdcp.models import Tokenizer
from sdcp.router.request import Speculation
from tests.support.tiny_tokenizer import save_llama_2_tokenizer, save_tokenizer

DEFAULTS = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer.load(folder)


def test_a_default_replaces_only_what_the_caller_did_not_give(tokenizer):
    assert fit(replace(Params(), seed=1), tokenizer, DEFAULTS) == Params(seed=1, **DEFAULTS)
    given = Params(temperature=0, top_k=0, repetition_penalty=1)
    assert given == Params() and fit(given, tokenizer, DEFAULTS) is given


def test_the_greedy_rule_takes_no_default_temperature(tokenizer):
    params = fit(Params(speculation=Speculation(rule=1)), tokenizer, DEFAULTS)
    assert (params.temperature, params.repetition_penalty) == (0, 1.1)


def test_a_bad_word_is_banned_with_and_without_a_space_before_it(tokenizer):
    params = Params(bad_words=["ab", "  ab", "\n", [7, 8]])
    with pytest.raises(BadParameter, match="no model has tokenized"):
        params.options()
    fitted = fit(params, tokenizer, {})
    words = [[7, 8], [10], [32, 10], [32, 97, 98], [97, 98]]
    assert fitted.options() == {"bad_words": words} and fit(fitted, tokenizer, {}) is fitted


def test_a_tokenizer_that_puts_a_space_before_a_text_has_the_word_without_one_too(tmp_path):
    save_llama_2_tokenizer(tmp_path)
    pieces = Tokenizer.load(tmp_path)
    words = fit(Params(bad_words=["c"]), pieces, {}).bad_words
    assert {b"c", b" c"} <= {b"".join(map(pieces.token_bytes, word)) for word in words}


@pytest.mark.parametrize(
    ("words", "cause"), [(["\ud800"], "surrogate"), ([f"{n:9}x" * 9 for n in range(99)], "16384")]
)
def test_words_that_cannot_be_used_are_refused(tokenizer, words, cause):
    with pytest.raises(BadParameter, match=f"^bad_words .*{cause}"):
        fit(Params(bad_words=words), tokenizer, {})


def test_a_resume_note_leaves_the_lists_out():
    body = TextBody(prompt="Hi", bad_words=["a"], allowed_token_ids=[1], min_tokens=2)
    params = ResumeNote.decode(ResumeNote(body, 0, []).encode()).request().params
    assert (params.bad_words, params.allowed_token_ids, params.min_tokens) == ([], None, 2)
