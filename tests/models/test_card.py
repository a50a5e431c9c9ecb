import hashlib
import os
import subprocess
import sys
from pathlib import Path

import cbor2
import pytest

from sdcp.models import ModelError, describe
from sdcp.models.digests import decode_entry


def sha256(path):
    return hashlib.sha256(path.read_bytes()).digest()


def test_shards_are_hashed_as_a_sorted_list(sharded):
    listing = [[name, sha256(sharded / name)] for name in ("a.safetensors", "b.safetensors")]
    assert describe(sharded).weights == hashlib.sha256(cbor2.dumps(listing)).digest()


def test_a_second_start_hashes_nothing_unless_the_file_changed(folder, monkeypatch):
    weights = folder / "model.safetensors"
    first = describe(folder)
    assert first.weights == sha256(weights)
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert describe(folder) == first
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    os.utime(weights, (1, 1))
    assert describe(folder).weights == sha256(weights) != first.weights


def test_a_damaged_or_unwritable_cache_is_harmless(folder, tmp_path, monkeypatch):
    card = describe(folder)
    (entry,) = (tmp_path / "cache/sdcp/digests").iterdir()
    wrong = entry.read_bytes().replace(card.weights.hex().encode(), b"0" * 64)
    for damage in (b"", b"\xff", b"[]", b'{"sha256": 1}', wrong):
        entry.write_bytes(damage)
        assert describe(folder) == card
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))
    assert describe(folder) == card


def test_a_version_1_cache_entry_is_read():
    stored = (Path(__file__).parent / "fixtures/digest-v1.json").read_bytes()
    stamp = ["/models/tiny/model.safetensors", 336, 1700000000000000000, 42]
    assert decode_entry(stored, stamp) == bytes(range(32))
    assert decode_entry(stored.replace(b'"version": 1', b'"version": 2'), stamp) is None


def test_describing_a_model_imports_neither_torch_nor_transformers(folder):
    program = "import sys, sdcp.models as m; m.describe(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, folder], text=True).split()
    assert {"torch", "transformers", "tokenizers"} & set(modules) == {"tokenizers"}


def test_a_folder_without_a_tokenizer_has_no_card(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=f"{folder} has no tokenizer.json"):
        describe(folder)
