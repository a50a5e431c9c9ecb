import random

import pytest
import tokenizers

from sdcp.models import TextStream, Tokenizer, locate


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


@pytest.mark.models
def test_a_stream_of_random_tokens_equals_the_one_shot_decoding():
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    tokenizer, rng = Tokenizer.load(folder), random.Random(2)
    tokens = [rng.randrange(rng.choice([300, tokenizer.size + 500])) for _ in range(20_000)]
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens)
    assert "".join(stream(tokenizer, [500], tokens, ["never\0seen"])) == expected
