import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, processors


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    import huggingface_hub.constants  # noqa: F401 (settles the hub's cache before the change)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    """A model with a tokenizer in the style of Llama 2, whose files can be spoilt."""
    folder = tmp_path / "model"
    folder.mkdir()
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "c", "▁a", "ab", "▁b"]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    merges = [("▁", "a"), ("a", "b"), ("▁", "b")]
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 320}))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    save_file({"weight": np.arange(64, dtype=np.float32)}, folder / "model.safetensors")
    return folder


@pytest.fixture
def sharded(folder):
    (folder / "model.safetensors").rename(folder / "b.safetensors")
    save_file({"bias": np.ones(4, np.float32)}, folder / "a.safetensors")
    index = {"weight_map": {"weight": "b.safetensors", "bias": "a.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
