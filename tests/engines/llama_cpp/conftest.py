import json
import sys

import gguf
import pytest
import tokenizers
from safetensors.numpy import load_file

from tests.engines import checkpoints
from tests.support import llama_cpp
from tests.support.commands import ROOT


@pytest.fixture(autouse=True)
def llama_on_path():
    assert (ROOT / "target/llama").is_dir(), "llama-cpp-python is not built: run .ci/llama"
    sys.path.append(str(ROOT / "target/llama"))
    yield
    sys.path.remove(str(ROOT / "target/llama"))
    sys.modules.pop("llama_cpp", None)  # so that other tests find it missing


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Holds each checkpoint as NAME/, and as llama.cpp's converter wrote it, as NAME.gguf."""
    base = tmp_path_factory.mktemp("llama-cpp")
    windows = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    folders = [
        checkpoints.dense(base / "dense"),
        checkpoints.hybrid(base / "hybrid"),
        checkpoints.dense(base / "windowed", "olmo3", **windows),
        checkpoints.dense(base / "moe", "qwen3_moe", **checkpoints.EXPERTS),
        checkpoints.dense(base / "yarn", context=32, rope_parameters=dict(checkpoints.YARN)),
    ]
    for folder in folders:
        add_merge(folder)
    llama_cpp.convert(folders)
    for seed in (1, 2):
        write_adapter(checkpoints.adapter(base / f"lora-{seed}", base / "dense", seed)[0])
    return base


def add_merge(folder):
    """GGUF needs at least one."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.model = tokenizers.models.BPE(backend.get_vocab() | {"al": 259}, [("a", "l")])
    backend.save(str(folder / "tokenizer.json"))


def write_adapter(folder):
    writer = gguf.GGUFWriter(folder.with_suffix(".gguf"), "qwen3")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32("adapter.lora.alpha", alpha)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 8)
    for name, weight in load_file(folder / "adapter_model.safetensors").items():
        module, _, half = name.removeprefix("base_model.model.").partition(".lora_")
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_{half[0].lower()}", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
