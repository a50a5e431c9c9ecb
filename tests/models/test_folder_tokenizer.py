"""Every layout of tokenizer files, against AutoTokenizer."""

import base64
import codecs
import io
import json
import random
from functools import cache

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from sdcp.models import ModelError, TextStream, Tokenizer, locate
from tests.support.tiny_tokenizer import save_llama_2_tokenizer, save_tokenizer

CORPUS = ["the cat isn't in 2024, naïve  café", "Hello World\n\tthe end of the text 12345"] * 20
TEXTS = [
    *("", " ", "Hi", " the  cat\n\n", "naïve cafe\u0301 日本 🙂 12345 isn't", "HelloWorld/\n"),
    *("<s>Hi</s> the <s> cat</s>", "a <x> b<x>c <y>  the<y>", "<|endoftext|>the <|end|>"),
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.content }} {{ eos_token }}\n{% endfor %}"
    "{{ unk_token }}{{ image_token }} the"
)
CHAT = [{"role": "user", "content": " the cat "}, {"role": "assistant", "content": "Hi"}]
RANKS = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"12", b"at"]


def write(folder, name, content):
    (folder / name).write_text(json.dumps(content))


@cache
def trained_bpe():
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<s>", "</s>"]
    backend.train_from_iterator(CORPUS, 300, special_tokens=special, show_progress=False)
    return backend


@cache
def trained_pieces(kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type=kind,
        vocab_size=320,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        user_defined_symbols=["<y>"],
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def save_tekken(folder):
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(data).decode()}
        for rank, data in enumerate(RANKS)
    ]
    special = [
        {"rank": rank, "token_str": text, "is_control": True}
        for rank, text in enumerate(["<unk>", "<s>", "</s>"])
    ]
    config = {"pattern": r" ?\p{L}+|\p{N}|\s+|.", "default_num_special_tokens": 3, "version": "v7"}
    write(folder, "tekken.json", {"config": config, "vocab": vocab, "special_tokens": special})


def save_tiktoken(folder):
    lines = [b"%s %d\n" % (base64.b64encode(data), rank) for rank, data in enumerate(RANKS)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))


LAYOUTS = {
    "bytes": lambda folder: trained_bpe().save(str(folder / "tokenizer.json")),
    "merges": lambda folder: trained_bpe().save_model(str(folder)),
    "pieces": save_llama_2_tokenizer,
    "model": lambda folder: (folder / "tokenizer.model").write_bytes(trained_pieces("bpe")),
    "unigram": lambda folder: (folder / "spiece.model").write_bytes(trained_pieces("unigram")),
    "tekken": save_tekken,
    "tiktoken": save_tiktoken,
}
# The layout, the model's type, and the tokenizer's class.
KINDS = [
    ("bytes", "llama", "PreTrainedTokenizerFast"),
    ("bytes", "llama", "LlamaTokenizerFast"),
    ("bytes", "qwen2", None),
    ("bytes", "gpt_neox", "GPTNeoXTokenizer"),
    ("merges", "gpt2", None),
    ("merges", "qwen3", "Qwen2Tokenizer"),
    ("pieces", "llama", "LlamaTokenizer"),
    ("pieces", "gemma2", "GemmaTokenizer"),
    ("model", "llama", "LlamaTokenizer"),
    ("unigram", "t5", "T5Tokenizer"),
    ("tekken", "mistral", None),
    ("tiktoken", "llama", "PreTrainedTokenizerFast"),
]
MORE_KINDS = [
    ("bytes", "llama", None),
    ("bytes", "llama", "GPT2Tokenizer"),
    ("bytes", "cohere", "CohereTokenizerFast"),
    ("bytes", "bloom", "BloomTokenizerFast"),
    ("bytes", "unheard_of", "UnheardOfTokenizer"),
    ("merges", "opt", "GPT2Tokenizer"),
    ("merges", "codegen", "CodeGenTokenizer"),
    ("pieces", "llama", None),
    ("pieces", "mistral", "LlamaTokenizer"),
    ("pieces", "phi3", "LlamaTokenizer"),
    ("pieces", "llama", "CodeLlamaTokenizer"),
    ("model", "gemma", "GemmaTokenizer"),
    ("model", "phi3", "LlamaTokenizer"),
]
OPTIONS = {
    "plain": {},
    "legacy": {"legacy": True, "add_bos_token": True, "add_eos_token": True},
    "no_prefix": {"legacy": False, "add_prefix_space": False, "add_bos_token": False},
    "prefix": {"add_prefix_space": True, "bos_token": "<s>", "eos_token": "</s>"},
    "split": {"split_special_tokens": True, "eos_token": "</s>"},
    "additional": {"additional_special_tokens": ["<x>"], "image_token": "<y>"},
    "extra": {"extra_special_tokens": {"image_token": "<x>"}},
    "stripping": {
        "eos_token": "<x>",
        "added_tokens_decoder": {
            "400": {"content": "<x>", "lstrip": True, "rstrip": True, "special": True},
            "401": {"content": "<y>", "normalized": True, "single_word": True},
        },
    },
    "older_files": {
        "added_tokens.json": {"<x>": 400, "<y>": 401},
        "special_tokens_map.json": {"eos_token": {"content": "<x>", "rstrip": True}},
    },
}
# By default each kind has three of the options, and each option four of the kinds.
CASES = [
    pytest.param(*kind, option, marks=pytest.mark.full if kind in MORE_KINDS or (i + j) % 3 else ())
    for i, kind in enumerate(KINDS + MORE_KINDS)
    for j, option in enumerate(OPTIONS)
]


def build(folder, layout, model_type, tokenizer_class, options=None):
    folder.mkdir(exist_ok=True)
    LAYOUTS[layout](folder)
    settings = {"chat_template": TEMPLATE, **(options or {})}
    for name in [name for name in settings if name.endswith(".json")]:
        write(folder, name, settings.pop(name))
    named = {"tokenizer_class": tokenizer_class} if tokenizer_class else {}
    write(folder, "tokenizer_config.json", settings | named)
    write(folder, "config.json", {"model_type": model_type})
    return folder


def assert_agree(folder, texts=TEXTS):
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    for text in texts:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.encode(text, special=False) == theirs.encode(text, add_special_tokens=False)
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert ours.encode_chat(CHAT) == expected
    return ours, theirs


@pytest.mark.parametrize(("layout", "model_type", "tokenizer_class", "option"), CASES)
def test_prompts_and_answers_agree(tmp_path, layout, model_type, tokenizer_class, option):
    ours, theirs = assert_agree(
        build(tmp_path, layout, model_type, tokenizer_class, OPTIONS[option])
    )
    assert ours.stop_tokens == (() if theirs.eos_token is None else (theirs.eos_token_id,))
    assert dict(ours.pieces) == {token: piece for piece, token in theirs.get_vocab().items()}
    plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    # Converted from tiktoken, transformers hides an added token that it does not call special.
    added = "" if layout == "tiktoken" else "<y>"
    tokens = ours.encode(f"the <s> cat{added} isn't</s> Hello")
    for cut in range(len(tokens)):
        answer = "".join(map(TextStream(ours, tokens[:cut]).push, tokens[cut:]))
        assert theirs.decode(tokens[:cut], **plain) + answer == theirs.decode(tokens, **plain)


@pytest.mark.full
def test_mistrals_expression_is_corrected_where_the_folder_asks_for_it(tmp_path):
    results = []
    for fix in (False, True):
        folder = build(tmp_path / str(fix), "bytes", "mistral", None, {"fix_mistral_regex": fix})
        table = json.loads((folder / "tokenizer.json").read_text())
        vocab = table["model"]["vocab"]
        vocab |= {f"<{token}>": token for token in range(len(vocab), 100_001)}  # as it requires
        write(folder, "tokenizer.json", table)
        results.append(assert_agree(folder)[0].encode(" 12345"))
    assert results[0] != results[1]


@pytest.mark.parametrize("normalized", [False, True])
def test_llamas_class_puts_no_space_mark_after_a_special_token(tmp_path, normalized):
    folder = build(tmp_path, "pieces", "llama", "LlamaTokenizer", {"legacy": False})
    table = json.loads((folder / "tokenizer.json").read_text())
    for token in table["added_tokens"]:
        token["normalized"] = normalized
    write(folder, "tokenizer.json", table)
    tokenizer = assert_agree(folder)[0]
    tokens = tokenizer.encode("<s>c</s>", special=False)
    assert [tokenizer.pieces[token] for token in tokens] == ["<s>", "c", "</s>"]


def test_the_digest_ignores_the_tokens_that_only_transformers_adds(tmp_path):
    save_tokenizer(tmp_path)
    write(tmp_path, "config.json", {"model_type": "qwen2", "vocab_size": 261})
    write(tmp_path, "added_tokens.json", {"<x>": 259})
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.encode("<x><|endoftext|>") == [259, 260]
    # As release a75c3f5 has it.
    released = "1b93fbfc52844adc57740c10fbf7b8e3cb28a617d4db47803014427c8c83d337"
    assert tokenizer.digest.hex() == released
    write(tmp_path, "config.json", {"model_type": "qwen2", "vocab_size": 260})
    narrow = Tokenizer.load(tmp_path)
    assert narrow.encode("<x><|endoftext|>") == [259, *b"<|endoftext|>"]
    assert (narrow.size, narrow.digest) == (260, tokenizer.digest)


@pytest.mark.parametrize("layout", ["bytes", "merges"])
def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path, layout):
    folder = build(tmp_path / "a", layout, "gpt2", None, OPTIONS["older_files"])
    clean = Tokenizer.load(folder)
    for path in folder.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    saved = Tokenizer.load(folder)
    assert saved.digest == clean.digest
    assert list(map(saved.encode, TEXTS)) == list(map(clean.encode, TEXTS))


def test_a_folders_code_is_not_run_and_its_file_is_taken_literally(tmp_path, caplog):
    own = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "eos_token": "</s>"}
    folder = build(tmp_path / "a", "bytes", "own", "Own", own)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tokenizer = Tokenizer.load(folder)
    assert list(map(tokenizer.encode, TEXTS)) == [trained_bpe().encode(text).ids for text in TEXTS]
    assert tokenizer.stop_tokens == (2,)
    assert "taken literally" in caplog.text
    assert not (tmp_path / "ran").exists()


def test_a_class_for_another_kind_of_vocabulary_loses_no_text(tmp_path, caplog):
    save_llama_2_tokenizer(tmp_path)
    write(tmp_path, "config.json", {"model_type": "qwen2"})
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.decode(tokenizer.encode("a b\nc")) == "a b\nc"
    assert "check its tokenizer_class" in caplog.text


def test_a_template_gets_the_configurations_bos_token_only_if_it_fails_without(tmp_path):
    save_tokenizer(tmp_path)
    write(tmp_path, "config.json", {"model_type": "llama", "bos_token_id": 257})
    for source, tokens in (("{{ bos_token + 'a' }}", [257, 97]), ("{{ bos_token }}a", [97])):
        (tmp_path / "chat_template.jinja").write_text(source)
        assert Tokenizer.load(tmp_path).encode_chat([{"role": "user", "content": ""}]) == tokens


@pytest.mark.parametrize(
    ("layout", "tokenizer_class", "cause"),
    [
        ("merges", "LlamaTokenizer", "LlamaTokenizer finds no vocabulary"),
        ("merges", "CTRLTokenizer", "CTRLTokenizer has no form in the tokenizers package"),
        ("model", "LlamaTokenizer", "transformers cannot load it"),
    ],
)
def test_what_cannot_be_loaded_is_refused_with_the_cause(tmp_path, layout, tokenizer_class, cause):
    build(tmp_path, layout, "own", tokenizer_class)
    if layout == "model":
        (tmp_path / "tokenizer.model").write_bytes(random.Random(0).randbytes(200))
    with pytest.raises(ModelError, match=cause):
        Tokenizer.load(tmp_path)


def test_a_huge_vocabulary_is_refused_unread(folder):
    with (folder / "tokenizer.json").open("wb") as file:
        file.truncate((256 << 20) + 1)
    with pytest.raises(ModelError, match=r"tokenizer\.json is over 256 MiB"):
        Tokenizer.load(folder)


@pytest.mark.parametrize("layout", ["merges", "model", "tekken"])
def test_the_files_of_a_layout_are_downloaded(hub, folder, layout):
    (folder / "tokenizer.json").unlink()
    build(folder, layout, "llama", None, OPTIONS["older_files"] | {"chat_template.json": {}})
    names = {path.name for path in locate("org/model").iterdir()}
    assert names == {path.name for path in folder.iterdir()}
