import random

import pytest
import tokenizers

from sdcp.models import TextStream, Tokenizer, locate
from tests.support.tiny_tokenizer import save_tokenizer


def stream(tokenizer, prompt, tokens, stop=()):
    text = TextStream(tokenizer, prompt, stop)
    return [*map(text.push, tokens), text.flush()]


def test_a_split_character_appears_whole_and_a_cut_one_is_replaced(folder):
    tokenizer = Tokenizer.load(folder)
    tokens = tokenizer.encode("a🙂")
    assert stream(tokenizer, [], tokens) == ["", "a", "", "", "", "🙂", ""]
    assert stream(tokenizer, [], tokens[:-1])[-1] == "\ufffd"


@pytest.mark.parametrize("decoder", [None, tokenizers.decoders.Metaspace()])
def test_spaces_between_prompt_and_output_are_those_of_the_whole_text(folder, decoder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.decoder = decoder or backend.decoder
    backend.save(str(folder / "tokenizer.json"))
    tokenizer, rng = Tokenizer.load(folder), random.Random(0)
    for _ in range(300):
        tokens = rng.choices([1, 2, 3 + ord(" "), *range(259, 266)], k=6)
        cut = rng.randrange(4)
        added = "".join(stream(tokenizer, tokens[:cut], tokens[cut:]))
        assert backend.decode(tokens[:cut]) + added == backend.decode(tokens)


def test_only_what_could_begin_a_stop_string_is_held_back(folder):
    tokenizer = Tokenizer.load(folder)
    tokens = tokenizer.encode("a c b c", special=False)
    assert stream(tokenizer, [], tokens, ["c a", ""]) == ["a", " ", "", "c b", " ", "", "c"]


def test_the_text_ends_at_the_earliest_stop_of_the_first_token_to_complete_one(folder):
    tokenizer, rng, stopped = Tokenizer.load(folder), random.Random(1), 0
    for _ in range(1000):
        tokens = rng.choices([2, 3 + 0xC3, 3 + 0xA9, *range(259, 266)], k=12)
        stops = ["".join(rng.choices("ab é", k=rng.randint(1, 4))) for _ in range(2)]
        text, shown = TextStream(tokenizer, [], stops), ""
        for count, token in enumerate(tokens, 1):
            shown += text.push(token)
            whole = tokenizer.decode(tokens[:count])
            starts = [whole.index(stop) for stop in stops if stop in whole]
            assert text.stopped == bool(starts)
            if starts:
                shown += text.push(260)
                stopped += 1
                break
        assert shown + text.flush() == whole[: min(starts, default=None)]
    assert 100 < stopped < 900


@pytest.mark.parametrize(
    ("output", "stop", "shown", "stopped"),
    [
        ("a<|pad|>b", "<|pad|>", "a", True),
        ("xa<|pad|>bc", "a<|pad|>b", "x", True),
        ("a<|pad|><|start|><|pad|>b", "<|pad|><|pad|>b", "a", True),
        ("a<|pad|>c<|pad|>", "<|pad|>b", "ac", False),
        ("a<|pad|>b", "a<|start|>b", "ab", False),
        ("xa<|pad|>b", "ab", "x", True),
        ("a<|pad|>b", ["pad", "<", "|>"], "ab", False),
        ("a" + "<|pad|>" * 50 + "b", "<|pad|>b", "a", True),
    ],
)
def test_a_special_token_counts_for_a_stop_that_names_it(tmp_path, output, stop, shown, stopped):
    save_tokenizer(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    text = TextStream(tokenizer, [], stop)
    assert "".join(map(text.push, tokenizer.encode(output))) + text.flush() == shown
    assert text.stopped == stopped


@pytest.mark.parametrize("stop", [["b"], ["b", "abcc"], ["<|pad|>"], ["b<|pad|>", "b<|pad|>cc"]])
def test_a_stop_that_was_ignored_does_not_stop_later(tmp_path, stop):
    save_tokenizer(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    text = TextStream(tokenizer, [], stop)
    early = [text.push(token, stops=False) for token in tokenizer.encode("ab<|pad|>")]
    late = [*map(text.push, tokenizer.encode("cx"))]
    assert ("".join(early + late), text.stopped) == ("abcx", False)
    assert "".join(map(text.push, tokenizer.encode("b<|pad|>"))) in ("", "b")
    assert text.stopped


def test_a_character_that_the_prompt_begins_is_shown_if_it_is_finished(folder):
    tokenizer = Tokenizer.load(folder)
    tokens = tokenizer.encode("a🙂b")
    for cut in (3, 4, 5):
        assert "".join(stream(tokenizer, iter(tokens[:cut]), tokens[cut:])) == "🙂b"
        assert "".join(stream(tokenizer, tokens[:cut], tokens[-1:])) == "b"
        assert stream(tokenizer, tokens[:cut], []) == [""]


@pytest.mark.parametrize("is_byte_level", [True, False])
@pytest.mark.parametrize("normalized", [True, False])
def test_added_tokens_come_out_as_they_went_in(folder, is_byte_level, normalized):
    if is_byte_level:
        save_tokenizer(folder)
    words = ["Tromsø", "čaj", "Ġ!", "<0xe9>", "<0x4a>", "日本", "a b"]
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([tokenizers.AddedToken(word, normalized=normalized) for word in words])
    backend.add_tokens(["æ"] if is_byte_level else [])  # which is also how it writes a byte of 本
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer.load(folder)
    for word in words:
        space = " " if normalized and not is_byte_level else ""  # which such a token includes
        assert "".join(stream(tokenizer, [100], [backend.token_to_id(word)])) == space + word
    assert tokenizer.decode(tokenizer.encode("本")) == "本"


@pytest.mark.models
def test_a_stream_of_random_tokens_equals_the_one_shot_decoding():
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    tokenizer, rng = Tokenizer.load(folder), random.Random(2)
    tokens = [rng.randrange(rng.choice([300, tokenizer.size + 500])) for _ in range(20_000)]
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens)
    assert "".join(stream(tokenizer, [500], tokens, ["never\0seen"])) == expected
