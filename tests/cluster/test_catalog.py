"""What the keys that describe a target make of it, and which draft models it takes."""

import json
import logging
import re

import pytest
import tokenizers

from sdcp import LLM, Params, SdcpError, Settings, Speculation
from sdcp.cluster.catalog import announce_defaults, gather, served_model
from tests.support.tiny_gguf import tiny_gguf
from tests.support.tiny_models import assert_greedy, tiny_model
from tests.support.tiny_tokenizer import save_llama_2_tokenizer, save_tokenizer

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(tmp_path):
    """A model without weights."""
    save_tokenizer(tmp_path)
    config = {"model_type": "llama", "max_position_embeddings": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_template_file_replaces_the_models_own(folder, start, newline):
    lines = ["{% for m in messages %}", "é {{ m.content }}", "{% endfor %}", ""]
    (file := folder / "own.jinja").write_bytes((start + newline.join(lines)).encode())
    model = served_model(Settings(target=folder, chat_template=file))
    assert model.tokenizer.render_chat(CHAT) == "é Hi\n"


def test_a_template_may_refuse_some_conversations(folder):
    (file := folder / "own.jinja").write_text("{{ messages[1].content + '!' }}")
    model = served_model(Settings(target=folder, chat_template=file))
    assert model.tokenizer.render_chat([{"role": "system", "content": "S"}, *CHAT]) == "Hi!"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"a\n{% if %}", "line 2, is not valid"),
        (b"{{ messages | unheard_of }}", "No filter named 'unheard_of'"),
        ("{{ messages }}".encode("utf-16"), "is not UTF-8"),
        ("{{ messages }}".encode("utf-16-le"), "NUL bytes"),
        (b"{{" + b"(" * 5000 + b")" * 5000 + b"}}", "nests too deeply"),
        (b"USER: {prompt}\nASSISTANT:", "does not write a user's message"),
        (b'{"chat_template": "{{ messages }}"}', "is JSON"),
        (b"x" * ((1 << 20) + 1), "is over 1048576 bytes"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_template_file_is_refused(folder, data, cause):
    file = folder / "own.jinja"
    if data is not None:
        file.write_bytes(data)
    with pytest.raises(SdcpError, match=f"chat template {re.escape(str(file))}.*{cause}"):
        served_model(Settings(target=folder, chat_template=file))


QWEN = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("file", "stated", "defaults"),
    [
        ("generation_config", QWEN | {"do_sample": True, "typical_p": 0.5}, QWEN),
        ("generation_config", QWEN, QWEN),
        ("generation_config", QWEN | {"do_sample": False}, QWEN | {"temperature": 0}),
        ("generation_config", {"top_k": None, "eos_token_id": 256}, {}),
        ("generation_config", {"top_k": 40.0}, {"top_k": 40}),
        ("config", {"top_p": 0.5, "do_sample": False, "top_k": 50}, {"top_p": 0.5}),
        ("config", {"text_config": {"temperature": 0.3}}, {"temperature": 0.3}),
    ],
)
def test_sampling_defaults_apply_only_if_asked_for(folder, file, stated, defaults):
    (folder / f"{file}.json").write_text(json.dumps(stated))
    assert served_model(Settings(target=folder, generation_config="auto")).defaults == defaults
    assert served_model(Settings(target=folder)).defaults == {}


def test_a_gguf_file_has_sampling_defaults_too(tmp_path):
    keys = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "penalty_repeat": 1.1}
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    tiny_gguf(file := tmp_path / "m.gguf", metadata=metadata)
    assert served_model(Settings(target=file, generation_config="auto")).defaults == QWEN


@pytest.mark.parametrize(
    "stated",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": "0.9"},
        {"top_k": 1.5},
        {"min_p": [1]},
        {"repetition_penalty": 0},
        {"do_sample": "yes"},
    ],
)
def test_a_bad_default_stops_only_a_server_that_would_apply_it(folder, stated, caplog):
    (folder / "generation_config.json").write_text(json.dumps(stated))
    with pytest.raises(SdcpError, match=f"generation config of .* is bad: .*{min(stated)}"):
        served_model(Settings(target=folder, generation_config="auto"))
    assert served_model(Settings(target=folder)).defaults == {}
    announce_defaults(Settings(target=folder))
    assert min(stated) in caplog.text


@pytest.mark.parametrize(
    ("mode", "said"),
    [
        ("auto", "applying the sampling defaults of m: top_k=20"),
        ("none", "not applying the sampling defaults of m: top_k=20; --generation-config auto"),
    ],
)
def test_the_log_says_which_defaults_apply(folder, mode, said, caplog):
    stated = {"top_k": 20, "top_p": 1.0, "typical_p": 0.5, "num_beams": 1}
    (folder / "generation_config.json").write_text(json.dumps(stated))
    with caplog.at_level(logging.INFO, "sdcp"):
        announce_defaults(Settings(target=folder, served_name="m", generation_config=mode))
    assert caplog.messages[0].startswith(said)
    assert caplog.messages[1:] == ["cannot apply these generation settings of m: typical_p=0.5"]


def test_reasoning_can_stay_inline(folder):
    assert served_model(Settings(target=folder, reasoning="inline")).inline_reasoning
    assert not served_model(Settings(target=folder)).inline_reasoning


def test_more_context_than_the_model_has_is_refused(folder):
    assert served_model(Settings(target=folder, max_model_len=256)).target.context == 256
    with pytest.raises(SdcpError, match=r"max_model_len is 257, but .* is only 256 tokens"):
        served_model(Settings(target=folder, max_model_len=257))


def with_tokens(folder, tokens):
    """A tiny model that has these added tokens from id 259 on."""
    tiny_model(folder, vocab=259 + len(tokens), seed=len(tokens))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(tokens)
    backend.save(str(folder / "tokenizer.json"))
    return folder


MANY = [f"<added{number}>" for number in range(60)]


@pytest.mark.parametrize(
    ("own", "drafts"),
    [(MANY, []), ([], MANY), pytest.param(["<a>", "b c"], ["<d>"], marks=pytest.mark.full)],
    ids=["fewer", "more", "renamed"],
)
def test_a_draft_model_may_differ_by_added_tokens(own, drafts, tmp_path):
    target, draft = with_tokens(tmp_path / "t", own), with_tokens(tmp_path / "d", drafts)
    last = 258 + len(own)
    prompt, asked = [5, last, 7], {"max_tokens": 20, "ignore_eos": True}
    with LLM(target, draft, Settings(always_speculate=True, max_model_len=64)) as llm:

        def generate(rule, **more):
            wishes = Speculation(drafters=(str(draft),), rule=rule)
            result = llm.generate(prompt, Params(**asked | more, speculation=wishes))
            assert result.drafted > 0 and max(result.token_ids) <= last
            return result

        assert_greedy(target, prompt, generate(1).token_ids)
        for rule in (1, 2, 192):
            sampling = {"temperature": float(rule > 1), "seed": 1}
            assert len(generate(rule, **sampling).token_ids) == 20
            biased = generate(rule, **sampling, logit_bias={last: 100}, presence_penalty=1)
            assert biased.token_ids == [last] * 20
            grammar = f"start: /[a-c]{{3}}/ <[{last}]> /[a-c]{{3}}/"
            held = generate(rule, **sampling, grammar=grammar, ignore_eos=False)
            assert held.token_ids[3] == last and held.finish_reason == "stop"
        assert len(generate(1, max_tokens=100).token_ids) == 64 - len(prompt)
        with pytest.raises(SdcpError, match="64"):
            llm.generate([5] * 64)


def test_another_vocabulary_is_refused_with_the_first_difference(folder, tmp_path_factory):
    save_llama_2_tokenizer(draft := tmp_path_factory.mktemp("draft"))
    (draft / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(SdcpError, match="token 0 is '<unk>' in the first and 'Ā' in the second"):
        gather(Settings(target=folder, draft=[draft]), print)
