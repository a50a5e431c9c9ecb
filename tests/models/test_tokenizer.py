import json
import random

import pytest
import tokenizers

from sdcp.errors import SdcpError
from sdcp.models import ModelError, Tokenizer, locate

SMOL = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
GPT2 = ["openai-community/gpt2", "distilbert/distilgpt2"]
TEXTS = ["", " a  b\n\n", "naïve 日本語 🙂 in 2024 , isn't it ?", "a<|endoftext|>b", "ab c " * 2000]
CHAT = [{"role": "system", "content": "Be <brief>."}, {"role": "user", "content": "é 12"}]
TOOLS = [{"type": "function", "function": {"name": "é<", "description": "b", "parameters": {}}}]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is not none %}{{ tools | tojson(indent=1) }}{% endif %}
{% if add_generation_prompt %}a{{ strftime_now('%%') }}{% endif %}
"""


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.models
def test_a_family_shares_one_digest():
    smol, gpt2 = (
        {Tokenizer.load(locate(name, weights=False)).digest for name in family}
        for family in (SMOL, GPT2)
    )
    assert len(smol) == len(gpt2) == 1
    assert smol != gpt2


@pytest.mark.models
@pytest.mark.parametrize("name", [SMOL[0], GPT2[0]])
def test_real_tokenizers_agree_with_transformers(name):
    from transformers import AutoTokenizer

    folder = locate(name, weights=False)
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    assert (ours.size, ours.stop_tokens) == (len(theirs), (theirs.eos_token_id,))
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
    rng = random.Random(0)
    for tokens in (range(ours.size), rng.choices(range(300), k=5000)):
        plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        assert ours.decode(tokens) == theirs.decode(list(tokens), **plain)
    assert ours.has_chat_template == bool(theirs.chat_template)
    for chat in (CHAT, CHAT[1:]) if theirs.chat_template else ():
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True)
        assert ours.encode_chat(chat) == expected["input_ids"]


@pytest.mark.models
def test_vocabulary_and_merges_alone_make_the_same_tokenizer(tmp_path):
    source = locate(GPT2[0], weights=False)
    tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).model.save(str(tmp_path))
    edit(tmp_path / "config.json", model_type="gpt2")
    old, new = Tokenizer.load(tmp_path), Tokenizer.load(source)
    assert old.digest == new.digest
    assert list(map(old.encode, TEXTS)) == list(map(new.encode, TEXTS))


@pytest.mark.parametrize("place", ["file", "config", "named"])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_templates_agree_with_transformers(folder, place, tools):
    from transformers import PreTrainedTokenizerFast

    named = [{"name": "default", "template": "b"}, {"name": "tool_use", "template": TEMPLATE}]
    inline = {"file": "c", "config": TEMPLATE, "named": named}[place]
    edit(folder / "tokenizer_config.json", chat_template=inline)
    if place == "file":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    expected = theirs.apply_chat_template(CHAT, tools=tools, add_generation_prompt=True)
    assert Tokenizer.load(folder).encode_chat(CHAT, tools) == expected["input_ids"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "template failed"),
        ("{{ messages[0].content + 1 }}", "template failed"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_failing_template_gives_its_cause(folder, template, cause):
    edit(folder / "tokenizer_config.json", chat_template=template)
    tokenizer = Tokenizer.load(folder)
    with pytest.raises(SdcpError, match=cause):
        tokenizer.encode_chat(CHAT)


def test_saved_truncation_padding_and_layout_change_nothing(folder):
    before, path = Tokenizer.load(folder), str(folder / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    backend.save(path, pretty=False)
    after = Tokenizer.load(folder)
    assert (after.digest, after.encode("a b c")) == (before.digest, before.encode("a b c"))
    edit(folder / "tokenizer_config.json", added_tokens_decoder={"266": {"content": "<new>"}})
    grown = Tokenizer.load(folder)
    assert grown.digest != before.digest
    assert grown.token_bytes(266) == b" <new>"  # it is normalized, so it takes the space before it


@pytest.mark.parametrize(
    ("generation", "config", "inner", "expected"),
    [
        ([9, 7, 50256], 8, 6, (2, 7, 9)),
        (None, 8, 6, (2, 8)),
        ([], None, [6], (2, 6)),
        (50256, -1, 6, (2, 6)),
        (None, None, None, (2,)),
        (0, "nothing", None, (0, 2)),
        ([7.0, "8", " 9.0", None, "<s>"], 5, None, (1, 2, 7, 8, 9)),
        (None, "300", None, (2, 300)),
    ],
)
def test_the_first_file_to_name_a_stop_token_decides(folder, generation, config, inner, expected):
    edit(folder / "generation_config.json", eos_token_id=generation)
    edit(folder / "config.json", eos_token_id=config, text_config={"eos_token_id": inner})
    assert Tokenizer.load(folder).stop_tokens == expected  # 2 is the tokenizer's own


@pytest.mark.parametrize("value", [2.5, "<nothing>", "", True, [[2]], {"id": 2}, float("nan")])
def test_a_stop_token_that_cannot_be_read_is_refused(folder, value):
    edit(folder / "generation_config.json", eos_token_id=value)
    with pytest.raises(ModelError, match=r"eos_token_id in generation_config\.json has"):
        Tokenizer.load(folder)


def test_variables_and_reasoning_reach_the_template_as_in_transformers(folder):
    from transformers import AutoTokenizer

    template = (
        "{{ bos_token }}{{ documents | tojson(true, 1) }}{{ add_generation_prompt }}{{ effort }}"
        "{{ strftime_now(format='%%') }}{{ messages | tojson(sort_keys=true) }}"
    )
    chat = [*CHAT, {"role": "assistant", "content": None, "reasoning": "so"}]
    variables = {"bos_token": "B", "documents": [{"é": 1}], "add_generation_prompt": False}
    variables["effort"] = "low"
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, chat_template=template, tokenize=False, **variables
    )
    assert Tokenizer.load(folder, template).render_chat(chat, None, variables) == expected


def test_a_template_is_taken_from_the_first_place_that_has_one(folder):
    def rendered(template=None):
        tokenizer = Tokenizer.load(folder, template)
        return tokenizer.render_chat(CHAT), tokenizer.render_chat(CHAT, TOOLS)

    edit(folder / "chat_template.json", chat_template="processor")
    assert rendered() == ("processor", "processor")
    edit(folder / "tokenizer_config.json", chat_template={"default": "inline", "tool_use": "its"})
    assert rendered() == ("inline", "its")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert rendered() == ("inline", "tools")
    (folder / "chat_template.jinja").write_bytes("\ufeffown\r\nfile\r\n".encode())
    assert rendered() == ("own\nfile", "tools")
    assert rendered("given") == ("given", "given")


def test_bytes_special_tokens_and_padding_ids(folder):
    tokenizer = Tokenizer.load(folder)
    tokens = tokenizer.encode("a é")
    assert list(map(tokenizer.token_bytes, tokens)) == [b"<s>", b" a", b" ", b"\xc3", b"\xa9"]
    assert tokenizer.encode("a é", special=False) == tokens[1:]
    assert tokenizer.decode([tokenizer.size, *tokens, 2**40]) == "a é"
    assert tokenizer.token_bytes(tokenizer.size) == b""


def test_a_lone_surrogate_is_refused(folder):
    with pytest.raises(SdcpError, match=r"lone surrogate U\+D83D"):
        Tokenizer.load(folder).encode("a\ud83d")


def test_a_damaged_tokenizer_is_named(folder):
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(ModelError, match=f"tokenizer in {folder}"):
        Tokenizer.load(folder)
