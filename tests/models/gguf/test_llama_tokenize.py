"""Prompts and stop tokens, against llama.cpp's own tokenizer."""

import functools
import json
import random
import unicodedata

import pytest
import tokenizers

from sdcp.models import Checkpoint, Tokenizer, locate
from sdcp.models.gguf.pretokenizers import PRETOKENIZERS
from tests.support import llama_cpp
from tests.support.tiny_gguf import byte_level, sentencepiece, tiny_gguf

pytestmark = pytest.mark.full

AWKWARD = [
    *("", " ", "  ", " " * 37, "\n", "\r\n", "\n\n\n", "\t", " \n ", "\v", "\f", "\0", "\x1c"),
    *("\x7f", "\x85", "\xa0", "\xad", "\u180e", "\u200b", "\u2028", "\u3000", "\ufeff", "\ufffd"),
    *("the", " the", "Hello", "WORLD", "camelCase", "HTTPServer", "a", "b", "snake_case", "I"),
    *("'s", "'S", "'ll", "'LL", "'Re", "'\u017f", "\u2019s", "'", '"', "...", "?!", "/", "//", "$"),
    *("1", "12", "1234", "3.14159", "1,000,000", "²", "½", "٣٤٥٦", "Ⅷ", "+=", "<", "|>", "\\n"),
    *("é", "e\u0301", "\u0301", "É", "ǅ", "ß", "İ", "ﬁ", "ΔΩλ", "Привет", "мИР", "ʰ", "\u2581"),
    *("中文", "。", "かなカナ", "한국어", "ภาษาไทย", "हिन्दी", "مرحبا", "Ġ", "<0x0A>", "[PAD1]"),
    *("😀", "👩\u200d👩\u200d👧", "🇫🇷", "❤\ufe0f", "𝐀", "\U0010ffff", "\ue000"),  # noqa: RUF001
    *("<s>", "</s>", "<unk>", "<|end|>", "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|user|>"),
]


def prompt(seed, length=20_000):
    return "".join(random.Random(seed).choices(AWKWARD, k=length))


def assert_alike(path, marks=True):
    tokenizer = Tokenizer.load(path)
    text = "".join(each for each in prompt(0) if marks or unicodedata.category(each)[0] != "M")
    theirs, stops = llama_cpp.tokenize(path, text)
    ours = tokenizer.encode(text)
    same = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    if same is not None:
        near = [[*map(tokenizer.token_bytes, each[same : same + 5])] for each in (ours, theirs)]
        pytest.fail(f"token {same}: we have {near[0]}, and llama.cpp {near[1]}")
    assert (len(ours), tokenizer.stop_tokens) == (len(theirs), stops)
    return tokenizer


@pytest.mark.parametrize(
    "name", ["llama-bpe", "qwen2", "gpt-2", "deepseek-coder", "mpt", "refact", "llama-spm", "phi-3"]
)
def test_published_vocabularies(name):
    path = llama_cpp.CONVERTER / f"models/ggml-vocab-{name}.gguf"
    tokenizer = assert_alike(path)
    # These are the tokens that the model's own tokenizer gave.
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts[:-1], lines, strict=True):
        assert (tokens := tokenizer.encode(text, special=False)) == [*map(int, line.split())]
        assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "deepseek-coder", "llama-spm"])
def test_the_metadata_of_published_models_is_accepted(name):
    path = locate(llama_cpp.CONVERTER / f"models/ggml-vocab-{name}.gguf", weights=False)
    assert Checkpoint(path).context >= 4096


@functools.cache
def merges_across_words():
    """Merges that were learnt with no pre-tokenizer, so that any misplaced cut shows."""
    steps, learner = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=8000, show_progress=False)
    learner.train_from_iterator((prompt(seed, 3) for seed in range(40_000)), trainer)
    merges = json.loads(learner.to_str())["model"]["merges"]
    return [pair for pair in merges if "".join(pair) != "<|end|>"]


@pytest.mark.parametrize("name", PRETOKENIZERS)
def test_every_pre_tokenizer(name, tmp_path):
    merges = merges_across_words()
    vocabulary = byte_level(list(dict.fromkeys(map("".join, merges))), name)
    # Tokens that no merge makes are reached only by a tokenizer that takes whole words.
    kept = [" ".join(pair) for pair in merges if "".join(pair) not in ("the", "Hello", "12")]
    metadata = {"tokenizer.ggml.merges": kept, "tokenizer.ggml.bos_token_id": 257}
    path = tiny_gguf(tmp_path / "a.gguf", tokenizer=vocabulary, metadata=metadata)
    # Older builds of llama.cpp cut Tekken's words at combining marks, unlike Mistral's tokenizer.
    assert_alike(path, marks=name != "tekken")


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_with_equal_scores_and_tokens_that_span_words(space_prefix, tmp_path):
    chance, text = random.Random(0), prompt(0).replace(" ", "\u2581").replace("\0", "")
    starts = chance.sample(range(len(text)), 6000)
    pieces = sorted(
        {text[at : at + chance.randint(1, 4)] for at in starts} - {"</s>", "<s>", "the"}
    )
    vocabulary = sentencepiece({piece: -chance.randrange(3) for piece in pieces}, ["the", "he the"])
    metadata = {"tokenizer.ggml.add_space_prefix": space_prefix}
    assert_alike(tiny_gguf(tmp_path / "a.gguf", tokenizer=vocabulary, metadata=metadata))
