import numpy as np
import pytest
from gguf import TokenType

from sdcp.grammar.compiler import GrammarTokenizer
from sdcp.models import ModelError, Tokenizer
from tests.support.tiny_gguf import byte_level, sentencepiece, tiny_gguf
from tests.support.tiny_tokenizer import EOS, save_tokenizer

SCORES = {"▁": -9, "a": -9, "b": -9, "c": -9, "▁a": -1, "ab": -2, "▁b": -3}


@pytest.fixture
def load(tmp_path):
    def load(vocabulary, **keys):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        path = tiny_gguf(tmp_path / "a.gguf", layers=1, tokenizer=vocabulary, metadata=metadata)
        return Tokenizer.load(path)

    return load


def pieces(tokenizer, text):
    return [tokenizer.token_bytes(token).decode() for token in tokenizer.encode(text)]


def test_a_byte_level_file_is_its_folder_though_the_converter_padded_it(load, tmp_path):
    save_tokenizer(tmp_path)
    folder = Tokenizer.load(tmp_path)
    file = load(byte_level(["[PAD259]", "[PAD260]"], kind=TokenType.UNUSED))
    assert (file.digest, file.size, file.stop_tokens) == (folder.digest, folder.size, (EOS,))
    chat = [{"role": "user", "content": "é 😀<|pad|>"}]
    assert file.encode_chat(chat) == folder.encode_chat(chat)
    assert file.decode([*file.encode_chat(chat), 260]) == "user\né 😀<|pad|>assistant\n"
    assert load(byte_level(["[PAD259]"])).digest != folder.digest  # an ordinary token


def test_a_sentencepiece_file_is_its_folder_though_a_space_was_respelt(load, folder):
    added = '{"added_tokens_decoder": {"266": {"content": "\\u2581<x>"}}}'
    (folder / "tokenizer_config.json").write_text(added)
    theirs, ours = Tokenizer.load(folder), load(sentencepiece(SCORES, user_defined=[" <x>"]))
    assert (ours.digest, ours.stop_tokens) == (theirs.digest, (2,))
    for text in ("", "ab ab", " a  b\n", "cé😀", "a</s>b"):
        assert (tokens := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(tokens) == theirs.decode(tokens)
    assert pieces(ours, "a <x>") == ["<s>", " a", " <x>"]


@pytest.mark.parametrize(
    ("scores", "text", "expected"),
    [
        ({"ab": -1, "bc": -2}, "abc", ["ab", "c"]),
        ({"ab": -2, "bc": -1}, "abc", ["a", "bc"]),
        ({"bc": -1, "ab": -1}, "abc", ["ab", "c"]),
        ({"aa": -1, "aaa": -1}, "a" * 70, ["aaa"] * 23 + ["a"]),
        ({"a▁": -1, "a▁b": -2}, "a b", ["a b"]),
    ],
)
def test_the_best_score_merges_first_and_of_equals_the_leftmost(load, scores, text, expected):
    vocabulary = sentencepiece(dict.fromkeys("abc", -9) | scores)
    assert pieces(load(vocabulary, add_space_prefix=False, add_bos_token=False), text) == expected


def test_the_pre_tokenizer_decides_words_merging_and_the_first_token(load):
    def cut(pre):
        vocabulary = byte_level(["12", "34", "1234", "xy"], pre)
        return pieces(load(vocabulary, merges=["1 2", "3 4", "12 34"], bos_token_id=257), "1234xy")

    assert cut("gpt-2") == ["1234", "x", "y"]
    assert cut("qwen2") == cut("smollm") == [*"1234xy"]
    assert cut("llama-bpe") == ["<|start|>", "12", "3", "4", "xy"]


def test_user_defined_tokens_are_plain_text_and_the_longest_is_cut_first(load):
    vocabulary = byte_level(["<é", "é>>", "Ġ!"], kind=TokenType.USER_DEFINED)
    tokenizer = load(vocabulary, add_eos_token=True)
    assert pieces(tokenizer, "<é>>Ġ!<é") == ["<", "é>>", "Ġ!", "<é", "<|end|>"]
    assert (tokenizer.special_token("<é"), tokenizer.special_token("<|pad|>")) == (None, 258)


def test_generation_stops_at_named_tokens_and_at_known_spellings(load):
    vocabulary = byte_level(["<one>", "<two>", "<|im_end|>", "<|file_sep|>", "<other>"])
    tokenizer = load(vocabulary, eot_token_id=259, eom_token_id=260, padding_token_id=2**31 - 1)
    assert tokenizer.stop_tokens == (EOS, 259, 260, 261, 262)
    assert tokenizer.encode("<|im_end|>") == [261] and not tokenizer.is_text(261)


def test_templates_get_the_files_tokens_and_tools_get_their_own(load):
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}{{ eos_token }}{{ unk_token }}",
        "tokenizer.chat_template.tool_use": "tools",
    }
    tokenizer, chat = load(sentencepiece(SCORES) | templates), [{"role": "user", "content": ""}]
    assert tokenizer.encode_chat(chat) == [1, 2, 0]
    assert tokenizer.render_chat(chat, tools=[{}]) == "tools"
    assert not load(sentencepiece(SCORES)).has_chat_template


@pytest.mark.parametrize(
    ("vocabulary", "keys", "cause"),
    [
        (byte_level(["a"]), {}, "has the token 'a' twice"),
        (byte_level(), {"merges": ["a b"]}, "the merge 'a b' is not of its tokens"),
        (byte_level(), {"merges": None}, "has no tokenizer.ggml.merges"),
        (byte_level(), {"token_type": [1]}, "1 values in tokenizer.ggml.token_type, not 259"),
        (byte_level(pre="llama-bpe"), {}, "has no tokenizer.ggml.bos_token_id"),
        (sentencepiece(SCORES), {"scores": None}, "has no tokenizer.ggml.scores"),
    ],
)
def test_a_damaged_vocabulary_is_refused(load, vocabulary, keys, cause):
    with pytest.raises(ModelError, match=cause):
        load(vocabulary, **keys)


@pytest.mark.parametrize("vocabulary", [byte_level(), sentencepiece(SCORES)], ids=["bpe", "spm"])
def test_a_grammar_allows_just_its_text(load, vocabulary):
    tokenizer, output = load(vocabulary), []
    stop, size = tokenizer.stop_tokens, tokenizer.size
    constraint = GrammarTokenizer(tokenizer).constrain('start: "ab é"', stop, size)
    while not output or output[-1] not in stop:
        output.append(int(np.flatnonzero(constraint.allowed(output, ()))[-1]))
    assert tokenizer.decode(output) == "ab é"
