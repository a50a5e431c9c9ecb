import gzip
import json
from pathlib import Path

import pytest

from sdcp.models import ModelError, Tokenizer, conversion, conversion_child
from sdcp.models.conversion import Conversion, decode_entry
from sdcp.models.files import cache_folder


@pytest.fixture
def asked(monkeypatch):
    """The files of each question to transformers, by a process that remembers nothing yet."""
    asked = []
    monkeypatch.setattr(conversion, "_remembered", {})
    monkeypatch.setattr(
        conversion,
        "_ask_transformers",
        lambda files: asked.append(files) or conversion_child.build(files),
    )
    return asked


def restarted(folder):
    conversion._remembered.clear()
    return Tokenizer.load(folder).encode("a</s>b")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_child_answers_as_this_process_does_and_imports_no_torch(
    folder, asked, ask_transformers, tmp_path, monkeypatch
):
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    Tokenizer.load(folder)
    expected = conversion_child.build(asked[0])
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "Metaspace" in expected["backend"]
    assert ask_transformers(asked[0]) == expected


def test_a_child_that_dies_is_reported(folder, asked, ask_transformers, tmp_path, monkeypatch):
    (tmp_path / "transformers.py").write_text("raise SystemExit('out of luck')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(conversion, "_ask_transformers", ask_transformers)
    with pytest.raises(ModelError, match="ended with status 1: out of luck"):
        Tokenizer.load(folder)


def test_only_what_decides_the_tokenizer_makes_it_be_built_again(folder, asked, monkeypatch):
    tokens = restarted(folder)
    edit(folder / "config.json", hidden_size=8)
    edit(folder / "tokenizer_config.json", chat_template="a")
    assert (restarted(folder), len(asked)) == (tokens, 1)
    edit(folder / "config.json", tokenizer_class="LlamaTokenizer")
    assert restarted(folder) != tokens
    monkeypatch.setattr(conversion, "_transformers_version", lambda: "99")
    restarted(folder)
    assert len(asked) == 3


@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: data[:99] + data[100:]])
def test_a_damaged_entry_is_replaced(folder, asked, spoil):
    tokens = restarted(folder)
    [entry] = (cache_folder() / "tokenizers").iterdir()
    entry.write_bytes(spoil(entry.read_bytes()))
    assert (restarted(folder), restarted(folder), len(asked)) == (tokens, tokens, 2)


def test_without_a_cache_a_process_still_asks_once(folder, asked, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))
    assert Tokenizer.load(folder).digest == Tokenizer.load(folder).digest
    assert len(asked) == 1


def test_a_refusal_is_not_stored(folder, asked):
    edit(folder / "tokenizer_config.json", tokenizer_class="ByT5Tokenizer")
    assert restarted(folder) == restarted(folder) == [1, 263, 2, 265]
    assert len(asked) == 2


def test_a_version_1_entry_is_read():
    stored = (Path(__file__).parent / "fixtures/tokenizer-v1.json.gz").read_bytes()
    expected = Conversion('{"é": 1}', {"eos_token": "</s>"}, True, {7: None, 8: "<x>"}, "odd")
    assert decode_entry(stored, "key") == expected
    assert decode_entry(stored, "other") is None
    later = gzip.decompress(stored).replace(b'"version": 1', b'"version": 2')
    assert decode_entry(gzip.compress(later), "key") is None
